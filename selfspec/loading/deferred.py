"""Lets a transformers model stand for a quantised one, whose floats might not fit in memory."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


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
