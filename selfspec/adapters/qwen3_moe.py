"""Qwen3 with experts in place of the MLP, in all layers or in some."""

from typing import Any

from selfspec.adapters.checks import check_usual
from selfspec.adapters.parts import Parts
from selfspec.description import Block, Description, Stage

MODEL_TYPES = ("qwen3_moe",)
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    config, rope = body.config, parts.rope(body.rotary_emb)

    def mlp(module: Any) -> Block:
        if not hasattr(module, "experts"):
            return parts.mlp(module, config.hidden_act)
        normalise = config.norm_topk_prob
        return parts.experts(module.experts, module.gate, config.hidden_act, normalise=normalise)

    def stages(layer: Any) -> list[Stage]:
        attention = parts.attention(layer.self_attn, rope, window=config.sliding_window)
        return parts.layer(layer, attention, mlp(layer.mlp))

    return parts.model(map(stages, body.layers), parts.norm(body.norm))
