"""A prepared model: one file in the cache, from which a CPU starts without torch or transformers.

It holds no weights, only where they are. It is a cache, so one that is stale, damaged or of
another version is passed over, and preparing replaces it.
"""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from huggingface_hub import constants
from msgspec.structs import replace

from selfspec.description import Data, Description
from selfspec.host.files import cache_folder, replacing
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.loading.code_version import code_version, skips_check
from selfspec.loading.light_tokenizer import LightTokenizer, SavedTokenizer, full_tokenizer
from selfspec.loading.stamps import stamp
from selfspec.loading.stored_weights import Place, StoredWeights
from selfspec.loading.target import Facts, StoredPrediction, Target, load_target
from selfspec.precision import FULL, Precision
from selfspec.text.prompts import PromptFormat

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class Manifest(Data, frozen=True):
    code: str
    watched: tuple[str, ...]  # Files and folders, and what `stamp` made of them.
    stamp: str
    checked: bool
    complete: bool  # If not, it was made offline, and the Hub may have more of the files.
    pinned: str  # A name that will always mean these files.
    files: tuple[str, ...]  # All that decide the text.
    description: Description
    places: dict[str, Place]
    facts: Facts
    tokenizer: SavedTokenizer | None  # None if only transformers gives the right ids.
    vocabulary: int
    settings_digest: str
    prediction: StoredPrediction | None = None


class _File(Data, frozen=True):
    format_version: int
    sha256: str
    record: msgspec.Raw  # A `Manifest`.


class Prepared:
    def __init__(self, name: str, manifest: Manifest, precision: Precision) -> None:
        self.precision = precision
        self.name, self.manifest, self.layers = name, manifest, len(manifest.description.layers)
        saved = manifest.tokenizer
        tokenizer = (
            LightTokenizer(saved, manifest.pinned) if saved else full_tokenizer(manifest.pinned)
        )
        self.prompts = PromptFormat(
            tokenizer, manifest.description.max_positions, manifest.vocabulary
        )

    def files(self) -> tuple[str, ...]:
        return self.manifest.files

    def settings_digest(self) -> str:
        return self.manifest.settings_digest

    def load(self, threads: int | None = None) -> Target:
        weights = StoredWeights(self.manifest.places, CpuBackend(threads))
        description, facts = self.manifest.description, replace(self.manifest.facts, name=self.name)
        target = load_target(description, weights, facts, self.precision)
        return target.with_prediction(self.manifest.prediction)


def find(name: str, precision: Precision = FULL) -> Prepared | None:
    with suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
        file = msgspec.json.decode(path_for(name).read_bytes(), type=_File)
        if (file.format_version, file.sha256) == (FORMAT_VERSION, _sha256(file.record)):
            manifest = msgspec.json.decode(file.record, type=Manifest)
            fresh = (manifest.code, manifest.stamp) == (code_version(), stamp(manifest.watched))
            if fresh and (manifest.checked or skips_check()) and is_enough(manifest.complete):
                return Prepared(name, manifest, precision)
    return None


def is_enough(complete: bool) -> bool:
    """Only a user who has set HF_HUB_OFFLINE has chosen to make do with the cache's files."""
    return complete or constants.HF_HUB_OFFLINE


def save(name: str, manifest: Manifest) -> None:
    """Two processes that prepare at once write the same, and either file may stay."""
    content = msgspec.Raw(msgspec.json.encode(manifest))
    try:
        with replacing(path_for(name)) as scratch:
            scratch.write_bytes(
                msgspec.json.encode(_File(FORMAT_VERSION, _sha256(content), content))
            )
    except OSError as error:
        log.info(
            "Cannot write to %s (%s), so each start will be slow.", cache_folder(), error.strerror
        )


def path_for(name: str) -> Path:
    """`name` is a path, or a Hub name, whose files depend on which Hub cache is in use."""
    where = os.path.realpath(name) if os.path.exists(name) else f"{constants.HF_HUB_CACHE}/{name}"
    label = re.sub(r"[^\w.-]", "_", os.path.basename(where), flags=re.ASCII)[:80].lstrip(".-")
    return cache_folder() / "prepared" / f"{label}-{_sha256(os.fsencode(where))[:8]}.json"


def _sha256(content: bytes | msgspec.Raw) -> str:
    return hashlib.sha256(content).hexdigest()
