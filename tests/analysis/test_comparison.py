"""`compare`, with a slow computation on transformers' own models as the oracle."""

import copy
import csv
import json
import math
import os

import pytest
import tiny
import torch
from tiny import cli, records

import selfspec
from selfspec.analysis.comparison import folder as results
from selfspec.analysis.comparison import running, tally
from selfspec.analysis.comparison.advice import recommend
from selfspec.analysis.comparison.grid import Grid
from selfspec.analysis.comparison.settings import Settings
from selfspec.analysis.comparison.subject import Subject
from selfspec.analysis.comparison.variants import layout
from selfspec.blocks.runner import Runner
from selfspec.drafting import copies
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.host.files import shipped_folder

PROMPTS = ["one", "two by two", "three of a kind", "x" * 600, "5 + 5", "six?", "seven seas", "ate"]
QUICK = dict(k=2, temperatures=0, max_new_tokens=6, drafts="layer-skip")


def gentle(folder, family):
    """A model whose layers change little, so that drafts are often, but not always, right."""
    module = tiny.build(family, tie_word_embeddings=False)
    with torch.no_grad():
        for name, x in module.named_parameters():
            x.mul_(0.3 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1)
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return module


def reduced(module, draft):
    """Hooks make transformers' model leave out what the draft does."""
    module = copy.deepcopy(module)
    for index, layer in enumerate(module.model.layers):
        attends = hasattr(layer, "self_attn")
        if draft == "component" and attends:
            layer.self_attn.o_proj.register_forward_hook(lambda _, __, out: 0 * out)
        dropped = {"early-exit": index > 1, "layer-skip": index == 1, "component-no-mlp": attends}
        if dropped.get(draft):
            layer.register_forward_hook(
                lambda _, x, y: (x[0], *y[1:]) if type(y) is tuple else x[0]
            )
    return module


@torch.no_grad()
def logprobs(module, ids):
    return module(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1)


@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("llama", {"early-exit", "layer-skip"}),
        ("falcon_h1", {"early-exit", "layer-skip", "component"}),
        ("qwen3_5_text", {"early-exit", "layer-skip", "component", "component-no-mlp"}),
    ],
)
def test_the_paper_protocol_agrees_prompt_by_prompt(tmp_path, family, drafts):
    target = gentle(tmp_path, family)
    options = dict(protocol="paper", skips="1", k=[2, 4], temperatures=0, max_new_tokens=6)
    rows = selfspec.compare([tmp_path], PROMPTS, **options)
    means = {f"{name}-mean" for name in drafts if name.startswith("component")}
    assert {row["draft"] for row in rows} == {*drafts, *means, "low-bit"}
    seen = set()
    for name in drafts:
        draft, lengths, p, q, following = reduced(target, name), [], [], [], []
        for prompt in PROMPTS:
            ids = text = tiny.tokenizer()(prompt).input_ids[:512]
            for _ in range(4):
                text = [*text, int((theirs := logprobs(draft, text))[-1].argmax())]
            ours = logprobs(target, text)
            right = ours[len(ids) - 1 : -1].argmax(1) == torch.tensor(text[len(ids) :])
            lengths.append(int(right.cumprod(0).sum()))
            p.append(ours[: len(ids) - 1])
            q.append(theirs[: len(ids) - 1])
            following += ids[1:]
        p, q = torch.cat(p), torch.cat(q)
        gap = float((p - q)[range(len(p)), following].mean())
        for row in (row for row in rows if row["draft"] == name):
            assert row["alpha_by_prompt"] == [min(n, row["k"]) / row["k"] for n in lengths]
            assert row["perplexity_ratio"] == pytest.approx(math.exp(gap), rel=1e-3)
            distance, same = (p.exp() - q.exp()).abs().sum(1) / 2, p.argmax(1) == q.argmax(1)
            assert row["tv_distance"] == pytest.approx(float(distance.mean()), abs=1e-4)
            assert row["top1_agreement"] == pytest.approx(float(same.float().mean()), abs=5e-3)
        seen.update(lengths)
    assert len(seen) >= 3


