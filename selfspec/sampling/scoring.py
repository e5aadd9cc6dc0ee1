"""Changes a token's score as generation_config.json asks, and as transformers does."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from selfspec.loading.generation_config import Processors
from selfspec.sampling.sampling import penalised


class Scoring:
    """For a text of up to `limit` tokens. `bias` comes before the penalties, `restrict` after."""

    def __init__(
        self, settings: Processors, prompt: Sequence[int], limit: int, ends: Collection[int]
    ) -> None:
        self._settings, self._prompt, self._limit, self._ends = settings, prompt, limit, ends
        ending = [(end,) for end in ends]
        self._bad_words = [words for words in settings.bad_words_ids if words not in ending]
        new = settings.min_new_tokens
        self._shortest = settings.min_length if new is None else len(prompt) + new

    def bias(self, logits: np.ndarray, text: list[int]) -> np.ndarray:
        scores = logits.copy()
        for words, bias in dict(self._settings.sequence_bias).items():
            if _comes_next(words, text):
                scores[_among(scores, words[-1:])] += bias
        if (reward := self._settings.encoder_repetition_penalty) != 1:
            scores = penalised(scores, list(set(self._prompt)), 1 / reward)
        return scores

    def restrict(self, logits: np.ndarray, text: list[int]) -> np.ndarray:
        scores = logits.copy()
        scores[_among(scores, self._banned(text))] = -np.inf
        if forced := self._forced(text):
            scores[:] = -np.inf
            scores[_among(scores, forced)] = 0
        if decay := self._settings.exponential_decay_length_penalty:
            start, factor = decay
            overdue = max(len(text) - len(self._prompt) - start, 0)
            ends = [end for end in _among(scores, self._ends) if np.isfinite(scores[end])]
            with np.errstate(over="ignore"):
                growth = min(np.float64(factor) ** overdue - 1, 1e30)
            scores[ends] += np.abs(scores[ends]) * np.float32(growth)
        scores[_among(scores, self._suppressed(text))] = -np.inf
        return scores

    def _banned(self, text: list[int]) -> list[int]:
        settings = self._settings
        return [
            *_followers(text, text, settings.no_repeat_ngram_size),
            *_followers(self._prompt, text, settings.encoder_no_repeat_ngram_size),
            *(words[-1] for words in self._bad_words if _comes_next(words, text)),
            *(self._ends if len(text) < self._shortest else ()),
        ]

    def _forced(self, text: list[int]) -> Sequence[int]:
        first, last = self._settings.forced_bos_token_id, self._settings.forced_eos_token_id
        if last is not None and len(text) == self._limit - 1:
            return [last] if isinstance(last, int) else last
        return [first] if first is not None and len(text) == 1 else []

    def _suppressed(self, text: list[int]) -> Sequence[int]:
        settings, beginning = self._settings, len(self._prompt)
        if settings.forced_bos_token_id is not None:
            beginning = max(beginning, 2)
        at_first = settings.begin_suppress_tokens if len(text) == beginning else ()
        return settings.suppress_tokens + at_first


def _among(scores: np.ndarray, tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if 0 <= token < len(scores)]


def _comes_next(words: tuple[int, ...], text: list[int]) -> bool:
    """Whether `text` ends with all but the last of them."""
    return len(words) == 1 or tuple(text[1 - len(words) :]) == words[:-1]


def _followers(source: Sequence[int], text: list[int], size: int) -> list[int]:
    """The tokens that would make `text` end in one of the n-grams of `source`."""
    if not 0 < size <= len(source):
        return []
    ngrams = sliding_window_view(source, size)
    matches = (ngrams[:, :-1] == text[len(text) + 1 - size :]).all(1)
    return list(ngrams[matches, -1])
