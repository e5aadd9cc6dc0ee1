"""A run with nothing compiled."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import tiny

from selfspec.kernels.cpu import precompile

GENERATE = """
import json, sys, selfspec
from selfspec.kernels.cpu import interpreter
decoder = selfspec.load(sys.argv[1], device="cpu", draft="none")
ids = decoder.generate([1, 2, 3], max_new_tokens=8, temperature=0).token_ids
print(json.dumps([ids, bool(interpreter.interpret.stats.cache_hits)]))
"""


def test_helpers_compile_and_only_what_the_model_needs(folder, tmp_path):
    env = os.environ | dict.fromkeys(["NUMBA_CACHE_DIR", "SELFSPEC_CACHE"], str(tmp_path))
    done = subprocess.run([sys.executable, "-c", GENERATE, folder], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    ids, handed_over = json.loads(done.stdout)
    expected = tiny.load(folder).generate([1, 2, 3], max_new_tokens=8, temperature=0, draft="none")
    assert ids == expected.token_ids and handed_over
    names = " ".join(path.name for path in tmp_path.rglob("*.nbc"))
    assert "float_tile" in names and "attend" in names
    assert not any(unused in names for unused in ("integer_tile", "scan", "scatter"))


@pytest.fixture
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(precompile, "is_missing", lambda _: True)
    return precompile.begin.__wrapped__


@pytest.mark.parametrize("python", ["/no/such/python", "false"])
def test_helpers_that_fail_are_done_without(nothing_compiled, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    nothing_compiled()
    precompile.finish()
    assert not precompile._helpers


def test_ctrl_c_leaves_no_helper_running(nothing_compiled, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    nothing_compiled()
    started = [helper.pid for helper in precompile._helpers]
    monkeypatch.setattr(precompile, "progress_bar", interrupt)
    with pytest.raises(KeyboardInterrupt):
        precompile.finish()
    assert started and not any(map(psutil.pid_exists, started))
