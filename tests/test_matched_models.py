"""The four small trained models in checkpoints/, and the script that made them."""

import json
import re
import subprocess
import sys
from itertools import chain, product
from pathlib import Path
from random import Random

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import selfspec
from scripts.matched import studies
from selfspec.host.files import MATCHED, model_location, shipped_folder
from selfspec.options import Options

ROOT = Path(__file__).parents[1]
PROMPT = "Return a new list with the items of the"


@pytest.mark.parametrize("name", MATCHED)
def test_every_draft_is_accepted_at_times_and_gives_transformers_text(name):
    module = AutoModelForCausalLM.from_pretrained(model_location(name), dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(model_location(name))(PROMPT, return_tensors="pt")
    expected = module.generate(**inputs, max_new_tokens=60)[0, inputs.input_ids.shape[1] :]
    decoder = tiny.load(name, defaults=Options(max_new_tokens=60))
    assert decoder.drafts.heads.default
    sampled = decoder.generate(PROMPT, draft="none", temperature=0.8, seed=3).token_ids
    for draft in decoder.drafts.names():
        greedy = decoder.generate(PROMPT, draft=draft, num_draft_tokens=3)
        seeded = decoder.generate(PROMPT, draft=draft, num_draft_tokens=3, temperature=0.8, seed=3)
        assert (greedy.token_ids, seeded.token_ids) == (expected.tolist(), sampled)
        assert greedy.stats.num_accepted_draft_tokens + seeded.stats.num_accepted_draft_tokens


def test_they_are_matched_and_fit_their_space():
    folders = [Path(model_location(name)) for name in MATCHED]
    facts = [json.loads((folder / "training.json").read_text()) for folder in folders]
    sizes = [sum(map(torch.numel, load_file(x / "model.safetensors").values())) for x in folders]
    assert max(sizes) < 1.1 * min(sizes)
    assert len({(x["steps"], x["tokens"], x["corpus_sha256"]) for x in facts}) == 1
    assert len({(folder / "tokenizer.json").read_bytes() for folder in folders}) == 1
    assert sum(x.stat().st_size for x in shipped_folder().rglob("*") if x.is_file()) <= 56e6


def test_compare_takes_them_by_default(capsys):
    args = "compare", "--limit", 1, "-k", 2, "--temperature", 0, "--max-new-tokens", 6, "--json"
    rows = tiny.records(tiny.cli(capsys, *args)[1])
    assert {row["model"] for row in rows if row["head"]} == set(MATCHED)
    assert len({row["layout"] for row in rows}) == 4


def test_a_wrong_name_gets_the_list(capsys):
    status, _, err = tiny.cli(capsys, "generate", "Hi", "--model", "matched:sparse")
    assert status == 2 and "matched:dense" in err


def test_the_script_trains_a_model_and_its_head(tmp_path, fresh_cache):
    sources = sorted((ROOT / "selfspec").rglob("*.py"), key=lambda path: -path.stat().st_size)
    for index, path in enumerate(sources[:50]):
        (tmp_path / f"{index}.txt").write_text(path.read_text("utf-8"), "utf-8")
    command = [sys.executable, ROOT / "scripts/matched/train.py", tmp_path, "--out", tmp_path]
    command += ["--only", "interleaved-mamba2", "--seed", "1"]
    command += ["--steps", "12", "--head-tokens", "600"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    folder = tmp_path / "interleaved-mamba2-seed1"
    assert json.loads((folder / "training.json").read_text())["held_out_perplexity"] < 900
    assert selfspec.load(folder, head=folder / "head").generate("def", max_new_tokens=4).token_ids


def test_the_code_recipe_keeps_texts_that_repeat_and_its_model_is_measured(
    tmp_path, fresh_cache, monkeypatch
):
    """Half of the files say each line four times. The rest are random numbers."""
    random = Random(0)
    for index in range(80):
        lines = [f"name_{random.randrange(10**6)} = {random.random()}\n" for _ in range(60)]
        repeated = "".join(f"kept_{line}" * 4 for line in lines)
        (tmp_path / f"{index}.py").write_text(repeated if index % 2 else "".join(lines))
    command = [sys.executable, ROOT / "scripts/matched/train.py", tmp_path, "--out", tmp_path]
    command += ["--recipe", "code", "--only", "interleaved-mamba2", "--steps", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    folder = tmp_path / "code-interleaved-mamba2"
    prompts = json.loads((folder / "held_out.json").read_text())["prompts"]
    assert prompts and all("kept_" in prompt for prompt in prompts)
    assert json.loads((folder / "config.json").read_text())["mamba_d_state"] == 4
    (results := tmp_path / "results").mkdir()
    monkeypatch.setattr(studies, "RESULTS", results)
    brief = studies.CODE_STUDIES["paper"] | dict(limit=2, drafts="component", k=2)
    monkeypatch.setattr(studies, "CODE_STUDIES", {"paper": brief})
    studies.measure(str(folder), None)
    assert {x["model"] for x in studies.stored("paper", studies.CODE)} == {folder.name}


def test_the_manual_says_what_the_stored_counts_do(capsys):
    studies.report()
    manual = (ROOT / "docs/findings.md").read_text("utf-8")
    assert "\n".join(re.findall("```text\n(.*?)```", manual, re.DOTALL)) == capsys.readouterr().out


@pytest.mark.parametrize("models", studies.SETS.values(), ids=studies.SETS)
def test_a_sets_models_follow_one_recipe_from_three_seeds(models):
    files = [x for x in studies.seeds() if x["model"] in models]
    recipes = {tuple(x["training"][y] for y in ("steps", "tokens", "corpus_sha256")) for x in files}
    assert len(recipes) == 1
    assert {(x["model"], x["seed"]) for x in files} >= set(product(models, range(3)))


def test_every_code_hybrid_needs_its_attention():
    rows = [x for x in studies.stored("paper", studies.CODE) if x["draft"] == "component"]
    assert len({x["layout"] for x in rows}) == 3 and min(x["perplexity_ratio"] for x in rows) >= 3


def test_stored_counts_are_what_the_shipped_model_gives():
    """Another processor may round a near tie the other way."""
    name = "matched:interleaved-deltanet"
    rows = selfspec.compare(name, **studies.STUDIES["paper"])
    stored = studies.stored("paper", [name])[: len(rows)]
    assert [x["draft"] for x in rows] == [x["draft"] for x in stored]
    assert [x["alpha"] for x in rows] == pytest.approx([x["alpha"] for x in stored], abs=0.09)


def test_the_notebook_is_stored_with_its_figures():
    cells = json.loads((ROOT / "scripts/compare_architectures.ipynb").read_text("utf-8"))["cells"]
    outputs = [cell.get("outputs", []) for cell in cells]
    drawn = [
        i for i, own in enumerate(outputs) if any("image/png" in x.get("data", ()) for x in own)
    ]
    assert len(drawn) >= 4 and {cells[i + 1]["cell_type"] for i in drawn} == {"markdown"}
    assert all(x["output_type"] != "error" and x.get("name") != "stderr" for x in chain(*outputs))
