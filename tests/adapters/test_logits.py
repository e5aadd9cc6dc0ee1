"""transformers' own forward is the oracle."""

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3_5ForConditionalGeneration

from selfspec.errors import SelfspecError
from selfspec.kernels.torch.backend import as_tensor

SCALED = dict(rope_theta=500.0, factor=8.0, original_max_position_embeddings=128)
OPTIONS = [(family, {}) for family in tiny.FAMILIES] + [
    ("llama", dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True, head_dim=48)),
    ("llama", dict(hidden_act="gelu", num_key_value_heads=1)),
    ("llama", dict(hidden_act="relu", num_key_value_heads=4)),
    ("llama", dict(rope_parameters=dict(rope_type="linear", rope_theta=500.0, factor=4.0))),
    ("llama", dict(rope_parameters=dict(SCALED, rope_type="yarn"))),
    ("llama", dict(rope_parameters=dict(SCALED, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0))),
    ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, n_inner=50)),
    ("gpt2", dict(scale_attn_weights=False, tie_word_embeddings=False)),
    ("mistral", dict(sliding_window=None)),
    ("qwen2", dict(use_sliding_window=True, sliding_window=7, max_window_layers=2)),
    ("qwen3", dict(use_sliding_window=True, sliding_window=40, max_window_layers=1, attention_bias=True)),
    ("falcon_h1", dict(mamba_rms_norm=True, mamba_norm_before_gate=True, mamba_n_groups=2)),
    ("falcon_h1", dict(mamba_rms_norm=True, mamba_norm_before_gate=False, mamba_n_groups=2)),
    ("falcon_h1", dict(attention_bias=True, mlp_bias=True, mamba_proj_bias=True, projectors_bias=True)),
    ("falcon_h1", dict(mamba_conv_bias=False, mamba_d_conv=2, tie_word_embeddings=True)),
    ("falcon_h1", dict(time_step_limit=(0.5, 0.8), hidden_act="gelu")),
    ("qwen3_5_text", dict(attention_bias=True, linear_num_value_heads=2, linear_value_head_dim=80)),
    ("qwen3_5_text", dict(linear_conv_kernel_dim=3, tie_word_embeddings=True)),
    ("granitemoehybrid", dict(position_embedding_type="rope", mamba_n_groups=2)),
    ("granitemoehybrid", dict(attention_bias=True, mamba_proj_bias=True, mamba_conv_bias=False)),
    ("granite", dict(attention_bias=True, mlp_bias=True)),
    ("smollm3", dict(use_sliding_window=True, sliding_window=9, no_rope_layer_interval=2)),
    ("phi3", dict(sliding_window=30, partial_rotary_factor=0.6)),
    ("ministral3", dict(sliding_window=30)),
    ("lfm2", dict(conv_bias=True, conv_L_cache=4, block_auto_adjust_ff_dim=True, block_multiple_of=16)),
    ("qwen3_moe", dict(norm_topk_prob=False, mlp_only_layers=[1], moe_intermediate_size=32, use_sliding_window=True, sliding_window=9)),
    ("granitemoe", dict(num_local_experts=2, num_experts_per_tok=2)),
    ("gemma3_text", dict(attention_bias=True, rope_scaling=dict(rope_type="linear", factor=8.0))),
    ("gemma4_text", dict(attention_bias=True, num_kv_shared_layers=1, final_logit_softcapping=None)),
]  # fmt: skip


def assert_matches(module, model):
    tokens = tiny.tokens(110)  # More than one chunk.
    with torch.no_grad():
        expected = module.float()(torch.tensor([tokens]), use_cache=False).logits[0]
    assert expected.std() > 0.3
    torch.testing.assert_close(tiny.logits(model, tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("family", "options"), OPTIONS)
def test_logits_match(family, options, backend):
    module = tiny.build(family, **options)
    assert_matches(module, tiny.ours(module, backend))


@pytest.mark.parametrize(("family", "options"), OPTIONS)
def test_long_chunks_in_torch_match_numbas_row_by_row_sums(family, options):
    """Two long chunks, each of two spans of a scan, and then a short one."""
    module, tokens = tiny.build(family, **options), tiny.tokens(340)
    models = tiny.ours(module, "torch", chunk=150), tiny.ours(module)
    torch.testing.assert_close(*(tiny.logits(x, tokens) for x in models), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_stay_narrow_and_lose_nothing(dtype):
    module = tiny.build("falcon_h1").to(dtype)
    model = tiny.ours(module)
    assert as_tensor(model.lm_head.matrix.packed).dtype == dtype
    assert_matches(module, model)


def test_multimodal_qwen_runs_its_text_model(tmp_path):
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=40)
    text = tiny.COMMON | tiny.FAMILIES["qwen3_5_text"]
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    module = tiny.randomise(Qwen3_5ForConditionalGeneration(config))
    assert_matches(module, tiny.ours(module))
    module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_matches(module, tiny.load(tmp_path).model)


REAL_LAYERS = {
    "falcon_h1": dict(
        num_hidden_layers=2, intermediate_size=2048, num_attention_heads=8, head_dim=64,
        mamba_d_ssm=1536, mamba_n_heads=24, mamba_d_head=64, mamba_d_state=128,
    ),
    "qwen3_5_text": dict(
        num_hidden_layers=2, layer_types=tiny.LAYERS[1:3], intermediate_size=3584,
        num_attention_heads=8, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16,
        linear_key_head_dim=128, linear_value_head_dim=128,
    ),
}  # fmt: skip


@pytest.mark.parametrize("family", REAL_LAYERS)
def test_layers_of_the_published_widths_from_disk(family, tmp_path):
    module = tiny.build(family, hidden_size=1024, **REAL_LAYERS[family]).bfloat16()
    module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches(oracle, tiny.load(tmp_path).model)


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        (
            "gemma",
            {},
            "'gemma' is not supported; the nearest supported: gemma4, gemma3.*Adding a family",
        ),
        ("gemma3_text", dict(final_logit_softcapping=30.0), "final_logit_softcapping=30"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma4_text", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("mistral", dict(sliding_window=-3), "sliding_window=-3"),
        ("qwen3_moe", dict(num_experts_per_tok=99), "99 of 12 experts"),
        ("gemma4_text+experts", dict(top_k_experts=0), "0 of 12 experts"),
        ("llama", dict(hidden_act="mish"), "'mish' is not supported; supported: silu"),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0)), "'dynamic'"),
        ("gpt2", dict(add_cross_attention=True), "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_refused(family, options, words):
    with pytest.raises(SelfspecError, match=words):
        tiny.ours(tiny.build(family, **options))
