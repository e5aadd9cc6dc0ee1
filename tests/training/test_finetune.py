import gc
import json
import os
import random
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load, load_file
from tiny import cli, records

from selfspec.analysis.head_speed import verdict
from selfspec.blocks.tree import Tree
from selfspec.drafting.heads import head_search
from selfspec.loading.opening import open_model
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.precision import Precision
from selfspec.text.prompts import PromptFormat
from selfspec.training.network import HeadNetwork, choose_shape
from selfspec.training.scripts import ScriptMaker
from selfspec.training.store import Store

SCRIPT = Path(__file__).parents[2] / "scripts" / "finetune_exit_head.py"
SMALL = "--tokens", "2400", "--length", "100", "--epochs", "2", "--json"


@pytest.mark.parametrize("family", ["gpt2", "gemma4_text", "granitemoe", *tiny.HYBRIDS[:3]])
def test_every_layout_trains_on_the_models_true_states(capsys, tmp_path, fresh_cache, family):
    model = tiny.save(tmp_path / "model", family, chat=family != "gpt2")
    (report,) = records(cli(capsys, "finetune", "--model", model, *SMALL)[1])
    assert len(report["top4_by_depth"]) == 3 and report["speedup"]["auto"] > 0
    files = ["README.md", "head.json", "head.safetensors", "loss.png"]
    assert sorted(os.listdir(report["head"])) == files
    shard = load_file(next(fresh_cache.rglob("text-00000*")))
    final = tiny.finals(tiny.load(model).model, shard["tokens"][5].tolist())
    torch.testing.assert_close(shard["final"][5].float(), final, atol=5e-3, rtol=2e-3)
    assert tiny.head_of(model)
    kinds = [item["kind"] for item in records(cli(capsys, "cache", "--json")[1])]
    assert kinds == ["prepared", "checked", "heads", "heads", "links", "recall", "runs"]


def test_a_bf16_checkpoint_is_written_with_its_own_states(capsys, tmp_path, fresh_cache):
    tiny.build("qwen2").bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert cli(capsys, "finetune", "--model", tmp_path, *SMALL)[0] == 0
    shard = load_file(next(fresh_cache.rglob("text-00000*")))
    final = tiny.finals(tiny.load(tmp_path).model, shard["tokens"][5].tolist())
    assert (shard["final"][5] - final).std() < 0.02 * final.std()


def test_live_agreement_matches_the_trainers_figure(capsys, folder, tmp_path, fresh_cache):
    args = (
        "finetune",
        "--model",
        folder,
        "--out",
        tmp_path / "head",
        "--tokens",
        9000,
        "--length",
        128,
        "--epochs",
        12,
    )
    (report,) = records(cli(capsys, *args, "--json")[1])
    assert (
        report["loss_curve"][-1] < 0.7 * report["loss_curve"][0]
        and report["top1_by_depth"][0] > 0.2
    )
    draft, hits = tiny.load(folder).drafts.choose(Options()), []
    for texts in Store(next(fresh_cache.rglob("process-0")), 1).held_out():
        tokens, so_far, state = texts["tokens"][0].tolist(), [], draft.runner.new_state()
        own = draft.drafter.start(state, so_far)
        for position in texts["reply"][0].nonzero()[:, 0].tolist():
            list(draft.runner.read(state, tokens[state.length : position]))
            so_far[:] = tokens[: position + 1]
            (scores,) = draft.drafter.step([(own, Tree(state, tokens[position]))])
            hits.append(scores.ids[scores.logits.argmax()] == int(texts["top_ids"][0, position, 0]))
    assert sum(hits) / len(hits) == pytest.approx(report["top1_by_depth"][0], abs=0.03)

    before = (tmp_path / "head" / "head.safetensors").read_bytes()
    status, _, err = cli(capsys, *args)
    assert status == 2 and "--overwrite" in err
    assert (tmp_path / "head" / "head.safetensors").read_bytes() == before


def test_adopting_an_exported_head_keeps_its_function():
    torch.manual_seed(0)
    shape = choose_shape(32, 0)
    first, second = (HeadNetwork(shape, torch.rand(2, 4, 32) + 0.5) for _ in range(2))
    for x in first.parameters():
        x.data += 0.1 * torch.randn_like(x)
    second.adopt(first.export())
    inputs = *torch.randn(3, 2, 9, 32), torch.ones(2, 9, dtype=torch.bool)
    torch.testing.assert_close(second(*inputs), first(*inputs), atol=1e-4, rtol=1e-4)


