"""Whole models on the Triton kernels: their logits, their bits, and what a round asks of a GPU."""

from collections import Counter
from unittest.mock import patch

import gpu
import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.kernels.rows import path
from selfspec.loading.opening import open_model
from selfspec.loading.reference import their_logits
from selfspec.pipeline import Pipeline
from selfspec.precision import Precision

TritonBackend = pytest.importorskip("selfspec.kernels.gpu.backend").TritonBackend
pytestmark = pytest.mark.usefixtures("triton_backend")
# The interpreter is slow, so these have few layers and heads.
SMALL = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
HYBRID = dict(SMALL, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
MODELS = {
    "bf16": ("llama", SMALL),
    "int4": ("llama", SMALL),
    "mistral": ("mistral", SMALL),
    "falcon_h1": ("falcon_h1", SMALL),
    "qwen3_5_text": ("qwen3_5_text", HYBRID),
    "qwen3_moe": ("qwen3_moe", SMALL),
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setenv("SELFSPEC_SKIP_CHECK", "1")


def target(name, **more):
    family, options = MODELS[name]
    module = tiny.build(family, **options | more).to(torch.bfloat16 if name == "bf16" else None)
    return open_model(module, precision=Precision("int4" if name == "int4" else None)).load()


def tree_of(state, parents, seed=1):
    tokens = tiny.tokens(len(parents) + 1, seed)
    tree = Tree(state, tokens[0])
    for parent, token in zip(parents, tokens[1:], strict=True):
        tree.add(parent, token)
    return tree


def logits(runner, *trees):
    runner.run(trees)
    return runner.logits([tree.rows() for tree in trees])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_are_transformers(family):
    module, tokens = tiny.build(family), tiny.tokens(4)
    runner = Runner(open_model(module).load().model)
    assert isinstance(runner.model.backend, TritonBackend)
    (found,) = logits(runner, Tree.chain(runner.new_state(), tokens))
    np.testing.assert_allclose(found, their_logits(module, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_same_bits_alone_in_a_chain_in_a_tree_and_beside_another_text(name):
    """The tree's path crosses into attention's second block of keys."""
    runner, prompt = Runner(target(name).model), tiny.tokens(61)
    state = runner.prefill(prompt)
    tree = tree_of(state.copy(61), [0, 0, 2, 1, 3, 3, 6, 4, 7])
    rows = path(tree.parents, 9)
    said = [tree.tokens[row] for row in rows]

    alone = []
    for token in said:
        alone += logits(runner, one := Tree(state, token))
        runner.commit([(one, 0)])
    (in_prompt,) = logits(
        runner, chain := Tree.chain(runner.prefill(prompt[:50]), prompt[50:] + said)
    )
    _, in_tree = logits(runner, Tree.chain(runner.new_state(), [3] * 9), tree)
    assert np.array_equal(in_tree[rows], np.concatenate(alone))
    assert np.array_equal(in_prompt[11:], np.concatenate(alone))

    runner.commit([(tree, 9), (chain, len(chain) - 1)])
    first, *others = logits(runner, *(Tree(x, 7) for x in (state, tree.state, chain.state)))
    assert all(np.array_equal(first, x) for x in others)


def test_a_window_that_slides_and_a_cache_that_grows_give_the_cpus_logits():
    module = tiny.build(
        "gemma3_text",
        **SMALL | dict(num_hidden_layers=2, layer_types=tiny.SLIDING["layer_types"][:2]),
    )
    runner, text = Runner(open_model(module).load().model), tiny.tokens(290)
    state = runner.prefill(text[:-2])
    assert state.window.start and state.capacity > 256
    (found,) = logits(runner, Tree.chain(state, text[-2:]))
    np.testing.assert_allclose(found, their_logits(module, text)[-2:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 0.9, "seed": 3, "logprobs": True}]
)
def test_drafts_change_no_token(options):
    loaded = target("qwen3_5_text")
    loaded = tiny.with_mtp(loaded, tiny.build("qwen3_5_text", **SMALL | dict(num_hidden_layers=4)))
    pipeline, prompt = Pipeline(loaded, head=tiny.untrained_head(loaded)), [1, 2, 1, 2]
    plain = pipeline.generate(prompt, draft="none", max_new_tokens=5, **options)
    for draft in "early-exit", "low-bit", "mtp":
        drafted = pipeline.generate(
            prompt, draft=draft, num_draft_tokens=2, max_new_tokens=5, **options
        )
        assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
        assert drafted.stats.num_draft_tokens


class Requests(TorchDispatchMode):
    """Notes all that a GPU would be asked: launches, torch's operations, and fetches."""

    def __init__(self):
        super().__init__()
        self.seen, self.launching = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not self.launching:
            self.seen.append((str(op), [x.shape for x in args if isinstance(x, torch.Tensor)]))
        return op(*args, **kwargs or {})

    def of(self, work):
        from triton.runtime.interpreter import GridExecutor

        real = GridExecutor.__call__

        def launch(kernel, *args, **named):
            self.seen.append((kernel.fn.__name__, kernel.grid, frozen([*args, *named.values()])))
            self.launching = True
            real(kernel, *args, **named)
            self.launching = False

        with self, patch.object(GridExecutor, "__call__", launch):
            work()
        return self.seen


def frozen(x):
    if isinstance(x, torch.Tensor):
        return x.data_ptr(), x.shape, x.stride()
    return tuple(map(frozen, x)) if isinstance(x, list | tuple) else repr(x)


@pytest.mark.skipif(gpu.DEVICE.type != "cpu", reason="it watches the interpreter")
@pytest.mark.parametrize("name", MODELS)
def test_a_rounds_launches_shapes_and_addresses_do_not_depend_on_its_data(name, monkeypatch):
    """With no graphs, which would hide any difference."""
    monkeypatch.setattr(TritonBackend, "captures", False)
    runner = Runner(target(name).model)

    def round_of(lengths, parents, seed):
        trees = [
            tree_of(runner.prefill(tiny.tokens(n, seed)), x, seed)
            for n, x in zip(lengths, parents, strict=True)
        ]

        def work():
            runner.run(trees)
            runner.read_out([tree.rows() for tree in trees], greedy=True)
            runner.commit([(tree, len(tree) - 1) for tree in trees])

        return Requests().of(work)

    round_of([1], [[0, 0]], 0)  # Anything that is made once.
    first = round_of([3], [[0, 0, 1, 1, 2, 5]], 1)
    second = round_of([17, 2], [[0, 0], [0, 0, 1]], 2)
    assert first == second and len(first) > 20
    # torch is asked only to send three frames, and to fetch the states and the shortlists.
    assert Counter(x[0] for x in first if "aten" in x[0]) == {
        "aten.empty.memory_format": 6, "aten.copy_.default": 6,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("options", "columns"), [({"temperature": 0}, 1024), ({"temperature": 1}, 2000)]
)
def test_a_pass_waits_once_and_sends_whole_logits_only_to_sample(options, columns):
    pipeline = Pipeline(target("bf16", vocab_size=2000), head="none")
    stream = pipeline.stream(
        [1, 2, 1, 2], draft="lookup", num_draft_tokens=2, max_new_tokens=30, **options
    )
    request = [next(stream) for _ in range(2)] and pipeline.engine.scheduler.running[0]
    while request.chunks:
        next(stream)
    backend, before = pipeline.model.backend, request.stats.num_spec_steps
    with (
        patch.object(backend, "fetch", wraps=backend.fetch) as fetch,
        patch.object(backend, "host", side_effect=AssertionError),
    ):
        [next(stream) for _ in range(4)]
    assert fetch.call_count == request.stats.num_spec_steps - before > 0
    assert {sum(x.shape[1] for x in call.args[0]) for call in fetch.call_args_list} == {
        40 + columns
    }


def test_shortlists_give_the_text_and_the_guesses_of_whole_logits():
    pipeline, found = Pipeline(target("bf16", vocab_size=2000), head="none"), []
    for whole in False, True:
        pipeline.engine.forget()
        options = dict(temperature=0, max_new_tokens=8, num_draft_tokens=2, logprobs=whole)
        result = pipeline.generate([1900, 700, 1900], draft="lookup", **options)
        entries = [
            pipeline.engine.store.entries("", x)["next"][:, :3].tolist() for x in result.token_ids
        ]
        found.append((result.token_ids, entries))
    assert found[0] == found[1] and max(found[0][0]) > 512


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.3}, {"logprobs": True}, {"regex": "a+"}, {"temperature": 0.5},
     {"logits_processors": [lambda _, scores: scores]}],
)  # fmt: skip
def test_whatever_reads_more_than_the_best_token_gets_whole_logits(options):
    pipeline = Pipeline(target("bf16"), tiny.tokenizer(end="</s>"), head="none")
    assert pipeline.request("Hi", temperature=0).greedy
    assert not pipeline.request("Hi", **{"temperature": 0} | options).greedy
