"""What one text's drafts may spend. Prices are in tokens.

A row or a draft step takes time, in which ordinary rounds would have given some tokens: that is its
price. An account earns tokens, and pays one for each pass's worth of time. While it is in debt,
its owner rests.
"""

from collections import defaultdict
from dataclasses import dataclass

from selfspec.drafting.drafter import Drafter
from selfspec.drafting.source import SteppingSource
from selfspec.drafting.tree import Node
from selfspec.planning.costs import Costs

PACE = 0.05  # Of running means, which so cover about 20 rounds or steps.
FIRST_BALANCE = 1.0
ALLOWANCE = 0.0065  # For each round. So a useless source costs under a hundredth of the speed.
FIRST_TOKENS = 0.7  # About what a step of a trained head gives.
FIRST_RATE, FIRST_PASSES = 1.5, 4.0  # A text begins as if so many passes had each given so much.
PLANNING_SECONDS = 2e-4  # Python's time to plan a round and to learn from it.


@dataclass
class Account:
    balance: float = FIRST_BALANCE
    # Running means of what asking a source gives and takes, for a node that the text reaches.
    tokens: float = FIRST_TOKENS
    rows: float = 1.0
    steps: float = 1.0  # Its time, in one-row steps of the source's drafter.
    count: int = 1

    def allow(self) -> None:
        """Forgives a little, so that a source that has done badly is tried again."""
        self.balance += ALLOWANCE
        self.tokens += PACE * max(FIRST_TOKENS - self.tokens, 0)


class Budget:
    def __init__(
        self, costs: Costs, verifier: Drafter | None = None, insists: bool = False
    ) -> None:
        """The drafts are for `verifier`, or else for the target. Time is counted in its passes.

        If it `insists`, a round's best guess always gets a row. That is for studying a drafter.
        """
        self.costs, self._verifier, self._insists = costs, costs.of(verifier), insists
        self._planning, self._accounts = Account(), defaultdict[str, Account](Account)
        self._recent_tokens, self._recent_passes = FIRST_RATE * FIRST_PASSES, FIRST_PASSES

    def may_plan(self) -> bool:
        """On a tiny model or in a full batch, planning itself may cost more than drafts gain."""
        self._planning.allow()
        return self._insists or self._planning.balance > 0

    def begin(self, length: int, batch_rows: int) -> None:
        """Sets a round's prices, as if every text in the batch would draft as this one does."""
        self._length, self.batch_rows = length, 1 if self.costs.fixed else batch_rows
        self._pass = self._verifier.cost(1, length, self.batch_rows)
        self._rate = max(self._recent_tokens / self._recent_passes, 1)
        self._spent = 0.0  # On this round's steps.
        for account in self._accounts.values():
            account.allow()

    def may_ask(self, source: SteppingSource) -> bool:
        return self._accounts[source.name].balance > 0

    def row_price(self, number: int) -> float:
        """That of the tree's row of this `number`, counted from 1."""
        if self._insists and number == 2:
            return 0
        return self._rate * (self._verifying(number) - self._verifying(number - 1))

    def pays(self, source: SteppingSource, reach: float, known: float, rows: int) -> bool:
        """Whether to ask `source` about a node, in a tree that would then have `rows`.

        `reach` is the node's probability, and `known` that of the best free guess after it.
        Sources mostly agree where they are sure, so a high `known` leaves little to gain.
        """
        account = self._accounts[source.name]
        price = account.rows * self.row_price(rows + round(account.rows))
        price += account.steps * self._rate * self._stepping(source.drafter, 1)
        return reach * (account.tokens - known**2) > price

    def charge(
        self, source: SteppingSource, steps: list[tuple[Drafter, int]], tokens: float, rows: int
    ) -> None:
        """Hears that asking `source` took these `steps` and `rows`, and should give `tokens`."""
        account, cost = self._accounts[source.name], sum(self._stepping(*step) for step in steps)
        self._spent += cost
        account.balance -= cost
        account.count += 1
        pace = max(PACE, 1 / account.count)
        account.tokens += pace * (tokens - account.tokens)
        account.rows += pace * (rows - account.rows)
        account.steps += pace * (cost / self._stepping(source.drafter, 1) - account.steps)

    def end(self, chosen: list[Node]) -> None:
        """Charges a round's rows to the sources that stepped for them."""
        guesses = chosen[1:]
        cost = self._verifying(len(chosen)) - 1 if guesses else 0
        self._recent_tokens *= 1 - PACE
        self._recent_passes = (1 - PACE) * self._recent_passes + self._spent + 1 + cost
        for node in guesses:
            if node.backer:
                self._accounts[node.backer].balance -= cost / len(guesses)
            self._planning.balance += node.probability - cost / len(guesses)
        if self.costs.seconds:
            seconds = self.costs.seconds * self._pass / self.batch_rows
            self._planning.balance -= PLANNING_SECONDS / seconds

    def earn(self, node: Node, token: int) -> None:
        """Hears that `token` followed `node`."""
        if node.children is not None:  # A round with no plan has not counted its pass.
            self._recent_tokens += 1
        if (child := node.find(token)) and child.row is not None and child.backer:
            self._accounts[child.backer].balance += 1

    def _verifying(self, rows: int) -> float:
        return self._verifier.cost(rows, self._length, self.batch_rows) / self._pass

    def _stepping(self, drafter: Drafter, rows: int) -> float:
        return self.costs.of(drafter).cost(rows, self._length, self.batch_rows) / self._pass
