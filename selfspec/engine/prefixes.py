"""Spares a prompt the reading of a beginning that an earlier text has read."""

from typing import NamedTuple

import numpy as np

from selfspec.blocks.model import Model
from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.engine.sequence import Sequence

MOST_KEPT = 8
KEPT_SHARE, LEAST_BYTES = 0.5, 64 << 20  # Kept states take this share of the weights' size.
MOST_LOST = 256  # A kept state is taken over, not copied, if that loses fewer positions.
# A hybrid's prompt has snapshots this many chunks before its end, where prompts most often part.
SNAPSHOT_DISTANCES = 0, 1, 2, 3, 5, 8, 13
WINDOW_DISTANCES = (1,)  # The same for sliding attention, whose snapshots are large.
WORTH_A_SNAPSHOT = 1 / 3  # Of a chunk. Ending one early costs about as much as reading this.


class Text(NamedTuple):
    tenant: str
    runner: Runner
    tokens: list[int]  # `state` has read some or all of them.
    state: State

    @classmethod
    def of(cls, sequence: Sequence) -> "Text":
        return cls(sequence.tenant, sequence.runner, sequence.tokens, sequence.state)


class Offer(NamedTuple):
    text: Text
    length: int  # How much of the prompt its state can stand for.
    spare: bool  # Whether the state may be taken over.


class Prefixes:
    """The states of the latest finished texts. The very latest stays, whatever its size."""

    def __init__(self, model: Model) -> None:
        self.kept: list[Text] = []
        self.model, self.chunk = model, model.chunk
        self.grain = 1  # A prefix is reused in multiples of this many tokens.
        self.most_bytes = max(KEPT_SHARE * model.stored_bytes, LEAST_BYTES)

    def keep(self, sequence: Sequence) -> None:
        self.kept.append(Text.of(sequence))
        while len(self.kept) > 1 and (
            len(self.kept) > MOST_KEPT or sum(x.state.bytes for x in self.kept) > self.most_bytes
        ):
            del self.kept[0]

    def clear(self) -> None:
        self.kept.clear()

    def resume(self, sequence: Sequence, running: list[Sequence]) -> tuple[State, list[int]]:
        """A state that has read all it can of the prompt, and where to take snapshots of it."""
        prompt = sequence.tokens[:-1]  # The last token must run, to give logits.
        if sequence.scores_prompt:
            prompt = []
        texts = [*reversed(self.kept), *(Text.of(x) for x in running if not x.error)]
        texts = [x for x in texts if (x.tenant, x.runner) == (sequence.tenant, sequence.runner)]
        texts = [x for x in texts if x.state.long == self.model.is_long(len(sequence.tokens))]
        shared = [self._rounded(_shared(prompt, x.tokens[: x.state.length])) for x in texts]
        offers = list(map(self._offer, texts, shared))
        best = max(offers, key=lambda offer: (offer.length, offer.spare), default=None)
        if best and best.spare:
            self.kept.remove(best.text)
            (state := best.text.state).rewind(best.length)
        elif best and best.length:
            state = best.text.state.copy(best.length)
        else:
            state = sequence.runner.new_state(len(sequence.tokens))
        if not state.summaries and not 0 < state.window.reach < sequence.limit:
            return state, []  # It will be able to go back anywhere.
        return state, self._snapshots_due(state, len(prompt), max(shared, default=0))

    def _offer(self, text: Text, shared: int) -> Offer:
        length = text.state.resumable(shared)
        return Offer(text, length, text in self.kept and text.state.length - length < MOST_LOST)

    def _snapshots_due(self, state: State, end: int, parting: int) -> list[int]:
        """Near the prompt's `end`, and at its `parting` from another: a third may part there."""
        distances = WINDOW_DISTANCES if state.window.reach else SNAPSHOT_DISTANCES
        due = {parting, *((end // self.chunk - back) * self.chunk for back in distances)}
        first = state.length + WORTH_A_SNAPSHOT * self.chunk
        return sorted(x for x in set(map(self._rounded, due)) if x >= first)

    def _rounded(self, length: int) -> int:
        return length - length % self.grain


def _shared(a: list[int], b: list[int]) -> int:
    count = min(len(a), len(b))
    return int(np.append(np.not_equal(a[:count], b[:count]), True).argmax())
