"""The target: the full model, whose output we must give, with what else a checkpoint tells."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    form: str = ""  # Tells apart files that share a fingerprint. Safetensors have none.


@dataclass(frozen=True)
class Target:
    model: Model
    facts: Facts
    borrowed: bool = False  # Whether a program gave us the model in memory.

    @property
    def fingerprint(self) -> str:
        return self.facts.fingerprints[0]


def shows_progress() -> bool:
    return logging.getLogger("selfspec.progress").isEnabledFor(logging.INFO)


@contextmanager
def progress_bar(name: str, total: int, unit: str) -> Iterator[Callable[[], object]]:
    """Yields the function that advances it. It shows only when the work takes over a second."""
    if not shows_progress():
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(desc=name, total=total, unit=unit, delay=1, leave=False) as bar:
        yield bar.update


def load_model(description: Description, weights: Weights) -> Model:
    blocks = sum(1 for _ in description.branches())
    with progress_bar("Packing weights", blocks, " blocks") as advance:
        return build(description, weights, advance)
