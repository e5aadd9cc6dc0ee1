"""The end of a pass: from its rows' final states to logits in main memory."""

from typing import NamedTuple

import numpy as np

from selfspec.blocks.block import split
from selfspec.blocks.forward import HiddenStates
from selfspec.blocks.model import Embedding
from selfspec.kernels import ops
from selfspec.kernels.rows import Batch, calls, spans

PILES = 512  # The tokens in a shortlist. Two of a row's best four share a pile once in 85 rows.


class Logits(NamedTuple):
    """Those after each of some rows of one text."""

    values: np.ndarray  # [rows, vocabulary], or a shortlist's [rows, PILES].
    ids: np.ndarray | None = None  # A shortlist's tokens. The likeliest of all is among them.
    vocabulary: int = 0  # If it is a shortlist.
    final: np.ndarray | None = None  # The rows' final states, if they came along.

    def row(self, row: int) -> np.ndarray:
        """For every token. Those that a shortlist lacks come below all that it has."""
        values: np.ndarray = self.values[row]
        if self.ids is None:
            return values
        whole = np.full(self.vocabulary, np.nextafter(values.min(), -np.inf), np.float32)
        whole[self.ids[row]] = values
        return whole


class Readout:
    def __init__(self, lm_head: Embedding, hidden: HiddenStates) -> None:
        self.lm_head, self.hidden = lm_head, hidden

    def __call__(self, batch: Batch, greedy: bool = False) -> list[Logits]:
        if len(batch) < 2:
            return [Logits(self.lm_head.scores(self.hidden.finals(rows))) for rows in batch]
        parts = spans(batch)
        final = self.lm_head.backend.zeros(parts[-1].stop, self.hidden.width)
        for rows, part in zip(batch, parts, strict=True):
            final[part] = self.hidden.finals(rows)
        logits = self.lm_head.scores(final)
        return [Logits(logits[part]) for part in parts]


class ReplayedReadout(Readout):
    """Programs in fixed buffers. The final states come along, so that a pass needs one wait."""

    def __init__(self, lm_head: Embedding, hidden: HiddenStates) -> None:
        super().__init__(lm_head, hidden)
        backend, self.vocabulary = lm_head.backend, lm_head.matrix.outputs
        self.final = backend.scratch("final", hidden.width)
        self.logits = backend.scratch("logits", self.vocabulary)
        shortlists = backend.scratch("shortlists", 2 * min(PILES, self.vocabulary))
        self.shortlists = split(shortlists, shortlists.shape[1] // 2)
        steps: list[ops.Op] = [ops.Read(hidden.final, self.final)]
        steps.append(lm_head.matrix.matmul(self.final, self.logits))
        if lm_head.factor != 1:
            steps.append(ops.Scale(self.logits, lm_head.factor))
        if lm_head.cap:
            steps.append(ops.Cap(self.logits, lm_head.cap))
        self._whole = backend.compile(steps)
        self._short = backend.compile([*steps, ops.Shortlist(self.logits, shortlists)])

    def __call__(self, batch: Batch, greedy: bool = False) -> list[Logits]:
        found, wanted = [], [self.final, *(self.shortlists if greedy else [self.logits])]
        for call in calls(batch):
            (self._short if greedy else self._whole)(call)
            parts = spans(call)
            final, values, *ids = self.lm_head.backend.fetch([x[: parts[-1].stop] for x in wanted])
            for own in parts:
                own_ids = ids[0][own].astype(np.int64) if greedy else None
                found.append(Logits(values[own], own_ids, self.vocabulary, final[own]))
        return found
