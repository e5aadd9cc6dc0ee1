"""The target: the full model, whose output we must give, with what else a checkpoint tells."""

import logging
from dataclasses import dataclass

from selfspec.blocks.build import Weights, build
from selfspec.blocks.model import Model
from selfspec.description import Data, Description


class Facts(Data, frozen=True):
    name: str
    fingerprints: tuple[str, ...]  # See `identity`.
    parameters: int
    sampling: dict[str, int | float]  # Only what the checkpoint sets.
    ends: tuple[int, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Target:
    model: Model
    facts: Facts

    @property
    def fingerprint(self) -> str:
        return self.facts.fingerprints[0]


def shows_progress() -> bool:
    return logging.getLogger("selfspec.progress").isEnabledFor(logging.INFO)


def load_model(description: Description, weights: Weights) -> Model:
    """A load that takes over a second shows a bar."""
    if not shows_progress():
        return build(description, weights)
    from tqdm import tqdm

    blocks = sum(1 for _ in description.branches())
    with tqdm(desc="Packing weights", total=blocks, unit=" blocks", delay=1, leave=False) as bar:
        return build(description, weights, bar.update)
