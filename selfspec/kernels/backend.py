"""What a device must offer to run a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from selfspec.host.system import free_memory
from selfspec.kernels.ops import Buffer, MatMul, Op
from selfspec.kernels.quantized import FORMATS, ROUNDED
from selfspec.kernels.rows import MAX_ROWS, Array, Batch

Program = Callable[[Batch], None]
ALIGNMENT = 32  # A backend may keep outputs, or positions, in groups whose size divides this.


@dataclass(eq=False)
class Matrix:
    """A linear layer in a backend's layout: y = (x @ weight.T) * scale + bias."""

    packed: Array
    outputs: int
    inputs: int
    scale: Array | None = None
    bias: Array | None = None
    format: int = 0  # If it holds integers. Their own scales are then inside `packed`.
    order: Array | None = None  # As in `Quantized`.
    note: Any = field(default=None, init=False)  # A backend's own.

    def matmul(self, x: Buffer, out: Buffer, add: bool = False) -> MatMul:
        if (x.shape[1], out.shape[1]) != (self.inputs, self.outputs):
            raise ValueError(f"{x.shape} to {out.shape} by a {self.outputs}x{self.inputs} matrix")
        return MatMul(x, out, self.packed, self.scale, self.bias, add, self.format, self.order)


class Stack(tuple[Matrix, ...]):
    """A packed weight whose outputs are in several formats, as q, k and v often are in a file."""

    @property
    def nbytes(self) -> int:
        return sum(x.packed.nbytes for x in self)


class Backend(ABC):
    """Its arrays are of its own kind. Whatever it hands back to be read is NumPy's."""

    device: str  # As torch names it.
    precision: str  # The dtype that its products round to.
    threads = 0  # Its own, if it has any.
    chunk = MAX_ROWS  # The most rows of one text that it takes in a call.
    # Whether the kernels are our own. They multiply integer weights, and are row-invariant.
    own_kernels = True
    graphs = False  # Whether it replays its programs, and so wants them in fixed buffers.

    def __init__(self) -> None:
        self._scratch: dict[tuple[str, int, int], Buffer] = {}

    @property
    def kind(self) -> str:
        """Backends of one kind and precision round alike."""
        return self.device.partition(":")[0] + (" in Triton" if self.graphs else "")

    def pack(self, parts: Sequence[Array], lasting: bool = True) -> Matrix:
        """Joins matrices of [outputs, inputs] into one, and loses nothing.

        For our own kernels, a part may be `Quantized`.
        """
        runs = groupby(parts, lambda x: getattr(x, "format", None))
        stack = Stack(self._pack(list(run), lasting) for _, run in runs)
        return stack[0] if len(stack) == 1 else Matrix(stack, sum(map(len, parts)), stack[0].inputs)

    def round(
        self, matrix: Matrix, bits: int, importance: Array | None = None,
        stretch: Array | None = None,
    ) -> Matrix:  # fmt: skip
        """A copy in integers, as `rounded` describes. What has no more bits is not copied.

        In a copy, each input's weights are first multiplied by its `stretch`.
        """
        if isinstance(matrix.packed, Stack):
            assert stretch is None, "a part that is not copied would not be stretched"
            parts = Stack(self.round(x, bits, importance) for x in matrix.packed)
            return replace(matrix, packed=parts)
        if matrix.format and FORMATS[matrix.format - 1].bits <= bits:
            return matrix
        packed = self._round(matrix, bits, importance, stretch)
        return replace(matrix, packed=packed, format=ROUNDED[bits].number)

    @abstractmethod
    def _pack(self, parts: Sequence[Array], lasting: bool) -> Matrix:
        """`pack`, for parts that are all floats, or all in one format."""

    @abstractmethod
    def _round(
        self, matrix: Matrix, bits: int, importance: Array | None, stretch: Array | None
    ) -> Array:
        """The packed weight of a copy that `round` has to make."""

    @abstractmethod
    def pack_draft(self, weight: np.ndarray, bits: int) -> Matrix:
        """As `pack`, but free to round to `bits`: only drafts will use it."""

    @abstractmethod
    def unpack(self, matrix: Matrix, outputs: Sequence[int]) -> np.ndarray:
        """Those rows of the weight that was packed, in fp32, and without `scale`."""

    @abstractmethod
    def cache(
        self, heads: int, key: int, value: int, capacity: int, half: bool = False
    ) -> tuple[Array, Array]:
        """Zeroed keys and values. A smaller cache is the leading corner of a larger one.

        If `half`, they are in fp16.
        """

    @abstractmethod
    def cache_from(self, keys: Array, values: Array, start: int) -> tuple[Array, Array]:
        """Views of a cache without its first positions. `start` is a multiple of ALIGNMENT."""

    @abstractmethod
    def compile(self, steps: Sequence[Op]) -> Program:
        """A function that runs `steps` in order, on a batch that fits one call."""

    @abstractmethod
    def multiply(self, matrix: Matrix, x: Array) -> np.ndarray:
        """One product on its own, for any number of rows."""

    @abstractmethod
    def zeros(self, *shape: int) -> Array:
        """In fp32."""

    @abstractmethod
    def indices(self, *shape: int) -> Array:
        """Zeros in int64."""

    @abstractmethod
    def vector(self, values: Array) -> Array:
        """A private fp32 copy of a small array, NumPy's or its own."""

    @abstractmethod
    def host(self, x: Array) -> np.ndarray:
        """A copy in main memory."""

    def fetch(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """`host` for each. A device may then need only one wait."""
        return [self.host(x) for x in arrays]

    def use_threads(self, threads: int | None) -> None:  # noqa: B027
        """None means the default. It does nothing where torch's own setting rules."""

    def free_bytes(self) -> int:
        return free_memory()

    def buffer(self, width: int, rows: int = 0) -> Buffer:
        # Rows a multiple of 4 KiB apart would all compete for one set of the L1 cache.
        return self.zeros(rows or self.chunk, 16 * (-(-width // 16) | 1))[:, :width]

    def scratch(self, name: str, width: int, each: int = 1) -> Buffer:
        """A buffer that all layers share, with `each` rows for every row of a call."""
        if (name, width, each) not in self._scratch:
            self._scratch[name, width, each] = self.buffer(width, each * self.chunk)
        return self._scratch[name, width, each]
