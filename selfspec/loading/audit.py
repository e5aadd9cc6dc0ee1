"""The first load of a checkpoint compares our logits with transformers' own."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from selfspec.blocks.model import Model
from selfspec.blocks.weights import Weights
from selfspec.errors import SelfspecError, first_line
from selfspec.host.files import cache_folder
from selfspec.loading.changes import hooks, structure
from selfspec.loading.code_version import SKIP_CHECK, code_version, skips_check
from selfspec.loading.reference import (
    MARGIN,
    logits_in_parts,
    product_dtype,
    product_errors,
    their_logits,
    their_rounding,
)

# Limits on the error's RMS as a share of the logits' spread, by what our products round to.
FULL_PRECISION, HALF_PRECISION = 0.002, 0.1
POSITIONS = 16
SWAPPED = 1  # Positions that may be off because rounding swapped two experts that nearly tie.


class Audit:
    """Takes transformers' logits now, so that its model can be freed before ours is built.

    A pass is remembered for these settings, this code and `facts`, which tell the weights apart
    and say how they will run.
    """

    def __init__(self, module: Any, weights: Weights, experts: bool, *facts: object) -> None:
        key = repr([*facts, structure(module), code_version()])
        self.note = cache_folder() / "checked" / hashlib.sha256(key.encode()).hexdigest()[:32]
        self.hooked, self.family = bool(hooks(module)), module.config.model_type
        self.theirs: Tensor | None = None
        self.spared = SWAPPED if experts else 0
        if skips_check() or (self.note.exists() and not self.hooked):
            return
        logging.getLogger(__name__).info("Checking this checkpoint against transformers, once.")
        count = min(POSITIONS, module.config.get_text_config().max_position_embeddings)
        vocabulary = module.get_output_embeddings().out_features
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(vocabulary, (count,), generator=generator).tolist()
        try:
            self.theirs = their_logits(module, self.tokens)
        except (LookupError, ArithmeticError, TypeError) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise SelfspecError(f"transformers cannot run this configuration ({cause})") from error
        if not self.theirs.isfinite().all():
            raise SelfspecError(
                "the checkpoint gives NaN or infinite logits; its weights or settings are damaged"
            )
        self.product_error = max(product_errors(module, weights), default=0)

    def check(self, parts: Iterable[Model], reload: Callable[[], Any]) -> None:
        """Raises on a mismatch. In a doubtful case it needs transformers' model again.

        `parts` are our model, whole or a layer at a time.
        """
        if (theirs := self.theirs) is None:
            return
        ours, model = logits_in_parts(parts, self.tokens)
        dtype, spread = product_dtype(model), max(float(theirs.std(-1).mean()), 1e-9)
        error = self._rms(ours - theirs) / spread
        limit = FULL_PRECISION if dtype.itemsize > 2 else HALF_PRECISION
        if not error <= limit:  # Some models magnify rounding, in transformers too.
            rounding = their_rounding(reload(), self.tokens, theirs, model)
            limit = max(limit, MARGIN * self._rms(rounding) / spread)
        if not error <= limit:
            cause = (
                "its forward hooks change its output, and we cannot run them; remove them"
                if self.hooked
                else f"the {self.family} adapter misreads this checkpoint. Use "
                "transformers for it, and please report this"
            )
            raise SelfspecError(
                f"our logits differ from transformers' by {error:.2%} of their spread (limit "
                f"{limit:.1%}): {cause}. To load it unchecked, set {SKIP_CHECK}=1"
            )
        if not self.product_error <= FULL_PRECISION:
            raise SelfspecError(
                f"our products with its quantised weights are off by {self.product_error:.1%}; "
                f"please report this. To load it unchecked, set {SKIP_CHECK}=1"
            )
        with suppress(OSError):  # Without a cache folder we check every time.
            self.note.parent.mkdir(parents=True, exist_ok=True)
            self.note.touch()

    def _rms(self, errors: Tensor) -> float:
        squares = errors.square().mean(-1).sort().values
        return float(squares[: len(squares) - self.spared].mean().sqrt())
