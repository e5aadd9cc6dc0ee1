"""Finds a GGUF model's files, on disk or from a name such as `owner/repository:F16`."""

import os
import re
from collections.abc import Iterable

import huggingface_hub

from selfspec.errors import SelfspecError
from selfspec.loading import hub

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)(@.+|)")
PART = re.compile(r"(-\d{5}-of-(\d{5}))?\.gguf$")
EXTRA = re.compile("mmproj|(^|/)mtp-", re.IGNORECASE)  # An image encoder, or a prediction layer.


def is_gguf(name: str) -> bool:
    """Any file is taken for one: Ollama keeps them under names with no suffix."""
    if os.path.exists(name):
        return not os.path.isdir(name)
    return name.lower().endswith(".gguf") or bool(HUB_NAME.fullmatch(name))


def parts(path: str) -> list[str]:
    """All the files of the model that `path` is one of."""
    if not (found := PART.search(path)) or not found[1]:
        return [path]
    stem, count = path[: found.start()], int(found[2])
    return [f"{stem}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)] or [path]


def locate(name: str) -> str:
    """One of its files, after fetching them all. What the Hub's cache has needs no network."""
    if os.path.exists(name) or not (found := HUB_NAME.fullmatch(name)):
        return os.path.abspath(name)
    repository, label, pin = found.groups()
    try:
        files = _choose(name, label, hub.cached_listing(repository + pin) or ())
    except SelfspecError:
        listing = huggingface_hub.list_repo_files(repository, revision=hub.split(name)[1])
        files = _choose(name, label, listing)
    return str(hub.fetch(repository + pin, files, progress=True) / files[0])


def _choose(name: str, label: str, files: Iterable[str]) -> list[str]:
    """The model whose name ends in `label`."""
    models = {PART.sub("", x): x for x in files if PART.search(x) and not EXTRA.search(x)}
    ending = re.compile(rf"(^|[-./_]){re.escape(PART.sub('', label))}$", re.IGNORECASE)
    matches = sorted(filter(ending.search, models))
    if len(matches) != 1:
        count, listed = ("several", matches) if matches else ("none", sorted(models))
        choices = ", ".join(os.path.basename(stem) for stem in listed) or "no GGUF files"
        raise SelfspecError(f"{name} matches {count} of the repository's models; it has {choices}")
    return parts(models[matches[0]])
