"""Programs written against a release keep working, and what it stored still opens."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import released
import tiny
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

import selfspec
from scripts.matched import studies
from selfspec.analysis.comparison.subject import Subject
from selfspec.drafting.heads.heads import Heads
from selfspec.loading.target import Target

ROOT = Path(__file__).parents[1]
RELEASES = "0c61850", "a5efcf6"
since_a5efcf6 = pytest.mark.parametrize("release", RELEASES[1:])
SCRIPTS = [
    "compare_architectures.ipynb", "finetune_exit_head.py", "generate.sh", "matched/train.py",
    "peers/run.py", "picture.py", "random_model.py", "test.sh",
]  # fmt: skip


def promised(release):
    return json.loads((ROOT / "tests" / "release" / release / "interface.json").read_text())


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy of the release's files, as the current folder and the cache."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "release" / release, tmp_path / "stored"))
    monkeypatch.setenv("SELFSPEC_CACHE", "cache")
    return Path.cwd()


def test_names_and_arguments(release):
    assert set(promised(release)["names"]) - released.names() == set()


def test_flags(release):
    assert set(promised(release)["flags"]) - released.flags() == set()


def test_scripts():
    assert [name for name in SCRIPTS if not (ROOT / "scripts" / name).is_file()] == []


@since_a5efcf6
@pytest.mark.parametrize("command", released.RUNS)
def test_json_fields(command, stored, fresh_cache):
    wanted = {field for release in RELEASES for field in promised(release)["fields"][command]}
    assert wanted - released.fields(command, "model") == set()


def test_a_head_is_found_through_its_note_and_drafts_as_it_did(stored):
    (note,) = stored.glob("cache/heads/*.json")
    Path(json.loads(note.read_text())["folder"]).rename("elsewhere")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"folder": "elsewhere"}))
    rows = selfspec.compare("model", limit=2, k=[2], temperatures=[0], max_new_tokens=8)
    before = json.loads((stored / "comparison" / "results.json").read_text())["rows"]
    now, then = ({x["draft"]: x for x in y}["early-exit+head"] for y in (rows, before))
    assert now["tv_distance"] == pytest.approx(then["tv_distance"], abs=0.01)


def test_a_killed_training_run_resumes(stored):
    (run,) = stored.glob("cache/runs/*/process-0")
    state, texts = load_file(run / "trainer-exit1.safetensors"), (run / "text-00000.safetensors")
    state, written = {name: x.clone() for name, x in state.items()}, texts.read_bytes()
    args = "--model", "model", "--data", "own.jsonl", "--out", "new"
    (report,) = released.run(*released.FINETUNE, *args)
    assert report["steps"] == len(state["losses"]) == 30
    assert torch.equal(load_file("new/head.safetensors")["down"], state["w.down"].half())
    assert list(stored.glob("cache/runs/*/*/text-*")) == [texts] and texts.read_bytes() == written


def test_a_comparison_folder_resumes_and_measures_only_the_new_drafts(stored, monkeypatch):
    before = json.loads((stored / "comparison" / "results.json").read_text())["rows"]
    measure, measured = Subject.measure, []

    def noting(self, prompt, number, wanted):
        measured.append([choice.name for choice in wanted])
        return measure(self, prompt, number, wanted)

    monkeypatch.setattr(Subject, "measure", noting)
    monkeypatch.setattr("selfspec.analysis.comparison.folder.FIGURES", ())
    rows = released.run(*released.COMPARE, "--model", "model", "--out", "comparison")
    old = {row["draft"] for row in before}
    new = [row["draft"] for row in rows if row["draft"] not in old]
    kept = [row for row in rows if row["draft"] in old]
    assert measured == ([new] * 2 if new else [])
    for now, then in zip(kept, before, strict=True):
        if "weights_read" in then:
            # This figure counts a panel's padding, and a panel's width depends on the processor.
            then["weights_read"] = pytest.approx(then["weights_read"], abs=0.03)
        assert {key: now[key] for key in then} == then


@since_a5efcf6
def test_a_link_leads_a_converted_model_to_a_head_that_has_no_loose_fingerprint(stored):
    (path,) = stored.glob("cache/heads/*/head.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"loose_fingerprint": None}))
    original = tiny.load("model", head="none").target
    converted = Target(original.model, replace(original.facts, fingerprints=("0",), form="GGUF"))
    assert Heads(converted, None).default
    shutil.rmtree(stored / "cache" / "links")
    assert not Heads(converted, None).default


@since_a5efcf6
def test_a_skip_set_is_used_without_a_search(stored, monkeypatch):
    monkeypatch.delattr("selfspec.drafting.skips.skips.search")
    (path,) = stored.glob("cache/skips/*.json")
    found = tiny.load("model").drafts.skips.best(None)
    assert found.skip == json.loads(path.read_text())["skip"]


@since_a5efcf6
def test_an_out_file_resumes(stored):
    out = stored / "replies.jsonl"
    first, second = out.read_text().splitlines(keepends=True)
    out.write_text(first + second[:9])
    (line,) = released.run(*released.GENERATE, "--model", "model", "--out", out.name)
    assert line["token_ids"] == json.loads(second)["token_ids"]
    assert tiny.records(out.read_text()) == [json.loads(first), line]
    assert len(json.loads((stored / "replies.jsonl.resume").read_text())["model"]) == 64
    assert released.run(*released.GENERATE, "--model", "model", "--out", out.name) == []


@since_a5efcf6
def test_a_soaks_progress_opens(stored, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    (path,) = stored.glob("cache/soak/*.json")
    saved = json.loads(path.read_text())["progress"]
    import_module("soak").Progress.resume(path, saved["made_by"]).report()
    assert f"{saved['tokens']:,} tokens in 1 case: no difference" in capsys.readouterr().out


@since_a5efcf6
def test_matched_results_open(stored, monkeypatch):
    (results := stored / "results").mkdir()
    saved = json.loads((stored / "matched.json").rename(results / "dense.json").read_text())
    monkeypatch.setattr(studies, "RESULTS", results)
    for study, rows in saved["studies"].items():
        assert studies.stored(study) == [{"model": "matched:dense"} | row for row in rows]
    assert len(studies.Grid(studies.stored("sampled")).table()) > 1
