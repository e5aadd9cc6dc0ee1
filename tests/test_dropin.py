"""Plain `generate` is the oracle."""

import gc
import weakref
from functools import partial

import pytest
import tiny
import torch
import transformers
from transformers import AutoModelForCausalLM

import selfspec
from selfspec import dropin
from selfspec.kernels.cpu import backend
from selfspec.pipeline import Pipeline

TOKENIZER = tiny.tokenizer()
TOKENIZER.padding_side = "left"
ONE = TOKENIZER(["one two one two one"], return_tensors="pt")
BATCH = TOKENIZER(
    ["abc abc abc abc", "z", "a longer prompt than the rest"], return_tensors="pt", padding=True
)


def both(module, inputs=ONE, **settings):
    outputs = []
    for custom in None, selfspec.speculate:
        torch.manual_seed(0)
        fresh = {k: v() if isinstance(v, partial) else v for k, v in settings.items()}
        outputs.append(
            module.generate(**inputs, **{"max_new_tokens": 30} | fresh, custom_generate=custom)
        )
    return outputs


@pytest.mark.parametrize("inputs", [ONE, BATCH], ids=["one", "padded"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_output_is_generates(family, inputs):
    assert torch.equal(*both(tiny.build(family), inputs))


def test_it_makes_a_rounded_copy_only_when_asked(caplog):
    module = tiny.build("llama")
    caplog.set_level("INFO", "selfspec")
    expected, _ = both(module)
    assert "a copy of the weights" not in caplog.text
    asking = partial(selfspec.speculate, draft_bits="auto")
    assert torch.equal(module.generate(**ONE, max_new_tokens=30, custom_generate=asking), expected)
    assert "a copy of the weights" in caplog.text


@pytest.fixture
def added(monkeypatch):
    """For each row that the engine is given: what drafts for it, and its longest chain."""
    add, rows = Pipeline.add_sequence, []

    def noting(*arguments):
        row = add(*arguments)
        rows.append((row.draft.spec.words, getattr(row.planner, "length", None)))
        return row

    monkeypatch.setattr(Pipeline, "add_sequence", noting)
    return rows


@pytest.fixture
def threads_used(monkeypatch):
    """The number of threads in each call of the kernels."""
    interpret, counts = backend.interpret, []
    monkeypatch.setattr(backend, "interpret", lambda *x: (counts.append(len(x[-1])), interpret(*x)))
    return counts


@pytest.mark.parametrize(
    ("options", "source"),
    [
        (dict(draft="none"), ""),
        (dict(draft="lookup", num_draft_tokens=3), "lookup"),
        (dict(exit_layer=3), "an exit at layer 3 and lookup"),
        (dict(draft="layer-skip", skip="2:mlp", num_draft_tokens=2), "skipping 2:mlp"),
        (dict(draft="low-bit", draft_bits=8), "the model at 8 bits"),
    ],
)
def test_generate_hands_on_the_options_of_drafts(added, options, source):
    module = tiny.build("llama")
    ours = module.generate(**ONE, max_new_tokens=30, custom_generate=selfspec.speculate, **options)
    assert torch.equal(ours, module.generate(**ONE, max_new_tokens=30))
    assert added == [(source, options.get("num_draft_tokens"))]


@pytest.mark.parametrize(
    "options",
    [
        dict(draft="quick"), dict(draft_bits=5), dict(exit_layer=0), dict(exit_layer=4),
        dict(skip="9"), dict(exit_layer=1, skip="2"), dict(draft="lookup", exit_layer=1),
        dict(num_draft_tokens=65), dict(threads=0), dict(threads=1.5),
    ],
    ids=str,
)  # fmt: skip
def test_options_are_refused_as_load_refuses_them(options):
    module = tiny.build("llama")
    with pytest.raises(selfspec.SelfspecError) as loading:
        selfspec.load(module, **options)
    with pytest.raises(selfspec.SelfspecError) as generating:
        module.generate(**ONE, max_new_tokens=3, custom_generate=selfspec.speculate, **options)
    assert str(generating.value) == str(loading.value)


def test_a_search_for_a_skip_set_finds_a_tokenizer_or_asks_for_one(folder, fresh_cache, added):
    settings = dict(ONE, max_new_tokens=3, skip="auto", custom_generate=selfspec.speculate)
    with pytest.raises(selfspec.SelfspecError, match="skip='auto', use functools"):
        tiny.build("llama").generate(**settings)
    AutoModelForCausalLM.from_pretrained(folder).generate(**settings)
    assert added[0][0].startswith("skipping")


@pytest.mark.skipif(backend.MOST_THREADS < 2, reason="one core")
def test_threads_change_between_calls_with_no_new_packing(threads_used, monkeypatch):
    module = tiny.build("llama")
    monkeypatch.setattr(backend, "default_threads", lambda: 2)
    for threads, expected in (1, 1), (2, 2), (1, 1), (None, 2), (10**6, backend.MOST_THREADS):
        threads_used.clear()
        module.generate(
            **ONE, max_new_tokens=3, custom_generate=selfspec.speculate, threads=threads
        )
        assert set(threads_used) == {expected}
        monkeypatch.setattr(dropin, "InMemory", None)


@pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])
def test_a_pipeline_takes_options_when_made_and_when_called(folder, added, threads_used, chat):
    prompts = [[{"role": "user", "content": x}] if chat else x for x in ("abc abc abc", "z")]
    make = partial(
        transformers.pipeline, "text-generation", folder, max_new_tokens=12, do_sample=False
    )
    plain = make()
    expected = plain(prompts, batch_size=2)
    options = dict(custom_generate=selfspec.speculate, draft="early-exit", exit_layer=1, threads=1)
    made = make(**options)
    assert made(prompts, batch_size=2) == plain(prompts, batch_size=2, **options) == expected
    assert made(prompts[0], exit_layer=3, num_draft_tokens=2) == expected[0]
    assert added == [("an exit at layer 1", None)] * 4 + [("an exit at layer 3", 2)]
    assert set(threads_used) == {1}


