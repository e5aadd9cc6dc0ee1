"""From a request's options to what drafts for it."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from selfspec.blocks.model import Route
from selfspec.blocks.runner import Runner
from selfspec.drafting import layer_skip
from selfspec.drafting.drafter import Drafter
from selfspec.drafting.exit_head import ExitHead
from selfspec.drafting.head_drafter import HeadDrafter
from selfspec.drafting.head_file import HeadFile
from selfspec.drafting.heads import Heads
from selfspec.loading.target import Target
from selfspec.options import DRAFTS, Options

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

    @property
    def source(self) -> str:
        return " and ".join(filter(None, [self.network, "lookup" * self.lookup]))


class Drafts:
    def __init__(self, target: Target, head: HeadFile | str | Path | None) -> None:
        """With no `head`, heads that fit are looked for. "none" goes without."""
        self.model, self._name = target.model, target.facts.name
        self.heads = Heads(target.model, target.facts.fingerprints, head)
        # Sequences share passes and prefixes only if they have the very same runner or drafter.
        self._runner = lru_cache(MOST_CUTS)(partial(Runner, target.model))
        self._head_drafter = lru_cache(MOST_CUTS)(HeadDrafter)
        self._layer_skip = lru_cache(MOST_CUTS)(layer_skip.LayerSkip)

    def names(self) -> list[str]:
        """The drafts that apply to this model."""
        hybrid = any(branch.kind == "recurrent" for branch in self.model.route)
        return [name for name in DRAFTS if name != "none" and (hybrid or name != "component")]

    def choose(self, options: Options) -> DraftConfig:
        """Raises if the options do not suit the model."""
        model, name, exit_layer = self.model, options.draft, options.exit_layer
        lookup = name in ("auto", "lookup")
        if name in ("none", "lookup"):
            return self._without_network(lookup)
        if name == "component":
            route = layer_skip.recurrent_path(model)
            return self._skipping(route, "the model without attention", lookup)
        if name == "layer-skip" or options.skip is not None:
            spec = layer_skip.middle_layers(model.layers) if options.skip is None else options.skip
            return self._skipping(layer_skip.without(model, spec), f"skipping {spec}", lookup)
        if head := self.heads.at(exit_layer):
            runner = self._runner(model.below(head.exit_layer))
            drafter = self._head_drafter(runner, head)
            return DraftConfig(runner, lookup, drafter, "the exit head", head)
        if exit_layer is None:
            if re.search("layer-?skip", self._name, re.IGNORECASE):  # Trained to exit early.
                exit_layer = max(1, model.layers // 4)
            elif lookup:
                return self._without_network(lookup)
            else:
                exit_layer = max(1, model.layers // 2)
        layer_skip.check_exit_layer(exit_layer, model.layers)
        return self._skipping(model.below(exit_layer), f"an exit at layer {exit_layer}", lookup)

    def _without_network(self, lookup: bool) -> DraftConfig:
        """Any cut would do. With the head's, it can share passes and prefixes with the head."""
        head = self.heads.default
        return DraftConfig(self._runner(self.model.below(head.exit_layer if head else 0)), lookup)

    def _skipping(self, route: Route, network: str, lookup: bool) -> DraftConfig:
        runner = self._runner(layer_skip.shared_part(self.model, route))
        return DraftConfig(runner, lookup, self._layer_skip(runner, route), network, route=route)
