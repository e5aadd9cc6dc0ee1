"""The soak's models, the order of their turns, and how each is loaded."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import soak_gguf
import torch

from selfspec.drafting.heads.head_file import HeadFile
from selfspec.host.files import MATCHED
from selfspec.loading.gguf.location import is_gguf
from selfspec.loading.gguf.tensors import TYPES
from selfspec.loading.opening import open_model
from selfspec.loading.target import Target
from selfspec.precision import Precision

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

REAL: str = tiny.SMOL
FAMILIES = [f"tiny:{family}" for family in tiny.FAMILIES]
FILES = [f"tiny:{kind}:{layout}" for kind in TYPES for layout in soak_gguf.LAYOUTS]
# A lap. Each file comes once, in the first four turns, and the others once for each precision.
MODELS = [
    name
    for turn in range(6)
    for name in (REAL, *FAMILIES, *MATCHED, *(FILES[turn::4] if turn < 4 else ()))
]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_tiny(name: str) -> bool:
    return name.startswith("tiny:")


def whose_turn(models: Sequence[str], number: int) -> tuple[str, int]:
    """The model of a case, and the number of its earlier cases."""
    lap, place = divmod(number, len(models))
    name = models[place]
    return name, lap * models.count(name) + models[:place].count(name)


def head_for(name: str, target: Target) -> HeadFile | None:
    """A tiny model's is random. A checkpoint's own is looked for."""
    return tiny.untrained_head(target) if is_tiny(name) else None


def load(
    name: str, dtype: str, precision: Precision, threads: Sequence[int | None], turn: int
) -> tuple[list[Target], Any]:
    """A target for each of `threads`, and the tokenizer. Only a tiny family is built in `dtype`."""
    if name in FAMILIES:
        module = tiny.build(name.removeprefix("tiny:")).to(DTYPES[dtype])
        targets = [open_model(module, precision=precision).load(x) for x in threads]
        if name.startswith("tiny:qwen3_5"):
            targets = [tiny.with_mtp(x, module) for x in targets]
        return targets, tiny.tokenizer(end="</s>")
    if name in FILES:  # What loading notes down about the file goes away with it.
        with TemporaryDirectory() as folder, patch.dict(os.environ, SELFSPEC_CACHE=folder):
            _, kind, layout = name.split(":")
            path = soak_gguf.write(Path(folder, "tiny.gguf"), kind, layout, turn)
            return load(path, dtype, precision, threads, turn)
    if is_gguf(name):  # It runs as it is stored, since most are quantised already.
        precision = Precision(None, precision.kv_cache_dtype)
    targets = []
    for count in threads:
        source = open_model(name, "cpu", precision=precision)
        targets.append(source.load(count))
    return targets, source.prompts.tokenizer
