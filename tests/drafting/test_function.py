"""A user's own draft, and a source that is added to the package."""

import itertools
from functools import cache

import numpy as np
import pytest
import tiny
import torch

import selfspec
from selfspec.drafting.source import Source
from selfspec.engine.results import result_of
from selfspec.engine.streams import stream
from selfspec.planning.costs import Costs
from selfspec.planning.drafts import FREE_SOURCES

PROMPT = tiny.tokens(12)
OPTIONS = dict(max_new_tokens=30, repetition_penalty=1.5)


@cache
def steady():
    pipeline = tiny.pipeline()
    pipeline.costs = Costs(fixed=True)
    return pipeline


@pytest.fixture(scope="module")
def pipeline():
    return steady()


@pytest.fixture(scope="module")
def plain(pipeline):
    return pipeline.generate(PROMPT, draft="none", **OPTIONS).token_ids


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("shape", [list, iter, np.array, torch.tensor])
def test_a_right_chain_is_accepted_under_the_functions_name(pipeline, plain, length, shape):
    seen = []

    def oracle(tokens):
        seen.append(tokens)
        return shape((PROMPT + plain)[len(tokens) :])

    chunks = list(pipeline.stream(PROMPT, draft=oracle, num_draft_tokens=length, **OPTIONS))
    result = chunks[-1].result
    assert result.token_ids == plain and result.stats.mean_acceptance_length > 3
    assert all(type(x) is list and x == (PROMPT + plain)[: len(x)] for x in seen)
    assert len(seen[0]) == len(PROMPT) + 1 and len(seen) <= result.stats.num_spec_steps
    assert result.stats.accepted_by_rung == {"oracle": sum(x.rung == "oracle" for x in chunks)}


@pytest.mark.parametrize(
    "function",
    [lambda _: [], list.clear, lambda x: x, lambda _: itertools.repeat(7), lambda _: [tiny.END, 1]],
)
@pytest.mark.parametrize("sampling", [{}, dict(temperature=1, seed=3), dict(regex="[a-f]{9}")])
def test_whatever_it_returns_the_text_is_the_same(pipeline, function, sampling):
    texts = (pipeline.generate(PROMPT, draft=x, **OPTIONS, **sampling) for x in ("none", function))
    assert len({tuple(result.token_ids) for result in texts}) == 1


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _: [1, 10**6], "token id 1000000, which is outside the model's vocabulary"),
        (lambda _: [-1], "token id -1"),
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: "abc", "TypeError"),
        (lambda _: [1.5], "TypeError"),
        (lambda _: 3, "TypeError"),
        (lambda _: steady().generate([1]).token_ids, "cannot call its own Decoder"),
    ],
)
def test_a_fault_ends_its_own_request_alone(pipeline, plain, function, words):
    good = pipeline.request(PROMPT, **OPTIONS)
    chunks = stream(pipeline.engine, good)
    first = next(chunks)
    with pytest.raises(selfspec.SelfspecError, match=f"the draft <lambda> .*{words}"):
        pipeline.generate(PROMPT, draft=function, **OPTIONS)
    assert not good.finished
    assert result_of(itertools.chain([first], chunks)).token_ids == plain


def test_a_new_source_needs_only_its_class_and_its_name(pipeline, plain, monkeypatch):
    class Oracle(Source):
        name = "oracle"

        def propose(self, path):
            return {(PROMPT + plain)[len(self.context.tokens) + len(path)]: 0.9}

    monkeypatch.setitem(FREE_SOURCES, "oracle", Oracle)
    pipeline.engine.forget()  # Or recall would know the reply as well.
    result = pipeline.generate(PROMPT, **OPTIONS)
    assert result.token_ids == plain and result.stats.accepted_by_rung["oracle"] > 15
