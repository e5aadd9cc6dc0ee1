"""Spares a prompt the reading of a beginning that an earlier text has read."""

from typing import NamedTuple

import numpy as np

from selfspec.blocks.model import Model
from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.decoding.sequence import Sequence
from selfspec.kernels.rows import MAX_ROWS

MOST_KEPT = 8
KEPT_SHARE, LEAST_BYTES = 0.5, 64 << 20  # Kept states take this share of the weights' size.
CHEAP = 256  # A kept state is taken over, not copied, if that loses fewer positions than this.
# A hybrid's prompt has snapshots this many chunks before its end, where prompts most often part.
SNAPSHOT_DISTANCES = 0, 1, 2, 3, 5, 8, 13
WORTH_A_SNAPSHOT = 32  # Positions. Ending a chunk early costs about as much as reading these.


class Text(NamedTuple):
    runner: Runner
    tokens: list[int]  # `state` has read some or all of them.
    state: State


class Prefixes:
    """The states of the latest finished texts. The very latest stays, whatever its size."""

    def __init__(self, model: Model) -> None:
        self.kept: list[Text] = []
        self.most_bytes = max(KEPT_SHARE * model.bytes(model.route), LEAST_BYTES)

    def keep(self, sequence: Sequence) -> None:
        if not sequence.state.sound:
            return
        self.kept.append(Text(sequence.runner, sequence.tokens, sequence.state))
        while len(self.kept) > 1 and (
            len(self.kept) > MOST_KEPT or sum(x.state.bytes for x in self.kept) > self.most_bytes
        ):
            del self.kept[0]

    def clear(self) -> None:
        self.kept.clear()

    def resume(self, sequence: Sequence, running: list[Sequence]) -> tuple[State, list[int]]:
        """A state that has read all it can of the prompt, and where to take snapshots of it."""
        prompt = sequence.tokens[:-1]  # The last token must run, to give logits.
        texts = [*reversed(self.kept), *(Text(x.runner, x.tokens, x.state) for x in running)]
        texts = [x for x in texts if x.runner is sequence.runner and x.state.sound]
        shared = [_shared(prompt, x.tokens[: x.state.length]) for x in texts]
        offers: list[tuple[int, bool, Text | None]] = [(0, False, None)]
        for x, count in zip(texts, shared, strict=True):
            length = x.state.resumable(count)
            offers.append((length, x in self.kept and x.state.length - length < CHEAP, x))
        length, take, text = max(offers, key=lambda offer: offer[:2])
        if text and take:
            self.kept.remove(text)
            text.state.rewind(length)
            state = text.state
        else:
            state = text.state.copy(length) if text and length else sequence.runner.new_state()
        if not state.summaries:
            return state, []
        due = {(len(prompt) // MAX_ROWS - back) * MAX_ROWS for back in SNAPSHOT_DISTANCES}
        due.add(max(shared, default=0))  # Where two prompts have parted, a third may.
        return state, sorted(place for place in due if place >= length + WORTH_A_SNAPSHOT)


def _shared(a: list[int], b: list[int]) -> int:
    count = min(len(a), len(b))
    return int(np.append(np.not_equal(a[:count], b[:count]), True).argmax())