def test_sampled_acceptance_is_the_overlap_of_the_distributions(tmp_path):
    target = gentle(tmp_path, "llama")
    ids = tiny.tokenizer()("Hi").input_ids
    p, q = (
        (logprobs(x, ids)[-1] / 0.6).softmax(0) for x in (target, reduced(target, "early-exit"))
    )
    options = dict(protocol="paper", drafts="early-exit", k=1, temperatures=0.6)
    (row,) = selfspec.compare([tmp_path], ["Hi"] * 300, **options)
    assert row["alpha"] == pytest.approx(float(torch.minimum(p, q).sum()), abs=0.08)
    assert 0.05 < row["alpha_ci"][1] - row["alpha_ci"][0] < 0.13


def test_running_rounds_leave_out_those_that_the_limit_shortened():
    origins = ["plain", "accepted", "accepted", "bonus", "recovered"]
    origins += ["accepted", "recovered", "accepted", "bonus"]
    counts = running.rounds(origins, 2, 9)
    assert (counts["alpha"], counts["acceptance"], counts["position 1"]) == ((3, 6), (3, 5), (1, 3))
    assert tally.estimate([running.rounds(["plain"], 2, 9)], "alpha") == (None, None)
    ended = running.rounds(["plain", "recovered", "accepted"], 2, 9)
    assert (ended["alpha"], ended["acceptance"]) == ((0, 2), (1, 2))


def test_an_interval_has_width_when_no_prompt_was_accepted():
    value, (low, high) = tally.estimate([tally.of_rounds([0], 1, 2)] * 24, "alpha")
    assert value == low == 0 and high == pytest.approx(0.1425, abs=1e-3)  # Clopper and Pearson's.


def test_a_draft_that_skips_nothing_of_weight_is_always_accepted(tmp_path):
    module = tiny.build("falcon_h1")
    for layer in module.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for row in selfspec.compare([tmp_path], limit=2, drafts="component", k=3, max_new_tokens=10):
        assert (row["alpha"], row["tokens_per_round"], row["top1_agreement"]) == (1, 4, 1)
        assert (row["tv_distance"], row["perplexity_ratio"]) == pytest.approx((0, 1), abs=1e-6)


