"""Programs written against a release keep working, and what it stored still opens."""

import json
import shutil
from pathlib import Path

import pytest
import released
import torch
from safetensors.torch import load_file

import selfspec
from selfspec.analysis.comparison.subject import Subject

ROOT = Path(__file__).parents[1]
RELEASE = ROOT / "tests" / "release" / "0c61850"
PROMISED = json.loads((RELEASE / "interface.json").read_text())
SCRIPTS = [
    "compare_architectures.ipynb", "finetune_exit_head.py", "generate.sh", "matched/train.py",
    "peers/run.py", "picture.py", "random_model.py", "test.sh",
]  # fmt: skip


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the release's files, as the current folder and the cache."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "stored"))
    monkeypatch.setenv("SELFSPEC_CACHE", "cache")
    return Path.cwd()


def test_names_and_arguments():
    assert set(PROMISED["names"]) - released.names() == set()


def test_flags():
    assert set(PROMISED["flags"]) - released.flags() == set()


def test_scripts():
    assert [name for name in SCRIPTS if not (ROOT / "scripts" / name).is_file()] == []


@pytest.mark.parametrize("command", PROMISED["fields"])
def test_json_fields(command, stored, fresh_cache):
    assert set(PROMISED["fields"][command]) - released.fields(command, "model") == set()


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
    *rows, low_bit, searched = released.run(
        *released.COMPARE, "--model", "model", "--out", "comparison"
    )
    assert measured == [[low_bit["draft"], searched["draft"]]] * 2
    assert [
        {key: now[key] for key in then} for now, then in zip(rows, before, strict=True)
    ] == before
