"""Which exit head a model drafts with, at each exit layer."""

import logging
from pathlib import Path

from selfspec.drafting.heads import head_search
from selfspec.drafting.heads.exit_head import ExitHead
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.drafting.layer_skip import check_exit_layer
from selfspec.errors import SelfspecError
from selfspec.loading.target import Target

log = logging.getLogger(__name__)


class Heads:
    def __init__(self, target: Target, given: HeadFile | str | Path | None) -> None:
        """With None `given`, heads that fit are looked for. "none" goes without."""
        self._model, self._facts, self._searches = target.model, target.facts, given is None
        self._keys = head_search.keys_for(target.facts)
        self._others: dict[int, ExitHead | None] = {}
        if given is None:
            given = self._find(None)
        elif not isinstance(given, HeadFile):
            given = None if given == "none" else HeadFile.open(given)
        self.default = self._prepared(given)

    def at(self, exit_layer: int | None) -> ExitHead | None:
        if not self.default or exit_layer is None or exit_layer == self.default.exit_layer:
            return self.default
        if exit_layer not in self._others:
            found = None
            if self._searches:
                found = self._find(exit_layer)
            else:
                message = "The head is for exit layer %d, so exit layer %d drafts without it."
                log.warning(message, self.default.exit_layer, exit_layer)
            self._others[exit_layer] = self._prepared(found)
        return self._others[exit_layer]

    def _find(self, exit_layer: int | None) -> HeadFile | None:
        return next(head_search.fitting(self._facts, self._model.layers, exit_layer), None)

    def _prepared(self, file: HeadFile | None) -> ExitHead | None:
        if file is None:
            return None
        if not file.fits(self._keys):
            raise SelfspecError(
                f"the head was trained for another model ({file.model}): its fingerprint does "
                "not match these weights; train one with `selfspec finetune`"
            )
        check_exit_layer(file.exit_layer, self._model.layers)
        if file.fingerprint in self._facts.fingerprints:
            head_search.link(self._facts, file.fingerprint)
        with self._model.lock:
            return ExitHead(self._model, file)
