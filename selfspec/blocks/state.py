"""What a set of blocks remembers of one text."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from selfspec.blocks.block import Arrays, Stateful
from selfspec.blocks.window import Window, copy_corner
from selfspec.kernels.backend import ALIGNMENT
from selfspec.kernels.rows import MAX_ROWS, Array, Memory

GRAIN = 256  # Caches grow in multiples of this many positions.
GROWTH = 1.5  # And by at least this factor, so that a long text is not copied too often.
STRIDE = 128  # A window slides once in this many positions.
WINDOW_MARGIN = STRIDE + 2 * ALIGNMENT  # The most that it holds beyond its reach and a chunk.
MOST_SNAPSHOTS, MOST_WINDOW_SNAPSHOTS = 8, 3  # A window is far larger than a summary.


class Snapshot(NamedTuple):
    summaries: list[Array]
    window: Window


class State:
    """Rows run on top of `length` committed positions, and leave no trace until committed.

    A recurrent block cannot go back, nor can a window that has slid on, except to a *snapshot*.
    """

    def __init__(self, blocks: Sequence[Stateful], long: bool = False) -> None:
        self.blocks, self.long, self.memory = blocks, long, Memory()
        self.length = self.capacity = self._pending = 0
        self.summaries: list[Array] = []
        self.snapshots: dict[int, Snapshot] = {}  # The last used comes last.
        self.window = Window(blocks)
        self.most_snapshots = MOST_WINDOW_SNAPSHOTS if self.window.reach else MOST_SNAPSHOTS
        self._growing = [block for block in blocks if not block.reach()]
        # These differ from `capacity` only while `reserve` is unfinished.
        self._capacities: dict[Stateful, int] = {}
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
        saved = sum(summary + x.window.bytes for x in self.snapshots.values())
        return int(sum(x.nbytes for x in self.memory.values()) + saved)

    def reserve(self, positions: int, has_time: Callable[[], bool] = lambda: True) -> None:
        """Grows the caches one by one. If time runs out, a later call goes on with the rest."""
        if positions <= self.capacity:
            return
        capacity = -(-max(positions, int(self.capacity * GROWTH)) // GRAIN) * GRAIN
        for block in self._growing:
            if self._capacities.get(block) != capacity:
                if not has_time():
                    return
                self._grow(block, capacity)
        self.capacity = capacity

    def hold(self, rows: int) -> None:
        """Has room for `rows` provisional rows. A long chunk's room is freed by the next call."""
        if self._pending != (rows := max(rows, MAX_ROWS)):
            for block in self.blocks:
                self._keep(block, block.pending(rows))
            self._pending = rows
        if self.window.reach and self.length + rows > self.window.end:
            self._slide(self.window)

    def snapshot(self, place: int | None = None, keep: Iterable[int] = ()) -> None:
        """Notes that it may return to here, or to a `place` that it could go back to now.

        The least recently used snapshot makes way, unless it is the one for a place to `keep`.
        """
        place = self.length if place is None else place
        pairs = zip(self._owners, self.summaries, strict=True)
        summaries = [block.backend.vector(x) for block, x in pairs]
        self.snapshots[place] = Snapshot(summaries, self.window.slid(place, 0))
        if len(self.snapshots) > self.most_snapshots:
            kept = set(map(self.last_snapshot, keep))
            del self.snapshots[next(x for x in self.snapshots if x not in kept)]

    def last_snapshot(self, length: int) -> int:
        """The place of the last one up to `length`, or 0."""
        return max((place for place in self.snapshots if place <= length), default=0)

    def resumable(self, length: int) -> int:
        """The last place, up to `length`, that it can go back to."""
        if not self._needs_snapshot(length):
            return min(length, self.length)
        return self.last_snapshot(length)

    def rewind(self, length: int) -> None:
        """`length` must be resumable."""
        self.snapshots = {at: x for at, x in self.snapshots.items() if at <= length}
        restores, self.length = self._needs_snapshot(length), length
        if restores:
            empty = Snapshot([0] * len(self.summaries), Window(self.blocks))
            saved = self.snapshots.pop(length) if length else empty
            for x, value in zip(self.summaries, saved.summaries, strict=True):
                x[:] = value
            self._slide(saved.window)
            self.snapshots |= {length: saved} if length else {}

    def copy(self, length: int) -> "State":
        """Another state, at the resumable place `length`. Snapshots never change, so are shared.

        It shares the caches too, until its `reserve` has copied them. Rewind this one only after.
        """
        other = State(self.blocks, self.long)
        for block in self._growing if length else ():
            for slot in map(block.slot, block.cache(0)):
                other.memory[slot.name] = slot.of(self.memory)
        for source, target in zip(self.summaries, other.summaries, strict=True):
            target[:] = source
        other.length, other.snapshots, other.window = self.length, self.snapshots, self.window
        other.rewind(length)
        if other.window is self.window:  # No snapshot has given it one of its own.
            other._slide(self.window)
        return other

    def _grow(self, block: Stateful, capacity: int) -> None:
        larger = block.cache(capacity)
        for name, array in larger.items():
            if (slot := block.slot(name)).name in self.memory:
                copy_corner(slot.of(self.memory), array)
        self._keep(block, larger)
        self._capacities[block] = capacity

    def _needs_snapshot(self, length: int) -> bool:
        return length < self.length and (bool(self.summaries) or not self.window.covers(length))

    def _slide(self, source: Window) -> None:
        self.window = source.slid(self.length, self._pending + STRIDE)
        for block, arrays in self.window.caches.items():
            self._keep(block, arrays)

    def _keep(self, block: Stateful, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self.memory[block.slot(name).name] = array
