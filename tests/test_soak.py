"""The soak passes on sound code, fails on faulty code, and resumes only its own work."""

import re
import shlex
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import tiny

from selfspec.blocks.runner import Runner

ONE_CASE = "--model", "tiny:falcon_h1", "--tokens", "1"


@pytest.fixture
def soak(monkeypatch, fresh_cache):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    cases = import_module("soak_cases")
    short = cases.SMALL_CASE._replace(tokens=400, longest_reply=30, batches=(1, 3))
    monkeypatch.setattr(cases, "SMALL_CASE", short)
    monkeypatch.setattr(cases, "FILE_CASE", short)
    monkeypatch.setattr(cases, "THREADS", [1])  # Two wait on each other when the cores are busy.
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


def right_and_wrong(report):
    """The labels of the rows that have both kinds of guess."""
    rows = re.findall(r"^(\S.*?) +[\d,]+ +([\d,]+) +([\d,]+) +0 +\d+%$", report, re.MULTILINE)
    return {x for x, drafted, accepted in rows if accepted not in ("0", drafted)}


def test_every_source_is_drawn_and_counted_by_its_own_guesses(soak, capsys, monkeypatch):
    cases = import_module("soak_cases")
    monkeypatch.setattr(cases, "SMALL_CASE", cases.SMALL_CASE._replace(tokens=900))
    assert soak.main(["--model", "tiny:qwen3_5_moe_text", "--tokens", "9000"]) == 0
    report = capsys.readouterr().out
    assert right_and_wrong(report) >= set(import_module("soak_sources").SOURCES)

    def guesses(title):
        lines = re.search(rf"^{title} +tokens.*?\n(.*?)\n\n", report, re.M | re.S)[1].splitlines()
        rows = (x.replace(",", "").split() for x in lines if not x.startswith("grammar"))
        return sum(np.array(x[-4:-2], int) for x in rows).tolist()

    assert guesses("source") == guesses("family")


def test_a_library_alone_gives_right_guesses(soak):
    plain, drafting, prompt = tiny.pipeline(), tiny.pipeline(), tiny.tokens(5)
    options = dict(temperature=0, repetition_penalty=9, max_new_tokens=30, num_draft_tokens=3)
    without = plain.generate(prompt, draft="lookup", **options)
    texts = [prompt + without.token_ids]
    drafting.library = import_module("soak_sources").library_of(plain.model, texts)
    stats = drafting.generate(prompt, draft="lookup", **options).stats
    assert without.stats.num_lookup_tokens == 0 < stats.num_lookup_tokens


def test_files_are_soaked_in_types_with_and_without_a_kernel(soak, capsys, fresh_cache):
    files = "tiny:Q4_K:experts", "tiny:IQ2_XS:dense"
    assert soak.main(["--model", *files, "--tokens", "700"]) == 0
    assert right_and_wrong(capsys.readouterr().out) >= set(files)
    assert not list(fresh_cache.glob("prepared/*"))


def test_only_the_tiles_that_ran_are_counted(soak):
    model = tiny.ours(tiny.build("falcon_h1", mamba_d_head=3, mamba_d_ssm=12))
    tiles = import_module("soak_tiles").Tiles(model.backend)
    tiny.logits(model, tiny.tokens(5))
    assert tiles.seen() == {"fp32: 5 rows", "fp32: partial panel", "sweep: single strip"}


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
    monkeypatch.setattr(soak, "LONG", 1)
    monkeypatch.setattr(
        soak.Case, "_draft", lambda case: {"draft": "low-bit", "num_draft_tokens": 4}
    )
    assert soak.main([*ONE_CASE, "--jobs", "1"]) == 1
    report = capsys.readouterr().out
    assert "Draft lookup was not tested" in report and "Draft low-bit" not in report


@pytest.mark.parametrize(
    ("title", "label", "change", "fault"),
    [
        ("source", "grammar", {"accepted": 2}, "Source grammar was not tested"),
        (
            "source",
            "lookup, with a library",
            {"accepted": 0},
            "Source lookup, with a library was not tested",
        ),
        ("tensor type", "tiny:NVFP4:experts", {"drafted": 0}, "Tensor type tiny:NVFP4:experts"),
        ("weights", "real", {"tokens": 9}, "Real weights gave less than 10%"),
        ("tiles", "Q6_K: 3 rows, then whole tiles", None, "Tile Q6_K: 3 rows, then whole tiles"),
    ],
)
def test_any_one_gap_fails_a_long_run(soak, title, label, change, fault):
    module = import_module("soak_progress")
    tables = {
        name: {x: Counter(tokens=10, drafted=2, accepted=1) for x in labels}
        for name, labels in (module.REQUIRED | {"weights": ["real"]}).items()
    }
    progress = module.Progress("", tokens=100, tables=tables, tiles=list(module.TILES))
    assert not progress.faults(long=True)
    if change:
        dict.update(tables[title][label], change)
    else:
        progress.tiles.remove(label)
    (found,) = progress.faults(long=True)
    assert found.startswith(fault) and not progress.faults(long=False)


def test_only_the_same_codes_progress_is_resumed(soak, capsys, monkeypatch):
    monkeypatch.setattr(soak.Case, "trials", lambda case: case._batch(1))

    def runs_a_case(*flags):
        assert soak.main([*ONE_CASE, *flags]) == 0
        return "Case 0" in capsys.readouterr().err

    assert runs_a_case() and not runs_a_case() and runs_a_case("--restart")
    with monkeypatch.context() as other_processor:  # It leaves this one's progress alone.
        other_processor.setattr(soak, "FEATURES", {"+other"})
        assert runs_a_case()
    assert not runs_a_case()
    monkeypatch.setattr(soak, "code_version", lambda: "other")
    assert runs_a_case()


@pytest.mark.parametrize(
    "flags", ["--tokens 0", "--case -1", "--model tiny:x", "--model matched:x"]
)
def test_bad_flags_get_a_short_error(soak, capsys, flags):
    assert soak.main(flags.split()) == 2
    assert re.fullmatch(r"soak.py: error: .*\n", capsys.readouterr().err)
