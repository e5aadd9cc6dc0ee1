"""From a request's options to what drafts for it: first a description, and then the drafters."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from selfspec.blocks.model import Route
from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.blocks.runner import Runner
from selfspec.drafting import layer_skip
from selfspec.drafting.copies import Copies
from selfspec.drafting.drafter import Drafter
from selfspec.drafting.early_exit import HeadDrafter
from selfspec.drafting.function import UserFunction
from selfspec.drafting.heads.exit_head import ExitHead
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.drafting.heads.heads import Heads
from selfspec.drafting.heads.prediction_head import PredictionHead
from selfspec.drafting.recall import Recall
from selfspec.drafting.skips.means import with_means
from selfspec.drafting.skips.skips import Skips
from selfspec.drafting.source import Context, Source
from selfspec.errors import SelfspecError, counted
from selfspec.loading.target import Target
from selfspec.options import DRAFTS, Options, draft_name
from selfspec.text.prompts import PromptFormat

MOST_CUTS = 16  # Runners that are kept compiled. A search over skip sets makes many.
NewSource = Callable[[Context], Source]
FREE_SOURCES: dict[str, NewSource] = {"lookup": Recall}  # `auto` uses them all, in this order.


@dataclass(frozen=True)
class DraftSpec:
    """What a set of options comes to."""

    free: dict[str, NewSource]
    exit_layer: int = 0  # Of an early exit, if there is one.
    head: ExitHead | None = None
    skipped: str = ""  # What a drafter leaves out of the model, in words.
    route: Route = ()  # What it keeps, unless that is everything.
    copy: RoundedCopy | None = None  # If the drafters' layers are rounded.
    ladder: bool = False  # Whether the copy is a drafter of its own, above any early exit.
    mtp: bool = False  # Whether the checkpoint's prediction layer drafts.

    @property
    def words(self) -> str:
        """What drafts, for a user to read."""
        drafters = [self.skipped] if self.skipped else []
        if self.copy and self.ladder:
            drafters = [f"{self.skipped or 'the model'} at {self.copy.bits} bits"]
        if self.exit_layer:
            drafters.append("the exit head" if self.head else f"an exit at layer {self.exit_layer}")
        if self.mtp:
            drafters.append("the prediction layer")
        return " and ".join(filter(None, [", ".join(drafters), *self.free]))


@dataclass(frozen=True)
class Draft:
    """A spec's drafters, the dearest first, and a runner of the target that is cut to suit."""

    runner: Runner
    spec: DraftSpec
    drafters: tuple[Drafter, ...] = ()

    @property
    def drafter(self) -> Drafter | None:
        """The cheapest. A chain has no other."""
        return self.drafters[-1] if self.drafters else None


