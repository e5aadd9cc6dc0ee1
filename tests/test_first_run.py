"""A run with nothing compiled, and the files that spare later runs the work."""

import json
import logging
import os
import subprocess
import sys
from signal import SIGKILL

import numba
import pytest
import tiny

from selfspec.kernels.cpu import compiling, precompile

GENERATE = """
import json, sys, selfspec
from selfspec.kernels.cpu import interpreter
decoder = selfspec.load(sys.argv[1], device="cpu", draft="none")
ids = decoder.generate([1, 2, 3], max_new_tokens=8, temperature=0).token_ids
print(json.dumps([ids, bool(interpreter.interpret.stats.cache_hits)]))
"""


def generate(folder, caches, before=""):
    """The tokens, and whether the interpreter came from a file."""
    env = os.environ | dict.fromkeys(["NUMBA_CACHE_DIR", "SELFSPEC_CACHE"], str(caches))
    command = [sys.executable, "-c", before + GENERATE, folder]
    done = subprocess.run(command, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_model_compiles_only_what_it_needs_and_only_once(folder, tmp_path):
    def kept():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    expected = tiny.load(folder).generate([1, 2, 3], max_new_tokens=8, temperature=0, draft="none")
    assert generate(folder, tmp_path) == [expected.token_ids, True]
    first = kept()
    names = " ".join(path.name for path in first)
    assert "float_tile" in names
    assert not any(unused in names for unused in ("integer_tile", "scan", "scatter"))
    assert generate(folder, tmp_path) == [expected.token_ids, True] and kept() == first

    for python in "/no/such/python", "false":  # Helpers that fail are done without.
        (lost,) = tmp_path.rglob("*.norm_*.nbc")
        lost.unlink()
        before = f"import sys; sys.executable = {python!r}"
        assert generate(folder, tmp_path, before)[0] == expected.token_ids and lost.exists()


def test_ctrl_c_ends_the_helpers(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(compiling, "is_kept", lambda _: False)
    precompile.begin.__wrapped__()
    (helpers,) = precompile._running
    monkeypatch.setattr(precompile, "progress_bar", interrupt)
    with pytest.raises(KeyboardInterrupt):
        precompile.finish()
    assert {process.returncode for process in helpers.processes} == {-SIGKILL}


def nothing(x):
    pass


@pytest.fixture(params=["entry point", "routine"])
def compile_anew(request, tmp_path, monkeypatch):
    """Compiles or loads a function as a new process would, and tells whether it was compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run():
        said = []
        monkeypatch.setattr(compiling, "announce", lambda: said.append(True))
        if request.param == "routine":
            assert compiling.routine(nothing, numba.int64)
        else:
            compiling.entry_point(nothing)(1)
        return bool(said)

    return run


def warnings(caplog):
    return [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5])
def test_a_truncated_kernel_is_compiled_again_once(compile_anew, tmp_path, caplog, suffix, kept):
    assert compile_anew()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, int(kept * file.stat().st_size))
    compile_anew()
    assert not compile_anew()
    (said,) = warnings(caplog)
    assert "damaged; compiling again" in said


def test_a_kernel_that_cannot_be_saved_still_runs(compile_anew, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert compile_anew() and compile_anew()
    (said,) = warnings(caplog)
    assert "No space left" in said


def test_only_old_kernels_of_other_versions_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    folder, ours = compiling.folder(), f"a_{compiling._VERSION}-1.nbc"
    for name in "a_0-1.nbc", "a_0-1.nbi", ours, "a.pyc":
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    (folder / "a_1-1.nbc").touch()
    compiling.remove_old_versions()
    assert {path.name for path in folder.iterdir()} == {ours, "a.pyc", "a_1-1.nbc"}


def test_another_vector_width_never_loads_these_kernels():
    """Naming an AVX-512 processor, and not its features, narrows the vectors and nothing else."""
    code = "from selfspec.kernels.cpu import machine as m; m.PANEL //= 2\n"
    code += "from selfspec.kernels.cpu.compiling import _VERSION; print(_VERSION)"
    narrow = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert narrow.strip() != compiling._VERSION
