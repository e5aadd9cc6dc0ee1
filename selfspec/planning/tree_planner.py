"""The adaptive planner: each round drafts as much as pays, and no more.

A node that a source was asked about always keeps its row. So whether a drawn guess is tried never
depends on what was drawn, which would bias the text under `rejection`.
"""

import heapq
from collections.abc import Generator

from selfspec.drafting.drafter import Drafter, Scores
from selfspec.drafting.source import Context, Source, SteppingSource
from selfspec.drafting.tree import DraftTree, Node
from selfspec.kernels.rows import MAX_ROWS
from selfspec.planning.budget import Budget
from selfspec.planning.calibration import Calibrator, merge
from selfspec.planning.planner import Plan, Planner

MOST_ROWS = 24  # In one tree. No guess beyond these has been worth its row.


class TreePlanner(Planner):
    """Asks each stepping source in turn while that pays, then gives rows to the best guesses."""

    def __init__(
        self, context: Context, free: list[Source], stepping: list[SteppingSource], budget: Budget
    ) -> None:
        super().__init__(context, free)
        self.stepping, self.budget = stepping, budget
        self.calibrator = Calibrator()

    def plan(self, tree: DraftTree) -> Plan:
        self.costs = None
        if not self.resting:
            self.costs = self.budget.costs
            tree.keep((yield from self.grow(tree, tree.root)))
        self.resting = not self.budget.may_plan()

    def observe(self, node: Node, token: int) -> None:
        self.calibrator.learn(node, token)
        self.budget.earn(node, token)

    def grow(self, tree: DraftTree, root: Node) -> Generator[Drafter, Scores, list[Node]]:
        """Returns `root` and the guesses after it that are worth a row, parents first."""
        self._tree, self._root, self._chosen, self._leaves = tree, root, [root], [root]
        self.budget.begin(len(self.context.tokens), tree.batch_rows)
        for source in self.stepping:
            while node := self._worth_asking(source):
                yield from self._ask(source, node)
        self._fill()
        self.budget.end(self._chosen)
        return self._chosen

    def _worth_asking(self, source: SteppingSource) -> Node | None:
        """The likeliest leaf, if it pays to have `source` guess what follows."""
        full = len(self._tree) + 2 * MOST_ROWS > MAX_ROWS  # A source may add a tree of its own.
        if full or not self._leaves or not self.budget.may_ask(source):
            return None
        self._leaves.sort(key=lambda leaf: leaf.probability)
        node = self._leaves[-1]
        while (after := self._children(node)) and after[0].certain and len(node.path) < MOST_ROWS:
            self._leaves[-1] = node = after[0]  # What a grammar forces needs no step.
        rows = len(self._chosen) + len(_unplaced(node))
        if rows >= MOST_ROWS or self.is_last(node):
            return None
        if node is self._root and self.budget.batch_rows == 1:
            return node  # The source's account judges this step, and so stays up to date.
        reach = node.probability / self._root.probability
        known = after[0].probability / node.probability if after else 0
        return node if self.budget.pays(source, reach, known, rows) else None

    def _ask(self, source: SteppingSource, start: Node) -> Generator[Drafter, Scores]:
        self._leaves.remove(start)
        for node in _unplaced(start):
            self._tree.place(node)
            self._chosen.append(node)
        node, tokens, steps = start, 0.0, len(self._tree.steps)
        path = yield from source.propose(self._tree, start)
        for depth, guesses in enumerate(path):
            if depth:
                node = self._children(node)[0]
                self._leaves.remove(node)
                self._chosen.append(node)
            node.asked, node.drawn = source.name, guesses.drawn
            merge(node, source.name, guesses.estimates)
            self.calibrator.weigh(node)
            self._leaves += (children := self._children(node))
            tokens += sum(x.probability for x in children[:2])  # Seldom do more get a row.
        self.budget.charge(source, self._tree.steps[steps:], tokens / start.probability, len(path))

    def _fill(self) -> None:
        """Chooses the likeliest of the other guesses, while each is worth its row."""
        chosen, heap = self._chosen, list[tuple[float, tuple[int, ...], Node]]()

        def offer_children(node: Node) -> None:
            for child in self._children(node):
                if child.row is None:
                    heapq.heappush(heap, (-child.probability, child.path, child))

        for node in chosen:
            offer_children(node)
        while heap and len(chosen) < MOST_ROWS:
            *_, node = heapq.heappop(heap)
            if node.probability <= self._root.probability * self.budget.row_price(len(chosen) + 1):
                return
            chosen.append(node)
            offer_children(node)

    def _children(self, node: Node) -> list[Node]:
        """The free sources are asked about a node when its children are first wanted."""
        if node.children is None:
            node.children = []
            if not self.is_last(node):
                for source in self.free:
                    estimates = self.context.allowed(source.propose(node.path), node.path)
                    merge(node, source.name, estimates)
                self.calibrator.weigh(node)
                for child in node.children:
                    child.unaided = child.probability / node.probability
        return node.children

    def is_last(self, node: Node) -> bool:
        """Whether a guess after it would be of no use, or there is no time for one."""
        tree = self._tree
        return (
            len(node.path) >= tree.room or not tree.has_time() or self.context.ends_with(node.path)
        )


def _unplaced(node: Node) -> list[Node]:
    """Those of `node` and its ancestors that have no row, oldest first."""
    return [*_unplaced(node.parent), node] if node.parent and node.row is None else []
