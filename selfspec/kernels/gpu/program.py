"""A list of ops as CUDA graphs: one for each of a few sizes, which serves any rows up to that."""

from collections.abc import Sequence
from functools import partial

import torch

from selfspec.kernels.gpu import (  # noqa: F401
    attention,
    experts,
    logits,
    lookups,
    moves,
    products,
    recurrent,
    rowwise,
)
from selfspec.kernels.gpu.frame import FrameBuffer
from selfspec.kernels.gpu.graphs import Replay, capture
from selfspec.kernels.gpu.launch import Launch, Setting, launches
from selfspec.kernels.lowering import lowered
from selfspec.kernels.ops import Op, Slot
from selfspec.kernels.rows import MAX_ROWS, Batch, calls
from selfspec.kernels.torch.backend import TorchBackend

SIZES = 1, 4, 16, 48, MAX_ROWS


class Program:
    """A call sends one frame and replays one graph, and does not wait for either."""

    @torch.inference_mode(False)
    def __init__(self, backend: TorchBackend, steps: Sequence[Op], captures: bool) -> None:
        self.backend, self.captures = backend, captures
        self.steps = lowered(steps, partial(backend.scratch, "quantized"))
        slots = {x: None for op in steps for x in vars(op).values() if isinstance(x, Slot)}
        self.buffer = FrameBuffer(list(slots), backend.place)
        self._launches: list[Launch] = []
        self._graphs: dict[int, Replay] = {}

    def __call__(self, batch: Batch) -> None:
        with torch.cuda.device_of(self.buffer.lines):
            for part in calls(batch) if self.steps else ():  # A commit may have more rows.
                self._run(part)

    def _run(self, batch: Batch) -> None:
        count = sum(rows.count for rows in batch)
        size = next(size for size in SIZES if size >= count)
        self.buffer.send(batch)
        if not self._launches:  # This call compiles the kernels, and may be the program's only one.
            setting = Setting(self.backend, self.buffer, batch[0].memory)
            launched = [x for op in self.steps for x in launches(op, setting)]
            _launch(launched, size)
            self._launches = launched
        elif self.captures:
            if not self._graphs:  # Every size at once, so that no later round waits for one.
                self._graphs = {x: capture(partial(_launch, self._launches, x)) for x in SIZES}
            self._graphs[size]()
        else:
            _launch(self._launches, size)


def _launch(launched: list[Launch], size: int) -> None:
    for launch in launched:
        launch(size)
