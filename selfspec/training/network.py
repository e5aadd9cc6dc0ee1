"""The exit head as a torch module. `drafting.exit_head` runs the same function on our kernels.

One transformer layer, with two kinds of attention side by side:

- *near* is ordinary attention over a short window, so it works at any length of text.
- *recall* looks for earlier places that ended as this one does, and fetches the token and final
  state that came next. Its keys are its queries one position late, so it can copy from the first
  step of training; a plain layer needs far more data than we have to learn that.
"""

import math
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.drafting.heads.head_file import EPS, TAPS, HeadShape

SHARE = 0.04  # Of the model's parameters, at most.
EXEMPT = 50_000_000  # Smaller models may have a larger share.
TOKENS_PER_UNIT = 400  # Of its MLP. With few tokens, a wider one only makes the steps slower.


def choose_shape(width: int, parameters: int, tokens: float = math.inf) -> HeadShape:
    """For a head that will learn from so many `tokens`."""
    head_width = 64 if width >= 256 else 16

    def shape(mlp_width: int) -> HeadShape:
        heads = max(1, width // (3 * head_width))
        return HeadShape(width, heads, head_width, 64, 3 * head_width, mlp_width)

    room = SHARE * parameters - sum(map(math.prod, shape(0).tensors.values())) - 16384
    most = 2 * width if parameters < EXEMPT else min(2 * width, int(room / (3 * width)))
    most = int(min(most, max(width / 2, tokens / TOKENS_PER_UNIT)))
    return shape(max(32, most // 32 * 32))


def normalise(x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    return x * (length.square() / x.shape[-1] + EPS).rsqrt()


class HeadNetwork(nn.Module):
    """`moments` holds the mean and deviation of the three normalised inputs, then of the output."""

    moments: Tensor

    def __init__(self, shape: HeadShape, moments: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("moments", moments)
        generator = torch.Generator().manual_seed(0)
        start = {"sharpness": 1.6, "sink": 1.0, "recall_token": 0.5, "recall_state": 0.5}
        start |= {"mix_gain": 1.0, "mlp_gain": 1.0, "output_gain": 0.6}
        tensors = {
            name: torch.randn(size, generator=generator) * 0.5 / math.sqrt(size[1])
            if len(size) == 2
            else torch.full(size, start.get(name, 0.0))
            for name, size in shape.tensors.items()
            if not name.startswith("input")
        }
        late = torch.arange(shape.recall_width) % 3 == 0  # A third of the cue looks further back.
        tensors["query_taps"] = F.one_hot(TAPS - 1 - late.long(), TAPS).T.float().contiguous()
        tensors["key_taps"] = tensors["query_taps"].roll(-1, 0)
        tensors["down"].zero_()
        tensors["attention_out"].zero_()
        self.w = nn.ParameterDict(tensors)

    def export(self) -> dict[str, np.ndarray]:
        """The tensors of `HeadShape`, with the fixed scalings folded in."""
        w = {name: x.detach() for name, x in self.w.items()}
        mean, deviation = self.moments
        w |= {
            "input_gain": 1 / deviation[:3].flatten(),
            "input_shift": (-mean / deviation)[:3].flatten(),
            "sharpness": 10 * w["sharpness"],
            "sink": 10 * w["sink"],
            "output_gain": w["output_gain"] * deviation[3],
            "output_shift": w["output_shift"] * deviation[3] + mean[3],
        }
        return {name: x.cpu().numpy().copy() for name, x in w.items()}

    @torch.no_grad()
    def adopt(self, tensors: dict[str, np.ndarray]) -> None:
        """The inverse of `export`."""
        w = {name: torch.tensor(x).to(self.moments) for name, x in tensors.items()}
        mean, deviation = self.moments
        gain = w["input_gain"].view(3, -1)
        deviation[:3] = 1 / gain.where(gain != 0, 1)  # A blind head has none for the exit layer.
        mean[:3] = -w["input_shift"].view(3, -1) * deviation[:3]
        w["sharpness"], w["sink"] = w["sharpness"] / 10, w["sink"] / 10
        w["output_gain"] = w["output_gain"] / deviation[3]
        w["output_shift"] = (w["output_shift"] - mean[3]) / deviation[3]
        for name, x in self.w.items():
            x.copy_(w[name])

    def forward(
        self, token: Tensor, early: Tensor | None, previous: Tensor, wanted: Tensor
    ) -> Tensor:
        """From [texts, positions, width] each, to the final states where `wanted` is true."""
        w, (mean, deviation) = self.w, self.moments
        inputs = {
            i: normalise(x).sub_(mean[i]).div_(deviation[i])
            for i, x in enumerate((token, early, previous))
            if x is not None
        }
        fuse = w["fuse"].chunk(3, 1)
        x = reduce(torch.add, (F.linear(x, fuse[i]).float() for i, x in inputs.items()))
        projected = F.linear(normalise(x) * w["mix_gain"], w["project"])
        q, k, v, cue, gate = projected.split(self.shape.projected, -1)
        value = torch.addcmul(inputs[0] * w["recall_token"], inputs[2], w["recall_state"])
        x = (x + gate.sigmoid() * self._recall(cue, value))[wanted]
        x = x + F.linear(self._near(q, k, v)[wanted], w["attention_out"])
        gate, up = F.linear(normalise(x) * w["mlp_gain"], w["up"]).chunk(2, -1)
        x = x + F.linear(F.silu(gate) * up, w["down"])
        shift = w["output_shift"] * deviation[3] + mean[3]
        return torch.addcmul(shift, normalise(x), w["output_gain"] * deviation[3])

    def _near(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (self.shape.heads, -1)).transpose(1, 2) for x in qkv)
        positions = torch.arange(q.shape[2], device=q.device)
        angles = positions[:, None] * torch.from_numpy(self.shape.frequencies).to(q.device)

        def rotate(x: Tensor) -> Tensor:
            (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        distance = positions[:, None] - positions
        visible = (distance >= 0) & (distance < self.shape.window)
        out = F.scaled_dot_product_attention(rotate(q), rotate(k), v, visible)
        return out.transpose(1, 2).flatten(2)

    def _recall(self, cue: Tensor, value: Tensor) -> Tensor:
        w, length = self.w, cue.shape[1]
        padded = F.pad(cue, (0, 0, TAPS - 1, 0))
        q, k = (
            normalise(sum(w[taps][i] * padded[:, i : i + length] for i in range(TAPS)))  # type: ignore[arg-type]
            for taps in ("query_taps", "key_taps")
        )
        # The tens let these two scalars move as fast as they need to.
        scores = (q * (10 * w["sharpness"] / cue.shape[2])) @ k.mT
        scores = scores + scores.new_full((length, length), -math.inf).triu(1)
        sink = (10 * w["sink"]).expand(*scores.shape[:2], 1)
        return torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ value
