"""The instruction set that both backends implement.

Activations are fp32 buffers of [MAX_ROWS, width], or column slices of them; row 0 is the call's
first row. Buffers marked *pending* are indexed by provisional row instead and outlive the call.
A *trail* has a row for each committed position, and after those one for each provisional row.
`Keep...` ops commit the path that ends at the call's last row.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    SIGMOID = 2
    RELU = 3
    GELU = 4
    GELU_TANH = 5


@dataclass
class Embed:
    """out = the packed `weight`'s row for each token, times `factor`.

    If `by_position`, the row for each position is added to `out` instead.
    """

    out: Tensor
    weight: Tensor
    factor: float
    by_position: bool = False


@dataclass
class Write:
    """Saves the rows of `x` in the trail `out`."""

    x: Tensor
    out: Tensor


@dataclass
class Read:
    """Fetches the rows from the trail `x`; if `late`, their parents (zero before the text)."""

    x: Tensor
    out: Tensor
    late: bool = False


@dataclass
class KeepRows:
    x: Tensor  # A trail.


@dataclass
class Norm:
    """RMS norm over each `group` of columns; layer norm if `centre`."""

    x: Tensor
    out: Tensor
    weight: Tensor
    bias: Tensor | None
    eps: float
    group: int
    centre: bool = False


@dataclass
class Product:
    """out = (x @ weight.T) * scale + bias, added to `out` if `add`. `weight` is packed."""

    x: Tensor
    out: Tensor
    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    add: bool


@dataclass
class Activate:
    """out = activation(x) * times, added to `out` if `add`."""

    x: Tensor
    out: Tensor
    activation: int
    times: Tensor | None = None
    add: bool = False


@dataclass
class Angles:
    """out = [cos | sin] of each row's position times `frequencies`, scaled by `factor`."""

    out: Tensor
    frequencies: Tensor
    factor: float


@dataclass
class Rotate:
    """RoPE in place, on as much of each `group` of columns as `angles` is wide."""

    x: Tensor
    angles: Tensor
    group: int


@dataclass
class Store:
    """Writes the rows' keys and values to the cache, after the committed positions."""

    k: Tensor
    v: Tensor
    keys: Tensor
    values: Tensor
    heads: int


@dataclass
class Attend:
    """Each row attends to the committed text, its ancestors and itself.

    `heads` counts key heads. A `window` above 0 keeps only that many positions. `sink` is the
    score of one more key, whose value is zero.
    """

    q: Tensor
    out: Tensor
    keys: Tensor
    values: Tensor
    heads: int
    group: int  # Query heads for each key head.
    factor: float
    window: int = 0
    sink: float = -math.inf


@dataclass
class KeepCache:
    keys: Tensor
    values: Tensor
    heads: int


@dataclass
class Copy:
    """Saves the rows of `x` in the pending buffer `out`."""

    x: Tensor
    out: Tensor


@dataclass
class Convolve:
    """Causal convolution of each column. `x` is pending; `weight` is [taps, width].

    `state` holds the last taps - 1 committed inputs, oldest first.
    """

    x: Tensor
    out: Tensor
    state: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass
class KeepWindow:
    x: Tensor
    state: Tensor


@dataclass
class Recurrence:
    """A matrix S of [key width, value width] for each head, which a row updates in three steps.

        dt = clamp(softplus(step + bias), least, most);  S *= exp(dt * rate)
        u = dt * v                               Mamba-2
        u = sigmoid(beta) * (v - k @ S)          gated DeltaNet, if `beta` is given
        S += outer(k, u)

    `k`, `v`, `step` and `beta` are pending. Each `group` of heads shares its keys and queries.
    `state` is the committed [heads, key width, value width].
    """

    k: Tensor
    v: Tensor
    step: Tensor
    beta: Tensor | None
    bias: Tensor
    rate: Tensor
    least: float
    most: float
    state: Tensor
    heads: int
    group: int


@dataclass
class Scan(Recurrence):
    """out = q @ S + skip * v, with S as it stands after the row. `state` does not change."""

    q: Tensor
    out: Tensor
    skip: Tensor | None


@dataclass
class KeepScan(Recurrence):
    """Replays the accepted rows into `state`."""


Op = (
    Embed | Write | Read | KeepRows | Norm | Product | Activate | Angles | Rotate | Store | Attend
    | KeepCache | Copy | Convolve | KeepWindow | Scan | KeepScan
)  # fmt: skip
