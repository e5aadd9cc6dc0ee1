"""Training features on disk, read a few texts at a time so that memory stays flat.

text-N holds what `writer.write` returns; exitL-N holds the same texts' residual after L layers.
"""

import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from selfspec.blocks.model import Model
from selfspec.blocks.runner import Runner
from selfspec.errors import SelfspecError
from selfspec.host.files import replacing
from selfspec.training.network import normalise

Texts = dict[str, Tensor]  # Each is [texts, positions, ...].


class Store:
    """The first few texts of the first shard are held out. An `exit_layer` of 0 means none."""

    def __init__(self, folder: Path, exit_layer: int) -> None:
        self.folder, self.exit_layer = folder, exit_layer
        self.shapes = {path: _shape(path) for path in sorted(folder.glob("text-*.safetensors"))}

    @property
    def tokens(self) -> int:
        return sum(texts * positions for texts, positions in self.shapes.values())

    def add(self, shard: Texts) -> None:
        number = int(max(self.shapes).stem.removeprefix("text-")) + 1 if self.shapes else 0
        path = self.folder / f"text-{number:05}.safetensors"
        for stale in self.folder.glob(path.name.replace("text", "exit*")):
            stale.unlink()  # It belongs to texts that have been deleted.
        with replacing(path) as scratch:
            scratch.write_bytes(save(shard))
        self.shapes[path] = _shape(path)

    def add_exit(self, model: Model, path: Path) -> None:
        with suppress(OSError, SafetensorError), safe_open(self._exit(path), "pt"):
            return  # It is there, and whole.
        with safe_open(path, "pt") as file:
            tokens = file.get_tensor("tokens")
        runner = Runner(model, model.below(self.exit_layer), upper=())
        early = torch.empty(*tokens.shape, model.width, dtype=torch.float16)
        for text, out in zip(tokens, early, strict=True):
            states = runner.hidden.early.of(runner.prefill(text.tolist()).memory)
            out[:] = normalise(torch.as_tensor(states[: len(text)]))
        with replacing(self._exit(path)) as scratch:
            scratch.write_bytes(save({"early": early}))

    def held_out(self) -> Iterator[Texts]:
        first = min(self.shapes)
        for text in range(self._held_out(first)):
            yield self.read(first, [text])

    def epoch(self, size: int, rng: random.Random) -> list[tuple[Path, list[int]]]:
        """Shuffled batches of about `size` tokens, for `read`."""
        batches = []
        for path, (texts, positions) in self.shapes.items():
            order = list(range(self._held_out(path), texts))
            rng.shuffle(order)
            count = max(1, round(size / positions))
            batches += [(path, order[i : i + count]) for i in range(0, len(order), count)]
        rng.shuffle(batches)
        return batches

    def read(self, path: Path, texts: list[int]) -> Texts:
        result = {}
        for source in (path, self._exit(path)) if self.exit_layer else (path,):
            with safe_open(source, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    result[name] = torch.stack([file.get_slice(name)[text] for text in texts])
        return result

    def _held_out(self, path: Path) -> int:
        if path != min(self.shapes):
            return 0
        texts = sum(texts for texts, _ in self.shapes.values())
        return max(1, min(24, texts // 8, self.shapes[path][0] - 1))

    def _exit(self, path: Path) -> Path:
        return path.with_name(path.name.replace("text", f"exit{self.exit_layer}"))


def _shape(path: Path) -> tuple[int, int]:
    try:
        with safe_open(path, "pt") as file:
            texts, positions = file.get_slice("tokens").get_shape()
    except SafetensorError as error:
        raise SelfspecError(f"{path} is damaged; delete it and run again") from error
    return texts, positions
