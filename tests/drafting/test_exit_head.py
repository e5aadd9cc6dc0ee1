"""The head in use is the function that was trained."""

import pytest
import tiny
import torch
import torch.nn.functional as F

from selfspec.blocks.context import Context, Tree
from selfspec.drafting.exit_head import ExitHead, HeadDrafter
from selfspec.drafting.head_file import HeadFile
from selfspec.training.network import HeadNetwork, choose_shape


@pytest.mark.parametrize(("backend", "tolerance"), [("torch", 1e-3), ("numba", 0.06)])
def test_drafts_match_the_training_network_at_every_depth(backend, tolerance):
    model, shape, text = (
        tiny.model("falcon_h1", backend),
        choose_shape(40, 1),
        tiny.tokens(130, below=20),
    )
    network = tiny.randomise(
        HeadNetwork(shape, 0.5 + torch.rand(2, 4, 40, generator=torch.Generator().manual_seed(0)))
    )
    network.w["sink"].data.fill_(0.4)
    tensors = network.export() | {"vocabulary": torch.arange(10, 259)}
    whole = Context(model, model.below(1))
    whole.prefill(text)
    _, early, final = whole.trail[:130].chunk(3, 1)

    context = Context(model, model.below(1))
    context.prefill(text[:110])
    drafter = HeadDrafter(context, ExitHead(model, HeadFile("", "", 1, shape, tensors, {}, {})))
    for start in 110, 113, 116:
        tree, seen, node = Tree(text[start]), final.clone(), 0
        for position in range(start, start + 3):
            if position > start:
                tree.add(node, 200)  # A sibling, which must stay out of sight.
                node = tree.add(node, text[position])
            live = drafter.step(tree)[-1]
            inputs = (x[None] for x in (model.embedding[text], early, F.pad(seen, (0, 0, 1, -1))))
            seen[position] = network(*inputs, torch.ones(1, 130, dtype=torch.bool))[
                position
            ].detach()
            expected = model.lm_head.scores(seen[position][None])[0, drafter.ids]
            assert (live - expected).norm() < tolerance * expected.norm()
        context.run(tree)
        context.commit(tree, node)
    assert set(text[:119]) < set(drafter.ids)


@pytest.mark.parametrize(
    ("width", "parameters"), [(576, 134.5e6), (768, 124e6), (1024, 521e6), (512, 51e6), (4096, 8e9)]
)
def test_a_head_has_at_most_four_percent_of_the_parameters(width, parameters):
    assert (
        sum(torch.Size(size).numel() for size in choose_shape(width, parameters).tensors.values())
        <= 0.04 * parameters
    )
