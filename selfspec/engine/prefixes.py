"""Spares a prompt the reading of a beginning that an earlier text has read."""

from typing import NamedTuple

from selfspec.blocks.model import Model
from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.engine.sequence import Sequence, Start
from selfspec.text.token_ids import Landmarks, shared_length

MOST_KEPT = 8
KEPT_SHARE, LEAST_BYTES = 0.5, 64 << 20  # Kept states take this share of the weights' size.
MOST_LOST = 256  # A kept state is taken over, not copied, if that loses fewer positions.
# A hybrid's prompt has snapshots this many chunks before its end, where prompts most often part.
SNAPSHOT_DISTANCES = 0, 1, 2, 3, 5, 8, 13
WINDOW_DISTANCES = (1,)  # The same for sliding attention, whose snapshots are large.
WORTH_A_SNAPSHOT = 1 / 3  # Of a chunk. Ending one early costs about as much as reading this.


class ReadText(NamedTuple):
    tenant: str
    runner: Runner
    tokens: list[int]  # `state` has read some or all of them.
    state: State

    @classmethod
    def of(cls, sequence: Sequence) -> "ReadText":
        return cls(sequence.tenant, sequence.runner, sequence.tokens, sequence.state)


class Offer(NamedTuple):
    text: ReadText
    length: int  # How much of the prompt its state can stand for.
    spare: bool  # Whether the state may be taken over.


class Prefixes:
    """The states of the latest finished texts. The very latest stays, whatever its size."""

    def __init__(self, model: Model) -> None:
        self.kept: list[ReadText] = []
        self.model, self.chunk = model, model.chunk
        self.grain = 1  # A prefix is reused in multiples of this many tokens,
        self.preamble: list[int] = []  # or as far as this, which is nobody's secret.
        self.most_bytes = max(KEPT_SHARE * model.stored_bytes, LEAST_BYTES)

    def keep(self, sequence: Sequence) -> None:
        self.kept.append(ReadText.of(sequence))
        while len(self.kept) > 1 and (
            len(self.kept) > MOST_KEPT or sum(x.state.bytes for x in self.kept) > self.most_bytes
        ):
            del self.kept[0]

    def clear(self) -> None:
        self.kept.clear()

    def resume(self, sequence: Sequence, running: list[Sequence]) -> Start:
        """From the kept or running text that has read the most of its prompt."""
        prompt = sequence.tokens[:-1]  # The last token must run, to give logits.
        if sequence.scores_prompt:
            prompt = []
        texts = [*reversed(self.kept), *(ReadText.of(x) for x in running if not x.error)]
        texts = [x for x in texts if (x.tenant, x.runner) == (sequence.tenant, sequence.runner)]
        texts = [x for x in texts if x.state.long == self.model.is_long(len(sequence.tokens))]
        shared = [self._reusable(prompt, x) for x in texts]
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
            return Start(state, [], [])  # It will be able to go back anywhere.
        kept = self._snapshots_kept(sequence.landmarks)
        for place in kept:  # An earlier text may have been too short to need them.
            if state.last_snapshot(place) < place == state.resumable(place):
                state.snapshot(place, kept)
        due = self._snapshots_due(state, len(prompt), max(shared, default=0), kept)
        return Start(state, due, kept)

    def _reusable(self, prompt: list[int], text: ReadText) -> int:
        length, public = min(shared_length(prompt, text.tokens), text.state.length), self.preamble
        if self._rounded(length) < len(public) <= length and prompt[: len(public)] == public:
            return len(public)
        return self._rounded(length)

    def _offer(self, text: ReadText, shared: int) -> Offer:
        length = text.state.resumable(shared)
        return Offer(text, length, text in self.kept and text.state.length - length < MOST_LOST)

    def _snapshots_kept(self, landmarks: Landmarks) -> list[int]:
        """The question's snapshot is at the end of a chunk, where it costs no pass."""
        question = max(landmarks.question // self.chunk * self.chunk, landmarks.opening)
        return sorted({self._rounded(landmarks.opening), self._rounded(question)} - {0})

    def _snapshots_due(self, state: State, end: int, parting: int, kept: list[int]) -> list[int]:
        """Those to be `kept`, and as many as there is room for where the next prompt may part.

        That is near this one's `end`, or at its own `parting` from another. A parting after the
        question is only a step of a tool loop, which no third prompt will share.
        """
        distances = WINDOW_DISTANCES if state.window.reach else SNAPSHOT_DISTANCES
        likely = [self._rounded((end // self.chunk - back) * self.chunk) for back in distances]
        if not kept or parting < kept[-1]:
            likely.insert(0, parting)
        worth = WORTH_A_SNAPSHOT * self.chunk
        due = {x for x in kept if x > state.length and x >= state.last_snapshot(x) + worth}
        others = [x for x in likely if x >= state.length + worth and x not in kept]
        return sorted(due.union(others[: state.most_snapshots - len(kept)]))

    def _rounded(self, length: int) -> int:
        return length - length % self.grain
