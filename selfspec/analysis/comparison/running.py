"""Real generation, in which the draft shares the full model's state."""

from collections.abc import Sequence

import numpy as np

from selfspec.analysis.comparison.tally import Tally, of_rounds
from selfspec.drafting.source import Context, Verified, final_columns
from selfspec.drafting.tree import DraftTree
from selfspec.engine.stats import Stats
from selfspec.kernels.rows import Rows, chain
from selfspec.planning.choice import new_planner
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import Draft
from selfspec.planning.planner import resume
from selfspec.sampling.rules import make_rule
from selfspec.sampling.sampling import Sampling, softmax


def rounds(origins: Sequence[str], k: int, limit: int) -> Tally:
    """From each new token's origin. Rounds that the length `limit` left no room for don't count."""
    accepted, rejections, start = [], 0, 1
    for index, origin in enumerate(origins[1:], 1):
        if origin != "accepted" and start + k < limit:
            accepted.append(index - start)
            rejections += origin == "recovered"
            start = index + 1
    counts = of_rounds(accepted, rejections, k)
    # A round that stops at an accepted end token has no known length, but its tokens were accepted.
    ending = len(origins) - start if start + k < limit else 0
    hits, tries = counts["acceptance"]
    return counts | {"acceptance": (hits + ending, tries + ending)}


def speed(stats: Stats, plain: Stats) -> Tally:
    if not plain.num_decoded_tokens:
        return {}
    token = 1 / plain.tokens_per_second
    return {
        "speedup": (stats.num_decoded_tokens * token, stats.decode_seconds),
        # What it would be if verification cost one pass, which is the least it can.
        "speedup_limit": (
            stats.num_decoded_tokens,
            stats.num_spec_steps + stats.draft_seconds / token,
        ),
        "draft_cost": (stats.draft_seconds, stats.num_draft_tokens * token),
    }


def divergence(draft: Draft, prompt: list[int], reply: list[int]) -> Tally:
    """Along `reply`, at temperature 1. A picked guess has a one-hot distribution."""
    runner, drafter, text = draft.runner, draft.drafter, list(prompt)
    rule = make_rule("rejection", Sampling(1.0), None, runner.model.vocabulary)
    planner, state = new_planner(draft, Context(text, rule), 1, Costs()), runner.prefill(prompt)
    own, hits, distance = drafter and drafter.start(state, text), 0, 0.0
    read = prompt  # In the last pass, with no guesses.
    logits = runner.read_out([Rows(len(prompt) - 1, [-1], memory=state.memory)])[0]
    for token in reply[:-1]:
        text.append(token)
        start, parents = state.length - len(read), chain(len(read))
        final = final_columns(runner, state, start, parents)
        for source in planner.free:
            source.observe(Verified(start, read, parents, len(read) - 1, final, logits))
        plan = planner.plan(tree := DraftTree(state, token, room=1, batch_rows=1))
        if resume(plan) and drafter:
            resume(plan, *drafter.step([(own, tree)]))
        runner.run([tree])
        read, logits = [token], runner.read_out([tree.rows(end=1)])[0]
        p = softmax(logits.row(0))
        runner.commit([(tree, 0)])
        q = np.zeros_like(p)
        for guess in (guesses := tree.root.candidates()):
            ids, probabilities = guess.support()
            q[ids] = probabilities
        hits += bool(guesses and p.argmax() == q.argmax())
        distance += 1 - float(np.minimum(p, q).sum())
    count = len(reply) - 1
    return {"top1_agreement": (hits, count), "tv_distance": (distance, count)}