def test_the_command_skips_a_bad_model_and_keeps_results(capsys, folder, tmp_path, monkeypatch):
    hybrid, out = tiny.save(tmp_path / "_$^$", "granitemoehybrid"), tmp_path / "out"
    args = ["compare", "--model", folder, "--model", tmp_path, "--model", hybrid, "--out", out]
    args += ["-k", 2, 3, "--limit", 2, "--max-new-tokens", 8]
    status, lines, errors = cli(capsys, *args, "--json")
    rows = records(lines)
    assert status == 0 and f"Skipping {tmp_path}" in errors and "at temperature 0.6" in errors
    keys = {(row["model"], row["draft"], row["k"], row["temperature"]) for row in rows}
    assert len(keys) == len(rows) == (3 + 7 + 2 * 2) * 4
    assert [row["model"] for row in rows] == [folder] * 20 + [hybrid] * 36
    assert json.loads((out / "results.json").read_text())["rows"] == rows
    for suffix, start in (".png", b"\x89PNG"), (".pdf", b"%PDF"), (".svg", b"<?xml"):
        assert [x.read_bytes().startswith(start) for x in out.glob(f"*{suffix}")] == [True] * 8
    with (out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        for record, row in zip(csv.DictReader(file), rows, strict=True):
            assert (record["model"], record["flags"]) == (row["model"], "'" + row["flags"])
            assert float(record["alpha_ci_low"]) == row["alpha_ci"][0]
    monkeypatch.setattr(results, "FIGURES", ())
    text = cli(capsys, *args)[1]
    assert text.count("interleaved Mamba2") == 1 and "Nothing can be concluded" in text


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\t=x", " =x", "2-5", "007", "'x"])
def test_a_spreadsheet_keeps_users_text_as_text(tmp_path, monkeypatch, name):
    monkeypatch.setattr(results, "FIGURES", ())
    row = dict(model=name, skip='模型, "a"\nb', alpha=-1.5)
    results.write_results(tmp_path, Settings(), {}, [row])
    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == [row | dict(model="'" + name, alpha="-1.5")]


@pytest.mark.parametrize(
    ("family", "label"),
    [
        ("llama", "dense"),
        ("qwen3_moe", "dense + experts"),
        ("granitemoehybrid", "interleaved Mamba2"),
        ("granitemoehybrid+experts", "interleaved Mamba2 + experts"),
    ],
)
def test_a_models_label_names_its_blocks(family, label):
    assert layout(tiny.model(family)) == label


def test_named_drafts_get_no_new_rows(folder):
    options = QUICK | dict(drafts=["auto", "lookup", "early-exit", "layer-skip"])
    assert [x["draft"] for x in selfspec.compare(folder, limit=1, **options)] == options["drafts"]


def test_the_default_of_generate_is_measured_where_it_uses_the_copy(folder, monkeypatch):
    monkeypatch.setattr(copies, "LEAST_BYTES", 0)
    rows = selfspec.compare(folder, limit=1, **QUICK | dict(drafts=["auto", "low-bit"]))
    assert [(x["draft"], x["flags"], x["weights_read"] > 0) for x in rows] == [
        ("auto", "--draft auto", False),
        ("low-bit", "--draft low-bit", True),
        ("auto+low-bit", "--draft auto --draft-bits 4", True),
    ]


@pytest.mark.parametrize("protocol", ["running", "paper"])
def test_the_rounded_copy_is_close_to_the_model_but_is_not_it(protocol):
    options = dict(drafts="low-bit", k=4, temperatures=0, protocol=protocol, timed_prompts=0)
    (row,) = selfspec.compare("matched:interleaved-deltanet", limit=4, **options)
    assert 0.005 < row["tv_distance"] < 0.15 and row["top1_agreement"] > 0.8
    assert row["speedup"] is None and next(recommend([row])).endswith("nothing was timed")


def test_the_searched_set_is_reported_and_drafts_as_if_it_were_given(folder):
    found = selfspec.compare(folder, limit=2, **QUICK | dict(drafts=()))[-1]
    (given,) = selfspec.compare(folder, limit=2, skips=found["skip"], **QUICK)
    assert found["flags"] == "--draft layer-skip --skip auto"
    assert (found["tv_distance"], found["alpha"]) == (given["tv_distance"], given["alpha"])
    assert len(found["acceptance_without"]) == 2 * found["layers"]


def test_a_model_too_short_for_the_search_keeps_its_other_rows(tmp_path, caplog, fresh_cache):
    tiny.save(tmp_path, max_position_embeddings=40)
    rows = selfspec.compare(tmp_path, "Hi", raw=True, **QUICK | dict(drafts=()))
    assert rows[-1]["draft"] == "low-bit" and "Leaving out --skip auto" in caplog.text


def test_heads_are_compared_and_a_replaced_one_is_measured_again(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FIGURES", ())
    good = shipped_folder() / "matched" / "dense" / "head"
    poor, foreign, target = (
        tmp_path / "poor",
        good.parents[1] / "parallel-mamba2" / "head",
        tiny.load("matched:dense").target,
    )
    tiny.untrained_head(target, 2).save(poor)
    args = ["compare", "--model", "matched:dense", "-k", 2, "--temperature", 0, "--limit", 5]
    args += ["--out", tmp_path / "out", "--head", good, poor, foreign]
    _, lines, errors = cli(capsys, *args, "--json")
    first, second = records(lines)
    assert f"Leaving out {foreign}" in errors and first["alpha"] > second["alpha"] + 0.3
    assert (second["exit_layer"], second["flags"]) == (2, f"--draft early-exit --head {poor}")
    assert f"{good} is accepted most" in " ".join(cli(capsys, *args)[1].split())
    HeadFile.open(good).save(poor)
    again, replaced = records(cli(capsys, *args, "--json")[1])
    assert again == first and replaced["alpha"] == first["alpha"]


def test_each_model_takes_the_head_that_fits_it_in_rows_that_line_up(tmp_path, caplog):
    models = ["matched:dense", "matched:parallel-mamba2", tiny.save(tmp_path / "headless")]
    heads = [tmp_path / "a", tmp_path / "b"]
    for model, head in zip(models, heads, strict=False):
        tiny.untrained_head(tiny.load(model).target, 2).save(head)
    options = QUICK | dict(drafts=["auto", "lookup"], timed_prompts=0, max_new_tokens=20, limit=3)
    rows = selfspec.compare(models, heads=heads[::-1], **options)
    assert [(x["draft"], x["flags"]) for x in rows if x["model"] == models[1]] == [
        ("auto", f"--draft auto --head {heads[1]}"),
        ("lookup", "--draft lookup"),
        ("early-exit+head", f"--draft early-exit --head {heads[1]}"),
    ]
    table = {line[0]: [cell != "-" for cell in line[1:]] for line in Grid(rows).table()}
    assert table["lookup"] == [True] * 3 and table["early-exit+head"] == [True, True, False]
    assert f"No head that was given fits {models[2]}" in caplog.text
    assert "Leaving out" not in caplog.text and "Skipping" not in caplog.text
    own = selfspec.compare(models[0], **options)[0]
    assert own["draft"] == rows[0]["draft"] == "auto" and own["alpha"] > rows[0]["alpha"] + 0.15


def test_several_models_get_their_other_drafts_unasked_and_their_heads_numbered(tmp_path):
    models = [tiny.save(tmp_path / family, family) for family in ("llama", "falcon_h1")]
    for name, layer in ("a", 1), ("b", 2):
        tiny.untrained_head(tiny.load(models[0]).target, layer).save(tmp_path / name)
    options = QUICK | dict(drafts=(), skips="1", timed_prompts=0, limit=1)
    rows = selfspec.compare(models, heads=[tmp_path / "a", tmp_path / "b"], **options)
    first, second = ([x["draft"] for x in rows if x["model"] == model] for model in models)
    assert first[:5] == ["auto", "auto #2", "lookup", "early-exit+head", "early-exit+head #2"]
    assert second[:4] == ["lookup", "early-exit", "layer-skip", "component"]


@pytest.mark.parametrize(("given", "note"), [(True, "and not from 3"), (False, "is left out")])
def test_an_exit_layer_that_is_not_the_heads_gets_a_note(caplog, given, note):
    heads = [shipped_folder() / "matched" / "dense" / "head"] * given
    options = QUICK | dict(drafts="early-exit", heads=heads, timed_prompts=0, limit=1)
    selfspec.compare("matched:dense", exit_layers=[1, 3], **options)
    assert not caplog.text
    selfspec.compare("matched:dense", exit_layers=3, **options)
    assert note in caplog.text and "exit layer 1" in caplog.text


def test_it_resumes_but_never_mixes_settings(folder, tmp_path, monkeypatch):
    measure, numbers = Subject.measure, []
    monkeypatch.setattr(results, "FIGURES", ())

    def interrupted(self, prompt, number, wanted):
        numbers.append(number)
        if len(numbers) == 3:
            raise KeyboardInterrupt
        return measure(self, prompt, number, wanted)

    monkeypatch.setattr(Subject, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        selfspec.compare([folder], limit=3, out=tmp_path, **QUICK)
    (row,) = selfspec.compare([folder], limit=3, out=tmp_path, **QUICK)
    assert numbers == [0, 1, 2, 2] and len(row["alpha_by_prompt"]) == 3
    selfspec.compare([folder], limit=3, out=tmp_path, skips="0", **QUICK)
    assert numbers[4:] == [0, 1, 2]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["-k", 0], "k must be"),
        (["--temperature", "nan"], "temperature must be"),
        (["--protocol", "paper", "--draft", "lookup"], "no part in protocol paper"),
        (["--draft", "component"], "needs a hybrid"),
        (["--exit-layer", 9], "out of range"),
        (["--timed-prompts", -1], "timed-prompts must be"),
        (["--head", "none"], "no head to compare"),
        (["--head", shipped_folder()], "head.json is missing"),
        (["--head", shipped_folder() / "SmolLM2-135M-Instruct"], "trained for another model"),
        (["--head", shipped_folder(), "--protocol", "paper"], "no part in protocol paper"),
    ],
)
def test_bad_input(capsys, folder, args, cause):
    status, out, errors = cli(capsys, "compare", "--model", folder, *args)
    assert (status, out) == (2, "") and cause in errors


