"""Llama, and those that add only biases, q and k norms or a window: Qwen2, Qwen3, Mistral."""

from typing import Any

from selfspec.adapters.checks import check_usual
from selfspec.adapters.parts import Parts
from selfspec.description import Description, Stage

MODEL_TYPES = "llama", "mistral", "qwen2", "qwen3"
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    config, rope = body.config, parts.rope(body.rotary_emb)
    shared_window = config.sliding_window if config.model_type == "mistral" else None

    def stages(layer: Any) -> list[Stage]:
        window = getattr(layer.self_attn, "sliding_window", shared_window)
        attention = parts.attention(layer.self_attn, rope, window=window)
        return parts.layer(layer, attention, parts.mlp(layer.mlp, config.hidden_act))

    return parts.model(map(stages, body.layers), parts.norm(body.norm))
