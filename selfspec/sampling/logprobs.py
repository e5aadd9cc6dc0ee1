"""How likely the target found a token, before any penalty, constraint or temperature."""

from typing import NamedTuple

import numpy as np


class Logprob(NamedTuple):
    token: int
    value: float
    top: dict[int, float]  # The likeliest tokens in its place, best first.


def logprob(logits: np.ndarray, token: int, top: int = 0) -> Logprob:
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(values, -min(top, len(values)))[-top:].tolist() if top else []
    best.sort(key=lambda other: (-values[other], other))
    return Logprob(token, float(values[token]), {other: float(values[other]) for other in best})
