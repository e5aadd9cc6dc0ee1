"""Recall: what it guesses, what it keeps, and for whom."""

from itertools import cycle

import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

from selfspec.analysis.benchmark import ours
from selfspec.blocks.readout import Logits
from selfspec.drafting.recall import Recall
from selfspec.drafting.recalled import library
from selfspec.drafting.recalled.library import Library
from selfspec.drafting.recalled.store import MOST_ENTRIES, Store
from selfspec.drafting.source import Context, Verified
from selfspec.engine.generation import Extras, Tenant
from selfspec.engine.results import result_of
from selfspec.engine.streams import in_order, stream
from selfspec.kernels.cpu.votes import ENTRY, note_likeliest
from selfspec.kernels.rows import chain
from selfspec.loading.opening import open_model
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.planning.budget import Budget
from selfspec.prompt_file import Entry
from selfspec.sampling.rules import Rule
from selfspec.sampling.sampling import Sampling

STATES = np.random.default_rng(0).standard_normal((50, 512))
PROMPT = tiny.tokens(20)
GREEDY = dict(temperature=0, max_new_tokens=40, draft="lookup", num_draft_tokens=4)


def reading(tokens, states=None, **context):
    """A source that has seen a prompt, and the first token after it. States are by number."""
    recall = Recall(Context(list(tokens), Rule(Sampling()), **context))
    *prompt, newest = tokens
    logits = np.zeros((1, 50), np.float32)
    logits[0, newest] = 5
    final = STATES[states or prompt]
    recall.observe(Verified(0, prompt, chain(len(prompt)), len(prompt) - 1, final, Logits(logits)))
    return recall


def recalling(family="llama", **options):
    return Pipeline(tiny.target(family), None, Options(**GREEDY | options), "none")


def counts(result):
    return result.stats.num_draft_tokens, result.stats.num_accepted_draft_tokens


def test_the_longest_match_wins_among_like_states_and_is_followed():
    recall = reading([1, 2, 3, 4, 9, 8, 3, 5, 1, 2, 3], [0] * 10)
    estimates = recall.propose(())
    assert list(estimates) == [4, 5] and estimates[4] > 0.5 > estimates[5]
    assert list(recall.propose((4,))) == [9] and list(recall.propose((5,))) == [1]
    assert recall.propose((47,)) == {}
    assert list(recall.propose((47, 9))) == [8]


@pytest.mark.parametrize(("state", "wanted"), [(10, 4), (20, 5)])
def test_the_likest_state_wins_among_equal_matches(state, wanted):
    recall = reading([1, 3, 4, 2, 3, 5, 6, 3], [10, 11, 12, 20, 21, 22, state])
    assert recall.propose(())[wanted] > 0.9


def test_a_rejected_row_teaches_what_the_model_would_have_said_after_it():
    recall = reading([1, 2])
    logits = np.zeros((2, 50), np.float32)
    logits[0, 3], logits[1, [8, 9]] = 9, (9, 8)
    recall.context.tokens.append(3)
    recall.observe(Verified(1, [2, 7], [-1, 0], 0, STATES[[2, 7]], Logits(logits)))
    assert next(iter(recall.propose((7,)))) == 8


def test_the_token_that_came_counts_though_the_model_preferred_others():
    recall = reading([1, 2])
    logits = np.zeros((1, 50), np.float32)
    logits[0, [3, 4, 5]] = 1
    recall.context.tokens.append(30)  # As a grammar or a penalty may choose.
    recall.observe(Verified(1, [2], [-1], 0, STATES[[2]], Logits(logits)))
    assert next(iter(recall.propose((2,)))) == 30


@pytest.mark.parametrize("size", [1, 2, 63, 64, 1000])
def test_the_likeliest_tokens_are_those_that_sorting_finds(size):
    logits = np.random.default_rng(size).standard_normal((20, size)).astype(np.float32)
    note_likeliest(logits, entries := np.zeros(20, ENTRY))
    best = np.argsort(-logits)[:, :3]
    assert (entries["next"][:, 1 : 1 + size] == best).all()
    assert entries["shares"].sum(1) == pytest.approx(1)


