"""Where one prompt's ids part from another's."""

from typing import NamedTuple

BLOCK = 512  # Tokens that are compared at a time.


class Landmarks(NamedTuple):
    """The places in a conversation where later prompts are likeliest to part from it."""

    # The end of the system message and the tools, which other conversations share.
    opening: int = 0
    # The end of the user's last message. Many templates rewrite what follows it at the next one.
    question: int = 0


def shared_length(a: list[int], b: list[int]) -> int:
    """That of their common beginning."""
    count, start = min(len(a), len(b)), 0
    while start < count and a[start : start + BLOCK] == b[start : start + BLOCK]:
        start += BLOCK
    return next((place for place in range(start, count) if a[place] != b[place]), count)