def test_advice_needs_an_interval_clear_of_plain():
    row = dict(
        model="m", temperature=0, k=4, flags="--draft lookup", speedup=1.3, tokens_per_round=1.5
    )
    row |= dict(speedup_ci=[0.9, 1.7], adaptive_speedup=None, draft="lookup", timed_prompts=9)
    assert next(recommend([row])).endswith("use --draft none")
    assert "--draft none" not in next(recommend([row | dict(draft="layer-skip")]))
    assert "provisional" in next(recommend([row | dict(timed_prompts=2)]))
    row["speedup_ci"] = [1.2, 1.4]
    assert "--draft lookup --num-draft-tokens 4 (1.30x" in next(recommend([row]))


@pytest.mark.parametrize("name", ["speedup", "adaptive_speedup"])
def test_a_speed_up_that_acceptance_cannot_explain_is_no_advice(name):
    row = dict(model="m", temperature=0, k=4, flags="--draft lookup", draft="lookup")
    row |= dict(timed_prompts=9, speedup=None, adaptive_speedup=None, tokens_per_round=1.03)
    row |= {name: 1.53, f"{name}_ci": [1.2, 1.9]}
    assert "no draft pays" in next(recommend([row]))
    assert "no draft pays" in next(
        recommend([row | {f"{name}_limit": 1.03, "tokens_per_round": 3}])
    )
    assert "(1.40x" in next(recommend([row | {f"{name}_limit": 1.4}]))


