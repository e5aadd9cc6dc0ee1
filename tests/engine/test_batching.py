"""A request's ids do not depend on what runs beside it, or ran before it."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import selfspec
from selfspec.blocks.runner import Runner
from selfspec.engine.results import result_of
from selfspec.engine.streams import in_order
from selfspec.kernels.rows import MAX_ROWS

SHARED = tiny.tokens(230)
DRAFTS = [
    dict(draft="none"), dict(draft="auto"), dict(draft="lookup"), dict(num_draft_tokens=9),
    dict(draft="layer-skip", num_draft_tokens=2), dict(draft="early-exit", exit_layer=2),
    dict(draft_bits=4), dict(draft="low-bit"), dict(draft="early-exit", draft_bits=8),
]  # fmt: skip
SAMPLING = [
    {}, dict(repetition_penalty=1.3), dict(temperature=0.8, seed=1),
    dict(temperature=0.5, seed=2, rule="rejection"),
]  # fmt: skip
REQUESTS = st.fixed_dictionaries(
    dict(
        shared=st.sampled_from([0, 0, 40, 130, 230]),
        own=st.integers(1, 110),
        draft=st.sampled_from(DRAFTS),
        sampling=st.sampled_from(SAMPLING),
        limit=st.integers(1, 30),
        stop=st.lists(st.sampled_from("aeiou019"), max_size=4),
        joins=st.integers(0, 12),
        cancelled=st.none() | st.integers(0, 25),
    )
)


@pytest.fixture
def passes(monkeypatch):
    """The rows of each text in each pass of the full model."""
    seen, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, x: (seen.append([*map(len, x)]), run(self, x)))
    return seen


@pytest.mark.parametrize("family", tiny.FAMILIES)
@settings(max_examples=12)
@given(st.lists(REQUESTS, min_size=2, max_size=8), st.sampled_from([2, 3, 16]))
def test_same_ids_alone_and_in_any_batch(family, plans, batch_size):
    pipeline, expected, requests = tiny.pipeline(family, head=True), [], []
    for number, plan in enumerate(plans):
        prompt = SHARED[: plan["shared"]] + tiny.tokens(plan["own"], number, below=12)
        options = plan["sampling"] | dict(max_new_tokens=plan["limit"], stop=plan["stop"])
        # Under `rejection` alone, the text depends on the draft.
        draft = plan["draft"] if "rule" in options else dict(draft="none")
        expected.append(pipeline.generate(prompt, **options, **draft))
        pipeline.engine.forget()
        requests.append(pipeline.request(prompt, batch_size=batch_size, **options, **plan["draft"]))

    step = 0
    while not all(request.finished for request in requests):
        for plan, request in zip(plans, requests, strict=True):
            if plan["joins"] == step:
                pipeline.engine.add(request)
            if plan["cancelled"] == step:
                request.cancel()
        pipeline.engine.step()
        step += 1

    for plan, request, alone in zip(plans, requests, expected, strict=True):
        ids = [token for chunk in request.chunks for token in chunk.token_ids]
        assert not request.error and ids == alone.token_ids[: len(ids)]
        if plan["cancelled"] is None:
            result = result_of(request.chunks)
            assert (ids, result.text) == (alone.token_ids, alone.text)
            assert result.finish_reason == alone.finish_reason
    assert not pipeline.engine.scheduler.running


@pytest.mark.parametrize("size", [1, 4])
def test_generate_batch_keeps_the_order_and_the_batch_size(passes, size):
    decoder, prompts = tiny.decoder(head=True), [f"Prompt {n}" * n for n in range(1, 8)]
    expected = [decoder.generate(prompt, max_new_tokens=12).token_ids for prompt in prompts]
    passes.clear()
    results = decoder.generate_batch(iter(prompts), max_new_tokens=12, batch_size=size)
    assert [result.token_ids for result in results] == expected
    assert max(map(len, passes)) == size


def test_generate_batch_names_a_bad_prompt_before_any_work(passes):
    decoder = tiny.decoder()
    passes.clear()
    with pytest.raises(selfspec.SelfspecError, match=r"prompts\[1\]"):
        decoder.generate_batch(["Hi", [9999]])
    with pytest.raises(selfspec.SelfspecError, match="list of prompts"):
        decoder.generate_batch("Hi")
    assert decoder.generate_batch([]) == [] == passes


def test_seconds_count_from_when_a_request_joins():
    first, *_, last = tiny.pipeline().generate_batch(["a"] * 4, max_new_tokens=300, batch_size=1)
    assert last.stats.prefill_seconds < first.stats.decode_seconds


def test_a_long_prompt_is_read_in_chunks_while_a_reply_goes_on(passes):
    pipeline = tiny.pipeline()
    reply = pipeline.stream([1], draft="none")
    next(reply)
    passes.clear()
    pipeline.generate(tiny.tokens(400), draft="none", max_new_tokens=1)
    assert passes == [[1, MAX_ROWS - 1]] * 4 + [[1, 20]]


def test_requests_wait_for_memory(passes):
    pipeline = tiny.pipeline()
    runner = pipeline.drafts.choose(pipeline.defaults).runner
    pipeline.engine.scheduler.memory_limit = 2.5 * runner.most_bytes(10)
    passes.clear()
    assert len(pipeline.generate_batch([[n] for n in range(6)], max_new_tokens=9)) == 6
    assert max(map(len, passes)) == 2
    pipeline.engine.scheduler.memory_limit = 0
    assert len(pipeline.generate([1], max_new_tokens=9).token_ids) == 9


def test_a_request_that_fails_leaves_the_others_alone():
    pipeline = tiny.pipeline()
    expected = pipeline.generate("b", max_new_tokens=20).token_ids
    bad, good = (pipeline.request(text, max_new_tokens=20) for text in "ab")
    bad.planner.context.rule.choose = lambda *_: 1 / 0
    pipeline.engine.add(bad), pipeline.engine.add(good)
    pipeline.engine.run_until(lambda: good.finished)
    assert isinstance(bad.error, ZeroDivisionError) and result_of(good.chunks).token_ids == expected


def test_threads_share_passes(passes):
    decoder, together = tiny.decoder("falcon_h1"), threading.Barrier(4)

    def reply(prompt):
        stream = decoder.stream(prompt, draft="none", max_new_tokens=200)
        next(stream)
        together.wait()
        return result_of(stream).token_ids

    expected = [decoder.generate(x, max_new_tokens=200).token_ids for x in "abcd"]
    passes.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, "abcd")) == expected
    assert len(passes) < 400


@pytest.mark.parametrize("where", ["run_both", "read_out", "commit"])
def test_ctrl_c_in_a_step_leaves_the_others_texts_as_they_were(monkeypatch, where):
    pipeline = tiny.pipeline("falcon_h1", head=True)
    options = dict(temperature=1, seed=1, rule="rejection", num_draft_tokens=3, max_new_tokens=30)
    expected, real = pipeline.generate("a", **options).token_ids, getattr(Runner, where)
    next(other := pipeline.stream("a", **options))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, where, lambda *x: (real(*x), signal.raise_signal(signal.SIGINT))[0])
        pipeline.generate("b")
    assert result_of(other).token_ids == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_pass_that_fails_ends_its_batch_and_no_later_request(monkeypatch):
    pipeline, commit = tiny.pipeline("falcon_h1"), Runner.commit
    expected = pipeline.generate("a", max_new_tokens=20).token_ids
    other = pipeline.stream("a", draft="none")
    next(other), next(other)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Runner, "commit", lambda *args: (commit(*args), sys.exit()))
        pipeline.generate("b")
    with pytest.raises(selfspec.SelfspecError, match="cut this request short"):
        list(other)
    assert pipeline.generate("a", max_new_tokens=20).token_ids == expected


def test_a_cache_that_cannot_grow_ends_its_own_request_alone():
    pipeline = tiny.pipeline()
    pipeline.engine.add(large := pipeline.request("a"))
    pipeline.engine.step()
    large.state.reserve = lambda *_: bytearray(1 << 60)
    assert len(pipeline.generate("b", max_new_tokens=9).token_ids) == 9
    assert isinstance(large.error, MemoryError)


def test_a_request_does_not_wait_for_anothers_whole_backlog(passes):
    pipeline = tiny.pipeline()
    request = partial(pipeline.request, draft="none", max_new_tokens=10, batch_size=4)
    with closing(in_order(pipeline.engine, [[n] for n in range(99)], request, 4)) as backlog:
        next(next(backlog)[1])
        passes.clear()
        pipeline.generate("a", draft="none", max_new_tokens=2)
    assert len(passes) <= 10 + 2


def test_the_drop_in_batches_its_rows(passes):
    module, words = tiny.build("llama"), tiny.tokenizer()
    inputs = words(
        ["one", "three", "eleven"], return_tensors="pt", padding=True, padding_side="left"
    )
    module.generate(**inputs, max_new_tokens=5, custom_generate=selfspec.speculate)
    assert [3, 5, 6] in passes and max(map(len, passes[passes.index([3, 5, 6]) + 1 :])) == 3


def test_the_command_batches_a_file(capsys, folder, tmp_path, passes):
    (tmp_path / "p.txt").write_text("first\nsecond\nthird\n")
    args = "generate", "--model", folder, "--prompts", tmp_path / "p.txt", "--max-new-tokens", 9
    alone = tiny.cli(capsys, *args, "--batch-size", 1)[1]
    assert max(map(len, passes)) == 1
    assert tiny.cli(capsys, *args)[1] == alone and max(map(len, passes)) == 3


def rows_read(pipeline, passes, prompt):
    """Checks the reply against a cold one."""
    options = dict(draft="none", max_new_tokens=3, logprobs=True)
    cold = selfspec.Decoder(type(pipeline)(pipeline.target, head="none")).generate(
        prompt, **options
    )
    passes.clear()
    assert pipeline.generate(prompt, **options).logprobs == cold.logprobs
    return sum(map(sum, passes)) - 2


@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
def test_a_shared_beginning_is_read_once(passes, family):
    pipeline, shared = tiny.pipeline(family), tiny.tokens(700)
    first, second, third = (shared + [n] * 50 for n in (256, 257, 258))
    assert rows_read(pipeline, passes, first) == 750
    assert rows_read(pipeline, passes, tiny.tokens(300, seed=1)) == 300
    most = 50 + (700 % MAX_ROWS if family in tiny.HYBRIDS else 0)
    assert rows_read(pipeline, passes, second) == most
    assert rows_read(pipeline, passes, third) <= most


@pytest.mark.parametrize("family", ["mistral", "gemma4_text"])
def test_a_window_that_has_slid_on_goes_back_to_a_snapshot(passes, family):
    pipeline, shared = tiny.pipeline(family), tiny.tokens(400)
    first, second, third = (shared + [n] * 400 for n in (256, 257, 258))
    assert rows_read(pipeline, passes, first) == 800
    assert rows_read(pipeline, passes, [*first[:-50], 1]) <= 2 * MAX_ROWS
    assert rows_read(pipeline, passes, second) == 800
    assert rows_read(pipeline, passes, third) == 400


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_batch_reads_its_shared_beginning_about_once(passes, family):
    pipeline, prompts = tiny.pipeline(family), [[*tiny.tokens(500), n, n] for n in range(8)]
    passes.clear()
    pipeline.generate_batch(prompts, max_new_tokens=1)
    assert sum(map(sum, passes)) < 700


def test_kept_states_are_bounded():
    pipeline = tiny.pipeline("falcon_h1")
    prefixes = pipeline.engine.scheduler.prefixes
    for seed in range(12):
        pipeline.generate(tiny.tokens(900, seed), max_new_tokens=1)
    assert len(prefixes.kept) == 8 and all(len(x.state.snapshots) <= 8 for x in prefixes.kept)
    prefixes.most_bytes = 2.5 * prefixes.kept[0].state.bytes
    pipeline.generate(tiny.tokens(900, 12), max_new_tokens=1)
    assert len(prefixes.kept) == 2
