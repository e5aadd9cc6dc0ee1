"""The target: the full model, whose output we must give, with what else a checkpoint tells."""

import hashlib
import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from selfspec import description as spec
from selfspec.blocks.build import build, build_prediction
from selfspec.blocks.model import Model, PredictionLayer
from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.blocks.weights import Weights
from selfspec.description import Data, Description
from selfspec.errors import SelfspecError
from selfspec.host.progress import progress_bar
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.loading.generation_config import Decoding
from selfspec.loading.stored_weights import Place, StoredWeights
from selfspec.precision import FULL, Precision


class Facts(Data, frozen=True):
    name: str
    fingerprints: tuple[str, ...]  # See `identity`.
    parameters: int
    sampling: dict[str, int | float]  # Only what the checkpoint sets.
    ends: tuple[int, ...]
    decoding: Decoding
    warnings: tuple[str, ...]
    loose_fingerprint: str
    form: str = ""  # How its weights were converted, adapted or quantised, if they were.

    def at(self, precision: Precision) -> "Facts":
        """A coarser model has a fingerprint of its own, and those of its source after that."""
        if precision == FULL:
            return self
        own = hashlib.sha256(f"{self.fingerprints[0]} {precision.words}".encode()).hexdigest()[:32]
        warning = f"The output is that of the model with {precision.words}, not the original's."
        return replace(
            self,
            fingerprints=(own, *self.fingerprints),
            warnings=(*self.warnings, warning),
            form=f"{self.form} {precision.quantize or ''}".strip(),
        )


class StoredPrediction(Data, frozen=True):
    layer: spec.PredictionLayer
    places: dict[str, Place]


@dataclass(frozen=True)
class Target:
    model: Model
    facts: Facts
    borrowed: bool = False  # Whether a program gave us the model in memory.
    precision: Precision = FULL
    copies: dict[int, RoundedCopy] = field(default_factory=dict, init=False)  # By bits, once made.
    prediction: PredictionLayer | None = None

    @property
    def fingerprint(self) -> str:
        return self.facts.fingerprints[0]

    def with_prediction(self, stored: StoredPrediction | None) -> "Target":
        """On a CPU the layer is rounded, to no more bits than the model has."""
        if not stored:
            return self
        model, bits = self.model, None
        if isinstance(model.backend, CpuBackend):
            bits = 8 if model.bits >= 8 else 4
        weights = StoredWeights(stored.places, model.backend)
        layer = build_prediction(stored.layer, weights, bits, self.precision.half_cache)
        return Target(model, self.facts, self.borrowed, self.precision, layer)


def load_target(
    description: Description, weights: Weights, facts: Facts, precision: Precision,
    borrowed: bool = False,
) -> Target:  # fmt: skip
    for name in (x.weight for linear in description.linears() for x in linear.slices):
        precision.check_kernels(weights.backend(name).own_kernels)
        if precision.quantize and weights.is_quantized(name):
            raise SelfspecError("this file is quantised already, so leave quantize out")
    if (device := weights.backend(description.lm_head.slices[0].weight).device) != "cpu":
        logging.getLogger(__name__).warning(
            "On %s, selfspec's speed has not been measured.", device
        )
    with progress_bar("Packing weights", len(description.layers), " layers") as advance:
        model = build(description, weights, precision, advance)
    return Target(model, facts.at(precision), borrowed, precision)
