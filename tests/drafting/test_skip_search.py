"""`--skip auto`, on models that have branches which add next to nothing."""

import json

import pytest
import tiny
import torch

import selfspec
from selfspec.drafting import copies
from selfspec.drafting.skips import skips
from selfspec.drafting.skips.skip_search import Probe
from selfspec.options import Options
from selfspec.pipeline import Pipeline

OUTPUTS = {"attention": "self_attn.o_proj", "mlp": "feed_forward.down_proj"}
OUTPUTS |= {"recurrent": "mamba.out_proj"}
IDLE = "1:recurrent,2:attention,2:mlp,3:recurrent"


@pytest.fixture
def idling(tmp_path, fresh_cache):
    module = tiny.build("falcon_h1")
    for layer, kind in (item.split(":") for item in IDLE.split(",")):
        with torch.no_grad():
            module.model.layers[int(layer)].get_submodule(OUTPUTS[kind]).weight *= 1e-3
    module.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def skipped(pipeline, **options):
    draft = pipeline.drafts.choose(Options(**options))
    route = draft.drafter and draft.drafter.runner.lower + draft.drafter.rest
    kept = {(x.layer, x.kind) for x in route or pipeline.model.route}
    return {f"{x.layer}:{x.kind}" for x in pipeline.model.route if (x.layer, x.kind) not in kept}


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_moe", *tiny.HYBRIDS])
def test_the_sweep_scores_each_branch_as_a_run_without_it_would(family):
    model = tiny.model(family)
    probe = Probe(model, [tiny.tokens(9), tiny.tokens(20, 1)])
    swept = list(probe.without_each(model.route))
    routes = (tuple(x for x in model.route if x is not branch) for branch in model.route)
    assert swept == list(map(probe.acceptance, routes))
    assert max(swept) < 0.99 and probe.acceptance(model.route) == pytest.approx(1)


def test_it_finds_the_idle_branches_once_and_only_when_asked(idling, monkeypatch, capsys):
    assert not skipped(tiny.load(idling))
    status, out, err = tiny.cli(capsys, "generate", "Hi", "--model", idling, "--skip", "auto")
    assert status == 0 and "Found --skip" in err
    assert out == tiny.cli(capsys, "generate", "Hi", "--model", idling, "--draft", "none")[1]

    monkeypatch.delattr(skips, "search")
    pipeline = tiny.load(idling)
    found = skipped(pipeline, draft="layer-skip", skip="auto")
    assert len(found) >= 3 and found <= set(IDLE.split(","))
    assert not skipped(pipeline)
    assert "skips/" in tiny.cli(capsys, "cache")[1]


def test_the_rounded_copy_has_a_search_of_its_own(idling, monkeypatch):
    monkeypatch.setattr(copies, "LEAST_BYTES", 0)
    found = skipped(tiny.load(idling), draft="low-bit", skip="auto")
    assert found and found <= set(IDLE.split(","))
    monkeypatch.delattr(skips, "search")
    assert skipped(tiny.load(idling), skip="auto") == found


def test_where_nothing_pays_it_skips_an_eighth_and_auto_does_not(smol, fresh_cache):
    pipeline = Pipeline(smol.target, smol.prompts.tokenizer, Options(draft="none"), "none")
    found = skipped(pipeline, draft="layer-skip", skip="auto")
    blocks = {f"{x.layer}:{x.kind}": x.block.bytes for x in pipeline.model.route}
    assert 1 / 8 <= sum(map(blocks.get, found)) / sum(blocks.values()) < 1 / 4
    assert "0:mlp" not in found and not skipped(pipeline, draft_bits="none")
    (path,) = fresh_cache.glob("skips/*")
    assert json.loads(path.read_text())["acceptance"] > 0.5  # Neighbours were not all dropped.


@pytest.mark.parametrize("damage", [{"skip": "99"}, {"speedup": "fast"}, {"format_version": None}])
def test_a_damaged_result_is_made_again(idling, fresh_cache, damage):
    found = skipped(tiny.load(idling), skip="auto")
    (path,) = fresh_cache.glob("skips/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert skipped(tiny.load(idling), skip="auto") == found


def test_it_needs_a_tokenizer(fresh_cache):
    with pytest.raises(selfspec.SelfspecError, match="needs a tokenizer"):
        selfspec.load(tiny.build("llama"), skip="auto")


def test_one_branch_is_not_plural(fresh_cache, monkeypatch):
    monkeypatch.setattr(skips, "search", lambda *_: skips.SkipSet("1:mlp", 1.0, 1.0, 1.0, {}))
    assert tiny.pipeline().drafts.choose(Options(skip="auto")).spec.skipped == "skipping 1 branch"


@pytest.mark.parametrize(
    ("layers", "options", "words"),
    [
        (4, dict(skip="0:experts"), "layer 0 has no experts"),
        (4, dict(skip="0-1:experts"), "layers 0 to 1 have no experts"),
        (1, dict(skip="1"), "the only layer is 0"),
        (1, dict(draft="early-exit"), "one layer has no early exit"),
    ],
)
def test_nor_is_one_layer(layers, options, words):
    with pytest.raises(selfspec.SelfspecError, match=words):
        tiny.pipeline(num_hidden_layers=layers).drafts.choose(Options(**options))
