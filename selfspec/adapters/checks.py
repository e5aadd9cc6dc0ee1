"""What adapters refuse a configuration with."""

from collections.abc import Mapping
from typing import Any

from selfspec.description import Activation
from selfspec.errors import SelfspecError

ROPE_TYPES = "default", "linear", "llama3", "yarn", "proportional"  # Their frequencies are fixed.
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "relu": Activation.RELU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


class Unsupported(SelfspecError):
    def __init__(self, what: str, supported: str) -> None:
        super().__init__(f"{what} is not supported; supported: {supported}")


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise Unsupported(f"activation {name!r}", ", ".join(ACTIVATIONS))
    return ACTIVATIONS[name]


def check_rope(parameters: Mapping[str, Any] | None, *more: str) -> None:
    """`more` names types that the adapter implements itself."""
    if (kind := (parameters or {}).get("rope_type", "default")) not in ROPE_TYPES + more:
        raise Unsupported(f"rope_type {kind!r}", ", ".join(ROPE_TYPES + more))


def check_off(config: Any, *options: str) -> None:
    for name in options:
        if value := getattr(config, name, None):
            raise Unsupported(f"{name}={value}", f"a {config.model_type} model without it")


def checked_top(top: int, experts: int) -> int:
    if not 1 <= top <= experts:
        raise Unsupported(f"taking {top} of {experts} experts", f"1 to {experts}")
    return top


def check_usual(config: Any) -> None:
    """For a family whose only choices are its activation and its RoPE."""
    activation(config.hidden_act)
    check_rope(config.rope_parameters)
