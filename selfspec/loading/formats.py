"""Chooses the reader for a checkpoint's format."""

from pathlib import Path
from typing import TYPE_CHECKING

from selfspec.host.files import model_location
from selfspec.loading.checkpoint import Checkpoint
from selfspec.loading.gguf.location import is_gguf

if TYPE_CHECKING:
    from selfspec.loading.gguf.checkpoint import GgufCheckpoint


def read_checkpoint(name: str | Path) -> "Checkpoint | GgufCheckpoint":
    if not is_gguf(location := model_location(name)):
        return Checkpoint(name)
    from selfspec.loading.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(location)
