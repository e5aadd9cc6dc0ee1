"""Judges the planner with no noise: it drafts along recorded replies, by a clock that we set.

    python scripts/replay/replay.py

Prints tokens for each plain pass's worth of time. The first run records the replies.
"""

import sys
from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Many
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from record import HEAD_DEPTH, Recording, recordings

from selfspec.blocks.readout import Logits
from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.cli import output
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.recalled.entries import STATE_COLUMNS
from selfspec.drafting.source import Context
from selfspec.drafting.tree import DraftTree
from selfspec.engine.engine import Engine
from selfspec.engine.sequence import Sequence
from selfspec.host.locks import Lock
from selfspec.kernels.rows import Batch, Rows, path
from selfspec.planning.choice import new_planner
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import FREE_SOURCES, Draft, DraftSpec
from selfspec.sampling.rules import make_rule
from selfspec.sampling.sampling import Sampling

ROWS = 0.27, 0.12, 0.06  # What one more row adds to a pass over 4-bit weights.
PASS_SECONDS = 1.0  # So long that planning, which this clock does not time, counts for nothing.
VOCABULARY = 49152
TAIL = 3.0  # Logits that were not recorded are taken to be this far below the last that was.
HEAD_STEP, COPY_STEP = 0.12, 0.4  # Of a 4-bit pass, and of a 16-bit one.


class Case(NamedTuple):
    name: str
    bits: int
    head: bool
    texts: int = 1
    astray: bool = False  # Whether the head is sure of the wrong tokens.
    recalls: bool = False  # Whether a text recalls the earlier ones.


CASES = [
    Case("4 bits, lookup", 4, False),
    Case("4 bits, head", 4, True),
    Case("4 bits, useless head", 4, True, astray=True),
    Case("4 bits, head, 4 texts", 4, True, 4),
    Case("4 bits, lookup, earlier texts", 4, False, recalls=True),
    Case("4 bits, head, earlier texts", 4, True, recalls=True),
    Case("16 bits, copy", 16, False),
    Case("16 bits, copy and head", 16, True),
    Case("16 bits, copy and head, 4 texts", 16, True, 4),
    Case("16 bits, copy and head, 16 texts", 16, True, 16),
]


class Machine:
    """Stands for the model and its runner. Its clock moves only when weights are read."""

    def __init__(self, case: Case, row: float) -> None:
        self.row, self.seconds = row, 0.0
        self.four_bit_pass = 1.0 if case.bits == 4 else COPY_STEP
        self.running: dict[Sequence, Recording] = {}
        self.trees: dict[int, Tree] = {}  # The latest that has run, by the id of its memory.
        self.copied: dict[Tree, int] = {}  # How many of its rows the copy has run.
        self.model: Any = SimpleNamespace(
            lock=Lock(),
            max_positions=sys.maxsize,
            stored_bytes=0,
            chunk=4096,
            longest_short=0,
            check=lambda *_: None,
            is_long=lambda _: False,
            backend=SimpleNamespace(free_bytes=lambda: 0, host=np.asarray),
        )

    def spend(self, reading: float, four_bit_passes: float, rows: int) -> None:
        """Reading depends on the weights' size, and a row's arithmetic on their number."""
        arithmetic = four_bit_passes * self.four_bit_pass * self.row * (rows - 1)
        self.seconds += PASS_SECONDS * (reading + arithmetic)

    def new_state(self, length: int) -> State:
        return State([])

    def most_bytes(self, length: int) -> int:
        return 0

    def text(self, state: State) -> Recording:
        return next(x for owner, x in self.running.items() if getattr(owner, "state", 0) is state)

    def run(self, trees: Many[Tree]) -> None:
        self.trees |= {id(tree.state.memory): tree for tree in trees}
        if rows := sum(len(tree) for tree in trees if isinstance(tree, DraftTree)):
            self.spend(1, 1, rows)

    def read_out(self, batch: Batch, greedy: bool) -> list[Logits]:
        found = [np.full((rows.count, VOCABULARY), np.nan, np.float32) for rows in batch]
        for rows, logits in zip(batch, found, strict=True):
            for row, text, place in self._recorded(rows):
                logits[row] = text.logits[place, -1] - TAIL
                logits[row, text.ids[place]] = text.logits[place]
        return [Logits(x) for x in found]

    def final(self, rows: Rows) -> np.ndarray:
        final = np.zeros((rows.count, STATE_COLUMNS))
        for row, text, place in self._recorded(rows):
            final[row] = text.final[place]
        return final

    def _recorded(self, rows: Rows) -> Iterator[tuple[int, Recording, int]]:
        """The rows that follow the text. So recall learns nothing here from the wrong ones."""
        tree = self.trees[id(rows.memory)]
        text, places = self.text(tree.state), {-1: rows.base - 1}
        tokens = tree.tokens if isinstance(tree, DraftTree) else text.tokens[rows.base :]
        for row, parent in enumerate(rows.parents):
            if parent in places and tokens[row] == text.tokens[places[parent] + 1]:
                places[row] = places[parent] + 1
                if row >= rows.first:
                    yield row - rows.first, text, places[row]

    def commit(self, kept: Many[tuple[Tree, int]]) -> None:
        for tree, row in kept:
            tree.state.length += len(path(tree.parents, row))


