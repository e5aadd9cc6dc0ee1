"""The peer benchmark, on a tiny model. llama.cpp takes part only where it is installed."""

import json
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny

from selfspec.loading.opening import open_checkpoint

SCRIPT = Path(__file__).parents[1] / "scripts" / "peers" / "run.py"


def peers(folder, tmp_path, *args):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one two one two one two\nred green blue and red green\nthe end\n")
    command = [sys.executable, SCRIPT, prompts, "--out", tmp_path / "run.json", "--model", folder]
    command += ["--assistant", folder, "--max-new-tokens", 12, *args]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def replies(tmp_path):
    modes = json.loads((tmp_path / "run.json").read_text())["modes"]
    return {name: mode["replies"] for name, mode in modes.items()}


def test_a_cut_run_resumes_and_another_is_refused(folder, tmp_path):
    args = "--engines", "selfspec"
    done = peers(folder, tmp_path, *args)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("3/3") == 8
    whole, path = replies(tmp_path), tmp_path / "run.json"
    record = json.loads(path.read_text()) | {"prompts_done": 2}
    for mode in record["modes"].values():
        del mode["replies"]["2"]
    path.write_text(json.dumps(record))

    assert peers(folder, tmp_path, *args).returncode == 0
    for name, resumed in replies(tmp_path).items():
        assert resumed["1"] == whole[name]["1"]
        assert resumed["2"]["token_ids"] == whole[name]["2"]["token_ids"]
    saved = path.read_bytes()
    refused = peers(folder, tmp_path, *args, "--limit", 1)
    assert refused.returncode == 2 and "another run" in refused.stderr
    assert path.read_bytes() == saved


def test_a_mode_that_skips_prompts_is_compared_on_the_rest(monkeypatch, capsys):
    def mode(engine, **seconds):
        fixed = dict(token_ids=[1, 2], decoded=1, prefill_seconds=1, peak_mib=1)
        replies = {turn: fixed | {"decode_seconds": x} for turn, x in seconds.items()}
        return dict(engine=engine, load={}, audition=[], replies=replies)

    monkeypatch.syspath_prepend(SCRIPT.parent)
    import_module("report").print_table({
        "selfspec auto": mode("selfspec", a=1, b=9),
        "selfspec auto, no head": mode("selfspec", a=2, b=8),
        "their plain": mode("theirs", a=6),
        "their lookup": mode("theirs", a=5, b=15),
    })  # fmt: skip
    *_, plain, lookup = (re.split("  +", x) for x in capsys.readouterr().out.strip().splitlines())
    assert plain[2:4] == ["6.00x", "3.00x"] and lookup[2:4] == ["2.00x", "2.00x"]
    assert (plain[-2], lookup[-2]) == ("-", "1/1")


def measure(*args):
    """The rows of its table, by name."""
    command = [sys.executable, SCRIPT.with_name("measure.py"), *args, "--max-new-tokens", 6]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = (re.split(r"  +", line) for line in done.stdout.splitlines())
    return {name: cells for name, *cells in rows}


def test_measuring_batches_and_another_checkout(folder, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one two one two\nred green\nthe end\n")
    rows = measure("batch", prompts, "--model", folder, "--turns", 1)
    assert rows["selfspec auto, together"][-1] == rows["selfspec none, together"][-1] == "3/3"
    rows = measure("checkout", prompts, SCRIPT.parents[2], "--model", folder, "--turns", 2)
    assert rows["none"][-1] == rows["auto"][-1] == "2/2"


def test_measuring_agreement(tmp_path):
    rows = measure("agreement", "--model", tiny.save(tmp_path, max_position_embeddings=2048))
    fine, coarse = ([*map(float, rows[f"all layers, {bits} bits"])] for bits in (8, 4))
    assert fine[0] > coarse[0] > float(rows["an exit half way"][0]) and fine[1] > coarse[1]


def test_measuring_starts_and_prefixes(tmp_path):
    model = tiny.save(tmp_path, "falcon_h1", max_position_embeddings=2048)
    rows = measure("start", "--model", model, "--turns", 1)
    for first in "selfspec, a new model", "selfspec, a new install":
        assert int(rows["selfspec"][2]) < int(rows[first][2])
    assert list(measure("prefix", "--model", model))[1:] == ["first (cold)", "second", "third"]


def test_measuring_the_server(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one two one two\nred green\nthe end\n")
    model = tiny.save(tmp_path / "model", vocab_size=300)
    assert any(
        "the library's" in x for x in measure("server", prompts, "--model", model, "--turns", 1)
    )
    rows = measure("soak", prompts, "--model", model, "--requests", 30)
    assert [rows[x][0] for x in ("refused", "cancelled", "the same")] == ["3", "6", "21"]
    assert len(rows["the same"]) == 5 and "0" not in rows["the same"]  # On each route.
    rows = measure("schemas", "--model", model, "--turns", 1, "--samples", 2)
    assert rows["person"][-3:] == ["0", "2", "0"]  # Six tokens are too few for any.


def test_measuring_pauses(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    script, model = import_module("measure_server"), tiny.save(tmp_path, vocab_size=300)
    monkeypatch.setattr(script, "LARGE_BODY", 4000)
    monkeypatch.setattr(script, "LONG_PROMPT", 20)
    script._print_pauses(model, open_checkpoint(str(model)).prompts, [[1, 2, 3]])
    rows = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:-2])
    refused = [name for name, status, *_ in rows if status != "200"]
    assert refused and all("forced bytes" in name or "4 MB" in name for name in refused)


@pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs the peers extra")
def test_llama_cpp_runs_the_same_model(folder, tmp_path):
    done = peers(folder, tmp_path, "--engines", "selfspec", "llama.cpp")
    assert done.returncode == 0, done.stderr
    ids = {
        name: [x["token_ids"] for x in runs.values()] for name, runs in replies(tmp_path).items()
    }
    assert ids["llama.cpp plain f16"] == ids["selfspec none"]
