from types import SimpleNamespace

import pytest
import tiny
import torch

import selfspec
from selfspec.adapters.parts import Parts
from selfspec.loading import audit
from selfspec.loading.checkpoint import explain
from selfspec.loading.identity import fingerprint


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", *tiny.HYBRIDS])
def test_rounding_passes_once_and_the_model_is_left_alone(family, dtype, fresh_cache, monkeypatch):
    module = tiny.build(family).to(dtype).train()
    before = [(x.data_ptr(), x.dtype) for x in module.parameters()]
    selfspec.load(module)
    assert module.training and before == [(x.data_ptr(), x.dtype) for x in module.parameters()]
    monkeypatch.delattr(audit, "their_logits")
    selfspec.load(module)


def test_a_slightly_wrong_multiplier_is_refused_every_time(fresh_cache, monkeypatch):
    mamba2 = Parts.mamba2
    monkeypatch.setattr(
        Parts, "mamba2", lambda self, m, out_scale, **k: mamba2(self, m, out_scale * 0.95, **k)
    )
    for _ in range(2):
        with pytest.raises(selfspec.SelfspecError, match="differ from transformers'"):
            selfspec.load(tiny.build("falcon_h1").bfloat16())


def test_hooks_are_refused_if_they_change_the_logits():
    module = tiny.build("llama")
    module.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    selfspec.load(module)
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, out: -out)
    with pytest.raises(selfspec.SelfspecError, match="forward hooks"):
        selfspec.load(module)


def test_fingerprints_ignore_dtype_and_backend_but_not_weights():
    module = tiny.build("llama")
    prints = {
        fingerprint(tiny.ours(module)),
        fingerprint(tiny.ours(module, "torch")),
        fingerprint(tiny.ours(module.bfloat16())),
    }
    assert len(prints | {fingerprint(tiny.ours(module.half()))}) == 1
    module.model.layers[2].mlp.up_proj.weight.data *= 1.01
    assert fingerprint(tiny.ours(module)) not in prints


def test_a_gated_model_is_named_as_such():
    refusal, wrapper = Exception(), OSError("a long story")
    refusal.response, wrapper.__cause__ = SimpleNamespace(status_code=403), refusal
    assert "gated" in explain(wrapper)
