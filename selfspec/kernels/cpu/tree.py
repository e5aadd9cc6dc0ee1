"""`Rows` as the kernels see it."""

from typing import Any, NamedTuple

from selfspec.kernels.cpu.primitives import integers, kernel


class RawRows(NamedTuple):
    base: int
    first: int
    count: int  # type: ignore[assignment]
    parents: int  # These two are addresses of arrays of int64.
    tokens: int
    start: int  # Where its rows begin in a buffer.
    slots: int  # The address of a view for each slot that the program uses.
    dropped: int
    long: int


FIELDS = len(RawRows._fields)


@kernel
def text_of(batch: int, index: int) -> RawRows:
    """Reads what `encoding.encode_batch` wrote at the address `batch`."""
    x = integers(batch + 8 * FIELDS * index)
    return RawRows(x[0], x[1], x[2], batch + x[3], batch + x[4], x[5], x[6], x[7], x[8])


@kernel
def depth(rows: Any, row: int) -> int:
    """How many provisional rows come before `row` in its text."""
    parents, result = integers(rows.parents), 0
    while parents[row] >= 0:
        row, result = parents[row], result + 1
    return result


@kernel
def trace(rows: Any, row: int, path: Any) -> int:
    """Writes `row` and its ancestors to `path`, oldest first, and returns their number."""
    length = depth(rows, row) + 1
    for i in range(length - 1, -1, -1):
        path[i], row = row, integers(rows.parents)[row]
    return length
