"""Weights from a transformers model. Each runs where it is, unless a backend is given."""

from functools import cache, partial
from typing import Any

from selfspec.adapters.checks import Unsupported
from selfspec.blocks.weights import Weights
from selfspec.kernels.backend import Backend
from selfspec.kernels.rows import Array
from selfspec.kernels.torch.backend import TorchBackend, as_array
from selfspec.loading import devices


def text_parameters(module: Any) -> dict[str, Any]:
    """By name. Those of a multimodal model's other parts are left out."""
    text = {*module.get_decoder().parameters(), *module.get_output_embeddings().parameters()}
    return {name: x for name, x in module.named_parameters() if x in text}


class ModuleWeights(Weights):
    """It does not hold the model. Once nobody does, each weight is freed as it is copied."""

    def __init__(
        self, module: Any, threads: int | None = None, backend: Backend | None = None
    ) -> None:
        self._given = backend
        self.tensors = {name: x.detach() for name, x in text_parameters(module).items()}
        self._devices = {name: x.device for name, x in self.tensors.items()}
        if any(device.type == "meta" for device in self._devices.values()):
            raise Unsupported("offloading weights", "a model that fits the GPUs, or device cpu")
        self._backend_on = cache(partial(devices.backend_for, dtype=module.dtype, threads=threads))

    def backend(self, name: str) -> Backend:
        return self._given or self._backend_on(self._devices[name])

    def read(self, name: str) -> Array:
        tensor = self.tensors[name]
        return tensor if isinstance(self.backend(name), TorchBackend) else as_array(tensor)

    def release(self, name: str) -> None:
        del self.tensors[name]
