import io
import shutil
import signal
import subprocess
import sys

import pytest
import tiny
from safetensors.torch import load_file, save_file
from tiny import cli, records


def test_text_streams_to_stdout_and_the_summary_to_stderr(capsys, folder):
    args = "generate", "Hello", "--model", folder, "--max-new-tokens", 20
    status, out, err = cli(capsys, *args)
    (record,) = records(cli(capsys, *args, "--json", "--logprobs")[1])
    assert (status, out) == (0, record["text"] + "\n")
    assert "tokens/s" in err and "tokens a round" in err and "selfspec finetune --model" in err
    assert (len(record["token_ids"]), len(record["logprobs"]), record["finish_reason"]) == (
        20,
        20,
        "length",
    )
    assert {"num_spec_steps", "draft_acceptance_rate", "decode_seconds"} < record["stats"].keys()


def test_each_prompt_of_a_file_gives_what_it_would_alone(capsys, folder, tmp_path, monkeypatch):
    (tmp_path / "p.txt").write_text("first\nsecond\n")
    args = (
        "generate",
        "--model",
        folder,
        "--json",
        "--max-new-tokens",
        12,
        "--seed",
        1,
        "--temperature",
        1,
    )
    together = records(cli(capsys, *args, "--prompts", tmp_path / "p.txt")[1])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"second\n")))
    (alone,) = records(cli(capsys, *args, "-")[1])
    assert together[0]["token_ids"] != together[1]["token_ids"] == alone["token_ids"]


def test_show_drafts_colours_tokens(capsys, folder):
    args = (
        "--draft",
        "layer-skip",
        "--skip",
        "3:mlp",
        "--num-draft-tokens",
        2,
        "--repetition-penalty",
        1.5,
    )
    out = cli(capsys, "generate", "Hi", "--model", folder, "--show-drafts", *args)[1]
    assert all(f"\x1b[{colour}m" in out for colour in ("31", "3;32", "34"))  # Italic: layer-skip.


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([""], "empty"),
        (["x" * 2000], "2018 tokens but the model's context holds 1024"),
        (["x" * 10_000_000], "characters, at least"),
        (["Hi", "--exit-layer", 4], "from 1 to 3"),
        (["Hi", "--exit-layer", 0], "exit-layer"),
        (["Hi", "--skip", "2-9"], "layers are 0 to 3"),
        (["Hi", "--skip", "1:conv"], "cannot read '1:conv'"),
        (["Hi", "--skip", "0-3"], "leaves nothing"),
        (["Hi", "--draft", "component"], "dense"),
        (["Hi", "--draft", "lookup", "--exit-layer", 1], "goes with"),
        (["Hi", "--temperature", "nan"], "temperature"),
        (["Hi", "--temperature", "-1"], "temperature"),
        (["Hi", "--top-p", "1.5"], "top-p"),
        (["Hi", "--repetition-penalty", "0"], "repetition-penalty"),
        (["Hi", "--stop", ""], "stop string"),
        (["Hi", "--device", "tpu"], "'tpu' is not available"),
        (["Hi", "--threads", "0"], "threads"),
        (["Hi", "--model", "/no/such/folder"], "not found"),
        (["Hi", "--head", "/no/such/head"], "not found"),
        (["--prompts", "/no/such/file"], "cannot read"),
    ],
)
def test_bad_input(capsys, folder, args, words):
    status, out, err = cli(capsys, "generate", "--model", folder, *args)
    assert (status, out) == (2, "")
    assert words in err.splitlines()[-1]


@pytest.mark.parametrize(
    "fault", ["truncated", "missing", "safetensors", "tokenizer", "configuration"]
)
def test_damaged_checkpoints(capsys, folder, tmp_path, fault):
    copy = shutil.copytree(folder, tmp_path / "model")
    weights = copy / "model.safetensors"
    if fault == "truncated":
        weights.write_bytes(weights.read_bytes()[:-500])
    elif fault == "missing":
        save_file(
            {k: v.clone() for k, v in load_file(weights).items() if "1.mlp" not in k}, weights
        )
    elif fault == "safetensors":
        weights.rename(copy / "pytorch_model.bin")
    else:
        (copy / ("tokenizer.json" if fault == "tokenizer" else "config.json")).write_text("{")
    status, out, err = cli(capsys, "generate", "Hi", "--model", copy)
    assert (status, out) == (2, "") and fault in err.replace(str(tmp_path), "")


def test_a_model_that_is_not_cached_while_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "selfspec.generate", "Hi", "--model", "nobody/nothing"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "unreachable" in done.stderr and "Traceback" not in done.stderr


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "selfspec.generate", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--num-draft-tokens" in done.stdout and " torch" not in done.stderr


@pytest.mark.parametrize("how", ["interrupt", "close"])
def test_ctrl_c_and_a_closed_pipe_end_quietly(tmp_path, how):
    model = tiny.save(tmp_path, max_position_embeddings=10**6)
    command = [sys.executable, "-m", "selfspec.generate", "Hi", "--model", model]
    command += ["--temperature", "1", "--max-new-tokens", "99999"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        assert len(process.stdout.read(20)) == 20
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert b"Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == (130 if how == "interrupt" else 0)
    finally:
        process.kill()
