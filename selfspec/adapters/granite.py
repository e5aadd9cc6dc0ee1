"""Granite: Llama with multipliers. Its layers may have experts, and Mamba-2 for attention."""

from collections.abc import Iterator
from typing import Any

from selfspec.adapters.checks import activation, check_usual
from selfspec.adapters.parts import Parts
from selfspec.description import Block, Description, Mlp

MODEL_TYPES = "granite", "granitemoe", "granitemoehybrid"
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    config = body.config
    act, scale = config.hidden_act, config.residual_multiplier
    rope = body.rotary_emb and parts.rope(body.rotary_emb)

    def mixer(layer: Any) -> Block:
        if layer.self_attn:
            return parts.attention(layer.self_attn, rope, out_scale=scale)
        mamba = layer.mamba
        norm = parts.norm(mamba.norm, group=mamba.norm.group_size)
        return parts.mamba2(mamba, parts.linear(mamba.in_proj), norm, scale)

    def mlps(layer: Any) -> Iterator[Block]:
        if dense := getattr(layer, "mlp", None):
            yield parts.mlp(dense, act, out_scale=scale)
        if sparse := getattr(layer, "block_sparse_moe", None):
            yield parts.experts(sparse.experts, sparse.router, act, scale=scale)
        if shared := getattr(layer, "shared_mlp", None):
            down = parts.linear(shared.output_linear, scale=scale)
            yield Mlp(parts.linear(shared.input_linear), down, activation(act))

    return parts.model(
        (parts.layer(layer, mixer(layer), *mlps(layer)) for layer in body.layers),
        parts.norm(body.norm),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
