"""GPT-2: layer norms, learned positions and an ungated MLP."""

from typing import Any

from selfspec.adapters.checks import activation, check_off
from selfspec.adapters.parts import Parts
from selfspec.description import Attention, Description, Mlp, Stage

MODEL_TYPES = ("gpt2",)


def check(config: Any) -> None:
    activation(config.activation_function)
    check_off(config, "add_cross_attention")


def describe(body: Any, parts: Parts) -> Description:
    act = activation(body.config.activation_function)

    def stages(layer: Any) -> list[Stage]:
        attn = layer.attn
        project, out = parts.linear(attn.c_attn), parts.linear(attn.c_proj)
        attention = Attention(project, out, attn.num_heads, attn.head_dim, attn.scaling)
        mlp = Mlp(parts.linear(layer.mlp.c_fc), parts.linear(layer.mlp.c_proj), act)
        return [Stage(parts.norm(layer.ln_1), (attention,)), Stage(parts.norm(layer.ln_2), (mlp,))]

    layers = map(stages, body.h)
    return parts.model(layers, parts.norm(body.ln_f), positions=parts.matrix(body.wpe.weight))
