"""What a set of blocks remembers of one text."""

from collections.abc import Sequence

from selfspec.blocks.block import Arrays, Stateful
from selfspec.kernels.rows import MAX_ROWS, Array, Memory

GRAIN = 256  # Caches grow in multiples of this many positions.
GROWTH = 1.5  # And by at least this factor, so that a long text is not copied too often.
MOST_SNAPSHOTS = 8


class State:
    """Rows run on top of `length` committed positions, and leave no trace until committed.

    A recurrent block cannot go back, except to a *snapshot*: a copy of its summary.
    """

    def __init__(self, blocks: Sequence[Stateful]) -> None:
        self.blocks, self.memory = blocks, Memory()
        self.length = self.capacity = self._pending = 0
        self.summaries: list[Array] = []
        self.snapshots: dict[int, list[Array]] = {}  # The last used comes last.
        self._owners: list[Stateful] = []
        for block in blocks:
            summary = block.summary()
            self.summaries += summary.values()
            self._owners += [block] * len(summary)
            self._keep(block, summary)
        self.hold(0)

    @property
    def bytes(self) -> int:
        summary = sum(x.nbytes for x in self.summaries)
        return int(sum(x.nbytes for x in self.memory.values()) + summary * len(self.snapshots))

    def reserve(self, positions: int) -> None:
        if positions <= self.capacity:
            return
        capacity = -(-max(positions, int(self.capacity * GROWTH)) // GRAIN) * GRAIN
        for block in self.blocks:
            larger = block.cache(capacity)
            for name, array in larger.items() if self.capacity else ():
                _copy_corner(block.slot(name).of(self.memory), array)
            self._keep(block, larger)
        self.capacity = capacity

    def hold(self, rows: int) -> None:
        """Has room for `rows` provisional rows. A long chunk's room is freed by the next call."""
        if self._pending != (rows := max(rows, MAX_ROWS)):
            for block in self.blocks:
                self._keep(block, block.pending(rows))
            self._pending = rows

    def snapshot(self) -> None:
        """Notes that recurrent blocks may return to this place."""
        pairs = zip(self._owners, self.summaries, strict=True)
        self.snapshots[self.length] = [block.backend.vector(x) for block, x in pairs]
        while len(self.snapshots) > MOST_SNAPSHOTS:
            del self.snapshots[next(iter(self.snapshots))]

    def resumable(self, length: int) -> int:
        """The last place, up to `length`, that it can go back to."""
        if length >= self.length or not self.summaries:
            return min(length, self.length)
        return max((place for place in self.snapshots if place <= length), default=0)

    def rewind(self, length: int) -> None:
        """`length` must be resumable."""
        self.snapshots = {at: x for at, x in self.snapshots.items() if at <= length}
        if self.summaries and length < self.length:
            saved = self.snapshots.pop(length) if length else [0] * len(self.summaries)
            for x, value in zip(self.summaries, saved, strict=True):
                x[:] = value
            self.snapshots |= {length: saved} if length else {}
        self.length = length

    def copy(self, length: int) -> "State":
        """Another state, at the resumable place `length`. Snapshots never change, so are shared."""
        other = State(self.blocks)
        other.reserve(length)
        for block in self.blocks:
            for name, extent in block.cache(length).items():
                used = block.slot(name).of(self.memory)[tuple(map(slice, extent.shape))]
                _copy_corner(used, block.slot(name).of(other.memory))
        for source, target in zip(self.summaries, other.summaries, strict=True):
            target[:] = source
        other.length, other.snapshots = self.length, self.snapshots
        other.rewind(length)
        return other

    def _keep(self, block: Stateful, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self.memory[block.slot(name).name] = array


def _copy_corner(source: Array, target: Array) -> None:
    target[tuple(map(slice, source.shape))] = source
