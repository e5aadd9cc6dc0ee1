"""Writes a Llama-family checkpoint for llama.cpp. It is given token ids, so needs no tokenizer."""

from pathlib import Path

import gguf
import torch

from selfspec.files import replacing
from selfspec.loading.checkpoint import Checkpoint


def write_gguf(checkpoint: Checkpoint, weights: str, path: Path) -> None:
    config, kind = checkpoint.config, gguf.GGMLQuantizationType[weights.upper()]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, checkpoint.layers)
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, "llama")
        writer.add_block_count(checkpoint.layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("none")
        for name, weight in checkpoint.module().named_parameters():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE pairs adjacent outputs.
                weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
                weight = weight.flatten(0, 2)
            stem, dot, part = name.rpartition(".")
            suits = weight.ndim == 2 and weight.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
            stored = kind if suits else gguf.GGMLQuantizationType.F32
            data = gguf.quantize(weight.detach().to(torch.float32).numpy(), stored)
            writer.add_tensor(names[stem] + dot + part, data, raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
