"""One request does only so much in a step. The clock here moves only when slow work is done."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny

from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.drafting.recall import Recall
from selfspec.engine import generation, sequence, time_slices
from selfspec.engine.generation import Extras, Tenant
from selfspec.engine.results import result_of
from selfspec.options import Options
from selfspec.sampling.constraint import Constraint
from selfspec.sampling.sampling import Bias, Sampling

PLAIN = Options(max_new_tokens=12, temperature=0)
SAMPLED = PLAIN.but(temperature=0.7, top_p=0.9, seed=1)
PROMPT = tiny.tokens(65, below=12)


class Clock:
    def __init__(self, monkeypatch):
        self.calls, self._patch = 0, monkeypatch
        monkeypatch.setattr(
            time_slices, "perf_counter", lambda: 0.6 * time_slices.SECONDS * self.calls
        )

    def slow(self, owner, name, when=lambda *_: True):
        """Two calls of it will use up a slice."""
        real = getattr(owner, name)

        def call(*arguments):
            self.calls += bool(when(*arguments))
            return real(*arguments)

        self._patch.setattr(owner, name, call)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def beside_a_stream(pipeline, clock, choices):
    """Runs them to their end, and returns the most slow calls in a step. The stream never waits."""
    engine, most = pipeline.engine, 0
    steady = pipeline.generation(
        [200], False, PLAIN.but(max_new_tokens=900, draft="none"), Extras()
    )
    for added in *choices[:8], steady, *choices[8:]:
        engine.add(added)
    while not steady.decoding or engine.scheduler.running != [steady] or engine.scheduler.waiting:
        calls, chunks = clock.calls, len(steady.chunks)
        engine.step()
        most = max(most, clock.calls - calls)
        assert len(steady.chunks) > chunks or not chunks
        assert sum(not x.finished for x in engine.scheduler.running) <= PLAIN.batch_size
    return most


def choices(pipeline, options, extras=None, count=20, prompt=PROMPT):
    extras = extras or Extras()
    return [pipeline.generation(prompt, False, options, extras) for _ in range(count)]


def reply(made):
    result = result_of(made.chunks)
    return result.token_ids, result.finish_reason, made.logprobs, made.prompt_logprobs


def alone(pipeline, options, extras):
    (made,) = choices(pipeline, options.but(draft="none"), replace(extras, slice_key=None), 1)
    pipeline.engine.add(made)
    pipeline.engine.run_until(lambda: made.finished)
    pipeline.engine.forget()
    return reply(made)


GRAMMAR = PLAIN.but(regex="[0-9]{3}c{200}")
HEAVY = {
    "masks": (Constraint, "mask", GRAMMAR, {}),
    "forced tokens": (Constraint, "forced", GRAMMAR, {}),
    "sampling": (Sampling, "probabilities", SAMPLED, {}),
    "a bias": (Bias, "add", PLAIN, dict(bias=Bias(len(PROMPT), 0.1, 0.1, {5: 100}))),
    "logprobs": (generation, "logprob", PLAIN.but(logprobs=True), dict(top_logprobs=3)),
    "an echo": (generation, "logprob", PLAIN.but(max_new_tokens=0), dict(prompt_logprobs=True)),
    "copies": (State, "copy", PLAIN, {}),
    "recall": (Recall, "observe", PLAIN, {}),
}


@pytest.mark.parametrize("kind", HEAVY)
def test_slow_work_is_spread_over_steps_and_changes_no_reply(clock, kind):
    pipeline, (owner, name, options, more) = tiny.pipeline(head=True), HEAVY[kind]
    expected, extras = alone(pipeline, options, Extras(**more)), Extras(**more)
    clock.slow(owner, name)
    heavy = choices(pipeline, options, extras)
    assert 0 < beside_a_stream(pipeline, clock, heavy) <= 6  # Two in each part of a step.
    assert [reply(x) for x in heavy] == [expected] * len(heavy)


def test_a_grammar_that_dictates_too_much_fails_over_several_steps(clock):
    pipeline = tiny.pipeline()
    heavy = choices(pipeline, PLAIN.but(regex="[0-9]{3}c{20000}"), count=15)
    clock.slow(Constraint, "check"), clock.slow(Constraint, "forced")
    assert beside_a_stream(pipeline, clock, heavy) <= 4
    assert all("dictates over" in str(x.error) for x in heavy)


def test_caches_are_copied_and_grown_a_few_blocks_at_a_time(clock):
    pipeline, prompt = tiny.pipeline(), tiny.tokens(150)
    options = PLAIN.but(max_new_tokens=20, draft="none")
    expected = pipeline.generate(prompt, **vars(options)).token_ids
    pipeline.engine.forget()
    clock.slow(State, "_grow", lambda state, *_: state.length)
    heavy = choices(pipeline, options, count=15, prompt=prompt)
    assert beside_a_stream(pipeline, clock, heavy) == 2
    assert [reply(x)[0] for x in heavy] == [expected] * 15


def test_a_text_goes_on_while_its_caches_grow(clock):
    pipeline, options = tiny.pipeline(), PLAIN.but(max_new_tokens=300, draft="none")
    expected = pipeline.generate(PROMPT[:9], **vars(options)).token_ids
    pipeline.engine.forget()
    clock.slow(State, "_grow", lambda state, *_: state.length)
    pipeline.engine.add(made := choices(pipeline, options, count=1, prompt=PROMPT[:9])[0])
    for _ in expected:
        pipeline.engine.step()
    assert clock.calls > 4 and reply(made)[0] == expected


def test_a_prefix_is_copied_once_into_caches_with_room_for_its_prompt(clock):
    pipeline, text = tiny.pipeline(), tiny.tokens(600)
    pipeline.generate(text, **vars(PLAIN))
    clock.slow(State, "_grow")
    pipeline.generate([*text[:250], *tiny.tokens(40, 5)], **vars(PLAIN))
    assert clock.calls == len(pipeline.model.route) + 1  # And the hidden states.


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_prefix_is_not_taken_over_while_it_is_being_copied(clock, cancelled):
    pipeline, text = tiny.pipeline(), tiny.tokens(400)
    prompts = text[:130], [*text[:100], *tiny.tokens(300, 5)], [*text[:120], 7]
    expected = [pipeline.generate(x, **vars(PLAIN)).token_ids for x in prompts]
    pipeline.engine.forget()
    pipeline.generate(text, **vars(PLAIN))
    clock.slow(State, "_grow")
    copying, *later = (choices(pipeline, PLAIN, count=1, prompt=x)[0] for x in prompts)
    for made in copying, *later:
        pipeline.engine.add(made)
    pipeline.engine.step()
    assert copying.cached == 129 and not any(x.joined for x in later)
    if cancelled:
        copying.cancel()
    pipeline.engine.run_until(lambda: all(x.finished for x in later))
    assert [reply(x)[0] for x in later] == expected[1:] and not pipeline.engine.scheduler.waiting
    assert cancelled or reply(copying)[0] == expected[0]


@pytest.mark.parametrize("new_tokens", [1, 30])
def test_recall_learns_the_same_from_a_long_prompt_in_pieces(clock, monkeypatch, new_tokens):
    pipeline, prompt = tiny.pipeline(), tiny.tokens(500, below=40)
    options, store = PLAIN.but(max_new_tokens=new_tokens, draft="lookup"), pipeline.engine.store
    clock.slow(Recall, "observe")
    learned = []
    for name, most in ("whole", 2048), ("pieces", 32):
        monkeypatch.setattr(sequence, "MOST_TAUGHT", most)
        heavy = choices(pipeline, options, Extras(tenant=Tenant(name, True)), 1, prompt)
        assert beside_a_stream(pipeline, clock, heavy) <= 4
        counts = Counter(prompt[:-1]).items()
        learned.append(np.concatenate([store.entries(name, x)[:count] for x, count in counts]))
    assert clock.calls > 500 // 32 and learned[0].tobytes() == learned[1].tobytes()


def test_the_drafts_of_a_request_fit_in_a_chunk(clock, monkeypatch):
    pipeline, rows, run = tiny.pipeline(), [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda x, trees: (run(x, trees), rows.append(sum(map(len, trees))))
    )
    options = PLAIN.but(regex="c{200}", max_new_tokens=40, num_draft_tokens=20)
    beside_a_stream(pipeline, clock, heavy := choices(pipeline, options))
    assert max(rows) <= pipeline.model.chunk + 1
    assert all(x.stats.num_accepted_draft_tokens > 20 for x in heavy)


def test_a_seeded_reply_that_depends_on_its_drafts_ignores_the_clock(clock):
    pipeline = tiny.pipeline(head=True)
    options = SAMPLED.but(rule="rejection", num_draft_tokens=9, draft="early-exit")
    expected = pipeline.generation(PROMPT, False, options)
    pipeline.engine.add(expected)
    pipeline.engine.run_until(lambda: expected.finished)
    clock.slow(Sampling, "probabilities")
    beside_a_stream(pipeline, clock, heavy := choices(pipeline, options, count=12))
    assert [reply(x) for x in heavy] == [reply(expected)] * 12
