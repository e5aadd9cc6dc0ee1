"""Recall's inner loops, which run on the host whatever the backend. See `drafting.recall`.

The constants were fitted to SmolLM2-360M's and 1.7B's replies to prompts of our own, so that an
estimate is the chance that the guess is right.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from selfspec.kernels.cpu.compiling import entry_point
from selfspec.kernels.cpu.llvm import instruction
from selfspec.kernels.cpu.primitives import OPTIONS, kernel

KEY_WORDS = 8  # A key is the signs of a final state's first 512 columns. More add nothing.
NEXT = 4
# One position of a text. The entries of one token lie together, so they do not hold it.
ENTRY = np.dtype(
    [
        ("before", "<u8", KEY_WORDS),  # The key of the position before.
        ("after", "<u8", KEY_WORDS),  # Its own.
        ("history", "<i8"),  # A byte for each token before it, the latest lowest.
        ("next", "<i4", NEXT),  # The token that came next, and then the model's likeliest.
        ("shares", "<f4", NEXT),  # Of its vote.
        ("rejected", "<i8"),
    ]
)
# A token that has not been through the model, and so has only a key from before it.
GUESS = np.dtype(
    [
        ("token", "<i8"),
        ("estimate", "<f8"),
        ("before", "<u8", KEY_WORDS),  # Its strongest voter's `after`.
        ("trust", "<f8"),  # In that key. It is 1 for the text's own.
        ("strongest", "<f8"),  # That voter's vote.
    ]
)

SHARPNESS, EVEN_SIMILARITY = 12.0, 0.4  # An entry's vote grows with the likeness of its key.
MATCH_POWER = 1.8  # And with the number of tokens that match.
NEGLIGIBLE = 7.0  # A vote whose logarithm is this far below the best is not counted.
TOPIC = 0.12  # The last logits still tell a little of the tokens after next.
IN_TEXT = 2.5  # A token that the text has used is this much likelier.
NONE_OF_THESE = 0.55
LEAST_TRUST = 0.4  # In a borrowed key. It grows to 1 with the sameness of the lender.
LEAST, SUREST = 0.03, 0.99  # A less likely guess is almost never worth a row.
BLOCK = 64  # Logits that are looked over at once.
_MATCH_BONUS = MATCH_POWER * np.log(np.arange(1, 9))


def _entry_point(function: Callable[..., Any]) -> Any:
    return entry_point(function, **OPTIONS)


@instruction(types.int64(types.uint64))
def _ones(builder: Any, x: Any) -> Any:
    return builder.ctpop(x)


@kernel
def _similarity(entry: Any, query: Any, bits: int) -> float:
    """The cosine of two vectors of signs, less what the query's doubt takes."""
    different = 0
    for word in range(KEY_WORDS):
        different += _ones(entry.before[word] ^ query.before[word])
    return float((1 - 2 * different / bits) * query.trust)


@kernel
def _log_vote(entry: Any, query: Any, history: int, bits: int) -> float:
    different = entry.history ^ history | 1 << 56
    matching = _ones((different - 1) & ~different) // 8
    likeness = _similarity(entry, query, bits) - EVEN_SIMILARITY
    return float(SHARPNESS * likeness + _MATCH_BONUS[matching])


@kernel
def _count(entry: Any, vote: float, sameness: float, tally: Any, count: int, size: int) -> int:
    """Adds an entry's vote to the first `count` of `tally`, and returns how many there are now.

    With the very same state, a `sameness` of 1, only the token that came next has a chance.
    """
    for rank in range(NEXT):
        token, place = entry.next[rank], 0
        part = vote * entry.shares[rank] * (1 - sameness if rank else 1 + sameness)
        while place < count and tally[place].token != token:
            place += 1
        if place == len(tally) or not (part > 0 and 0 <= token < size):
            continue
        guess = tally[place]
        if place == count:
            guess.token, guess.estimate, guess.strongest, count = token, 0, 0, count + 1
        guess.estimate += part
        if part > guess.strongest:
            guess.strongest, guess.trust = part, LEAST_TRUST + (1 - LEAST_TRUST) * sameness
            for word in range(KEY_WORDS):
                guess.before[word] = entry.after[word]
    return count


@kernel
def _choose(tally: Any, scale: float, guesses: Any) -> int:
    """Moves the best to `guesses`, and returns how many are likely enough."""
    for rank in range(len(guesses)):
        best, most = -1, LEAST / scale
        for place in range(len(tally)):
            if tally[place].estimate > most:
                best, most = place, tally[place].estimate
        if best < 0:
            return rank
        guesses[rank] = tally[best]
        guesses[rank].estimate, tally[best].estimate = most * scale, 0
    return len(guesses)


@_entry_point
def vote(
    own: Any, shared: Any, queries: Any, row: int, history: int, bits: int, logits: Any,
    best_logit: float, in_text: Any, tally: Any, guesses: Any,
) -> int:  # fmt: skip
    """Has the entries `own` and `shared` guess what follows `queries[row]`.

    It counts in `tally`, puts the best in `guesses`, and returns how many those are.
    """
    query, best, count = queries[row], -math.inf, 0
    for entries in own, shared:
        for entry in entries:
            best = max(best, _log_vote(entry, query, history, bits))
    for entries in own, shared:
        for index in range(len(entries) - 1, -1, -1):  # Among equals, the latest lends its key.
            entry = entries[index]
            weight = _log_vote(entry, query, history, bits)
            if weight > best - NEGLIGIBLE:
                sameness = max(_similarity(entry, query, bits), 0.0) ** 3
                count = _count(entry, math.exp(weight), sameness, tally, count, len(logits))
    total = NONE_OF_THESE
    for guess in tally[:count]:
        topic = math.exp(TOPIC * (logits[guess.token] - best_logit))
        used = IN_TEXT if in_text[guess.token] else 1.0
        guess.estimate = math.sqrt(guess.estimate) * topic * used
        total += guess.estimate
    return _choose(tally[:count], SUREST / total, guesses)


@_entry_point
def note_likeliest(logits: Any, entries: Any) -> None:
    """Gives each entry the best tokens of its row of logits, as if the first of them came next."""
    for row in range(len(logits)):
        tokens, values = entries[row].next, entries[row].shares
        values[:] = -math.inf
        for start in range(0, logits.shape[1], BLOCK):
            block, least, higher = logits[row, start : start + BLOCK], values[NEXT - 1], 0
            for index in range(len(block)):  # This loop vectorises, and few blocks go further.
                higher += block[index] > least
            for index in range(len(block) if higher else 0):
                place = NEXT
                while place > 1 and block[index] > values[place - 1]:
                    place -= 1
                    if place < NEXT - 1:
                        tokens[place + 1], values[place + 1] = tokens[place], values[place]
                    tokens[place], values[place] = start + index, block[index]
        best, total = values[1], 0.0
        for rank in range(1, NEXT):
            values[rank] = math.exp(values[rank] - best)
            total += values[rank]
        for rank in range(1, NEXT):
            values[rank] *= 0.5 / total
        tokens[0], values[0] = tokens[1], 0.5 if math.isfinite(best) else 0


@cache
def prepare() -> None:
    """Compiles both, or loads them from disk, so that no round is timed with that."""
    entries, guesses, logits = np.zeros(1, ENTRY), np.zeros(1, GUESS), np.zeros((1, 1), np.float32)
    note_likeliest(logits, entries)
    vote(entries, entries, guesses, 0, 0, 1, logits[0], 0.0, np.zeros(1, bool), guesses, guesses)
