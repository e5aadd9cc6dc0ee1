import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.description import Activation
from selfspec.kernels import ops
from selfspec.kernels.bf16 import widen
from selfspec.kernels.cpu import dots, machine
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.kernels.cpu.softmax import exponentiate
from selfspec.kernels.rows import Rows
from selfspec.kernels.torch.backend import TorchBackend, as_array

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@given(st.integers(1, 30), st.integers(1, 300), st.integers(1, 1100), DTYPES)
def test_products_of_any_shape_are_right_and_row_invariant(rows, inputs, outputs, dtype):
    torch.manual_seed(0)
    backend, x = CpuBackend(), torch.randn(rows, inputs).numpy()
    weight = as_array(torch.randn(outputs, inputs).to(dtype))
    matrix, exact = backend.pack(np.split(weight, [outputs // 3])), widen(weight)
    together = backend.multiply(matrix, x)
    np.testing.assert_allclose(together, x.astype(float) @ exact.T, atol=1e-4, rtol=1e-5)
    assert np.array_equal(together, [backend.multiply(matrix, row[None])[0] for row in x])
    assert np.array_equal(backend.unpack(matrix, range(outputs)), exact)


def test_draft_weights_have_8_bits_and_are_close():
    backend, x, weight = CpuBackend(), torch.randn(3, 200).numpy(), torch.randn(64, 200).numpy()
    matrix, exact = backend.pack_draft(weight, 8), x @ weight.T
    assert matrix.packed.nbytes == 64 * 7 * 36  # Seven groups, each with a scale and a minimum.
    assert np.linalg.norm(backend.multiply(matrix, x) - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("activation", list(Activation))
def test_activations_hold_over_the_whole_range(activation):
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30, 0.0])])[None]
    x = x.clamp(-1e10, 1e10)
    ours, reference = torch.empty_like(x), torch.empty_like(x)
    CpuBackend().compile([ops.Activate(x.numpy(), ours.numpy(), activation)])([Rows(0, [-1])])
    TorchBackend(x.device).compile([ops.Activate(x, reference, activation)])([Rows(0, [-1])])
    torch.testing.assert_close(ours, reference, atol=1e-6, rtol=1e-5)


@numba.njit
def softmax(address, count, sink):
    return exponentiate(address, count, sink)


@given(st.integers(1, 70), st.sampled_from([1, 100]), st.sampled_from([-np.inf, 0.0, 500.0]))
def test_a_softmax_of_any_length_ignores_what_follows_its_scores(count, spread, sink):
    scores = np.full(count + machine.LANES, np.nan, np.float32)
    scores[:count] = spread * np.random.default_rng(count).standard_normal(count)
    expected = torch.tensor([*scores[:count], sink], dtype=torch.float64).softmax(0)[:count]
    divisor = softmax(scores.ctypes.data, count, sink)
    np.testing.assert_allclose(scores[:count] / divisor, expected, rtol=2e-5, atol=1e-30)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 CPU")
@pytest.mark.skipif(dots.dot is dots._avx and machine.LANES == 8, reason="all tests take it here")
def test_the_avx2_path():
    features = "+avx,+avx2,+fma,+f16c"
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    env |= {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}  # For torch.
    tests = os.path.dirname(os.path.dirname(__file__))
    code = (
        "import sys, pytest; from selfspec.kernels.cpu import machine; assert machine.LANES == 8;"
        "sys.exit(pytest.main(['-q', '-k', 'not avx2 and not torch', 'kernels', 'blocks', 'adapters/test_logits.py', 'test_real_models.py']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=tests, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
