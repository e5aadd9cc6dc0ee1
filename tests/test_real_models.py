"""Downloaded checkpoints. The large ones and the hybrids run only on request: pytest -m published"""

from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import selfspec
from selfspec import dropin
from selfspec.analysis.comparison.running import divergence
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.host.files import shipped_folder
from selfspec.loading.reference import our_logits
from selfspec.options import Options

PUBLISHED = [
    "tiiuae/Falcon-H1-0.5B-Base",
    "Qwen/Qwen3.5-0.8B-Base",
    "ibm-granite/granite-4.0-h-350m",
]


@pytest.mark.parametrize(
    "name",
    [
        tiny.SMOL,
        "openai-community/gpt2",
        *(pytest.param(name, marks=pytest.mark.published) for name in PUBLISHED),
    ],
)
def test_logits_and_greedy_text_are_transformers(name):
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(name)(
        "The tide comes in twice a day because", return_tensors="pt"
    )
    expected = module.generate(**inputs, max_new_tokens=24, do_sample=False)
    assert torch.equal(
        module.generate(
            **inputs, max_new_tokens=24, do_sample=False, custom_generate=selfspec.speculate
        ),
        expected,
    )
    pipeline = dropin.pipeline_for(module)
    # Sampling sees log-probabilities. GPT-2's logits lie near -100, and fp32 rounding moves a whole
    # row of them by over 1e-3, in transformers too; so the oracle runs in fp64.
    with torch.no_grad():
        torch.testing.assert_close(
            our_logits(pipeline.model, expected[0].tolist()).double().log_softmax(-1),
            module.double()(expected).logits[0].double().log_softmax(-1),
            atol=5e-4,
            rtol=0,
        )
    if name == tiny.SMOL:  # Loaded as fp32, it packs back to bf16 and still finds its head.
        assert pipeline.drafts.heads.default and pipeline.model.lm_head.matrix.packed.itemsize == 2


@pytest.mark.published
@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-3.3-2b-instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_larger_models_pass_the_check(capsys, name):
    command = "check", "Why is the sky blue?", "--max-new-tokens", 16, "--draft", "auto"
    status, output, _ = tiny.cli(capsys, *command, "--model", name)
    assert status == 0 and "ok     logits against transformers" in output


@pytest.mark.parametrize("sampling", [dict(temperature=0), dict(temperature=0.7, seed=1)])
def test_the_shipped_head_drafts_well_and_changes_nothing(smol, sampling):
    prompt, options = "How do bees make honey?", dict(sampling, max_new_tokens=48)
    plain = smol.generate(prompt, draft="none", **options)
    drafted = smol.generate(prompt, draft="early-exit", num_draft_tokens=2, **options)
    assert drafted.token_ids == smol.generate(prompt, **options).token_ids == plain.token_ids
    assert drafted.stats.mean_acceptance_length > 1.3


def test_the_head_keeps_its_agreement_far_beyond_its_training_length(smol):
    length = HeadFile.open(shipped_folder() / "SmolLM2-135M-Instruct").recipe["length"]
    licence = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split())
    filler, question = smol.prompts.tokenize(licence) * 2, smol.prompts.encode("Describe bees.")
    reply = smol.generate(question, temperature=0.7, seed=1, max_new_tokens=100).token_ids
    agreement = []
    for times in 1, 4, 8:
        prompt = filler[: times * length - len(question) - len(reply)] + question
        found = divergence(smol.drafts.choose(Options(draft="early-exit")), prompt, reply)
        agreement.append(found["top1_agreement"][0] / found["top1_agreement"][1])
    assert agreement[0] > 0.3 and min(agreement) > 0.75 * agreement[0]


@pytest.mark.parametrize(("size", "parameters"), [("135M", 134_515_008), ("360M", 361_821_120)])
def test_shipped_heads_open_and_are_small(size, parameters):
    head = HeadFile.open(shipped_folder() / f"SmolLM2-{size}-Instruct")
    assert sum(x.size for x in head.tensors.values()) <= 0.04 * parameters
