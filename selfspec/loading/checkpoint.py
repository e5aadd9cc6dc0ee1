"""Reads a checkpoint through transformers: safetensors only, and never its code."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from selfspec.adapters import check_config, check_family, restore_constants
from selfspec.errors import SelfspecError, counted
from selfspec.files import model_location
from selfspec.loading import prepared, weights
from selfspec.loading.hub import explain
from selfspec.loading.stored_weights import Place
from selfspec.loading.target import shows_progress
from selfspec.locks import Lock
from selfspec.prompts import PromptFormat

SETTINGS = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja",
)  # fmt: skip
_QUIET = Lock()


class Checkpoint:
    """Opens the small files at once, so that bad input is caught before the weights are read."""

    form = ""

    def __init__(self, name: str | Path) -> None:
        self.name, self.warnings = model_location(name), list[str]()
        if (path := Path(self.name)).is_file():
            raise SelfspecError(f"{name} is a file; give the model's folder or its Hub name")
        if path.is_dir() and not (path / "config.json").exists():
            hint = "; name one of its GGUF files" if any(path.glob("*.gguf")) else ""
            raise SelfspecError(f"the folder {name} holds no model: config.json is missing{hint}")
        with reading("configuration", self.name):
            family = PreTrainedConfig.get_config_dict(self.name)[0].get("model_type")
            if not family and self.name.lower().endswith("-gguf"):
                raise SelfspecError(
                    f"say which of the repository's files to use, as in {name}:Q4_K_M"
                )
            if not family:
                raise SelfspecError(f"the config.json of {name} has no model_type")
            check_family(family)
            self.config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            check_config(self.config)
        with reading("tokenizer", self.name):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise SelfspecError(f"{name} has no tokenizer files")
        text = self.config.get_text_config()
        self.layers: int = text.num_hidden_layers
        self.prompts = PromptFormat(tokenizer, text.max_position_embeddings, text.vocab_size)

    @cached_property
    def weights(self) -> tuple[str, list[str]]:
        """Their revision and their files, which this fetches."""
        with reading("weights", self.name):
            return weights.locate(self.name, Path(self.name).is_dir(), self.config)

    def places(self, module: Any) -> dict[str, Place]:
        return weights.places(module, self.weights[1])

    def watched(self) -> tuple[str, ...]:
        """The paths on which a prepared model depends."""
        with reading("configuration", self.name):
            folder = Path(cached_file(self.name, "config.json", local_files_only=True)).parent
        return prepared.watched(self.name, folder, self.weights[1])

    def module(self, dtype: Any = None, device_map: Any = None) -> Any:
        """With no `dtype`, tensors keep their stored precisions, a mix that only we can run."""
        revision, _ = self.weights
        causal = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        kind = AutoModelForCausalLM if causal else AutoModelForImageTextToText
        with reading("weights", self.name):
            module, report = kind.from_pretrained(
                self.name,
                revision=revision,
                dtype=dtype or "auto",
                device_map=device_map,
                generation_config=self.generation_config,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        if wrong := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            raise SelfspecError(
                f"the weights of {self.name} do not fit its configuration: "
                f"{counted(len(wrong), 'tensor is', 'tensors are')} missing or misshapen, "
                f"such as {min(wrong)}"
            )
        self._warn_of_spare_layers(report["unexpected_keys"])
        if dtype is None:
            weights.restore_precision(module, self.places(module))
            restore_constants(module)
        return module.eval()

    def settings_digest(self) -> str:
        digest = hashlib.sha256()
        for name in SETTINGS:
            with reading("settings", self.name):
                digest.update(self._file(name) or b"")
        return digest.hexdigest()[:32]

    @cached_property
    def generation_config(self) -> GenerationConfig | None:
        """transformers would silently pass over a file that is broken, or has a byte-order mark."""
        saved = self._file("generation_config.json")
        try:
            settings = None if saved is None else json.loads(saved)
        except ValueError as error:
            fault = f"generation_config.json is not valid JSON, and is not applied: {error}"
            self.warnings.append(fault)
            return None
        return None if settings is None else GenerationConfig.from_dict(settings)

    def _warn_of_spare_layers(self, unused: Iterable[str]) -> None:
        """Other tensors may well go unused, such as those of a vision tower."""
        spare = re.compile(rf"(^|model\.|transformer\.)(layers|h)\.{self.layers}\.")
        warning = (
            f"config.json asks for {counted(self.layers, 'layer')}, but the weights hold more, "
            "which are not used."
        )
        if any(map(spare.search, unused)) and warning not in self.warnings:
            self.warnings.append(warning)

    def _file(self, name: str) -> bytes | None:
        path = cached_file(
            self.name,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(path).read_bytes() if path else None


@contextmanager
def reading(part: str, name: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except SelfspecError:
        raise
    except Exception as error:  # The readers raise many types, bare Exception included.
        raise SelfspecError(f"cannot load the {part} of {name}: {explain(error)}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Silences transformers for a while. Its progress bars stay if our own progress is shown."""
    with _QUIET:
        verbosity = transformers_logging.get_verbosity()
        hide = transformers_logging.is_progress_bar_enabled()
        hide &= not shows_progress()
        transformers_logging.set_verbosity_error()
        if hide:
            transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            transformers_logging.set_verbosity(verbosity)
            if hide:
                transformers_logging.enable_progress_bar()
