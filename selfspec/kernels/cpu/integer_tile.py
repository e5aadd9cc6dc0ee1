"""The inner loop of a product with integer weights. `rounded` explains the arithmetic.

In the layout that `codes` reads, a vector has four bytes of codes for each of LANES outputs.
A group's codes are unpacked once, and stay in registers while each row is multiplied by them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from selfspec.kernels.cpu import dots
from selfspec.kernels.cpu.activations import QUANTIZED
from selfspec.kernels.cpu.codes import CODE_WORDS, Reader, Span, for_each_format, ints, load
from selfspec.kernels.cpu.dots import Words, group_sum
from selfspec.kernels.cpu.llvm import (
    I8,
    I32,
    I64,
    align_stack,
    instruction,
    multiply_add,
    prefetch,
    spread,
)
from selfspec.kernels.cpu.machine import EARLY_ZEN, LANES, PANEL
from selfspec.kernels.cpu.primitives import kernel
from selfspec.kernels.cpu.tile import FLOATS, INTS, lookahead
from selfspec.kernels.quantized import FORMATS, Format
from selfspec.kernels.rounded import GROUP

GROUP_BYTES = 0, *(PANEL * x.size * GROUP // x.weights for x in FORMATS)  # In a panel, by format.
INTEGER_TILE = 48  # Rows that share one unpacking. Their sums are in memory, unlike `tile`'s.
LIGHT_ROWS = 1 if EARLY_ZEN and dots.has_vnni() else 0  # Up to these, a loop is light.


class _RowLoop(NamedTuple):
    """Goes over one group of each row's activations, and half of its outputs."""

    b: Any
    rows: Any
    x: Any
    x_stride: Any
    y: Any

    def add(self, bits: int, spans: list[Span], carried: Any = None) -> None:
        """Adds the group's share to the outputs. Each row's `carried` sums join its own."""
        b = self.b
        with cgutils.for_range(b, self.rows) as loop:
            x, (x_scale, x_sum, *starts) = self._read(loop.index)
            x_scale, x_sum = b.bitcast(x_scale, FLOATS), b.bitcast(x_sum, FLOATS)
            target = b.gep(self.y, [b.mul(loop.index, I64(2))])
            total = b.load(target, align=4)
            if len(spans) == 2:  # Q6_K, whose minimums are in the starts.
                halves = zip(spans, (x[:4], x[4:]), starts, strict=True)
                sums = [dots.dot(b, span.codes, own, start) for span, own, start in halves]
            else:  # The minimum goes first, as it waits for nothing.
                total = multiply_add(b, spans[0].minimum, x_sum, total)
                sums = [group_sum(b, bits, spans[0].codes, x)]
            if carried is not None:
                sums[0] = b.add(sums[0], b.load(b.gep(carried, [loop.index])))
            for span, products in zip(spans, sums, strict=True):
                scale = b.fmul(span.scale, x_scale)
                total = multiply_add(b, b.sitofp(products, FLOATS), scale, total)
            b.store(total, target, align=4)

    def add_in_planes(self, first: Span, again: Callable[[], list[Span]]) -> None:
        """For 8-bit codes, which only VNNI takes whole: their high four bits, then the low.

        AVX2 has registers for only one of the two, so the codes are read `again`.
        """
        b, mask = self.b, ints(0x0F0F0F0F)
        carried = cgutils.alloca_once(b, INTS, INTEGER_TILE)
        high = [b.and_(b.lshr(word, ints(4)), mask) for word in first.codes]
        with cgutils.for_range(b, self.rows) as loop:
            total = group_sum(b, 4, high, self._read(loop.index)[0])
            b.store(b.shl(total, ints(4)), b.gep(carried, [loop.index]))
        (span,) = again()
        self.add(4, [span._replace(codes=[b.and_(word, mask) for word in span.codes])], carried)

    def _read(self, index: Any) -> tuple[Words, Words]:
        """A row's codes, and the words after them."""
        b = self.b
        row = b.gep(self.x, [b.mul(index, self.x_stride)])
        words = [spread(b, load(b, row, 4 * i, I32), LANES) for i in range(QUANTIZED)]
        return words[:CODE_WORDS], words[CODE_WORDS:]


class _Prefetcher:
    """Keeps pace with a group's loads. Prefetches in a burst would hold up those behind them."""

    def __init__(self, b: Any, ahead: Any, size: int) -> None:
        self.b, self.ahead, self.size, self.read = b, ahead, size, 0

    def __call__(self, more: int) -> None:
        for at in range(-(-self.read // 64) * 64, min(self.read + more, self.size), 64):
            prefetch(self.b, self.b.gep(self.ahead, [I64(at)]))
        self.read += more


def _loop(b: Any, format: Format, light: bool, rows: Any, *args: Any) -> None:
    """A `light` loop leaves prefetching to the processor, and shows it each line in order."""
    panel, groups, x, x_stride, y, ahead, pace = args
    panel, x, ahead = (b.inttoptr(address, I8.as_pointer()) for address in (panel, x, ahead))
    y, step = b.inttoptr(y, FLOATS.as_pointer()), GROUP_BYTES[format.number]
    with cgutils.for_range(b, groups) as loop:
        group = b.gep(panel, [b.mul(loop.index, I64(step))])
        for line in range(0, step, 64) if light else ():
            b.load_atomic(b.gep(group, [I64(line)]), "acquire", 1)  # Atomic, so that it stays.
        reading = _Prefetcher(b, b.gep(ahead, [b.mul(loop.index, pace)]), 0 if light else step)
        inputs = b.gep(x, [b.mul(loop.index, I64(4 * QUANTIZED))])
        for half in range(2):
            reader = partial(Reader, b, format, panel, loop.index, half)
            spans = reader(reading).spans()
            each = _RowLoop(b, rows, inputs, x_stride, b.gep(y, [I64(half)]))
            if format.bits < 8 or dots.has_vnni():
                each.add(format.bits, spans)
            else:
                each.add_in_planes(spans[0], reader().spans)


@instruction(types.void(*[types.int64] * 9))
def _accumulate(b: Any, number: Any, rows: Any, *args: Any) -> None:
    align_stack(b)
    b.assume(b.icmp_signed(">", rows, I64(0)))
    for format in for_each_format(b, number):
        with b.if_else(b.icmp_signed("<=", rows, I64(LIGHT_ROWS))) as branches:
            for light, branch in zip((True, False), branches, strict=True):
                with branch:
                    _loop(b, format, light, rows, *args)


@kernel
def integer_tile(
    format: int, rows: int, panel: int, groups: int, x: int, x_stride: int, y: int, turn: int,
    turns: int,
) -> None:  # fmt: skip
    """y[:rows, :PANEL] += x[:rows] @ panel, for up to INTEGER_TILE rows that `quantize` wrote.

    The rest is as in `tile`.
    """
    ahead, pace = lookahead(panel, groups, GROUP_BYTES[format], turn, turns)
    _accumulate(format, rows, panel, groups, x, 4 * x_stride, y, ahead, pace)
