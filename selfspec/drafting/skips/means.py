"""Mean ablation: a branch that a draft leaves out still adds its mean output.

A missing branch both loses information and shifts what later layers see. Its mean undoes the shift.
"""

from dataclasses import dataclass, replace

import numpy as np

from selfspec.blocks.block import Arrays, Block, Norm
from selfspec.blocks.model import Branch, Model, Route
from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.blocks.tree import Tree
from selfspec.kernels import ops
from selfspec.kernels.ops import Buffer
from selfspec.sampling.sampling import sample, softmax

TEXTS, LENGTH = 8, 96  # The means are taken over this much of the model's own writing.
LEAD = 16  # Positions that do not count. A text's first states are unlike the rest.


@dataclass(eq=False)
class Constant(Block):
    """Adds `vector`, whatever it reads. Its matrices go unused."""

    vector: np.ndarray

    def __post_init__(self) -> None:
        gain, bias = map(self.backend.vector, (np.zeros_like(self.vector), self.vector))
        self._norm = Norm(gain, 1.0, bias)  # With no gain, a norm gives its bias.

    @property
    def density(self) -> float:
        return 0.0

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        return [self._norm.op(x, residual, add=True)]


@dataclass(eq=False)
class Recorder(Block):
    """Runs `watched` once more, and keeps its output, after `norms`. It adds nothing."""

    watched: Block
    norms: list[Norm]
    width: int

    def cache(self, capacity: int) -> Arrays:
        return {"outputs": self.backend.zeros(capacity, self.width)}

    def forward(self, x: Buffer, residual: Buffer) -> list[ops.Op]:
        out = self.backend.scratch("recorded", self.width)
        steps = [*self.watched.forward(x, out), *(norm.op(out, out) for norm in self.norms)]
        return [ops.Clear(out), *steps, ops.Write(out, self.slot("outputs"))]

    def mean(self, states: list[State]) -> np.ndarray:
        outputs = [self.slot("outputs").of(x.memory)[LEAD : x.length] for x in states]
        return np.asarray(np.concatenate([self.backend.host(x) for x in outputs]).mean(0))


def with_means(model: Model, route: Route, averaged: Route) -> Route:
    """`route`, with a constant in the place of each of the `averaged` branches that it lacks."""
    kept = {x.block.name: x for x in route}
    missing = [x for x in averaged if x.block.name not in kept]
    for branch, mean in mean_outputs(model, missing).items():
        block = branch.block
        constant = Constant(block.name, block.backend, block.project, block.out, mean)
        post_norm = None if _alone(model, branch) else branch.post_norm
        kept[block.name] = replace(branch, block=constant, own_norm=None, post_norm=post_norm)
    return tuple(kept[x.block.name] for x in model.route if x.block.name in kept)


def mean_outputs(model: Model, branches: list[Branch]) -> dict[Branch, np.ndarray]:
    recorders, route = dict[Branch, Recorder](), list[Branch]()
    for branch in model.route:
        route.append(branch)
        if branch in branches:
            block, name = branch.block, f"{branch.block.name}.recorder"
            post_norm = branch.post_norm if _alone(model, branch) else None
            norms = [norm for norm in (branch.own_norm, post_norm) if norm]
            matrices = block.project, block.out
            recorder = Recorder(name, block.backend, *matrices, block, norms, model.width)
            recorders[branch] = recorder
            route.append(replace(branch, block=recorder, own_norm=None))
    with model.lock:
        states = write_texts(Runner(model, upper=tuple(route)))
        return {branch: recorder.mean(states) for branch, recorder in recorders.items()}


def _alone(model: Model, branch: Branch) -> bool:
    """Whether it has its stage to itself, so that the stage's norm is one of its output."""
    return sum(x.place == branch.place for x in model.route) == 1


def write_texts(runner: Runner) -> list[State]:
    """Samples each text from a random first token, so no tokenizer is needed. The seed is fixed."""
    model, random = runner.model, np.random.default_rng(0)
    states = [runner.new_state() for _ in range(TEXTS)]
    tokens = random.integers(model.vocabulary, size=TEXTS).tolist()
    for _ in range(min(LENGTH, model.max_positions)):
        runner.run(trees := list(map(Tree, states, tokens)))
        logits = runner.logits([tree.rows() for tree in trees])
        runner.commit([(tree, 0) for tree in trees])
        tokens = [sample(softmax(x[0]), random) for x in logits]
    return states
