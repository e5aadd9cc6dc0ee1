"""The one forward, in two halves. Prefill, draft and verification differ only in rows and routes.

The halves, and the exit head, hand states to each other through a text's `HiddenStates`, so that
no array passes through Python: after a pass has swept the processor's caches, Python is very slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

from selfspec.blocks.attention import Attention, Rope
from selfspec.blocks.block import RESIDUAL, Arrays, Norm, Stateful
from selfspec.blocks.model import Model, Route
from selfspec.kernels import ops
from selfspec.kernels.backend import Backend, Program
from selfspec.kernels.ops import Buffer
from selfspec.kernels.rows import Array, Batch, Rows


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

    def finals(self, rows: Rows) -> Array:
        return self.final.of(rows.memory)[rows.base :][rows.first : len(rows.parents)]


def forward(
    model: Model, hidden: HiddenStates, lower: Route | None, upper: Route | None, embeds: bool
) -> Program:
    """From the rows' tokens if it `embeds`, or else from the cut. Either half may be left out.

    `lower` leads to the cut, or to a higher one. `upper` and the final norm lead to the LM head.
    """
    program = ProgramBuilder(model.width)
    if embeds:
        program.add(model.embedding.op(program.move(model.embedding.backend)))
        program.add(ops.Write(program.move(model.backend), hidden.token))
    else:
        program.add(ops.Read(hidden.early, program.move(model.backend)))
    if embeds and model.positions:
        residual = program.move(model.positions.backend)
        program.add(ops.Embed(residual, model.positions.matrix.packed, 1.0, by_position=True))
    if lower is not None:
        program.follow(lower)
        program.add(ops.Write(program.move(model.backend), hidden.early))
    if upper is not None:
        program.follow(upper)
        residual = program.move(model.backend)
        program.add(model.norm.op(residual, residual), ops.Write(residual, hidden.final))
    return program.compile()


class ProgramBuilder:
    """Gathers ops into one program for each stretch that the residual spends on one device."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.stretches: list[tuple[Backend, Buffer, list[ops.Op]]] = []
        self._ropes: set[Rope] = set()  # Those whose angles are there.

    def move(self, backend: Backend) -> Buffer:
        """The residual, on the device that the next ops will run on."""
        if not self.stretches or self.stretches[-1][0] is not backend:
            self.stretches.append((backend, backend.scratch(RESIDUAL, self.width), []))
        return self.stretches[-1][1]

    def add(self, *steps: ops.Op) -> None:
        self.stretches[-1][2].extend(steps)

    def follow(self, route: Route) -> None:
        for (_, scale), layer in groupby(route, lambda branch: (branch.layer, branch.scale)):
            for _, stage in groupby(layer, lambda branch: branch.stage):
                self._stage(tuple(stage))
            if scale != 1:
                self.add(ops.Scale(self.stretches[-1][1], scale))

    def _stage(self, branches: Route) -> None:
        first, backend = branches[0], branches[0].block.backend
        residual, normed = self.move(backend), backend.scratch("normed", self.width)
        with self._through(first.post_norm, residual, "stage's sum") as total:
            for branch in branches:
                block = branch.block
                if isinstance(block, Attention) and block.rope and block.rope not in self._ropes:
                    self._ropes.add(block.rope)
                    self.add(block.rope.op())
                if branch.norm and (branch is first or branch.norm is not first.norm):
                    self.add(branch.norm.op(residual, normed))
                with self._through(branch.own_norm, total, "block's output") as out:
                    self.add(*block.forward(normed if branch.norm else residual, out))

    @contextmanager
    def _through(self, norm: Norm | None, out: Buffer, name: str) -> Iterator[Buffer]:
        """Yields a buffer to add to. What it gains goes through `norm`, and is added to `out`."""
        if not norm:
            yield out
            return
        total = self.stretches[-1][0].scratch(name, self.width)
        self.add(ops.Clear(total))
        yield total
        self.add(norm.op(total, out, add=True))

    def compile(self) -> Program:
        parts = [(residual, backend.compile(steps)) for backend, residual, steps in self.stretches]

        def run(batch: Batch) -> None:
            for index, (residual, program) in enumerate(parts):
                if index:
                    count = sum(rows.count for rows in batch)
                    residual[:count] = parts[index - 1][0][:count]
                program(batch)

        return run if len(parts) > 1 else parts[0][1]
