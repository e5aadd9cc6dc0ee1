"""Keeps a grammar from pushing a model into a tool call.

Where a reply must be a call or JSON, a model that wants to write prose finds both unlikely. If it
then took the likelier, it might call the same tool for ever.
"""

from collections.abc import Sequence

import numpy as np


def at_own_odds(openers: Sequence[int], scores: np.ndarray, masked: np.ndarray) -> np.ndarray:
    """`masked`, with the tokens that open a call only as likely as they are in `scores`."""
    allowed, free = (_log_sum(np.delete(x, openers)) for x in (masked, scores))
    if allowed == -np.inf:
        return masked
    shifted = masked.copy()
    shifted[list(openers)] += allowed - free
    return shifted


def _log_sum(scores: np.ndarray) -> float:
    top = float(scores.max())
    return top if top == -np.inf else top + float(np.log(np.exp(scores - top).sum()))
