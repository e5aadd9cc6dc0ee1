"""A checkpoint's safetensors files: where they are, and the precision that they hold."""

import re
from collections import defaultdict
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, is_offline_mode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.safetensors_conversion import previous_pr
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from selfspec.kernels.torch.backend import as_tensor
from selfspec.loading.module_weights import text_parameters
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
    """Where the files hold each parameter of the text model. One held otherwise is left out."""
    transforms, known = get_model_conversion_mapping(module), module.state_dict()
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    patterns = [None, *(pattern for x in converters for pattern in x.source_patterns)]
    pieces = defaultdict(list)
    for key, place in (item for path in files for item in places_in(path).items()):
        name, pattern = rename_source_key(
            key, renamings, converters, module.base_model_prefix, known
        )
        # Experts come by their numbers, and each one's tensors as the converter lists them.
        order = [*map(int, re.findall(r"\d+", key)), patterns.index(pattern)]
        pieces[name if name in known else key].append((order, place))

    names, found = {x: name for name, x in text_parameters(module).items()}, dict[str, Place]()
    for alias, x in module.named_parameters(remove_duplicate=False):  # A tied one has two names.
        ordered = [place for _, place in sorted(pieces[alias], key=itemgetter(0))]
        if x in names and (whole := _joined(ordered, tuple(x.shape))):
            found.setdefault(names[x], whole)
    return found


def _joined(pieces: list[Place], shape: tuple[int, ...]) -> Place | None:
    """The tensor of this `shape`, which may be stacked from matrices that are all alike."""
    if len({(x.dtype, x.shape) for x in pieces}) != 1:
        return None
    first, *rest = pieces
    if not rest:
        return first if first.shape == shape else None
    fits = first.shape[-1] == shape[-1] and len(pieces) * prod(first.shape) == prod(shape)
    more = tuple((x.file, x.offset) for x in rest)
    return first._replace(shape=shape, more=more) if fits else None


def restore_precision(module: Any, stored: dict[str, Place]) -> None:
    """transformers rounds every tensor to one dtype, such as Qwen3.5's fp32 norms to bf16."""
    for name, place in stored.items():
        parameter = module.get_parameter(name)
        dtype = DTYPES[place.dtype]
        if parameter.element_size() < 4 and not parameter.is_meta and dtype != parameter.dtype:
            parameter.data = as_tensor(place.read()).to(parameter.device, dtype, copy=True)
