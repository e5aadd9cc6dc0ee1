"""Weights as integers, in the block formats that llama.cpp defines.

In every format a weight is scale * code + minimum. A block holds some of one output's weights:
`fields` numbers in fp16, and `words` of 32 bits with the codes and any smaller scales.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from selfspec.kernels.rounded import GROUP


class Format(NamedTuple):
    number: int  # As ops name it. 0 stands for floats.
    bits: int  # Of a code.
    weights: int
    fields: int
    words: int

    @property
    def size(self) -> int:
        """Of a block, in bytes."""
        return 2 * self.fields + 4 * self.words

    @property
    def groups(self) -> int:
        """Of 32 weights, in a block."""
        return self.weights // GROUP

    @property
    def factor_words(self) -> int:
        """Those with the smaller scales."""
        return self.words - self.groups * self.bits

    @property
    def centred(self) -> bool:
        """Whether it stores no minimum, because its middle code is zero."""
        return self.fields == 1

    @property
    def spans(self) -> int:
        """The number of scales in a group."""
        return 2 if self == GGUF_FORMATS["Q6_K"] else 1

    @property
    def block(self) -> np.dtype:
        """As a file has it."""
        parts = [("fields", "<u2", (self.fields,)), ("words", "<u4", (self.words,))]
        return np.dtype(parts[::-1] if self == GGUF_FORMATS["Q6_K"] else parts)


GGUF_FORMATS = {
    "Q4_0": Format(1, 4, 32, 1, 4),
    "Q4_1": Format(2, 4, 32, 2, 4),
    "Q5_0": Format(3, 5, 32, 1, 5),
    "Q5_1": Format(4, 5, 32, 2, 5),
    "Q8_0": Format(5, 8, 32, 1, 8),
    "Q4_K": Format(6, 4, 256, 2, 35),
    "Q5_K": Format(7, 5, 256, 2, 43),
    "Q6_K": Format(8, 6, 256, 1, 52),
}
# What we round to, by its bits: Q4_1, and its like at 6 and 8 bits, which no file has.
ROUNDED = {4: GGUF_FORMATS["Q4_1"], 6: Format(9, 6, 32, 2, 6), 8: Format(10, 8, 32, 2, 8)}
FORMATS = *GGUF_FORMATS.values(), ROUNDED[6], ROUNDED[8]  # In the order of their numbers.


@dataclass(frozen=True)
class Quantized:
    """A matrix that a file holds in blocks. Like an array, it can be cut by outputs.

    Inputs cannot be moved between blocks. If a file has them in another order, `order` tells which
    group of 32 activations each group of weights takes.
    """

    blocks: np.ndarray  # [outputs, blocks]
    format: Format
    order: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.blocks.shape[1] * self.format.weights

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, outputs: slice) -> "Quantized":
        return replace(self, blocks=self.blocks[outputs])
