"""The head in use is the function that was trained."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.drafting.early_exit import HeadDrafter
from selfspec.drafting.heads.exit_head import ExitHead
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.training.network import HeadNetwork, choose_shape


@pytest.mark.parametrize(
    ("backend", "rounded", "tolerance"),
    [("torch", False, 1e-4), ("numba", False, 1e-4), ("numba", True, 0.06)],
)
@pytest.mark.parametrize("blind", [False, True])
def test_drafts_match_the_training_network_at_every_depth(
    backend, rounded, tolerance, blind, monkeypatch
):
    model, shape = tiny.model("falcon_h1", backend), choose_shape(40, 1)
    if not rounded:
        monkeypatch.setattr(model.backend, "pack_draft", lambda x, _: model.backend.pack([x]))
    moments = 0.5 + torch.rand(2, 4, 40, generator=torch.Generator().manual_seed(0))
    network = tiny.randomise(HeadNetwork(shape, moments)).requires_grad_(False)
    network.w["sink"].fill_(0.4)
    tensors = network.export() | {"vocabulary": np.arange(10, 259)}
    for name in ("input_gain", "input_shift") * blind:
        tensors[name][40:80] = 0
    runner, text = Runner(model, model.below(1 - blind)), tiny.tokens(130, below=20)
    states = torch.as_tensor(runner.hidden.all.of(runner.prefill(text).memory))
    token, early, final = states[:130].chunk(3, 1)

    drafter = HeadDrafter(runner, ExitHead(model, HeadFile("", "", 1, shape, tensors, {}, {})))
    state, so_far = runner.prefill(text[:110]), text[:110]
    own = drafter.start(state, so_far)
    for start in 110, 113, 116:
        so_far[:] = text[: start + 1]
        tree, seen, node = Tree(state, text[start]), final.clone(), 0
        for position in range(start, start + 3):
            if position > start:
                tree.add(node, 200)  # A sibling, which must stay out of sight.
                node = tree.add(node, text[position])
            (scores,) = drafter.step([(own, tree)])
            live, ids = scores.logits, scores.ids
            inputs = token[None], None if blind else early[None], F.pad(seen, (0, 0, 1, -1))[None]
            seen[position] = network(*inputs, torch.ones(1, 130, dtype=torch.bool))[position]
            expected = model.lm_head.scores(seen[position][None].numpy())[0, ids]
            assert np.linalg.norm(live[-1] - expected) < tolerance * np.linalg.norm(expected)
        runner.run([tree])
        runner.commit([(tree, node)])
    assert set(text[:117]) < set(ids)


@pytest.mark.parametrize(
    ("width", "parameters"), [(576, 134.5e6), (768, 124e6), (1024, 521e6), (512, 51e6), (4096, 8e9)]
)
def test_a_head_has_at_most_four_percent_of_the_parameters(width, parameters):
    assert (
        sum(torch.Size(size).numel() for size in choose_shape(width, parameters).tensors.values())
        <= 0.04 * parameters
    )