@pytest.mark.parametrize(
    "settings",
    [
        dict(do_sample=True, temperature=0.7, top_k=20, num_return_sequences=2),
        dict(repetition_penalty=1.3, no_repeat_ngram_size=3),
        dict(do_sample=True, eos_token_id=list(range(30)), pad_token_id=258, min_new_tokens=3),
    ],
)
def test_processors_sampling_and_rows_that_end_early(settings):
    assert torch.equal(*both(tiny.build("llama"), BATCH, **settings))


def test_stateful_processors_and_criteria_see_each_prefix_once():
    logs = []

    def spy(answer):
        logs.append(log := [])
        return [
            lambda ids, scores, **_: (log.append(ids.tolist()), answer(ids, scores, len(log)))[1]
        ]

    processor = partial(spy, lambda ids, scores, calls: scores.roll(calls // 7, -1))
    criterion = partial(
        spy, lambda ids, scores, calls: torch.tensor([calls > 4, calls > 20, calls > 9])
    )
    assert torch.equal(
        *both(tiny.build("llama"), BATCH, logits_processor=processor, stopping_criteria=criterion)
    )
    assert logs[:2] == logs[2:] and len(logs[0]) == 21


def test_scores_and_logits_in_a_dict():
    settings = dict(
        return_dict_in_generate=True, output_scores=True, output_logits=True, repetition_penalty=1.5
    )
    theirs, ours = both(
        tiny.build("llama"), BATCH, eos_token_id=list(range(30)), pad_token_id=258, **settings
    )
    assert type(ours) is type(theirs)
    for name in "sequences", "scores", "logits":
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-3, rtol=0)


class Recorder(list):
    def put(self, ids):
        self.append(ids.tolist())

    def end(self):
        self.append("end")


def test_streamers_and_stop_strings(folder):
    module, streams = AutoModelForCausalLM.from_pretrained(folder), [Recorder() for _ in range(3)]
    settings = dict(max_new_tokens=60, repetition_penalty=2.0)
    stop = [
        c
        for c in TOKENIZER.decode(module.generate(**ONE, **settings)[0, -50:])
        if c.isascii() and c.isalpha()
    ][:1]
    given = dict(stop_strings=stop, tokenizer=TOKENIZER)
    module.generate(**ONE, **settings, **given, streamer=streams[0])
    module.generate(
        **ONE, **settings, **given, streamer=streams[1], custom_generate=selfspec.speculate
    )
    module.generate(
        **ONE, **settings, custom_generate=partial(selfspec.speculate, streamer=streams[2], **given)
    )
    assert streams[0] == streams[1] == streams[2] and len(streams[0]) < 62


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(stop_strings="x", tokenizer=TOKENIZER), "functools.partial"),
        (dict(num_beams=2), "beam search"),
        (dict(prompt_lookup_num_tokens=3), "assisted generation"),
        (dict(output_hidden_states=True, return_dict_in_generate=True), "output_hidden_states"),
        (dict(attention_mask=BATCH.attention_mask.flip(1)), "padding"),
        (dict(inputs_embeds=torch.zeros(3, 29, 40)), "inputs_embeds"),
    ],
)
def test_refusals_name_the_feature(settings, words):
    with pytest.raises(selfspec.SelfspecError, match=words):
        tiny.build("llama").generate(
            **{**BATCH, **settings}, max_new_tokens=3, custom_generate=selfspec.speculate
        )


