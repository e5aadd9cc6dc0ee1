"""The one loop. Whoever wants tokens adds sequences, and has the engine step until they come."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

from selfspec.blocks.model import Model
from selfspec.blocks.readout import Logits
from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.recalled.store import Store
from selfspec.drafting.tree import DraftTree
from selfspec.engine.scheduler import Scheduler
from selfspec.engine.sequence import Sequence
from selfspec.engine.time_slices import TimeSlice, TimeSlices
from selfspec.errors import SelfspecError
from selfspec.host.locks import Turns
from selfspec.planning.planner import Plan, resume


class Engine:
    """Any thread may add sequences and wait for them. Whichever steps, steps for them all."""

    def __init__(self, model: Model) -> None:
        self.model, self.scheduler, self._turns = model, Scheduler(model), Turns()
        self.store = Store()  # Recall's, for the texts that may outlive their requests.
        self._batch: list[Sequence] = []  # While a step runs.
        self._process = 0  # The one that began that step.

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def run_until(self, done: Callable[[], object]) -> None:
        self._turns.repeat(self.step, until=done)

    def await_logits(self, sequences: list[Sequence]) -> list[np.ndarray]:
        """For an owner that chooses the tokens itself, for all its sequences at a time."""
        self.run_until(lambda: not any(sequence.wants_pass for sequence in sequences))
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        return [sequence.logits for sequence in sequences if sequence.logits is not None]

    def step(self) -> None:
        """One pass of the full model: a round for each reply, and a chunk of any new prompt."""
        with self.model.lock:
            if self._batch and self._process == os.getpid():
                raise SelfspecError("a draft or a logits processor cannot call its own Decoder")
            if self._batch:  # This process was forked while another thread stepped.
                self._abandon(SelfspecError("a fork cut this request short"))
                self.store.clear()
            try:
                replies, chunks = self.scheduler.schedule()
                self._batch, self._process = [*replies, *chunks], os.getpid()
                began, slices = perf_counter(), TimeSlices()
                replies = _teach(replies, slices)
                taught = perf_counter()
                _commit(replies)
                committed = perf_counter()
                trees = _draft(_new_trees(replies, chunks, slices), slices)
                drafted = perf_counter()
                logits = _verify(trees | chunks)
                verifying = perf_counter() - drafted + committed - taught
                if not chunks:
                    _learn(None, {x: len(tree) for x, tree in trees.items()}, verifying)
                for sequence in trees:
                    sequence.stats.draft_seconds += drafted - committed + taught - began
                    sequence.stats.verify_seconds += verifying
                behind = [x for x in self.scheduler.running if x.behind]
                for sequence, tree in (trees | chunks).items():
                    _accept(sequence, tree, logits.get(sequence))
                _advance([*behind, *trees, *chunks])
                self._batch = []
            except BaseException as error:
                self._abandon(error)
                raise
            finally:
                self.scheduler.retire()

    def forget(self) -> None:
        """Makes the next request read its whole prompt, and recall no earlier text."""
        with self.model.lock:
            self.scheduler.retire()
            self.scheduler.prefixes.clear()
            self.store.clear()

    def _abandon(self, error: BaseException) -> None:
        """A step that was cut short leaves the states of its batch in doubt."""
        for sequence in self._batch:
            sequence.fail(error)
        self._batch = []


def _draft_slice(sequence: Sequence, slices: TimeSlices) -> TimeSlice:
    return slices[sequence.slice_key if sequence.timed_drafts else None]


def _teach(sequences: list[Sequence], slices: TimeSlices) -> list[Sequence]:
    """Brings up to date the sources that this round will ask. Returns those that did not fail.

    If a request's time runs out first, it has none left in which to ask them.
    """
    for sequence in sequences:
        try:
            if not sequence.planner.resting:
                with _draft_slice(sequence, slices) as own:
                    sequence.teach(own.has_time)
        except Exception as error:  # Such as running out of memory.
            sequence.fail(error)
    return [sequence for sequence in sequences if not sequence.error]


def _commit(sequences: list[Sequence]) -> None:
    """Keeps the path that each text took through its last tree, which its owner has now left."""
    for runner, group in _by(lambda x: x.runner, [x for x in sequences if x.tree]):
        runner.commit([(sequence.tree, sequence.node.row) for sequence in group])


def _new_trees(
    replies: list[Sequence], chunks: dict[Sequence, Tree], slices: TimeSlices
) -> dict[Sequence, DraftTree]:
    """The drafts of one request are only as deep as fits in one chunk, with its prompts' rows."""
    trees, batch_rows = {}, len(replies) + sum(map(len, chunks.values()))
    siblings = Counter(x.slice_key for x in replies)
    for x in replies:
        room, has_time = x.room, _draft_slice(x, slices).has_time
        if x.timed_drafts:
            read = sum(len(chunks[other]) for other in chunks if other.slice_key is x.slice_key)
            room = min(room, max((x.runner.model.chunk - read) // siblings[x.slice_key] - 1, 0))
        trees[x] = DraftTree(x.state, x.tokens[-1], room, batch_rows, has_time)
    return trees


def _draft(trees: dict[Sequence, DraftTree], slices: TimeSlices) -> dict[Sequence, DraftTree]:
    """Each planner grows its tree. The drafter steps that they ask for run together."""
    plans = {x: x.planner.plan(tree) for x, tree in trees.items()}
    scores: dict[Sequence, Any] = dict.fromkeys(trees)
    while scores:
        asking = {}
        for x in scores:
            with _draft_slice(x, slices):
                if drafter := _resume(x, plans[x], scores[x]):
                    asking[x] = drafter
        scores = {}
        for drafter, group in _by(asking.get, asking):
            began = perf_counter()
            found = drafter.step([(x.draft_states[drafter], trees[x]) for x in group])
            scores.update(zip(group, found, strict=True))
            _learn(drafter, {x: len(scores[x].logits) for x in group}, perf_counter() - began)
    return {x: tree for x, tree in trees.items() if not x.error}


def _resume(sequence: Sequence, plan: Plan, scores: Scores | None) -> Drafter | None:
    """What goes wrong in a plan, such as a user's own draft, ends its sequence alone."""
    try:
        return resume(plan, scores)
    except Exception as error:
        sequence.fail(error)
        return None


def _verify(trees: dict[Sequence, Tree]) -> dict[Sequence, Logits]:
    """Runs the full model."""
    logits: dict[Sequence, Logits] = {}
    for runner, group in _by(lambda sequence: sequence.runner, trees):
        runner.run([trees[x] for x in group])
        wanted = {x: rows for x in group if (rows := x.scored_rows(trees[x]))}
        found = runner.read_out(list(wanted.values()), all(x.greedy for x in wanted))
        logits.update(zip(wanted, found, strict=True))
    return logits


def _accept(sequence: Sequence, tree: Tree, logits: Logits | None) -> None:
    """Hands a sequence what the pass found. What goes wrong here ends that sequence alone."""
    try:
        if isinstance(tree, DraftTree) and logits is not None:
            sequence.verified(tree, logits)
        else:
            sequence.read(tree, logits)
    except Exception as error:
        sequence.fail(error)


def _advance(sequences: list[Sequence]) -> None:
    """Has each choose its tokens. One that fails ends alone."""
    slices = TimeSlices()
    for sequence in sequences:
        try:
            with slices[sequence.slice_key] as own:
                sequence.advance(own.has_time)
        except Exception as error:
            sequence.fail(error)


def _learn(drafter: Drafter | None, rows: dict[Sequence, int], seconds: float) -> None:
    """Tells the planners how long a run took: one of a drafter, or with None, of the target."""
    for costs in {x.planner.costs for x in rows}:
        if costs:
            costs.saw(drafter, list(rows.values()), [len(x.tokens) for x in rows], seconds)


def _by(key: Callable[[Sequence], Any], sequences: Iterable[Sequence]) -> Iterable[tuple[Any, Any]]:
    """Sequences with different drafts may need different runners and drafters."""
    groups = defaultdict(list)
    for sequence in sequences:
        groups[key(sequence)].append(sequence)
    return groups.items()