def test_a_full_token_forgets_rejected_rows_first_and_then_the_oldest():
    store, entries = Store(), np.zeros(MOST_ENTRIES + 3, ENTRY)
    entries["history"], entries["rejected"][[100, 200]] = range(len(entries)), 1
    store.add("", [7] * len(entries), entries)
    assert set(range(len(entries))) - set(store.entries("", 7)["history"]) == {0, 100, 200}
    assert store.count == MOST_ENTRIES


def test_a_full_store_forgets_the_tokens_that_were_seen_longest_ago():
    store, entry = Store(), np.zeros(1, ENTRY)
    store.most_bytes = 20_000
    for token in range(200):
        store.add("a", [token], entry)
        if token % 10 == 0:
            store.add("b", [0], entry)
        assert store.bytes <= store.most_bytes
    assert len(store.entries("b", 0)) == 20
    assert [len(store.entries("a", token)) for token in (0, 100, 190, 199)] == [0, 0, 1, 1]


def test_a_beginning_that_prompts_share_is_stored_once():
    store = Store()
    for ending in range(30, 40):
        reading([*range(20), ending, 0], store=store)
    assert store.count == 21 + 9 * 2


def test_a_beginning_that_keeps_coming_stays_in_a_full_store_and_its_holes_are_filled():
    store = Store()
    reading([*range(20), 0], store=store)
    del store._entries["", 3]
    store.count, store.most_bytes = store.count - 1, store.bytes + 8000
    for ending in range(20, 50):
        reading([*range(20), ending, 0], store=store)
    assert [len(store.entries("", token)) for token in (0, 3, 18, 20, 49)] == [1, 1, 1, 0, 1]


def test_a_text_that_rested_is_learned_when_it_drafts_again_or_ends(monkeypatch):
    def learned(plans):
        monkeypatch.setattr(Budget, "may_plan", lambda _: next(plans))
        pipeline = recalling(num_draft_tokens=None)
        pipeline.costs.fixed = True
        pipeline.generate(PROMPT)
        held = (pipeline.engine.store.entries("", x) for x in range(pipeline.model.vocabulary))
        return {
            (token, x["before"].tobytes(), x["after"].tobytes(), x["history"], x["next"][0])
            for token, entries in enumerate(held)
            for x in entries[entries["rejected"] == 0]
        }

    always = learned(cycle([True]))
    assert len(always) == len(PROMPT) + 39
    assert learned(cycle([False])) == learned(cycle([False, False, True, True])) == always


def test_a_text_that_runs_out_of_memory_for_recall_fails_alone(monkeypatch):
    def observe(self, verified, real=Recall.observe):
        if len(verified.tokens) > 50:
            raise MemoryError
        real(self, verified)

    monkeypatch.setattr(Recall, "observe", observe)
    pipeline = recalling()
    pipeline.engine.add(long := pipeline.request(tiny.tokens(60, 1)))
    assert len(pipeline.generate(PROMPT).token_ids) == 40 and isinstance(long.error, MemoryError)


@pytest.mark.parametrize("family", ["llama", "falcon_h1", "qwen3_5_text"])
def test_an_earlier_reply_is_recalled_until_it_is_forgotten(family):
    pipeline = recalling(family)
    first, second = pipeline.generate(PROMPT), pipeline.generate(PROMPT)
    assert first.token_ids == second.token_ids
    assert second.stats.draft_acceptance_rate > 0.9 > 2 * first.stats.draft_acceptance_rate
    pipeline.engine.forget()
    assert counts(pipeline.generate(PROMPT)) == counts(first)


def test_a_prompt_is_recalled_though_its_prefix_was_read_without_drafts():
    pipeline, prompt = recalling(), tiny.tokens(200)
    alone = counts(pipeline.generate(prompt))
    pipeline.engine.forget()
    pipeline.generate(prompt, draft="none")
    assert counts(pipeline.generate(prompt)) == alone and alone[0] > 50


def test_one_tenants_text_changes_neither_the_drafts_nor_the_counts_of_another():
    def rounds(pipeline, name, prompt):
        options = Options(temperature=0, max_new_tokens=60, draft="lookup")
        request = pipeline.generation(prompt, False, options, Extras(tenant=Tenant(name, True)))
        trees, verified = [], request.verified
        request.verified = lambda tree, logits: (trees.append(tree.tokens), verified(tree, logits))
        return counts(result_of(stream(pipeline.engine, request))), trees

    def second_reply(before):
        pipeline = tiny.pipeline()
        pipeline.costs.fixed = True
        rounds(pipeline, "b", tiny.tokens(90, 1))
        for name in before:
            rounds(pipeline, name, PROMPT)
        return rounds(pipeline, "b", PROMPT)

    assert second_reply("aac") == second_reply("") != second_reply("b")


