"""llama.cpp through its C interface, which leaves out the cost of the Python binding's loop."""

from collections.abc import Collection, Iterator
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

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
        longest_match: int = 0,
    ) -> Iterator[int]:  # fmt: skip
        """Greedy decoding, with up to `guesses` looked-up tokens in each pass."""
        cached, self.prompt = len(prompt) - 1 if prompt == self.prompt else 0, prompt
        for start in range(cached, len(prompt), BATCH):
            chosen = self._run(prompt[start : start + BATCH], start, scored=1)
        text, draft, limit = list(prompt), list[int](), len(prompt) + most
        lookup = LlamaPromptLookupDecoding(longest_match, guesses)
        while True:
            for token, guess in zip(chosen, [*draft, None], strict=True):
                text.append(token)
                yield token
                if token in ends or len(text) == limit:
                    return
                if token != guess:
                    break
            if guesses:
                draft = lookup(np.array(text, np.intc))[: limit - len(text) - 1].tolist()
            chosen = self._run([text[-1], *draft], len(text) - 1, scored=1 + len(draft))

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
