"""The drafts to try on one model."""

import logging
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from selfspec.analysis.comparison.settings import Settings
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


def variants(drafts: Drafts, settings: Settings, heads: Mapping[str, HeadFile]) -> list[Variant]:
    """`heads` are those given that fit the model. Raises if nothing that was asked for applies."""
    found: list[Variant] = []
    if settings.drafts or not heads:
        wanted = settings.drafts or drafts.names()
        found += [
            variant for variant in _usual(drafts, settings) if variant.options.draft in wanted
        ]
        if "component" in wanted and "component" in drafts.names():
            found += _components(drafts.model)
        if "low-bit" in wanted:
            found += _rounded(drafts, settings)
        if not settings.drafts and not settings.skips:
            found += _searched(drafts)
    found += [Variant(draft_name(x), Options(draft=x)) for x in settings.drafts if callable(x)]
    for name, head in heads.items():
        options = Options(draft="early-exit", exit_layer=head.exit_layer)
        found.append(Variant(f"early-exit+head {name}", options, name))
    if not found and "mtp" in settings.drafts:
        raise SelfspecError("draft mtp needs a prediction layer, and this model has none")
    if not found:
        raise SelfspecError("draft component needs a hybrid model, and this one is dense")
    return found


def layout(model: Model) -> str:
    blocks = {b.layer: type(b.block).__name__ for b in model.route if b.kind == "recurrent"}
    experts = " + experts" * any(b.kind == "experts" for b in model.route)
    if not blocks:
        return f"dense{experts}"
    parallel = any(b.kind == "attention" and b.layer in blocks for b in model.route)
    return f"{'parallel' if parallel else 'interleaved'} {min(blocks.values())}{experts}"


def _usual(drafts: Drafts, settings: Settings) -> Iterator[Variant]:
    layers, head = drafts.model.layers, drafts.heads.default
    if settings.protocol == "running":
        only_lookup = not head and not drafts.choose(Options(num_draft_tokens=1)).drafters
        if not only_lookup or "auto" in settings.drafts:
            yield Variant("auto", Options(), None)
        yield Variant("lookup", Options(draft="lookup"))
        if "mtp" in drafts.names():
            yield Variant("mtp", Options(draft="mtp"))
        if head and head.exit_layer in (settings.exit_layers or [head.exit_layer]):
            options = Options(draft="early-exit", exit_layer=head.exit_layer)
            yield Variant("early-exit+head", options, None)
    for layer in settings.exit_layers or [max(1, layers // 2)]:
        suffix = f" {layer}" if len(settings.exit_layers) > 1 else ""
        yield Variant("early-exit" + suffix, Options(draft="early-exit", exit_layer=layer))
    for skip in settings.skips or [middle_layers(layers)]:
        suffix = f" {skip}" if len(settings.skips) > 1 else ""
        yield Variant("layer-skip" + suffix, Options(draft="layer-skip", skip=skip))


def _components(model: Model) -> Iterator[Variant]:
    yield Variant("component", Options(draft="component"))
    layers = [str(branch.layer) for branch in model.route if branch.kind == "attention"]
    if layers and layout(model).startswith("interleaved"):
        yield Variant("component-no-mlp", Options(draft="layer-skip", skip=",".join(layers)))


def _rounded(drafts: Drafts, settings: Settings) -> Iterator[Variant]:
    """Unless it is asked for by name, a copy that memory is short for is left out."""
    if settings.drafts or drafts.copies.choose(Options(draft_bits="auto")):
        yield Variant("low-bit", Options(draft="low-bit", draft_bits=USUAL_BITS), None)
    with_auto = settings.protocol == "running" and "auto" in (settings.drafts or ["auto"])
    if with_auto and drafts.copies.choose(Options()):  # It is what `generate` does unasked.
        yield Variant("auto+low-bit", Options(draft_bits=USUAL_BITS), None)


def _searched(drafts: Drafts) -> Iterator[Variant]:
    try:
        drafts.choose(options := Options(draft="layer-skip", skip="auto"))
    except SelfspecError as error:  # The search's own prompts may not suit the model.
        log.warning("Leaving out --skip auto: %s", error)
    else:
        yield Variant("layer-skip auto", options, None)
