"""Speculation behind the interface of plain decoding: ask for logits, then give a token."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from selfspec.blocks.context import Context, Tree
from selfspec.decoding.planner import Planner
from selfspec.decoding.rules import Candidate
from selfspec.decoding.stats import Stats


class Speculator:
    """A round verifies a whole tree at once. While the tokens follow it, their logits are free.

    The caller sees each prefix once and in order, so penalties, stop conditions and stateful
    processors need know nothing of drafts. The text will have at most `limit` tokens.
    """

    def __init__(
        self, context: Context, planner: Planner, prompt: Sequence[int], limit: int
    ) -> None:
        self.context, self.planner, self.limit = context, planner, limit
        self.text = list(prompt)
        self.stats = Stats(num_prompt_tokens=len(prompt))
        self._tree: Tree | None = None
        self._node = 0
        self._drawn: dict[int, Candidate] = {}
        with context.model.lock:
            self._logits: np.ndarray | None = context.prefill(prompt).cpu().numpy()
            planner.start(prompt)

    def peek(self) -> tuple[np.ndarray, list[Candidate]]:
        """The target's logits for the next token, and the draft's candidates for it."""
        if self._logits is None:
            self._logits = self._round()
        tree = self._tree
        candidates = [
            self._drawn.get(child) or Candidate(tree.tokens[child])
            for child in tree.children(self._node)
        ] if tree else []  # fmt: skip
        return self._logits[self._node], candidates

    def push(self, token: int) -> str:
        """Extends the text. Returns the token's origin: accepted, recovered, bonus or plain."""
        self.text.append(token)
        self.planner.push(token)
        if self._tree is None:
            self._logits = None
            return "plain"
        self.stats.num_decoded_tokens += 1
        children = self._tree.children(self._node)
        for child in children:
            if self._tree.tokens[child] == token:
                self._node = child
                self.stats.num_accepted_draft_tokens += 1
                return "accepted"
        self._logits = None
        return "recovered" if children else "bonus" if self._node else "plain"

    def _round(self) -> np.ndarray:
        context, stats = self.context, self.stats
        with context.model.lock:
            began = perf_counter()
            if self._tree:
                context.commit(self._tree, self._node)
            self._tree, self._node = tree, _ = Tree(self.text[-1]), 0
            committed = perf_counter()
            room = min(self.limit - 1, context.model.context) - len(self.text)
            self._drawn = self.planner.plan(tree, self.text, room)
            drafted = perf_counter()
            logits: np.ndarray = context.model.lm_head.scores(context.run(tree)).cpu().numpy()
            verifying = perf_counter() - drafted + committed - began
            self.planner.verified(len(tree), len(self.text), verifying)
        stats.num_spec_steps += 1
        stats.num_draft_tokens += len(tree) - 1
        stats.draft_seconds += drafted - committed
        stats.verify_seconds += verifying
        return logits
