"""Finds each of a transformers model's parameters in a file, and undoes what the converter did."""

import math
import re
from collections.abc import Mapping
from typing import Any

import gguf

from selfspec.adapters.checks import Unsupported
from selfspec.errors import SelfspecError
from selfspec.kernels.quantized import GGUF_FORMATS
from selfspec.kernels.rounded import GROUP
from selfspec.loading.gguf.header import Header, size
from selfspec.loading.stored_weights import Place, Shapes, Stored, Swap

TYPES = "F32", "F16", "BF16", *GGUF_FORMATS
ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling: each frequency is divided by one.
ARCHITECTURES = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
# A converter may join these, one's outputs after another's.
JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
# What a prediction layer has beside a usual layer's tensors.
NEXTN = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


def places(header: Header, module: Any) -> dict[str, Place]:
    """`module` need hold no values. A tensor that it has no use for would change the output."""
    config, architecture = module.config, header.metadata["general.architecture"]
    own = {key: x for key, x in header.tensors.items() if not _beyond(key, config)}
    _check_types(own)
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config.num_hidden_layers)
    wanted = {
        names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias")) or name: name
        for name, _ in module.named_parameters()
    }
    shapes = {key: tuple(module.get_parameter(name).shape) for key, name in wanted.items()}
    left, found = _parted(own, shapes), {}
    for key, name in wanted.items():
        place = left.pop(key, None)
        if not place or not _fits(place.shape, shapes[key]):
            raise SelfspecError(f"its tensor {key} is missing, or does not fit its metadata")
        found[name] = place._replace(
            shape=shapes[key], swap=_swap(name, config), stored=_stored(name, config)
        )
        _check_blocks(key, found[name])
    if unused := [key for key in left if key != ROPE_FACTORS]:
        raise SelfspecError(f"it has tensors that {architecture} does not, such as {unused[0]!a}")
    return found


def prediction_tensors(header: Header, config: Any, shapes: Shapes) -> dict[str, Place]:
    """Those of the blocks after the model's last. Any that `shapes` has get their names there."""
    last = config.num_hidden_layers
    names, ours = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, last + 1), {}
    for name in shapes:
        usual = name.replace("mtp.layers.0.", f"model.layers.{last}.")
        ours[names.get_name(usual, (".weight", ".bias")) or f"blk.{last}.{NEXTN[name]}"] = name
    beyond = {key: x for key, x in header.tensors.items() if _beyond(key, config)}
    _check_types(beyond)
    found = {}
    for key, place in _parted(beyond, {key: shapes[name] for key, name in ours.items()}).items():
        _check_blocks(key, place)
        stored = Stored.PLUS_ONE if key.endswith("norm.weight") else Stored.AS_IS
        found[ours.get(key, key)] = place._replace(stored=stored)
    return found


def _check_types(tensors: Mapping[str, Place]) -> None:
    if others := sorted({x.dtype for x in tensors.values()} - set(TYPES)):
        raise Unsupported(f"the GGUF type {', '.join(others)}", ", ".join(TYPES))


def _parted(tensors: Mapping[str, Place], shapes: Mapping[str, Any]) -> dict[str, Place]:
    parted = dict(tensors)
    for key, place in tensors.items():
        kind = key.split(".")[-2] if "." in key else key
        parts = [key.replace(kind, part) for part in JOINED.get(kind, ())]
        heights = {part: shapes[part][0] for part in parts if part in shapes}
        if heights and (sum(heights.values()),) == place.shape[:1]:
            offset = parted.pop(key).offset
            for part, height in heights.items():
                parted[part] = place._replace(offset=offset, shape=(height, *place.shape[1:]))
                offset += size(parted[part])
    return parted


def _fits(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Only a matrix is sure to keep its dimensions."""
    return stored == wanted if len(wanted) == 2 else math.prod(stored) == math.prod(wanted)


def _check_blocks(key: str, place: Place) -> None:
    if not (format := GGUF_FORMATS.get(place.dtype)):
        return
    if len(place.shape) != 2 or place.shape[1] % format.weights:
        raise SelfspecError(f"its tensor {key} has a shape that {place.dtype} cannot hold")
    if place.swap and place.swap.axis and place.swap.width % GROUP:
        raise Unsupported(f"a quantised {key}", f"heads whose width is a multiple of {GROUP}")


def _beyond(key: str, config: Any) -> bool:
    layer = re.match(r"blk\.(\d+)\.", key)
    return bool(layer and int(layer[1]) >= config.num_hidden_layers)


def _stored(name: str, config: Any) -> Stored:
    if name.endswith("A_log"):
        return Stored.NEGATED_EXP
    offset = config.model_type == "qwen3_5_text" and "linear_attn" not in name
    return Stored.PLUS_ONE if offset and name.endswith("norm.weight") else Stored.AS_IS


def _swap(name: str, config: Any) -> Swap | None:
    if config.model_type == "llama" and re.search(r"\.[qk]_proj\.", name):
        return Swap(0, 0, config.head_dim // 2, 2, 1)  # llama.cpp's RoPE pairs adjacent outputs.
    if not (part := re.search(r"\.linear_attn\.(\w+)", name)):
        return None
    # In llama.cpp the value heads that share a key head are apart, and in transformers together.
    keys, width = config.linear_num_key_heads, config.linear_value_head_dim
    sharing = config.linear_num_value_heads // keys
    first_value = 2 * keys * config.linear_key_head_dim
    if sharing == 1 or part[1] == "norm":
        return None
    axis, start, width = {
        "in_proj_qkv": (0, first_value, width),
        "conv1d": (0, first_value, width),
        "in_proj_z": (0, 0, width),
        "out_proj": (1, 0, width),
    }.get(part[1], (0, 0, 1))  # The rest have a number for each head.
    return Swap(axis, start, sharing, keys, width)
