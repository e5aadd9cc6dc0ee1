"""Lets a transformers model stand for a quantised one, whose floats might not fit in memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from selfspec.description import Linear
from selfspec.kernels.torch.reference import rounded


class Deferred(nn.Parameter):
    """A matrix that has a shape but no values. Indexing it reads those rows, in fp32."""

    read: Callable[[Any], Tensor]

    def __getitem__(self, rows: Any) -> Tensor:
        return self.read(rows)


def defer(module: Any, name: str, read: Callable[[Any], Tensor]) -> None:
    """Replaces the parameter `name`, under all its names."""
    old = module.get_parameter(name)
    new = Deferred(old.data, requires_grad=False)
    new.read = read
    for layer in module.modules():
        if getattr(layer, "weight", None) is old:
            layer.weight = new


def defer_rounded(module: Any, bits: Mapping[Linear, int]) -> None:
    """Makes `module` stand for the model that we get by rounding these matrices."""

    def read(weight: Tensor, bits: int, transposed: bool, rows: Any) -> Tensor:
        if transposed:
            return rounded(weight.T, bits).T[rows]
        return rounded(weight[rows].reshape(-1, weight.shape[1]), bits).view_as(weight[rows])

    slices = {
        x.weight: (count, x.transposed) for linear, count in bits.items() for x in linear.slices
    }
    for name, how in slices.items():
        defer(module, name, partial(read, module.get_parameter(name).detach(), *how))
