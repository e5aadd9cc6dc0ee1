"""The slow ways in: transformers loads a model, and we describe it, check it and note it down."""

import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from selfspec.adapters import describe
from selfspec.blocks.build import layer_by_layer
from selfspec.blocks.weights import Weights
from selfspec.description import Description, Experts
from selfspec.errors import SelfspecError
from selfspec.host.files import model_location
from selfspec.host.system import wants_triton
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.loading import generation_config, prepared, stamps
from selfspec.loading.audit import Audit
from selfspec.loading.code_version import code_version, skips_check
from selfspec.loading.devices import choose_device, cpu_because
from selfspec.loading.formats import read_checkpoint
from selfspec.loading.gguf.labels import parts
from selfspec.loading.identity import fingerprints, loose_fingerprint
from selfspec.loading.module_weights import ModuleWeights, text_parameters
from selfspec.loading.placement import choose_backend
from selfspec.loading.prediction import find_prediction
from selfspec.loading.stored_weights import StoredWeights
from selfspec.loading.target import Facts, Target, load_target
from selfspec.loading.tokenizer_export import export
from selfspec.precision import FULL, Precision
from selfspec.text.prompts import PromptFormat


class InMemory:
    """A model that the user has loaded. We change nothing in it, and note nothing down."""

    def __init__(self, module: Any, precision: Precision = FULL) -> None:
        self.module, self.description, self.precision = module, describe(module), precision
        self.name, self.layers = str(module.config.name_or_path), len(self.description.layers)
        vocabulary = self.description.lm_head.outputs
        self.prompts = PromptFormat(None, self.description.max_positions, vocabulary)

    def load(self, threads: int | None = None) -> Target:
        module, description = self.module, self.description
        weights, facts = ModuleWeights(module, threads), _facts(module, description)
        audit = _audit(module, description, facts, weights)
        if self.precision != FULL:
            audit.check(layer_by_layer(description, ModuleWeights(module, threads)), lambda: module)
        target = load_target(description, weights, facts, self.precision, borrowed=True)
        if self.precision == FULL:
            audit.check([target.model], lambda: module)
        return target


class Unprepared:
    """A checkpoint that is new to us, has changed, or is to run on a GPU."""

    def __init__(
        self, name: str | Path, device: str, device_map: Any, precision: Precision
    ) -> None:
        self._opened, self.precision = own_stamp(model_location(name)), precision
        self.checkpoint = found = read_checkpoint(name)
        self.name, self.layers, self.prompts = found.name, found.layers, found.prompts
        if device_map == "auto" and torch.backends.mps.is_available():
            # A Mac has one GPU, and transformers would load straight onto it, which can hang.
            device, device_map = "mps" if device == "auto" else device, None
        self.place, self.device_map = choose_device(device), device_map
        self.automatic = device == "auto" and device_map is None
        precision.check_kernels(self.place.type == "cpu" or wants_triton())

    def files(self) -> tuple[str, ...]:
        return self.checkpoint.files()

    def settings_digest(self) -> str:
        return self.checkpoint.settings_digest()

    def load(self, threads: int | None = None) -> Target:
        try:
            return self._load(threads)
        except torch.OutOfMemoryError:
            cause = f"{self.name} does not fit in the memory of {self.place}"
        if not self.automatic:
            raise SelfspecError(f"{cause}; try device cpu, or a smaller model")
        self.place = cpu_because(cause)
        return self._load(threads)

    def _load(self, threads: int | None) -> Target:
        checkpoint, watched = self.checkpoint, self.checkpoint.watched()
        stamp, module = stamps.stamp(watched), checkpoint.module(device_map=self.device_map)
        description, stored = describe(module), checkpoint.places
        prediction, warnings = find_prediction(module, checkpoint.prediction_tensors)
        facts = _facts(module, description, checkpoint.warnings + warnings)
        facts = replace(facts, form=checkpoint.form)
        backend = None  # With a device map, each weight runs where transformers has put it.
        if self.device_map is None:
            roundings = self.precision.roundings(description)
            backend = choose_backend(module, stored, roundings, self.place, self.automatic, threads)
        # The files can stand in for the model unless transformers has rearranged their tensors.
        direct = backend is not None and stored.keys() == text_parameters(module).keys()
        weights: Weights = ModuleWeights(module, threads, backend)
        if backend and direct:
            weights = StoredWeights(stored, backend)
        audit = _audit(module, description, facts, weights)
        # A coarser model would blur the check. So the weights are checked as they are, a layer at
        # a time, while the memory is empty. A model that it loads again stays in main memory.
        if self.precision != FULL:
            own = weights if direct else ModuleWeights(module, threads, backend)
            audit.check(layer_by_layer(description, own), checkpoint.module)
            del own
        del module
        gc.collect()
        target = load_target(description, weights, facts, self.precision)
        if self.precision == FULL:
            audit.check([target.model], checkpoint.module)
        unchanged = own_stamp(self.name) == self._opened
        on_cpu = isinstance(backend, CpuBackend)
        if direct and on_cpu and unchanged and prepared.is_enough(checkpoint.complete):
            manifest = prepared.Manifest(
                code=code_version(),
                watched=watched,
                stamp=stamp,
                checked=not skips_check(),
                complete=checkpoint.complete,
                pinned=checkpoint.pinned,
                files=self.files(),
                description=description,
                places=stored,
                facts=facts,
                tokenizer=export(checkpoint.prompts.tokenizer),
                vocabulary=self.prompts.vocabulary,
                settings_digest=self.settings_digest(),
                prediction=prediction,
            )
            prepared.save(self.name, manifest)
        return target.with_prediction(prediction)


def _facts(module: Any, description: Description, warnings: Sequence[str] = ()) -> Facts:
    settings, tensors = module.generation_config, text_parameters(module)
    return Facts(
        str(module.config.name_or_path),
        tuple(fingerprints(description, tensors, module.config.dtype)),
        sum(x.numel() for x in tensors.values()),
        generation_config.sampling(settings),
        tuple(sorted(generation_config.ends(settings))),
        generation_config.decoding(settings),
        tuple(warnings),
        loose_fingerprint(description, tensors),
    )


def _audit(module: Any, description: Description, facts: Facts, weights: Weights) -> Audit:
    backend = weights.backend(description.lm_head.slices[0].weight)
    how = type(weights).__name__, backend.kind, backend.precision
    experts = any(isinstance(block, Experts) for _, block in description.branches())
    return Audit(module, weights, experts, facts.fingerprints[0], *how)


def own_stamp(name: str) -> str:
    """For a user's own files, which unlike a download can change while we read them."""
    return stamps.stamp(stamps.folders_of(name) if os.path.isdir(name) else parts(name))
