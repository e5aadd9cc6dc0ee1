"""An exit head on disk: a folder with head.json and head.safetensors."""

import hashlib
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from selfspec.errors import SelfspecError, first_line
from selfspec.host.files import read_versioned, replacing, user_path, write_json
from selfspec.loading import hub

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "head.json", "head.safetensors"
TAPS = 4
EPS = 1e-6


@dataclass(frozen=True)
class HeadShape:
    width: int
    heads: int
    head_width: int
    window: int
    recall_width: int
    mlp_width: int

    @property
    def projected(self) -> list[int]:
        """The widths of q, k, v, the recall cue and the recall gate."""
        return [self.heads * self.head_width] * 3 + [self.recall_width, self.width]

    @property
    def frequencies(self) -> np.ndarray:
        return (1000.0 ** -(np.arange(0, self.head_width, 2) / self.head_width)).astype(np.float32)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        d, r = self.width, self.recall_width
        return {
            "input_gain": (3 * d,), "input_shift": (3 * d,), "fuse": (d, 3 * d),
            "mix_gain": (d,), "project": (sum(self.projected), d),
            "attention_out": (d, self.heads * self.head_width),
            "query_taps": (TAPS, r), "key_taps": (TAPS, r), "sharpness": (1,), "sink": (1,),
            "recall_token": (d,), "recall_state": (d,),
            "mlp_gain": (d,), "up": (2 * self.mlp_width, d), "down": (d, self.mlp_width),
            "output_gain": (d,), "output_shift": (d,),
        }  # fmt: skip


@dataclass
class HeadFile:
    model: str
    fingerprint: str
    exit_layer: int
    shape: HeadShape
    tensors: dict[str, np.ndarray]  # Those of the shape, and "vocabulary": the ids it scores.
    recipe: dict[str, Any]
    metrics: dict[str, Any]
    folder: Path | None = None  # Where it was read from.
    loose_fingerprint: str | None = None  # The first release's heads have none.
    standby: bool = False  # Whether it guessed worse than the head in use, when it was trained.

    @property
    def blind(self) -> bool:
        """Whether it ignores the exit layer's output, so that a draft need not run the layer."""
        return not np.split(self.tensors["input_gain"], 3)[1].any()

    @property
    def private(self) -> bool:
        """Whether it has learned from a user's own prompts, and so may give some of them away."""
        recipe = self.recipe
        while recipe and not recipe.get("own_prompts"):
            recipe = recipe.get("started_from", {})
        return bool(recipe)

    def fits(self, keys: Collection[str]) -> bool:
        """`keys` are a model's, from `head_search.keys_for`."""
        return self.fingerprint in keys or self.loose_fingerprint in keys

    def save(self, folder: Path) -> None:
        weights = save(
            {
                name: x.astype(np.float16 if x.dtype.kind == "f" else np.int32, order="C")
                for name, x in self.tensors.items()
            }
        )
        description = {
            name: value for name, value in vars(self).items() if name not in ("tensors", "folder")
        }
        description |= {"shape": asdict(self.shape), "sha256": hashlib.sha256(weights).hexdigest()}
        # Both files are whole before either takes an older head's place.
        with replacing(folder / DESCRIPTION) as about, replacing(folder / WEIGHTS) as scratch:
            write_json(about, {"format_version": FORMAT_VERSION} | description)
            scratch.write_bytes(weights)

    @classmethod
    def open(cls, source: str | Path) -> "HeadFile":
        folder = _fetch(source)
        about = read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
        try:
            weights = (folder / WEIGHTS).read_bytes()
            head = cls(
                about["model"], about["fingerprint"], int(about["exit_layer"]),
                HeadShape(**about["shape"]), load(weights), dict(about["recipe"]), about["metrics"],
                folder, about.get("loose_fingerprint"), bool(about.get("standby")),
            )  # fmt: skip
            for name, shape in head.shape.tensors.items():
                if name not in head.tensors or head.tensors[name].shape != shape:
                    raise ValueError(f"tensor {name} is missing or misshapen")
            if "vocabulary" not in head.tensors:
                raise ValueError("tensor vocabulary is missing")
            if hashlib.sha256(weights).hexdigest() != about["sha256"]:
                raise ValueError(f"{WEIGHTS} does not match its checksum")
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise SelfspecError(
                f"the head in {folder} is damaged ({first_line(error)}); fetch or train it "
                "again, or use head none"
            ) from error
        return head


def _fetch(source: str | Path) -> Path:
    folder = user_path(source)
    if folder.exists():
        return folder.parent if folder.is_file() else folder
    try:
        return hub.fetch(str(source), [DESCRIPTION, WEIGHTS])
    except Exception as error:  # The Hub client raises many types.
        raise SelfspecError(f"cannot load the head {source}: {hub.explain(error)}") from error
