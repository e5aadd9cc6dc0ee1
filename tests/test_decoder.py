import gc
import pickle
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

import selfspec
from selfspec.blocks.attention import Attention
from selfspec.blocks.runner import Runner
from selfspec.blocks.state import State
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading.checkpoint import Checkpoint
from selfspec.loading.module_weights import ModuleWeights
from selfspec.loading.opening import open_checkpoint
from selfspec.pipeline import Pipeline

DRAFTS = [
    dict(draft="auto"), dict(draft="lookup"), dict(draft="early-exit"), dict(draft="layer-skip"),
    dict(draft="auto", num_draft_tokens=4), dict(draft="lookup", num_draft_tokens=7),
    dict(draft="early-exit", num_draft_tokens=2),
    dict(draft="layer-skip", skip="1:mlp,2:attention", num_draft_tokens=2),
]  # fmt: skip
SEEDED = dict(temperature=0.6, top_p=0.95, seed=5)


def ids(decoder, prompt="Hello there", **options):
    return decoder.generate(prompt, **{"max_new_tokens": 40} | options).token_ids


@pytest.mark.parametrize(
    "sampling", [dict(repetition_penalty=1.2), SEEDED], ids=["greedy", "seeded"]
)
@pytest.mark.parametrize("family", ["llama", "gpt2", *tiny.HYBRIDS])
def test_every_drafter_gives_plains_500_tokens(family, sampling):
    decoder = tiny.decoder(family, head=True)
    decoder._pipeline.costs.fixed = True  # By the clock, so small a model would hardly draft.
    plain = ids(decoder, draft="none", max_new_tokens=500, **sampling)
    assert len(plain) == 500
    for draft in DRAFTS + [dict(draft="component", num_draft_tokens=3)] * (family in tiny.HYBRIDS):
        result = decoder.generate("Hello there", max_new_tokens=500, **draft, **sampling)
        assert result.token_ids == plain, draft
        assert result.stats.num_draft_tokens > 0, draft


@pytest.mark.parametrize("family", ["llama", *tiny.HYBRIDS])
@pytest.mark.parametrize("layer", [1, 2, 3])
def test_every_exit_layer(family, layer):
    decoder = tiny.decoder(family)
    assert ids(decoder, draft="early-exit", exit_layer=layer, num_draft_tokens=3) == ids(
        decoder, draft="none"
    )


def test_verification_reuses_the_drafts_work_below_the_cut(monkeypatch):
    decoder, rows, unseen = tiny.decoder(), [], Runner._unseen

    def counting(self, trees):
        batch = unseen(self, trees)
        assert self.lower == self.model.below(2)
        rows.extend(those.count for those in batch)
        return batch

    monkeypatch.setattr(Runner, "_unseen", counting)
    stats = decoder.generate(
        [7], draft="layer-skip", skip="2", num_draft_tokens=3, max_new_tokens=30
    ).stats
    assert sum(rows) == 1 + stats.num_spec_steps + stats.num_draft_tokens


def test_seeds():
    decoder = tiny.pipeline(head=True)
    assert ids(decoder, temperature=1, seed=1) != ids(decoder, temperature=1, seed=2)
    assert ids(decoder, temperature=1) != ids(decoder, temperature=1)
    runs = []
    for row in 0.01, 1:  # What the clock has taught must not matter.
        for rows in [1, 8] * 50:
            decoder.costs.saw(None, [rows], [100], 0.03 * (1 + row * rows))
        runs.append(ids(decoder, temperature=0.5, seed=1, rule="rejection", max_new_tokens=200))
    assert runs[0] == runs[1]


def test_defaults_come_from_the_checkpoint():
    module = tiny.build("llama")
    greedy = ids(selfspec.load(module, tiny.tokenizer()))
    module.generation_config.update(do_sample=True, temperature=2.0, eos_token_id=[greedy[3], 258])
    decoder = tiny.load(module, tokenizer=tiny.tokenizer())
    assert decoder.sampling(decoder.defaults).top_k == 0
    assert (
        ids(decoder, seed=1) == ids(decoder, seed=1, temperature=2) != ids(decoder, temperature=0)
    )
    result = decoder.generate("Hello there", temperature=0)
    assert (result.token_ids, result.finish_reason) == (
        greedy[: greedy.index(greedy[3]) + 1],
        "stop",
    )


def test_logprobs_are_the_targets():
    module, prompt = tiny.build("llama"), tiny.tokens(9)
    result = tiny.decoder().generate(prompt, max_new_tokens=20, logprobs=True, **SEEDED)
    logits = module(torch.tensor([prompt + result.token_ids])).logits[0, 8:-1]
    expected = logits.log_softmax(-1)[range(20), result.token_ids]
    assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_abandoned_stream_or_an_exception_leaves_no_trace(family, monkeypatch):
    decoder, prompt = tiny.decoder(family, head=True), tiny.tokens(30)
    cold = ids(decoder, prompt)
    held = decoder.stream(prompt, num_draft_tokens=4)
    for count in range(1, 7):
        stream = decoder.stream(prompt, num_draft_tokens=4)
        taken = [next(stream).token_ids[0] for _ in range(count)]
        stream.close()
        assert next(held).token_ids == (taken[-1],)
        assert taken + ids(decoder, prompt + taken, max_new_tokens=40 - count) == cold

    commit = Runner.commit
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "commit", lambda *args: (commit(*args), 1 / 0))
        ids(decoder, prompt)
    assert ids(decoder, prompt) == cold


