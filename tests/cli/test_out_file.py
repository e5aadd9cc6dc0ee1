"""generate --prompts, with and without --out."""

import json
import shutil
from functools import partial

import pytest
import tiny
from safetensors.torch import load_file, save_file
from tiny import cli, records

import selfspec
from selfspec.cli.out_file import open_out

RECORDS = [
    {"id": "a", "prompt": "One"},
    {"prompt": "Two", "max_tokens": 2},
    {"id": "a", "prompt": "3"},
]


@pytest.fixture
def run(capsys, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    args = "generate", "--model", folder, "--prompts", "p.jsonl", "--max-new-tokens", 5
    return lambda *more: cli(capsys, *args, *more)


def replies(text):
    return [(line["id"], line["token_ids"]) for line in records(text)]


def test_out_holds_the_lines_of_json(run, tmp_path):
    printed = replies(run("--json")[1])
    assert [(own, len(ids)) for own, ids in printed] == [("a", 5), (1, 2), ("a", 5)]
    status, out, err = run("--out", "o.jsonl")
    assert (status, out) == (0, "") and "3/3" in err
    assert replies((tmp_path / "o.jsonl").read_text()) == printed


def test_a_records_system_wins_over_the_flag(run, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "system": "12345"}\n"a"')
    own, flagged = (
        x["stats"]["num_prompt_tokens"] for x in records(run("--json", "--system", "1")[1])
    )
    assert own == flagged + 4


@pytest.mark.parametrize("kept", [0, 0.2, 0.5, 0.999, 1])
def test_a_run_resumes_from_any_byte(run, tmp_path, kept):
    run("--out", "o.jsonl")
    whole = (tmp_path / "o.jsonl").read_text()
    (tmp_path / "o.jsonl").write_text(part := whole[: int(kept * len(whole))])
    status, out, _ = run("--out", "o.jsonl", "--json")
    now = (tmp_path / "o.jsonl").read_text()
    assert status == 0 and replies(now) == replies(whole)
    assert now == part[: part.rfind("\n") + 1] + out


@pytest.mark.parametrize(
    "change", ["options", "template", "input", "model", "chat", "lines", "note"]
)
def test_a_changed_run_is_refused_and_nothing_is_lost(run, folder, tmp_path, change):
    run("--out", "o.jsonl")
    out, more, words = tmp_path / "o.jsonl", [], change
    if change == "options":
        more = ["--seed", 1]
    elif change == "template":
        more, words = ["--template", "{prompt}!"], "options"
    elif change == "input":
        (tmp_path / "p.jsonl").write_text('"Other"')
    elif change == "model":
        more = ["--model", tiny.save(tmp_path / "m", "qwen2")]
    elif change == "chat":
        more, words = ["--model", shutil.copytree(folder, tmp_path / "m")], "model"
        (tmp_path / "m" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    elif change == "lines":
        out.write_text(out.read_text().partition("\n")[2])
        words = "line 1"
    else:
        (tmp_path / "o.jsonl.resume").unlink()
        words = "exists"
    out.write_text(before := out.read_text()[:-9])
    status, _, err = run("--out", "o.jsonl", *more)
    assert (status, out.read_text()) == (2, before) and words in err.splitlines()[-1]


def change_one_weight(model):
    weights = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    weights["model.layers.2.mlp.up_proj.weight"][5, 7] += 1e-3
    save_file(weights, model / "model.safetensors")


def add_a_template(model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")


def name_an_end_token(model):
    (model / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')


@pytest.mark.parametrize("change", [change_one_weight, add_a_template, name_an_end_token])
def test_any_change_to_the_models_files_is_seen(run, folder, tmp_path, change):
    again = partial(run, "--out", "o.jsonl", "--model", shutil.copytree(folder, tmp_path / "m"))
    again()
    change(tmp_path / "m")
    status, _, err = again()
    assert status == 2 and "the model changed" in err


def test_a_model_that_is_moved_or_gains_other_files_is_the_same(run, folder, tmp_path):
    run("--out", "o.jsonl")
    (shutil.copytree(folder, tmp_path / "m") / "notes.json").write_text("{}")
    assert run("--out", "o.jsonl", "--model", "m")[0] == 0
    assert run("--out", "o.jsonl", "--model", "m", "--kv-cache-dtype", "fp16")[0] == 2


def test_a_comparison_measures_changed_weights_again(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("selfspec.analysis.comparison.folder.FIGURES", ())
    model = shutil.copytree(folder, tmp_path / "m")
    compare = partial(selfspec.compare, model, drafts="lookup", k=2, limit=1, out=tmp_path)
    timed = [row["speedup"] for row in compare()]
    assert [row["speedup"] for row in compare()] == timed
    change_one_weight(model)
    assert [row["speedup"] for row in compare()] != timed


def test_bad_records_get_a_line_and_the_others_run(run, tmp_path):
    lines = ['{"id": "x"}', '{"prompt": "a"}', '{"prompt"', json.dumps("b" * 2000), '"c"']
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    assert run("--json")[:2] == (2, "")
    assert run("--out", "o.jsonl")[0] == run("--out", "o.jsonl")[0] == 1
    saved = records((tmp_path / "o.jsonl").read_text())
    assert [x["id"] for x in saved if "text" in x] == [1, 4]
    assert [x["id"] for x in saved if x.keys() == {"id", "error"}] == ["x", 2, 3]


def test_two_runs_cannot_share_a_file(run, tmp_path):
    with open_out(tmp_path / "o.jsonl"):
        status, _, err = run("--out", "o.jsonl")
    assert status == 2 and "another run" in err
