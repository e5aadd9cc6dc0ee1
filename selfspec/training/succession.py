"""A new head takes the place of the one in use only if it guesses better."""

from pathlib import Path

from selfspec.drafting.heads import head_search
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.drafting.skips.skip_search import PROMPTS
from selfspec.engine.stats import total
from selfspec.options import Options
from selfspec.pipeline import Pipeline

# With a seed, every head guesses at the same texts. Greedy ones would often run in circles.
TRIAL = Options(draft="early-exit", num_draft_tokens=3, max_new_tokens=64, temperature=0.7, seed=0)


def install(head: HeadFile, folder: Path, pipeline: Pipeline) -> None:
    """Saves it, on standby if the head in use is as good, and notes where it is."""
    if not head.recipe["exit_state"]:  # No search would take it.
        return head.save(folder)
    heads = head_search.fitting(pipeline.target.facts, pipeline.model.layers)
    rivals = [x for x in heads if x.folder != folder.resolve()]
    own = _merit(head, pipeline) if rivals else 0
    head.standby = bool(rivals) and own <= _merit(rivals[0], pipeline)
    head.save(folder)
    # Among heads on standby, the better should still be the one that `--exit-layer` finds.
    peer = next((x for x in rivals if x.exit_layer == head.exit_layer), None)
    first = not head.standby or bool(peer and peer.standby and own > _merit(peer, pipeline))
    head_search.remember(head.fingerprint, folder, first)


def _merit(head: HeadFile, pipeline: Pipeline) -> float:
    """Tokens for each reading of the weights, on everyday prompts.

    The head's own held-out texts would not do: on a few prompts it does well by learning them.
    """
    trial = Pipeline(pipeline.target, pipeline.prompts.tokenizer, TRIAL, head, isolated=True)
    results = trial.generate_batch(map(trial.prompts.encode_ending, PROMPTS))
    drafter, steps = trial.drafts.choose(TRIAL).drafter, TRIAL.num_draft_tokens
    assert drafter and steps
    return total(x.stats for x in results).mean_acceptance_length / (1 + steps * drafter.cost)