def test_a_run_can_start_from_a_finished_head(capsys, folder, tmp_path, fresh_cache):
    args = "finetune", "--model", folder, *SMALL
    (first,) = records(cli(capsys, *args, "--epochs", 20, "--out", tmp_path / "a")[1])
    weights = (tmp_path / "a" / "head.safetensors").read_bytes()
    args += "--start-from", tmp_path / "a", "--out", tmp_path / "b"
    code, _, error = cli(capsys, *args, "--exit-layer", 2)
    assert code == 2 and "--exit-layer 1" in error
    other = tiny.save(tmp_path / "other", hidden_size=64)
    code, _, error = cli(capsys, *args, "--model", other)
    assert code == 2 and "another model" in error
    (second,) = records(cli(capsys, *args)[1])
    assert second["loss_curve"][0] < 0.8 * first["loss_curve"][0]
    recipe = json.loads((tmp_path / "b" / "head.json").read_text())["recipe"]
    assert (recipe["epochs"], recipe["started_from"]["epochs"]) == (2, 20)
    assert (tmp_path / "a" / "head.safetensors").read_bytes() == weights


def test_a_base_models_head_is_a_start_for_its_fine_tune(capsys, folder, tmp_path, fresh_cache):
    cli(capsys, "finetune", "--model", folder, *SMALL, "--epochs", 20, "--out", tmp_path / "base")
    module = tiny.build("llama")
    for x in module.parameters():
        x.data *= 1.02
    module.save_pretrained(tuned := tmp_path / "tuned")
    tiny.tokenizer().save_pretrained(tuned)
    args = "finetune", "--model", tuned, *SMALL, "--overwrite"
    (cold,) = records(cli(capsys, *args)[1])
    (warm,) = records(cli(capsys, *args, "--start-from", tmp_path / "base")[1])
    assert warm["loss_curve"][-1] < 0.9 * cold["loss_curve"][-1]
    assert tiny.head_of(tuned).folder == Path(warm["head"])


def test_a_quantised_models_head_runs_no_layer(capsys, folder, tmp_path, fresh_cache):
    args = "finetune", "--model", folder, *SMALL, "--quantize", "int4"
    (first,) = records(cli(capsys, *args, "--epochs", 20, "--out", tmp_path / "a")[1])
    (second,) = records(cli(capsys, *args, "--start-from", tmp_path / "a")[1])
    assert second["loss_curve"][0] < 0.8 * first["loss_curve"][0]
    assert not list(fresh_cache.rglob("exit1-*"))
    for head in first["head"], second["head"]:
        pipeline = Pipeline.open(open_model(folder, "cpu", precision=Precision("int4")), head=head)
        assert pipeline.drafts.choose(Options()).drafter.runner.lower == ()
        plain, drafted = (
            pipeline.generate("Hi", draft=x, temperature=0, num_draft_tokens=2, max_new_tokens=60)
            for x in ("none", "early-exit")
        )
        assert drafted.token_ids == plain.token_ids and drafted.stats.num_early_exit_tokens


def test_recall_starts_from_self_written_texts_and_no_others(capsys, folder, tmp_path, fresh_cache):
    (tmp_path / "own.txt").write_text("A secret.")
    args = "finetune", "--model", folder, *SMALL, "--overwrite"
    cli(capsys, *args, "--data", tmp_path / "own.txt")
    assert not len(tiny.load(folder).library.all)

    cli(capsys, *args)
    notes = {json.loads(x.read_text())["self_written"]: x for x in fresh_cache.rglob("run.json")}
    shard, library = (
        load_file(notes[True].with_name("text-00000.safetensors")),
        tiny.load(folder).library,
    )
    held = library.entries(int(shard["tokens"][3, 70]))
    signs = np.packbits(shard["final"][3, 70].numpy() > 0).tobytes()
    (entry,) = (x for x in held if x["after"].tobytes().startswith(signs))
    assert entry["next"][1:].tolist() == shard["top_ids"][3, 70, :3].tolist()

    cli(capsys, "cache", "remove", "recall")
    unmarked = json.loads(notes[True].read_text())
    del unmarked["self_written"]
    notes[True].write_text(json.dumps(unmarked))
    assert cli(capsys, *args)[0] == 0 and not len(tiny.load(folder).library.all)


