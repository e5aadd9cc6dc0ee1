"""Qwen3.5: gated DeltaNet layers interleaved with gated attention layers, with experts or not."""

from copy import deepcopy
from typing import Any

from msgspec.structs import replace
from torch import nn

from selfspec.adapters.checks import check_usual
from selfspec.adapters.parts import Parts, cut
from selfspec.description import (
    Attention,
    Block,
    DeltaNet,
    Description,
    Linear,
    PredictionLayer,
    Rope,
    Stage,
)

MODEL_TYPES = "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"
check = check_usual


def describe(body: Any, parts: Parts) -> Description:
    rope = parts.rope(body.rotary_emb)
    layers = (_stages(layer, rope, body.config.hidden_act, parts) for layer in body.layers)
    return parts.model(layers, parts.norm(body.norm, offset=1))


def prediction_layer(body: Any) -> tuple[Any, PredictionLayer]:
    """transformers drops this layer, so we make its modules, under the checkpoint's names."""
    config, width = deepcopy(body.config), body.config.hidden_size
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    mtp = nn.ModuleDict({"fc": nn.Linear(2 * width, width, bias=False)})
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        mtp[name] = type(body.norm)(width, config.rms_norm_eps)
    layer = type(body.layers[0])(config, 0)
    mtp["layers"] = nn.ModuleList([layer])
    outline: Any = nn.ModuleDict({"mtp": mtp})
    outline.config = config

    parts = Parts(outline)
    return outline, PredictionLayer(
        parts.norm(mtp["pre_fc_norm_embedding"], mtp["pre_fc_norm_hidden"], offset=1),
        parts.linear(mtp["fc"]),
        tuple(_stages(layer, parts.rope(body.rotary_emb), config.hidden_act, parts)),
        parts.norm(mtp["norm"], offset=1),
    )


def _stages(layer: Any, rope: Rope, act: str, parts: Parts) -> list[Stage]:
    mixer = (
        _attention(layer.self_attn, rope, parts)
        if hasattr(layer, "self_attn")
        else _deltanet(layer.linear_attn, parts)
    )
    return parts.layer(layer, mixer, *_mlps(layer.mlp, act, parts), offset=1)


def _mlps(module: Any, act: str, parts: Parts) -> list[Block]:
    if not hasattr(module, "experts"):
        return [parts.mlp(module, act)]
    shared = parts.mlp(module.shared_expert, act)
    gated = Linear((*shared.project.slices, parts.slice(module.shared_expert_gate)))
    return [parts.experts(module.experts, module.gate, act), replace(shared, project=gated)]


def _attention(module: Any, rope: Rope, parts: Parts) -> Attention:
    """`q_proj` holds [query | gate] for each head; we move the gates to the end."""
    whole, width = parts.slice(module.q_proj), module.head_dim
    halves = cut(whole, [width] * (whole.stop // width))
    keys, values = parts.slice(module.k_proj), parts.slice(module.v_proj)
    project = Linear((*halves[::2], keys, values, *halves[1::2]))
    return parts.attention(module, rope, project=project, norm_offset=1)


def _deltanet(module: Any, parts: Parts) -> DeltaNet:
    return DeltaNet(
        **parts.recurrence(module),
        project=parts.linear(
            module.in_proj_z, module.in_proj_qkv, module.in_proj_a, module.in_proj_b
        ),
        key_heads=module.num_k_heads,
        key_width=module.head_k_dim,
        norm=parts.norm(*[module.norm] * module.num_v_heads),
        norm_before_gate=True,
    )
