"""A position's bits, and the state's, depend on the text alone."""

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.kernels.rows import path

FAMILIES = tiny.FAMILIES
SHAPES = st.lists(st.integers(0, 1000), max_size=26)


def grow(state, shape, seed=1):
    tokens = tiny.tokens(len(shape) + 1, seed)
    tree = Tree(state, tokens[0])
    for choice, token in zip(shape, tokens[1:], strict=True):
        tree.add(len(tree) - 1 - choice % len(tree), token)
    return tree


def logits(runner, *trees):
    runner.run(trees)
    return runner.logits([tree.rows() for tree in trees])


def said(tree, node):
    return [tree.tokens[step] for step in path(tree.parents, node)]


def one_by_one(model, tokens):
    runner = Runner(model)
    state = runner.new_state()
    for token in tokens:
        (final,) = runner.read(state, [token])
    return state, model.lm_head.scores(final)[0]


def assert_same_state(model, a, b):
    assert a.length == b.length
    assert all(map(np.array_equal, a.summaries, b.summaries))
    assert np.array_equal(*logits(Runner(model), Tree(a, 7), Tree(b, 7)))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(st.integers(1, 70), SHAPES, st.integers(0, 1000), st.integers(1, 2))
def test_same_bits_alone_in_a_chain_and_in_a_tree(family, length, shape, pick, threads):
    model, prompt, node = tiny.model(family), tiny.tokens(length), pick % (len(shape) + 1)
    text = prompt + said(grow(None, shape), node)
    plain, alone = one_by_one(model, text)
    usual, model.backend.threads = model.backend.threads, threads
    try:
        runner = Runner(model)
        tree = grow(runner.prefill(prompt), shape)
        assert np.array_equal(logits(runner, tree)[0][node], alone)
        assert np.array_equal(tiny.logits(model, text)[-1], alone)
        runner.commit([(tree, node)])
        assert_same_state(model, tree.state, plain)
    finally:
        model.backend.threads = usual


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.integers(1, 70), SHAPES, st.integers(0, 1000)), min_size=2, max_size=9)
)
def test_same_bits_alone_and_beside_other_texts(family, texts):
    model = tiny.model(family)
    runner = Runner(model, model.below(1))
    alone, together = (
        [grow(runner.prefill(tiny.tokens(n, pick)), shape, pick) for n, shape, pick in texts]
        for _ in range(2)
    )
    nodes = [pick % (len(shape) + 1) for _, shape, pick in texts]
    found = logits(runner, *together)
    runner.commit(list(zip(together, nodes, strict=True)))
    for tree, other, node, beside in zip(alone, together, nodes, found, strict=True):
        assert np.array_equal(logits(runner, tree)[0], beside)
        runner.commit([(tree, node)])
        assert_same_state(model, tree.state, other.state)


@pytest.mark.parametrize("family", FAMILIES)
def test_rejection_at_every_node_then_rounds_with_and_without_drafts(family):
    model, shape = tiny.model(family), [0, 1, 0, 2, 0, 0, 4, 0, 1]
    runner = Runner(model, model.below(2))
    for node in range(len(shape) + 1):
        state = runner.prefill(text := tiny.tokens(20))
        rounds = (shape, node), ([], 0), (shape, len(shape) - node)
        for seed, (drafted, last) in enumerate(rounds):
            runner.run([tree := grow(state, drafted, seed)])
            runner.commit([(tree, last)])
            text += said(tree, last)
        assert_same_state(model, state, one_by_one(model, text)[0])


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(SHAPES, st.integers(0, 1000))
def test_torch_backend_agrees_on_a_batch_of_trees_built_in_steps(family, shape, pick):
    found = []
    for model in tiny.model(family), tiny.model(family, "torch"):
        runner, whole = Runner(model, model.below(3)), grow(None, shape)
        trees = [Tree(runner.prefill(tiny.tokens(n, n)), whole.tokens[0]) for n in (130, 7)]
        for node in range(1, len(whole)):
            if node % 3 == 1:
                runner.run_lower(trees)
            for tree in trees:
                tree.add(whole.parents[node], whole.tokens[node])
        first = logits(runner, *trees)
        runner.commit([(tree, pick % len(tree)) for tree in trees])
        found.append(np.concatenate(first + logits(runner, *(Tree(x.state, 5) for x in trees))))
    np.testing.assert_allclose(*found, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_state_that_is_copied_or_rewound_equals_a_cold_one(family):
    model, text = tiny.model(family), tiny.tokens(420)
    runner = Runner(model)
    state = runner.prefill(text[:150])
    state.snapshot()
    list(runner.read(state, text[150:]))
    forgets = any(x.kind == "recurrent" or 0 < x.block.reach() < 100 for x in model.route)
    assert state.resumable(200) == (150 if forgets else 200)
    for length in 0, 150, 420:
        assert_same_state(model, state.copy(length), runner.prefill(text[:length]))
    for _ in range(2):
        state.rewind(150)
        list(runner.read(state, [1, 2]))
        assert_same_state(model, state, runner.prefill([*text[:150], 1, 2]))


@pytest.mark.parametrize("head_width, length", [(8, 1000), (512, 100)])
def test_attention_stays_inside_its_workspace(head_width, length, monkeypatch):
    model = tiny.ours(tiny.build("qwen3", head_dim=head_width, num_hidden_layers=1))
    backend, run, rooms = model.backend, model.backend.run, []

    def guarded(records, batch, texts, floats):
        run(records[:0], batch, texts, floats)  # Makes the workspace.
        backend._workspace[:] = np.inf
        run(records, batch, texts, floats)
        rooms.append((floats, (backend._workspace != np.inf).nonzero()[1].max(initial=0)))

    monkeypatch.setattr(backend, "run", guarded)
    Runner(model).prefill(tiny.tokens(length))
    asked, used = max(rooms, key=lambda x: x[1])
    assert asked / 2 < used < asked


def test_the_cache_grows_with_the_text():
    runner = Runner(tiny.model("llama"))
    small, medium, large = (runner.prefill(tiny.tokens(n)).bytes for n in (250, 500, 1000))
    assert large == 2 * medium == 4 * small <= runner.most_bytes(1000)