def test_a_card_says_what_the_head_is_and_spares_a_readme(capsys, folder, tmp_path, fresh_cache):
    (tmp_path / "own.txt").write_text("A secret.")
    args = "finetune", "--model", folder, *SMALL, "--overwrite", "--out", tmp_path / "head"
    path = tmp_path / "head" / "README.md"
    _, out, err = cli(capsys, *args)
    card = ModelCard.load(path)
    assert card.data.library_name == "selfspec" and "own openings" in card.text
    assert f"--model {Path(folder).name} " in card.text and folder not in card.content
    gain = f"{records(out)[0]['gain']:.2f} times as fast as with no head"
    assert gain in card.text and gain in err.splitlines()[-1]
    cli(capsys, *args, "--data", tmp_path / "own.txt")
    assert "may give away" in path.read_text() and "secret" not in path.read_text()
    path.write_text("My notes")
    assert cli(capsys, *args)[0] == 0 and path.read_text() == "My notes"
    kept = path.parent.rename(fresh_cache / "heads" / "mine")
    assert cli(capsys, "cache", "remove", "heads")[0] == 0 and os.listdir(kept) == ["README.md"]


@pytest.mark.parametrize(
    ("interval", "words"),
    [((1.1, 1.3), "helps"), ((0.9, 1.3), "makes no clear"), ((0.8, 0.9), "does not help")],
)
def test_the_verdict_claims_no_more_than_the_interval_shows(interval, words):
    assert verdict(1.0, interval).startswith(f"The head {words} ")


def test_own_data_is_what_the_model_reads(capsys, folder, tmp_path, fresh_cache):
    (tmp_path / "mine.txt").write_text("My very own prompt\n")
    assert (
        cli(capsys, "finetune", "--model", folder, "--data", tmp_path / "mine.txt", *SMALL)[0] == 0
    )
    expected = PromptFormat(tiny.tokenizer(), 1024, 259).encode("My very own prompt")
    assert (
        load_file(next(fresh_cache.rglob("text-*")))["tokens"][0, : len(expected)].tolist()
        == expected
    )


def test_scripts_use_the_template_that_generation_uses():
    prompts = PromptFormat(tiny.tokenizer(), 1024, 259)
    scripts = ScriptMaker(prompts)
    assert scripts.first + "Hi" + scripts.answer == prompts.render("Hi")
    for seed in range(200):  # Every opening can be filled in.
        script = scripts.script(random.Random(seed))
        assert [next(script) for _ in range(400)][:6] == prompts.encode("Hi")[:6]


def test_memory_stays_flat_however_much_is_stored(tmp_path):
    def resident():
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
        return sum(x.nbytes for x in tensors)

    store, model, sizes = Store(tmp_path, 1), tiny.model("llama"), []
    for _ in range(5):
        store.add({"tokens": torch.zeros(8, 20, dtype=torch.int32)})
        store.add_exit(model, max(store.shapes))
        batches = store.epoch(60, random.Random(0))
        assert max(store.read(*batch)["early"].shape for batch in batches) == (3, 20, 40)
        sizes.append(resident())
    assert sizes[-1] <= sizes[0]
    assert sum(len(texts) for _, texts in batches) + len(list(store.held_out())) == 40


def test_a_killed_run_resumes(capsys, folder, fresh_cache):
    args = "--model", folder, "--minutes", "0.15", *SMALL, "--epochs", "100000"
    with subprocess.Popen([sys.executable, SCRIPT, *args], stderr=subprocess.DEVNULL) as process:
        while not (saved := list(fresh_cache.rglob("trainer-*"))) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    content, texts = saved[0].read_bytes(), sorted(fresh_cache.rglob("text-*"))
    state, note = load(content), saved[0].with_name("run.json").read_bytes()

    def again(*more):
        saved[0].write_bytes(content)
        saved[0].with_name("run.json").write_bytes(note)
        status, out, err = cli(capsys, "finetune", *args, "--overwrite", *more)
        assert status == 0 and not saved[0].exists()
        return records(out)[0], err

    report, err = again("--minutes", "0.01")  # No time is left, so the head is the saved one.
    assert "Resuming training" in err and report["steps"] == len(state["losses"])
    head = load_file(Path(report["head"], "head.safetensors"))
    assert torch.equal(head["down"], state["w.down"].half()) and head["down"].any()
    assert again("--minutes", "0.05")[0]["steps"] > len(state["losses"])
    assert sorted(fresh_cache.rglob("text-*")) == texts
    again("--tokens", "3000", "--epochs", "1")  # A larger budget writes more.
    assert len(list(fresh_cache.rglob("text-*"))) > len(texts)


