"""From a request's options to what drafts for it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from selfspec.blocks.model import Route
from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.blocks.runner import Runner
from selfspec.drafting import layer_skip
from selfspec.drafting.copies import Copies
from selfspec.drafting.drafter import Drafter
from selfspec.drafting.head_drafter import HeadDrafter
from selfspec.drafting.heads.exit_head import ExitHead
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.drafting.heads.heads import Heads
from selfspec.drafting.skips.skips import Skips
from selfspec.errors import counted
from selfspec.loading.target import Target
from selfspec.options import DRAFTS, Options
from selfspec.text.prompts import PromptFormat

MOST_CUTS = 16  # Runners that are kept compiled. A search over skip sets makes many.


@dataclass(frozen=True)
class DraftConfig:
    """The sources that a set of options comes to, and a runner that is cut to suit them."""

    runner: Runner
    lookup: bool = False
    drafter: Drafter | None = None
    network: str = ""  # What the drafter is, in words.
    head: ExitHead | None = None
    route: Route = ()  # For a drafter that skips branches.
    rounded: Drafter | None = None  # The rung above `drafter` and lookup.

    @property
    def source(self) -> str:
        return " and ".join(filter(None, [self.network, "lookup" * self.lookup]))


class Drafts:
    def __init__(
        self, target: Target, head: HeadFile | str | Path | None, prompts: PromptFormat
    ) -> None:
        """With no `head`, heads that fit are looked for. "none" goes without."""
        self.model, self._name = target.model, target.facts.name
        self.heads = Heads(target, head)
        # Sequences share passes and prefixes only if they have the very same runner or drafter.
        self._runner = lru_cache(MOST_CUTS)(partial(Runner, target.model))
        self._head_drafter = lru_cache(MOST_CUTS)(HeadDrafter)
        self._layer_skip = lru_cache(MOST_CUTS)(self._new_layer_skip)
        self.copies = Copies(target.model, target.borrowed, bool(self.heads.default))
        self.skips = Skips(target, prompts)

    def names(self, draft_bits: int | str | None = None) -> list[str]:
        """The drafts that apply to this model, and that `draft_bits` allows."""
        hybrid = any(branch.kind == "recurrent" for branch in self.model.route)
        rounded = self.copies.affordable and draft_bits != "none"
        applies = {"none": False, "component": hybrid, "low-bit": rounded}
        return [name for name in DRAFTS if applies.get(name, True)]

    def choose(self, options: Options) -> DraftConfig:
        """Raises if the options do not suit the model."""
        lookup = options.draft in ("auto", "lookup")
        if options.draft in ("none", "lookup"):
            return DraftConfig(self._usual_runner(), lookup)
        copy = self.copies.choose(options)
        exiting = self._exiting(options, copy)
        route, words = self._skipping(options, copy, exiting)
        if copy and exiting and options.adaptive and _can_stand_on(route, exiting):
            return self._ladder(copy, route, words, exiting)
        if exiting and not route:
            return exiting
        if route and not copy:
            lower = layer_skip.shared_part(self.model, route)
            drafter = self._layer_skip(runner := self._runner(lower), route[len(lower) :])
            return DraftConfig(runner, lookup, drafter, words, route=route)
        bare = DraftConfig(self._usual_runner(), lookup)
        return self._ladder(copy, route, words, bare) if copy else bare

    def _exiting(self, options: Options, copy: RoundedCopy | None) -> DraftConfig | None:
        """An early exit, if one is asked for, or if `auto` has one that could pay."""
        model, layer, lookup = self.model, options.exit_layer, options.draft == "auto"
        if options.draft not in ("auto", "early-exit"):
            return None
        if head := self.heads.at(layer):
            layer = head.exit_layer
        elif layer is None and re.search("layer-?skip", self._name, re.IGNORECASE):
            layer = max(1, model.layers // 4)  # It was trained to exit early.
        elif layer is None and lookup:
            return None
        layer_skip.check_exit_layer(layer := layer or max(1, model.layers // 2), model.layers)
        lower = model.below(layer)
        runner, drafting = self._runner(lower), self._runner(copy.route(lower) if copy else lower)
        if head:
            drafter: Drafter = self._head_drafter(drafting, head)
            return DraftConfig(runner, lookup, drafter, "the exit head", head)
        drafter = self._layer_skip(drafting, (), copy, "early-exit")
        return DraftConfig(runner, lookup, drafter, f"an exit at layer {layer}", route=lower)

    def _skipping(
        self, options: Options, copy: RoundedCopy | None, exiting: DraftConfig | None
    ) -> tuple[Route, str]:
        """The branches that are left, if any are skipped, and that in words."""
        model, spec = self.model, options.skip
        if options.draft == "component":
            return layer_skip.recurrent_path(model), "the model without attention"
        if options.draft == "low-bit" and options.exit_layer:
            layer_skip.check_exit_layer(options.exit_layer, model.layers)
            return model.below(options.exit_layer), f"an exit at layer {options.exit_layer}"
        if spec == "auto":
            return self._found(self.skips.best(copy).skip)
        if spec is None and options.draft == "layer-skip":
            spec = layer_skip.middle_layers(model.layers)
        if spec is not None:
            return layer_skip.without(model, spec), f"skipping {spec}"
        if options.adaptive and (stored := self.skips.winner(copy)):
            route, words = self._found(stored)
            if not exiting or (copy and _can_stand_on(route, exiting)):  # It displaces no exit.
                return route, words
        return (), ""

    def _found(self, spec: str) -> tuple[Route, str]:
        """A search's set is too long to spell out."""
        route = layer_skip.without(self.model, spec)
        skipped = counted(len(self.model.route) - len(route), "branch", "branches")
        return route, f"skipping {skipped}"

    def _ladder(
        self, copy: RoundedCopy, route: Route, words: str, below: DraftConfig
    ) -> DraftConfig:
        """Puts the rounded `route`, or with none the whole rounded model, on top of `below`."""
        route, cut = route or self.model.route, len(below.runner.lower) if below.drafter else 0
        lower, rest = copy.route(route[:cut]), copy.route(route[cut:])
        rounded = self._layer_skip(self._runner(lower), rest, copy, "low-bit")
        networks = f"{words or 'the model'} at {copy.bits} bits", below.network
        return replace(below, rounded=rounded, network=", ".join(filter(None, networks)))

    def _usual_runner(self) -> Runner:
        """Any cut would do. With the head's, it can share passes and prefixes with the head."""
        head = self.heads.default
        return self._runner(self.model.below(head.exit_layer if head else 0))

    @staticmethod
    def _new_layer_skip(
        runner: Runner, rest: Route, copy: RoundedCopy | None = None, rung: str = "layer-skip"
    ) -> Drafter:
        return layer_skip.LayerSkip(runner, rest, copy.lm_head if copy else None, rung)


def _can_stand_on(route: Route, exiting: DraftConfig) -> bool:
    """Two rungs share the work below the cut, so the upper one's `route` may skip none of that."""
    return not route or route[: len(exiting.runner.lower)] == exiting.runner.lower
