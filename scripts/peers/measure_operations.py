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
from selfspec.loading.module_weights import ModuleWeights
from selfspec.loading.target import Facts, Target
from selfspec.pipeline import Pipeline

PROMPT, REPLY = 2000, 8


class OnTorch(ModuleWeights):
    chosen = TorchBackend(torch.device("cpu"))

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


def main(args: Namespace) -> None:
    module = Checkpoint(args.model).module(torch.float32)
    model = build(describe(module), OnTorch(module))
    pipeline = Pipeline(Target(model, Facts(args.model, ("",), 0, {}, (), (), "")), head="none")
    prompt = torch.randint(model.vocabulary, (min(PROMPT, model.max_positions - REPLY - 1),))

    def ours(tokens: int) -> None:
        pipeline.engine.forget()
        pipeline.generate(prompt.tolist(), draft="none", max_new_tokens=tokens)

    def theirs(tokens: int) -> None:
        time_generate(module, prompt.tolist(), tokens)

    rows = [("", f"a prompt of {len(prompt)} tokens", "each new token")]
    for name, generate in ("selfspec", ours), ("transformers", theirs):
        first, all_ = operations(generate, 1), operations(generate, 1 + REPLY)
        rows.append((name, str(first), f"{(all_ - first) / REPLY:.0f}"))
    output.table(rows)
