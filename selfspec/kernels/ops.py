"""The instruction set that the backends implement.

An op reads and writes three kinds of array:

- A `Buffer` holds fp32 activations, [rows, width] or some columns of that. It has the rows of
  every text in the batch, so one `MatMul` reads its weights once for them all.
- A `Slot` names an array in the memory of a text. An op that has one, or that needs positions, is
  a `PerText` op: it runs for each text in turn, on that text's rows and memory.
- Any other `Array` is a weight.

A slot marked *pending* has a row for each provisional row of its text. A *history* has a row for
each committed position, and after those one for each provisional row. `Keep...` ops commit the
path that ends at the text's last row. A cache that `slides` lacks the text's `dropped` positions.

Experts work on *picks*: a row has one for each expert that it takes. `Pick` sorts them by expert,
and an op with `each` above 1 runs on buffers that have that many picks in place of every row.
"""

import math
from dataclasses import dataclass, fields
from typing import Annotated, get_args

from selfspec.kernels.rows import Array, Memory

Buffer = Annotated[Array, "activations"]


@dataclass(frozen=True)
class Slot:
    """The array called `name` in a text's memory, or its columns from `start` to `stop`."""

    name: str
    start: int = 0
    stop: int | None = None

    def columns(self, start: int, stop: int) -> "Slot":
        return Slot(self.name, start, stop)

    def of(self, memory: Memory) -> Array:
        array = memory[self.name]
        return array if self.stop is None else array[:, self.start : self.stop]


class PerText:
    """It sees each `Buffer` from the text's first row on."""


@dataclass
class Embed(PerText):
    """out = the packed `weight`'s row for each token, times `factor`.

    If `by_position`, the row for each position is added to `out` instead.
    """

    out: Buffer
    weight: Array
    factor: float
    by_position: bool = False
    format: int = 0


@dataclass
class Write(PerText):
    """Saves the rows of `x` in the history `out`."""

    x: Buffer
    out: Slot


@dataclass
class Read(PerText):
    """Fetches the rows from the history `x`; if `late`, their parents (zero before the text)."""

    x: Slot
    out: Buffer
    late: bool = False


@dataclass
class KeepRows(PerText):
    x: Slot  # A history.


@dataclass
class Norm:
    """RMS norm over each `group` of columns; layer norm if `centre`. Added to `out` if `add`."""

    x: Buffer
    out: Buffer
    weight: Array
    bias: Array | None
    eps: float
    group: int
    centre: bool = False
    add: bool = False


@dataclass
class Scale:
    """Multiplies `out` by `factor`."""

    out: Buffer
    factor: float


@dataclass
class Clear:
    out: Buffer


@dataclass
class MatMul:
    """out = (x @ weight.T) * scale + bias, added to `out` if `add`. `weight` is packed.

    If it has a `format`, then x is rounded too: see `rounded`. `order` is that of `Quantized`.
    With `groups` from `Pick`, `weight` has an equal part for each expert, for that expert's picks.
    """

    x: Buffer
    out: Buffer
    weight: Array
    scale: Array | None
    bias: Array | None
    add: bool
    format: int = 0
    order: Array | None = None
    groups: Array | None = None
    each: int = 1


@dataclass
class Pick:
    """Picks each row's experts by their scores in `x`, which it may spoil.

    It fills `order`, [rows, picks], with each pick's place among the sorted ones, and `times` with
    its share in the sum: see `description.Experts`. `groups`, [experts, 3], then tells in the
    backend's own way which places each expert has.
    """

    x: Buffer
    order: Array
    times: Buffer
    groups: Array
    scale: Array  # For each expert.
    normalise: bool


@dataclass
class Scatter:
    """Copies each row of `x` to the places of its picks."""

    x: Buffer
    out: Buffer
    order: Array


@dataclass
class Combine:
    """Adds to each row of `out` its picks in `x`, the best first, each times its share."""

    x: Buffer
    out: Buffer
    order: Array
    times: Buffer


@dataclass
class Pack:
    """Fills the panels `out` with the rows of `weight`. Only the CPU's backend needs it."""

    weight: Array
    format: int
    out: Array


@dataclass
class Round:
    """Fills `out` with the packed `weight`, rounded to `bits`. Only the CPU's backend needs it."""

    weight: Array
    format: int
    inputs: int
    out: Array
    bits: int
    importance: Array | None
    stretch: Array | None


