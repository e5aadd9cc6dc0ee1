"""Gemma 4. The small ones share caches and embed each token for every layer; one has experts."""

from typing import Any

from msgspec.structs import replace

from selfspec.adapters import gemma3
from selfspec.adapters.checks import Unsupported, activation, checked_top
from selfspec.adapters.parts import Parts
from selfspec.description import (
    Attention,
    Description,
    Experts,
    LayerEmbedding,
    Linear,
    Norm,
    Stage,
)

MODEL_TYPES = "gemma4", "gemma4_text"
restore_constants = gemma3.restore_constants


def check(config: Any) -> None:
    gemma3.check_layers(config)
    if config.use_bidirectional_attention == "all":
        raise Unsupported("use_bidirectional_attention='all'", "causal self-attention on text")
    if config.num_kv_shared_layers >= config.num_hidden_layers:
        raise Unsupported("a model that reads another's cache", "one with a cache of its own")
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
        raise Unsupported("a token with no per-layer embedding", "a row for every token")


def describe(body: Any, parts: Parts) -> Description:
    def stages(layer: Any) -> list[Stage]:
        before, after = map(parts.norm, (layer.input_layernorm, layer.post_attention_layernorm))
        found = [Stage(before, (_attention(layer.self_attn, body, parts),), after)]
        found.append(_feed_forward(layer, parts))
        if layer.hidden_size_per_layer_input:
            after = parts.norm(layer.post_per_layer_input_norm)
            found.append(Stage(None, (_embedding(layer, body, parts),), after))
        return found

    return parts.model(
        map(stages, body.layers),
        parts.norm(body.norm),
        embedding_scale=float(body.embed_tokens.embed_scale),
        layer_scales=tuple(float(layer.layer_scalar) for layer in body.layers),
        logit_cap=body.config.final_logit_softcapping or 0.0,
    )


def _attention(x: Any, body: Any, parts: Parts) -> Attention:
    heads = x.o_proj.in_features // x.head_dim
    key_heads, source = heads // x.num_key_value_groups, None
    project, norm = parts.linear(x.q_proj), parts.norm(*[x.q_norm] * heads)
    if x.is_kv_shared_layer:
        owners = body.config.layer_types[: body.first_kv_shared_layer_idx]
        source = max(i for i, layer_type in enumerate(owners) if layer_type == x.layer_type)
    else:
        project = parts.linear(x.q_proj, x.k_proj, x.v_proj or x.k_proj)
        keys, values = (parts.name(x.k_norm.weight),) * key_heads, (None,) * key_heads
        norm = replace(norm, weights=norm.weights + keys + values)
    return Attention(
        project, parts.linear(x.o_proj), key_heads, x.head_dim, x.scaling,
        parts.rope(body.rotary_emb, x.layer_type), norm, parts.window(x.sliding_window),
        cache_of=source,
    )  # fmt: skip


def _feed_forward(x: Any, parts: Parts) -> Stage:
    act, norm = x.config.hidden_activation, parts.norm
    before, after = norm(x.pre_feedforward_layernorm), norm(x.post_feedforward_layernorm)
    mlp = parts.mlp(x.mlp, act)
    if not x.enable_moe_block:
        return Stage(before, (mlp,), after)
    experts = Experts(
        parts.matrix(x.experts.gate_up_proj),
        parts.matrix(x.experts.down_proj),
        activation(act),
        parts.linear(x.router.proj, scale=x.router.scalar_root_size),
        checked_top(x.config.top_k_experts, x.config.num_experts),
        scales=parts.name(x.router.per_expert_scale),
        router_norm=Norm((parts.name(x.router.scale),), x.router.eps, x.hidden_size),
    )
    own = (
        (norm(x.pre_feedforward_layernorm_2), norm(x.post_feedforward_layernorm_2)),
        (before, norm(x.post_feedforward_layernorm_1)),
    )
    return Stage(None, (experts, mlp), after, own_norms=own)


def _embedding(x: Any, body: Any, parts: Parts) -> LayerEmbedding:
    """The table and the context's matrix hold all the layers' parts side by side."""
    start, stop = (x.hidden_size_per_layer_input * i for i in (x.layer_idx, x.layer_idx + 1))
    context = parts.slice(body.per_layer_model_projection, body.per_layer_model_projection_scale)
    (table,) = parts.matrix(body.embed_tokens_per_layer.weight).slices
    return LayerEmbedding(
        parts.linear(x.per_layer_input_gate),
        parts.linear(x.per_layer_projection, scale=body.per_layer_input_scale),
        activation(x.config.hidden_activation),
        Linear((replace(context, start=start, stop=stop),)),
        parts.norm(body.per_layer_projection_norm),
        Linear((replace(table, inputs=(start, stop)),)),
        float(body.embed_tokens_per_layer.embed_scale),
    )
