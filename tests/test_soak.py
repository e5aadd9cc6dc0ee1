"""The soak passes on sound code, fails on faulty code, and resumes only its own work."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from selfspec.blocks.runner import Runner

ONE_CASE = "--model", "tiny:falcon_h1", "--tokens", "1"


@pytest.fixture
def soak(monkeypatch, fresh_cache):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    cases = import_module("soak_cases")
    monkeypatch.setattr(
        cases, "SMALL_CASE", cases.SMALL_CASE._replace(tokens=400, longest_reply=30)
    )
    monkeypatch.setattr(cases, "BATCH_SIZES", (1, 3))
    return import_module("soak")


def test_sound_code_shows_no_difference_though_drafts_are_accepted_and_rejected(soak, capsys):
    assert soak.main(["--model", "tiny:mistral", "tiny:lfm2", "--tokens", "700"]) == 0
    report = capsys.readouterr().out.replace(",", "")
    rows = re.findall(r"^tiny:\w+ +\d+ +(\d+) +(\d+) +0 +(\d+)%", report, re.MULTILINE)
    assert len(rows) == 2 and report.endswith("no difference.\n")
    for drafted, accepted, varied in rows:
        assert 0 < int(accepted) < int(drafted) and int(varied) > 50


def test_the_prediction_layer_is_soaked_too(soak, capsys, monkeypatch):
    monkeypatch.setattr(import_module("soak_cases"), "DRAFTS", ["mtp"] * 9)
    assert soak.main(["--model", "tiny:qwen3_5_text", "--tokens", "700"]) == 0
    report = capsys.readouterr().out.replace(",", "")
    drafted, accepted = re.search(r"^mtp tree +\d+ +(\d+) +(\d+)", report, re.MULTILINE).groups()
    assert 0 < int(accepted) < int(drafted)


def test_a_trace_left_by_rejected_rows_is_found_and_can_be_rerun(soak, capsys, monkeypatch):
    commit = Runner.commit

    def leaky(self, kept):
        commit(self, kept)
        for tree, node in kept:
            for summary in tree.state.summaries if node + 1 < len(tree) else ():
                summary *= 1.0001

    monkeypatch.setattr(Runner, "commit", leaky)
    assert soak.main(ONE_CASE) == 1
    report = capsys.readouterr().out
    rerun = re.search(r"Case 0 differs.*Rerun with: ([^\n]*)", report, re.DOTALL)[1]
    assert soak.main(shlex.split(rerun)[2:]) == 1
    assert capsys.readouterr().out == report
    assert soak.main(ONE_CASE) == 1  # A resumed soak remembers it.


def test_a_draft_that_never_ran_fails_the_soak(soak, capsys, monkeypatch):
    monkeypatch.setattr(soak, "MODELS", ["tiny:falcon_h1"])
    monkeypatch.setattr(
        soak.Case, "_draft", lambda case: {"draft": "low-bit", "num_draft_tokens": 4}
    )
    assert soak.main([*ONE_CASE, "--jobs", "1"]) == 1
    report = capsys.readouterr().out
    assert "Draft lookup was not tested" in report and "Draft low-bit" not in report


def test_only_the_same_codes_progress_is_resumed(soak, capsys, monkeypatch):
    monkeypatch.setattr(soak.Case, "trials", lambda case: case._batch(1))

    def runs_a_case(*flags):
        assert soak.main([*ONE_CASE, *flags]) == 0
        return "Case 0" in capsys.readouterr().err

    assert runs_a_case() and not runs_a_case() and runs_a_case("--restart")
    monkeypatch.setattr(soak, "code_version", lambda: "other")
    assert runs_a_case()


@pytest.mark.parametrize(
    "flags", ["--tokens 0", "--case -1", "--model tiny:x", "--model matched:x"]
)
def test_bad_flags_get_a_short_error(soak, capsys, flags):
    assert soak.main(flags.split()) == 2
    assert re.fullmatch(r"soak.py: error: .*\n", capsys.readouterr().err)
