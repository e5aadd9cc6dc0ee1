"""The ops around the experts' products. See `ops` for what each computes.

A row of `groups` is an expert, the first place of its picks, and their number. A product has tasks
for as many rows as there could be experts in use. The rows that it does not need are empty, and lie
evenly among the others, so that each thread has its share of the work.
"""

from typing import Any

from numpy import float32, inf

from selfspec.kernels.cpu.dense import total
from selfspec.kernels.cpu.primitives import exp, floats, integers, kernel, larger, put, row_of
from selfspec.kernels.cpu.tree import Task


@kernel
def count_groups(op: Any, picks: int) -> int:
    return int(min(op.groups.height, picks))


@kernel
def _group(op: Any, index: int) -> Any:
    return integers(op.groups.at + 8 * index * op.groups.stride)


@kernel
def read_group(op: Any, index: int) -> tuple[int, int, int]:
    group = _group(op, index)
    return group[0], group[1], group[2]


@kernel
def _choose(op: Any, row: int, chosen: Any) -> None:
    """Writes the row's experts to `chosen`, the best first, and their shares to `times`."""
    x, shares, top = row_of(op.x, row, 0), row_of(op.times, row, 0), float32(-inf)
    for i in range(op.x.width):
        top = larger(top, x[i])
    for i in range(op.x.width):
        x[i] = exp(x[i] - top)
    everyone = total(x, op.x.width)
    for rank in range(op.order.width):
        best = 0
        for i in range(op.x.width):  # Even among NaNs, it must not take an expert twice.
            best = i if x[i] > x[best] or x[best] < 0 else best
        chosen[rank], shares[rank], x[best] = best, x[best], -1
    divisor = total(shares, op.order.width) if op.normalise else everyone
    for rank in range(op.order.width):
        shares[rank] *= floats(op.scale.at)[chosen[rank]] / divisor


def pick(op: Any, task: Task) -> None:
    """A counting sort."""
    experts, picks = op.x.width, task.rows.count * op.order.width
    order, counts = integers(op.order.at), integers(task.scratch)
    for row in range(task.rows.count):
        _choose(op, row, integers(op.order.at + 8 * row * op.order.width))
    for expert in range(experts):
        counts[expert] = _group(op, expert)[2] = 0
    used = 0
    for i in range(picks):
        used += counts[order[i]] == 0
        counts[order[i]] += 1
    place = seen = 0
    for expert in range(experts):
        count = counts[expert]
        counts[expert] = place  # From here on, the place of its next pick.
        if count:
            group = _group(op, seen * count_groups(op, picks) // used)
            group[0], group[1], group[2] = expert, place, count
            place, seen = place + count, seen + 1
    for i in range(picks):
        expert = order[i]
        order[i] = counts[expert]
        counts[expert] += 1


def scatter(op: Any, task: Task) -> None:
    row = task.number
    for rank in range(op.order.width):
        place = integers(op.order.at)[row * op.order.width + rank]
        put(row_of(op.x, row, 0), row_of(op.out, place, 0), op.x.width, False)


def combine(op: Any, task: Task) -> None:
    row = task.number
    out, shares = row_of(op.out, row, 0), row_of(op.times, row, 0)
    for rank in range(op.order.width):
        x = row_of(op.x, integers(op.order.at)[row * op.order.width + rank], 0)
        share = shares[rank]
        for i in range(op.x.width):
            out[i] += share * x[i]
