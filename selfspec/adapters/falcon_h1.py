"""Falcon-H1: attention and Mamba-2 side by side, with a multiplier on nearly everything."""

from typing import Any

import torch
from msgspec.structs import replace

from selfspec.adapters.checks import check_usual
from selfspec.adapters.parts import Parts, cut
from selfspec.description import Attention, Description, Linear, Mamba2, Stage

MODEL_TYPES = ("falcon_h1",)
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    config, rope = body.config, parts.rope(body.rotary_emb)

    def attention(attn: Any) -> Attention:
        q, v = parts.slice(attn.q_proj), parts.slice(attn.v_proj)
        k = parts.slice(attn.k_proj, config.key_multiplier)
        project = Linear((q, k, v), config.attention_in_multiplier)
        scale = config.attention_out_multiplier
        return parts.attention(attn, rope, project=project, out_scale=scale)

    def mamba(mixer: Any) -> Mamba2:
        sections = cut(parts.slice(mixer.in_proj), _sections(mixer, config))
        scaled = (replace(x, scale=float(mixer.mup_vector.flatten()[x.start])) for x in sections)
        project = Linear(tuple(scaled), config.ssm_in_multiplier)
        group = mixer.intermediate_size // mixer.n_groups
        norm = parts.norm(mixer.norm, group=group) if config.mamba_rms_norm else None
        scale = config.ssm_out_multiplier
        return parts.mamba2(mixer, project, norm, scale, config.mamba_norm_before_gate)

    def stages(layer: Any) -> list[Stage]:
        mixers = attention(layer.self_attn), mamba(layer.mamba)
        mlp = parts.mlp(layer.feed_forward, config.hidden_act, *config.mlp_multipliers)
        return [
            Stage(parts.norm(layer.input_layernorm), mixers),
            Stage(parts.norm(layer.pre_ff_layernorm), (mlp,)),
        ]

    return parts.model(
        map(stages, body.layers),
        parts.norm(body.final_layernorm),
        embedding_scale=config.embedding_multiplier,
        logit_scale=config.lm_head_multiplier,
    )


def restore_constants(body: Any) -> None:
    """The multipliers of `in_proj`'s outputs, from the configuration."""
    config = body.config
    for mixer in (layer.mamba for layer in body.layers):
        widths = torch.tensor(_sections(mixer, config))
        exact = torch.tensor(config.ssm_multipliers, dtype=torch.float32).repeat_interleave(widths)
        mixer.mup_vector = exact.view_as(mixer.mup_vector).to(mixer.mup_vector.device)


def _sections(mixer: Any, config: Any) -> list[int]:
    """The widths of `in_proj`'s outputs: [z | x | B | C | dt]."""
    inner, state = mixer.intermediate_size, config.mamba_n_groups * config.mamba_d_state
    return [inner, inner, state, state, config.mamba_n_heads]
