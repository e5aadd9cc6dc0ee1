"""Real generation, in which the draft shares the full model's state."""

from collections.abc import Sequence

import numpy as np

from selfspec.analysis.comparison.tally import Tally, of_rounds
from selfspec.blocks.context import Tree
from selfspec.decoding.engine import Engine
from selfspec.decoding.sampling import softmax
from selfspec.decoding.stats import Stats
from selfspec.options import Options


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
        "draft_cost": (stats.draft_seconds, stats.num_draft_tokens * token),
    }


def divergence(engine: Engine, options: Options, prompt: list[int], reply: list[int]) -> Tally:
    """Along `reply`, at temperature 1. A looked-up guess has a one-hot distribution."""
    options = options.but(temperature=1, rule="rejection", num_draft_tokens=1)
    text, hits, distance = list(prompt), 0, 0.0
    with engine.session(options) as (context, planner):
        context.prefill(prompt)
        planner.start(prompt)
        for token in reply[:-1]:
            text.append(token)
            planner.push(token)
            tree = Tree(token)
            guess = planner.plan(tree, text, 1).get(1)
            p = softmax(engine.model.lm_head.scores(context.run(tree)[:1])[0].cpu().numpy())
            context.commit(tree, 0)
            q = np.zeros_like(p)
            if guess:
                ids, chances = guess.support()
                q[ids] = chances
            hits += bool(guess and p.argmax() == q.argmax())
            distance += 1 - float(np.minimum(p, q).sum())
    count = len(reply) - 1
    return {"top1_agreement": (hits, count), "tv_distance": (distance, count)}
