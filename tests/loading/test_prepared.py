"""A warm start gives what the first one did, without torch, transformers or the network."""

import json
import os
import subprocess
import sys

import pytest
import tiny

import selfspec
from selfspec.loading import code_version, prepared
from selfspec.loading.opening import open_checkpoint

OFFLINE = """
import sys
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
"""
LIGHT = "\nassert not {'torch', 'transformers'} & sys.modules.keys()"


def is_warm(model):
    return isinstance(open_checkpoint(model, "cpu"), prepared.Prepared)


def reply(model):
    result = selfspec.load(model, device="cpu").generate("Hi", max_new_tokens=9, logprobs=True)
    return result.token_ids, result.text, result.logprobs


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_warm_start_gives_the_same_bits(tmp_path, fresh_cache, family):
    model = tiny.save(tmp_path / "model", family)
    assert not is_warm(model)
    first = reply(model)
    assert is_warm(model) and reply(model) == first
    assert tiny.load(model).target.fingerprint == tiny.target(family).fingerprint


@pytest.mark.parametrize(
    "code",
    [
        "import selfspec; print(selfspec.load(MODEL, device='cpu').generate('Hi', **FEW).text)",
        "from selfspec.cli import main; main(['generate', 'Hi', *FLAGS])",
        "from selfspec.cli import main; main(['chat', *FLAGS])",
    ],
    ids=["load", "generate", "chat"],
)
def test_a_warm_start_is_light_and_offline(smol, code):
    tiny.load(tiny.SMOL)
    flags = ["--model", tiny.SMOL, "--device", "cpu", "--max-new-tokens", "5"]
    names = f"MODEL, FEW, FLAGS = {tiny.SMOL!r}, dict(max_new_tokens=5), {flags}\n"
    command = [sys.executable, "-c", OFFLINE + names + code + LIGHT]
    done = subprocess.run(command, input="Hi\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == smol.generate("Hi", max_new_tokens=5).text + "\n"


@pytest.mark.parametrize("change", ["weights", "template", "settings"])
def test_a_changed_checkpoint_is_prepared_again(tmp_path, fresh_cache, change):
    model = tiny.save(tmp_path / "model")
    before = reply(model)
    if change == "weights":  # Of the same size and date.
        was = os.stat(weights := f"{model}/model.safetensors")
        tiny.randomise(tiny.build("llama"), seed=1).save_pretrained(tmp_path / "other")
        os.replace(tmp_path / "other/model.safetensors", weights)
        os.utime(weights, ns=(was.st_atime_ns, was.st_mtime_ns))
    elif change == "template":
        (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}!")
    else:
        (tmp_path / "model/generation_config.json").write_text(
            f'{{"eos_token_id": {before[0][0]}}}'
        )
    assert not is_warm(model)
    after = reply(model)
    assert is_warm(model) and reply(model) == after != before


@pytest.mark.parametrize("name", ["blocks/mlp.py", "kernels/cpu/tile.py", "adapters/llama.py"])
def test_changed_code_prepares_and_checks_again(folder, fresh_cache, monkeypatch, name):
    reply(folder)
    read = type(fresh_cache).read_bytes
    try:
        monkeypatch.setattr(
            type(fresh_cache), "read_bytes", lambda path: read(path) + b"#" * path.match(name)
        )
        code_version.code_version.cache_clear()
        assert not is_warm(folder)
        reply(folder)
        assert len(list(fresh_cache.glob("checked/*"))) == 2
    finally:
        code_version.code_version.cache_clear()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"key_heads":2', '"key_heads":1'),
        lambda text: text.replace('"format_version":1', '"format_version":2'),
        lambda text: "[" * 100_000,
    ],
)
def test_a_damaged_or_later_file_is_made_again(folder, fresh_cache, damage):
    first, path = reply(folder), prepared.path_for(folder)
    whole = path.read_text("utf-8")
    path.write_text(damage(whole), "utf-8")
    assert not is_warm(folder)
    assert reply(folder) == first and path.read_text("utf-8") == whole


def test_a_folder_that_changes_while_it_is_read_is_not_saved(tmp_path, fresh_cache):
    source = open_checkpoint(model := tiny.save(tmp_path / "model"), "cpu")
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}!")
    source.load()
    assert not is_warm(model)


def test_an_unusual_message_finds_transformers_tokenizer_later(tmp_path, fresh_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cold, warm = map(selfspec.load, [tiny.save("model"), "model"])
    monkeypatch.chdir(fresh_cache)
    messages = [{"role": "user", "content": "Hi", "mood": "calm"}]
    assert (
        warm.generate(messages, max_new_tokens=5).text
        == cold.generate(messages, max_new_tokens=5).text
    )


def test_an_unchecked_model_is_not_taken_for_a_checked_one(folder, fresh_cache, monkeypatch):
    monkeypatch.setenv("SELFSPEC_SKIP_CHECK", "1")
    reply(folder)
    assert is_warm(folder)
    monkeypatch.delenv("SELFSPEC_SKIP_CHECK")
    assert not is_warm(folder)


def test_a_cache_that_cannot_be_written_only_slows_the_start(folder, fresh_cache):
    fresh_cache.write_text("A file is in the way.")
    assert reply(folder) == reply(folder) and not is_warm(folder)


def test_two_processes_may_prepare_at_once(folder, fresh_cache):
    command = [sys.executable, "-m", "selfspec.generate", "Hi", "--model", folder, "--json"]
    command += ["--max-new-tokens", "9", "--device", "cpu"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    ids = [json.loads(process.communicate()[0])["token_ids"] for process in both]
    assert is_warm(folder) and ids == [reply(folder)[0]] * 2
    assert list(fresh_cache.glob("prepared/*")) == [prepared.path_for(folder)]
