"""Adapters that PEFT has saved give the logits that they give in transformers."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import selfspec
from selfspec.drafting.heads import head_search
from selfspec.loading import prepared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = tiny.tokens(20)
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}


def adapt(folder, family="llama", own=None, **settings):
    """Saves a base in bf16, and an adapter. Gives the adapter's folder."""
    tiny.build(family, **own or {}).bfloat16().save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    settings = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "down_proj"]} | settings
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    torch.manual_seed(0)
    for x in (x for x in model.parameters() if x.requires_grad):
        x.data += 0.05 * torch.randn_like(x)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"


@torch.no_grad()
def theirs(name, loader=AutoModelForCausalLM):
    module = loader.from_pretrained(name, dtype=torch.float32).eval()
    return module(torch.tensor([TOKENS])).logits[0]


def ours(name):
    return tiny.logits(tiny.load(str(name)).model, TOKENS)


def edit(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "own", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, dict(use_rslora=True, layers_to_transform=[1, 2])),
        ("llama", {}, dict(rank_pattern={"q_proj": 5}, alpha_pattern={r"^model\.layers\.1\..*": 20})),
        ("llama", BIASED, dict(use_dora=True, bias="all")),
        ("llama", BIASED, dict(bias="lora_only", modules_to_save=["norm"])),
        ("llama", {}, dict(target_modules=["embed_tokens", "lm_head"], use_dora=True)),
        ("llama", TIED, dict(target_modules=["embed_tokens"])),
        ("llama", TIED, dict(target_modules=["lm_head"])),
        ("llama", TIED, dict(modules_to_save=["lm_head"])),
        ("llama", TIED, dict(modules_to_save=["embed_tokens"])),
        ("gpt2", {}, dict(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, use_dora=True)),
        ("gemma3_text", {}, dict(target_modules=["embed_tokens", "o_proj"])),
        ("phi3", {}, dict(target_modules="all-linear")),
        ("qwen3_5_text", {}, dict(target_modules="all-linear")),
        ("qwen3_moe", {}, dict(target_modules=["q_proj", "v_proj"])),
        ("falcon_h1", {}, dict(target_modules=["in_proj", "k_proj", "gate_proj"])),
    ],
)  # fmt: skip
def test_an_adapters_folder_is_a_model(tmp_path, family, own, settings):
    adapter = adapt(tmp_path, family, own, **settings)
    # transformers' own loader loses DoRA's magnitudes.
    loader = peft.AutoPeftModelForCausalLM if "use_dora" in settings else AutoModelForCausalLM
    first, wanted = ours(adapter), theirs(adapter, loader)
    torch.testing.assert_close(first, wanted, atol=2e-4, rtol=0)
    assert (wanted - theirs(tmp_path / "base")).abs().max() > 0.05
    assert prepared.find(str(adapter)) and torch.equal(ours(adapter), first)


def test_an_adapter_beside_the_weights_applies_from_when_it_comes(tmp_path):
    adapter, base = adapt(tmp_path), tmp_path / "base"
    plain, wanted = ours(base), ours(adapter)
    edit(adapter, base_model_name_or_path="/no/such/model")
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert torch.equal(ours(base), wanted) and not torch.equal(plain, wanted)


def test_a_change_to_the_base_or_the_adapter_is_seen(tmp_path):
    ours(adapter := adapt(tmp_path))
    edit(adapter, lora_alpha=-4)
    torch.testing.assert_close(ours(adapter), theirs(adapter), atol=2e-4, rtol=0)
    tiny.randomise(tiny.build("llama"), seed=1).save_pretrained(tmp_path / "base")
    torch.testing.assert_close(ours(adapter), theirs(adapter), atol=2e-4, rtol=0)


