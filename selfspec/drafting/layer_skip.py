"""Drafts through the model's own branches: fewer of them, or rounded ones, or both.

An untrained early exit leaves out all from one layer on.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from selfspec.blocks.attention import Attention
from selfspec.blocks.model import Branch, Embedding, Model, Route
from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Drafter, Scores
from selfspec.errors import SelfspecError

KINDS = "attention", "mlp", "recurrent", "experts", "embedding"
ITEM = r"(\d{1,9})(?:-(\d{1,9}))?(?::(\w+))?(?:=(\d{1,9})|=(mean))?"
CONTENDING, MOST_RESCORED = 3.0, 8  # Rounding seldom lifts a logit that is further below the best.


class LayerSkip(Drafter):
    """Runs `rest` from the runner's cut, on the target's own cache, which verification overwrites.

    With a `copy`, its LM head scores the tokens, and the model's own scores the best again.
    """

    def __init__(
        self, runner: Runner, rest: Route, copy: RoundedCopy | None = None, name: str = "layer-skip"
    ) -> None:
        model = runner.model
        self.runner, self.rest, self.name = runner, rest, name
        self.lm_head = copy.lm_head if copy else model.lm_head
        self.ids = np.arange(model.vocabulary)
        read = sum(x.block.bytes for x in runner.lower + rest) + self.lm_head.matrix.packed.nbytes
        self.cost = read / model.bytes(model.route)

    def step(self, texts: Sequence[tuple[Any, Tree]]) -> list[Scores]:
        runner, trees = self.runner, [tree for _, tree in texts]
        batch = runner.run_both(trees, self.rest, lambda tree: tree.unseen(self))
        found, exact = runner.logits(batch, self.lm_head), runner.model.lm_head
        if self.lm_head.matrix is exact.matrix:
            return [Scores(logits, self.ids) for logits in found]
        return [
            Rescored(logits, self.ids, runner.model.backend.host(runner.final(rows)), exact)
            for rows, logits in zip(batch, found, strict=True)
        ]


@dataclass
class Rescored(Scores):
    """Scores from a rounded LM head. When a row is read, the exact one scores its best again."""

    finals: np.ndarray
    exact: Embedding

    def of_row(self, row: int) -> np.ndarray:
        logits: np.ndarray = self.logits[row]
        (best,) = (logits > logits[logits.argmax()] - CONTENDING).nonzero()
        if len(best) > MOST_RESCORED:
            best = best[logits[best].argpartition(-MOST_RESCORED)[-MOST_RESCORED:]]
        if len(best) > 1:
            logits[best] = self.exact.capped((self.exact[best] * self.finals[row]).sum(1))
        return logits


def shared_part(model: Model, route: Route) -> Route:
    """The whole stages below the first branch that `route` leaves out."""
    skipped = next((branch for branch in model.route if branch not in route), None)
    if skipped and skipped.scale != 1:
        return model.below(skipped.layer)
    return tuple(x for x in model.route if not skipped or x.place < skipped.place)


class Skip(NamedTuple):
    """One item of a skip set."""

    layers: range
    kind: str | None  # Of the branches to skip in them. None is all.
    top: int  # The experts to keep.
    mean: bool  # Whether the branches' mean outputs stand in for them.

    def branches(self, model: Model) -> list[Branch]:
        return [x for x in model.route if x.layer in self.layers and self.kind in (None, x.kind)]


def parse_skip(spec: str, layers: int) -> list[Skip]:
    """Reads `12-17`, `8-20:attention`, `0-9:experts=2` or `3=mean`, or several, with commas."""
    items = []
    for item in str(spec).split(","):
        match = re.fullmatch(ITEM, item.strip().lower())
        if not match or match[3] not in (("experts",) if match[4] else (None, *KINDS)):
            raise SelfspecError(
                f"cannot read {item!r} in the skip set; write 12-17 or 3,5, with :attention, "
                ":mlp, :recurrent, :experts or :embedding after a range to skip that branch alone, "
                ":experts=2 to keep each token's best two, or =mean to add the mean output"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last < layers:
            known = f"the layers are 0 to {layers - 1}" if layers > 1 else "the only layer is 0"
            raise SelfspecError(
                f"skip {item.strip()} is out of range: {known}, and a range runs upward"
            )
        items.append(Skip(range(first, last + 1), match[3], int(match[4] or 0), bool(match[5])))
    return items


def without(model: Model, spec: str) -> Route:
    """Attention stays, though it is named, while another layer that stays reads its cache."""
    kept: dict[Branch, Branch] = {x: x for x in model.route}  # Each, and what runs in its place.
    for skip in parse_skip(spec, model.layers):
        if not (chosen := skip.branches(model)):
            first, last = skip.layers[0], skip.layers[-1]
            which = f"layer {first} has" if first == last else f"layers {first} to {last} have"
            raise SelfspecError(f"{which} no {skip.kind} branch to skip")
        if skip.top:
            kept |= {x: x.thinned(skip.top) for x in chosen if x in kept}
        else:
            kept = {x: instead for x, instead in kept.items() if x not in chosen}
    if not kept:
        raise SelfspecError(f"skip {spec} leaves nothing to draft with; keep at least one branch")
    needed = lenders(model.route, kept)
    route = tuple(kept.get(x, x) for x in model.route if x in kept or x in needed)
    if route == model.route:
        cause = "other layers read those caches" if needed - set(kept) else "it keeps every expert"
        raise SelfspecError(f"skip {spec} leaves nothing out, because {cause}")
    return route


def averaged(model: Model, spec: str) -> Route:
    """The branches that a skip set marks with `=mean`."""
    marked = [skip for skip in parse_skip(spec, model.layers) if skip.mean]
    return tuple(x for skip in marked for x in skip.branches(model))


def lenders(route: Route, readers: Iterable[Branch]) -> set[Branch]:
    """The branches of `route` whose caches the `readers` read."""
    sources = {x.block.source for x in readers if isinstance(x.block, Attention)}
    return {x for x in route if x.block.name in sources}


def middle_layers(layers: int) -> str:
    """The default skip set: the middle half."""
    return f"{(layers + 3) // 4}-{max(3 * layers // 4 - 1, 1)}" if layers > 1 else "0:mlp"


def recurrent_path(model: Model) -> Route:
    if all(branch.kind != "recurrent" for branch in model.route):
        raise SelfspecError(
            "draft component needs a hybrid model, and this one is dense, with no recurrent "
            "path; try early-exit or layer-skip"
        )
    return tuple(branch for branch in model.route if branch.kind != "attention")


def check_exit_layer(exit_layer: int, layers: int) -> None:
    if layers == 1:
        raise SelfspecError("a model with one layer has no early exit; try layer-skip")
    if not 1 <= exit_layer < layers:
        raise SelfspecError(
            f"exit layer {exit_layer} is out of range: the model has {layers} layers, "
            f"so choose from 1 to {layers - 1}"
        )
