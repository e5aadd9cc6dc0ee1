"""The publishers' settings, spelled as their files spell them, with few layers and a small vocabulary.

The weights are random, and are saved under the publishers' names. The models are also made narrow,
except under `-m published`.
"""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from selfspec.errors import SelfspecError
from selfspec.loading import prepared
from selfspec.loading.opening import open_checkpoint


def shape(width, inner, heads, key_heads, **more):
    return dict(
        hidden_size=width, intermediate_size=inner, num_attention_heads=heads,
        num_key_value_heads=key_heads, num_hidden_layers=2, vocab_size=259, pad_token_id=258,
    ) | more  # fmt: skip


def multimodal(family, text, vision, **more):
    return dict(model_type=family, text_config=text, vision_config=vision, **more)


SEEING = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, head_dim=8, image_size=28, patch_size=14)  # fmt: skip
LONG = dict(type="longrope", short_factor=[1 + i / 30 for i in range(48)], long_factor=[1 + 1.3 * i for i in range(48)])  # fmt: skip
PHI = dict(model_type="phi3", rope_scaling=LONG, rope_theta=1e4, original_max_position_embeddings=4096, max_position_embeddings=131072, sliding_window=262144)  # fmt: skip
GRANITE = dict(embedding_multiplier=12, residual_multiplier=0.22, attention_multiplier=1 / 64, logits_scaling=6, tie_word_embeddings=True)  # fmt: skip
GEMMA4 = dict(
    model_type="gemma4_text", head_dim=256, global_head_dim=512, final_logit_softcapping=30.0,
    sliding_window=512, vocab_size_per_layer_input=259, layer_types=["sliding_attention", "full_attention"],
)  # fmt: skip
PUBLISHED = {
    "gemma-3-1b": shape(
        1152, 6912, 4, 1, model_type="gemma3_text", head_dim=256, query_pre_attn_scalar=256, sliding_window=512,
        sliding_window_pattern=2, rope_theta=1e6, rope_local_base_freq=1e4, rope_scaling=None, cache_implementation="hybrid",
    ),
    "gemma-3-27b": multimodal("gemma3", shape(
        5376, 21504, 32, 16, model_type="gemma3_text", head_dim=128, query_pre_attn_scalar=168, sliding_window=1024,
        sliding_window_pattern=2, rope_scaling=dict(rope_type="linear", factor=8.0),
    ), SEEING, mm_tokens_per_image=4),
    "gemma-4-E2B": multimodal("gemma4", shape(1536, 6144, 8, 1, **GEMMA4) | dict(
        num_hidden_layers=4, layer_types=GEMMA4["layer_types"] * 2, num_kv_shared_layers=2, use_double_wide_mlp=True,
        hidden_size_per_layer_input=256, num_experts=None, top_k_experts=None, num_global_key_value_heads=None,
    ), SEEING),
    "gemma-4-26B-A4B": multimodal("gemma4", shape(
        2816, 2112, 16, 8, **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=2, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704, hidden_size_per_layer_input=0,
        use_bidirectional_attention="vision",
    ), SEEING),
    "Phi-3-mini-4k": shape(3072, 8192, 32, 32, **PHI | dict(rope_scaling=None, max_position_embeddings=4096, sliding_window=2047)),
    "Phi-3.5-mini": shape(3072, 8192, 32, 32, **PHI),
    "Phi-4-mini": shape(3072, 8192, 24, 8, **PHI, partial_rotary_factor=0.75, tie_word_embeddings=True),
    "Ministral-3-3B": multimodal("mistral3", shape(
        3072, 9216, 32, 8, model_type="ministral3", head_dim=128, tie_word_embeddings=True, rope_parameters=dict(
            type="yarn", rope_type="yarn", rope_theta=1e6, factor=16.0, original_max_position_embeddings=16384,
            beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
        ),
    ), SEEING),
    "Mistral-Small-3": multimodal("mistral3", shape(
        5120, 32768, 32, 8, model_type="mistral", head_dim=128, sliding_window=None,
    ), SEEING, tie_word_embeddings=False),
    "LFM2-1.2B": shape(
        2048, 12288, 32, 8, model_type="lfm2", block_ff_dim=12288, block_auto_adjust_ff_dim=True, full_attn_idxs=[1],
        conv_L_cache=3, rope_theta=1e6,
    ),
    "granite-4.0-h-tiny": shape(
        1536, 512, 12, 4, **GRANITE, model_type="granitemoehybrid", layer_types=["mamba", "attention"],
        num_local_experts=64, num_experts_per_tok=6, shared_intermediate_size=1024, position_embedding_type="nope",
        mamba_n_heads=48, mamba_d_state=128, mamba_expand=2,
    ),
    "Qwen3-30B-A3B": shape(
        2048, 6144, 32, 4, model_type="qwen3_moe", head_dim=128, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, norm_topk_prob=True, rope_theta=1e6, sliding_window=None,
    ),
    "Qwen3.5-35B-A3B": multimodal("qwen3_5_moe", shape(
        2048, 512, 16, 2, model_type="qwen3_5_moe_text", head_dim=256, layer_types=tiny.LAYERS[1:3], num_experts=256,
        num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512, linear_num_key_heads=16,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128, rope_parameters=dict(
            rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[11, 11, 10],
        ),
    ), dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=16)),
}  # fmt: skip
NARROW = dict(hidden_size=384, intermediate_size=64, moe_intermediate_size=16, block_ff_dim=96)
# A tensor that the publisher's files have. transformers has another name for most of them.
STORED = {
    "gemma-3-27b": r"language_model\.model\.layers\.0\.mlp\.up_proj\.weight",
    "gemma-4-26B-A4B": r"model\.language_model\.layers\.0\.experts\.gate_up_proj",
    "Mistral-Small-3": r"language_model\.lm_head\.weight",
    "granite-4.0-h-tiny": r".*block_sparse_moe\.input_linear\.weight",
    "Qwen3-30B-A3B": r".*mlp\.experts\.127\.up_proj\.weight",
    "Qwen3.5-35B-A3B": r"model\.language_model\.layers\.0\.mlp\.experts\.gate_up_proj",
}