def test_an_adapter_and_its_base_may_come_from_the_hub(tmp_path, hub):
    wanted = ours(adapter := adapt(tmp_path))
    hub.publish("o/base", tmp_path / "base", "v1")
    edit(adapter, base_model_name_or_path="o/base", revision="v1")
    hub.publish("o/adapter", adapter)
    hub.broken["adapter_config"] = 429
    with pytest.raises(selfspec.SelfspecError, match="429"):
        ours("o/adapter")
    hub.broken.clear()
    assert torch.equal(ours("o/adapter"), wanted) and torch.equal(ours(adapter), wanted)


def test_an_adapter_brings_its_own_tokenizer_and_takes_its_bases_head(tmp_path, fresh_cache):
    adapter, words = adapt(tmp_path), tiny.tokenizer()
    words.chat_template = "Own: {{ messages[0].content }}"
    words.save_pretrained(adapter)
    target = tiny.load(tmp_path / "base").target
    tiny.untrained_head(target).save(tmp_path / "head")
    head_search.remember(target.fingerprint, tmp_path / "head")
    tiny.load(tmp_path / "base")
    pipeline = tiny.load(adapter)
    assert pipeline.prompts.render("Hi") == "Own: Hi" and pipeline.drafts.heads.default


def test_a_warm_start_with_an_adapter_needs_no_torch(tmp_path):
    wanted = selfspec.load(adapter := adapt(tmp_path)).generate("Hi", max_new_tokens=9).token_ids
    code = f"""import sys, selfspec
print(selfspec.load({str(adapter)!r}).generate("Hi", max_new_tokens=9).token_ids)
assert "torch" not in sys.modules"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == wanted


def test_it_may_be_quantised_and_checked(tmp_path, capsys):
    args = "check", "Hi", "--model", adapt(tmp_path), "--draft", "lookup", "--max-new-tokens", 4
    assert tiny.cli(capsys, *args)[0] == tiny.cli(capsys, *args, "--quantize", "int8")[0] == 0


def rewrite(adapter, change):
    path = adapter / "adapter_model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


FAULTS = {
    "peft_type IA3": lambda x: edit(x, peft_type="IA3"),
    "peft_type PREFIX_TUNING": lambda x: edit(x, peft_type="PREFIX_TUNING"),
    "init_lora_weights pissa": lambda x: edit(x, init_lora_weights="pissa"),
    "alora_invocation_tokens": lambda x: edit(x, alora_invocation_tokens=[5]),
    "layer_replication": lambda x: edit(x, layer_replication=[[0, 2], [1, 4]]),
    "a_later_setting": lambda x: edit(x, a_later_setting=True),
    "base model /gone": lambda x: edit(x, base_model_name_or_path="/gone"),
    "config.json is missing": lambda x: edit(x, base_model_name_or_path=None),
    "adapter of": lambda x: (x / "adapter_config.json").write_text("{"),
    "pickle": lambda x: (x / "adapter_model.safetensors").rename(x / "adapter_model.bin"),
    "truncated": lambda x: (x / "adapter_model.safetensors").write_bytes(b"\x09" + bytes(9)),
    "no weights": lambda x: rewrite(x, lambda _: {}),
    "lacks lora_A": lambda x: rewrite(x, lambda y: dict(sorted(y.items())[1:])),
    "no weight for its score": lambda x: rewrite(x, lambda y: y | {"score.weight": torch.ones(2)}),
    "added tokens": lambda x: rewrite(x, lambda y: y | {"lm_head.weight": torch.ones(300, 40)}),
}


@pytest.mark.parametrize("words", FAULTS)
def test_what_we_cannot_apply_is_refused(tmp_path, words):
    FAULTS[words](adapter := adapt(tmp_path))
    with pytest.raises(selfspec.SelfspecError, match=words):
        selfspec.load(adapter)


@pytest.mark.parametrize("target", ["q_proj", "embed_tokens"])
def test_a_model_in_memory_whose_adapter_is_not_merged_is_refused(tmp_path, target):
    adapter = adapt(tmp_path, target_modules=[target])
    selfspec.load(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    with pytest.raises(selfspec.SelfspecError, match="merge any adapters first"):
        selfspec.load(AutoModelForCausalLM.from_pretrained(adapter))
