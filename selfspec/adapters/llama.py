"""Llama, and those that add only biases, q and k norms or a window: Qwen2, Qwen3, Mistral."""

from typing import Any

from selfspec.adapters.parts import Parts
from selfspec.description import Description, Stage


def describe(module: Any, parts: Parts) -> Description:
    body, config = module.model, module.config
    shared_window = config.sliding_window if config.model_type == "mistral" else None

    def stages(layer: Any) -> list[Stage]:
        window = getattr(layer.self_attn, "sliding_window", shared_window)
        attention = parts.attention(layer.self_attn, body.rotary_emb, window=window)
        mlp = parts.mlp(layer.mlp, config.hidden_act)
        return [
            Stage(parts.norm(layer.input_layernorm), (attention,)),
            Stage(parts.norm(layer.post_attention_layernorm), (mlp,)),
        ]

    return parts.model(map(stages, body.layers), parts.norm(body.norm))
