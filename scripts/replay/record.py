"""Records replies, and what the target, its head and its rounded copy make of each place."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from selfspec.blocks.tree import Tree
from selfspec.drafting.drafter import Scores
from selfspec.drafting.recalled.entries import STATE_COLUMNS
from selfspec.host.files import cache_folder, replacing
from selfspec.loading.opening import open_model
from selfspec.options import DEFAULT_MODEL, Options
from selfspec.pipeline import Pipeline

LENGTH, TEMPERATURE = 192, 0.7
KEPT, KEPT_OF_TARGET = 48, 1024  # Of a row of logits, the best.
HEAD_DEPTH, COPY_DEPTH = 6, 8


class Recording(NamedTuple):
    tokens: np.ndarray  # The prompt's, then the reply's.
    prompt_length: int
    temperature: float
    seed: int
    head_logits: np.ndarray  # [place in the reply, guesses before this one, KEPT]
    head_ids: np.ndarray
    copy_logits: np.ndarray  # [place in the reply, KEPT]
    copy_ids: np.ndarray
    logits: np.ndarray  # [place in the text, KEPT_OF_TARGET]
    ids: np.ndarray
    final: np.ndarray  # [place in the text, STATE_COLUMNS]


def recordings() -> list[Recording]:
    """Makes those that the cache folder lacks. Every third reply is sampled."""
    prompts = Path(__file__).with_name("prompts.txt").read_text("utf-8").splitlines()
    paths = [cache_folder() / "replay" / f"{number}.npz" for number in range(len(prompts))]
    if missing := [number for number, path in enumerate(paths) if not _is_current(path)]:
        pipeline = Pipeline.open(open_model(DEFAULT_MODEL, "cpu"))
        for number in tqdm(missing, "Recording"):
            temperature = TEMPERATURE if number % 3 == 0 else 0
            recording = _record(pipeline, prompts[number], temperature, number)
            with replacing(paths[number]) as scratch, scratch.open("wb") as file:
                np.savez(file, **recording._asdict())
    return [Recording(**{name: x[()] for name, x in np.load(path).items()}) for path in paths]


def _is_current(path: Path) -> bool:
    return path.exists() and set(np.load(path)) == set(Recording._fields)


def _record(pipeline: Pipeline, prompt: str, temperature: float, seed: int) -> Recording:
    ids = pipeline.prompts.encode(prompt)
    reply = pipeline.generate(ids, temperature=temperature, seed=seed, max_new_tokens=LENGTH)
    new = reply.token_ids
    draft = pipeline.drafts.choose(Options())
    runner, (copy, head) = draft.runner, draft.drafters
    text, state = list(ids), runner.prefill(ids)
    own = head.start(state, text)
    head_scores = np.zeros((2, len(new), HEAD_DEPTH, KEPT))
    copy_scores = np.zeros((2, len(new), KEPT))
    for place, token in enumerate(new):
        text.append(token)
        for depth, guess in enumerate(new[place : place + HEAD_DEPTH]):
            if depth == 0:
                tree = Tree(state, guess)
            else:
                tree.add(depth - 1, guess)
            head_scores[:, place + depth, depth] = _best(head.step([(own, tree)])[0])[:, 0]
        if place % COPY_DEPTH == 0:
            chain = Tree.chain(state, new[place : place + COPY_DEPTH])
            copy_scores[:, place : place + COPY_DEPTH] = _best(copy.step([(None, chain)])[0])
        runner.run([tree := Tree(state, token)])
        runner.commit([(tree, 0)])
    final = runner.hidden.final.of(state.memory)[: len(text)]
    model = pipeline.model
    scores = _best(Scores(model.lm_head.scores(final), np.arange(model.vocabulary)), KEPT_OF_TARGET)
    return Recording(
        np.array(text),
        len(ids),
        temperature,
        seed,
        head_scores[0].astype(np.float32),
        head_scores[1].astype(np.int32),
        copy_scores[0].astype(np.float32),
        copy_scores[1].astype(np.int32),
        scores[0].astype(np.float32),
        scores[1].astype(np.int32),
        final[:, :STATE_COLUMNS].astype(np.float16),
    )


def _best(scores: Scores, kept: int = KEPT) -> np.ndarray:
    """[logits or ids, rows, kept]"""
    logits = np.stack([scores.of_row(row) for row in range(len(scores.logits))])
    best = np.argsort(-logits)[:, :kept]
    return np.stack([np.take_along_axis(logits, best, 1), scores.ids[best]])
