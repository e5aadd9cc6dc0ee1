"""What the cache folder holds. Anything there that is not ours is neither listed nor removed."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from selfspec.errors import SelfspecError
from selfspec.files import cache_folder

KINDS = "prepared", "checked", "heads", "runs", "matched", "peers"


@dataclass(frozen=True)
class Item:
    name: str  # Its path in the cache, which begins with its kind.
    kind: str
    bytes: int
    model: str | None


def items() -> list[Item]:
    root, found = cache_folder(), []
    for kind in KINDS:
        for path in _paths(root / kind):
            found.append(Item(path.relative_to(root).as_posix(), kind, _size(path), _model(path)))
    return found


def remove(names: Sequence[str]) -> list[Item]:
    """Each name is an item's or a kind's. If one is neither, nothing is removed."""
    stored, wanted = items(), {name.rstrip("/") for name in names}
    if unknown := wanted - {*KINDS, *(item.name for item in stored)}:
        raise SelfspecError(
            f"the cache holds nothing called {min(unknown)}; give a name that `selfspec cache` "
            f"lists, or one of {', '.join(KINDS)}"
        )
    chosen = [item for item in stored if wanted & {item.name, item.kind}]
    for path in (cache_folder() / item.name for item in chosen):
        if _is_folder(path):
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return chosen


def _paths(folder: Path) -> Iterator[Path]:
    if folder.is_dir():  # The notes of checks are many, and empty.
        yield from [folder] if folder.name == "checked" else sorted(folder.iterdir())


def _is_folder(path: Path) -> bool:
    """A link is never followed."""
    return path.is_dir() and not path.is_symlink()


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # Another process may be at work here.
        return sum(map(_size, path.iterdir())) if _is_folder(path) else path.lstat().st_size
    return 0


def _model(path: Path) -> str | None:
    """Prepared models and heads say whose they are."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.parent.name == "prepared":
            return str(json.loads(path.read_bytes())["record"]["facts"]["name"])
        return str(json.loads((path / "head.json").read_bytes())["model"])
    return None