class Drafts:
    def __init__(
        self, target: Target, head: HeadFile | str | Path | None, prompts: PromptFormat
    ) -> None:
        """With no `head`, heads that fit are looked for. "none" goes without."""
        self.model, self.model_name = target.model, target.facts.name
        self.heads, self._prediction = Heads(target, head), target.prediction
        # Sequences share passes and prefixes only if they have the very same runner or drafter.
        self._runner = lru_cache(MOST_CUTS)(partial(Runner, target.model))
        self._head_drafter = lru_cache(MOST_CUTS)(HeadDrafter)
        self._prediction_head = lru_cache(1)(partial(PredictionHead, target.model))
        self._layer_skip = lru_cache(MOST_CUTS)(layer_skip.LayerSkip)
        self._with_means = lru_cache(MOST_CUTS)(partial(with_means, target.model))
        self.copies = Copies(target, bool(self.heads.default or self._prediction))
        self.skips = Skips(target, prompts)

    def names(self, draft_bits: int | str | None = None) -> list[str]:
        """The drafts that apply to this model, and that `draft_bits` allows."""
        hybrid = any(branch.kind == "recurrent" for branch in self.model.route)
        copied = self.copies.affordable and draft_bits != "none"
        applies = {"none": False, "component": hybrid, "low-bit": copied}
        applies["mtp"] = self._prediction is not None
        return [name for name in DRAFTS if applies.get(name, True)]

    def choose(self, options: Options) -> Draft:
        """Raises if the options do not suit the model."""
        return self._build(self._resolve(options))

    def _resolve(self, options: Options) -> DraftSpec:
        if callable(draft := options.draft):
            return DraftSpec(
                {draft_name(draft): partial(UserFunction, draft, self.model.vocabulary)}
            )
        free = {name: x for name, x in FREE_SOURCES.items() if draft in ("auto", name)}
        if draft == "none" or draft in FREE_SOURCES:
            return DraftSpec(free)
        if draft == "mtp":
            if not self._prediction:
                raise SelfspecError(
                    "draft mtp needs a prediction layer, as in Qwen3.5's files, and this model "
                    "was loaded without one"
                )
            return DraftSpec(free, mtp=True)
        copy = self.copies.choose(options)
        layer, head = self._exit(options)
        route, skipped = self._skipping(options, copy)
        if layer and route:
            # The two share the work below the exit, so the copy may skip none of that.
            lower = self.model.below(layer)
            if not (copy and options.adaptive and route[: len(lower)] == lower):
                layer, head = 0, None
        ladder = copy is not None and (options.adaptive or not layer)
        # The prediction layer takes the place of an early exit: below the copy, or by itself.
        vacant = draft == "auto" and not layer and (options.adaptive if copy else not route)
        mtp = vacant and self._prediction is not None
        return DraftSpec(free, layer, head, skipped, route, copy, ladder, mtp)

    def _exit(self, options: Options) -> tuple[int, ExitHead | None]:
        """The layer and head of an exit that is asked for, or that could pay under `auto`."""
        layers, layer = self.model.layers, options.exit_layer
        if options.draft not in ("auto", "early-exit"):
            return 0, None
        if head := self.heads.at(layer):
            return head.exit_layer, head
        if layer is None and re.search("layer-?skip", self.model_name, re.IGNORECASE):
            layer = max(1, layers // 4)  # It was trained to exit early.
        elif layer is None and options.draft == "auto":
            return 0, None
        layer_skip.check_exit_layer(layer := layer or max(1, layers // 2), layers)
        return layer, None

    def _skipping(self, options: Options, copy: RoundedCopy | None) -> tuple[Route, str]:
        """The branches that are left, if any are skipped, and that in words."""
        model, skip = self.model, options.skip
        if options.draft == "component":
            return layer_skip.recurrent_path(model), "the model without attention"
        if options.draft == "low-bit" and options.exit_layer:
            layer_skip.check_exit_layer(options.exit_layer, model.layers)
            return model.below(options.exit_layer), f"an exit at layer {options.exit_layer}"
        if skip == "auto":  # A search's set is too long to spell out.
            route = layer_skip.without(model, self.skips.best(copy).skip)
            return route, f"skipping {counted(len(model.route) - len(route), 'branch', 'branches')}"
        if skip is None and options.draft == "layer-skip":
            skip = layer_skip.middle_layers(model.layers)
        if skip is None:
            return (), ""
        route = layer_skip.without(model, skip)
        if averaged := layer_skip.averaged(model, skip):
            route = self._with_means(route, averaged)
        return route, f"skipping {skip}"

    def _build(self, spec: DraftSpec) -> Draft:
        model, copy = self.model, spec.copy
        lower = model.below(spec.head.layers if spec.head else spec.exit_layer)
        if spec.route and not copy:
            lower = layer_skip.shared_part(model, spec.route)
        drafting = self._runner(copy.route(lower) if copy else lower)
        drafters: list[Drafter] = []
        if copy and spec.ladder:
            rest = copy.route((spec.route or model.route)[len(lower) :])
            drafters.append(self._layer_skip(drafting, rest, copy, "low-bit"))
        elif spec.route:
            drafters.append(self._layer_skip(drafting, spec.route[len(lower) :]))
        if spec.head:
            drafters.append(self._head_drafter(drafting, spec.head))
        elif spec.exit_layer:
            drafters.append(self._layer_skip(drafting, (), copy, "early-exit"))
        elif spec.mtp:
            drafters.append(self._head_drafter(drafting, self._prediction_head(self._prediction)))
        if not spec.exit_layer and (copy or not spec.route) and (head := self.heads.default):
            lower = model.below(head.layers)  # Any cut would do, and this one shares prefixes.
        return Draft(self._runner(lower), spec, tuple(drafters))
