"""Integer weights as the GPU's kernels read them. Every format has the one layout.

A code, less the middle one, is read into the top bits of an int8, as a *level*. A *plane* has some
bits of each. A byte of it holds those of several outputs, for the same input, so that one shift and
one mask unpack the four inputs of a word.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from selfspec.kernels import rounded
from selfspec.kernels.quantized import Format

GROUP = tl.constexpr(rounded.GROUP)
WORDS = tl.constexpr(rounded.GROUP // 4)
OUTPUTS = 32  # They are padded to a multiple of this, so that no tile reads past the last.


class Blocks(NamedTuple):
    """Some outputs of a matrix, taken apart."""

    codes: Tensor  # [outputs, inputs], unsigned, in bytes.
    fields: Tensor  # [outputs, blocks, fields], in fp16.
    factors: Tensor | None  # [outputs, groups, 2], in int8: for scale and minimum, or two scales.


class Planes(NamedTuple):
    top: Tensor  # Four bits, or all eight. In words of 32 bits, as `rest` is.
    rest: Tensor | None  # The others of five or six.
    units: Tensor  # [blocks, fields, outputs]
    factors: Tensor | None  # [groups, 2, outputs]
    padded: int  # Its outputs.
    groups: int
    bits: tl.constexpr
    block: tl.constexpr  # Its groups.
    centred: tl.constexpr
    spans: tl.constexpr

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self if isinstance(x, Tensor))


def pack(
    parts: Iterable[Blocks], format: Format, shape: tuple[int, int], device: torch.device
) -> Planes:
    """Every part but the last has a multiple of OUTPUTS."""
    padded, groups = triton.cdiv(shape[0], OUTPUTS) * OUTPUTS, rounded.groups_in(shape[1])
    rest_bits = format.bits % 4
    top_bits = format.bits - rest_bits

    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def plane(bits: int) -> Tensor:
        return zeros(torch.int32, padded * bits // 8, groups * WORDS.value)

    planes = Planes(
        plane(top_bits),
        plane(rest_bits) if rest_bits else None,
        zeros(torch.float16, groups // format.groups, format.fields, padded),
        zeros(torch.int8, groups, 2, padded) if format.factor_words else None,
        padded,
        groups,
        *map(tl.constexpr, (format.bits, format.groups, format.centred, format.spans)),
    )
    start = 0
    for codes, fields, factors in parts:
        own = slice(start, start := start + len(codes))
        signed = (codes >> rest_bits) ^ (2 ** (top_bits - 1))
        _deposit(planes.top, own.start, signed, top_bits)
        if planes.rest is not None:
            _deposit(planes.rest, own.start, codes % 2**rest_bits, rest_bits)
        planes.units[..., own] = fields.permute(1, 2, 0)
        if planes.factors is not None and factors is not None:
            planes.factors[..., own] = factors.permute(1, 2, 0)
    return planes


def _deposit(plane: Tensor, start: int, codes: Tensor, bits: int) -> None:
    sharing = 8 // bits
    for turn in range(sharing):
        own, shift = codes[turn::sharing], 8 - bits * (turn + 1)
        plane.view(torch.uint8)[start // sharing :][: len(own)] |= own << shift


@triton.jit
def _bits(
    w: Planes, plane: tl.tensor, output: tl.tensor, group: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """[groups, outputs, WORDS], with the output's bits at the top of each byte."""
    first = ((output // (8 // BITS)).to(tl.int64) * w.groups + group) * WORDS
    words = tl.load(plane + first + tl.arange(0, WORDS), group < w.groups, 0).to(tl.uint32)
    shift = (output % (8 // BITS) * BITS).to(tl.uint32)
    return (words << shift) & ((256 - 256 // 2**BITS) * 0x01010101)


@triton.jit
def read_levels(w: Planes, output: tl.tensor, group: tl.tensor) -> tl.tensor:
    """[groups, outputs, GROUP]. The compiler sees that the bytes stay where they are."""
    words = _bits(w, w.top, output, group, w.bits - w.bits % 4)
    if w.rest is not None:
        words |= _bits(w, w.rest, output, group, w.bits % 4) >> 4
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(words.shape[0], words.shape[1], GROUP)


@triton.jit
def _factor(w: Planes, output: tl.tensor, group: tl.tensor, field: int, which: int) -> tl.tensor:
    inside, block = group < w.groups, group // w.block * (1 if w.centred else 2)
    unit = tl.load(w.units + (block + field) * w.padded + output, inside, 0.0).to(tl.float32)
    if w.factors is not None:
        source = w.factors + (2 * group + which) * w.padded + output
        unit *= tl.load(source, inside, 0).to(tl.float32)
    return unit


@triton.jit
def read_scale(w: Planes, output: tl.tensor, group: tl.tensor, span: int) -> tl.tensor:
    """Of a level."""
    return _factor(w, output, group, 0, span) * (2**w.bits / 256)


@triton.jit
def read_minimum(w: Planes, output: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The weight at the level -128, unless the format is centred."""
    return _factor(w, output, group, 1, 1)
