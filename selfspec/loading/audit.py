"""The first load of a checkpoint compares our logits with transformers' own."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from selfspec.blocks.context import Context
from selfspec.blocks.model import Model
from selfspec.errors import SelfspecError
from selfspec.files import cache_folder
from selfspec.loading.checkpoint import quiet

# Limits on the error's RMS as a share of the logits' spread, by what our products round to.
FULL_PRECISION, HALF_PRECISION = 0.002, 0.1


def audit(model: Model, module: Any, fingerprint: str) -> None:
    """Raises on a mismatch; remembers a pass for these weights, settings and code."""
    dtypes = {getattr(b.block.backend, "dtype", torch.float32) for b in model.route}
    adapters = sorted((Path(__file__).parents[1] / "adapters").glob("*.py"))
    facts = [fingerprint, module.config.to_json_string(), transformers.__version__, dtypes]
    facts += [model.backend.device.type, *(path.read_bytes() for path in adapters)]
    note = cache_folder() / "checked" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    hooked = bool(hooks(module))
    if note.exists() and not hooked:
        return
    logging.getLogger(__name__).info("Checking this checkpoint against transformers, once.")
    count = min(16, model.context)
    tokens = torch.randint(model.vocabulary, (count,), generator=torch.Generator().manual_seed(0))
    ours, theirs = our_logits(model, tokens.tolist()), their_logits(module, tokens.tolist())
    if not theirs.isfinite().all():
        raise SelfspecError("the checkpoint gives NaN or infinite logits; its weights are damaged")
    error = float((ours - theirs).square().mean().sqrt() / theirs.std(-1).mean().clamp(min=1e-9))
    limit = FULL_PRECISION if dtypes == {torch.float32} else HALF_PRECISION
    if not error <= limit:
        cause = (
            "its forward hooks change its output, and we cannot run them; remove them"
            if hooked
            else f"the {module.config.model_type} adapter misreads this checkpoint. Use "
            "transformers for it, and please report this"
        )
        raise SelfspecError(
            f"our logits differ from transformers' by {error:.2%} of their spread (limit "
            f"{limit:.1%}): {cause}"
        )
    with suppress(OSError):  # Without a cache folder we check every time.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def hooks(module: nn.Module) -> list[int]:
    """The ids of the forward hooks on a model."""
    return [key for x in module.modules() for key in (*x._forward_pre_hooks, *x._forward_hooks)]


def our_logits(model: Model, tokens: list[int]) -> Tensor:
    with model.lock:
        return torch.cat([model.lm_head.scores(x).cpu() for x in Context(model).read(tokens)])


def their_logits(module: Any, tokens: list[int]) -> Tensor:
    with torch.no_grad(), quiet(), _widened(module):
        output = module(torch.tensor([tokens], device=module.device), use_cache=False)
    logits: Tensor = output.logits[0].float().cpu()
    return logits


@contextmanager
def _widened(module: nn.Module) -> Iterator[None]:
    """Computes in fp32 while the weights stay in their own dtype, but for the layer in use.

    Rounding in bf16 would move the logits as much as a slightly wrong multiplier does.
    """
    saved: dict[nn.Parameter, Tensor] = {}

    def widen(unit: nn.Module, *_: Any) -> None:
        for parameter in unit.parameters():
            saved[parameter], parameter.data = parameter.data, parameter.data.float()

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
