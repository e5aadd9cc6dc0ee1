"""NumPy has no bf16, so such weights travel as their bits. They are the top half of an fp32's.

The `ml_dtypes` package would add the type, and over half a second to every start.
"""

import numpy as np

BF16 = np.dtype(np.uint16)


def widen(x: np.ndarray) -> np.ndarray:
    """Any weights, in fp32."""
    if x.dtype == BF16:
        return np.left_shift(x, 16, dtype=np.uint32).view(np.float32)
    return x.astype(np.float32, copy=False)


def narrow(x: np.ndarray) -> np.ndarray:
    """Cuts off the lower half, without rounding."""
    return (widen(x).view(np.uint32) >> 16).astype(BF16)
