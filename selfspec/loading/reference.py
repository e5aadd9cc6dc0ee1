"""Logits from our model and from transformers', to compare."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfspec.blocks.build import Weights
from selfspec.blocks.model import Model
from selfspec.blocks.runner import Runner
from selfspec.kernels.torch.reference import quantized
from selfspec.loading.checkpoint import quiet
from selfspec.loading.deferred import Deferred

MARGIN = 3  # Our rounding may move the logits this many times as far as transformers' own does.
SAMPLED_OUTPUTS = 64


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


def their_rounding(module: Any, tokens: list[int], logits: Tensor, model: Model) -> Tensor:
    """How far computing as our `model` does moves transformers' own logits, given those in fp32.

    That is in its precision, or, where the CPU has quantised weights, with their inputs rounded.
    """
    dtype, linears = precision(model), (x for x in module.modules() if isinstance(x, nn.Linear))
    integer = [x for x in linears if isinstance(x.weight, Deferred)]
    if integer and model.backend.device == "cpu":
        with ExitStack() as stack:
            for linear in integer:
                stack.enter_context(linear.register_forward_pre_hook(_round_input))
            return their_logits(module, tokens) - logits
    if dtype == torch.float32 and module.device.type == "mps":  # It has no fp64.
        return torch.zeros_like(logits)
    other = their_logits(module, tokens, torch.float64 if dtype == torch.float32 else dtype)
    return (other - logits).nan_to_num(0, 0, 0)


def product_errors(module: Any, weights: Weights) -> Iterator[float]:
    """For the first outputs of each quantised matrix, as a share of their size.

    Rounded activations blur the logits. These inputs are rounded already, so nothing is blurred.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if isinstance(weight, Deferred):
            x = quantized(torch.randn(2, weight.shape[1], generator=generator))
            backend, theirs = weights.backend(name), x @ weight[:SAMPLED_OUTPUTS].T
            matrix = backend.pack([weights.read(name)[:SAMPLED_OUTPUTS]], lasting=False)
            ours = torch.from_numpy(backend.multiply(matrix, x.numpy()))
            yield float((ours - theirs).norm() / theirs.norm().clamp(min=1e-9))


def _round_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return quantized(inputs[0].flatten(0, -2)).view_as(inputs[0])


@contextmanager
def _widened(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Computes in `dtype` while the weights stay in their own, but for the layer in use."""
    saved: dict[nn.Parameter, Tensor] = {}

    def widen(unit: nn.Module, *_: Any) -> None:
        for parameter in unit.parameters():
            saved[parameter], parameter.data = parameter.data, parameter[...].to(dtype)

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
