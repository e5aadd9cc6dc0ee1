"""Makes recall's library from the texts of a run."""

import numpy as np
from safetensors.numpy import load_file

from selfspec.drafting.recalled.entries import new_entries
from selfspec.drafting.recalled.library import Library
from selfspec.kernels.cpu.votes import note_likeliest
from selfspec.kernels.rows import chain
from selfspec.loading.target import Facts
from selfspec.training.store import Store

MOST_TOKENS = 400_000  # A library has room for under half of these.


def save_library(store: Store, facts: Facts) -> None:
    """Every tenant may recall it, so the texts must owe nothing to a user's. A larger one stays."""
    texts = list[tuple[np.ndarray, np.ndarray, np.ndarray]]()
    for path in store.shapes:
        if sum(len(tokens) for tokens, *_ in texts) < MOST_TOKENS:
            texts += _texts(load_file(path))
    tokens, entries, reply = map(np.concatenate, zip(*texts, strict=True))
    replies_first = np.argsort(~reply, kind="stable")
    library = Library.of(tokens[replies_first], entries[replies_first])
    if len(library.all) >= len(Library.find(facts).all):
        library.save(facts)


def _texts(shard: dict[str, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each one's tokens, entries and places in a reply, without the beginning that all share."""
    found, start = [], int((shard["tokens"] == shard["tokens"][0]).all(0).argmin())
    for text, tokens in enumerate(shard["tokens"]):
        entries = new_entries(tokens.tolist(), chain(len(tokens)), shard["final"][text])
        note_likeliest(shard["top_logprobs"][text].astype(np.float32), entries)
        entries["next"] = np.take_along_axis(shard["top_ids"][text], entries["next"], 1)
        found.append((tokens[start:], entries[start:], shard["reply"][text, start:]))
    return found
