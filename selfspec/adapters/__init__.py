"""From transformers' modules to a description: a file for each family, named by `model_type`."""

from collections.abc import Callable
from typing import Any

from selfspec.adapters import falcon_h1, gpt2, granitemoehybrid, llama, qwen3_5
from selfspec.adapters.parts import Parts, Unsupported, activation
from selfspec.description import Description

ADAPTERS: dict[str, Callable[[Any, Parts], Description]] = {
    "falcon_h1": falcon_h1.describe,
    "gpt2": gpt2.describe,
    "granitemoehybrid": granitemoehybrid.describe,
    "llama": llama.describe,
    "mistral": llama.describe,
    "qwen2": llama.describe,
    "qwen3": llama.describe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
}
CONSTANTS: dict[str, Callable[[Any], None]] = {"falcon_h1": falcon_h1.restore_constants}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_config(config: Any) -> None:
    """Refuses what no adapter implements, before any weights are read."""
    text = config.get_text_config()
    if any(getattr(text, name, 0) for name in ("num_local_experts", "num_experts")):
        raise Unsupported(f"a mixture of experts ({config.model_type})", f"dense {families()}")
    check_family(config.model_type)
    if getattr(config, "quantization_config", None):
        raise Unsupported("a quantised checkpoint", "bf16, fp16 and fp32 weights")
    if getattr(text, "add_cross_attention", False) or not getattr(text, "is_causal", True):
        raise Unsupported("add_cross_attention or is_causal=False", "causal self-attention")
    rope = (getattr(text, "rope_parameters", None) or {}).get("rope_type", "default")
    if rope not in ROPE_TYPES:
        raise Unsupported(f"rope_type {rope!r}", ", ".join(ROPE_TYPES))
    activation(getattr(text, "hidden_act", None) or text.activation_function)


def check_family(model_type: object) -> None:
    if model_type not in ADAPTERS:
        experts = "a mixture of experts, " if "moe" in str(model_type) else ""
        raise Unsupported(f"{experts}model type {model_type!r}", families())


def families() -> str:
    return ", ".join(ADAPTERS)


def restore_constants(module: Any) -> None:
    """Loading in half precision rounds the constants that some families keep in tensors."""
    if restore := CONSTANTS.get(module.config.model_type):
        restore(module)


def describe(module: Any) -> Description:
    check_config(module.config)
    return ADAPTERS[module.config.model_type](module, Parts(module))
