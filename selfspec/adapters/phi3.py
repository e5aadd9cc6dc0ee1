"""Phi-3 and Phi-4: Llama with its matrices joined, and in some, LongRoPE."""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from selfspec.adapters.checks import activation, check_rope
from selfspec.adapters.parts import Parts
from selfspec.description import Description, Mlp, Rope, Stage

MODEL_TYPES = ("phi3",)


def check(config: Any) -> None:
    activation(config.hidden_act)
    check_rope(config.rope_parameters, "longrope")


def describe(body: Any, parts: Parts) -> Description:
    config, rope, limit = body.config, parts.rope(body.rotary_emb), 0
    if body.rotary_emb.rope_type == "longrope":
        limit = config.rope_parameters["original_max_position_embeddings"]
        short = body.rotary_emb.original_inv_freq  # `inv_freq` is that of the last text that ran.
        long, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=limit + 1)
        rope = Rope(tuple(short.tolist()), rope.factor, tuple(long.tolist()))

    def stages(layer: Any) -> list[Stage]:
        attn, project = layer.self_attn, parts.linear(layer.self_attn.qkv_proj)
        attention = parts.attention(attn, rope, project=project, window=config.sliding_window)
        up, down = parts.linear(layer.mlp.gate_up_proj), parts.linear(layer.mlp.down_proj)
        return parts.layer(layer, attention, Mlp(up, down, activation(config.hidden_act)))

    return parts.model(map(stages, body.layers), parts.norm(body.norm), longest_short=limit)
