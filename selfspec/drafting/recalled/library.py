"""Entries that every text may recall: those of texts that the model wrote from our own openings.

Its file has the `entries`, as `ENTRY` lays them out, and where each token's `starts`. The format's
version is in the file's metadata.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from selfspec.drafting.heads.head_search import keys_for
from selfspec.drafting.recalled.store import MOST_ENTRIES, NO_ENTRIES
from selfspec.errors import first_line
from selfspec.host.files import cache_folder, replacing
from selfspec.kernels.cpu.votes import ENTRY
from selfspec.loading.target import Facts

ABOUT = {"format_version": "1"}
MOST_BYTES = 24 << 20
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Library:
    all: np.ndarray  # Sorted by token.
    starts: list[int]  # Where each token's begin, and then where the last one's end.

    def entries(self, token: int) -> np.ndarray:
        if token + 1 >= len(self.starts):
            return NO_ENTRIES
        return self.all[self.starts[token] : self.starts[token + 1]]

    @classmethod
    def of(cls, tokens: np.ndarray, entries: np.ndarray) -> "Library":
        """The commonest tokens give up entries until the rest fit. The earlier ones stay."""
        order, counts = tokens.argsort(kind="stable"), np.bincount(tokens)
        most = MOST_ENTRIES
        while np.minimum(counts, most).sum() * ENTRY.itemsize > MOST_BYTES:
            most -= 1
        rank = np.arange(len(tokens)) - (counts.cumsum() - counts)[tokens[order]]
        return cls(entries[order[rank < most]], [0, *np.minimum(counts, most).cumsum().tolist()])

    def save(self, facts: Facts) -> None:
        tensors = {"entries": self.all.view(np.uint8), "starts": np.array(self.starts)}
        with replacing(_path(facts.fingerprints[0])) as scratch:
            scratch.write_bytes(save(tensors, ABOUT | {"model": facts.name}))

    @classmethod
    def find(cls, facts: Facts) -> "Library":
        """The model's, or an empty one. Nobody asked for it, so a damaged one is passed over."""
        for path in filter(Path.exists, map(_path, keys_for(facts))):
            try:
                with safe_open(path, "np") as file:
                    if not ABOUT.items() <= (file.metadata() or {}).items():
                        raise ValueError("its format is not version 1")
                    entries, starts = file.get_tensor("entries"), file.get_tensor("starts")
                return cls(entries.view(ENTRY).ravel(), starts.astype(int).ravel().tolist())
            except (OSError, SafetensorError, ValueError) as error:
                log.warning("Passing over %s: %s.", path, first_line(error))
        return EMPTY


EMPTY = Library(NO_ENTRIES, [])


def _path(fingerprint: str) -> Path:
    return cache_folder() / "recall" / f"{fingerprint}.safetensors"
