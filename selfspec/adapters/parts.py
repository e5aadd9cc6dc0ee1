"""Describes the modules that many families share. What is one family's alone is in its adapter."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from selfspec.description import (
    Activation,
    Attention,
    Description,
    Linear,
    Mamba2,
    Mlp,
    Norm,
    Rope,
    Slice,
    Stage,
)
from selfspec.errors import SelfspecError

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


def cut(whole: Slice, widths: Iterable[int]) -> list[Slice]:
    bounds = pairwise(accumulate(widths, initial=whole.start))
    return [replace(whole, start=start, stop=stop) for start, stop in bounds]


class Parts:
    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        self._names = {parameter: name for name, parameter in module.named_parameters()}

    def name(self, parameter: Tensor) -> str:
        return self._names[parameter]  # type: ignore[index]

    def bias(self, module: Any) -> str | None:
        return None if getattr(module, "bias", None) is None else self.name(module.bias)

    def slice(self, module: Any, scale: float = 1) -> Slice:
        """All the outputs of a linear layer."""
        if type(module) not in (nn.Linear, Conv1D):
            raise Unsupported(
                f"a {type(module).__module__}.{type(module).__name__} layer",
                "plain linear layers (merge any adapters first)",
            )
        transposed = isinstance(module, Conv1D)
        outputs = module.weight.shape[transposed]
        return Slice(self.name(module.weight), 0, outputs, self.bias(module), scale, transposed)

    def linear(self, *modules: Any, scale: float = 1) -> Linear:
        return Linear(tuple(self.slice(module, scale) for module in modules))

    def embedding(self, module: Any) -> Linear:
        return Linear((Slice(self.name(module.weight), 0, len(module.weight)),))

    def norm(self, *modules: Any, offset: float = 0, group: int = 0) -> Norm:
        """`modules` side by side. By default each normalises its own columns."""
        first = modules[0]
        return Norm(
            tuple(self.name(module.weight) for module in modules),
            first.eps if hasattr(first, "eps") else first.variance_epsilon,
            group or len(first.weight),
            offset,
            isinstance(first, nn.LayerNorm),
            self.bias(first),
        )

    def attention(
        self,
        module: Any,
        rotary: Any,
        *,
        project: Linear | None = None,
        window: int | None = None,
        norm_offset: float = 0,
        out_scale: float = 1,
    ) -> Attention:
        """Llama's attention module and its relatives."""
        width, norm, rope = module.head_dim, None, None
        heads, key_heads = module.o_proj.in_features // width, module.k_proj.out_features // width
        if hasattr(module, "q_norm"):
            norms = [module.q_norm] * heads + [module.k_norm] * key_heads
            norm = self.norm(*norms, offset=norm_offset)
        if rotary is not None:
            rope = Rope(tuple(rotary.inv_freq.tolist()), rotary.attention_scaling)
        project = project or self.linear(module.q_proj, module.k_proj, module.v_proj)
        out = self.linear(module.o_proj, scale=out_scale)
        return Attention(project, out, key_heads, width, module.scaling, rope, norm, window or 0)

    def mlp(self, module: Any, act: str, gate_scale: float = 1, out_scale: float = 1) -> Mlp:
        project = Linear((self.slice(module.gate_proj, gate_scale), self.slice(module.up_proj)))
        return Mlp(project, self.linear(module.down_proj, scale=out_scale), activation(act))

    def recurrence(self, module: Any, out_scale: float = 1) -> dict[str, Any]:
        """What Mamba-2's and DeltaNet's modules name alike."""
        return {
            "out": self.linear(module.out_proj, scale=out_scale),
            "taps": self.name(module.conv1d.weight),
            "tap_bias": self.bias(module.conv1d),
            "activation": activation(module.activation),
            "step_bias": self.name(module.dt_bias),
            "log_rate": self.name(module.A_log),
        }

    def mamba2(
        self, module: Any, project: Linear, norm: Norm | None, out_scale: float,
        norm_before_gate: bool = False,
    ) -> Mamba2:  # fmt: skip
        least, most = module.time_step_limit
        return Mamba2(
            **self.recurrence(module, out_scale),
            project=project,
            key_heads=module.n_groups,
            key_width=module.ssm_state_size,
            norm=norm,
            norm_before_gate=norm_before_gate,
            skip=self.name(module.D),
            least_step=least,
            most_step=None if math.isinf(most) else most,
        )

    def model(self, layers: Iterable[Sequence[Stage]], norm: Norm, **more: Any) -> Description:
        """`more` holds the optional fields of `Description`."""
        return Description(
            self.embedding(self._module.get_input_embeddings()),
            tuple(map(tuple, layers)),
            norm,
            self.linear(self._module.get_output_embeddings()),
            self._module.config.get_text_config().max_position_embeddings,
            **more,
        )
