"""The one forward, in two halves. Prefill, draft and verification differ only in rows and routes.

The halves, and the exit head, hand states to each other through a `Trail`, so that no tensor
passes through Python: after a pass has swept the caches, Python is very slow.
"""

from dataclasses import dataclass

from torch import Tensor

from selfspec.blocks.attention import Attention
from selfspec.blocks.block import Memory, Stateful
from selfspec.blocks.model import Model, Route
from selfspec.blocks.state import State
from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Program
from selfspec.kernels.rows import Rows


@dataclass(eq=False)
class Trail(Stateful):
    """For each position: [the token's embedding | the residual at the cut | the final state]."""

    width: int

    def cache(self, capacity: int) -> Memory:
        return {"trail": self.backend.zeros(capacity, 3 * self.width)}

    def commit(self, memory: Memory) -> list[ops.Op]:
        return [ops.KeepRows(memory["trail"])]


def lower_half(model: Model, route: Route, state: State, trail: Tensor) -> Program:
    """From the rows' tokens, through `route`, to the cut."""
    token, early, _ = trail.chunk(3, 1)
    steps = Steps(model.width)
    residual = steps.move(model.embedding.backend)
    steps.add(ops.Embed(residual, model.embedding.matrix.packed, model.embedding.factor))
    steps.add(ops.Write(steps.move(model.backend), token))
    if model.positions:
        residual = steps.move(model.positions.backend)
        steps.add(ops.Embed(residual, model.positions.matrix.packed, 1.0, by_position=True))
    steps.follow(route, state)
    steps.add(ops.Write(steps.move(model.backend), early))
    return steps.compile()


def upper_half(model: Model, route: Route, state: State, trail: Tensor) -> Program:
    """From the cut, through `route` and the final norm, to the LM head's input."""
    _, early, final = trail.chunk(3, 1)
    steps = Steps(model.width)
    steps.add(ops.Read(early, steps.move(model.backend)))
    steps.follow(route, state)
    residual = steps.move(model.backend)
    steps.add(model.norm.op(residual, residual), ops.Write(residual, final))
    return steps.compile()


class Steps:
    """Gathers ops into one program for each stretch that the residual spends on one device."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.stretches: list[tuple[Backend, Tensor, list[ops.Op]]] = []

    def move(self, backend: Backend) -> Tensor:
        """The residual, on the device that the next ops will run on."""
        if not self.stretches or self.stretches[-1][0] is not backend:
            self.stretches.append((backend, backend.scratch("residual", self.width), []))
        return self.stretches[-1][1]

    def add(self, *steps: ops.Op) -> None:
        self.stretches[-1][2].extend(steps)

    def follow(self, route: Route, state: State) -> None:
        norm = rope = None
        for branch in route:
            block = branch.block
            residual, x = self.move(block.backend), block.backend.scratch("normed", self.width)
            if isinstance(block, Attention) and block.rope and block.rope is not rope:
                rope = block.rope
                self.add(rope.op())
            if branch.norm is not norm:
                norm = branch.norm
                self.add(norm.op(residual, x))
            self.add(*block.forward(x, residual, state.memory[block]))

    def compile(self) -> Program:
        parts = [(residual, backend.compile(steps)) for backend, residual, steps in self.stretches]

        def run(rows: Rows) -> None:
            for index, (residual, program) in enumerate(parts):
                if index:
                    residual[: rows.count] = parts[index - 1][0][: rows.count]
                program(rows)

        return run