@dataclass
class Quantize:
    """Rounds `x`, in a backend's own layout. `lowered` puts one before an integer MatMul."""

    x: Buffer
    out: Buffer
    order: Array | None = None
    each: int = 1


@dataclass
class Activate:
    """out = activation(x) * times, added to `out` if `add`. One column of x serves for all."""

    x: Buffer
    out: Buffer
    activation: int
    times: Buffer | None = None
    add: bool = False
    each: int = 1


@dataclass
class Cap:
    """out = cap * tanh(out / cap). Only a backend with `graphs` needs it."""

    out: Buffer
    cap: float


@dataclass
class Shortlist:
    """Deals the columns of `x` into piles in turn, and keeps the largest of each pile, or a NaN.

    `out` gets [those values | their columns], and of equal values the first. Only a backend with
    `graphs` needs it.
    """

    x: Buffer
    out: Buffer


@dataclass
class Angles(PerText):
    """out = [cos | sin] of each row's position times `frequencies`, scaled by `factor`."""

    out: Buffer
    frequencies: Array
    factor: float
    long: Array | None = None  # The frequencies for a text that is `long`.


@dataclass
class Rotate:
    """RoPE in place, on as much of each `group` of columns as `angles` is wide."""

    x: Buffer
    angles: Buffer
    group: int


@dataclass
class Store(PerText):
    """Writes the rows' keys and values to the cache, after the committed positions."""

    k: Buffer
    v: Buffer
    keys: Slot
    values: Slot
    heads: int
    slides: bool = False


@dataclass
class Attend(PerText):
    """Each row attends to the committed text, its ancestors and itself.

    `heads` counts key heads. A `window` above 0 keeps only that many positions. `sink` is the
    score of one more key, whose value is zero. See `description.Attention` for `growth`.
    """

    q: Buffer
    out: Buffer
    keys: Slot
    values: Slot
    heads: int
    group: int  # Query heads for each key head.
    factor: float
    window: int = 0
    sink: float = -math.inf
    slides: bool = False
    growth: float = 0.0
    period: int = 0
    half: bool = False  # Whether the cache is in fp16.


@dataclass
class KeepCache(PerText):
    keys: Slot
    values: Slot
    heads: int
    slides: bool = False


@dataclass
class Copy(PerText):
    """Saves the rows of `x` in the pending slot `out`."""

    x: Buffer
    out: Slot


@dataclass
class Convolve(PerText):
    """Causal convolution of each column. `x` is pending; `weight` is [taps, width].

    `state` holds the last taps - 1 committed inputs, oldest first.
    """

    x: Slot
    out: Buffer
    state: Slot
    weight: Array
    bias: Array | None


@dataclass
class KeepWindow(PerText):
    x: Slot
    state: Slot


@dataclass
class Recurrence(PerText):
    """A matrix S of [key width, value width] for each head, which a row updates in three steps.

        dt = clamp(softplus(step + bias), least, most);  S *= exp(dt * rate)
        u = dt * v                               Mamba-2
        u = sigmoid(beta) * (v - k @ S)          gated DeltaNet, if `beta` is given
        S += outer(k, u)

    `k`, `v`, `step` and `beta` are pending. Each `group` of heads shares its keys and queries.
    `state` is the committed [heads, key width, value width].
    """

    k: Slot
    v: Slot
    step: Slot
    beta: Slot | None
    bias: Array
    rate: Array
    least: float
    most: float
    state: Slot
    heads: int
    group: int


@dataclass
class Scan(Recurrence):
    """out = q @ S + skip * v, with S as it stands after the row. `state` does not change."""

    q: Buffer
    out: Buffer
    skip: Array | None


@dataclass
class KeepScan(Recurrence):
    """Replays the accepted rows into `state`."""


Op = (
    Embed | Write | Read | KeepRows | Norm | MatMul | Activate | Angles | Rotate | Store | Attend
    | KeepCache | Copy | Convolve | KeepWindow | Scan | KeepScan | Round | Quantize | Scale | Clear
    | Pick | Scatter | Combine | Pack | Cap | Shortlist
)  # fmt: skip


_BUFFERS = {kind: {x.name for x in fields(kind) if x.type is Buffer} for kind in get_args(Op)}


def buffers(op: Op) -> set[str]:
    """The names of its `Buffer` fields."""
    return _BUFFERS[type(op)]
