"""A GGUF model, with the methods of `Checkpoint`."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from selfspec.adapters import check_config, restore_constants
from selfspec.errors import SelfspecError, first_line
from selfspec.kernels.quantized import GGUF_FORMATS
from selfspec.kernels.torch.backend import as_tensor
from selfspec.loading import hub
from selfspec.loading.checkpoint import quiet, reading
from selfspec.loading.deferred import defer
from selfspec.loading.gguf import tensors, vocabulary
from selfspec.loading.gguf.families import configuration
from selfspec.loading.gguf.header import read_header
from selfspec.loading.gguf.location import locate
from selfspec.loading.stored_weights import Place, Shapes
from selfspec.loading.weights import restore_precision
from selfspec.text.prompts import PromptFormat


class GgufCheckpoint:
    """Reads all but the weights' values at once."""

    complete = True

    def __init__(self, name: str) -> None:
        self.name = name
        with reading("file", name):
            self.pinned = locate(name)
            self.header = header = read_header(self.pinned)
        folder, first = os.path.split(header.files[0])
        self._beside = os.path.join(folder, f"mtp-{first}")  # It may hold the prediction layer.
        try:
            with quiet(), torch.device("meta"):
                self.config, unapplied = configuration(header)
                check_config(self.config)
                self._outline = AutoModelForCausalLM.from_config(self.config)
                self.places = tensors.places(header, self._outline)
                tokenizer = vocabulary.tokenizer(header.metadata)
                self.generation_config = vocabulary.generation_config(header.metadata)
        except Exception as error:  # Metadata of the wrong type can fail in many ways.
            raise SelfspecError(f"cannot load {name}: {first_line(error)}") from error
        self.form = " ".join(["GGUF", *sorted({x.dtype for x in self.places.values()})])
        self.layers: int = self.config.num_hidden_layers
        self.prompts = PromptFormat(
            tokenizer, self.config.max_position_embeddings, self.config.vocab_size
        )
        listed = ", ".join(map(ascii, unapplied + vocabulary.unapplied(header.metadata)))
        self.warnings = [f"These keys of the file are not applied: {listed}."] if listed else []

    def module(self, dtype: Any = None, device_map: Any = None) -> Any:
        """With no `dtype`, tensors keep their stored precisions, a mix that only we can run.

        On the CPU, the quantised ones are then `Deferred`.
        """
        quantized = {name: x for name, x in self.places.items() if x.dtype in GGUF_FORMATS}
        floats = {name: x for name, x in self.places.items() if name not in quantized}
        deferred = quantized if dtype is None and device_map is None else {}
        hollow = torch.zeros((), dtype=self.config.dtype)
        with reading("weights", self.name):
            values = {name: as_tensor(x.read()) for name, x in floats.items()}
            for name, x in quantized.items():
                values[name] = hollow.expand(x.shape) if deferred else _dequantized(x, ...)
            module = type(self._outline).from_pretrained(
                None,
                config=self.config,
                state_dict=values,
                dtype=self.config.dtype if dtype in (None, "auto") else dtype,
                device_map=device_map,
            )
            if factors := self.header.tensors.get(tensors.ROPE_FACTORS):
                frequencies = module.model.rotary_emb.inv_freq
                frequencies /= as_tensor(factors.read()).to(frequencies.device)
        module.config.name_or_path, module.generation_config = self.name, self.generation_config
        for name, x in deferred.items():
            defer(module, name, partial(_dequantized, x))
        if dtype is None:
            restore_precision(module, floats)
            restore_constants(module)
        return module.eval()

    def prediction_tensors(self, shapes: Shapes) -> dict[str, Place]:
        found = tensors.prediction_tensors(self.header, self.config, shapes)
        if found or not os.path.exists(self._beside):
            return found
        if found := tensors.prediction_tensors(read_header(self._beside), self.config, shapes):
            return found
        raise SelfspecError(f"{self._beside} has none for this model")

    def files(self) -> tuple[str, ...]:
        return tuple(self.header.files)

    def watched(self) -> tuple[str, ...]:
        files = *self.files(), self._beside
        return files if os.path.exists(self.name) else (*files, hub.ref(self.name, Path(files[0])))

    def settings_digest(self) -> str:
        return hashlib.sha256(repr(self.header.metadata).encode()).hexdigest()[:32]


def _dequantized(place: Place, rows: Any) -> torch.Tensor:
    return torch.from_numpy(place.dequantized(rows))