CHANGES = {
    "layers": lambda x: setattr(x.config, "num_hidden_layers", 2),
    "window": lambda x: setattr(x.config, "sliding_window", 3),
    "attribute": lambda x: setattr(x.model.layers[0].self_attn, "scaling", 5.0),
    "buffer": lambda x: x.model.rotary_emb.inv_freq.data.mul_(3),
    "rows": lambda x: x.lm_head.weight.data[50:].neg_(),
    "swap": lambda x: x.lm_head.weight.data[1:].copy_(x.lm_head.weight.data[1:].roll(1, 0)),
    "columns": lambda x: x.lm_head.weight.data.copy_(x.lm_head.weight.data.roll(8, 1)),
    "norm": lambda x: x.model.norm.weight.data[9:].mul_(-1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_shows_in_the_next_call(change):
    before, _ = both(module := tiny.build("mistral"))
    CHANGES[change](module)
    theirs, ours = both(module)
    assert torch.equal(theirs, ours) and not torch.equal(before, ours)


@pytest.mark.parametrize("family", ["gemma3_text", "granite", "lfm2", "qwen3_5_text", "smollm3"])
def test_the_config_may_leave_out_the_last_layers(family):
    both(module := tiny.build(family))
    module.config.num_hidden_layers = 3
    assert torch.equal(*both(module))


def test_a_module_that_is_swapped_for_one_that_we_do_not_run_is_refused():
    both(module := tiny.build("llama"))
    module.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(selfspec.SelfspecError, match="logits differ"):
        both(module)


def test_a_model_is_prepared_once_until_it_changes_and_is_not_kept_alive():
    module = tiny.build("llama")
    both(module)
    pipeline = weakref.ref(dropin.pipeline_for(module))
    both(module)
    assert dropin.pipeline_for(module) is pipeline()
    assert torch.equal(*both(tiny.randomise(module, seed=1)))
    module.model.layers[0].mlp.down_proj.weight.data.mul_(-3)  # As merging an adapter does.
    assert torch.equal(*both(module))
    pipeline = weakref.ref(dropin.pipeline_for(module))
    del module
    gc.collect()
    assert pipeline() is None


def test_a_call_gains_nothing_from_an_earlier_ones_text(monkeypatch):
    """Or its timing would give that text away."""
    module, add, rows = tiny.build("llama"), Pipeline.add_sequence, []
    monkeypatch.setattr(Pipeline, "add_sequence", lambda *x: rows.append(add(*x)) or rows[-1])
    inputs = TOKENIZER(["the code for the door is 4071, so keep it safe"], return_tensors="pt")
    lookup = dict(custom_generate=selfspec.speculate, draft="lookup", num_draft_tokens=3)
    for _ in range(4):
        module.generate(**inputs, max_new_tokens=30, **lookup)
    assert [row.cached for row in rows] == [0] * 4
    assert len({row.stats.num_accepted_draft_tokens for row in rows}) == 1
    engine = dropin.pipeline_for(module).engine
    assert engine.store.count == 0 and len(engine.scheduler.prefixes.kept) <= 1
