"""Targets that the user has made coarser: `quantize` and `kv_cache_dtype`."""

import json
import weakref

import converter
import pytest
import tiny
import torch

import selfspec
from selfspec.adapters import describe
from selfspec.blocks.build import layer_by_layer
from selfspec.blocks.runner import Runner
from selfspec.drafting.heads import head_search
from selfspec.loading import prepared
from selfspec.loading.module_weights import ModuleWeights
from selfspec.loading.opening import open_model
from selfspec.loading.reference import logits_in_parts
from selfspec.loading.stored_weights import StoredWeights
from selfspec.pipeline import Pipeline
from selfspec.precision import Precision

TOKENS = tiny.tokens(40)
HALF_CACHE = Precision(kv_cache_dtype="fp16")


def load(model, precision, **arguments):
    return Pipeline.open(open_model(model, "cpu", None, precision), **arguments)


@pytest.mark.parametrize(
    ("family", "flags"),
    [(family, "--quantize int8 --kv-cache-dtype fp16") for family in tiny.FAMILIES]
    + [
        (family, flags)
        for family in ("llama", "gpt2", "falcon_h1", "qwen3_5_text", "qwen3_moe", "gemma4_text")
        for flags in ("--quantize int4", "--kv-cache-dtype fp16")
    ],
)
def test_logits_are_the_rounded_models_and_drafts_change_no_token(tmp_path, capsys, family, flags):
    model, drafts = tiny.save(tmp_path, family), ("auto", "layer-skip", "low-bit")
    command = "check", "Hi hi hi", "--model", model, *flags.split(), "--draft", *drafts
    status, output, errors = tiny.cli(capsys, *command)
    assert status == 0 and all(f"ok     seeded {x} against plain (" in output for x in drafts)
    assert "The output is that of the model with" in errors


def test_fewer_bits_take_less_memory_and_move_the_logits_further():
    module = tiny.build("llama", hidden_size=64, intermediate_size=128, head_dim=16).bfloat16()
    exact, fine, coarse = (load(module, Precision(x)).model for x in (None, "int8", "int4"))
    near, far = (
        (tiny.logits(x, TOKENS) - tiny.logits(exact, TOKENS)).norm() for x in (fine, coarse)
    )
    assert 0 < 4 * near < far
    layers = [sum(x.block.bytes for x in model.route) for model in (exact, fine, coarse)]
    assert layers == [layers[0] * bits // 16 for bits in (16, 9, 5)]
    assert coarse.lm_head.matrix.packed.nbytes == exact.lm_head.matrix.packed.nbytes * 7 // 16


def test_a_half_cache_takes_half_the_memory_and_holds_values_too_large_for_it():
    module = tiny.build("llama")
    module.model.layers[0].self_attn.v_proj.weight.data *= 1e6
    models = [load(module, x).model for x in (Precision(), HALF_CACHE)]
    full, half = (Runner(model).prefill(TOKENS).memory["0.0.attention.values"] for model in models)
    assert half.nbytes * 2 == full.nbytes and abs(full).max() > abs(half).max() == 65504
    assert tiny.logits(models[1], TOKENS).isfinite().all()


def test_one_prepared_file_serves_every_precision(tmp_path, fresh_cache):
    first = load(model := tiny.save(tmp_path / "m"), Precision("int4"))
    assert isinstance(open_model(model, "cpu", None, Precision("int4")), prepared.Prepared)
    again, exact = load(model, Precision("int4")), tiny.load(model)
    assert torch.equal(tiny.logits(first.model, TOKENS), tiny.logits(again.model, TOKENS))
    assert torch.equal(tiny.logits(exact.model, TOKENS), tiny.logits(tiny.model("llama"), TOKENS))
    others = [load(model, x) for x in (Precision("int8"), HALF_CACHE)]
    assert len({x.target.fingerprint for x in (first, again, exact, *others)}) == 4


def test_the_first_load_is_checked_as_sharply_as_without(tmp_path, fresh_cache, monkeypatch):
    def misreading(self, name, read=StoredWeights.read):
        return read(self, name) * (1.05 if "layers.1.mlp.down" in name else 1)

    monkeypatch.setattr(StoredWeights, "read", misreading)
    with pytest.raises(selfspec.SelfspecError, match="our logits differ"):
        selfspec.load(tiny.save(tmp_path / "m"), quantize="int4")


def test_what_cannot_be_quantised_is_refused(tmp_path):
    module = tiny.build("llama", hidden_size=64)
    with pytest.raises(selfspec.SelfspecError, match="choose from int8, int4"):
        selfspec.load(module, quantize=4)
    with pytest.raises(selfspec.SelfspecError, match="choose from auto, fp16"):
        selfspec.load(module, kv_cache_dtype="int8")
    path = converter.write(tmp_path / "m.gguf", module, "Q8_0")
    for _ in "unprepared", "prepared":
        with pytest.raises(selfspec.SelfspecError, match="quantised already"):
            selfspec.load(path, quantize="int4")
        selfspec.load(path)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "falcon_h1"])
