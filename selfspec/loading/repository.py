"""A checkpoint's files on this machine: a user's folder, or one commit in the Hub's cache.

transformers takes an optional file that it cannot download for one that does not exist. So we
download by the repository's list of files, and give transformers only the folder.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi, is_offline_mode, try_to_load_from_cache
from transformers.safetensors_conversion import previous_pr
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from selfspec.loading import hub, stamps

# transformers asks for each of these, so the cache has the file or a note that there is none.
USUAL = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip
# All that shapes a reply, beside the weights.
SETTINGS = (
    *USUAL, ADAPTER_CONFIG_NAME, "additional_chat_templates/*.jinja", "vocab.json", "vocab.txt",
    "merges.txt", "tekken.json", "tokenizer.*.json", "tokenizer.model*", "tiktoken.model",
    "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip
CONVERSION, CONVERTER = "Adding `safetensors` variant of this model", "SFconvertbot"


class Repository:
    """Opening one fetches its settings."""

    def __init__(self, name: str) -> None:
        self.name, self.local = name, os.path.isdir(name)
        self.folder = (Path(name) if self.local else hub.download(name, SETTINGS)).resolve()
        # A name that will always mean these files, from any folder.
        self.pinned = str(self.folder) if self.local else f"{self.id}@{self.folder.name}"
        self._listing = None if self.local else hub.cached_listing(self.pinned)
        # If not, the Hub could not be asked, and may have a file that the cache lacks.
        self.complete = self.local or self._listing is not None
        if not self.complete and not is_offline_mode():
            self._check_cached()

    @property
    def id(self) -> str:
        return self.name if self.local else hub.split(self.name)[0]

    def has(self, file: str) -> bool:
        return file in (self._listing or ()) or (self.folder / file).is_file()

    def has_weights(self) -> bool:
        names = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME
        return any(map(self.has, names))

    def fetch(self, files: Sequence[str], progress: bool = False) -> list[str]:
        """Their paths. In the Hub's cache each is a link, which must keep its name."""
        if not self.local:
            hub.fetch(self.pinned, list(files), progress)
        return [str(self.folder / file) for file in files]

    def settings(self) -> list[str]:
        return [str(x) for pattern in SETTINGS for x in sorted(self.folder.glob(pattern))]

    def watched(self) -> list[str]:
        """See `stamps.stamp`. A Hub name follows the Hub's local cache."""
        paths = stamps.folders_of(self.folder)
        return paths if self.local else [*paths, hub.ref(self.name, self.folder)]

    def weights(self, chosen: str | None, progress: bool = False) -> tuple[Path, list[str]]:
        """The folder with the safetensors, and their paths. A configuration may have `chosen` one.

        Where there are none, transformers would ask the Hub to open a pull request that converts
        the weights, in the user's name. We only use one that is there already.
        """
        names = [chosen] if chosen else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        files = [name for name in names if self.has(name)][:1]
        if files and files[0].endswith(".json"):
            index = json.loads(Path(*self.fetch(files)).read_bytes())
            files = sorted(set(index["weight_map"].values()))
        if files and all(file.endswith(".safetensors") for file in files):
            return self.folder, self.fetch(files, progress)
        if not files and not self.complete:
            raise OSError(hub.UNREACHABLE)
        if revision := self._conversion():
            return Repository(f"{self.id}@{revision}").weights(chosen, progress)
        raise OSError(
            f"it has no {names[0]}; .bin files are pickles, so convert them to safetensors"
        )

    def _conversion(self) -> str | None:
        """Anyone may open a pull request on a public repository, so only the Hub's is trusted."""
        if self.local or is_offline_mode() or hub.split(self.name)[1] != "main":
            return None
        request = previous_pr(api := HfApi(), self.id, CONVERSION, token=None)
        trusted = request and (request.author == CONVERTER or api.model_info(self.id).private)
        return f"refs/pr/{request.num}" if trusted else None

    def _check_cached(self) -> None:
        for file in USUAL:
            if try_to_load_from_cache(self.id, file, revision=self.folder.name) is None:
                raise OSError(
                    f"the Hub is unreachable or busy, and the local cache does not say whether "
                    f"there is a {file}; try again, or set HF_HUB_OFFLINE=1 to go without"
                )