class Recorded(Drafter):
    """A wrong guess was not recorded, so it gets the scores of the right one at its place."""

    def __init__(self, machine: Machine, case: Case, is_copy: bool) -> None:
        self.machine, self.astray, self.is_copy = machine, case.astray, is_copy
        self.name = "low-bit" if is_copy else "early-exit"
        self.share = 1 if is_copy else HEAD_STEP
        self.cost = 0.8 * self.share * machine.four_bit_pass

    def step(self, texts: Many[tuple[Any, Tree]]) -> list[Scores]:
        found = [self._scores(tree) for _, tree in texts]
        rows = sum(len(x.logits) for x in found)
        self.machine.spend(self.share * self.machine.four_bit_pass, self.share, rows)
        return found

    def _scores(self, tree: Tree) -> Scores:
        rows = [self._row(tree, row) for row in range(tree.unseen(self).first, len(tree))]
        ids = np.unique(np.concatenate([ids for _, ids in rows]))
        logits = np.full((len(rows), len(ids)), -1e4, np.float32)
        for out, (values, own) in zip(logits, rows, strict=True):
            out[ids.searchsorted(own)] = values
        if self.is_copy:
            self.machine.copied[tree] = len(tree)
        return Scores(logits, (ids + 1) % VOCABULARY if self.astray else ids)

    def _row(self, tree: Tree, row: int) -> tuple[np.ndarray, np.ndarray]:
        text, above = self.machine.text(tree.state), path(tree.parents, row)[:-1]
        place = min(tree.state.length + len(above), len(text.tokens) - 1) - text.prompt_length
        if self.is_copy:
            return text.copy_logits[place], text.copy_ids[place]
        # The head strays further with each state that it had to predict itself.
        predicted = sum(x >= self.machine.copied.get(tree, 0) for x in above)
        depth = min(predicted, HEAD_DEPTH - 1, place)
        return text.head_logits[place, depth], text.head_ids[place, depth]


def replay(texts: Many[Recording], case: Case, row: float, drafts: bool = True) -> float:
    """Tokens for each pass's worth of time. A text joins the batch when another ends."""
    machine: Any = Machine(case, row)
    head = Recorded(machine, case, is_copy=False) if case.head else None
    copy = Recorded(machine, case, is_copy=True) if case.bits == 16 else None
    costs, engine = Costs(bits=case.bits), Engine(machine.model)

    drafters = tuple(x for x in (copy, head) if x and drafts)
    spec = DraftSpec(FREE_SOURCES if drafts else {}, ladder=copy in drafters)
    draft = Draft(machine, spec, drafters)

    def start(text: Recording) -> Sequence:
        rule = make_rule("coupled", Sampling(text.temperature), text.seed, VOCABULARY)
        context = Context(text.tokens[: text.prompt_length].tolist(), rule)
        if case.recalls:
            context.store = engine.store
        planner = new_planner(draft, context, None, costs)
        sequence = Sequence(draft, planner, len(text.tokens), case.texts)
        engine.add(sequence)
        return sequence

    waiting, running, tokens = deque(texts), machine.running, 0
    with patch("selfspec.engine.engine.perf_counter", lambda: machine.seconds):
        while waiting or running:
            while waiting and len(running) < case.texts:
                text = waiting.popleft()
                running[start(text)] = text
            engine.step()
            for sequence, text in list(running.items()):
                if sequence.error:
                    raise sequence.error
                while sequence.logits is not None and len(sequence.tokens) < len(text.tokens):
                    sequence.push(int(text.tokens[len(sequence.tokens)]))
                if len(sequence.tokens) == len(text.tokens):
                    tokens += sequence.stats.num_decoded_tokens
                    sequence.cancel()
                    engine.scheduler.retire()
                    del running[sequence]
    return tokens * PASS_SECONDS / machine.seconds


def speedup(texts: Many[Recording], case: Case, row: float) -> float:
    plain = replay(texts, case, row, drafts=False) if case.texts > 1 else 1
    return replay(texts, case, row) / plain


def main() -> None:
    texts = recordings()
    rows = [("a row costs", *map(str, ROWS))]
    rows += [(x.name, *(f"{speedup(texts, x, row):.3f}" for row in ROWS)) for x in CASES]
    output.table(rows)


if __name__ == "__main__":
    main()
