"""Weights straight from a checkpoint's files, with no second copy on disk."""

import json
import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from selfspec.blocks.weights import Weights
from selfspec.errors import SelfspecError, first_line
from selfspec.kernels.backend import Backend
from selfspec.kernels.bf16 import BF16, widen
from selfspec.kernels.quantized import GGUF_FORMATS, Quantized
from selfspec.kernels.rounded import GROUP

DTYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": BF16}
STEP = 1024  # Outputs to dequantise at once. The `gguf` package holds its result twice.
Shapes = dict[str, tuple[int, ...]]  # Of tensors, by name.


class Stored(Enum):
    """What a file holds in place of a weight."""

    AS_IS, PLUS_ONE, NEGATED_EXP = range(3)


class Swap(NamedTuple):
    """Along `axis`, from `start` on, a file has tiles of [rows, columns, width].

    transformers has them as [columns, rows, width].
    """

    axis: int
    start: int
    rows: int
    columns: int
    width: int

    def order(self, length: int) -> np.ndarray:
        """Where the file has each of transformers' indices."""
        order = np.arange(length)
        tiles = order[self.start :].reshape(-1, self.rows, self.columns, self.width)
        order[self.start :] = tiles.swapaxes(1, 2).flatten()
        return order

    def undo(self, x: np.ndarray) -> np.ndarray:
        return x.take(self.order(x.shape[self.axis]), self.axis)


class Place(NamedTuple):
    """Where a tensor lies. The safetensors library cannot give NumPy one in bf16."""

    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]
    swap: Swap | None = None
    stored: Stored = Stored.AS_IS
    more: tuple[tuple[str, int], ...] = ()  # If it is stored in equal pieces: the others' places.
    lora: "Lora | None" = None

    def read(self) -> np.ndarray:
        if self.lora:
            return self.lora.merged(self._replace(lora=None).read())
        if self.more:
            size = (math.prod(self.shape) // (1 + len(self.more)),)
            pieces = [Place(*at, self.dtype, size) for at in ((self.file, self.offset), *self.more)]
            x = np.empty((len(pieces), *size), DTYPES[self.dtype])
            for piece, row in zip(pieces, x, strict=True):  # Each mapping holds a file open.
                row[:] = piece.read()
            return x.reshape(self.shape)
        x = self._mapped(DTYPES[self.dtype], self.shape)
        x = self.swap.undo(x) if self.swap else x
        if self.stored == Stored.AS_IS:
            return x
        return widen(x) - 1 if self.stored == Stored.PLUS_ONE else np.log(-widen(x))

    def read_blocks(self) -> Quantized:
        """In place of `read`, for a quantised matrix."""
        format, (outputs, inputs) = GGUF_FORMATS[self.dtype], self.shape
        blocks = self._mapped(format.block, (outputs, inputs // format.weights))
        if self.swap and self.swap.axis:
            return Quantized(blocks, format, self.swap.order(inputs).argsort()[::GROUP] // GROUP)
        return Quantized(self.swap.undo(blocks) if self.swap else blocks, format)

    def dequantized(self, rows: Any = ...) -> np.ndarray:
        """By the `gguf` package, and not by our kernels, which are checked against it."""
        import gguf

        blocks = self.read_blocks().blocks[rows].view(np.uint8)
        x = np.empty((*blocks.shape[:-1], self.shape[1]), np.float32)
        source, target = np.atleast_2d(blocks, x)
        for part in (slice(i, i + STEP) for i in range(0, len(source), STEP)):
            target[part] = gguf.dequantize(source[part], gguf.GGMLQuantizationType[self.dtype])
        return x[..., self.swap.order(self.shape[1])] if self.swap and self.swap.axis else x

    def _mapped(self, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        """On its own: what has been read of a mapping counts as our memory."""
        try:
            return np.asarray(np.memmap(self.file, dtype, "c", self.offset, shape))
        except (OSError, ValueError) as error:
            raise SelfspecError(f"cannot read {self.file}: {first_line(error)}") from error


class Lora(NamedTuple):
    """An adapter's update to a matrix: `scale` times b times a."""

    a: Place
    b: Place
    scale: float
    transposed: bool  # Whether the matrix is stored as [inputs, outputs].
    magnitude: Place | None  # DoRA's: the length that each output's weights are then scaled to.

    def merged(self, weight: np.ndarray) -> np.ndarray:
        """In fp32."""
        x = widen(self.b.read()) @ widen(self.a.read())
        x *= self.scale
        x += widen(weight.T if self.transposed else weight)
        if self.magnitude:
            x *= (widen(self.magnitude.read()).ravel() / np.linalg.norm(x, axis=1))[:, None]
        return np.ascontiguousarray(x.T if self.transposed else x)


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

    def is_quantized(self, name: str) -> bool:
        return self._places[name].dtype in GGUF_FORMATS

    def read(self, name: str) -> np.ndarray | Quantized:
        place = self._places[name]
        if not self.is_quantized(name):
            return place.read()
        return place.read_blocks() if self._backend.own_kernels else place.dequantized()
