"""llama.cpp on many texts at once, as its server runs them, through its C interface."""

import logging
import os
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

import llama_cpp
import numpy as np

BATCH = 2048


class Batch:
    def __init__(
        self, path: Path, threads: int, context: int, texts: int, flash: bool, unified: bool
    ) -> None:
        llama_cpp.llama_backend_init()
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        settings = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), settings)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = context * texts, texts, BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.kv_unified = int(flash), unified
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.batch = llama_cpp.llama_batch_init(BATCH, 0, 1)

    def replies(
        self, prompts: list[list[int]], most: int, ends: Collection[int]
    ) -> list[list[int]]:
        """Greedy. Like ours, it reads the beginning that all the prompts share only once."""
        llama_cpp.llama_memory_clear(self.memory, False)
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        self._run([(0, at, token, False) for at, token in enumerate(prompts[0][:shared])])
        for text in range(1, len(prompts)):
            llama_cpp.llama_memory_seq_cp(self.memory, 0, text, -1, -1)
        rows = [
            (text, at, prompt[at], at == len(prompt) - 1)
            for text, prompt in enumerate(prompts)
            for at in range(shared, len(prompt))
        ]
        replies: list[list[int]] = [[] for _ in prompts]
        while rows:
            chosen, rows = self._run(rows), []
            for text, token in chosen:
                replies[text].append(token)
                if token in ends or len(replies[text]) == most:
                    llama_cpp.llama_memory_seq_rm(self.memory, text, -1, -1)
                else:
                    rows.append((text, len(prompts[text]) + len(replies[text]) - 1, token, True))
        return replies

    def _run(self, rows: list[tuple[int, int, int, bool]]) -> list[tuple[int, int]]:
        """From rows of (text, position, token, scored) to each scored row's text and next token."""
        batch, chosen = self.batch, []
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            batch.n_tokens = len(part)
            for i, row in enumerate(part):
                batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            if status := llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError(f"llama_decode failed with status {status}")
            for i in (i for i, row in enumerate(part) if row[3]):
                logits = llama_cpp.llama_get_logits_ith(self.context, i)
                best = np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()
                chosen.append((part[i][0], int(best)))
        return chosen
