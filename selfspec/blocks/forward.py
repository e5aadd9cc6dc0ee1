"""The one forward, in two halves. Prefill, draft and verification differ only in rows and routes.

The halves, and the exit head, hand states to each other through a text's `HiddenStates`, so that
no array passes through Python: after a pass has swept the processor's caches, Python is very slow.
"""

from dataclasses import dataclass

from selfspec.blocks.attention import Attention, Rope
from selfspec.blocks.block import Arrays, Stateful
from selfspec.blocks.model import Model, Route
from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Program
from selfspec.kernels.ops import Buffer
from selfspec.kernels.rows import Batch


@dataclass(eq=False)
class HiddenStates(Stateful):
    """For each position: [the token's embedding | the residual at the cut | the final state]."""

    width: int

    def __post_init__(self) -> None:
        self.all = self.slot("states")
        self.token, self.early, self.final = (
            self.all.columns(i * self.width, (i + 1) * self.width) for i in range(3)
        )

    def cache(self, capacity: int) -> Arrays:
        return {"states": self.backend.zeros(capacity, 3 * self.width)}

    def commit(self) -> list[ops.Op]:
        return [ops.KeepRows(self.all)]


def lower_half(model: Model, route: Route, hidden: HiddenStates) -> Program:
    """From the rows' tokens, through `route`, to the cut."""
    program = ProgramBuilder(model.width)
    residual = program.move(model.embedding.backend)
    table = model.embedding.matrix
    program.add(ops.Embed(residual, table.packed, model.embedding.factor, format=table.format))
    program.add(ops.Write(program.move(model.backend), hidden.token))
    if model.positions:
        residual = program.move(model.positions.backend)
        program.add(ops.Embed(residual, model.positions.matrix.packed, 1.0, by_position=True))
    program.follow(route)
    program.add(ops.Write(program.move(model.backend), hidden.early))
    return program.compile()


def upper_half(model: Model, route: Route, hidden: HiddenStates) -> Program:
    """From the cut, through `route` and the final norm, to the LM head's input."""
    program = ProgramBuilder(model.width)
    program.add(ops.Read(hidden.early, program.move(model.backend)))
    program.follow(route)
    residual = program.move(model.backend)
    program.add(model.norm.op(residual, residual), ops.Write(residual, hidden.final))
    return program.compile()


def onward(model: Model, route: Route, hidden: HiddenStates) -> Program:
    """From the cut, through `route`, to a higher cut."""
    program = ProgramBuilder(model.width)
    program.add(ops.Read(hidden.early, program.move(model.backend)))
    program.follow(route)
    program.add(ops.Write(program.move(model.backend), hidden.early))
    return program.compile()


class ProgramBuilder:
    """Gathers ops into one program for each stretch that the residual spends on one device."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.stretches: list[tuple[Backend, Buffer, list[ops.Op]]] = []

    def move(self, backend: Backend) -> Buffer:
        """The residual, on the device that the next ops will run on."""
        if not self.stretches or self.stretches[-1][0] is not backend:
            self.stretches.append((backend, backend.scratch("residual", self.width), []))
        return self.stretches[-1][1]

    def add(self, *steps: ops.Op) -> None:
        self.stretches[-1][2].extend(steps)

    def follow(self, route: Route) -> None:
        place, ropes = None, set[Rope]()
        for branch in route:
            block = branch.block
            residual, x = self.move(block.backend), block.backend.scratch("normed", self.width)
            if isinstance(block, Attention) and block.rope and block.rope not in ropes:
                ropes.add(block.rope)
                self.add(block.rope.op())
            if branch.place != place:
                place = branch.place
                self.add(branch.norm.op(residual, x))
            self.add(*block.forward(x, residual))

    def compile(self) -> Program:
        parts = [(residual, backend.compile(steps)) for backend, residual, steps in self.stretches]

        def run(batch: Batch) -> None:
            for index, (residual, program) in enumerate(parts):
                if index:
                    count = sum(rows.count for rows in batch)
                    residual[:count] = parts[index - 1][0][:count]
                program(batch)

        return run
