"""Takes apart a file's blocks, as llama.cpp defines them, on the device."""

import numpy as np
import torch
from torch import Tensor

from selfspec.kernels.gpu.planes import Blocks
from selfspec.kernels.quantized import Format


def take_apart(stored: np.ndarray, format: Format, device: torch.device) -> Blocks:
    """`stored` is [outputs, blocks]."""
    fields = torch.from_numpy(stored["fields"].view(np.float16).copy()).to(device)
    data = torch.from_numpy(stored["words"].copy().view(np.uint8)).to(device)
    if not format.factor_words:
        return Blocks(_group(data, format.bits).flatten(1), fields, None)
    codes, factors = _q6_k(data) if format.centred else _q4_k(data, format.bits)
    return Blocks(codes.flatten(1), fields, factors.flatten(1, 2))


def _pieces(x: Tensor, bits: int, axis: int = -2) -> Tensor:
    """Each byte's pieces, the lowest first, along a new axis."""
    return torch.stack([(x >> shift) % 2**bits for shift in range(0, 8, bits)], axis)


def _group(data: Tensor, bits: int) -> Tensor:
    """A byte has codes j and 16 + j. Bit j of a first word is j's fifth."""
    if bits == 8:
        return data ^ 128
    low = _pieces(data[..., -16:], 4).flatten(2)
    return low if bits == 4 else low | (_pieces(data[..., :4], 1, -1).flatten(2) << 4)


def _q4_k(data: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """And Q5_K. Two groups share their bytes, and all eight those of the fifth bits."""
    codes = _pieces(data[..., -128:].unflatten(2, (4, 32)), 4).flatten(2, 3)
    if bits == 5:
        codes |= _pieces(data[..., 12:44], 1) << 4
    # Eight scales and eight minimums of six bits. The last four lie in what the first four leave.
    first = data[..., :8].unflatten(2, (2, 4))
    factors = torch.cat([first & 63, _pieces(data[..., 8:12], 4) | (first >> 6 << 4)], -1)
    scales, minimums = factors.to(torch.int8).unbind(2)
    return codes, torch.stack([scales, -minimums], -1)


def _q6_k(data: Tensor) -> tuple[Tensor, Tensor]:
    """In each half, groups j and 2 + j share bytes, and all four those of the top bits."""
    low = _pieces(data[..., :128].unflatten(2, (2, 64)), 4).flatten(2)
    high = _pieces(data[..., 128:192].unflatten(2, (2, 32)), 2).flatten(2)
    return low | (high << 4), data[..., 192:].view(torch.int8).unflatten(2, (8, 2))
