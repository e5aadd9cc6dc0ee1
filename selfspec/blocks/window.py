"""The caches of sliding attention, which hold only the latest positions of a text."""

from collections.abc import Sequence

from selfspec.blocks.block import Arrays, Stateful
from selfspec.kernels.backend import ALIGNMENT
from selfspec.kernels.rows import Array


class Window:
    """Positions `start` to `end`, for each block that has a `reach`. To slide is to make another.

    Attention sums the same terms in the same order wherever they lie, so sliding changes no bits.
    """

    def __init__(self, blocks: Sequence[Stateful], start: int = 0, end: int = 0) -> None:
        self.start, self.end = start, end
        self.caches: dict[Stateful, Arrays] = {x: x.cache(end - start) for x in blocks if x.reach()}
        self.reach = max((block.reach() for block in self.caches), default=0)

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for arrays in self.caches.values() for x in arrays.values())

    def covers(self, length: int) -> bool:
        """Whether it still has what a text that is cut at `length` will attend to."""
        return self.start <= self._first(length)

    def slid(self, length: int, room: int) -> "Window":
        """A copy for a text of `length`, which it must cover, with `room` for more positions."""
        start = self._first(length) // ALIGNMENT * ALIGNMENT
        other = Window(list(self.caches), start, -(-(length + room) // ALIGNMENT) * ALIGNMENT)
        for block, arrays in self.caches.items():
            for name, array in block.cache_from(arrays, start - self.start).items():
                copy_corner(array, other.caches[block][name])
        return other

    def _first(self, length: int) -> int:
        return max(length + 1 - self.reach, 0) if self.reach else 0


def copy_corner(source: Array, target: Array) -> None:
    """As much as both have."""
    corner = tuple(map(slice, map(min, source.shape, target.shape)))
    target[corner] = source[corner]
