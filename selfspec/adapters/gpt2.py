"""GPT-2: layer norms, learned positions and an ungated MLP."""

from typing import Any

from selfspec.adapters.parts import Parts, activation
from selfspec.description import Attention, Description, Mlp, Stage


def describe(module: Any, parts: Parts) -> Description:
    body, act = module.transformer, activation(module.config.activation_function)

    def stages(layer: Any) -> list[Stage]:
        attn = layer.attn
        project, out = parts.linear(attn.c_attn), parts.linear(attn.c_proj)
        attention = Attention(project, out, attn.num_heads, attn.head_dim, attn.scaling)
        mlp = Mlp(parts.linear(layer.mlp.c_fc), parts.linear(layer.mlp.c_proj), act)
        return [Stage(parts.norm(layer.ln_1), (attention,)), Stage(parts.norm(layer.ln_2), (mlp,))]

    layers = map(stages, body.h)
    return parts.model(layers, parts.norm(body.ln_f), positions=parts.embedding(body.wpe))
