"""A checkpoint's safetensors files: where they are, and the precision that they hold."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, is_offline_mode
from transformers.safetensors_conversion import previous_pr
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from selfspec.kernels.torch.backend import as_tensor
from selfspec.loading.stored_weights import Place, places_in

DTYPES = {"F64": torch.float32, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CONVERSION, CONVERTER = "Adding `safetensors` variant of this model", "SFconvertbot"


def locate(name: str, local: bool, config: Any) -> tuple[str, list[str]]:
    """The revision that has safetensors, and its files.

    Where there are none, transformers would ask the Hub to open a pull request that converts the
    weights, in the user's name. We only use one that is there already.
    """
    chosen = getattr(config, "transformers_weights", None)
    names = [chosen] if chosen else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
    if files := _files(name, names, "main"):
        return "main", files
    revision = None if local or is_offline_mode() else _conversion(name)
    if revision and (files := _files(name, names, revision)):
        return revision, files
    raise OSError(f"it has no {names[0]}; .bin files are pickles, so convert them to safetensors")


def _files(name: str, candidates: list[str], revision: str) -> list[str]:
    for candidate in (x for x in candidates if ".safetensors" in x):
        path = cached_file(
            name, candidate, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        if path:
            sharded = candidate.endswith(".json")
            files = (
                get_checkpoint_shard_files(name, path, revision=revision)[0] if sharded else [path]
            )
            # They will be opened from other folders. In the Hub's cache each is itself a link.
            return [str(file.parent.resolve() / file.name) for file in map(Path, files)]
    return []


def _conversion(name: str) -> str | None:
    """Anyone may open a pull request on a public repository, so only the Hub's own is trusted."""
    request = previous_pr(api := HfApi(), name, CONVERSION, token=None)
    trusted = request and (request.author == CONVERTER or api.model_info(name).private)
    return f"refs/pr/{request.num}" if trusted else None


def places(module: Any, files: list[str]) -> dict[str, Place]:
    """Where the files hold each parameter of `module`. One that they hold otherwise is left out."""
    prefixes = re.compile(rf"^({module.base_model_prefix}\.|language_model\.)+")
    stored = {
        (prefixes.sub("", key), place.shape): place
        for path in files
        for key, place in places_in(path).items()
    }
    names, found = {x: name for name, x in module.named_parameters()}, dict[str, Place]()
    for alias, x in module.named_parameters(remove_duplicate=False):  # A tied one has two names.
        if place := stored.get((prefixes.sub("", alias), tuple(x.shape))):
            found.setdefault(names[x], place)
    return found


def restore_precision(module: Any, stored: dict[str, Place]) -> None:
    """transformers rounds every tensor to one dtype, such as Qwen3.5's fp32 norms to bf16."""
    for name, place in stored.items():
        parameter = module.get_parameter(name)
        dtype = DTYPES[place.dtype]
        if parameter.element_size() < 4 and not parameter.is_meta and dtype != parameter.dtype:
            parameter.data = as_tensor(place.read()).to(parameter.device, dtype, copy=True)
