"""How often drafts without a head are accepted, along greedy replies to the built-in prompts."""

from argparse import Namespace

from selfspec.analysis.benchmark import built_in_prompts
from selfspec.cli import output
from selfspec.drafting.layer_skip import LayerSkip
from selfspec.drafting.skips.skip_search import Probe
from selfspec.loading.opening import open_checkpoint
from selfspec.options import Options
from selfspec.pipeline import Pipeline

DRAFTS = {
    "all layers, 8 bits": Options(draft="low-bit", draft_bits=8),
    "all layers, 4 bits": Options(draft="low-bit"),
    "--skip auto, 4 bits": Options(draft="low-bit", skip="auto"),
    "--skip auto": Options(draft="layer-skip", skip="auto"),
    "without the middle half": Options(draft="layer-skip"),
    "an exit half way": Options(draft="early-exit"),
}


def main(args: Namespace) -> None:
    pipeline = Pipeline.open(open_checkpoint(args.model, "cpu"), head="none")
    probe = Probe(pipeline.model, [pipeline.prompts.encode(x.prompt) for x in built_in_prompts()])
    rows = [("draft", "accepted", "share of the weights' bytes")]
    for name, options in DRAFTS.items():
        (drafter,) = pipeline.drafts.choose(options).drafters
        assert isinstance(drafter, LayerSkip)
        accepted = probe.acceptance(drafter.runner.lower + drafter.rest)
        rows.append((name, f"{accepted:.2f}", f"{drafter.cost:.2f}"))
    output.table(rows)
