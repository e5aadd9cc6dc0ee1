"""From what the sources say of their guesses to how likely each is, learned as the text grows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import exp

from selfspec.drafting.source import Estimates
from selfspec.drafting.tree import Node

# A later source has seen what an earlier one has, and more. So an earlier estimate is raised to
# this power, and counts only if it is high.
POWER = 3
PRIOR = 3.0  # The evidence that estimates are right as they stand: that of a dozen even bets.
BANDS = 4  # Estimates are corrected apart in this many equal ranges.
MOST = 0.995  # No guess is surer than this, or a chain of them would never end.


def merge(node: Node, source: str, estimates: Estimates) -> None:
    """Makes a source's guesses the first children of `node`. Earlier ones share what it doubts."""
    earlier = {child.token: child for child in node.children or ()}
    if not estimates or any(child.certain for child in earlier.values()):
        return
    doubt = 1 - max(estimates.values())
    for child in earlier.values():
        child.estimate = doubt * child.estimate**POWER
        if child.row is None:
            child.children = None  # Their probabilities no longer hold.
    node.children = []
    for token, estimate in estimates.items():
        if token in earlier:
            child = earlier.pop(token)
            child.sources += (source,)
        else:
            child = node.child(token, source)
        child.estimate += estimate
        node.children.append(child)
    node.children += earlier.values()


@dataclass
class Correction:
    odds: float = 1.0  # A guess's odds are its estimate's, times this.
    evidence: float = PRIOR


class Calibrator:
    """Takes a node's children in turn: each is a bet that is made if those before it have lost."""

    def __init__(self) -> None:
        self._corrections = defaultdict[Hashable, Correction](Correction)

    def weigh(self, node: Node) -> None:
        """Sets the probabilities of its children."""
        left = node.probability
        for child, _, chance in self._bets(node):
            child.probability = left * chance
            left -= child.probability

    def learn(self, node: Node, token: int) -> None:
        """A Newton step of logistic regression for each bet that `token` settles."""
        for child, correction, chance in self._bets(node):
            won = child.token == token
            correction.evidence += chance * (1 - chance)
            correction.odds *= exp((won - chance) / correction.evidence)
            if won:
                return

    def _bets(self, node: Node) -> Iterator[tuple[Node, Correction, float]]:
        left = 1.0
        for child in node.children or ():
            estimate = MOST if child.estimate >= MOST * left else child.estimate / left
            left -= child.estimate
            correction = self._corrections[node.asked, child.sources, int(estimate * BANDS)]
            weight = estimate * correction.odds
            chance = 1 if child.certain else min(weight / (weight + 1 - estimate), MOST)
            yield child, correction, chance
