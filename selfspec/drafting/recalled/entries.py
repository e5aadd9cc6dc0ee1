"""From rows that the model has run to recall's entries."""

from collections.abc import Sequence

import numpy as np

from selfspec.kernels.cpu.votes import ENTRY, KEY_WORDS

STATE_COLUMNS = 64 * KEY_WORDS  # Of a final state, those whose signs make its key.


def new_entries(
    tokens: Sequence[int], parents: Sequence[int], final: np.ndarray, before: np.ndarray | int = 0,
    history: int = 0,
) -> np.ndarray:  # fmt: skip
    """Entries with no next tokens yet, for a tree of rows. Its root has `before` and `history`."""
    entries, histories = np.zeros(len(tokens), ENTRY), [history]
    for parent in parents[1:]:
        histories.append(extended(histories[parent], tokens[parent]))
    signs = np.zeros((len(tokens), STATE_COLUMNS), bool)
    np.greater(final[:, :STATE_COLUMNS], 0, out=signs[:, : final.shape[1]])
    keys = np.packbits(signs).view("<u8").reshape(-1, KEY_WORDS)
    earlier = keys[parents]
    earlier[0] = before
    entries["before"], entries["after"], entries["history"] = earlier, keys, histories
    return entries


def extended(history: int, token: int) -> int:
    """A history is a byte for each of the last seven tokens. A false match costs only speed."""
    return (history << 8 | token % 251 + 1) & (1 << 56) - 1
