"""Whatever is drafted, the outcome is that of plain decoding."""

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import run

from selfspec.engine.stats import Stats

PROMPT = tiny.tokens(12)
WARM = dict(temperature=1.5, seed=3)


def outcome(chunks):
    result = chunks[-1].result
    assert "".join(chunks) == result.text
    return result.token_ids, result.text, result.finish_reason, result.stats.num_decoded_tokens


@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
@pytest.mark.parametrize("sampling", [{}, WARM, dict(repetition_penalty=1.6)])
@pytest.mark.parametrize("rights", [[5], [0], [2, None, 4, 0, 1, None, 5, 3]])
def test_perfect_wrong_and_mixed_drafts(family, sampling, rights):
    model = tiny.model(family)
    plain = outcome(run(model, PROMPT, 40, **sampling))
    assert outcome(run(model, PROMPT, 40, plain[0], rights, **sampling)) == plain


@pytest.mark.parametrize("slot", range(14))
def test_end_token_stop_string_and_limit_at_every_slot(slot):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    truth = outcome(run(model, PROMPT, 30, **WARM))[0]
    text = tokenizer.decode(truth[slot : slot + 2], skip_special_tokens=True)
    for count, options in [
        (slot + 1, {}),
        (30, dict(ends={truth[slot]})),
        (30, dict(ends={truth[slot + 1], truth[slot]})),
        (30, dict(stops=[text, tokenizer.decode(truth[slot + 2])])),
    ]:
        options |= dict(WARM, tokenizer=tokenizer)
        plain = outcome(run(model, PROMPT, count, **options))
        assert outcome(run(model, PROMPT, count, truth, [5], **options)) == plain
        if "stops" not in options:
            assert len(plain[0]) <= slot + 1
            assert plain[2] == ("stop" if "ends" in options else "length")


@given(
    st.lists(st.sampled_from([None, 0, 1, 3, 9]), min_size=1),
    st.integers(1, 9),
    st.integers(1, 40),
    st.sets(st.integers(0, 258), max_size=30),
)
def test_any_schedule_of_drafts_and_ends(rights, length, count, ends):
    model = tiny.model("falcon_h1")
    truth = outcome(run(model, PROMPT, 50, **WARM))[0]
    expected = next(
        (truth[: i + 1] for i, t in enumerate(truth[:count]) if t in ends), truth[:count]
    )
    assert outcome(run(model, PROMPT, count, truth, rights, length, ends, **WARM))[0] == expected


@pytest.mark.parametrize("length", [23, 24, 25])
def test_rollback_around_a_full_window(length):
    model, prompt = tiny.model("mistral"), tiny.tokens(length)
    plain = outcome(run(model, prompt, 30, **WARM))
    assert outcome(run(model, prompt, 30, plain[0], [1, 4, 0], **WARM)) == plain


def test_a_draft_never_crosses_the_context_limit():
    model = tiny.ours(tiny.build("gpt2", max_position_embeddings=20))
    plain = outcome(run(model, PROMPT, 99))
    assert (len(plain[0]), plain[2]) == (8, "length")
    assert outcome(run(model, PROMPT, 99, plain[0] + [0] * 9, [9], 9)) == plain


def test_counts_and_origins_of_scripted_rounds():
    model = tiny.model("llama")
    truth = outcome(run(model, PROMPT, 30))[0]
    chunks = run(model, PROMPT, 12, truth, [3, 1, None, 0], 3)
    assert "".join(chunk.origin[0] for chunk in chunks) == "paaabarpraab"
    stats = chunks[-1].result.stats
    assert (stats.num_spec_steps, stats.num_draft_tokens, stats.num_accepted_draft_tokens) == (
        5,
        11,
        6,
    )
    assert (stats.draft_acceptance_rate, stats.mean_acceptance_length) == (6 / 11, 2.2)
    assert 0 < stats.draft_seconds + stats.verify_seconds < stats.decode_seconds


def test_no_drafts_divide_by_nothing():
    derived = Stats().as_dict()
    assert (
        derived["draft_acceptance_rate"],
        derived["mean_acceptance_length"],
        derived["tokens_per_second"],
    ) == (0, 1, 0)
