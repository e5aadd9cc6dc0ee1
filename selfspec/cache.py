"""What the cache folder holds. Anything there that is not ours is neither listed nor removed."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from selfspec.errors import SelfspecError
from selfspec.files import cache_folder

# Each kind has a folder, where our own entries have names like these. A head may have any name.
KINDS = {
    "prepared": r".*-[0-9a-f]{8}\.json",
    "checked": r"[0-9a-f]{32}",
    "heads": r"[0-9a-f]{32}\.json",
    "links": r"[0-9a-f]{32}\.json",
    "skips": r"[0-9a-f]{32}(-\dbit)?\.json",
    "runs": r"[0-9a-f]{16}-[0-9a-f]{8}",
    "matched": r".*-[0-9a-f]{8}-\d+.*",
    "peers": r"[0-9a-f]{16}",
    "soak": r"[0-9a-f]{16}\.json",
}


@dataclass(frozen=True)
class Item:
    name: str  # Its path in the cache, which begins with its kind.
    kind: str
    bytes: int
    model: str | None


def items() -> list[Item]:
    return list(_stored())


def remove(names: Sequence[str]) -> list[Item]:
    """Each name is an item's or a kind's. If one is neither, nothing is removed."""
    stored, wanted = _stored(), {name.rstrip("/") for name in names}
    if unknown := wanted - {*KINDS, *(item.name for item in stored)}:
        raise SelfspecError(
            f"the cache holds nothing called {min(unknown)}; give a name that `selfspec cache` "
            f"lists, or one of {', '.join(KINDS)}"
        )
    chosen = [item for item in stored if wanted & {item.name, item.kind}]
    for path in (path for item in chosen for path in stored[item]):
        if _is_folder(path):
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return chosen


def _stored() -> dict[Item, list[Path]]:
    """The notes of checks are many, and empty, so they count as one."""
    found = defaultdict(list)
    for kind, pattern in KINDS.items():
        for path in sorted(cache_folder().glob(f"{kind}/*")):
            if re.fullmatch(pattern, path.name) or (kind == "heads" and _model(path)):
                found[kind if kind == "checked" else f"{kind}/{path.name}"].append(path)
    return {
        Item(name, name.partition("/")[0], sum(map(_size, paths)), _model(paths[0])): paths
        for name, paths in found.items()
    }


def _is_folder(path: Path) -> bool:
    """Of a link, only the link is counted or removed."""
    return path.is_dir() and not path.is_symlink()


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # Another process may be at work here.
        return sum(map(_size, path.iterdir())) if _is_folder(path) else path.lstat().st_size
    return 0


def _model(path: Path) -> str | None:
    """Prepared models, skip sets and heads say whose they are."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.parent.name == "prepared":
            return str(json.loads(path.read_bytes())["record"]["facts"]["name"])
        about = path if path.parent.name == "skips" else path / "head.json"
        return str(json.loads(about.read_bytes())["model"])
    return None
