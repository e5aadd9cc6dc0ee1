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
from selfspec.drafting.exit_head import ExitHead
from selfspec.drafting.head_drafter import HeadDrafter
from selfspec.drafting.head_file import HeadFile
from selfspec.drafting.heads import Heads
from selfspec.drafting.skips import Skips
from selfspec.loading.target import Target
from selfspec.options import DRAFTS, Options
from selfspec.prompts import PromptFormat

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
        self.heads = Heads(target.model, target.facts.fingerprints, head)
        # Sequences share passes and prefixes only if they have the very same runner or drafter.
        self._runner = lru_cache(MOST_CUTS)(partial(Runner, target.model))
        self._head_drafter = lru_cache(MOST_CUTS)(HeadDrafter)
        self._layer_skip = lru_cache(MOST_CUTS)(self._new_layer_skip)
        self.copies, self.skips = Copies(target.model, target.borrowed), Skips(target, prompts)

    def names(self) -> list[str]:
        """The drafts that apply to this model."""
        hybrid = any(branch.kind == "recurrent" for branch in self.model.route)
        applies = {"none": False, "component": hybrid, "low-bit": self.copies.possible}
        return [name for name in DRAFTS if applies.get(name, True)]

    def choose(self, options: Options) -> DraftConfig:
        """Raises if the options do not suit the model."""
        lookup = options.draft in ("auto", "lookup")
        if options.draft in ("none", "lookup"):
            return DraftConfig(self._usual_runner(), lookup)
        copy = self.copies.choose(options)
        route, network = self._skipping(options, copy)
        if copy:
            return self._ladder(options, copy, route, network)
        if route:
            lower = layer_skip.shared_part(self.model, route)
            drafter = self._layer_skip(runner := self._runner(lower), route[len(lower) :])
            return DraftConfig(runner, lookup, drafter, network, route=route)
        return self._exiting(options) or DraftConfig(self._usual_runner(), lookup)

    def _skipping(self, options: Options, copy: RoundedCopy | None) -> tuple[Route, str]:
        """The branches that are left, if the options skip any, and that in words."""
        model, spec = self.model, options.skip
        if options.draft == "component":
            return layer_skip.recurrent_path(model), "the model without attention"
        if options.draft == "low-bit" and options.exit_layer:
            layer_skip.check_exit_layer(options.exit_layer, model.layers)
            return model.below(options.exit_layer), f"an exit at layer {options.exit_layer}"
        if options.draft == "layer-skip" and spec is None:
            spec = layer_skip.middle_layers(model.layers)
        if spec not in (None, "auto"):
            return layer_skip.without(model, spec), f"skipping {spec}"
        spec = self.skips.best(copy) if spec else self._winning_skip(options, copy)
        route = layer_skip.without(model, spec) if spec else ()
        return route, f"skipping {len(model.route) - len(route)} branches" if route else ""

    def _winning_skip(self, options: Options, copy: RoundedCopy | None) -> str | None:
        """The set that an earlier search found. It must not take the place of an exit."""
        if not options.adaptive or not (spec := self.skips.winner(copy)):
            return None
        exiting = self._exiting(options)
        if exiting and not (copy and _begins(layer_skip.without(self.model, spec), exiting)):
            return None
        return spec

    def _exiting(self, options: Options, copy: RoundedCopy | None = None) -> DraftConfig | None:
        """An early exit, unless `auto` has none that could pay."""
        model, layer, lookup = self.model, options.exit_layer, options.draft == "auto"
        if head := self.heads.at(layer):
            layer = head.exit_layer
        elif layer is None and re.search("layer-?skip", self._name, re.IGNORECASE):
            layer = max(1, model.layers // 4)  # It was trained to exit early.
        elif layer is None and lookup:
            return None
        layer_skip.check_exit_layer(layer := layer or max(1, model.layers // 2), model.layers)
        lower = model.below(layer)
        runner, own = self._runner(lower), self._runner(copy.route(lower) if copy else lower)
        if head:
            return DraftConfig(runner, lookup, self._head_drafter(own, head), "the exit head", head)
        drafter = self._layer_skip(own, (), copy, "early-exit")
        return DraftConfig(runner, lookup, drafter, f"an exit at layer {layer}", route=lower)

    def _ladder(self, options: Options, copy: RoundedCopy, route: Route, words: str) -> DraftConfig:
        route, lookup = route or self.model.route, options.draft == "auto"
        below = self._exiting(options, copy) if options.draft in ("auto", "early-exit") else None
        if below and options.draft == "early-exit":
            return below
        if not below or not _begins(route, below):
            below = DraftConfig(self._usual_runner(), lookup)
        cut = len(below.runner.lower) if below.drafter else 0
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


def _begins(route: Route, exiting: DraftConfig) -> bool:
    """Two rungs share the work below the cut, so the upper one's `route` may skip none of that."""
    return route[: len(exiting.runner.lower)] == exiting.runner.lower
