"""GPT-2: layer norms, learned positions and an ungated MLP."""

from typing import Any

from selfspec.adapters.parts import Parts, activation
from selfspec.blocks.attention import Attention
from selfspec.blocks.mlp import Mlp
from selfspec.blocks.model import Model, Stage


def adapt(module: Any, parts: Parts) -> Model:
    body, act = module.transformer, activation(module.config.activation_function)

    def stages(layer: Any) -> list[Stage]:
        backend, attn = parts.backend(layer), layer.attn
        project, out = parts.linear(attn.c_attn), parts.linear(attn.c_proj)
        attention = Attention(backend, project, out, attn.num_heads, attn.head_dim, attn.scaling)
        mlp = Mlp(backend, parts.linear(layer.mlp.c_fc), parts.linear(layer.mlp.c_proj), act)
        return [(parts.norm(layer.ln_1), [attention]), (parts.norm(layer.ln_2), [mlp])]

    layers = map(stages, body.h)
    return parts.model(module, layers, parts.norm(body.ln_f), positions=parts.table(body.wpe))
