"""Adam in the eigenbasis of each matrix's gradients: one-sided SOAP (arXiv 2409.11321).

A head sees little data, and its inputs are far from isotropic; this gets more from each batch
than Adam does. torch's Muon has the same aim, but its bf16 products crawl on most CPUs.
"""

import torch
from torch import Tensor

from selfspec.training.precision import product_dtype

BETAS = 0.9, 0.97
FIRST_REFRESHES, REFRESH = (1, 3, 9, 20), 50  # The steps at which a basis is updated.


class Soap:
    """`tensors` holds the whole state, by name."""

    def __init__(self, parameters: dict[str, Tensor], width: int, decay: float) -> None:
        self.parameters, self.width, self.decay = parameters, width, decay
        self.tensors = {"steps": torch.zeros(())}
        for name, x in parameters.items():
            for index, part in enumerate(self._parts(name, x)):
                state = {"mean": part.new_zeros(part.shape), "square": part.new_zeros(part.shape)}
                if self._rotates(name, x):
                    state |= {key: x.new_zeros(width, width) for key in ("spread", "basis")}
                self.tensors |= {f"{name}.{index}.{key}": value for key, value in state.items()}

    def _rotates(self, name: str, x: Tensor) -> bool:
        return x.ndim == 2 and "taps" not in name

    def _parts(self, name: str, x: Tensor) -> list[Tensor]:
        """Views whose columns are the residual stream's, or one input's."""
        if not self._rotates(name, x):
            return [x]
        return [x.T] if name in ("down", "attention_out") else list(x.split(self.width, 1))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        step = int(self.tensors["steps"].add_(1))
        for name, x in self.parameters.items():
            assert x.grad is not None
            parts = zip(self._parts(name, x), self._parts(name, x.grad), strict=True)
            for index, (part, gradient) in enumerate(parts):
                if name == "fuse" and not gradient.any():
                    continue  # A blind head does not get this input.
                key, rotates = f"{name}.{index}.", self._rotates(name, x)
                mean, square = self.tensors[key + "mean"], self.tensors[key + "square"]
                if rotates:
                    basis = self._basis(key, gradient, step)
                    gradient = _times(gradient, basis)
                mean.lerp_(gradient, 1 - BETAS[0])
                square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
                update = mean / square.sqrt().add_(1e-12)
                size = rate * (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step)
                if rotates:
                    part.mul_(1 - rate * self.decay).add_(_times(update, basis.T), alpha=-size)
                else:
                    part.add_(update, alpha=-4 * size)
            x.grad = None

    def _basis(self, key: str, gradient: Tensor, step: int) -> Tensor:
        spread, basis = self.tensors[key + "spread"], self.tensors[key + "basis"]
        if step % 4 == 1 or step < 10:
            spread.mul_(0.9).add_(_times(gradient.T, gradient))
        if step in FIRST_REFRESHES or step % REFRESH == 0:
            new = torch.linalg.eigh(spread.cpu() if spread.is_mps else spread).eigenvectors
            new = new.to(basis.device)
            change = basis.T @ new
            mean, square = self.tensors[key + "mean"], self.tensors[key + "square"]
            mean.copy_(_times(mean, change))
            square.copy_(_times(square, change.square()))
            basis.copy_(new)
        return basis


def _times(a: Tensor, b: Tensor) -> Tensor:
    dtype = product_dtype(a.device)
    return (a.to(dtype) @ b.to(dtype)).float()
