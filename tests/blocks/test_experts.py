"""What is particular to a mixture of experts: its cost, and drafts with fewer of them."""

import numpy as np
import pytest
import tiny
import torch

from selfspec.blocks.model import Sparsity
from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.drafting.layer_skip import without
from selfspec.errors import SelfspecError
from selfspec.kernels import ops
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.kernels.rows import Rows, chain
from selfspec.planning.costs import Costs

TOKENS = tiny.tokens(30)


def test_a_row_is_charged_only_for_the_experts_that_it_takes():
    model = tiny.ours(tiny.build("qwen3_moe", hidden_size=64, moe_intermediate_size=32))
    assert model.route[1].block.bytes == 3 * (3 * 64 * 32 * 4)
    assert (model.bits, model.sparsity.density) == (32, 3 / 12)
    assert model.sparsity.more_read(1) == 0
    assert model.sparsity.more_read(96) == pytest.approx(3)


@pytest.mark.parametrize("alike", [0.4, 1.0])
def test_costs_learn_how_many_more_experts_more_rows_read(alike):
    sparsity, rng = Sparsity(0.7, 1 / 16), np.random.default_rng(0)
    costs = Costs(sparsity=sparsity)
    cost, dense = costs.of(None).cost, Costs().of(None).cost
    assert cost(2, 100, 1) / cost(1, 100, 1) > 1.5 > 1.1 > dense(2, 100, 1) / dense(1, 100, 1)
    for rows in rng.integers(1, 9, 400).tolist():
        seconds = 0.03 * (1 + 0.7 * alike * sparsity.more_read(rows)) * rng.uniform(0.95, 1.05)
        costs.saw(None, [rows], [100], seconds)
    expected = 1 + 0.7 * alike * sparsity.more_read(4)
    assert cost(4, 100, 1) / cost(1, 100, 1) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_route_with_fewer_experts_is_the_model_with_a_smaller_top(family):
    model = tiny.model(family)
    route = without(model, "0-3:experts=1")
    runner = Runner(model, route, upper=())
    runner.run([tree := Tree.chain(runner.new_state(), TOKENS)])
    with torch.no_grad():
        expected = tiny.build(family, num_experts_per_tok=1)(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(runner.logits([tree.rows()])[0], expected, atol=1e-3)
    assert route == without(model, "0-3:experts=1") and model.bytes(route) < model.bytes(
        model.route
    )
    copy = RoundedCopy(model, 4)
    assert copy.route(route)[1].block.out is copy.route(model.route)[1].block.out


@pytest.mark.parametrize("skip", ["0-3:experts=1", "1-2:experts", "0:experts=2,2"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text+experts"])
def test_drafts_with_fewer_experts_change_no_token(family, skip):
    pipeline, options = tiny.pipeline(family), dict(max_new_tokens=20, logprobs=True)
    plain = pipeline.generate(TOKENS, draft="none", **options)
    for bits in "none", 4:
        draft = dict(draft="layer-skip", skip=skip, draft_bits=bits, num_draft_tokens=3)
        drafted = pipeline.generate(TOKENS, **draft, **options)
        assert drafted.logprobs == plain.logprobs and drafted.stats.num_draft_tokens


@pytest.mark.parametrize(
    ("family", "skip", "words"),
    [
        ("llama", "1:experts=2", "no experts branch"),
        ("granitemoe", "1:attention=2", "cannot read"),
        ("granitemoe", "1:experts=9", "keeps every expert"),
    ],
)
def test_fewer_experts_need_experts(family, skip, words):
    with pytest.raises(SelfspecError, match=words):
        without(tiny.model(family), skip)


def test_scores_that_are_nan_harm_no_other_text():
    module = tiny.build("granitemoe", tie_word_embeddings=False)
    module.model.embed_tokens.weight.data[258] = torch.nan
    runner = Runner(tiny.ours(module))
    runner.run(trees := [Tree.chain(runner.new_state(), x) for x in ([258] * 9, TOKENS)])
    spoiled, sound = runner.logits([tree.rows() for tree in trees])
    assert np.isnan(spoiled).all() and np.array_equal(sound, tiny.logits(runner.model, TOKENS))


def test_scores_that_are_nan_take_no_expert_twice():
    """A product has room for each row once."""
    backend = CpuBackend()
    scores, groups = backend.vector(np.full((5, 8), np.nan, np.float32)), backend.indices(8, 3)
    order, shares = backend.indices(5, 3), backend.zeros(5, 3)
    pick = ops.Pick(scores, order, shares, groups, backend.zeros(8), False)
    backend.compile([pick])([Rows(0, chain(5))])
    assert sorted(groups[:, 2]) == [0] * 5 + [5] * 3
