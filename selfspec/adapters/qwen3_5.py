"""Qwen3.5's text model: gated DeltaNet layers interleaved with gated attention layers."""

from typing import Any

from selfspec.adapters.parts import Parts, cut
from selfspec.description import Attention, DeltaNet, Description, Linear, Stage


def describe(module: Any, parts: Parts) -> Description:
    body = getattr(module.model, "language_model", module.model)

    def stages(layer: Any) -> list[Stage]:
        mixer = (
            _attention(layer.self_attn, body.rotary_emb, parts)
            if hasattr(layer, "self_attn")
            else _deltanet(layer.linear_attn, parts)
        )
        mlp = parts.mlp(layer.mlp, body.config.hidden_act)
        return [
            Stage(parts.norm(layer.input_layernorm, offset=1), (mixer,)),
            Stage(parts.norm(layer.post_attention_layernorm, offset=1), (mlp,)),
        ]

    return parts.model(map(stages, body.layers), parts.norm(body.norm, offset=1))


def _attention(module: Any, rotary: Any, parts: Parts) -> Attention:
    """`q_proj` holds [query | gate] for each head; we move the gates to the end."""
    whole, width = parts.slice(module.q_proj), module.head_dim
    halves = cut(whole, [width] * (whole.stop // width))
    keys, values = parts.slice(module.k_proj), parts.slice(module.v_proj)
    project = Linear((*halves[::2], keys, values, *halves[1::2]))
    return parts.attention(module, rotary, project=project, norm_offset=1)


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
