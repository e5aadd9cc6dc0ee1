"""A position's bits, and the state's, depend on the text alone."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.blocks.context import Context, Tree

FAMILIES = ["llama", "gpt2", "mistral", *tiny.HYBRIDS]
SHAPES = st.lists(st.integers(0, 1000), max_size=26)


def grow(shape, seed=1):
    tokens = tiny.tokens(len(shape) + 1, seed)
    tree = Tree(tokens[0])
    for choice, token in zip(shape, tokens[1:], strict=True):
        tree.add(len(tree) - 1 - choice % len(tree), token)
    return tree


def one_by_one(model, tokens):
    context = Context(model)
    for token in tokens:
        (final,) = context.read([token])
    return context, model.lm_head.scores(final)[0]


def assert_same_state(a, b):
    assert a.tokens == b.tokens and a.state.length == b.state.length
    assert all(map(torch.equal, a.state.summaries, b.state.summaries))
    assert torch.equal(a.run(Tree(7)), b.run(Tree(7)))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(st.integers(1, 70), SHAPES, st.integers(0, 1000), st.integers(1, 2))
def test_same_bits_alone_in_a_chain_and_in_a_tree(family, length, shape, pick, threads):
    model, prompt, tree = tiny.model(family), tiny.tokens(length), grow(shape)
    node = pick % len(tree)
    text = prompt + [tree.tokens[step] for step in tree.path(node)]
    plain, alone = one_by_one(model, text)
    usual, model.backend.threads = model.backend.threads, threads
    try:
        context = Context(model)
        context.prefill(prompt)
        assert torch.equal(model.lm_head.scores(context.run(tree))[node], alone)
        assert torch.equal(tiny.logits(model, text)[-1], alone)
        context.commit(tree, node)
        assert_same_state(context, plain)
    finally:
        model.backend.threads = usual


@pytest.mark.parametrize("family", FAMILIES)
def test_rejection_at_every_node_then_rounds_with_and_without_drafts(family):
    model, shape = tiny.model(family), [0, 1, 0, 2, 0, 0, 4, 0, 1]
    for node in range(len(shape) + 1):
        context = Context(model, model.below(2))
        context.prefill(tiny.tokens(20))
        for tree, last in (grow(shape), node), (Tree(3), 0), (grow(shape, 2), len(shape) - node):
            context.run(tree)
            context.commit(tree, last)
        assert_same_state(context, one_by_one(model, context.tokens)[0])


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(SHAPES, st.integers(0, 1000))
def test_torch_backend_agrees_on_trees_built_in_steps(family, shape, pick):
    finals = []
    for model in tiny.model(family), tiny.model(family, "torch"):
        context, whole = Context(model, model.below(3)), grow(shape)
        context.prefill(tiny.tokens(30))
        tree = Tree(whole.tokens[0])
        for node in range(1, len(whole)):
            if node % 3 == 1:
                context.run_lower(tree)
            tree.add(whole.parents[node], whole.tokens[node])
        first = context.run(tree)
        context.commit(tree, pick % len(tree))
        finals.append(torch.cat([first, context.run(Tree(5))]))
    torch.testing.assert_close(*finals, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reused_context_equals_a_cold_one(family):
    model, text = tiny.model(family), tiny.tokens(420)
    context = Context(model)
    for prompt in text[:150], text[:420], [*text[:400], 1], [*text[:400], 1], text[:50], [9, 9]:
        assert torch.equal(context.prefill(prompt), Context(model).prefill(prompt))


def test_a_hybrid_rereads_only_from_its_mark():
    context, text = Context(tiny.model("falcon_h1")), tiny.tokens(200)
    context.prefill(text)
    context.state.rewind(195)
    assert context.state.length == 192


def test_the_cache_grows_with_the_text():
    def size(count):
        context = Context(tiny.model("llama"))
        context.prefill(tiny.tokens(count))
        return sum(x.nbytes for memory in context.state.memory.values() for x in memory.values())

    assert size(1000) == 2 * size(500) == 4 * size(250)
