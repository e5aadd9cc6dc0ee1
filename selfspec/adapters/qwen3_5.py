"""Qwen3.5's text model: gated DeltaNet layers interleaved with gated attention layers."""

from typing import Any

import torch

from selfspec.adapters.parts import Parts
from selfspec.blocks.attention import Attention
from selfspec.blocks.block import Norm
from selfspec.blocks.model import Model, Stage
from selfspec.blocks.recurrent import DeltaNet


def adapt(module: Any, parts: Parts) -> Model:
    body = getattr(module.model, "language_model", module.model)

    def stages(layer: Any) -> list[Stage]:
        mixer = (
            _attention(layer.self_attn, body.rotary_emb, parts)
            if hasattr(layer, "self_attn")
            else _deltanet(layer.linear_attn, parts)
        )
        mlp = parts.mlp(layer.mlp, body.config.hidden_act)
        return [
            (parts.norm(layer.input_layernorm, offset=1), [mixer]),
            (parts.norm(layer.post_attention_layernorm, offset=1), [mlp]),
        ]

    return parts.model(module, map(stages, body.layers), parts.norm(body.norm, offset=1))


def _attention(module: Any, rotary: Any, parts: Parts) -> Attention:
    """`q_proj` holds [query | gate] for each head; we move the gates to the end."""
    wide = module.q_proj.out_features
    queries, gates = torch.arange(wide).view(-1, 2, module.head_dim).transpose(0, 1).flatten(1)
    keys_and_values = wide + torch.arange(2 * module.k_proj.out_features)
    order = torch.cat([queries, keys_and_values, gates])
    return parts.attention(module, rotary, norm_offset=1, order=order)


def _deltanet(module: Any, parts: Parts) -> DeltaNet:
    # Unit length is an RMS norm scaled by 1/sqrt(width); queries take that factor twice.
    width = module.head_k_dim
    scales = torch.tensor([1 / width, width**-0.5]).repeat_interleave(module.key_dim)
    return DeltaNet(
        **parts.recurrence(module),
        project=parts.linear(
            module.in_proj_z, module.in_proj_qkv, module.in_proj_a, module.in_proj_b
        ),
        out=parts.linear(module.out_proj),
        key_heads=module.num_k_heads,
        key_width=width,
        key_norm=Norm(parts.backend(module).vector(scales), 1e-6 / width, group=width),
        norm=parts.norm(module.norm, repeat=module.num_v_heads),
        norm_before_gate=True,
    )
