"""What the cache folder holds. A file that we did not write is neither listed nor removed.

A file must have one of our names, and either begin as ours do or lie in a folder that only we make.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from selfspec.errors import SelfspecError
from selfspec.host.files import cache_folder

HASH = "[0-9a-f]{32}"
SCRATCH = rf"\.{HASH}(\.\w+)?"  # What `files.replacing` leaves if it is killed.
VERSIONED = r'\{\s*"format_version": ?\d+,\s*'  # How each of our JSON files begins.
HEAD_FILES = r"head\.json|head\.safetensors|loss\.png"
CARD_BEGINNING = "---\nlibrary_name: selfspec\n"
RUN_FILES = r"run\.json|((text|exit\d+)-\d{5,}|trainer-exit\d+[\w-]*)\.safetensors"
Finder = Callable[[Path], list[Path]]  # Our files and folders at one entry, the innermost first.


def _file(name: str, beginning: str) -> Finder:
    """Only its beginning is looked at, so that one which was cut short can be removed too."""

    def find(path: Path) -> list[Path]:
        named = re.fullmatch(name, path.name) and path.is_file()
        return [path] if named and _begins(path, beginning) else []

    return find


def _note(name: str, key: str) -> Finder:
    return _file(rf"{name}\.json", f'{VERSIONED}"{key}"')


def _head(path: Path) -> list[Path]:
    """A head's folder may have any name. Of a link to one, only the link is counted or removed."""
    if not _begins(path / "head.json", rf'{VERSIONED}"model": .*"fingerprint": .*"exit_layer"'):
        return _note(HASH, "folder")(path)
    card = r"|README\.md" if is_card(path / "README.md") else ""
    return [path] if path.is_symlink() else _inside(path, HEAD_FILES + card)


def is_card(path: Path) -> bool:
    """Whether it is a head's model card, and not a README of the user's own."""
    return _begins(path, CARD_BEGINNING)


def _run(path: Path) -> list[Path]:
    if not re.fullmatch("[0-9a-f]{16}-[0-9a-f]{8}", path.name) or path.is_symlink():
        return []
    found = [x for process in path.glob("process-[0-9]*") for x in _inside(process, RUN_FILES)]
    return found and [*found, path]


def _peers(path: Path) -> list[Path]:
    named = re.fullmatch("[0-9a-f]{16}", path.name)
    return _inside(path, r"(f16|bf16|q8_0)\.gguf") if named else []


# Each kind has a folder.
KINDS: dict[str, Finder] = {
    "prepared": _note(r".*-[0-9a-f]{8}", "sha256"),
    "checked": _file(HASH, r"\Z"),
    "heads": _head,
    "links": _note(HASH, "fingerprints"),
    "recall": _file(rf"{HASH}\.safetensors", r'.{8}\{"__metadata__":.*"starts":'),
    "skips": _note(rf"{HASH}(-\dbit)?", "model"),
    "runs": _run,
    "matched": _file(r".*-[0-9a-f]{8}-\d+", r'.{8}\{"done":\{"dtype":"I64"'),
    "peers": _peers,
    "replay": _file(r"\d+\.npz", "PK"),
    "soak": _note("[0-9a-f]{16}", "progress"),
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
        if not _is_folder(path):
            path.unlink(missing_ok=True)
        elif not any(path.iterdir()):
            path.rmdir()
    return chosen


def _stored() -> dict[Item, list[Path]]:
    """The notes of checks are many, and empty, so they count as one."""
    found = defaultdict[str, list[Path]](list)
    for kind, find in KINDS.items():
        for path in sorted(cache_folder().glob(f"{kind}/*")):
            found[kind if kind == "checked" else f"{kind}/{path.name}"] += find(path)
    return {
        Item(name, name.partition("/")[0], sum(map(_size, paths)), _model(paths[-1])): paths
        for name, paths in found.items()
        if paths
    }


def _begins(path: Path, pattern: str) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(pattern.encode(), file.read(8192), re.DOTALL))
    return False


def _inside(folder: Path, names: str) -> list[Path]:
    """The files that have these names, and then the folder."""
    paths = folder.glob("*") if _is_folder(folder) else ()
    files = [x for x in paths if re.fullmatch(f"{names}|{SCRATCH}", x.name) and x.is_file()]
    return files and [*files, folder]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # Another process may be at work here.
        return 0 if _is_folder(path) else path.lstat().st_size
    return 0


def _model(path: Path) -> str | None:
    """Prepared models, skip sets and heads say whose they are."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.parent.name == "prepared":
            return str(json.loads(path.read_bytes())["record"]["facts"]["name"])
        about = path if path.parent.name == "skips" else path / "head.json"
        return str(json.loads(about.read_bytes())["model"])
    return None
