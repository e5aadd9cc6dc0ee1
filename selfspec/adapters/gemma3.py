"""Gemma 3: norms on both sides of each block, and mostly sliding layers with their own RoPE."""

from functools import partial
from typing import Any

import torch

from selfspec.adapters.checks import activation, check_off, check_rope
from selfspec.adapters.parts import Parts
from selfspec.description import Description, Stage

MODEL_TYPES = "gemma3", "gemma3_text"


def check(config: Any) -> None:
    check_layers(config)
    check_off(
        config, "use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping"
    )


def check_layers(config: Any) -> None:
    activation(config.hidden_activation)
    for layer_type in set(config.layer_types):
        check_rope(config.rope_parameters[layer_type])


def describe(body: Any, parts: Parts) -> Description:
    norm = partial(parts.norm, offset=1)

    def stages(x: Any) -> list[Stage]:
        attn, rope = x.self_attn, parts.rope(body.rotary_emb, x.self_attn.layer_type)
        attention = parts.attention(attn, rope, window=attn.sliding_window, norm_offset=1)
        mlp = parts.mlp(x.mlp, body.config.hidden_activation)
        return [
            Stage(norm(x.input_layernorm), (attention,), norm(x.post_attention_layernorm)),
            Stage(norm(x.pre_feedforward_layernorm), (mlp,), norm(x.post_feedforward_layernorm)),
        ]

    scale = float(body.embed_tokens.embed_scale)
    return parts.model(map(stages, body.layers), norm(body.norm), embedding_scale=scale)


def restore_constants(body: Any) -> None:
    for table in (x for x in body.children() if hasattr(x, "embed_scale")):
        exact = table.scalar_embed_scale
        table.embed_scale = table.embed_scale.new_tensor(exact, dtype=torch.float32)
