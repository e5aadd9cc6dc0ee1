"""SmolLM3: Llama, with no RoPE in some layers."""

from typing import Any

from selfspec.adapters.checks import check_usual
from selfspec.adapters.parts import Parts
from selfspec.description import Description, Stage

MODEL_TYPES = ("smollm3",)
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    config, rope = body.config, parts.rope(body.rotary_emb)

    def stages(layer: Any, layer_type: str) -> list[Stage]:
        attn = layer.self_attn
        window = config.sliding_window if layer_type == "sliding_attention" else None
        attention = parts.attention(attn, rope if attn.use_rope else None, window=window)
        return parts.layer(layer, attention, parts.mlp(layer.mlp, config.hidden_act))

    return parts.model(map(stages, body.layers, config.layer_types), parts.norm(body.norm))
