"""What macOS, Windows and Arm differ in, as far as mocks and LLVM's cross-compiler can show."""

import ctypes
import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tiny
import torch
from llvmlite import binding, ir

from selfspec.errors import SelfspecError
from selfspec.host import system
from selfspec.host.files import check_writable
from selfspec.kernels.cpu import dots, llvm, machine, packing
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading.devices import choose_device
from selfspec.loading.opening import open_checkpoint

MAC, LINUX, WINDOWS = "arm64-apple-darwin", "aarch64-unknown-linux-gnu", "aarch64-pc-windows-msvc"


def python(code, **env):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("triple", "cpu", "listed", "has_dot"),
    [
        (MAC, "apple-m1", "", True),
        (MAC, "apple-m4", "", True),
        (MAC, "generic", "", False),
        (LINUX, "neoverse-n1", "+crc,+fp-armv8,+lse,+neon", True),
        (LINUX, "neoverse-v2", "+crc,+fp-armv8,+lse,+neon,+sve,+sve2", True),
        (LINUX, "neoverse-n1", "+neon,-dotprod", False),
        (LINUX, "cortex-a72", "+crc,+fp-armv8,+neon", False),
        (WINDOWS, "cortex-x1c", "+crc,+neon", True),
        (WINDOWS, "generic", "+crc,+neon", False),
        (WINDOWS, "generic", "+dotprod", True),
    ],
)
def test_arm_has_neon_and_the_dot_product_that_llvm_accepts(
    monkeypatch, triple, cpu, listed, has_dot
):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = machine.target_features(triple, cpu, listed)
    assert "+neon" in features and ("+dotprod" in features) == has_dot
    if has_dot:
        words = ir.VectorType(llvm.I32, 4)
        monkeypatch.setattr(dots, "INTS", words)
        monkeypatch.setattr(dots, "BYTES", ir.VectorType(llvm.I8, 16))
        function = ir.Function(ir.Module(), ir.FunctionType(words, [words] * 3), "dot")
        b, (codes, x, start) = ir.IRBuilder(function.append_basic_block()), function.args
        b.ret(dots._neon(b, start, codes, x))
        target = binding.Target.from_triple(triple).create_target_machine(cpu, listed)
        assert "sdot" in target.emit_assembly(binding.parse_assembly(str(function.module)))


@pytest.mark.parametrize(
    ("host", "env", "chosen"),
    [
        ("oryon-1", {}, "generic True"),
        ("oryon-1", {"NUMBA_CPU_FEATURES": "+neon"}, "generic False"),
        ("oryon-1", {"NUMBA_CPU_NAME": "cortex-a72"}, "cortex-a72 False"),
        ("neoverse-n1", {}, "neoverse-n1 True"),
    ],
)
def test_snapdragon_x_compiles_under_a_name_that_llvm_survives(monkeypatch, host, env, chosen):
    code = f"""
from llvmlite import binding as b
b.initialize_all_targets()
b.initialize_all_asmprinters()
b.get_process_triple = b.targets.get_default_triple = lambda: {LINUX!r}
b.get_host_cpu_name = lambda: {host!r}
b.get_host_cpu_features = lambda: b.targets.FeatureMap(neon=True)
from selfspec.kernels.cpu import backend, machine
import numba
@numba.njit("float32(float32[::1])")
def total(values):
    result = values[0]
    for value in values:
        result += value
    return result
print(machine.CPU, "+dotprod" in machine.FEATURES)
"""
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    assert python(code, **env).strip() == chosen


def test_auto_passes_over_mps_which_can_be_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]


@pytest.mark.parametrize(("device", "device_map"), [("mps", None), ("auto", "auto")])
def test_a_model_for_mps_is_loaded_on_the_cpu_and_then_moved(
    monkeypatch, folder, device, device_map
):
    """Loading straight onto it can hang."""

    def move(backend, parts):
        raise SelfspecError(f"from {parts[0].device} to {backend.place}")

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(TorchBackend, "pack", move)
    with pytest.raises(SelfspecError, match="from cpu to mps"):
        open_checkpoint(folder, device, device_map).load()


def test_a_warm_start_on_a_mac_needs_no_torch_to_choose_the_device(folder):
    tiny.load(folder)
    python(
        "import sys, types; from selfspec.host import system; from selfspec.loading import opening;"
        "system.sys, system.GPU_FILES = types.SimpleNamespace(platform='darwin'), ();"
        f"opening.open_checkpoint({str(folder)!r}, 'auto'); assert 'torch' not in sys.modules"
    )


@pytest.mark.parametrize(("said", "threads"), [(6, 6), (None, 10)])
def test_a_mac_takes_its_performance_cores(monkeypatch, said, threads):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, value, *_):
        if said is None or name != b"hw.perflevel0.physicalcpu":
            return -1
        ctypes.c_int32.from_address(value).value = said
        return 0

    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin", modules={}))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert system.default_threads() == threads


def test_weights_need_neither_huge_pages_nor_glibc(monkeypatch):
    monkeypatch.setattr(packing, "mmap", SimpleNamespace(mmap=mmap.mmap))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: "/" in name)  # Windows' fails so on None.
    assert np.array_equal(packing.Slabs().zeros((3, 5), np.float32), np.zeros((3, 5)))


def test_threads_may_share_the_kernels_without_openmp():
    """Numba's wheel for macOS has none. Its own pool aborts the process on concurrent calls."""
    code = """
import numba, numpy as np
from concurrent.futures import ThreadPoolExecutor
from selfspec.kernels.cpu.backend import CpuBackend
def work(_):
    backend, x = CpuBackend(2), np.ones((512, 512), np.float32)
    matrix = backend.pack([x])
    return all((backend.multiply(matrix, x) == 512).all() for _ in range(10))
print(all(ThreadPoolExecutor(4).map(work, range(4))), numba.threading_layer())
"""
    found = python(code, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2")
    assert found.split() == ["True", "workqueue"]


def test_a_folder_that_windows_refuses_is_tried_once(monkeypatch, tmp_path):
    tries = []

    def refuse(path, *_):
        tries.append(path)
        assert len(tries) == 1
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patch, pytest.raises(SelfspecError, match="Access is denied"):
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "name", "nt")
        check_writable(tmp_path)
