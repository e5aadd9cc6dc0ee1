"""Granite 4.0-H without experts: Mamba-2 layers interleaved with attention layers."""

from typing import Any

from selfspec.adapters.parts import Parts, activation
from selfspec.blocks.mlp import Mlp
from selfspec.blocks.model import Model, Stage


def adapt(module: Any, parts: Parts) -> Model:
    body, config = module.model, module.config
    scale = config.residual_multiplier

    def stages(layer: Any) -> list[Stage]:
        mixer = (
            parts.attention(layer.self_attn, body.rotary_emb, out_scale=scale)
            if layer.mamba is None
            else parts.mamba2(layer.mamba, out_scale=scale)
        )
        up = parts.linear(layer.shared_mlp.input_linear)
        down = parts.linear(layer.shared_mlp.output_linear, after=scale)
        mlp = Mlp(parts.backend(layer), up, down, activation(config.hidden_act))
        return [
            (parts.norm(layer.input_layernorm), [mixer]),
            (parts.norm(layer.post_attention_layernorm), [mlp]),
        ]

    return parts.model(
        module,
        map(stages, body.layers),
        parts.norm(body.norm),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
