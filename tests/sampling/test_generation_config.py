"""A checkpoint's generation_config.json gives the text that it gives in transformers."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import selfspec
from selfspec.loading import generation_config

PROMPT, NEW = [5, 9, 5, 9, 7, 5], 40


@pytest.fixture
def configured(folder, tmp_path):
    def make(**settings):
        model = shutil.copytree(folder, tmp_path / "model", dirs_exist_ok=True)
        (model / "generation_config.json").write_text(json.dumps(settings))
        return model

    return make


def theirs(model, prompt=PROMPT, **more):
    module = AutoModelForCausalLM.from_pretrained(model)
    return module.generate(torch.tensor([prompt]), max_new_tokens=NEW, **more)


def reply(model, prompt=PROMPT, **options):
    return selfspec.load(model).generate(prompt, **{"max_new_tokens": NEW} | options)


# Each is made from the tokens that come with no settings.
SETTINGS = {
    "ngrams": lambda x: dict(no_repeat_ngram_size=2),
    "single tokens": lambda x: dict(no_repeat_ngram_size=1),
    "suppressed": lambda x: dict(suppress_tokens=[x[0], x[4], 10**6]),
    "at first": lambda x: dict(begin_suppress_tokens=[x[0], x[4]]),
    "bad words": lambda x: dict(bad_words_ids=[x[2:5], [x[9]], [PROMPT[-1], 77]]),
    "a bad end": lambda x: dict(bad_words_ids=[[x[3]], [77]], eos_token_id=x[3]),
    "new tokens": lambda x: dict(min_new_tokens=9, min_length=99, eos_token_id=x[:12]),
    "length": lambda x: dict(min_length=13, eos_token_id=x[:12]),
    "bias": lambda x: dict(sequence_bias=[[[x[1], 3], 9.0], [[4], 2.5]], repetition_penalty=1.7),
    "last": lambda x: dict(forced_eos_token_id=[8, 3]),
    "decay": lambda x: dict(exponential_decay_length_penalty=[5, 1.4], eos_token_id=258),
    "reward": lambda x: dict(encoder_repetition_penalty=9.0, repetition_penalty=1.2),
    "prompt's ngrams": lambda x: dict(encoder_no_repeat_ngram_size=2, sequence_bias=[[[9], 30.0]]),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_greedy_text_is_transformers(folder, configured, name):
    plain = reply(folder).token_ids
    model = configured(**SETTINGS[name](plain))
    wanted = theirs(model)[0, len(PROMPT) :].tolist()
    assert wanted != plain
    for draft in {"draft": "none"}, {}, {"draft": "low-bit", "num_draft_tokens": 3}:
        assert reply(model, **draft).token_ids == wanted


def test_a_forced_first_token_puts_off_those_suppressed_at_the_beginning(folder, configured):
    second = reply(folder, [5, 8]).token_ids[0]
    model = configured(forced_bos_token_id=8, begin_suppress_tokens=[second])
    assert reply(model, [5]).token_ids == theirs(model, [5])[0, 1:].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        dict(typical_p=0.4), dict(epsilon_cutoff=0.01), dict(epsilon_cutoff=0.9),
        dict(eta_cutoff=0.02), dict(top_h=0.5), dict(top_h=0.8, top_k=30, top_p=0.9, typical_p=0.7),
        dict(min_p=0.05, typical_p=0.9, epsilon_cutoff=0.02, eta_cutoff=0.3),
    ],
)  # fmt: skip
def test_sampling_has_transformers_distribution(configured, settings):
    model = configured(**{"do_sample": True, "temperature": 0.8, "top_k": 0} | settings)
    torch.manual_seed(0)
    found = theirs(model, return_dict_in_generate=True, output_scores=True, output_logits=True)
    pipeline = tiny.load(model)
    for logits, scores in zip(found.logits, found.scores, strict=True):
        p = pipeline.sampling(pipeline.defaults).probabilities(logits[0].numpy())
        np.testing.assert_allclose(p, scores[0].softmax(0), atol=1e-5)
        assert not p.all()


def test_stop_strings_apply_unless_the_caller_has_others(folder, configured):
    text = reply(folder).text
    stop = next(x for x in text[3:] if x.isascii())
    model = configured(stop_strings=[stop])
    assert reply(model).text == text.partition(stop)[0] and reply(model, stop="never").text == text


def test_a_grammar_wins_where_nothing_else_is_left(configured):
    model = configured(no_repeat_ngram_size=1, min_new_tokens=30, eos_token_id=256)
    assert reply(model, regex="aaaa").text == "aaaa"
    assert sorted(reply(model, regex="[abc]{3}").text) == ["a", "b", "c"]


@pytest.mark.parametrize("settings", [dict(num_beams=4), dict(penalty_alpha=0.6, top_k=4)])
def test_a_search_is_refused_unless_a_temperature_is_chosen(folder, configured, settings):
    model = configured(**settings)
    with pytest.raises(selfspec.SelfspecError, match="search .* give a temperature"):
        reply(model)
    assert reply(model, temperature=0).token_ids == reply(folder).token_ids


@pytest.mark.parametrize(
    "settings",
    [
        dict(guidance_scale=1.5), dict(token_healing=True), dict(dola_layers="high"),
        dict(watermarking_config={"bias": 2.0}), dict(force_words_ids=[[5]]),
        dict(bad_words_ids=[5]), dict(no_repeat_ngram_size="2"),
    ],
)  # fmt: skip
def test_what_we_cannot_apply_is_refused(configured, settings):
    with pytest.raises(selfspec.SelfspecError, match=f"generation_config.*{min(settings)}"):
        selfspec.load(configured(**settings), temperature=0)


def test_what_changes_no_token_passes_in_silence(folder, configured, caplog):
    defaults = GenerationConfig._get_default_generation_params()
    model = configured(**defaults, guidance_scale=1.0, max_new_tokens=3, chat_format="chatml")
    assert reply(model).token_ids == reply(folder).token_ids and "generation" not in caplog.text


def test_each_setting_of_transformers_has_been_considered():
    config = GenerationConfig()
    vars(config).update(dict.fromkeys(vars(config), 2))
    assert generation_config._unsupported(config) == [
        "constraints", "dola_layers", "force_words_ids", "guidance_scale", "token_healing",
        "watermarking_config",
    ]  # fmt: skip


def test_check_and_bench_run_with_such_settings(configured, capsys):
    model = configured(no_repeat_ngram_size=1, num_beams=2, stop_strings="ab", typical_p=0.5)
    given = "--model", model, "--max-new-tokens", 20, "--draft", "lookup"
    assert tiny.cli(capsys, "check", "Hi", *given)[0] == 0
    assert tiny.cli(capsys, "bench", "--limit", 1, "--temperature", 1, *given)[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_applies_however_it_was_saved(folder, configured, encoding):
    first, model = reply(folder).token_ids[0], configured()
    (model / "generation_config.json").write_text(f'{{"eos_token_id": {first}}}', encoding)
    result = reply(model)
    assert (result.text, result.finish_reason) == ("", "stop")


def test_a_broken_file_is_refused(configured):
    model = configured()
    (model / "generation_config.json").write_text('{"temperature": 0.5,\ntop_k: 3}')
    with pytest.raises(selfspec.SelfspecError, match="generation_config.json .* line 2"):
        selfspec.load(model)


def test_a_refused_search_leaves_no_lines_in_the_way(capsys, configured, tmp_path):
    (tmp_path / "p.txt").write_text("Hi")
    args = "--model", configured(num_beams=2), "--prompts", tmp_path / "p.txt"
    args = "generate", *args, "--out", tmp_path / "out", "--max-new-tokens", 2
    status, _, err = tiny.cli(capsys, *args)
    assert status == 2 and "give a temperature" in err
    assert tiny.cli(capsys, *args, "--temperature", 0)[0] == 0
