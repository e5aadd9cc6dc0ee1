"""Writes the soak's tiny GGUF files, in any tensor type that selfspec reads."""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from selfspec.kernels.quantized import GGUF_FORMATS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import converter
import tiny

# Inputs fill one or two of the largest blocks. The vocabulary of 259 ends in a partial panel.
WIDE = dict(hidden_size=256, intermediate_size=512, head_dim=64, num_hidden_layers=2)
LAYOUTS: dict[str, dict[str, dict[str, Any]]] = {
    "dense": {
        "llama": dict(WIDE, tie_word_embeddings=True),
        "falcon_h1": dict(WIDE, mamba_d_head=83, mamba_d_ssm=4 * 83),  # Strips of every width.
        "qwen3_5_text": dict(WIDE, num_hidden_layers=4, linear_value_head_dim=64),
    },
    "experts": {"qwen3_moe": dict(WIDE, num_experts=5, moe_intermediate_size=256)},
}
NEXTN = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
WRITABLE = {*GGUF_FORMATS, "F32", "F16", "BF16", "TQ1_0", "TQ2_0"}  # By the tests' converter.
STAND_IN = "Q4_K"  # For the others. No block is larger, so they fit wherever it does.


def write(path: Path, kind: str, layout: str, turn: int) -> str:
    """The families of a layout take turns. Qwen3.5 has its prediction layer."""
    families = list(LAYOUTS[layout].items())
    family, options = families[turn % len(families)]
    module, more = tiny.build(family, **options), dict[str, Any]()
    if family == "qwen3_5_text":
        layer = converter.nextn(tiny.mtp_tensors(module), 4)
        more = dict(keys=NEXTN, edit=lambda tensors: tensors.update(layer))
    tokenizer = tiny.tokenizer(end="</s>")
    if kind in WRITABLE:
        converter.write(path, module, kind, tokenizer, **more)
    else:
        source = converter.write(path.with_suffix(".first"), module, STAND_IN, tokenizer, **more)
        _retype(source, path, gguf.GGMLQuantizationType[kind])
    # The converter falls back on F32 without a word.
    down = "blk.0.ffn_down_exps.weight" if layout == "experts" else "blk.0.ffn_down.weight"
    assert (down, kind) in {(x.name, x.tensor_type.name) for x in gguf.GGUFReader(path).tensors}
    return str(path)


def _retype(source: str, path: Path, kind: gguf.GGMLQuantizationType) -> None:
    """Copies a file, with random blocks of `kind` in the place of the stand-in's."""
    reader, random = gguf.GGUFReader(source), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(4096, size), dtype=np.uint8)
    with np.errstate(all="ignore"):  # Random scales may be anything. Those near 1/16 are kept.
        blocks = blocks[abs(np.log(16 * gguf.dequantize(blocks, kind).std(1))).argsort()[:64]]
    for x in reader.tensors:
        if x.tensor_type.name == STAND_IN:
            outputs = x.data.shape[:-1]
            picks = random.integers(len(blocks), size=(*outputs, int(x.shape[0]) // weights))
            writer.add_tensor(x.name, blocks[picks].reshape(*outputs, -1), raw_dtype=kind)
        else:
            writer.add_tensor(x.name, x.data, raw_dtype=x.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
