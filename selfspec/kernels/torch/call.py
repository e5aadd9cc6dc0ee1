"""One text's rows, as the tensors that ops need."""

from collections.abc import Iterable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.kernels.rows import Rows, chain, path


class Call:
    """Each tensor is made once. A chain, which may be long, needs few of them."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self.rows, self.device, self.n = rows, device, rows.count
        self.end = len(rows.parents)
        self.new = slice(rows.first, self.end)
        self._masks: dict[int, Tensor] = {}
        self._taps: dict[int, Tensor] = {}

    @cached_property
    def is_chain(self) -> bool:
        return list(self.rows.parents) == list(chain(self.end))

    @cached_property
    def ancestry(self) -> Tensor:
        """[i, j] tells whether provisional row j is row i or an ancestor of it."""
        if self.is_chain:
            return causal(self.end, self.device)
        table = torch.eye(self.end, dtype=torch.bool).numpy()
        for row, parent in enumerate(self.rows.parents):
            if parent >= 0:
                table[row] |= table[parent]
        return torch.from_numpy(table).to(self.device)

    @cached_property
    def positions(self) -> Tensor:
        if self.is_chain:
            return torch.arange(self.rows.base, self.rows.base + self.end, device=self.device)
        return self.ancestry.sum(1) + (self.rows.base - 1)

    @cached_property
    def tokens(self) -> Tensor:
        return self.tensor(self.rows.tokens)

    @cached_property
    def parents(self) -> Tensor:
        return self.tensor(self.rows.parents)

    @cached_property
    def path(self) -> Tensor | slice:
        """The last row and its ancestors, as an index."""
        if self.is_chain:
            return slice(self.end)
        return self.tensor(path(self.rows.parents, self.end - 1))

    def visible(self, first: int, window: int) -> Tensor:
        """Which keys each row attends to, from the `first` that is in any row's `window`."""
        if window not in self._masks:
            visible = F.pad(self.ancestry[self.new], (self.rows.base - first, 0), value=True)
            if window:
                committed = torch.arange(first, self.rows.base, device=self.device)
                keys = torch.cat([committed, self.positions])
                visible &= self.positions[self.new, None] - keys < window
            self._masks[window] = visible
        return self._masks[window]

    def taps(self, kept: int) -> Tensor:
        """For each row, it and the `kept` before it, in a list of so many and then the rows."""
        if kept not in self._taps:
            rows = range(self.rows.first, self.end)
            lines = [[*range(-kept, 0), *path(self.rows.parents, row)] for row in rows]
            self._taps[kept] = self.tensor([line[-kept - 1 :] for line in lines]) + kept
        return self._taps[kept]

    def dropped(self, slides: bool) -> int:
        return self.rows.dropped if slides else 0

    def close_gaps(self, history: Tensor, dropped: int = 0) -> None:
        if not self.is_chain:
            provisional = history[self.rows.base - dropped :]
            write(provisional, provisional[self.path])

    def tensor(self, values: Iterable[object]) -> Tensor:
        return torch.tensor(list(values), device=self.device)


def causal(size: int, device: torch.device, dtype: torch.dtype = torch.bool) -> Tensor:
    return torch.ones(size, size, dtype=dtype, device=device).tril()


def write(
    out: Tensor, y: Tensor, add: bool = False, scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:  # fmt: skip
    """Puts y * scale + bias in the first rows of `out`, in as few operations as may be."""
    out = out[: len(y)]
    if add:
        bias = out if bias is None else out + bias
    if scale is not None and bias is not None:
        torch.addcmul(bias, y, scale, out=out)
    elif scale is not None:
        torch.mul(y, scale, out=out)
    elif bias is not None:
        torch.add(y, bias, out=out)
    else:
        out.copy_(y)
