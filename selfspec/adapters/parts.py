"""Describes the modules that many families share. What is one family's alone is in its adapter.

Where a module differs, make the types of `description.py` yourself, or `replace` a field. RoPE
pairs each column with the one half a rotation's width on, as Llama's `rotate_half` does.

For layer norms or an MLP with no gate, copy `gpt2.py`; for joined matrices, `phi3.py`; for norms
after a block or by 1 + weight, `gemma3.py`; for query and key norms under other names, `lfm2.py`;
for windows or layers without RoPE, `smollm3.py`; for multipliers, `granite.py`; for blocks side by
side, `falcon_h1.py`; and for experts, `qwen3_moe.py`.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from selfspec.adapters.checks import Unsupported, activation, checked_top
from selfspec.description import (
    Attention,
    Block,
    Description,
    Experts,
    Linear,
    Mamba2,
    Mlp,
    Norm,
    Rope,
    Slice,
    Stage,
)


def cut(whole: Slice, widths: Iterable[int]) -> list[Slice]:
    bounds = pairwise(accumulate(widths, initial=whole.start))
    return [replace(whole, start=start, stop=stop) for start, stop in bounds]


class Parts:
    """Its methods take transformers' modules, and return their descriptions."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._config = module.config.get_text_config()
        self._positions: int = self._config.max_position_embeddings
        self._names = {parameter: name for name, parameter in module.named_parameters()}

    def name(self, parameter: Tensor) -> str:
        return self._names[parameter]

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

    def matrix(self, parameter: Tensor) -> Linear:
        """A bare weight, such as an embedding's. Its last axis has the inputs."""
        return Linear((Slice(self.name(parameter), 0, parameter.shape[:-1].numel()),))

    def norm(self, *modules: Any, offset: float = 0, group: int = 0) -> Norm:
        """`modules` side by side, all of one width. By default each normalises its own columns."""
        first = modules[0]
        if len({len(module.weight) for module in modules}) > 1:
            raise Unsupported("a norm beside one of another width", "norms of equal widths")
        return Norm(
            tuple(self.name(module.weight) for module in modules),
            first.eps if hasattr(first, "eps") else first.variance_epsilon,
            group or len(first.weight),
            offset,
            isinstance(first, nn.LayerNorm),
            self.bias(first),
        )

    def rope(self, rotary: Any, layer_type: str = "") -> Rope:
        """Some families have a RoPE for each type of layer."""
        prefix = layer_type and f"{layer_type}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq")
        return Rope(tuple(frequencies.tolist()), getattr(rotary, f"{prefix}attention_scaling"))

    def window(self, size: int | None) -> int:
        if size and size < 0:
            raise Unsupported(f"sliding_window={size}", "a window of 1 or more")
        return size if size and size < self._positions else 0

    def attention(
        self,
        module: Any,
        rope: Rope | None,
        *,
        project: Linear | None = None,
        window: int | None = None,
        norm_offset: float = 0,
        out_scale: float = 1,
    ) -> Attention:
        """Llama's attention module and its relatives."""
        width, norm = module.head_dim, None
        heads = module.o_proj.in_features // width
        key_heads = heads // module.num_key_value_groups
        if hasattr(module, "q_norm"):
            norms = [module.q_norm, module.k_norm]
            if len(module.q_norm.weight) == width:  # Each head has the same one.
                norms = [module.q_norm] * heads + [module.k_norm] * key_heads
            norm = self.norm(*norms, offset=norm_offset)
        project = project or self.linear(module.q_proj, module.k_proj, module.v_proj)
        out, window = self.linear(module.o_proj, scale=out_scale), self.window(window)
        return Attention(project, out, key_heads, width, module.scaling, rope, norm, window)

    def mlp(self, module: Any, act: str, gate_scale: float = 1, out_scale: float = 1) -> Mlp:
        project = Linear((self.slice(module.gate_proj, gate_scale), self.slice(module.up_proj)))
        return Mlp(project, self.linear(module.down_proj, scale=out_scale), activation(act))

    def experts(self, module: Any, router: Any, act: str, **more: Any) -> Experts:
        """`more` holds the optional fields of `Experts`."""
        project, out = self.matrix(module.gate_up_proj), self.matrix(module.down_proj)
        scores, top = self.matrix(router.weight), checked_top(router.top_k, len(router.weight))
        return Experts(project, out, activation(act), scores, top, **more)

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

    def layer(self, module: Any, mixer: Block, *mlps: Block, offset: float = 0) -> list[Stage]:
        """Llama's layer, with its names for the two norms."""
        return [
            Stage(self.norm(module.input_layernorm, offset=offset), (mixer,)),
            Stage(self.norm(module.post_attention_layernorm, offset=offset), mlps),
        ]

    def model(self, layers: Iterable[Sequence[Stage]], norm: Norm, **more: Any) -> Description:
        """`more` holds the optional fields of `Description`.

        If a program lowers `num_hidden_layers`, transformers runs only that many of the layers.
        """
        return Description(
            self.matrix(self._module.get_input_embeddings().weight),
            tuple(map(tuple, layers))[: self._config.num_hidden_layers],
            norm,
            self.linear(self._module.get_output_embeddings()),
            self._positions,
            **more,
        )