def test_seeded_rejection_owes_nothing_to_other_texts():
    pipeline = recalling(temperature=0.3, rule="rejection")
    alone = pipeline.generate(PROMPT, seed=1)
    for _ in range(5):
        pipeline.generate(PROMPT)
    again = pipeline.generate(PROMPT, seed=1)
    assert (again.token_ids, counts(again)) == (alone.token_ids, counts(alone))


def test_a_benchmark_never_times_a_reply_that_the_store_has_seen():
    contender = ours(recalling())
    assert counts(contender(Entry(PROMPT)).result) == counts(contender(Entry(PROMPT)).result)


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_unseeded_samples_have_the_exact_distribution_in_batches_with_a_full_store(
    family, monkeypatch
):
    size, runs, prompt = 3, 1500, [0, 1, 2, 1]
    module = tiny.build(family, vocab_size=size)
    pipeline = Pipeline(open_model(module).load(), head="none")
    pipeline.costs.fixed, pipeline.engine.store.most_bytes = True, 100_000
    seeds, default_rng = iter(range(runs)), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda _: default_rng(next(seeds)))
    options = dict(draft="lookup", temperature=1.5, max_new_tokens=4)
    requests = (pipeline.request(prompt, **options) for _ in range(runs))
    replies = [result_of(x) for _, x in in_order(pipeline.engine, requests, lambda x: x, 8)]
    assert sum(x.stats.num_lookup_tokens for x in replies) > runs / 5
    assert pipeline.engine.store.count < runs
    assert tiny.surprise(module, prompt, replies, 1.5) < 3.5


@pytest.fixture
def with_library(fresh_cache):
    """A pipeline whose model has a library of its own reply to `PROMPT`."""
    first = recalling()
    first.generate(PROMPT)
    held = [first.engine.store.entries("", token) for token in range(first.model.vocabulary)]
    tokens = np.repeat(np.arange(len(held)), list(map(len, held)))
    Library.of(tokens, np.concatenate(held)).save(first.target.facts)
    return lambda **given: Pipeline(first.target, None, first.defaults, "none", **given)


def test_a_library_serves_every_text_that_may_depend_on_it(with_library):
    def acceptance(pipeline, **options):
        return pipeline.generate(PROMPT, **options).stats.draft_acceptance_rate

    assert acceptance(with_library()) > 0.9
    assert acceptance(with_library(isolated=True)) < 0.5
    assert acceptance(with_library(), rule="rejection", seed=0, temperature=1e-4) < 0.5


@pytest.mark.parametrize("fault", ["cut", "newer", "misshapen", "wild"])
def test_a_damaged_library_changes_no_reply(with_library, fresh_cache, caplog, fault):
    wanted, (path,) = with_library().generate(PROMPT).token_ids, fresh_cache.glob("recall/*")
    noise = np.random.default_rng(0).integers(0, 256, 500 * ENTRY.itemsize, np.uint8)
    tensors = {"entries": noise[: 100 if fault == "misshapen" else None], "starts": np.arange(999)}
    save_file(tensors, path, {"format_version": "2" if fault == "newer" else "1"})
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:300])
    assert with_library().generate(PROMPT).token_ids == wanted
    assert ("Passing over" in caplog.text) == (fault != "wild")


def test_a_library_makes_room_at_the_cost_of_its_commonest_tokens(monkeypatch):
    monkeypatch.setattr(library, "MOST_BYTES", 10 * ENTRY.itemsize)
    tokens, entries = np.array([5] * 20 + [2] * 9 + [3, 0]), np.zeros(31, ENTRY)
    entries["history"] = range(31)
    kept = [Library.of(tokens, entries).entries(x)["history"].tolist() for x in range(7)]
    assert kept == [[30], [], [20, 21, 22, 23], [29], [], [0, 1, 2, 3], []]
