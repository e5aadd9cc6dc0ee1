"""`Rows`, and a task on them, as the kernels see them."""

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


class Task(NamedTuple):
    """One thread's piece of an op, for one text or for them all."""

    number: int
    total: int  # How many there are.
    scratch: int  # The address of the thread's workspace.
    rows: RawRows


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


@kernel
def retrace(rows: Any, row: int, path: Any, length: int) -> int:
    """As `trace`, but quick if the `length` rows that `path` has end at `row` or at its parent."""
    if length and path[length - 1] == row:
        return length
    if length and path[length - 1] == integers(rows.parents)[row]:
        path[length] = row
        return length + 1
    return int(trace(rows, row, path))
