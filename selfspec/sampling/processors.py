"""Runs the user's own logits processors, which have transformers' signature."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from selfspec.errors import SelfspecError


def process(
    processors: Sequence[Callable[..., Any]], tokens: Sequence[int], logits: np.ndarray
) -> np.ndarray:
    """Each is called with a batch of one: ids of [1, tokens] and scores of [1, vocabulary]."""
    import torch

    ids, scores = torch.tensor([tokens]), torch.tensor(logits)[None]
    for processor in processors:
        scores = processor(ids, scores)
        if not torch.is_tensor(scores) or scores.shape != (1, len(logits)):
            raise SelfspecError("a logits processor must return scores of the shape it was given")
    return scores[0].detach().float().cpu().numpy()
