"""Recall: lookup over all that the model has read and written, ranked by its own states.

Each earlier place of the token votes for what came next there. The strongest voter for a guess
lends it the state that it had, so a chain of guesses needs no pass and no LM head.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from selfspec.drafting.recalled.entries import STATE_COLUMNS, extended, new_entries
from selfspec.drafting.source import Context, Estimates, Source, Verified
from selfspec.drafting.tree import Path
from selfspec.kernels.cpu.votes import GUESS, note_likeliest, prepare, vote
from selfspec.kernels.rows import path as rows_to

MOST_CANDIDATES, MOST_GUESSES = 48, 4


class Ballot(NamedTuple):
    """The guesses at what follows one path."""

    guesses: np.ndarray
    estimates: Estimates  # In the same order.
    history: int  # The tokens that come before any of the guesses.


class Recall(Source):
    name = "lookup"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        prepare()
        self._root, self._history = np.zeros(1, GUESS), 0  # Of the text's newest token.
        self._root["trust"] = 1
        self._tally = np.zeros(MOST_CANDIDATES, GUESS)
        self._ballots: dict[Path, Ballot] = {}

    def observe(self, verified: Verified) -> None:
        tokens, parents, start = verified.tokens, verified.parents, verified.start
        path, following = rows_to(parents, verified.last), self.context.tokens[start + 1 :]
        before = (self._root["before"], self._history) if start else ()
        entries = new_entries(tokens, parents, verified.final, *before)
        logits = verified.logits
        unscored = len(tokens) - len(logits.values)
        note_likeliest(logits.values, scored := entries[unscored:])
        if logits.ids is not None:
            scored["next"] = np.take_along_axis(logits.ids, scored["next"], 1)
        entries["next"][path[: len(following)], 0] = following[: len(path)]
        entries["rejected"] = 1
        entries["rejected"][path] = 0
        entries["shares"][:unscored, 0] = 1

        if not start:
            self._bits = min(verified.final.shape[1], STATE_COLUMNS)
            self._in_text = np.zeros(logits.vocabulary or logits.values.shape[1], bool)
            self._beginning = True
        # Many prompts begin alike, and each would store that beginning again.
        self.context.store.add(self.context.tenant, tokens, entries, once=self._beginning)
        if len(logits.values):
            self._logits, self._beginning = logits.row(verified.last - unscored), False
            self._best_logit = self._logits.item(entries["next"][verified.last, 1])
        self._in_text.put(self.context.tokens[start:], True, mode="clip")
        self._root["before"] = entries["after"][verified.last]
        self._history = extended(int(entries["history"][verified.last]), tokens[verified.last])
        self._ballots.clear()

    def propose(self, path: Path) -> Estimates:
        return self._ballot(path).estimates

    def _ballot(self, path: Path) -> Ballot:
        if path not in self._ballots:
            token, queries, row, history = self.context.tokens[-1], self._root, 0, self._history
            if path:
                token, (queries, estimates, history) = path[-1], self._ballot(path[:-1])
                # Another source's guess borrows the key of our best.
                row = list(estimates).index(token) if token in estimates else 0
            own = self.context.store.entries(self.context.tenant, token)
            guesses = np.zeros(MOST_GUESSES, GUESS)
            count = vote(
                own, self.context.library.entries(token), queries, row, history, self._bits,
                self._logits, self._best_logit, self._in_text, self._tally, guesses,
            )  # fmt: skip
            found = zip(guesses["token"].tolist(), guesses["estimate"].tolist(), strict=True)
            estimates = dict(islice(found, count))
            self._ballots[path] = Ballot(guesses, estimates, extended(history, token))
        return self._ballots[path]
