"""A sliding layer's cache stays small, and nothing else shows that it slides."""

import numpy as np
import pytest
import tiny
import torch

from selfspec.blocks import state as states
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree

SLIDING = ["mistral", "gemma3_text", "gemma4_text"]
TEXT = tiny.tokens(700)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("family", SLIDING)
def test_logits_are_transformers_long_after_the_window_has_slid(family, backend):
    module = tiny.build(family)
    with torch.no_grad():
        expected = module(torch.tensor([TEXT]), use_cache=False).logits[0]
    found = tiny.logits(tiny.ours(module, backend), TEXT)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("family", SLIDING)
def test_rounds_of_trees_across_slides_match_a_cache_that_keeps_all(family, backend, monkeypatch):
    runner, found = Runner(tiny.model(family, backend)), []
    for stride in 8, 1000:
        monkeypatch.setattr(states, "STRIDE", stride)
        state, logits = runner.prefill(TEXT[:40]), []
        for at in range(40, 160, 3):
            tree = Tree.chain(state, [TEXT[at], 0])
            last = tree.add(tree.add(0, TEXT[at + 1]), TEXT[at + 2])
            runner.run([tree])
            logits += runner.logits([tree.rows()])
            runner.commit([(tree, last)])
        assert (state.window.start > 64) == (stride == 8)
        found.append(logits)
    np.testing.assert_allclose(*found, atol=1e-5 * (backend == "torch"), rtol=0)


@pytest.mark.parametrize("family", SLIDING)
def test_the_cache_is_bounded_by_the_window(family):
    runner = Runner(tiny.model(family))
    state = runner.new_state()
    for _ in runner.read(state, TEXT):
        state.snapshot()
        positions = state.memory["0.0.attention.values"].shape[2]
        assert positions <= 24 + 288 < len(TEXT) / 2
        assert state.bytes <= runner.most_bytes(len(TEXT))
    assert len(state.snapshots) == 3


def test_a_chunk_that_is_long_enough_to_slide_the_window_itself():
    module, text = tiny.build("gemma3_text"), tiny.tokens(900)
    long, short = (tiny.logits(tiny.ours(module, "torch", chunk=x), text) for x in (300, 96))
    np.testing.assert_allclose(long, short, atol=1e-4)
