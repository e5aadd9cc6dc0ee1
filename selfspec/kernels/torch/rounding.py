"""Rounds weights on their own device, as `kernels.rounded` describes."""

import torch.nn.functional as F
from torch import Tensor

from selfspec.kernels.rounded import GROUP, LARGEST_FP16, LEAST_VARIANCE, REFITS


def rounded(weight: Tensor, bits: int, importance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, [outputs, groups, GROUP], and each group's scale and minimum. All are in fp32."""
    padding, top = (0, -weight.shape[1] % GROUP), 2**bits - 1
    groups = F.pad(weight.float(), padding, "replicate").unflatten(1, (-1, GROUP))

    def codes(scale: Tensor, minimum: Tensor) -> Tensor:
        levels = ((groups - minimum) * scale.reciprocal()).nan_to_num().clamp(0, top)
        return (levels + 0.5).floor()

    minimum, maximum = groups.aminmax(dim=-1, keepdim=True)
    scale = (maximum - minimum) / top
    if importance is not None:
        shares = F.normalize(F.pad(importance, padding).view(-1, GROUP), p=1, eps=0)
        for _ in range(REFITS):
            q, x = codes(scale, minimum), groups - minimum
            q, x, qq, qx = ((shares * y).sum(-1, keepdim=True) for y in (q, x, q * q, q * x))
            variance = qq - q * q
            slope, sound = (qx - q * x) / variance, variance > LEAST_VARIANCE * top**2
            scale = slope.where(sound, scale)
            minimum = (minimum + (x - slope * q)).where(sound, minimum)
    scale, minimum = (x.clamp(-LARGEST_FP16, LARGEST_FP16).half().float() for x in (scale, minimum))
    return codes(scale, minimum), scale, minimum
