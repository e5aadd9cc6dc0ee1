"""Runs the model on the trees of several texts at once, and reads its weights once for them all."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from selfspec.blocks.forward import HiddenStates, forward
from selfspec.blocks.model import Embedding, Model, Route
from selfspec.blocks.readout import Logits, Readout, ReplayedReadout
from selfspec.blocks.state import GRAIN, GROWTH, WINDOW_MARGIN, State
from selfspec.blocks.tree import Tree
from selfspec.kernels.backend import Program
from selfspec.kernels.rows import MAX_ROWS, Array, Batch, Rows, calls


class _Sizes(NamedTuple):
    """The bytes of a state that has all its snapshots."""

    fixed: int
    per_position: float
    per_window_position: float
    reach: int  # Of its window, in positions.


class Runner:
    """Cuts the model after `lower`: draft and verification share the work below the cut.

    They share it only by using one runner. A draft on rounded weights has a runner of its own, so
    verification computes every state, cache row and recurrent input again.

    `upper` is the rest of the model, unless it is given. A runner holds no text of its own.
    """

    def __init__(self, model: Model, lower: Route = (), upper: Route | None = None) -> None:
        self.model, self.lower = model, lower
        self.upper = model.route[len(lower) :] if upper is None else upper
        self.hidden = HiddenStates("hidden", model.backend, model.width)
        self.blocks = [*(branch.block for branch in lower + self.upper), self.hidden]
        readout = ReplayedReadout if model.backend.graphs else Readout
        self._readout = readout(model.lm_head, self.hidden)
        self._programs: dict[tuple[Route | None, Route | None, bool], Program] = {}

    def new_state(self, length: int = 0) -> State:
        """For a text that is known to have `length` tokens at least."""
        return State(self.blocks, self.model.is_long(length))

    def run_lower(self, trees: Sequence[Tree]) -> Batch:
        """Takes the nodes that this runner has not seen to the cut, and returns their rows."""
        batch = self._unseen(trees)
        self._run(batch, self.lower, None, embeds=True)
        return batch

    def run_onward(self, route: Route, batch: Batch) -> None:
        """Moves the cut of `batch` up through `route`, which holds whole layers."""
        self._run(batch, route, None, embeds=False)

    def run_upper(self, route: Route, batch: Batch) -> None:
        """Takes `batch` on from the cut to its final states."""
        self._run(batch, None, route, embeds=False)

    def run_both(self, trees: Sequence[Tree], route: Route, rows: Callable[[Tree], Rows]) -> Batch:
        """`run_lower`, then `run_upper` on each tree's `rows`: in one call, if it can."""
        unseen = self._unseen(trees)
        batch = list(map(rows, trees))  # Only now, since making room may have slid a window.
        if unseen == batch:
            self._run(batch, self.lower, route, embeds=True)
        else:
            self._run(unseen, self.lower, None, embeds=True)
            self.run_upper(route, batch)
        return batch

    def run(self, trees: Sequence[Tree]) -> None:
        """Gives every node its final state under the full model."""
        self.run_both(trees, self.upper, Tree.rows)

    def final(self, rows: Rows) -> Array:
        """A view of the final states of rows that have run."""
        return self.hidden.finals(rows)

    def read_out(self, batch: Batch, greedy: bool = False) -> list[Logits]:
        """For each text. If only each row's `greedy` token matters, they may be shortlists."""
        return self._readout(batch, greedy)

    def logits(self, batch: Batch, lm_head: Embedding | None = None) -> list[np.ndarray]:
        """For each text, [rows, vocabulary]."""
        if lm_head and lm_head is not self.model.lm_head:
            return [x.values for x in Readout(lm_head, self.hidden)(batch)]
        return [x.values for x in self.read_out(batch)]

    def commit(self, kept: Sequence[tuple[Tree, int]]) -> None:
        """Makes a node of each tree, and its ancestors, part of the text."""
        # A path of consecutive rows needs no moving, unless there are summaries to update.
        batch = [x.rows(end=row + 1) for x, row in kept if x.depths[row] < row or x.state.summaries]
        for program in self._commits if batch else ():
            program(batch)
        for tree, node in kept:
            tree.state.length += tree.depths[node] + 1
            tree.state.hold(0)

    def read(self, state: State, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Commits `tokens` to one text, chunk by chunk, and yields the final states of each."""
        state.reserve(state.length + len(tokens))
        for start in range(0, len(tokens), self.model.chunk):
            tree = Tree.chain(state, tokens[start : start + self.model.chunk])
            self.run([tree])
            final = self.model.backend.host(self.final(tree.rows()))
            self.commit([(tree, len(tree) - 1)])
            yield final

    def prefill(self, tokens: Sequence[int]) -> State:
        """A new state that has read `tokens`."""
        state = self.new_state(len(tokens))
        for _ in self.read(state, tokens):
            pass
        return state

    def most_bytes(self, length: int) -> int:
        """The most memory that the state of a text of `length` tokens can come to."""
        sizes, capacity = self._sizes, GROWTH * (length + MAX_ROWS) + GRAIN
        window = min(length, sizes.reach) + self.model.chunk + WINDOW_MARGIN
        return int(sizes.fixed + sizes.per_position * capacity + sizes.per_window_position * window)

    @cached_property
    def _sizes(self) -> _Sizes:
        state = self.new_state()
        empty, summary = state.bytes, sum(x.nbytes for x in state.summaries)
        state.reserve(GRAIN)
        window, saved = state.window, state.most_snapshots
        return _Sizes(
            fixed=empty - window.bytes + saved * summary,
            per_position=(state.bytes - empty) / GRAIN,
            per_window_position=(1 + saved) * window.bytes / max(window.end, 1),
            reach=window.reach,
        )

    @cached_property
    def _commits(self) -> list[Program]:
        return [
            backend.compile([op for block in blocks for op in block.commit()])
            for backend, blocks in groupby(self.blocks, lambda block: block.backend)
        ]

    def _unseen(self, trees: Sequence[Tree]) -> Batch:
        """Checks the nodes that have not been to the cut, and makes room for them."""
        batch = []
        for tree in trees:
            self.model.check(tree.tokens, tree.state.length + max(tree.depths) + 1)
            tree.state.reserve(tree.state.length + len(tree))
            tree.state.hold(len(tree))
            if (rows := tree.unseen(self)).count:
                batch.append(rows)
        return batch

    def _run(self, batch: Batch, lower: Route | None, upper: Route | None, embeds: bool) -> None:
        if not (program := self._programs.get(key := (lower, upper, embeds))):
            program = self._programs[key] = forward(self.model, self.hidden, *key)
        for part in calls(batch):
            program(part)
