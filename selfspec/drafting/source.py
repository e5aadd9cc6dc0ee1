"""What a planner asks of a source of guesses. Each source serves one text."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from selfspec.blocks.readout import Logits
from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.recalled.entries import STATE_COLUMNS
from selfspec.drafting.recalled.library import EMPTY, Library
from selfspec.drafting.recalled.store import Store
from selfspec.drafting.tree import DraftTree, Node, Path
from selfspec.kernels.rows import Rows
from selfspec.sampling.constraint import Constraint
from selfspec.sampling.rules import Candidate, Rule

# Likely next tokens, each with a rough probability. Only what is certain has 1.
Estimates = dict[int, float]


@dataclass
class Context:
    """What sources know of their text."""

    tokens: list[int]  # The prompt's, and the reply's so far. It grows.
    rule: Rule
    ends: Collection[int] = ()
    constraint: Constraint | None = None  # A copy of the text's own.
    tenant: str = ""  # What outlives the text is shared with no other tenant.
    store: Store = field(default_factory=Store)  # What recall learns goes here.
    library: Library = EMPTY  # What it knows beforehand.

    def ends_with(self, path: Path) -> bool:
        if path and path[-1] in self.ends:
            return True
        return self.constraint is not None and self.constraint.complete(path)

    def allowed(self, estimates: Estimates, path: Path) -> Estimates:
        if not self.constraint:
            return estimates
        return {x: p for x, p in estimates.items() if self.constraint.allows(path, x)}

    def adjusted(self, logits: np.ndarray, ids: np.ndarray, path: Path) -> np.ndarray:
        """A drafter's logits after `path`, penalised and masked as the target's will be."""
        if self.rule.sampling.penalises:
            logits = self.rule.sampling.penalise(logits, [*self.tokens, *path], ids)
        return self.constraint.mask(logits, ids, path) if self.constraint else logits


class Verified(NamedTuple):
    """Rows that the target has run: a stretch of the text, then any tree of the last round."""

    start: int  # The position of the first.
    tokens: list[int]
    parents: Sequence[int]
    last: int  # The row at which the text left them.
    final: np.ndarray  # Each one's final state, or at least its first `STATE_COLUMNS`.
    logits: Logits  # Those of every row of a tree, or of a prompt's last, or none in mid-text.


def final_columns(runner: Runner, state: State, start: int, parents: Sequence[int]) -> np.ndarray:
    """What `Verified` holds of the final states of the rows from `start` on."""
    final = runner.final(Rows(start, parents, memory=state.memory))
    return runner.model.backend.host(final[:, :STATE_COLUMNS])


class Source(ABC):
    """One that reads no weights, and so is asked about every node."""

    name: str  # As in `Chunk.rung`.

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def propose(self, path: Path) -> Estimates:
        """Guesses at the token that follows the text and then `path`."""

    def observe(self, verified: Verified) -> None:  # noqa: B027
        """Hears of the rows that are new to it, before it is asked about the newest token."""


class Guesses(NamedTuple):
    estimates: Estimates
    drawn: Candidate | None = None  # If the first of them was drawn, and not picked.


Proposals = Generator[Drafter, Scores, list[Guesses]]


class SteppingSource(ABC):
    """One that runs a drafter, and so is asked only where that should pay."""

    def __init__(self, context: Context, drafter: Drafter) -> None:
        self.context, self.drafter, self.name = context, drafter, drafter.name

    @abstractmethod
    def propose(self, tree: DraftTree, node: Node, /) -> Proposals:
        """Takes its steps with `tree.step`, and returns guesses at what follows `node`.

        It may add guesses at what follows the first of those, and so on, while the tree has room.
        """
