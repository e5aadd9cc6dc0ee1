"""Compiles each launch of the kernels' cases for an NVIDIA GPU, which need not be there.

    python scripts/gpu/compile_kernels.py 90

It prints a JSON line for each, with what the kernel takes of the GPU.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any

import kernel_cases
import torch
import triton
from triton.backends.compiler import GPUTarget

from selfspec.kernels.gpu.backend import TritonBackend
from selfspec.kernels.gpu.launch import Launch


def pretend(capability: int) -> list[Any]:
    """From now on a launch only compiles, just as it would there. The list gains the kernels."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled = []

    def warm_up(self: Launch, rows: int) -> None:
        compiled.append(self.kernel.warmup(*self.args, grid=(rows,), **self.named))

    Launch.__call__ = warm_up  # type: ignore[method-assign]
    TritonBackend.captures = False
    return compiled


def facts(kernel: Any) -> dict[str, Any]:
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "hash": kernel.hash[:12],
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "pipelined": "cp.async" in kernel.asm["ptx"],
    }


def compile_cases(capability: int) -> Iterator[dict[str, Any]]:
    compiled = pretend(capability)
    for name in kernel_cases.CASES:
        kernel_cases.run(name, TritonBackend, torch.device("cpu"))
        yield from ({"case": name} | facts(kernel) for kernel in compiled)
        compiled.clear()


if __name__ == "__main__":
    for found in compile_cases(int(sys.argv[1])):
        print(json.dumps(found), flush=True)
