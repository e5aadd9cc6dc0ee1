"""When the weights get a rounded copy."""

import logging

import numpy as np
import pytest
import tiny

import selfspec
from selfspec.blocks import rounded_copy
from selfspec.drafting import copies
from selfspec.host import system
from selfspec.kernels.quantized import FORMATS
from selfspec.loading.opening import open_model
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.precision import Precision


@pytest.fixture
def any_size(monkeypatch, caplog):
    monkeypatch.setattr(copies, "LEAST_BYTES", 0)
    caplog.set_level(logging.INFO, "selfspec")


FULL = [
    {"memory.max": "1000"},
    {"memory.max": f"{2**40}", "memory.stat": f"anon {2**40}\nfile 0"},  # Other processes fill it.
    {"memory/memory.limit_in_bytes": f"{2**40}", "memory/memory.stat": f"total_rss {2**40}"},
]


@pytest.fixture(params=FULL)
def full_container(monkeypatch, tmp_path, request):
    (tmp_path / "memory").mkdir()
    for name, text in request.param.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "CGROUP", tmp_path)


def bits(pipeline, **options):
    draft = pipeline.drafts.choose(Options(**options))
    return FORMATS[draft.drafters[0].lm_head.matrix.format - 1].bits if draft.spec.ladder else None


def with_huge_gains(quantize=None):
    module = tiny.build("gpt2")
    module.transformer.ln_f.weight.data[::32] = 30
    return open_model(module, precision=Precision(quantize)).load()


def test_a_few_huge_gains_in_the_final_norm_do_not_spoil_its_lm_head(monkeypatch):
    model = with_huge_gains().model
    x = np.random.default_rng(0).standard_normal((8, model.width), np.float32) * model.norm.weight

    def error():
        scores = rounded_copy.RoundedCopy(model, 4).lm_head.scores(x)
        return np.linalg.norm(scores - model.lm_head.scores(x))

    stretched = error()
    monkeypatch.setattr(rounded_copy, "OUTLIER", np.inf)
    assert stretched < 0.7 * error()


def test_only_a_copied_lm_head_with_huge_gains_is_stretched():
    even, small = tiny.target("gpt2").model, with_huge_gains("int4").model
    assert rounded_copy.RoundedCopy(even, 4).lm_head.stretch is None
    assert rounded_copy.RoundedCopy(small, 8).lm_head is small.lm_head


def test_a_stretched_lm_head_guesses_well_and_changes_nothing():
    pipeline = Pipeline(with_huge_gains(), head="none")
    settings = dict(prompt=tiny.tokens(8), max_new_tokens=48, temperature=4, seed=0)
    guessed = pipeline.generate(draft="low-bit", num_draft_tokens=2, **settings)
    assert pipeline.drafts.choose(Options(draft="low-bit")).drafter.lm_head.stretch is not None
    assert guessed.token_ids == pipeline.generate(draft="none", **settings).token_ids
    assert guessed.stats.mean_acceptance_length > 2


def test_auto_makes_one_and_says_so_once(folder, any_size, caplog):
    pipeline = tiny.load(folder)
    assert (bits(pipeline), bits(pipeline, draft_bits=8)) == (4, 8)
    assert caplog.text.count("(under 1 MB); --draft-bits none goes without") == 1
    for options in dict(draft_bits="none"), dict(draft="layer-skip"), dict(num_draft_tokens=2):
        assert not bits(pipeline, **options)


def test_a_small_model_gets_one_only_when_asked(folder):
    assert (bits(tiny.load(folder)), bits(tiny.load(folder), draft="low-bit")) == (None, 4)


def test_so_does_a_model_in_memory(any_size):
    assert (bits(tiny.pipeline()), bits(tiny.pipeline(), draft_bits="auto")) == (None, 4)


def test_a_containers_limit_counts(folder, any_size, full_container, caplog):
    pipeline = tiny.load(folder)
    assert not bits(pipeline) and "Memory is short" in caplog.text
    assert "low-bit" not in pipeline.drafts.names()  # So `check` does not ask for it.
    with pytest.raises(selfspec.SelfspecError, match="no room in memory for a copy"):
        bits(pipeline, draft="low-bit")


def test_its_stated_size_is_true_and_about_a_third(smol):
    copy, model = smol.drafts.copies.choose(Options()), smol.model
    held = copy.lm_head.matrix.packed.nbytes + sum(x.block.bytes for x in copy.route(model.route))
    assert held == copy.whole_bytes < 0.35 * model.bytes(model.route)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(draft_bits=3), "draft-bits is 3; choose from auto, 4, 8, none"),
        (dict(draft="low-bit", draft_bits="none"), "needs a rounded copy"),
        (dict(draft="low-bit", exit_layer=9), "exit layer 9 is out of range"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(selfspec.SelfspecError, match=message):
        tiny.decoder().generate("Hi", **options)


def test_an_8_bit_target_gets_one_only_if_it_has_no_head(tmp_path, any_size):
    model = tiny.save(tmp_path, hidden_size=64, intermediate_size=128, head_dim=16)
    target = open_model(model, "cpu", precision=Precision("int8")).load()
    assert bits(Pipeline(target, head="none")) == 4
    assert not bits(Pipeline(target, head=tiny.untrained_head(target)))
