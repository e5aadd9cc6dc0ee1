"""Turns a product into the ops that the CPU's kernels run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from selfspec.kernels.backend import Matrix
from selfspec.kernels.cpu.activations import QUANTIZED
from selfspec.kernels.ops import Buffer, MatMul, Op, Quantize
from selfspec.kernels.rounded import groups_in


class Stack(tuple[Matrix, ...]):
    """A packed weight whose outputs are in several formats, as q, k and v often are in a file."""

    @property
    def nbytes(self) -> int:
        return sum(x.packed.nbytes for x in self)


def lowered(steps: Sequence[Op], buffer: Callable[[int, int], Buffer]) -> list[Op]:
    """Rounds a product's activations in an op of its own, once for all its panels.

    `buffer` takes a width and the op's `each`.
    """
    result: list[Op] = []
    for op in steps:
        if not isinstance(op, MatMul):
            result.append(op)
            continue
        parts = list(_parts(op))
        if first := next((part for part in parts if part.format), None):
            x = buffer(QUANTIZED * groups_in(op.x.shape[1]), op.each)
            result.append(Quantize(op.x, x, first.order, op.each))
        result += (replace(part, x=x) if part.format else part for part in parts)
    return result


def _parts(op: MatMul) -> Iterator[MatMul]:
    if not isinstance(op.weight, Stack):
        yield op
        return
    start = 0
    for matrix in op.weight:
        own = slice(start, start := start + matrix.outputs)
        scale, bias = (None if x is None else x[own] for x in (op.scale, op.bias))
        yield replace(matrix, scale=scale, bias=bias).matmul(op.x, op.out[:, own], op.add)
