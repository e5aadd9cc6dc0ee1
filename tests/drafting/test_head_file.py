import json

import huggingface_hub
import numpy as np
import pytest
import tiny

import selfspec
from selfspec.drafting.heads import head_search
from selfspec.drafting.heads.head_file import HeadFile


@pytest.fixture
def head():
    return tiny.untrained_head(tiny.target())


def test_a_head_is_found_once_remembered(head, folder, tmp_path, fresh_cache):
    head.save(tmp_path / "h")
    assert tiny.head_of(folder) is None
    head_search.remember(head.fingerprint, tmp_path / "h")
    assert tiny.head_of(folder).exit_layer == 1
    assert tiny.head_of(folder, head="none") is None


def test_each_exit_layer_finds_its_own_head(capsys, folder, tmp_path, fresh_cache):
    for layer in 3, 1:
        head = tiny.untrained_head(tiny.target(), layer)
        head.save(tmp_path / f"h{layer}")
        head_search.remember(head.fingerprint, tmp_path / f"h{layer}")
    args = "generate", "Hi", "--model", folder, "--max-new-tokens", 9, "--num-draft-tokens", 1
    assert f"in {tmp_path / 'h1'}" in tiny.cli(capsys, *args)[2]
    err = tiny.cli(capsys, *args, "--exit-layer", 3)[2]
    assert f"in {tmp_path / 'h3'}" in err and "drafted by the exit head and lookup" in err
    assert "no head for exit layer 2" in tiny.cli(capsys, *args, "--exit-layer", 2)[2]
    status, _, err = tiny.cli(capsys, *args, "--exit-layer", 3, "--head", tmp_path / "h1")
    assert status == 0 and err.count("exit layer 3 drafts without it") == 1
    assert "drafted by an exit at layer 3" in err


@pytest.mark.parametrize("name", ["head.json", "head.safetensors", "note"])
def test_a_damaged_cached_head_is_passed_over(head, folder, tmp_path, fresh_cache, caplog, name):
    head.save(tmp_path)
    head_search.remember(head.fingerprint, tmp_path)
    (next(fresh_cache.glob("heads/*.json")) if name == "note" else tmp_path / name).write_text("{")
    assert tiny.head_of(folder) is None
    assert caplog.text.count("Passing over") == 1


@pytest.mark.parametrize("layer", [0, 99, float("inf")])
def test_so_is_one_with_an_impossible_exit_layer(head, folder, tmp_path, fresh_cache, layer):
    head.exit_layer = layer
    head.save(tmp_path)
    head_search.remember(head.fingerprint, tmp_path)
    assert tiny.head_of(folder) is None


def test_a_head_loads_from_the_hub(head, tmp_path, monkeypatch):
    head.save(tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: {"me/head": tmp_path}[name]
    )
    np.testing.assert_allclose(
        HeadFile.open("me/head").tensors["up"], head.tensors["up"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("foreign", "another model"),
        ("tensor", "tensor fuse is missing"),
        ("truncated", "damaged"),
        ("flipped", "checksum"),
        ("newer", "format version 2"),
        ("description", "missing or damaged"),
    ],
)
def test_faulty_heads_get_named_errors(head, folder, tmp_path, fault, words):
    if fault == "foreign":
        head.fingerprint = tiny.target("qwen2").fingerprint
    if fault == "tensor":
        del head.tensors["fuse"]
    head.save(tmp_path)
    weights, about = tmp_path / "head.safetensors", tmp_path / "head.json"
    if fault in ("truncated", "flipped"):
        weights.write_bytes(weights.read_bytes()[:-4] + b"oops" * (fault == "flipped"))
    if fault == "newer":
        about.write_text(json.dumps(json.loads(about.read_text()) | {"format_version": 2}))
    if fault == "description":
        about.write_text("[")
    with pytest.raises(selfspec.SelfspecError, match=words):
        selfspec.load(folder, head=tmp_path)