def test_a_head_fits_the_quantised_forms_of_its_model_and_no_other(tmp_path, fresh_cache, family):
    module = tiny.build(family, hidden_size=64, linear_value_head_dim=32)
    source, path = tiny.load(module).target, converter.write(tmp_path / "m.gguf", module, "Q4_0")
    head = tiny.untrained_head(source)
    head.loose_fingerprint = source.facts.loose_fingerprint
    head.save(folder := tmp_path / "head")
    assert tiny.head_of(path, head=folder)
    assert load(module, Precision("int4"), head=folder).drafts.heads.default

    module.model.embed_tokens.weight.data *= 2  # Its own weights must match exactly.
    other = converter.write(
        tmp_path / "other.gguf",
        tiny.randomise(tiny.build(family, hidden_size=64, linear_value_head_dim=32), 1),
        "Q4_0",
    )
    for model in module, other:
        with pytest.raises(selfspec.SelfspecError, match="another model"):
            tiny.load(model, head=folder)


def test_a_head_of_the_first_release_is_found_once_its_model_has_used_it(tmp_path, fresh_cache):
    module = tiny.build("llama", hidden_size=64)
    source, path = tiny.load(module).target, converter.write(tmp_path / "m.gguf", module, "Q8_0")
    tiny.untrained_head(source).save(folder := tmp_path / "head")
    head_search.remember(source.fingerprint, folder)
    assert not tiny.head_of(path)
    assert load(module, Precision("int8")).drafts.heads.default
    assert tiny.head_of(path).folder == folder


def test_a_comparison_says_that_it_was_quantised(tmp_path, folder, caplog):
    settings = dict(drafts=["lookup"], k=[2], temperatures=[0], out=tmp_path)
    selfspec.compare([folder], ["Hi hi hi"], **settings)
    (row,) = selfspec.compare([folder], ["Hi hi hi"], quantize="int4", **settings)
    assert row["flags"].endswith("--quantize int4") and len([*tmp_path.glob("samples/*")]) == 2
    assert json.loads((tmp_path / "results.json").read_text())["settings"]["quantize"] == "int4"
    assert caplog.text.count("with int4 weights") == 1


def test_a_head_trained_on_one_quantised_form_serves_the_others(tmp_path, fresh_cache, capsys):
    model = tiny.save(tmp_path / "m", hidden_size=64)
    path = converter.write(tmp_path / "m.gguf", tiny.build("llama", hidden_size=64), "Q8_0")
    recipe = "--tokens", 1500, "--length", 96, "--epochs", 1, "--out", tmp_path / "head"
    assert tiny.cli(capsys, "finetune", "--model", model, "--quantize", "int4", *recipe)[0] == 0
    assert tiny.head_of(path).folder == tmp_path / "head" and not tiny.head_of(model)
    with pytest.raises(selfspec.SelfspecError, match="with int4 weights"):
        tiny.load(model, head=tmp_path / "head")

    flags = "--quantize", "int8", "--head", tmp_path / "head", "--limit", 1, "--max-new-tokens", 4
    rows = tiny.records(tiny.cli(capsys, "bench", "--model", model, *flags, "--json")[1])
    assert [row["precision"] for row in rows] == ["int8 weights"] * 3


def test_a_head_for_the_very_weights_comes_before_a_relatives(tmp_path, fresh_cache, monkeypatch):
    module, relative = tiny.build("llama"), tiny.build("llama")
    relative.model.embed_tokens.weight.data *= 2
    monkeypatch.setattr(head_search, "shipped_folder", lambda: tmp_path / "shipped")
    tiny.untrained_head(tiny.load(module).target).save(tmp_path / "shipped")
    tiny.untrained_head(other := tiny.load(relative).target).save(tmp_path / "relative")
    head_search.remember(other.fingerprint, tmp_path / "relative")
    assert tiny.head_of(relative).folder.name == "relative"
    assert load(module, Precision("int8")).drafts.heads.default.folder.name == "shipped"


def test_a_quantised_target_has_a_smaller_head_and_dearer_rows():
    module = tiny.build("llama", hidden_size=64, intermediate_size=128, head_dim=16)
    head = tiny.untrained_head(tiny.load(module).target)
    exact, coarse = (load(module, Precision(x), head=head) for x in (None, "int4"))
    assert coarse.drafts.heads.default.bytes < 0.7 * exact.drafts.heads.default.bytes
    dear, cheap = (x.costs.of(None).cost for x in (coarse, exact))
    assert dear(4, 100, 1) / dear(1, 100, 1) > 1.1 * cheap(4, 100, 1) / cheap(1, 100, 1)


def test_a_layer_is_freed_once_it_has_been_checked():
    module, seen = tiny.build("llama", num_hidden_layers=6), []

    def watched():
        for model in layer_by_layer(describe(module), ModuleWeights(module)):
            seen.append(weakref.ref(model.route[0].block.project.packed))
            assert sum(x() is not None for x in seen) <= 2
            yield model

    logits, _ = logits_in_parts(watched(), TOKENS)
    assert torch.equal(logits, tiny.logits(tiny.ours(module), TOKENS))
