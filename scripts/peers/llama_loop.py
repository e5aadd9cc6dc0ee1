"""llama.cpp through its C interface, which leaves out the cost of the Python binding's loop."""

from collections.abc import Collection, Iterator
from pathlib import Path

import llama_cpp
import numpy as np

from selfspec.drafting.lookup import Lookup

BATCH = 512


class Loop:
    def __init__(self, path: Path, threads: int, context: int, flash: bool) -> None:
        self.llama = llama_cpp.Llama(
            str(path), n_ctx=context, n_batch=BATCH, n_threads=threads, n_threads_batch=threads,
            flash_attn=flash, verbose=False,
        )  # fmt: skip
        self.batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self.prompt: list[int] = []  # The beginning of what the cache holds.

    def forget(self) -> None:
        self.prompt = []

    def tokens(
        self, prompt: list[int], most: int, ends: Collection[int], guesses: int = 0,
        least_match: int = 0,
    ) -> Iterator[int]:  # fmt: skip
        """Greedy decoding. After a match of `least_match` tokens, a pass checks `guesses` more."""
        cached, self.prompt = len(prompt) - 1 if prompt == self.prompt else 0, prompt
        for start in range(cached, len(prompt), BATCH):
            chosen = self._run(prompt[start : start + BATCH], start, scored=1)
        length, limit, draft = len(prompt), len(prompt) + most, list[int]()
        lookup = Lookup(text := prompt.copy() if guesses else [])
        while True:
            for token, guess in zip(chosen, [*draft, None], strict=True):
                length += 1
                yield token
                if token in ends or length == limit:
                    return
                if guesses:
                    text.append(token)
                    lookup.update()
                if token != guess:
                    break
            draft = _guess(lookup, min(guesses, limit - length - 1), least_match)
            chosen = self._run([token, *draft], length - 1, scored=1 + len(draft))

    def _run(self, tokens: list[int], position: int, scored: int) -> list[int]:
        """Puts `tokens` at `position`, and returns the likeliest token after the last `scored`."""
        context, batch, first = self.llama.ctx, self.batch, len(tokens) - scored
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, position, -1)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position + i, i >= first
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        logits = llama_cpp.llama_get_logits(context)
        return list(
            np.ctypeslib.as_array(logits, (scored, self.llama.n_vocab())).argmax(1).tolist()
        )


def _guess(lookup: Lookup, most: int, least_match: int) -> list[int]:
    draft, matches = list[int](), lookup.matches
    while len(draft) < most and (best := lookup.guesses(matches)) and best[0][1] >= least_match:
        draft.append(best[0][0])
        matches = lookup.extend(matches, draft[-1])
    return draft