def test_running_out_of_memory_while_the_cache_grows_leaves_no_trace(monkeypatch):
    decoder = tiny.pipeline()
    cold, last = ids(decoder, tiny.tokens(30)), decoder.model.route[-2].block
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        assert isinstance(last, Attention)
        patch.setattr(last, "cache", lambda _: 1 / 0)
        ids(decoder, tiny.tokens(900))
    assert ids(decoder, tiny.tokens(30)) == cold


def test_the_torch_backend_keeps_one_copy_of_a_model_that_we_loaded(
    folder, torch_backend, monkeypatch
):
    copied, alive, release = [], [], ModuleWeights.release

    def watching(self, name):
        copied.append(weakref.ref(self.tensors[name].untyped_storage()))
        alive.append(sum(weight() is not None for weight in copied))
        release(self, name)

    monkeypatch.setattr(ModuleWeights, "release", watching)
    monkeypatch.setattr(Checkpoint, "module", lambda *_, **__: tiny.build("llama"))
    open_checkpoint(folder, device_map={"": "cpu"}).load()
    assert (len(copied), max(alive)) == (4 * 5, 3)  # In each layer: q, k and v, then gate and up.


def test_threads_share_a_decoder():
    decoder, prompts = tiny.decoder("falcon_h1", head=True), [f"Prompt {n}" for n in range(8)]
    expected = [ids(decoder, prompt, draft="none") for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: ids(decoder, prompt), prompts)) == expected


def test_a_forked_process_gives_the_same_text(folder):
    code = f"""
import multiprocessing, threading, torch
from selfspec.loading.opening import open_model
from selfspec.pipeline import Pipeline
decoder = Pipeline.open(open_model({folder!r}))
def reply(prompt):
    torch.ones(1000, 1000).exp()
    return decoder.generate(prompt, max_new_tokens=9).token_ids
expected = [reply("a"), reply("b")]
holder = threading.Thread(target=decoder.model.lock.__enter__)
holder.start(), holder.join()
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(reply, "ab").get(60) == expected
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_pickling_is_refused_at_once():
    with pytest.raises(selfspec.SelfspecError, match="spawn"):
        pickle.dumps(tiny.decoder().generate)


def test_inference_mode_may_come_and_go():
    module = tiny.build("llama")
    with torch.inference_mode():
        decoder = selfspec.load(module, tiny.tokenizer())
        inside = ids(decoder)
    assert ids(decoder) == inside


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_torch_backend_generates_on_one_device_or_several(family, monkeypatch):
    expected = ids(tiny.decoder(family), draft="none")
    backends, module = [TorchBackend(torch.device("cpu")) for _ in range(2)], tiny.build(family)
    for late in (), ("model.layers.2", "model.layers.3", "model.norm", "lm_head"):
        monkeypatch.setattr(
            ModuleWeights, "backend", lambda _, name, late=late: backends[name.startswith(late)]
        )
        target = tiny.load(module).target
        decoder = Pipeline(target, tiny.tokenizer(), head=tiny.untrained_head(target))
        assert ids(decoder) == ids(decoder, draft="layer-skip", num_draft_tokens=2) == expected


def test_memory_is_flat_over_200_generations():
    decoder, sizes = tiny.decoder(head=True), []
    decoder._pipeline.engine.store.most_bytes = 50_000  # So that recall's is full from the start.
    tracemalloc.start()
    for turn in range(220):
        ids(decoder, f"Prompt {turn}", max_new_tokens=4, temperature=1, seed=turn)
        if turn in (19, 219):
            gc.collect()
            states = sum(type(x) is State for x in gc.get_objects())
            sizes.append((tracemalloc.get_traced_memory()[0], states))
    tracemalloc.stop()
    assert sizes[1][0] - sizes[0][0] < 100_000
    assert sizes[1][1] - sizes[0][1] == 0


def test_the_library_is_silent_and_changes_no_settings(folder):
    code = f"""
import os, torch, transformers, numpy
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
torch.set_num_threads(1)
log = transformers.utils.logging
def settings():
    return (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(),
            numpy.geterr(), log.get_verbosity(), log.is_progress_bar_enabled(), dict(os.environ))
before = settings()
import selfspec
selfspec.load({folder!r}, threads=2).generate("Hi", max_new_tokens=5, temperature=1)
assert settings() == before
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_layerskip_checkpoint_exits_early_without_a_head():
    module = tiny.build("llama")
    module.config.name_or_path = "facebook/layerskip-llama3.2-1B"
    pipeline = tiny.load(module)
    assert pipeline.drafts.choose(pipeline.defaults).spec.exit_layer == 1


def test_stop_strings_may_come_from_an_iterator():
    decoder = tiny.decoder()
    whole = decoder.generate("a", max_new_tokens=60).text
    stop = next(x for x in whole[3:] if x.isascii())
    cut = whole.partition(stop)[0]
    assert decoder.generate("a", max_new_tokens=60, stop=iter([stop])).text == cut
    results = decoder.generate_batch(["a", "a"], max_new_tokens=60, stop=iter([stop]))
    assert [x.text for x in results] == [cut, cut]
    loaded = selfspec.load(tiny.build("llama"), tiny.tokenizer(), stop=(x for x in [stop]))
    assert [loaded.generate("a", max_new_tokens=60).text for _ in "12"] == [cut, cut]
