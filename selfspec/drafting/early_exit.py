"""Drafts through a head and the model's own LM head, after any layers below the head's exit.

It scores the head's frequent tokens and those of the text. Deeper in a draft, the head's own
prediction stands in for the previous final state, until verification overwrites it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.heads.head import Head
from selfspec.kernels import ops
from selfspec.kernels.backend import Matrix
from selfspec.kernels.rows import MAX_ROWS, Rows, calls, chain, spans

SEEN = ops.Slot("seen")  # The model's hidden states, from the head's first position on.


@dataclass
class HeadState:
    """What the head knows of one text."""

    tokens: list[int]
    target: State  # The model's, which is ahead of `own` after each round.
    own: State
    ids: np.ndarray  # The head's frequent tokens, then the text's rare ones.
    rare: dict[int, np.ndarray]  # Their rows of the LM head.
    rare_scorer: Matrix | None = None
    waiting: set[int] = field(default_factory=set)  # Rare tokens that it does not score yet.


class HeadDrafter(Drafter):
    def __init__(self, runner: Runner, head: Head) -> None:
        self.runner, self.head, self.name = runner, head, head.name
        model, hidden, backend = runner.model, runner.hidden, head.backend
        lower = sum(branch.block.bytes for branch in runner.lower)
        self.cost = (lower + head.bytes) / model.bytes(model.route)

        x, cut = backend.scratch("head inputs", head.columns + model.width), head.columns
        self.outputs = y = backend.scratch("head outputs", model.width)
        self.logits = backend.scratch("head logits", len(head.ids))
        final = replace(hidden.final, name=SEEN.name)
        own = ops.Read(SEEN.columns(0, cut), x[:, :cut])
        parent = ops.Read(final, x[:, cut:], late=True)
        # If the head starts at position 1, its row i is position i + 1, and follows state i.
        previous = ops.Read(hidden.final, x[:, cut:]) if head.first else parent
        results = ops.Write(y, final), head.scorer.matmul(y, self.logits)
        self._remember = backend.compile([own, previous, *head.remember(x, y), *head.commit()])
        self._predict = backend.compile([own, parent, *head.forward(x, y), *results])

    def start(self, state: State, tokens: list[int]) -> HeadState:
        text = HeadState(tokens, state, State([self.head]), self.head.ids, {})
        text.own.length = self.head.first
        self._catch_up([text])
        return text

    def step(self, texts: Sequence[tuple[HeadState, Tree]]) -> list[Scores]:
        self.runner.run_lower([tree for _, tree in texts])
        batch = [tree.unseen(self) for _, tree in texts]
        owners = [text for text, _ in texts]
        # The last round's tokens run again, with their true final states.
        self._catch_up([text for text, rows in zip(owners, batch, strict=True) if not rows.first])
        scores: list[Scores] = []
        for part in calls(list(map(self._on, owners, batch))):
            self._predict(part)
            places = spans(part)
            logits = self.head.backend.host(self.logits[: places[-1].stop])
            for own in places:
                scores.append(self._scores(owners[len(scores)], logits[own], self.outputs[own]))
        return scores

    def _catch_up(self, texts: list[HeadState]) -> None:
        for text in texts:
            self._admit(text, text.tokens[text.own.length : text.target.length + 1])
        while texts := [text for text in texts if text.own.length < text.target.length]:
            counts = [min(x.target.length - x.own.length, MAX_ROWS) for x in texts]
            batch = [Rows(x.own.length, chain(n)) for x, n in zip(texts, counts, strict=True)]
            for part in calls(list(map(self._on, texts, batch))):
                self._remember(part)
            for text, count in zip(texts, counts, strict=True):
                text.own.length += count

    def _admit(self, text: HeadState, tokens: list[int]) -> None:
        """A long text's new tokens wait for a few more, since all are packed again."""
        text.waiting |= set(tokens) - self.head.known - text.rare.keys()
        if len(text.waiting) > len(text.rare) // 16:
            new, text.waiting = sorted(text.waiting), set()
            rare = text.rare | dict(zip(new, self.runner.model.lm_head[new], strict=True))
            scorer = self.head.backend.pack([np.stack(list(rare.values()))], lasting=False)
            text.rare, text.rare_scorer, text.ids = rare, scorer, np.concatenate([text.ids, new])

    def _on(self, text: HeadState, rows: Rows) -> Rows:
        """Moves `rows` to the head's memory, which borrows the model's hidden states."""
        memory, name = text.own.memory, self.runner.hidden.all.name
        text.own.reserve(max(text.target.length, rows.base + len(rows.parents)))
        if memory.get(name) is not text.target.memory[name]:  # They move as they grow.
            memory[name] = text.target.memory[name]
            memory[SEEN.name] = memory[name][self.head.first :]
        rows.memory, rows.base = memory, rows.base - self.head.first
        return rows

    def _scores(self, text: HeadState, logits: np.ndarray, outputs: ops.Buffer) -> Scores:
        if text.rare_scorer:
            rare = self.head.backend.multiply(text.rare_scorer, outputs)
            logits = np.concatenate([logits, rare], 1)
        return Scores(self.runner.model.lm_head.capped(logits), text.ids)
