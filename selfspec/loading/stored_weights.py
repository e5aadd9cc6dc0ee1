"""Weights straight from a checkpoint's safetensors files, with no second copy on disk."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from selfspec.blocks.build import Weights
from selfspec.errors import SelfspecError, first_line
from selfspec.kernels.backend import Backend
from selfspec.kernels.bf16 import BF16

DTYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": BF16}


class Place(NamedTuple):
    """Where a tensor lies. The safetensors library cannot give NumPy one in bf16."""

    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        """Mapped, and on its own: what has been read of a mapping counts as our memory."""
        try:
            mapped = np.memmap(self.file, DTYPES[self.dtype], "c", self.offset, self.shape)
        except (OSError, ValueError) as error:
            raise SelfspecError(f"cannot read {self.file}: {first_line(error)}") from error
        return np.asarray(mapped)


def places_in(path: str) -> dict[str, Place]:
    """The float tensors of a file that the safetensors library has found to be sound."""
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        key: Place(path, start + x["data_offsets"][0], x["dtype"], tuple(x["shape"]))
        for key, x in header.items()
        if key != "__metadata__" and x["dtype"] in DTYPES
    }


class StoredWeights(Weights):
    def __init__(self, places: Mapping[str, Place], backend: Backend) -> None:
        self._places, self._backend = places, backend

    def backend(self, name: str) -> Backend:
        return self._backend

    def read(self, name: str) -> np.ndarray:
        return self._places[name].read()
