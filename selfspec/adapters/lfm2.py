"""LFM2: gated short convolutions interleaved with attention."""

from typing import Any

from selfspec.adapters.checks import check_rope
from selfspec.adapters.parts import Parts
from selfspec.description import Activation, Attention, Description, Mlp, ShortConvolution, Stage

MODEL_TYPES = ("lfm2",)


def check(config: Any) -> None:
    check_rope(config.rope_parameters)


def describe(body: Any, parts: Parts) -> Description:
    rope = parts.rope(body.rotary_emb)
    heads, key_heads = body.config.num_attention_heads, body.config.num_key_value_heads

    def attention(x: Any) -> Attention:
        project, out = parts.linear(x.q_proj, x.k_proj, x.v_proj), parts.linear(x.out_proj)
        norm = parts.norm(*[x.q_layernorm] * heads, *[x.k_layernorm] * key_heads)
        return Attention(project, out, key_heads, x.head_dim, x.scaling, rope, norm)

    def convolution(x: Any) -> ShortConvolution:
        project, out = parts.linear(x.in_proj), parts.linear(x.out_proj)
        return ShortConvolution(project, out, parts.name(x.conv.weight), parts.bias(x.conv))

    def stages(layer: Any) -> list[Stage]:
        mixer = attention(layer.self_attn) if layer.is_attention_layer else convolution(layer.conv)
        x = layer.feed_forward
        mlp = Mlp(parts.linear(x.w1, x.w3), parts.linear(x.w2), Activation.SILU)
        return [
            Stage(parts.norm(layer.operator_norm), (mixer,)),
            Stage(parts.norm(layer.ffn_norm), (mlp,)),
        ]

    return parts.model(map(stages, body.layers), parts.norm(body.embedding_norm))
