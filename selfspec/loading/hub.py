"""The Hugging Face Hub. Its client is slow to import, and so is imported when it is needed."""

from contextlib import nullcontext, suppress
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError

from selfspec.errors import first_line


def fetch(name: str, files: list[str], progress: bool = False) -> Path:
    """The folder of a repository's `files`. If the Hub's cache has them, it needs no network."""
    with suppress(Exception):  # Whatever is wrong, the download will say it better.
        folder = Path(
            huggingface_hub.snapshot_download(name, allow_patterns=files, local_files_only=True)
        )
        if all((folder / file).exists() for file in files):
            return folder
    with nullcontext() if progress else huggingface_hub.utils.disable_progress_bars():
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def latest(file: Path) -> str:
    """For a path in the Hub's cache, the note that names its repository's latest download."""
    snapshots = next(folder for folder in file.parents if folder.name == "snapshots")
    return str(snapshots.parent / "refs" / "main")


def explain(error: BaseException) -> str:
    """Why a file could not be had from the Hub or the disk, and what to do."""
    from huggingface_hub.errors import (
        GatedRepoError,
        HFValidationError,
        RepositoryNotFoundError,
        StrictDataclassError,
    )

    cause: BaseException | None = error
    unreachable = False
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, GatedRepoError) or status == 403:
            return "it is gated or access was refused; accept its terms and run `hf auth login`"
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return "not found, as a folder or on the Hub; check the name, or log in if private"
        if isinstance(cause, SafetensorError):
            return f"a safetensors file is truncated or damaged ({cause}); fetch it again"
        if isinstance(cause, StrictDataclassError):  # Its own first line names only a validator.
            return first_line(cause.__cause__ or cause)
        unreachable |= type(cause).__name__ == "LocalEntryNotFoundError"
        cause = cause.__cause__ or cause.__context__
    if unreachable:
        return "it is not in the local cache and the Hub is unreachable; check name and network"
    return first_line(error)
