"""The script for a first run on a GPU, rehearsed on the CPU."""

import json
import os
import subprocess
import sys

import first_run
import gpu
import pytest

pytest.importorskip("triton")


def run(out, *args):
    command = [sys.executable, first_run.__file__, out, *args]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    status = subprocess.run(command, env=env, capture_output=True).returncode
    return status, [json.loads(x) for x in (out / "findings.jsonl").read_text().splitlines()]


def test_a_rehearsal_passes_every_stage(tmp_path):
    status, findings = run(tmp_path, "--rehearse")
    assert [x for x in findings if not x.get("ok", True)] == [] and status == 0
    assert [x["stage"] for x in findings if x.get("check") == "finished"] == list(first_run.STAGES)
    timed = {x["contender"] for x in findings if x["stage"] == "speed" and "contender" in x}
    assert "transformers, compiled" in timed and "auto" not in timed  # The weights are random.


def test_a_stage_that_overruns_keeps_its_findings_and_fails_the_run(tmp_path, monkeypatch):
    script = tmp_path / "stage.py"
    script.write_text("import sys, time\nif 'kernels' in sys.argv: time.sleep(60)")
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path), "--minutes", "0.1"])
    monkeypatch.setattr(first_run, "STAGES", {"setup": 1, "kernels": 1, "rows": 2})
    path = tmp_path / "findings.jsonl"
    assert first_run.run_all(first_run.parse(), path) == 1
    endings = [json.loads(x).get("check") for x in path.read_text().splitlines()]
    assert endings == [None, "finished", "ran out of time", "finished"]


@pytest.mark.skipif(gpu.DEVICE.type != "cpu", reason="there is a GPU")
def test_with_no_gpu_it_stops_at_once(tmp_path):
    status, findings = run(tmp_path)
    assert status == 1 and [x["stage"] for x in findings] == ["start", "setup"]
