"""What one text's drafts may spend. Prices are in tokens.

A row or a draft step takes time, in which ordinary rounds would have given some tokens: that is its
price. An account earns tokens, and pays for time. While it is in debt, its owner rests.

Planning has to beat plain decoding, so it pays one token for each pass's worth of time. A stepping
source has to beat the free ones. So it earns only from rows that they would not have had, and pays
what they would have made of its time.
"""

from collections import defaultdict
from dataclasses import dataclass

from selfspec.drafting.drafter import Drafter
from selfspec.drafting.source import SteppingSource
from selfspec.drafting.tree import Node
from selfspec.planning.costs import Costs

PACE = 0.05  # Of running means, which so cover about 20 rounds or steps.
FREE_PACE = 0.2  # Of the free sources' rate, which leaps when a text starts to repeat.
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
        self._free_rate = 1.0  # Tokens for each pass's worth of time, by the free sources alone.
        self._backers: dict[Node | None, str] = {}  # To whom the round's guesses owe their rows.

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
        account.balance -= self._free_rate * cost
        account.count += 1
        pace = max(PACE, 1 / account.count)
        account.tokens += pace * (tokens - account.tokens)
        account.rows += pace * (rows - account.rows)
        account.steps += pace * (cost / self._stepping(source.drafter, 1) - account.steps)

    def end(self, chosen: list[Node]) -> None:
        """Hears which nodes have the round's rows."""
        guesses = chosen[1:]
        cost = self._verifying(len(chosen)) - 1 if guesses else 0
        self._recent_tokens *= 1 - PACE
        self._recent_passes = (1 - PACE) * self._recent_passes + self._spent + 1 + cost
        self._planning.balance += sum(node.probability for node in guesses) - cost
        self._share_out(chosen, cost / max(len(guesses), 1))
        if self.costs.seconds:
            seconds = self.costs.seconds * self._pass / self.batch_rows
            self._planning.balance -= PLANNING_SECONDS / seconds

    def earn(self, node: Node, token: int) -> None:
        """Hears that `token` followed `node`."""
        if node.children is not None:  # A round with no plan has not counted its pass.
            self._recent_tokens += 1
        if backer := self._backers.get(node.find(token)):
            self._accounts[backer].balance += 1

    def _share_out(self, chosen: list[Node], row_cost: float) -> None:
        """Charges each row that the free sources would not have had to the step that led to it."""
        free, self._backers = {chosen[0]: 1.0}, {}
        for node in chosen[1:]:
            parent = node.parent
            assert parent
            if (reach := free.get(parent, 0) * node.unaided) > self._rate * row_cost:
                free[node] = reach
            elif backer := (
                parent.asked if parent.asked in node.sources else self._backers.get(parent)
            ):
                self._backers[node] = backer
                self._accounts[backer].balance -= self._free_rate * row_cost
        rate = max(sum(free.values()) / self._verifying(len(free)), 1)
        self._free_rate += FREE_PACE * (rate - self._free_rate)

    def _verifying(self, rows: int) -> float:
        return self._verifier.cost(rows, self._length, self.batch_rows) / self._pass

    def _stepping(self, drafter: Drafter, rows: int) -> float:
        return self.costs.of(drafter).cost(rows, self._length, self.batch_rows) / self._pass
