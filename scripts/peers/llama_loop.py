"""llama.cpp through its C interface, which leaves out the cost of the Python binding's loop."""

from collections.abc import Collection, Iterator

import llama_cpp
import numpy as np
from lookup import Lookup

BATCH = 512
TOP_K = 10  # llama.cpp judges a draft model's confidence among this many tokens.


class Context:
    """One model, and the text that its cache holds. A pass takes up to `chunk` rows."""

    def __init__(self, path: str, threads: int, size: int, flash: bool, chunk: int = BATCH) -> None:
        self.llama = llama_cpp.Llama(
            path, n_ctx=size, n_batch=BATCH, n_ubatch=chunk, n_threads=threads,
            n_threads_batch=threads, flash_attn=flash, verbose=False,
        )  # fmt: skip
        self.batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self.text: list[int] = []

    def logits(self, text: list[int], scored: int = 1) -> np.ndarray:
        """After each of the last `scored` tokens. It reads only what its cache lacks."""
        kept = min(len(self.text), len(text) - scored)
        if self.text[:kept] != text[:kept]:
            kept = next(i for i in range(kept) if self.text[i] != text[i])
        context, batch, self.text = self.llama.ctx, self.batch, text.copy()
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, kept, -1)
        for start in range(kept, len(text), BATCH):
            batch.n_tokens = min(BATCH, len(text) - start)
            for i, at in enumerate(range(start, start + batch.n_tokens)):
                batch.token[i], batch.pos[i] = text[at], at
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
                batch.logits[i] = at >= len(text) - scored
            if status := llama_cpp.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode failed with status {status}")
        logits = llama_cpp.llama_get_logits(context)
        return np.ctypeslib.as_array(logits, (scored, self.llama.n_vocab()))


class Loop:
    """Greedy decoding. Guesses come from the `drafter`, or else from lookup."""

    def __init__(self, target: Context, drafter: Context | None) -> None:
        self.target, self.drafter = target, drafter

    def forget(self) -> None:
        for context in filter(None, [self.target, self.drafter]):
            context.text = []

    def tokens(
        self, prompt: list[int], most: int, ends: Collection[int], guesses: int = 0,
        least_match: int = 0, least_probability: float = 0,
    ) -> Iterator[int]:  # fmt: skip
        """A pass checks up to `guesses`, while their match or probability is high enough."""
        text, limit, draft = prompt.copy(), len(prompt) + most, list[int]()
        lookup = Lookup(text) if guesses and not self.drafter else None
        if self.drafter:
            self.drafter.logits(text)  # Now, so that it does not count as decoding.
        while True:
            chosen = self.target.logits(text + draft, 1 + len(draft)).argmax(1).tolist()
            for token, guess in zip(chosen, [*draft, None], strict=True):
                text.append(token)
                yield token
                if token in ends or len(text) == limit:
                    return
                if token != guess:
                    break
            room = min(guesses, limit - len(text) - 1)
            if self.drafter:
                draft = _drafted(self.drafter, text, room, least_probability)
            elif lookup:
                draft = _looked_up(lookup, room, least_match)


def _drafted(drafter: Context, text: list[int], most: int, least_probability: float) -> list[int]:
    draft = list[int]()
    while len(draft) < most:
        (logits,) = drafter.logits(text + draft)
        best, top = int(logits.argmax()), np.partition(logits, -TOP_K)[-TOP_K:]
        if 1 / np.exp(top - logits[best]).sum() < least_probability:
            break
        draft.append(best)
    return draft


def _looked_up(lookup: Lookup, most: int, least_match: int) -> list[int]:
    draft = list[int]()
    while len(draft) < most and (best := lookup.guess((*draft,))) and best[1] >= least_match:
        draft.append(best[0])
    return draft
