"""A GPU waits on each launch, so the torch backend must issue no more operations than transformers."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.adapters import describe
from selfspec.analysis.baseline import time_generate
from selfspec.blocks.build import build
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading.generation_config import Decoding
from selfspec.loading.module_weights import ModuleWeights
from selfspec.loading.target import Facts, Target
from selfspec.pipeline import Pipeline

REPLY = 8


class OnTorch(ModuleWeights):
    chosen = TorchBackend(torch.device("cpu"), torch.bfloat16)

    def backend(self, name):
        return self.chosen


class Counter(TorchDispatchMode):
    """Leaves views out, since a device does nothing for them."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **kwargs or {})


def operations(generate, tokens):
    with Counter() as counter:
        generate(tokens)
    return counter.count


def counts(module, length):
    """Ours and transformers': for a prompt of `length`, and for each token after it."""
    model = build(describe(module), OnTorch(module))
    pipeline = Pipeline(Target(model, Facts("", ("",), 0, {}, (), Decoding(), (), "")), head="none")
    prompt = torch.randint(model.vocabulary, (length,))

    def ours(tokens):
        pipeline.engine.forget()
        pipeline.generate(prompt.tolist(), draft="none", max_new_tokens=tokens)

    def theirs(tokens):
        time_generate(module, prompt.tolist(), tokens)

    found = {}
    for name, generate in ("selfspec", ours), ("transformers", theirs):
        first, all_ = operations(generate, 1), operations(generate, 1 + REPLY)
        found[name] = first, (all_ - first) / REPLY
    return found


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_more_operations_than_transformers(family):
    ours, theirs = counts(tiny.build(family).bfloat16(), 300).values()
    # With layer norms transformers has no casts to fp32, and our residual always needs them.
    most = 1.3 if tiny.model(family).norm.centre else 1
    assert 0 < ours[0] <= most * theirs[0] and 0 < ours[1] <= most * theirs[1]
