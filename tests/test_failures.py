"""The machine's limits are heeded, and its failures get one line that names the cause."""

import os
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from tiny import cli

import selfspec
from selfspec.blocks.runner import Runner
from selfspec.host import system

V1 = "3:memory:/a/b\n2:cpu,cpuacct:/a/b\n0::/\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives a machine of 32 cores these cgroups."""

    def make(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(system, "CGROUP", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return make


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize("modules", [{}, {"torch": torch}])
@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, 32),
        ("0::/\n", {"cpu.max": "9000000 100000\n"}, 32),
        ("0::/\n", {"cpu.max": "125000 50000\n"}, 2),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/a/b\n", {"a/b/cpu.max": "300000 100000\n", "a/c/cpu.max": "1 1\n"}, 3),
        ("0::/a/b\n", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "500000 100000\n"}, 5),
        (V1, quota("cpu,cpuacct/a/b", "-1\n"), 32),
        (V1, quota("cpu,cpuacct/a", "600000\n"), 6),
        (V1, quota("cpu", "700000\n"), 7),  # A container that sees only its own group.
    ],
)
def test_threads_keep_to_a_cpu_quota(host, monkeypatch, modules, own, files, threads):
    host(own, files)
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="linux", modules=modules))
    assert system.default_threads() == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "32")
    assert system.default_threads() == 32


@pytest.mark.parametrize(
    ("own", "folder", "limit", "held"),
    [
        ("0::/a/b\n", "a/b", "memory.max", "anon"),
        ("0::/a/b\n", "a", "memory.max", "anon"),
        (V1, "memory/a/b", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_keeps_to_a_nested_limit(host, own, folder, limit, held):
    files = {f"{folder}/{limit}": f"{2**40}\n", f"{folder}/memory.stat": f"{held} {2**40 - 999}\n"}
    host(own, files | {"memory.max": "max\n", "a/c/memory.max": "1\n"})
    assert system.free_memory() == 999


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
@pytest.mark.parametrize(
    "where", [(Runner, "run"), ("transformers.PreTrainedModel._load_pretrained_model",)]
)
def test_running_out_of_memory(capsys, folder, fresh_cache, monkeypatch, allocate, where):
    monkeypatch.setattr(*where, lambda *_, **__: allocate(2**58))
    status, out, err = cli(capsys, "generate", "Hi", "--model", folder)
    assert (status, out) == (2, "") and "error: out of memory" in err.splitlines()[-1]


def test_a_files_name_is_no_sign_of_that(capsys):
    err = cli(capsys, "generate", "--prompts", "out of memory.txt")[2]
    assert "cannot read out of memory.txt: No such file" in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
@pytest.mark.parametrize("command", ["--help", "--version", "cache --json", "cache", "generate"])
def test_a_full_disk_under_standard_output(folder, fresh_cache, command):
    selfspec.load(folder)
    (note,) = fresh_cache.glob("prepared/*")
    for number in range(200):  # The list is then too long to wait in a buffer.
        note.with_name(f"{number}-{note.name}").write_bytes(note.read_bytes()[:99])
    words = command.split() + ["Hi", "--model", folder] * (command == "generate")
    env = {name: x for name, x in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "selfspec", *words], stdout=full, stderr=subprocess.PIPE, env=env
        )
    assert done.returncode == 2 and b"Exception" not in done.stderr
    assert done.stderr.endswith(b"No space left on device: 'standard output'\n")


def test_the_version(capsys):
    assert cli(capsys, "--version") == (0, f"selfspec {version('selfspec')}\n", "")
    assert selfspec.__version__ == version("selfspec")
