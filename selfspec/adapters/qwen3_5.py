"""Qwen3.5: gated DeltaNet layers interleaved with gated attention layers, with experts or not."""

from typing import Any

from msgspec.structs import replace

from selfspec.adapters.checks import check_usual
from selfspec.adapters.parts import Parts, cut
from selfspec.description import Attention, Block, DeltaNet, Description, Linear, Rope, Stage

MODEL_TYPES = "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    rope = parts.rope(body.rotary_emb)

    def stages(layer: Any) -> list[Stage]:
        mixer = (
            _attention(layer.self_attn, rope, parts)
            if hasattr(layer, "self_attn")
            else _deltanet(layer.linear_attn, parts)
        )
        return parts.layer(layer, mixer, *_mlps(layer.mlp, body.config.hidden_act, parts), offset=1)

    return parts.model(map(stages, body.layers), parts.norm(body.norm, offset=1))


def _mlps(module: Any, act: str, parts: Parts) -> list[Block]:
    if not hasattr(module, "experts"):
        return [parts.mlp(module, act)]
    shared = parts.mlp(module.shared_expert, act)
    gated = Linear((*shared.project.slices, parts.slice(module.shared_expert_gate)))
    return [parts.experts(module.experts, module.gate, act), replace(shared, project=gated)]


def _attention(module: Any, rope: Rope, parts: Parts) -> Attention:
    """`q_proj` holds [query | gate] for each head; we move the gates to the end."""
    whole, width = parts.slice(module.q_proj), module.head_dim
    halves = cut(whole, [width] * (whole.stop // width))
    keys, values = parts.slice(module.k_proj), parts.slice(module.v_proj)
    project = Linear((*halves[::2], keys, values, *halves[1::2]))
    return parts.attention(module, rope, project=project, norm_offset=1)


def _deltanet(module: Any, parts: Parts) -> DeltaNet:
    return DeltaNet(
        **parts.recurrence(module),
        project=parts.linear(
            module.in_proj_z, module.in_proj_qkv, module.in_proj_a, module.in_proj_b
        ),
        key_heads=module.num_k_heads,
        key_width=module.head_k_dim,
        norm=parts.norm(*[module.norm] * module.num_v_heads),
        norm_before_gate=True,
    )