def write(folder, name, narrow=True):
    settings = deepcopy(PUBLISHED[name])
    text = settings.get("text_config", settings)
    text |= {key: value for key, value in NARROW.items() if narrow and key in text}
    if (
        narrow and text["model_type"] == "phi3"
    ):  # Its heads keep their width only if they are fewer.
        text |= {key: text[key] // 8 for key in ("num_attention_heads", "num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(settings))
    kind = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    module = kind.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    tiny.randomise(module).save_pretrained(folder, save_original_format="Qwen3.5" not in name)
    (folder / "config.json").write_text(json.dumps(settings | dict(torch_dtype="bfloat16")))
    tiny.tokenizer().save_pretrained(folder)
    return kind


@pytest.mark.parametrize("narrow", [True, pytest.param(False, marks=pytest.mark.published)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_logits_are_transformers_on_a_warm_start(tmp_path, name, narrow):
    kind, tokens = write(tmp_path, name, narrow), tiny.tokens(24)
    assert any(re.fullmatch(STORED.get(name, ".*"), x) for x in load_file(tmp_path / "model.safetensors"))  # fmt: skip
    with torch.no_grad():
        oracle = kind.from_pretrained(tmp_path, dtype=torch.float32)
        expected = oracle(torch.tensor([tokens]), use_cache=False).logits[0]
    del oracle
    tiny.load(tmp_path)
    assert isinstance(open_checkpoint(tmp_path, "cpu"), prepared.Prepared)
    assert expected.std() > 0.1
    found = tiny.logits(tiny.load(tmp_path).model, tokens)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_experts_in_several_precisions_load_without_being_prepared(tmp_path):
    folder, tokens = tiny.save(tmp_path, "qwen3_moe"), tiny.tokens(20)
    tensors, name = load_file(file := tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.10.up_proj.weight"  # fmt: skip
    save_file(tensors | {name: tensors[name].double()}, file, {"format": "pt"})
    found = tiny.logits(tiny.load(folder).model, tokens)
    assert torch.equal(found, tiny.logits(tiny.model("qwen3_moe"), tokens))
    assert not isinstance(open_checkpoint(folder, "cpu"), prepared.Prepared)


def test_fp8_weights_are_refused_with_a_way_out(tmp_path):
    settings = PUBLISHED["Ministral-3-3B"] | dict(quantization_config=dict(quant_method="fp8"))
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(SelfspecError, match="quantised checkpoint.*-BF16"):
        tiny.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("phi3", dict(sliding_window="8"), "'sliding_window' expected int"),
        ("phi3", dict(num_hidden_layers=0), "num_hidden_layers=0"),
        ("phi3", dict(model_type=None), "has no model_type"),
        ("gemma4_text", dict(rope_parameters={}), "cannot load the configuration"),
        (
            "lfm2",
            dict(layer_types=["conv", "conv", "sliding_attention", "conv"]),
            "cannot run this",
        ),
    ],
)
def test_a_broken_configuration_gets_a_short_error(tmp_path, family, change, words):
    file = Path(tiny.save(tmp_path, family), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SelfspecError, match=words):
        tiny.load(tmp_path)