def test_a_function_is_compared_by_its_name_and_never_resumed(tmp_path):
    gentle(tmp_path / "model", "llama")
    decoder, options = selfspec.load(tmp_path / "model"), dict(k=2, temperatures=0, timed_prompts=1)

    for error, alpha in (0, 1), (1, 0):

        def mine(tokens, error=error):
            assert len(tokens) > 3
            reply = decoder.generate(tokens, draft="none", max_new_tokens=2).token_ids
            return [(token + error) % 256 for token in reply]

        drafts, out = [mine, "lookup"], tmp_path / "out"
        rows = selfspec.compare(tmp_path / "model", PROMPTS[:2], drafts=drafts, out=out, **options)
        row = next(row for row in rows if row["draft"] == "mine")
        assert (row["alpha"], row["top1_agreement"], row["flags"]) == (alpha, alpha, "draft=mine")
    assert json.loads((out / "results.json").read_text())["settings"]["drafts"] == [
        "mine",
        "lookup",
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(drafts=[lambda _: [1], lambda _: [2]]), "two drafts are called <lambda>"),
        (dict(drafts=lambda _: [1], protocol="paper"), "no part in protocol paper"),
        (dict(rule="greedy"), "choose from rejection, coupled"),
        (dict(protocol=None), "protocol is None"),
        (dict(drafts=[None]), "draft is None"),
    ],
)
def test_unclear_drafts_and_rules_are_refused(options, words):
    with pytest.raises(selfspec.SelfspecError, match=words):
        selfspec.compare("never loaded", **options)


def test_a_decoder_that_others_may_be_using_runs_only_under_its_lock(monkeypatch):
    decoder, run, held = tiny.decoder(), Runner.run, []
    lock = decoder._pipeline.model.lock._by_process[os.getpid()]
    monkeypatch.setattr(Runner, "run", lambda *x: (held.append(lock._is_owned()), run(*x)))
    selfspec.compare(decoder, PROMPTS[:1], **QUICK)
    assert held and all(held)


def test_what_is_no_model_is_refused():
    with pytest.raises(selfspec.SelfspecError, match="give a name, a path or a transformers model"):
        selfspec.compare(5)


def test_a_loaded_model_gives_the_figures_of_its_folder(tmp_path):
    module = gentle(tmp_path / "model", "llama")
    models = [tmp_path / "model", module, copy.deepcopy(module), selfspec.load(tmp_path / "model")]
    options = dict(QUICK, tokenizer=tiny.tokenizer(), timed_prompts=0, out=tmp_path / "out")
    rows = selfspec.compare(models, PROMPTS[:3], **options)
    assert len({row["model"] for row in rows}) == 4 and all(row["model"] for row in rows)
    assert len({(row["alpha"], row["tv_distance"]) for row in rows}) == 1
    assert len(list((tmp_path / "out").glob("samples/*"))) == 1


@pytest.mark.parametrize("protocol", ["running", "paper"])
def test_each_rule_has_its_own_samples(tmp_path, capsys, protocol):
    gentle(tmp_path / "model", "llama")
    args = ["compare", "--model", tmp_path / "model", "--draft", "layer-skip", "-k", "4", "--json"]
    args += ["--temperature", "1", "--timed-prompts", "0", "--protocol", protocol]
    usual, named, coupled = (
        records(cli(capsys, *args, "--out", tmp_path / "out", *rule)[1])[0]
        for rule in ([], ["--rule", "rejection"], ["--rule", "coupled"])
    )
    assert usual == named and len(list((tmp_path / "out").glob("samples/*"))) == 2
    assert coupled["rounds_by_prompt"] != usual["rounds_by_prompt"]
    assert coupled["flags"] == usual["flags"] + " --rule coupled"
