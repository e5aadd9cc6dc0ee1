"""From transformers' modules to a description. Each file with `MODEL_TYPES` is an adapter.

- `MODEL_TYPES` also has the name of any multimodal model that holds the text model.
- `check(config)` gets the text model's configuration before any weights are read. It raises
  `Unsupported` for each option that would change the arithmetic and that `describe` leaves out.
- `describe(body, parts)` gets the text model without its LM head, such as `LlamaModel`.
- `restore_constants(body)` is optional. It puts back constants that loading in bf16 rounded.
- `prediction_layer(body)` is optional, for a layer that is laid out as in `qwen3_5.py`.
"""

import difflib
import pkgutil
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from selfspec.adapters.checks import Unsupported
from selfspec.adapters.parts import Parts
from selfspec.description import Description, PredictionLayer
from selfspec.errors import SelfspecError

_MODULES = [import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}.")]
ADAPTERS: dict[str, ModuleType] = {
    name: module for module in _MODULES for name in getattr(module, "MODEL_TYPES", ())
}


def check_family(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in ADAPTERS:
        nearest = difflib.get_close_matches(str(model_type), ADAPTERS, cutoff=0.55)
        others = "the nearest supported:" if nearest else "those that are:"
        raise SelfspecError(
            f"model type {model_type!r} is not supported; {others} "
            f"{', '.join(nearest or ADAPTERS)}. A family takes one short file: see "
            "'Adding a family' in docs/families.md"
        )


def check_config(config: Any) -> ModuleType:
    """Refuses what its adapter does not implement, before any weights are read, or returns that."""
    text = config.get_text_config()
    check_family(config.model_type)
    check_family(text.model_type)
    if any(getattr(x, "quantization_config", None) for x in (config, text)):
        raise Unsupported(
            "a quantised checkpoint",
            "bf16, fp16 and fp32 weights, often published under the same name with -BF16",
        )
    (adapter := ADAPTERS[text.model_type]).check(text)
    if not getattr(text, "is_causal", True):
        raise Unsupported("is_causal=False", "causal self-attention")
    if text.num_hidden_layers < 1:
        raise Unsupported(f"num_hidden_layers={text.num_hidden_layers}", "1 or more")
    return adapter


def restore_constants(module: Any) -> None:
    """Loading in half precision rounds the constants that some families keep in tensors."""
    body = module.get_decoder()
    if restore := getattr(ADAPTERS[body.config.model_type], "restore_constants", None):
        restore(body)


def describe(module: Any) -> Description:
    """Of a multimodal model, it describes the text model."""
    if any(type(x).__module__.startswith("peft.") for x in module.modules()):
        raise Unsupported(
            "a PEFT model in memory", "an adapter's folder, or merge any adapters first"
        )
    described: Description = check_config(module.config).describe(
        module.get_decoder(), Parts(module)
    )
    return described


def describe_prediction(module: Any) -> tuple[PredictionLayer, dict[str, tuple[int, ...]]] | None:
    """The prediction layer that this model would have, and its tensors' shapes by name."""
    body = module.get_decoder()
    if not (make := getattr(ADAPTERS[body.config.model_type], "prediction_layer", None)):
        return None
    with torch.device("meta"):
        outline, layer = make(body)
    return layer, {name: tuple(x.shape) for name, x in outline.named_parameters()}
