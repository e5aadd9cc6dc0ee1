"""Counts the operations that the torch backend asks of a device. CPU tensors stand in for it."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.adapters import describe
from selfspec.analysis.baseline import time_generate
from selfspec.blocks.build import build
from selfspec.cli import output
from selfspec.kernels.backend import Backend
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading.checkpoint import Checkpoint
from selfspec.loading.generation_config import Decoding
from selfspec.loading.module_weights import ModuleWeights
from selfspec.loading.target import Facts, Target
from selfspec.pipeline import Pipeline

PROMPT, REPLY = 2000, 8


class OnTorch(ModuleWeights):
    chosen = TorchBackend(torch.device("cpu"), torch.bfloat16)

    def backend(self, name: str) -> Backend:
        return self.chosen


class Counter(TorchDispatchMode):
    """Leaves views out, since a device does nothing for them."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **kwargs or {})


def operations(generate: Callable[[int], object], tokens: int) -> int:
    with Counter() as counter:
        generate(tokens)
    return counter.count


def counts(module: Any, length: int) -> dict[str, tuple[int, float]]:
    """Ours and transformers': for a prompt of `length`, and for each token after it."""
    model = build(describe(module), OnTorch(module))
    pipeline = Pipeline(Target(model, Facts("", ("",), 0, {}, (), Decoding(), (), "")), head="none")
    prompt = torch.randint(model.vocabulary, (length,))

    def ours(tokens: int) -> None:
        pipeline.engine.forget()
        pipeline.generate(prompt.tolist(), draft="none", max_new_tokens=tokens)

    def theirs(tokens: int) -> None:
        time_generate(module, prompt.tolist(), tokens)

    found = {}
    for name, generate in ("selfspec", ours), ("transformers", theirs):
        first, all_ = operations(generate, 1), operations(generate, 1 + REPLY)
        found[name] = first, (all_ - first) / REPLY
    return found


def main(args: Namespace) -> None:
    checkpoint = Checkpoint(args.model)
    length = min(PROMPT, checkpoint.prompts.max_positions - REPLY - 1)
    found = counts(checkpoint.module(torch.bfloat16), length)
    rows = [(name, str(first), f"{each:.0f}") for name, (first, each) in found.items()]
    output.table([("", f"a prompt of {length} tokens", "each new token"), *rows])
