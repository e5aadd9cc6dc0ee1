"""Where we keep files, and how we write them."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from selfspec.errors import SelfspecError, first_line

MATCHED = (
    "matched:dense",
    "matched:parallel-mamba2",
    "matched:interleaved-mamba2",
    "matched:interleaved-deltanet",
)


def user_path(text: str | Path) -> Path:
    """Expands a leading ~, unless it names no user."""
    return Path(os.path.expanduser(text))


def cache_folder() -> Path:
    if chosen := os.environ.get("SELFSPEC_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "selfspec"


def shipped_folder() -> Path:
    """checkpoints/, which a wheel carries inside the package and a checkout keeps beside it."""
    package = Path(__file__).parents[1]
    inside = package / "checkpoints"
    return inside if inside.exists() else package.parent / "checkpoints"


def model_location(name: str | Path) -> str:
    """A Hub name or a path. `matched:dense` and its like are the small models that we ship."""
    if not str(name).startswith("matched:"):
        return os.path.expanduser(name)
    if name not in MATCHED:
        raise SelfspecError(f"there is no model {name}; choose from {', '.join(MATCHED)}")
    return str(shipped_folder() / "matched" / str(name).removeprefix("matched:"))


def check_writable(folder: Path) -> None:
    """Finds out now, and not after the slow work, that results could not be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trial = folder / f".{uuid.uuid4().hex}"
        trial.touch()  # On Windows, `tempfile` takes a refusal for a clash and tries other names.
        trial.unlink()
    except OSError as error:
        raise SelfspecError(f"cannot write to the folder {folder}: {error.strerror}") from error


def make_private(folder: Path) -> None:
    """Creates it if need be. No other account can then read what is in it."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A full disk names no file.
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads one of our JSON files, unless a later release wrote it."""
    try:
        content: dict[str, Any] = json.loads(path.read_text("utf-8-sig"))
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise SelfspecError(f"{path} is missing or damaged: {first_line(error)}") from error
    if version > newest:
        raise SelfspecError(
            f"{path} has format version {version}, newer than the {newest} that this release "
            "reads; upgrade selfspec"
        )
    return content
