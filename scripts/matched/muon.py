"""Muon (Jordan et al. 2024), scaled to AdamW's step size as in Liu et al. (arXiv 2502.16982).

torch's own multiplies in bf16 on every processor, which takes a third of a step where that is
emulated.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from selfspec.training.precision import product_dtype

MOMENTUM = 0.95
QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], rate: float, decay: float) -> None:
        super().__init__(matrices, {"lr": rate, "decay": decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            mean = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            mean.lerp_(matrix.grad, 1 - MOMENTUM)
            direction = orthogonalised(matrix.grad.lerp(mean, MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["decay"])
            matrix.sub_(direction, alpha=0.2 * max(matrix.shape) ** 0.5 * group["lr"])


def orthogonalised(x: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1: the Newton-Schulz iteration."""
    if len(x) > x.shape[1]:
        return orthogonalised(x.T).T
    x = (x / x.norm().clamp(min=1e-7)).to(product_dtype(x.device))
    linear, cubic, quintic = QUINTIC
    for _ in range(ITERATIONS):
        square = x @ x.T
        x = linear * x + (cubic * square + quintic * square @ square) @ x
    return x
