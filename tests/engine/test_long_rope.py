"""Past its original limit, LongRoPE gives every position of a text other frequencies."""

from functools import cache

import pytest
import tiny
import torch

import selfspec
from selfspec.loading.opening import open_model
from selfspec.pipeline import Pipeline

LIMIT, TEXT = 40, tiny.tokens(60)
FACTORS = dict(short_factor=[1.0, 1.1, 1.2, 1.3, 1.4], long_factor=[2.0, 3.0, 5.0, 9.0, 17.0])
DRAFTS = [
    dict(draft="none"), dict(draft="low-bit", draft_bits=8, num_draft_tokens=6),
    dict(draft="early-exit", num_draft_tokens=3), dict(draft_bits=4),
]  # fmt: skip


def build():
    rope = dict(FACTORS, rope_type="longrope", rope_theta=100.0)
    return tiny.build("phi3", original_max_position_embeddings=LIMIT, rope_parameters=rope)


def pipeline():
    target = open_model(build()).load()
    return Pipeline(target, tiny.tokenizer(), head=tiny.untrained_head(target))


@cache
@torch.no_grad()
def expected(length):
    """Tokens and log-probabilities, each from a forward over the whole text."""
    module, text, logprobs = build(), TEXT[:length], []
    for _ in range(16):
        best = module(torch.tensor([text]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
        text, logprobs = [*text, int(best.indices)], [*logprobs, float(best.values)]
    return text[length:], pytest.approx(logprobs, abs=1e-4)


def reply(decoder, length, **options):
    result = decoder.generate(TEXT[:length], max_new_tokens=16, logprobs=True, **options)
    return result.token_ids, result.logprobs


@pytest.mark.parametrize("length", [30, LIMIT - 1, LIMIT, LIMIT + 1])
def test_a_reply_that_crosses_the_limit_is_transformers_with_any_draft(length):
    replies = [reply(pipeline(), length, **draft) for draft in DRAFTS]
    assert replies[0] == expected(length) and all(x == replies[0] for x in replies)


def test_the_torch_backend_crosses_it_too(torch_backend):
    assert reply(pipeline(), 30) == expected(30)


def test_no_prefix_is_reused_across_the_limit_nor_in_a_batch():
    decoder, lengths = pipeline(), (20, 50, 20, 35, 55)
    assert [reply(decoder, length) for length in lengths] == list(map(expected, lengths))
    results = decoder.generate_batch([TEXT[:n] for n in lengths], max_new_tokens=16, logprobs=True)
    assert [(x.token_ids, x.logprobs) for x in results] == list(map(expected, lengths))


def test_the_drop_in_gives_generates_text_after_a_long_one_has_run():
    module, ids = build(), torch.tensor([TEXT[:30]])
    theirs = module.generate(ids, max_new_tokens=16)
    assert torch.equal(module.generate(ids, max_new_tokens=16, custom_generate=selfspec.speculate), theirs)  # fmt: skip
