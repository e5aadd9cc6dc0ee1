"""The drafts to try on one model."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from selfspec.analysis.comparison.settings import Settings
from selfspec.blocks.model import Model
from selfspec.decoding.drafts import Drafts
from selfspec.drafting.layer_skip import middle_layers
from selfspec.errors import SelfspecError
from selfspec.options import Options


@dataclass(frozen=True)
class Choice:
    name: str
    options: Options
    head: bool = False

    @property
    def flags(self) -> str:
        """What makes `generate` draft this way."""
        words = ["--draft", self.options.draft]
        if self.options.skip:
            words += ["--skip", self.options.skip]
        if self.options.exit_layer and not self.head:
            words += ["--exit-layer", str(self.options.exit_layer), "--head", "none"]
        return shlex.join(words)


def choices(drafts: Drafts, settings: Settings) -> list[Choice]:
    """Raises if nothing that was asked for applies."""
    wanted = set(drafts.names()) & set(settings.drafts or drafts.names())
    found = [choice for choice in _all(drafts, settings) if choice.options.draft in wanted]
    if "component" in wanted:
        found += _components(drafts.model)
    if not found:
        raise SelfspecError("draft component needs a hybrid model, and this one is dense")
    return found


def layout(model: Model) -> str:
    blocks = {b.layer: type(b.block).__name__ for b in model.route if b.kind == "recurrent"}
    if not blocks:
        return "dense"
    parallel = any(b.kind == "attention" and b.layer in blocks for b in model.route)
    return f"{'parallel' if parallel else 'interleaved'} {min(blocks.values())}"


def _all(drafts: Drafts, settings: Settings) -> Iterator[Choice]:
    layers, head = drafts.model.layers, drafts.heads.default
    if settings.protocol == "running":
        only_lookup = not head and not drafts.choose(Options(num_draft_tokens=1)).route
        if not only_lookup or "auto" in settings.drafts:
            yield Choice("auto", Options(), bool(head))
        yield Choice("lookup", Options(draft="lookup"))
        if head and head.exit_layer in (settings.exit_layers or [head.exit_layer]):
            options = Options(draft="early-exit", exit_layer=head.exit_layer)
            yield Choice("early-exit+head", options, head=True)
    for layer in settings.exit_layers or [max(1, layers // 2)]:
        suffix = f" {layer}" if len(settings.exit_layers) > 1 else ""
        yield Choice("early-exit" + suffix, Options(draft="early-exit", exit_layer=layer))
    for skip in settings.skips or [middle_layers(layers)]:
        suffix = f" {skip}" if len(settings.skips) > 1 else ""
        yield Choice("layer-skip" + suffix, Options(draft="layer-skip", skip=skip))


def _components(model: Model) -> Iterator[Choice]:
    yield Choice("component", Options(draft="component"))
    layers = [str(branch.layer) for branch in model.route if branch.kind == "attention"]
    if layers and layout(model).startswith("interleaved"):
        yield Choice("component-no-mlp", Options(draft="layer-skip", skip=",".join(layers)))
