from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch

import selfspec
from selfspec.adapters import describe
from selfspec.adapters.parts import Parts
from selfspec.loading import audit, reference
from selfspec.loading.hub import explain
from selfspec.loading.identity import fingerprints
from selfspec.pipeline import Pipeline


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
        Parts,
        "mamba2",
        lambda self, m, x, norm, scale, *more: mamba2(self, m, x, norm, scale * 0.95, *more),
    )
    for _ in range(2):
        with pytest.raises(selfspec.SelfspecError, match="differ from transformers'"):
            selfspec.load(tiny.build("falcon_h1").bfloat16())


@pytest.mark.parametrize("swapped", [[7], [3, 7]])
def test_with_experts_one_position_may_be_off_and_no_more(fresh_cache, monkeypatch, swapped):
    def their_logits(module, tokens):
        logits = reference.their_logits(module, tokens)
        logits[swapped] *= 1.1
        return logits

    monkeypatch.setattr(audit, "their_logits", their_logits)
    monkeypatch.setattr(audit, "their_rounding", lambda *_: torch.zeros(16, 1))
    for family in "qwen3_moe", "qwen3":
        passes = family == "qwen3_moe" and len(swapped) == 1
        with nullcontext() if passes else pytest.raises(selfspec.SelfspecError, match="differ"):
            selfspec.load(tiny.build(family))


def test_the_check_can_be_skipped(fresh_cache, monkeypatch):
    module = tiny.build("llama")
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, out: -out)
    monkeypatch.setenv("SELFSPEC_SKIP_CHECK", "1")
    selfspec.load(module)
    monkeypatch.delenv("SELFSPEC_SKIP_CHECK")
    with pytest.raises(selfspec.SelfspecError, match="SELFSPEC_SKIP_CHECK=1"):
        selfspec.load(module)


def test_a_model_that_magnifies_rounding_is_held_to_transformers_own(fresh_cache, torch_backend):
    module = tiny.build("llama", num_hidden_layers=12)
    for layer in module.model.layers:
        layer.self_attn.q_proj.weight.data *= 8
    model, tokens = tiny.load(module.bfloat16()).model, tiny.tokens(16, below=259)
    theirs = reference.their_logits(module, tokens)
    error = (reference.our_logits(model, tokens) - theirs).std() / theirs.std()
    assert error > audit.HALF_PRECISION


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
def test_autocast_changes_nothing(fresh_cache, request, family, backend):
    if backend == "torch":
        request.getfixturevalue("torch_backend")
    module, options = tiny.build(family), dict(max_new_tokens=12, logprobs=True)
    with torch.autocast("cpu", torch.bfloat16):
        target = tiny.load(module).target
        decoder = Pipeline(target, head=tiny.untrained_head(target))
        inside = decoder.generate([1, 2], **options).logprobs
    assert inside == pytest.approx(
        selfspec.load(module).generate([1, 2], **options).logprobs, abs=1e-4
    )


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_moe", *tiny.HYBRIDS])
def test_check_passes_a_healthy_bf16_model(capsys, request, tmp_path, family, half):
    if half:
        request.getfixturevalue("torch_backend")
    tiny.build(family).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    status, out, _ = tiny.cli(capsys, "check", "Hello", "--model", tmp_path)
    assert status == 0, out


def test_hooks_are_refused_if_they_change_the_logits():
    module = tiny.build("llama")
    module.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    selfspec.load(module)
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, out: -out)
    with pytest.raises(selfspec.SelfspecError, match="forward hooks"):
        selfspec.load(module)


def test_fingerprints_ignore_dtype_but_not_weights():
    def fingerprint(module):
        return fingerprints(describe(module), dict(module.named_parameters()))[0]

    module = tiny.build("llama").requires_grad_(False)
    first = fingerprint(module)
    assert first == fingerprint(module.bfloat16()) == fingerprint(module.half())
    module.model.layers[2].mlp.up_proj.weight.data *= 1.01
    assert fingerprint(module) != first


def test_a_gated_model_is_named_as_such():
    refusal, wrapper = Exception(), OSError("a long story")
    refusal.response, wrapper.__cause__ = SimpleNamespace(status_code=403), refusal
    assert "gated" in explain(wrapper)
