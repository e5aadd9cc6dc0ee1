"""The exit head on our kernels. `training.network` is the same function, and explains its parts.

At each position the head reads [token embedding | residual at the exit | previous final state],
and predicts the final state.
"""

import numpy as np

from selfspec.blocks.attention import Rope
from selfspec.blocks.block import Arrays, Norm, split
from selfspec.blocks.mlp import Mlp
from selfspec.blocks.model import Model
from selfspec.description import Activation
from selfspec.drafting.heads.head import Head
from selfspec.drafting.heads.head_file import EPS, TAPS, HeadFile
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer
from selfspec.kernels.rows import MAX_ROWS

SHORTER_LIST = 4096  # Beside a quantised target, a step scores only so many of its tokens.


class ExitHead(Head):
    def __init__(self, model: Model, file: HeadFile) -> None:
        self.exit_layer, self.shape, self.folder = file.exit_layer, file.shape, file.folder
        backend, quantized, tensors = model.backend, model.bits < 16, file.tensors.copy()
        self.layers = file.exit_layer  # How many of the model's must run before it.
        self.columns = 2 * model.width
        if file.blind:
            self.layers, self.columns = 0, model.width
            for name in "input_gain", "input_shift", "fuse":
                tensors[name] = np.delete(tensors[name], slice(model.width, 2 * model.width), -1)
        self.fuse, self.project, self.out, up, down = matrices = [
            backend.pack_draft(tensors[name], 4 if quantized else 8)
            for name in ("fuse", "project", "attention_out", "up", "down")
        ]
        ids = tensors["vocabulary"][: SHORTER_LIST if quantized else None].astype(np.int64)
        super().__init__("early-exit", model, ids, (x.packed.nbytes for x in matrices))
        self.mlp = Mlp("head.mlp", backend, up, down, Activation.SILU)
        self.small = {
            name: backend.vector(x)
            for name, x in tensors.items()
            if len(x.shape) == 1 or "taps" in name
        }
        self.gains = [
            backend.vector(np.tile(tensors[name], (MAX_ROWS, 1)))
            for name in ("recall_token", "recall_state")
        ]
        self.rope = Rope(
            backend.vector(self.shape.frequencies), 1.0, backend.buffer(self.shape.head_width)
        )
        self.ones = backend.vector(np.ones(self.shape.recall_width))

    def cache(self, capacity: int) -> Arrays:
        s = self.shape
        keys, values = self.backend.cache(s.heads, s.head_width, s.head_width, capacity)
        cues, recalled = self.backend.cache(1, s.recall_width, s.width, capacity)
        return {"keys": keys, "values": values, "cues": cues, "recalled": recalled}

    def summary(self) -> Arrays:
        return {"window": self.backend.zeros(TAPS - 1, self.shape.recall_width)}

    def pending(self, rows: int) -> Arrays:
        return {"cue": self.backend.buffer(self.shape.recall_width, rows)}

    def remember(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        s, w, scratch, slot = self.shape, self.small, self.backend.scratch, self.slot
        normed, value = scratch("normed", s.width), scratch("value", s.width)
        projected, key = scratch("projected", self.project.outputs), scratch("cue", s.recall_width)
        _, k, v, cue, _ = split(projected, *s.projected[:-1])
        token, previous = x[:, : s.width], x[:, self.columns :]
        return [
            Norm(w["input_gain"], EPS, w["input_shift"], group=s.width).op(x, x),
            self.fuse.matmul(x, residual),
            Norm(w["mix_gain"], EPS).op(residual, normed),
            self.project.matmul(normed, projected),
            self.rope.op(),
            ops.Rotate(projected[:, : 2 * k.shape[1]], self.rope.angles, s.head_width),
            ops.Store(k, v, slot("keys"), slot("values"), s.heads),
            ops.Copy(cue, slot("cue")),
            ops.Convolve(slot("cue"), key, slot("window"), w["key_taps"], None),
            Norm(self.ones, EPS).op(key, key),
            ops.Activate(token, value, Activation.NONE, self.gains[0]),
            ops.Activate(previous, value, Activation.NONE, self.gains[1], add=True),
            ops.Store(key, value, slot("cues"), slot("recalled"), 1),
        ]

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        s, w, scratch, slot = self.shape, self.small, self.backend.scratch, self.slot
        q, *_, gate = split(scratch("projected", self.project.outputs), *s.projected[:-1])
        normed, value = scratch("normed", s.width), scratch("value", s.width)
        mixed, query = scratch("mixed", q.shape[1]), scratch("cue", s.recall_width)
        near, far = (slot("keys"), slot("values")), (slot("cues"), slot("recalled"))
        sharpness, sink = float(w["sharpness"][0]) / s.recall_width, float(w["sink"][0])
        return [
            *self.remember(x, residual),
            ops.Attend(q, mixed, *near, s.heads, 1, s.head_width**-0.5, s.window),
            self.out.matmul(mixed, residual, add=True),
            ops.Convolve(slot("cue"), query, slot("window"), w["query_taps"], None),
            Norm(self.ones, EPS).op(query, query),
            ops.Attend(query, value, *far, 1, 1, sharpness, sink=sink),
            ops.Activate(gate, residual, Activation.SIGMOID, value, add=True),
            Norm(w["mlp_gain"], EPS).op(residual, normed),
            *self.mlp.forward(normed, residual),
            Norm(w["output_gain"], EPS, w["output_shift"]).op(residual, residual),
        ]

    def commit(self) -> list[ops.Op]:
        """The head commits only chains, whose keys and values are in place already."""
        return [ops.KeepWindow(self.slot("cue"), self.slot("window"))]
