"""A description is all that a model is built from."""

import msgspec
import numpy as np
import pytest
import tiny
import torch
from msgspec.structs import replace

from selfspec.adapters import describe
from selfspec.blocks.build import build
from selfspec.blocks.runner import Runner
from selfspec.blocks.tree import Tree
from selfspec.description import Description, Rope
from selfspec.drafting.layer_skip import shared_part, without
from selfspec.errors import SelfspecError
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.loading.module_weights import ModuleWeights


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_description_survives_json(family):
    described = describe(tiny.build(family))
    assert msgspec.json.decode(msgspec.json.encode(described), type=Description) == described


def test_layers_may_have_different_ropes():
    module, tokens = tiny.build("llama"), tiny.tokens(40)
    other = tiny.build("llama", rope_parameters=dict(rope_type="default", rope_theta=30.0))
    described, rotary = describe(module), other.model.rotary_emb
    layers = list(described.layers)
    first, second = layers[1]
    attention = replace(first.blocks[0], rope=Rope(tuple(rotary.inv_freq.tolist())))
    layers[1] = replace(first, blocks=(attention,)), second
    model = build(replace(described, layers=tuple(layers)), ModuleWeights(module))

    angles = {"position_embeddings": rotary(torch.zeros(1), torch.arange(40)[None])}
    module.model.layers[1].register_forward_pre_hook(
        lambda _, args, named: (args, named | angles), with_kwargs=True
    )
    expected = module(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(tiny.logits(model, tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
def test_a_rounded_copy_runs_on_the_same_state_and_leaves_no_trace(family):
    exact, rounded = Runner(tiny.model(family)), Runner(tiny.ours(tiny.build(family).bfloat16()))
    state, logits = exact.prefill(tiny.tokens(30)), []
    for runner in exact, rounded, exact:
        runner.run([tree := Tree.chain(state, [1, 2, 3])])
        logits += runner.logits([tree.rows()])
    assert 0 < (logits[1] - logits[0]).std() < 0.1 * logits[0].std()
    assert np.array_equal(logits[2], logits[0])


def test_attention_is_not_skipped_while_a_later_layer_reads_its_cache():
    model = tiny.model("gemma4_text")  # Layers 2 and 3 read the caches of 0 and 1.
    assert [(x.layer, x.kind) for x in without(model, "0-2") if x.layer < 3] == [(1, "attention")]
    with pytest.raises(SelfspecError, match="nothing out, because other layers read"):
        without(model, "0:attention")


def test_skipping_a_layers_last_branch_keeps_the_layers_scale():
    module, tokens = tiny.build("gemma4_text"), tiny.tokens(20)
    for layer in module.model.layers:
        layer.post_per_layer_input_norm.weight.data.zero_()
    model = tiny.ours(module)
    route = without(model, "1-3:embedding")
    lower = shared_part(model, route)
    runner = Runner(model, lower, route[len(lower) :])
    runner.run([tree := Tree.chain(runner.new_state(), tokens)])
    assert np.array_equal(runner.logits([tree.rows()])[0], tiny.logits(model, tokens))


@pytest.mark.parametrize(
    "options", [dict(num_kv_shared_layers=0), dict(hidden_size_per_layer_input=0)]
)
def test_layers_that_share_weights_or_caches_are_refused_on_two_devices(options):
    weights = ModuleWeights(module := tiny.build("gemma4_text", **options))
    first, second = CpuBackend(), CpuBackend()
    weights.backend = lambda name: second if ".layers.3." in name else first
    with pytest.raises(SelfspecError, match="needs one device"):
        build(describe(module), weights)
