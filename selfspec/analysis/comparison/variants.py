"""The drafts to try on one model."""

import logging
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from selfspec.analysis.comparison.settings import CONTROL, Settings
from selfspec.blocks.model import Model
from selfspec.drafting.copies import USUAL_BITS
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.drafting.layer_skip import middle_layers
from selfspec.errors import SelfspecError
from selfspec.options import Options, draft_name
from selfspec.planning.drafts import Drafts

DRAFTING = "draft", "exit_layer", "skip", "draft_bits"  # The options that a variant sets.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    name: str
    options: Options
    head: str | None = "none"  # As in `generate`: None is the model's own.

    @property
    def flags(self) -> str:
        """What makes `generate` draft this way."""
        options = self.options
        if callable(options.draft):
            return f"draft={self.name}"
        words = ["--draft", options.draft]
        if options.skip:
            words += ["--skip", options.skip]
        if options.exit_layer and self.head == "none":
            words += ["--exit-layer", str(options.exit_layer), "--head", "none"]
        if self.head not in (None, "none"):
            words += ["--head", str(self.head)]
        if options.draft_bits and options.draft != "low-bit":
            words += ["--draft-bits", str(options.draft_bits)]
        return shlex.join(words)


def variants(
    drafts: Drafts, settings: Settings, heads: Mapping[str, HeadFile], alone: bool
) -> list[Variant]:
    """`heads` are those given that fit the model, which may be the only one and so `alone`.

    Raises if nothing that was asked for applies.
    """
    wanted = settings.drafts or ([] if heads and alone else [*drafts.names(), CONTROL])
    found: list[Variant] = []
    if settings.protocol == "running":
        found += _running(drafts, settings, heads, alone, wanted)
    found += [x for x in _untrained(drafts, settings) if x.options.draft in wanted]
    if "component" in drafts.names():
        found += _components(drafts.model, wanted)
    if "low-bit" in wanted:
        found += _rounded(drafts, settings, next(iter(heads), None))
    if wanted and not settings.drafts and not settings.skips:
        found += _searched(drafts)
    found += [Variant(draft_name(x), Options(draft=x)) for x in settings.drafts if callable(x)]
    if not found and "mtp" in settings.drafts:
        raise SelfspecError("draft mtp needs a prediction layer, and this model has none")
    if not found:
        raise SelfspecError(f"draft {wanted[0]} needs a hybrid model, and this one is dense")
    return found


def layout(model: Model) -> str:
    blocks = {b.layer: type(b.block).__name__ for b in model.route if b.kind == "recurrent"}
    experts = " + experts" * any(b.kind == "experts" for b in model.route)
    if not blocks:
        return f"dense{experts}"
    parallel = any(b.kind == "attention" and b.layer in blocks for b in model.route)
    return f"{'parallel' if parallel else 'interleaved'} {min(blocks.values())}{experts}"


def _running(
    drafts: Drafts,
    settings: Settings,
    heads: Mapping[str, HeadFile],
    alone: bool,
    wanted: Collection[object],
) -> Iterator[Variant]:
    """The drafts that need running text. Given `heads` take the place of the model's own.

    Among several models, heads are numbered and not named, so that their rows line up.
    """
    own = drafts.heads.default
    numbers = {name: f" #{number}" if number > 1 else "" for number, name in enumerate(heads, 1)}
    labels = {name: f" {name}" for name in heads} if alone else numbers
    if "auto" in wanted and heads:
        for name in heads:
            yield Variant("auto" + (labels[name] if len(heads) > 1 else ""), Options(), name)
    elif "auto" in wanted:
        only_lookup = not own and not drafts.choose(Options(num_draft_tokens=1)).drafters
        if not only_lookup or "auto" in settings.drafts:
            yield Variant("auto", Options(), None)
    if "lookup" in wanted:
        yield Variant("lookup", Options(draft="lookup"))
    if "mtp" in wanted and "mtp" in drafts.names():
        yield Variant("mtp", Options(draft="mtp"))
    if own and "early-exit" in wanted and (alone or not heads):
        if own.exit_layer in (settings.exit_layers or [own.exit_layer]):
            options = Options(draft="early-exit", exit_layer=own.exit_layer)
            yield Variant("early-exit+head", options, None)
        else:
            note = "The head of %s is left out: it is for exit layer %d."
            log.warning(note, drafts.model_name, own.exit_layer)
    for name, head in heads.items():
        if head.exit_layer not in (settings.exit_layers or [head.exit_layer]):
            note = "%s drafts from exit layer %d, which it was trained for, and not from %s."
            log.warning(note, name, head.exit_layer, " or ".join(map(str, settings.exit_layers)))
        options = Options(draft="early-exit", exit_layer=head.exit_layer)
        yield Variant(f"early-exit+head{labels[name]}", options, name)


def _untrained(drafts: Drafts, settings: Settings) -> Iterator[Variant]:
    layers = drafts.model.layers
    for layer in settings.exit_layers or [max(1, layers // 2)]:
        suffix = f" {layer}" if len(settings.exit_layers) > 1 else ""
        yield Variant("early-exit" + suffix, Options(draft="early-exit", exit_layer=layer))
    for skip in settings.skips or [middle_layers(layers)]:
        suffix = f" {skip}" if len(settings.skips) > 1 else ""
        yield Variant("layer-skip" + suffix, Options(draft="layer-skip", skip=skip))


def _components(model: Model, wanted: Collection[object]) -> Iterator[Variant]:
    layers = [branch.layer for branch in model.route if branch.kind == "attention"]
    interleaved = layers and layout(model).startswith("interleaved")

    def skipping(name: str, mark: str) -> Variant:
        skip = ",".join(f"{layer}{mark}" for layer in layers)
        return Variant(name, Options(draft="layer-skip", skip=skip))

    if "component" in wanted:
        yield Variant("component", Options(draft="component"))
        if interleaved:
            yield skipping("component-no-mlp", "")
    if CONTROL in wanted and layers:
        yield skipping(CONTROL, ":attention=mean")
        if interleaved:
            yield skipping("component-no-mlp-mean", "=mean")


def _rounded(drafts: Drafts, settings: Settings, head: str | None) -> Iterator[Variant]:
    """Unless it is asked for by name, a copy that memory is short for is left out."""
    if settings.drafts or drafts.copies.choose(Options(draft_bits="auto")):
        yield Variant("low-bit", Options(draft="low-bit", draft_bits=USUAL_BITS), None)
    with_auto = settings.protocol == "running" and "auto" in (settings.drafts or ["auto"])
    if with_auto and drafts.copies.choose(Options()):  # It is what `generate` does unasked.
        yield Variant("auto+low-bit", Options(draft_bits=USUAL_BITS), head)


def _searched(drafts: Drafts) -> Iterator[Variant]:
    try:
        drafts.choose(options := Options(draft="layer-skip", skip="auto"))
    except SelfspecError as error:  # The search's own prompts may not suit the model.
        log.warning("Leaving out --skip auto: %s", error)
    else:
        yield Variant("layer-skip auto", options, None)
