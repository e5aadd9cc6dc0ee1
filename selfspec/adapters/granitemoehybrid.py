"""Granite 4.0-H without experts: Mamba-2 layers interleaved with attention layers."""

from typing import Any

from selfspec.adapters.parts import Parts, activation
from selfspec.description import Block, Description, Mlp, Stage


def describe(module: Any, parts: Parts) -> Description:
    body, config = module.model, module.config
    scale = config.residual_multiplier

    def mixer(layer: Any) -> Block:
        if (mamba := layer.mamba) is None:
            return parts.attention(layer.self_attn, body.rotary_emb, out_scale=scale)
        # In older transformers, the norm spans all the groups.
        norm = parts.norm(mamba.norm, group=getattr(mamba.norm, "group_size", 0))
        return parts.mamba2(mamba, parts.linear(mamba.in_proj), norm, scale)

    def stages(layer: Any) -> list[Stage]:
        up = parts.linear(layer.shared_mlp.input_linear)
        down = parts.linear(layer.shared_mlp.output_linear, scale=scale)
        mlp = Mlp(up, down, activation(config.hidden_act))
        return [
            Stage(parts.norm(layer.input_layernorm), (mixer(layer),)),
            Stage(parts.norm(layer.post_attention_layernorm), (mlp,)),
        ]

    return parts.model(
        map(stages, body.layers),
        parts.norm(body.norm),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
