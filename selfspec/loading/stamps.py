"""Tells whether a checkpoint's files have changed, by their sizes and times."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from selfspec.loading import hub

# Of the files in a checkpoint's folder, those that transformers may read.
SUFFIXES = ".json", ".jinja", ".txt", ".model", ".tiktoken", ".safetensors"


def folders_of(checkpoint: str | Path) -> list[str]:
    """Those that hold its files."""
    return [str(checkpoint), str(Path(checkpoint, "additional_chat_templates"))]


def stamp(paths: Sequence[str]) -> str:
    """Changes when a file does, or when one comes or goes. It reads no large file."""
    seen: list[object] = []
    for path in map(Path, paths):
        if hub.is_ref(path):
            seen.append(path.exists() and path.read_bytes())
            continue
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if (file == path or file.suffix in SUFFIXES) and file.exists():
                facts = file.stat()
                seen.append((file.name, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
    return hashlib.sha256(repr(seen).encode()).hexdigest()
