"""Ministral 3: Llama, with queries that grow past the length that it was first trained on."""

from typing import Any

from msgspec.structs import replace

from selfspec.adapters.checks import Unsupported, check_usual
from selfspec.adapters.parts import Parts
from selfspec.description import Description, Stage

MODEL_TYPES = "ministral3", "mistral3"  # The second is multimodal, and may also hold a `mistral`.
SCALING = "llama_4_scaling_beta", "original_max_position_embeddings"


def check(config: Any) -> None:
    check_usual(config)
    if any(config.rope_parameters.get(name) is None for name in SCALING):
        raise Unsupported("this RoPE", f"rope_parameters with {' and '.join(SCALING)}")


def describe(body: Any, parts: Parts) -> Description:
    config, rope = body.config, parts.rope(body.rotary_emb)
    growth, period = (config.rope_parameters[name] for name in SCALING)

    def stages(layer: Any) -> list[Stage]:
        attention = parts.attention(layer.self_attn, rope, window=config.sliding_window)
        attention = replace(attention, growth=growth, period=period)
        return parts.layer(layer, attention, parts.mlp(layer.mlp, config.hidden_act))

    return parts.model(map(stages, body.layers), parts.norm(body.norm))
