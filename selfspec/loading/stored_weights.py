"""Weights straight from a checkpoint's safetensors files, with no second copy on disk."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Gives NumPy the bf16 that safetensors asks it for.
import numpy as np
from safetensors import SafetensorError, safe_open

from selfspec.blocks.build import Weights
from selfspec.errors import SelfspecError
from selfspec.kernels.backend import Backend
from selfspec.loading.hub import explain


class Place(NamedTuple):
    file: str
    key: str


class StoredWeights(Weights):
    def __init__(self, places: Mapping[str, Place], backend: Backend) -> None:
        self._places, self._backend = places, backend

    def backend(self, name: str) -> Backend:
        return self._backend

    def read(self, name: str) -> np.ndarray:
        path, key = self._places[name]
        try:
            # An open file is mapped, and all that has been read of it counts as our memory.
            with safe_open(path, "np") as file:
                return file.get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise SelfspecError(f"cannot read {path}: {explain(error)}") from error
