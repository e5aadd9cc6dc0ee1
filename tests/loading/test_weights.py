import json
import re

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from selfspec.drafting.heads import head_search
from selfspec.loading.checkpoint import Checkpoint
from selfspec.loading.repository import Repository


def save_mixed(folder, family, rename=lambda name: name):
    """Matrices in bf16, and the rest in fp32. Returns the same model, all in fp32."""
    exact = tiny.build(family)
    tiny.build(family).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    stored = {k: x.clone() for k, x in load_file(folder / "model.safetensors").items()}
    for name, x in exact.named_parameters():
        x.data = x.data if x.ndim == 1 else x.data.bfloat16().float()
        stored[name] = x.data if x.ndim == 1 else stored[name]
    save_file({rename(name): x for name, x in stored.items()}, folder / "model.safetensors")
    return exact


@pytest.mark.parametrize(
    ("family", "prefix"),
    [("qwen3_5_text", "model."), ("qwen3_5_text", "model.language_model."), ("falcon_h1", "model."), ("gpt2", "")],
)  # fmt: skip
def test_each_tensor_keeps_its_stored_precision(tmp_path, family, prefix):
    exact = save_mixed(
        tmp_path, family, lambda x: x.replace("model.", prefix).removeprefix("transformer.")
    )
    tokens = tiny.tokens(20)
    ours = tiny.logits(tiny.load(tmp_path).model, tokens)
    torch.testing.assert_close(ours, exact(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=0)


def test_a_head_fits_a_mixed_checkpoint_however_it_is_loaded(tmp_path, fresh_cache):
    exact = save_mixed(tmp_path, "qwen3_5_text")
    rounded = tiny.load(Checkpoint(tmp_path).module("auto")).target
    tiny.untrained_head(rounded).save(tmp_path / "head")
    head_search.remember(rounded.fingerprint, tmp_path / "head")
    by_name, in_fp32 = tiny.load(tmp_path), tiny.load(exact)
    assert by_name.target.fingerprint == rounded.fingerprint != in_fp32.target.fingerprint
    assert by_name.drafts.heads.default and in_fp32.drafts.heads.default


def test_shards_are_found(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    _, files = Repository(str(tmp_path)).weights(None)
    assert len(files) > 1 and files == sorted(map(str, tmp_path.glob("*.safetensors")))


@pytest.mark.parametrize(
    ("family", "prefix", "key"),
    [("llama", "model.", "num_hidden_layers"), ("gpt2", "transformer.", "n_layer"), ("gpt2", "", "n_layer")],
)  # fmt: skip
def test_layers_that_the_config_leaves_out_are_warned_of(tmp_path, caplog, family, prefix, key):
    save_mixed(tmp_path, family, lambda x: re.sub(r"^(model|transformer)\.", prefix, x))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: 3}))
    for _ in "first start", "prepared":
        caplog.clear()
        assert tiny.load(tmp_path).model.layers == 3
        assert caplog.text.count("asks for 3 layers, but the weights hold more") == 1


def test_other_unused_tensors_are_not(tmp_path):
    file = f"{tiny.save(tmp_path)}/model.safetensors"
    others = "mtp.layers.4.weight", "model.vision_tower.encoder.layers.4.weight"
    stored = {name: x.clone() for name, x in load_file(file).items()}
    save_file(stored | {name: torch.ones(3) for name in others}, file)
    assert not tiny.load(tmp_path).target.facts.warnings
