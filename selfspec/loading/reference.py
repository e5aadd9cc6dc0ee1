"""Logits from our model and from transformers', to compare."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfspec.blocks.model import Model
from selfspec.blocks.runner import Runner
from selfspec.loading.checkpoint import quiet

MARGIN = 3  # Our rounding may move the logits this many times as far as transformers' own does.


def precision(model: Model) -> torch.dtype:
    """What our products round to."""
    dtypes: set[torch.dtype] = {
        getattr(torch, branch.block.backend.precision) for branch in model.route
    }
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def our_logits(model: Model, tokens: list[int]) -> Tensor:
    runner = Runner(model)
    with model.lock:
        chunks = [model.lm_head.scores(x) for x in runner.read(runner.new_state(), tokens)]
    return torch.from_numpy(np.concatenate(chunks))


def their_logits(module: Any, tokens: list[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """With products in `dtype`, whatever the weights' own, and whatever autocast the caller set.

    Rounding in bf16 would move the logits as much as a slightly wrong multiplier does.
    """
    half = dtype.itemsize < 4
    products = torch.autocast(
        module.device.type, dtype if half else None, half, cache_enabled=False
    )
    with torch.no_grad(), quiet(), products, _widened(module, torch.float32 if half else dtype):
        output = module(torch.tensor([tokens], device=module.device), use_cache=False)
    logits: Tensor = output.logits[0].float().cpu()
    return logits


def their_rounding(module: Any, tokens: list[int], logits: Tensor, dtype: torch.dtype) -> Tensor:
    """How far computing in `dtype` moves transformers' own logits, given those in fp32."""
    if dtype == torch.float32 and module.device.type == "mps":  # It has no fp64.
        return torch.zeros_like(logits)
    other = their_logits(module, tokens, torch.float64 if dtype == torch.float32 else dtype)
    return (other - logits).nan_to_num(0, 0, 0)


@contextmanager
def _widened(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Computes in `dtype` while the weights stay in their own, but for the layer in use."""
    saved: dict[nn.Parameter, Tensor] = {}

    def widen(unit: nn.Module, *_: Any) -> None:
        for parameter in unit.parameters():
            saved[parameter], parameter.data = parameter.data, parameter.data.to(dtype)

    def restore(*_: Any) -> None:
        while saved:
            parameter, data = saved.popitem()
            parameter.data = data

    def units(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            whole = isinstance(parent, nn.ModuleList) or not any(True for _ in child.children())
            yield from [child] if whole else units(child)

    with ExitStack() as stack:
        stack.callback(restore)
        if module.training:
            stack.callback(module.train)
            module.eval()
        for unit in units(module):
            stack.enter_context(unit.register_forward_pre_hook(widen))
            stack.enter_context(unit.register_forward_hook(restore))
        yield
