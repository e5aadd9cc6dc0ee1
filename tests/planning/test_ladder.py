"""Drafts on rounded weights help, and leave no trace."""

from collections import Counter

import numpy as np
import pytest
import tiny

from selfspec.blocks.tree import Tree
from selfspec.options import Options
from selfspec.planning.costs import Costs

PROMPT = tiny.tokens(30)
LADDERS = [
    dict(draft_bits=4), dict(draft="low-bit", draft_bits=8),
    dict(draft="low-bit", num_draft_tokens=4),
    dict(draft="low-bit", exit_layer=3), dict(draft_bits=4, skip="0"),
    dict(draft_bits=4, skip="3"), dict(draft_bits=4, exit_layer=2),
    dict(draft_bits=4, num_draft_tokens=3), dict(draft="layer-skip", draft_bits=4),
]  # fmt: skip


def steady(family, head=False):
    """By the clock, such a small model would not draft."""
    pipeline = tiny.pipeline(family, head)
    pipeline.costs = Costs(fixed=True)
    return pipeline


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "sampling", [dict(repetition_penalty=1.3), dict(temperature=0.7, top_k=20, seed=1)]
)
def test_every_ladder_writes_plain_decodings_text(family, sampling):
    pipeline, options = steady(family, head=True), dict(sampling, max_new_tokens=40, logprobs=True)
    plain = pipeline.generate(PROMPT, draft="none", **options)
    last = pipeline.model.below(3)[-1].kind  # Its MLP, or what stands for that.
    for ladder in [*LADDERS, dict(draft="low-bit", skip=f"2:{last}")]:
        drafted = pipeline.generate(PROMPT, **ladder, **options)
        assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
        assert drafted.stats.num_draft_tokens


@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
def test_rejection_at_every_slot_leaves_plain_decodings_state(family):
    pipeline, guesses = tiny.pipeline(family, head=True), tiny.tokens(6, 1)
    draft = pipeline.drafts.choose(Options(draft_bits=4))
    runner = draft.runner
    for slot in range(len(guesses)):
        state = runner.prefill(PROMPT)
        own, tree = draft.drafter.start(state, [*PROMPT, guesses[0]]), Tree(state, guesses[0])
        for node, token in enumerate(guesses[1:]):
            draft.drafter.step([(own, tree)])
            draft.drafters[0].step([(None, tree)])
            tree.add(node, token)
        runner.run([tree])
        runner.commit([(tree, slot)])
        plain = runner.prefill(PROMPT + guesses[: slot + 1])
        assert all(map(np.array_equal, state.summaries, plain.summaries))
        runner.run(trees := [Tree(state, 7), Tree(plain, 7)])
        assert np.array_equal(*runner.logits([x.rows() for x in trees]))


@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
@pytest.mark.parametrize("rule", ["rejection", "coupled"])
def test_a_sampled_draft_is_nearly_always_accepted_at_8_bits(family, rule):
    options = dict(draft="low-bit", draft_bits=8, temperature=1, seed=1, rule=rule)
    stats = steady(family).generate(PROMPT, max_new_tokens=150, **options).stats
    assert stats.num_low_bit_tokens > 50
    assert stats.mean_acceptance_length > 2.5  # These distributions are too flat to pick by rank.


@pytest.mark.parametrize("first_bad_row", [0, 1])
def test_a_copy_that_gives_nan_harms_nothing(monkeypatch, first_bad_row):
    pipeline, options = steady("llama", head=True), dict(max_new_tokens=40)
    copy, _ = pipeline.drafts.choose(Options(draft_bits=4)).drafters
    real, spoiled = copy.step, []

    def step(texts):
        (scores,) = real(texts)
        scores.logits[first_bad_row:] = np.nan
        spoiled.append(len(scores.logits) > first_bad_row)
        return [scores]

    monkeypatch.setattr(copy, "step", step)
    plain = pipeline.generate(PROMPT * 2, draft="none", **options)
    assert pipeline.generate(PROMPT * 2, draft_bits=4, **options).token_ids == plain.token_ids
    assert any(spoiled)


def test_a_chain_has_one_drafter_and_names_only_that():
    drafts, chain = tiny.pipeline(head=True).drafts, Options(draft_bits=4, num_draft_tokens=3)
    exiting, skipping = drafts.choose(chain), drafts.choose(chain.but(skip="3"))
    assert (exiting.spec.words, len(exiting.drafters)) == ("the exit head and lookup", 1)
    assert (skipping.spec.words, len(skipping.drafters)) == ("skipping 3 at 4 bits and lookup", 1)


def test_chunks_and_stats_tell_which_rung_guessed_each_token(smol):
    prompt = "Describe foxes, and then say 'the quick brown fox jumps over the lazy dog' twice."
    options = dict(temperature=0.3, seed=1, rule="rejection", max_new_tokens=64)
    chunks = list(smol.stream(prompt, **options))
    assert all((x.origin == "accepted") == (x.rung is not None) for x in chunks)
    stats = chunks[-1].result.stats
    assert Counter(x.rung for x in chunks if x.rung) == {
        "lookup": stats.num_lookup_tokens,
        "early-exit": stats.num_early_exit_tokens,
        "low-bit": stats.num_low_bit_tokens,
    }
    assert stats.mean_acceptance_length > 2.5


def test_a_rounded_lm_heads_best_tokens_have_the_exact_scores():
    pipeline = tiny.pipeline()
    draft = pipeline.drafts.choose(Options(draft="low-bit"))
    tree = Tree.chain(draft.runner.prefill(PROMPT), tiny.tokens(8, 1))
    (scores,) = draft.drafter.step([(None, tree)])
    logits = np.stack([scores.of_row(row) for row in range(len(tree))])
    (exact,) = draft.runner.logits([tree.rows()])  # Of the draft's own final states.
    error = np.take_along_axis(abs(logits - exact), exact.argsort(1), 1)
    assert error[:, -2:].max() < 1e-4 < error[:, :100].mean()
