"""Mean ablation, with hooks on transformers' own models as the oracle."""

import numpy as np
import pytest
import tiny
import torch

from selfspec import SelfspecError
from selfspec.blocks.runner import Runner
from selfspec.drafting import layer_skip
from selfspec.drafting.skips import means
from selfspec.options import Options


def written(model, monkeypatch):
    """The texts that the means are taken over, [texts, length]."""
    tokens, run = [], Runner.run

    def noting(self, trees):
        tokens.append([tree.tokens[0] for tree in trees])
        run(self, trees)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", noting)
        means.write_texts(Runner(model))
    return torch.tensor(tokens).T


@torch.no_grad()
def averaged(module, parts, texts):
    """Makes each of the `parts` give its mean output over `texts`, in the whole model."""
    found = {}

    def note(part, _, out):
        found[part] = out[:, means.LEAD :].mean((0, 1))

    hooks = [part.register_forward_hook(note) for part in parts]
    module(texts, use_cache=False)
    for part, hook in zip(parts, hooks, strict=True):
        hook.remove()
        part.register_forward_hook(lambda part, _, out: found[part].expand_as(out))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("family", "skip", "names"),
    [
        ("falcon_h1", "0-1:attention=mean", ["0.self_attn.o_proj", "1.self_attn.o_proj"]),
        ("qwen3_5_text", "2=mean", ["2.self_attn.o_proj", "2.mlp"]),
        ("granitemoehybrid", "2:attention=mean", ["2.self_attn.o_proj"]),
        ("gemma3_text", "1=mean", ["1.post_attention_layernorm", "1.post_feedforward_layernorm"]),
    ],
)
def test_a_marked_branch_gives_its_mean_output(family, skip, names, backend, monkeypatch):
    module, text = tiny.build(family), tiny.tokens(20)
    model = tiny.ours(module, backend)
    zeroed = layer_skip.without(model, skip)
    route = means.with_means(model, zeroed, layer_skip.averaged(model, skip))
    with_means, with_zeros = (
        np.concatenate(list(runner.read(runner.new_state(), text)))
        for runner in (Runner(model, upper=route), Runner(model, upper=zeroed))
    )
    parts = [module.model.layers.get_submodule(name) for name in names]
    averaged(module, parts, written(model, monkeypatch))
    with torch.no_grad():
        expected = module.model(torch.tensor([text]), use_cache=False).last_hidden_state[0].numpy()
    assert with_means == pytest.approx(expected, abs=2e-3)
    assert with_zeros != pytest.approx(expected, abs=2e-2)


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_the_mean_reads_no_weights_and_changes_no_text(family):
    pipeline = tiny.pipeline(family)
    attending = [x.layer for x in pipeline.model.route if x.kind == "attention"]
    means = dict(draft="layer-skip", skip=",".join(f"{x}:attention=mean" for x in attending))
    zero, mean = map(pipeline.drafts.choose, (Options(draft="component"), Options(**means)))
    assert zero.drafter.cost == mean.drafter.cost and zero.drafter.rest != mean.drafter.rest
    options = dict(temperature=0.8, seed=1, max_new_tokens=24)
    plain = pipeline.generate("Hello", draft="none", **options).token_ids
    for bits in "none", 4:
        options |= dict(num_draft_tokens=3, draft_bits=bits)
        assert pipeline.generate("Hello", **means, **options).token_ids == plain


def test_a_skip_set_may_mix_means_and_zeros():
    model = tiny.model("llama")
    draft = tiny.pipeline("llama").drafts.choose(Options(draft="layer-skip", skip="0:mlp,1=mean"))
    kinds = [(x.layer, x.kind, type(x.block).__name__) for x in draft.spec.route]
    assert kinds[0] == (0, "attention", "Attention")
    assert kinds[1:3] == [(1, "attention", "Constant"), (1, "mlp", "Constant")]
    assert len(kinds) == len(model.route) - 1


@pytest.mark.parametrize("skip", ["1=median", "1:experts=2=mean", "1=2", "=mean"])
def test_a_mark_that_means_nothing_is_refused(skip):
    with pytest.raises(SelfspecError, match="cannot read"):
        layer_skip.parse_skip(skip, 4)