def test_a_new_head_takes_over_only_if_it_is_better(capsys, tmp_path, fresh_cache):
    def train(name, *more):
        status, _, err = cli(
            capsys, "finetune", "--model", "matched:dense", "--out", tmp_path / name, *more
        )
        assert status == 0
        return "name it with --head" in err

    def in_use(layer=None):
        return tiny.load("matched:dense").drafts.heads.at(layer).folder

    shipped, weak = in_use(), ("--tokens", 300, "--length", 50, "--epochs", 1)
    assert train("weak", *weak) and in_use() == shipped
    assert tiny.head_of("matched:dense", head=tmp_path / "weak").folder == tmp_path / "weak"
    assert train("deep", *SMALL, "--exit-layer", 2) and train(
        "deep2", *weak, "--seed", 1, "--exit-layer", 2
    )
    assert (in_use(), in_use(layer=2)) == (shipped, tmp_path / "deep")

    tiny.untrained_head(target := tiny.load("matched:dense").target).save(tmp_path / "stored")
    head_search.remember(target.fingerprint, tmp_path / "stored")
    assert in_use() == tmp_path / "stored"  # A head that is stored already keeps its place.
    assert not train("better", *SMALL) and in_use() == tmp_path / "better"


def test_a_users_text_and_the_head_made_of_it_are_private(capsys, folder, tmp_path, fresh_cache):
    (tmp_path / "own.txt").write_text("A secret.")
    args = "finetune", "--model", folder, *SMALL, "--data", tmp_path / "own.txt", "--overwrite"
    for _ in "new", "as an earlier release left them":
        assert cli(capsys, *args)[0] == 0
        holders = [x for x in fresh_cache.glob("*/*") if any(x.rglob("*.safetensors"))]
        assert [x.stat().st_mode & 0o777 for x in holders] == [0o700] * 2
        for holder in holders:
            holder.chmod(0o755)


def test_a_head_that_starts_from_a_private_one_is_private(capsys, folder, tmp_path, fresh_cache):
    (tmp_path / "own.txt").write_text("A secret.")
    args = "finetune", "--model", folder, *SMALL
    cli(capsys, *args, "--data", tmp_path / "own.txt", "--out", tmp_path / "a")
    cli(capsys, *args, "--start-from", tmp_path / "a", "--out", tmp_path / "b")
    assert cli(capsys, *args, "--start-from", tmp_path / "b")[0] == 0
    (head,) = fresh_cache.glob("heads/*/head.json")
    assert head.parent.stat().st_mode & 0o777 == 0o700


def test_the_report_says_how_much_was_learned_and_how_surely(capsys, folder, fresh_cache):
    (report,) = records(cli(capsys, "finetune", "--model", folder, *SMALL)[1])
    assert report["training_tokens"] == 2400 - 100 * report["held_out_texts"]
    low, high = report["top4_by_depth_ci"][0]
    assert low < report["top4_by_depth"][0] < high
    out = cli(capsys, "finetune", "--model", folder, *SMALL[:-1], "--exit-layer", 2)[1]
    assert f"Learned from {report['training_tokens']:,} tokens" in out and "top-1 (95%)" in out
    assert [tiny.load(folder).drafts.heads.at(layer).exit_layer for layer in (1, 2)] == [1, 2]


@pytest.mark.parametrize("name", ["exit1-*", "text-*", "run.json"])
def test_a_truncated_file_is_made_again_or_named(capsys, folder, fresh_cache, name):
    args = "finetune", "--model", folder, *SMALL, "--overwrite"
    cli(capsys, *args)
    path = min(fresh_cache.rglob(name))
    path.write_bytes(path.read_bytes()[:-20])
    status, _, err = cli(capsys, *args)
    if name != "exit1-*":
        assert status == 2 and str(path) in err.splitlines()[-1]
        path.unlink()
        status = cli(capsys, *args)[0]
    assert status == 0


def test_a_full_disk_is_named_and_the_run_goes_on_later(capsys, folder, fresh_cache):
    tiny.model("llama")  # Numba saves the kernels first.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        status, _, err = cli(capsys, "finetune", "--model", folder, *SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2 and "text-00000" in err.splitlines()[-1]
    assert not list(fresh_cache.rglob("*.safetensors"))
    assert cli(capsys, "finetune", "--model", folder, *SMALL)[0] == 0


def test_an_ablation_does_not_become_the_default_head(capsys, folder, fresh_cache):
    assert cli(capsys, "finetune", "--model", folder, "--no-exit-state", "--raw", *SMALL)[0] == 0
    assert tiny.head_of(folder) is None


def test_two_processes_on_loopback(folder, tmp_path, fresh_cache):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
    ]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    command = [
        *launch,
        SCRIPT,
        "--model",
        folder,
        "--device",
        "cpu",
        "--out",
        tmp_path / "head",
        *SMALL,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(records(done.stdout)) == 1
    assert json.loads((tmp_path / "head" / "head.json").read_text())["recipe"]["processes"] == 2
    first, second = (load_file(path)["tokens"] for path in fresh_cache.rglob("text-00000*"))
    assert not torch.equal(first, second)
