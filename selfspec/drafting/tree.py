"""A draft: a tree of guesses, of which some have rows in the next pass."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.sampling.rules import Candidate

Path = tuple[int, ...]  # Tokens that are guessed to follow the text.


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None" = None
    path: Path = ()  # It ends with this node's token.
    sources: tuple[str, ...] = ()  # The names of those that guessed it, the cheapest first.
    probability: float = 1.0  # That the text reaches it.
    estimate: float = 0.0  # What its sources say of it, if the text reaches its parent.
    unaided: float = 0.0  # Its chance by the free sources alone, if the text reaches its parent.
    children: "list[Node] | None" = None  # None until a source has been asked.
    asked: str = ""  # The source that took a step for its children, if one did.
    drawn: Candidate | None = None  # A guess at the next token that must be tried first.
    row: int | None = None

    @property
    def certain(self) -> bool:
        return self.estimate == 1

    def child(self, token: int, source: str) -> "Node":
        return Node(token, self, (*self.path, token), (source,))

    def find(self, token: int) -> "Node | None":
        for child in self.children or ():
            if child.token == token:
                return child
        return None

    def candidates(self) -> list[Candidate]:
        """What a rule tries for the next token, in order."""
        picked = [Candidate(x.token) for x in self.children or () if x.row is not None]
        if not self.drawn:
            return picked
        return [self.drawn, *(x for x in picked if x.token != self.drawn.token)]


class DraftTree(Tree):
    """Its root is the text's newest token."""

    def __init__(
        self,
        state: State,
        token: int,
        room: int,
        batch_rows: int,
        has_time: Callable[[], bool] = lambda: True,
    ) -> None:
        """A guess may be `room` deep. With no drafts, the pass has `batch_rows`."""
        super().__init__(state, token)
        self.room, self.batch_rows = room, batch_rows
        self.has_time = has_time  # Whether there is still time to add a guess.
        self.root = Node(token, row=0)
        self.nodes = [self.root]  # By row.
        self.steps: list[tuple[Drafter, int]] = []  # Each so far, with the rows that it ran.

    def step(self, drafter: Drafter) -> Generator[Drafter, Scores, Scores]:
        """Has the engine run `drafter` on the rows that are new to it, with other texts' rows."""
        scores = yield drafter
        self.steps.append((drafter, len(scores.logits)))
        return scores

    def logits(self, scores: Scores, node: Node) -> np.ndarray:
        """Those that follow `node`, from the latest step's `scores`."""
        assert node.row is not None
        return scores.of_row(node.row - len(self))

    def place(self, node: Node) -> None:
        """Gives a row to a node whose parent has one."""
        assert node.parent and node.parent.row is not None
        node.row = self.add(node.parent.row, node.token)
        self.nodes.append(node)

    def keep(self, nodes: list[Node]) -> None:
        """Leaves rows to these nodes alone. If any row has to move, all must run again."""
        if self.nodes != nodes[: len(self.nodes)]:
            for node in self.nodes[1:]:
                node.row = None
            super().__init__(self.state, self.root.token)
            self.nodes = [self.root]
        for node in nodes[len(self.nodes) :]:
            self.place(node)
