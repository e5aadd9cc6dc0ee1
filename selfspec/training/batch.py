"""Decodes many texts at once with transformers, tuned for throughput."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache, DynamicLayer
from transformers.pytorch_utils import Conv1D

from selfspec.kernels.backend import Backend, Matrix


def streamline(model: Any, backend: Backend) -> None:
    """Fits a transformers model for `Batch`, and for nothing else afterwards."""
    AttentionInterface.register("selfspec_batch", _attend)
    model.set_attn_implementation("selfspec_batch")
    if backend.device.type != "cpu":
        return
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            matrix = backend.pack(module.weight.T if isinstance(module, Conv1D) else module.weight)
            matrix.bias = None if module.bias is None else backend.vector(module.bias)
            module.weight = nn.Parameter(torch.empty(0))
            module.forward = partial(_multiply, backend, matrix)  # type: ignore[method-assign]
    model.float()


def _multiply(backend: Backend, matrix: Matrix, x: Tensor) -> Tensor:
    return backend.multiply(matrix, x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """One unpadded position, with each group of query heads reading its keys once."""
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    out = F.scaled_dot_product_attention(grouped, k, v, scale=scaling)
    return out.reshape(len(q), 1, q.shape[1], -1), None


class GrowingLayer(DynamicLayer):
    """Appends in place. Copying the cache at every step would halve the speed of a big batch."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.room: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.room or len(self.room[0]) != len(keys):
            keys, values = super().update(keys, values, *args, **kwargs)
            self.room = [t.new_empty(*t.shape[:2], self.length, t.shape[3]) for t in (keys, values)]
            start = 0
        else:
            start = self.get_seq_length()
        end = start + keys.shape[2]
        self.room[0][:, :, start:end], self.room[1][:, :, start:end] = keys, values
        self.keys, self.values = (room[:, :, :end] for room in self.room)
        return self.keys, self.values


class Batch:
    """Texts that advance in step. Their common beginning, the system prompt, runs once."""

    def __init__(self, model: Any, length: int) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config)
        self.cache.layers = [
            GrowingLayer(length) if type(layer) is DynamicLayer else layer
            for layer in self.cache.layers
        ]
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.arguments = {"cache" if renamed else "past_key_values": self.cache, "use_cache": True}
        self.rows = 0

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits after `tokens`, and the LM head's input that they came from."""
        rows = 1 if self.rows <= 1 and bool((tokens == tokens[0]).all()) else len(tokens)
        if rows > self.rows == 1:
            self.cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=self.model.device))
        self.rows = rows
        seen: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0][:, -1].to("cpu", torch.float16))
        ):
            output = self.model(tokens[:rows, None].to(self.model.device), **self.arguments)
        return output.logits[:, -1].float().expand(len(tokens), -1), seen[0].expand(len(tokens), -1)
