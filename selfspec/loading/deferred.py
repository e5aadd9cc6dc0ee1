"""Lets a transformers model stand for a quantised one, whose floats might not fit in memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfspec.blocks.weights import quantize
from selfspec.description import Linear, Slice
from selfspec.loading.module_weights import ModuleWeights
from selfspec.precision import Rounding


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
        for attribute in [key for key, x in layer.named_parameters(recurse=False) if x is old]:
            setattr(layer, attribute, new)


def defer_rounded(module: Any, roundings: Mapping[Linear, Rounding]) -> None:
    """Makes `module` stand for the model that we get by rounding these matrices."""
    weights = ModuleWeights(module)

    def read(part: Slice, how: Rounding, rows: Any) -> Tensor:
        backend, whole = weights.backend(part.weight), weights.read(part.weight)
        chosen = whole.T if part.transposed else whole[rows]
        matrix = quantize([chosen.reshape(-1, chosen.shape[-1])], how, weights, backend)
        values = torch.from_numpy(backend.unpack(matrix, range(matrix.outputs)))
        return values.T[rows] if part.transposed else values.view(chosen.shape)

    for linear, how in roundings.items():
        for part in linear.slices:
            defer(module, part.weight, partial(read, part, how))
