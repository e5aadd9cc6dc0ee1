"""The skip sets that searches have found for a model, which the cache keeps by precision.

Each file is JSON, with `format_version`, `model` and the fields of a `SkipSet`.
"""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.drafting.layer_skip import without
from selfspec.drafting.skips.skip_search import PROMPTS, SkipSet, search
from selfspec.errors import SelfspecError
from selfspec.host.files import cache_folder, read_versioned, write_json
from selfspec.loading.target import Target
from selfspec.text.prompts import PromptFormat

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class Skips:
    def __init__(self, target: Target, prompts: PromptFormat) -> None:
        self._target, self._prompts = target, prompts
        self._known: dict[RoundedCopy | None, SkipSet | None] = {}

    def best(self, copy: RoundedCopy | None) -> SkipSet:
        """Searches, unless that has been done."""
        with self._target.model.lock:
            return self._stored(copy) or self._search(copy)

    def _search(self, copy: RoundedCopy | None) -> SkipSet:
        target, prompts = self._target, list(map(self._prompts.encode, PROMPTS))
        self._known[copy] = found = search(target.model, prompts, copy)
        log.info(
            "Found --skip %s. It should decode at %.2fx, and skipping nothing at %.2fx.",
            found.skip, found.speedup, found.unskipped_speedup,
        )  # fmt: skip
        about = {"format_version": FORMAT_VERSION, "model": target.facts.name}
        try:
            write_json(self._path(copy), about | msgspec.to_builtins(found))
        except OSError as error:
            log.warning("Cannot save the skip set in %s: %s", self._path(copy), error.strerror)
        return found

    def _stored(self, copy: RoundedCopy | None) -> SkipSet | None:
        """A damaged file counts as none, since a search can make it again."""
        if copy not in self._known:
            self._known[copy] = None
            with suppress(SelfspecError, msgspec.ValidationError):
                found = msgspec.convert(read_versioned(self._path(copy), FORMAT_VERSION), SkipSet)
                without(self._target.model, found.skip)
                self._known[copy] = found
        return self._known[copy]

    def _path(self, copy: RoundedCopy | None) -> Path:
        bits = f"-{copy.bits}bit" if copy else ""
        return cache_folder() / "skips" / f"{self._target.fingerprint}{bits}.json"
