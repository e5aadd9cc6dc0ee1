"""From a file's metadata to a transformers configuration: a function for each architecture."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from selfspec.adapters.checks import Unsupported
from selfspec.errors import SelfspecError
from selfspec.loading.gguf.header import Header, under

SHAPE = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
}
YARN = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
# These have no bearing on text, or repeat what the tensors' shapes say.
HARMLESS = {
    "vocab_size", "attention.value_length", "pooling_type", "rope.scaling.finetuned",
    "rope.dimension_sections",
}  # fmt: skip
DTYPES = {"F16": "float16", "BF16": "bfloat16"}


class Hyperparameters:
    """The architecture's own keys. Each is struck off as it is read."""

    def __init__(self, header: Header) -> None:
        self.tensors, self.architecture = header.tensors, header.metadata["general.architecture"]
        self.unread = under(f"{self.architecture}.", header.metadata)

    def take(self, key: str, default: Any = None) -> Any:
        if (value := self.unread.pop(key, default)) is None:
            raise SelfspecError(f"its metadata lacks {self.architecture}.{key}")
        return value

    def has(self, tensor: str) -> bool:
        return any(name.endswith(tensor) for name in self.tensors)


def configuration(header: Header) -> tuple[Any, list[str]]:
    """It comes with the keys that were not applied."""
    if (architecture := header.metadata.get("general.architecture")) not in FAMILIES:
        raise Unsupported(f"the GGUF architecture {architecture!r}", ", ".join(FAMILIES))
    file = Hyperparameters(header)
    if file.take("expert_count", 0):
        raise Unsupported("a mixture of experts", f"dense {', '.join(FAMILIES)}")
    if not file.take("attention.causal", True):
        raise Unsupported("bidirectional attention", "causal self-attention")
    if isinstance(file.unread.get("attention.head_count_kv"), list):
        raise Unsupported("a head count for each layer", "the layout of llama.cpp's converter")
    if any(".hadamard." in key for key in header.metadata):
        raise Unsupported("a Hadamard transform of the weights", "weights as they were trained")
    config = _common(file)
    config |= FAMILIES[architecture](file, config)
    unread = [key for key, value in file.unread.items() if value and key not in HARMLESS]
    return AutoConfig.for_model(**config), [f"{architecture}.{key}" for key in unread]


def _common(file: Hyperparameters) -> dict[str, Any]:
    if not (embedding := file.tensors.get("token_embd.weight")):
        raise SelfspecError("it has no token_embd.weight, and so is not a whole model")
    config = {ours: file.take(theirs) for ours, theirs in SHAPE.items()}
    heads = config["num_attention_heads"]
    width = file.take("attention.key_length", config["hidden_size"] // heads)
    # The layers that predict several tokens come last, and we leave them out.
    layers = file.take("block_count") - file.take("nextn_predict_layers", 0)
    if not 0 < layers < len(file.tensors):
        raise SelfspecError(f"its {len(file.tensors)} tensors cannot make {layers} layers")
    return config | {
        "num_hidden_layers": layers,
        "num_key_value_heads": file.take("attention.head_count_kv", heads),
        "head_dim": width,
        "rope_parameters": _rope(file, width),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": DTYPES.get(embedding.dtype, "float32"),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(file: Hyperparameters, width: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.take("rope.freq_base", 10000.0)}
    if (turned := file.take("rope.dimension_count", width)) != width:
        rope["partial_rotary_factor"] = turned / width
    factor = file.take("rope.scaling.factor", file.take("rope.scale_linear", 0))
    if (kind := file.take("rope.scaling.type", "linear")) != "none" and factor:
        rope |= {"rope_type": kind, "factor": factor}
    for ours, theirs in YARN.items() if kind == "yarn" else ():
        if f"rope.scaling.{theirs}" in file.unread:
            rope[ours] = file.take(f"rope.scaling.{theirs}")
    return rope


def _dense(file: Hyperparameters, _: dict[str, Any]) -> dict[str, Any]:
    biases = {"attention_bias": file.has("attn_output.bias"), "mlp_bias": file.has("ffn_up.bias")}
    return {"model_type": file.architecture} | biases


def _qwen35(file: Hyperparameters, config: dict[str, Any]) -> dict[str, Any]:
    heads, interval = file.take("ssm.time_step_rank"), file.take("full_attention_interval", 4)
    layers = range(config["num_hidden_layers"])
    recurrent = file.take("attention.recurrent_layers", [(n + 1) % interval for n in layers])
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if recurrent[n] else "full_attention" for n in layers],
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        "linear_conv_kernel_dim": file.take("ssm.conv_kernel"),
        "linear_num_key_heads": file.take("ssm.group_count"),
        "linear_key_head_dim": file.take("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.take("ssm.inner_size") // heads,
    }


def _falcon_h1(file: Hyperparameters, config: dict[str, Any]) -> dict[str, Any]:
    """The converter has folded the multipliers into the weights."""
    return _dense(file, config) | {
        "model_type": "falcon_h1",
        "mamba_d_conv": file.take("ssm.conv_kernel"),
        "mamba_n_groups": file.take("ssm.group_count"),
        "mamba_d_state": file.take("ssm.state_size"),
        "mamba_n_heads": file.take("ssm.time_step_rank"),
        "mamba_d_ssm": file.take("ssm.inner_size"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_rms_norm": file.has("ssm_norm.weight"),
        "mamba_norm_before_gate": False,
    }


FAMILIES: dict[str, Callable[[Hyperparameters, dict[str, Any]], dict[str, Any]]] = {
    "llama": _dense,
    "qwen2": _dense,
    "qwen3": _dense,
    "qwen35": _qwen35,
    "falcon-h1": _falcon_h1,
}
