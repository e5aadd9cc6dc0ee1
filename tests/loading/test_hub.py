"""Models by their Hub names, from a Hub that may fail."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from huggingface_hub import constants, hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import selfspec
from selfspec.loading import prepared, repository

TOOLS = [{"type": "function", "function": {"name": "f"}}]
OPTIONAL = {
    "generation_config.json": '{"repetition_penalty": 3.0}',
    "special_tokens_map.json": '{"eos_token": "</s>"}',
    "additional_chat_templates/tool_use.jinja": "With tools: {{ messages[0].content }}",
}


def replies(model):
    decoder = selfspec.load(str(model), max_new_tokens=12)
    ends = decoder._pipeline.ends
    return ends, *(decoder.generate("Hi", tools=x).token_ids for x in (None, TOOLS))


@pytest.fixture
def model(tmp_path, hub):
    folder = Path(tiny.save(tmp_path / "model"))
    for name, text in OPTIONAL.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    hub.publish("o/m", folder)
    return folder


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize(
    "part", [*OPTIONAL, "chat_template.jinja", "tokenizer_config.json", "safetensors", "/tree/", ""]
)
def test_a_passing_error_fails_that_load_and_no_other(hub, model, part, status):
    hub.broken[part] = status
    for _ in "cold", "with the other files cached":
        with pytest.raises(selfspec.SelfspecError, match=f"status {status}; try again"):
            selfspec.load("o/m")
    assert not prepared.path_for("o/m").exists()
    hub.broken.clear()
    assert replies("o/m") == replies(model)


def test_a_download_that_failed_in_part_is_not_used_offline(hub, model, monkeypatch):
    hf_hub_download("o/m", "model.safetensors")
    hub.broken["generation_config"] = 429
    with pytest.raises(selfspec.SelfspecError):
        selfspec.load("o/m")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(selfspec.SelfspecError, match="does not have all of it"):
        selfspec.load("o/m")


def test_a_model_that_has_loaded_needs_no_hub(hub, model):
    wanted = replies("o/m")
    hub.broken[""] = 503
    assert prepared.find("o/m") and replies("o/m") == wanted
    prepared.path_for("o/m").unlink()
    assert replies("o/m") == wanted and prepared.find("o/m")


def test_what_transformers_has_cached_loads_without_the_hub_but_is_not_remembered(hub, model):
    AutoModelForCausalLM.from_pretrained("o/m"), AutoTokenizer.from_pretrained("o/m")
    shutil.rmtree(hub.cache / "models--o--m" / "trees", ignore_errors=True)
    hub.broken[""] = 503
    assert replies("o/m") == replies(model) and not prepared.path_for("o/m").exists()


def test_a_cache_that_may_lack_a_file_is_used_only_when_asked(hub, model, monkeypatch):
    for name in "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json":
        hf_hub_download("o/m", name)
    hub.broken[""] = 429
    with pytest.raises(selfspec.SelfspecError, match="generation_config.json; .* HF_HUB_OFFLINE"):
        selfspec.load("o/m")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert replies("o/m") != replies(model) and prepared.find("o/m")
    hub.broken.clear()
    assert replies("o/m") == replies(model)


def test_a_revision_pins_the_model(hub, model, tmp_path):
    commit = hub.publish("o/m", model, "v1", "refs/pr/3")
    hub.publish("o/m", newer := tiny.save(tmp_path / "newer", "qwen2"))
    for _ in "first start", "prepared":
        assert replies("o/m") == replies("o/m@main") == replies(newer)
        for revision in "v1", "refs/pr/3", commit:
            assert replies(f"o/m@{revision}") == replies(model)
            assert prepared.find(f"o/m@{revision}")
    with pytest.raises(selfspec.SelfspecError, match="no such revision"):
        selfspec.load("o/m@v2")
    assert replies(shutil.copytree(model, tmp_path / "a@v2")) == replies(model)


@pytest.mark.parametrize("author", [None, "stranger", "SFconvertbot"])
def test_a_conversion_is_used_but_never_asked_for(hub, model, monkeypatch, author):
    wanted = replies(model)
    hub.publish("o/pickled", model, "refs/pr/7")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    hub.publish("o/pickled", model, "main", "v1")
    request = author and SimpleNamespace(author=author, num=7)
    monkeypatch.setattr(repository, "previous_pr", lambda *_, **__: request)
    if author == "SFconvertbot":
        assert replies("o/pickled") == wanted
    with pytest.raises(selfspec.SelfspecError, match="convert them to safetensors"):
        selfspec.load("o/pickled@v1" if author == "SFconvertbot" else "o/pickled")
    assert "pytorch_model.bin" not in hub.downloads
