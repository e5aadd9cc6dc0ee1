"""A LoRA adapter as PEFT saves it, and what it makes of a model's weights."""

import json
import re
from collections import defaultdict
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from selfspec.kernels.torch.backend import as_tensor
from selfspec.loading.repository import Repository
from selfspec.loading.stored_weights import Lora, Place, places_in
from selfspec.loading.weights import renamer

# Settings that we apply, that the tensors' names and shapes show, or that only shape training.
KNOWN = {
    "peft_type", "base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora",
    "init_lora_weights", "r", "rank_pattern", "use_dora", "bias", "fan_in_fan_out",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
    "task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "eva_config",
    "runtime_config", "megatron_core", "qalora_group_size",
}  # fmt: skip
# Other ways to begin training, such as PiSSA, change the base weights too, and do not save them.
PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
TOWERS = re.compile("vision|visual|audio|multi_modal")  # No text goes through them.
ADVICE = "merge it into its model with PEFT's merge_and_unload, and load that"


class LoraAdapter:
    """Opening one refuses the kinds that we cannot apply."""

    def __init__(self, repository: Repository) -> None:
        self.config = config = json.loads((repository.folder / ADAPTER_CONFIG_NAME).read_bytes())
        refused = [name for name, value in config.items() if value and name not in KNOWN]
        if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
            refused = [f"init_lora_weights {start}"]
        if (kind := config.get("peft_type")) != "LORA":
            refused = [f"peft_type {kind}"]
        if refused:
            raise ValueError(f"{refused[0]} is not supported; {ADVICE}")
        if not repository.has(ADAPTER_SAFE_WEIGHTS_NAME):
            raise ValueError(f"it has no {ADAPTER_SAFE_WEIGHTS_NAME}; a .bin file is a pickle")
        (self.file,) = repository.fetch([ADAPTER_SAFE_WEIGHTS_NAME])
        with safe_open(self.file, "np"):  # It refuses a damaged file.
            self._tensors = places_in(self.file)
        if not self._tensors:
            raise ValueError(f"{ADAPTER_SAFE_WEIGHTS_NAME} holds no weights")

    @property
    def base(self) -> str:
        """The name of the model that it was trained on, if it says."""
        name, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        return f"{name}@{revision}" if name and revision else name or ""

    def apply(self, module: Any, places: dict[str, Place], widen: bool) -> None:
        """Changes the module's weights, and their `places`, alike.

        If it may `widen` them, the merged ones are in fp32. Rounding them to 16 bits would lose
        much of a small update.
        """
        whole, updates = self._changes(module)
        _untie(module, places, {*whole, *updates})
        for name in sorted({*whole, *updates}):
            parameter, update = module.get_parameter(name), updates.get(name)
            value = as_tensor(whole[name].read()) if name in whole else parameter.data
            if update:
                value = torch.from_numpy(update.merged(value.float().cpu().numpy()))
            parameter.data = value.to(
                parameter.device, None if widen else parameter.dtype, copy=True
            )
            if place := whole.get(name, places.get(name)):
                places[name] = place._replace(lora=update)

    def _changes(self, module: Any) -> tuple[dict[str, Place], dict[str, Lora]]:
        """By parameter: the tensors that take its place, and the updates to add to it."""
        parameters, rename = dict(module.named_parameters(remove_duplicate=False)), renamer(module)
        whole, factors = dict[str, Place](), defaultdict[tuple[str, str], dict[str, Place]](dict)
        for key, place in self._tensors.items():
            key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            factor = FACTOR.fullmatch(key)
            name, _ = rename(f"{factor[1]}.weight" if factor else key)
            if TOWERS.search(name):
                continue
            if name not in parameters:
                raise ValueError(f"the model has no weight for its {key}")
            if factor:
                factors[name, factor[1]][factor[2]] = place
            else:
                _check_shape(key, place.shape, parameters[name].shape)
                whole[name] = place
        return whole, {
            name: self._update(module.get_submodule(name.removesuffix(".weight")), key, found)
            for (name, key), found in factors.items()
        }

    def _update(self, layer: nn.Module, key: str, factors: dict[str, Place]) -> Lora:
        if not isinstance(layer, nn.Linear | Conv1D | nn.Embedding):
            raise ValueError(f"{key} is no linear layer; {ADVICE}")
        if not {"A", "B"} <= factors.keys():
            raise ValueError(f"{key} lacks lora_A or lora_B")
        a, b, transposed = factors["A"], factors["B"], not isinstance(layer, nn.Linear)
        shape = b.shape[0], a.shape[1]
        _check_shape(key, shape[::-1] if transposed else shape, layer.weight.shape)
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", key))
        alpha, rank = next(own, self.config.get("lora_alpha", 8)), a.shape[0]
        scale = alpha / (rank**0.5 if self.config.get("use_rslora") else rank)
        return Lora(a, b, scale, transposed, factors.get("magnitude_vector"))


def _check_shape(key: str, given: tuple[int, ...], wanted: torch.Size) -> None:
    if given != wanted:
        raise ValueError(
            f"its {key} has the shape {given}, and the model's {tuple(wanted)}; it is for another "
            "model, or for one with added tokens"
        )


def _untie(module: Any, places: dict[str, Place], changing: set[str]) -> None:
    """An adapter that changes the embedding or the LM head leaves the other as it is."""
    head = module.get_output_embeddings()
    names = [key for key, x in module.named_parameters(remove_duplicate=False) if x is head.weight]
    if names[1:] and changing.intersection(names):
        head.weight = nn.Parameter(head.weight.data)
        module.config.tie_word_embeddings = False
        if names[0] in places:
            places |= dict.fromkeys(names, places[names[0]])
