"""Decodes many texts at once with transformers, tuned for throughput."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache, DynamicLayer
from transformers.pytorch_utils import Conv1D

from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Matrix
from selfspec.kernels.rows import Rows
from selfspec.training.precision import product_dtype


def streamline(model: Any, backend: Backend) -> None:
    """Fits a transformers model for `Batch`, and for nothing else afterwards."""
    AttentionInterface.register("selfspec_batch", _attend)
    model.set_attn_implementation("selfspec_batch")
    if backend.device.type != "cpu":
        return
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            bias = None if module.bias is None else backend.vector(module.bias)
            if weight.dtype == product_dtype(backend.device) == torch.bfloat16:
                forward = partial(_multiply_bf16, weight.clone(), bias)
            else:
                forward = partial(_multiply, backend, replace(backend.pack(weight), bias=bias))
            module.weight = nn.Parameter(torch.empty(0))
            module.forward = forward  # type: ignore[method-assign]
    model.float()


def _multiply(backend: Backend, matrix: Matrix, x: Tensor) -> Tensor:
    return backend.multiply(matrix, x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _multiply_bf16(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    y = F.linear(x.bfloat16(), weight).float()
    return y if bias is None else y.add_(bias)


def _attend(
    module: Any, q: Tensor, k: Any, v: Tensor, *args: Any, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """One unpadded position, with each group of query heads reading its keys once."""
    if isinstance(k, KernelLayer):
        out = k.attend(q, scaling)
    else:
        grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
        out = F.scaled_dot_product_attention(grouped, k, v, scale=scaling)
    return out.reshape(len(q), 1, q.shape[1], -1), None


class KernelLayer(DynamicLayer):
    """A cache on our own kernels. To them, many texts in step are one text with many heads."""

    def __init__(self, backend: Backend, length: int) -> None:
        super().__init__()
        self.backend, self.length, self.filled = backend, length, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Hands itself to `_attend` in place of the keys."""
        heads, width = keys.shape[:2].numel(), keys.shape[3]
        if not self.filled:
            self.room = self.backend.cache(heads, width, width, self.length)
        self.filled += 1
        self._run(ops.Store(_row(keys), _row(values), *self.room, heads))
        return self, None

    def attend(self, q: Tensor, scaling: float) -> Tensor:
        out, heads = self.backend.zeros(1, q.numel()), len(self.room[0])
        self._run(
            ops.Attend(_row(q), out, *self.room, heads, q.shape[:2].numel() // heads, scaling)
        )
        return out.to(q.dtype)

    def get_seq_length(self) -> int:
        return self.filled

    def reorder_cache(self, texts: Tensor) -> None:
        """`Batch` only ever spreads one text to many."""
        keys, values = (torch.cat([part] * len(texts)) for part in self.room)
        self.room = keys, values

    def _run(self, op: ops.Op) -> None:
        self.backend.compile([op])(Rows.chain(self.filled - 1, 1))


def _row(x: Tensor) -> Tensor:
    return x.float().contiguous().view(1, -1)


class Batch:
    """Texts that advance in step. Their common beginning, the system prompt, runs once."""

    def __init__(self, model: Any, backend: Backend, length: int) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config)
        self.cache.layers = [
            KernelLayer(backend, length) if type(layer) is DynamicLayer else layer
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
