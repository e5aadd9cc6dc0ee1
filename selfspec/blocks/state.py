"""What a set of blocks remembers of one text."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from selfspec.blocks.block import Memory, Stateful
from selfspec.kernels.rows import Rows

GRAIN = 256  # Caches grow in multiples of this many positions.


class State:
    """Rows run on top of `length` committed positions, and leave no trace until `commit`."""

    def __init__(self, blocks: Sequence[Stateful]) -> None:
        self.length = 0
        self.memory: dict[Stateful, Memory] = {block: block.summary() for block in blocks}
        self.summaries = [x for memory in self.memory.values() for x in memory.values()]
        for block, memory in self.memory.items():
            memory.update(block.pending())
        self._capacity = 0
        self._compiled: dict[Hashable, Any] = {}
        self._mark: tuple[int, list[Tensor]] = 0, []

    def compiled(self, key: Hashable, rows: Rows, build: Callable[[], Any]) -> Any:
        """Makes room for `rows`. Programs point into memory, so are built anew when it moves."""
        self.reserve(self.length + len(rows.parents))
        if key not in self._compiled:
            self._compiled[key] = build()
        return self._compiled[key]

    def reserve(self, positions: int) -> None:
        if positions <= self._capacity:
            return
        self._compiled.clear()
        capacity = -(-max(positions, self._capacity * 3 // 2) // GRAIN) * GRAIN
        for block, memory in self.memory.items():
            for name, larger in block.cache(capacity).items():
                if name in memory:  # It may be the larger one, if a growth was cut short.
                    corner = tuple(map(slice, map(min, memory[name].shape, larger.shape)))
                    larger[corner] = memory[name][corner]
                memory[name] = larger
        self._capacity = capacity

    def commit(self, parents: Sequence[int], last: int) -> None:
        """Keeps row `last` and its ancestors."""

        def build() -> list[Any]:
            return [
                backend.compile([op for block in blocks for op in block.commit(self.memory[block])])
                for backend, blocks in groupby(self.memory, lambda block: block.backend)
            ]

        rows = Rows(self.length, parents[: last + 1])
        for program in self.compiled("commit", rows, build):
            program(rows)
        self.length += len(rows.path(last))

    def mark(self) -> None:
        """Notes one place that recurrent blocks can return to."""
        self._mark = self.length, [x.clone() for x in self.summaries if self.length]

    def rewind(self, length: int) -> None:
        """Goes back to `length`, or as near before it as recurrent blocks allow."""
        if length < self._mark[0]:
            self._mark = 0, []
        if self.summaries and length < self.length:
            length, saved = self._mark
            for index, x in enumerate(self.summaries):
                x[:] = saved[index] if saved else 0
        self.length = min(self.length, length)
