"""The entries that recall guesses from. They stay in memory, and each has one tenant."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from selfspec.kernels.cpu.votes import ENTRY

MOST_BYTES = 40 << 20  # For all tenants together.
MOST_ENTRIES = 512  # Of one token and tenant. So a guess is quick, however full the store is.
OVERHEAD = 320  # What Python takes for a token's entries, beside the entries.
SIZE = ENTRY.itemsize
IDENTITY = sum(ENTRY[x].itemsize for x in ("before", "after", "history")) + 4  # And a next token.
NO_ENTRIES = np.zeros(0, ENTRY)


class Store:
    """When it is full, it forgets the tokens that have gone longest without being seen.

    Only the engine's step may use it, since a token's entries cannot grow while they are read.
    """

    def __init__(self) -> None:
        self._entries = OrderedDict[tuple[str, int], bytearray]()  # The oldest come first.
        self.count, self.most_bytes = 0, MOST_BYTES

    @property
    def bytes(self) -> int:
        return self.count * SIZE + len(self._entries) * OVERHEAD

    def clear(self) -> None:
        self._entries.clear()
        self.count = 0

    def entries(self, tenant: str, token: int) -> np.ndarray:
        held = self._entries.get((tenant, token))
        return np.frombuffer(held, ENTRY) if held else NO_ENTRIES

    def add(
        self, tenant: str, tokens: Sequence[int], entries: np.ndarray, once: bool = False
    ) -> None:
        """If `once`, an entry is left out if one has the same states and the same next token."""
        content = entries.tobytes()
        for token, start in zip(tokens, range(0, len(content), SIZE), strict=True):
            held = self._entries.pop((tenant, token), None) or bytearray()
            self._entries[tenant, token] = held
            if once and content[start : start + IDENTITY] in held:
                continue
            if len(held) == MOST_ENTRIES * SIZE:
                # The oldest that was rejected makes way, or else the oldest of all.
                least = SIZE * int(np.frombuffer(held, ENTRY)["rejected"].argmax())
                del held[least : least + SIZE]
                self.count -= 1
            held += content[start : start + SIZE]
            self.count += 1
        while self.bytes > self.most_bytes:
            self.count -= len(self._entries.popitem(last=False)[1]) // SIZE
