"""On the way to a GPU: which device a model gets, and what goes wrong there. The GPU is a mock."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import converter
import gpu
import kernel_cases
import pytest
import served
import tiny
import torch
import torch.nn.functional as F

import selfspec
from selfspec.blocks.runner import Runner
from selfspec.drafting.recall import Recall
from selfspec.kernels.cpu.backend import CpuBackend
from selfspec.kernels.torch import grouped
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading import audit, devices, opening, placement, prepared
from selfspec.loading.checkpoint import Checkpoint
from selfspec.loading.stored_weights import Place
from selfspec.precision import FULL, Precision

CUDA, TOKENS = torch.device("cuda"), tiny.tokens(4)
WIDE = dict(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


@pytest.fixture
def card(monkeypatch, fresh_cache):
    """A backend that is made for it calls itself "cuda", and keeps its arrays where tests can."""
    card = SimpleNamespace(free=1 << 40, capability=(9, 0), fault=None)
    real = TorchBackend.__init__

    def make(self, device, dtype):
        real(self, gpu.DEVICE, dtype)
        self.device = str(device)

    def try_a_kernel(_):
        if card.fault:
            raise card.fault

    monkeypatch.delenv("SELFSPEC_TRITON", raising=False)
    monkeypatch.setattr(opening, "may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "_try_a_kernel", try_a_kernel)
    monkeypatch.setattr(TorchBackend, "__init__", make)
    monkeypatch.setattr(TorchBackend, "free_bytes", lambda _: card.free)
    cuda = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 2, current_device=lambda: 1,
        get_device_capability=lambda _: card.capability,
    )  # fmt: skip
    monkeypatch.setattr(devices, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    return card


@pytest.fixture
def triton(card, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("SELFSPEC_TRITON", "1")
    return card


def load(name, device="auto", precision=FULL):
    return opening.open_checkpoint(name, device, precision=precision).load().model


def kind(name, device="auto", precision=FULL):
    return load(name, device, precision).backend.kind


def test_torch_is_the_default_on_a_gpu_and_nothing_is_prepared_for_it(card, folder):
    assert kind(folder) == "cuda" and not prepared.find(folder)
    assert load(folder).backend.device == "cuda:1"  # The current one, for every thread.


def test_a_variable_turns_our_kernels_on(triton, folder):
    assert kind(folder) == "cuda in Triton" and kind(folder, "cpu") == "cpu"
    triton.capability = 7, 5
    with pytest.raises(selfspec.SelfspecError, match="capability 8.0 or later"):
        load(folder)


def test_auto_passes_over_a_gpu_that_torch_has_no_code_for(card, folder, caplog):
    card.fault = RuntimeError("CUDA error: no kernel image is available for execution\nMore")
    assert kind(folder) == "cpu"
    assert caplog.text.count("Running on the CPU, because") == 1 and "no kernel" in caplog.text
    with pytest.raises(selfspec.SelfspecError, match="cannot run on the GPU .*no kernel image"):
        load(folder, "cuda")


def test_auto_passes_over_a_gpu_that_is_too_small(card, folder, caplog):
    card.free = placement.SPARE + 4 * tiny.build("llama").num_parameters()
    assert kind(folder) == "cuda"
    card.free -= 1
    assert (kind(folder, "cuda"), kind(folder)) == ("cuda", "cpu")
    assert "needs 1.1 GB on the GPU, which has 1.1 GB free" in caplog.text


def test_auto_takes_the_cpu_if_the_gpu_fills_up_after_all(card, folder, monkeypatch, caplog):
    monkeypatch.setattr(TorchBackend, "_pack", fail(NO_MEMORY))
    assert kind(folder) == "cpu" and "does not fit in the memory of cuda:1" in caplog.text
    with pytest.raises(selfspec.SelfspecError, match="does not fit"):
        load(folder, "cuda")


def test_finetune_passes_over_a_small_gpu_too(card, folder, tmp_path, capsys):
    card.free = 1
    flags = "--model", folder, "--minutes", 0.03, "--out", tmp_path / "head"
    status, _, err = tiny.cli(capsys, "finetune", *flags)
    assert status == 0 and "Running on the CPU, because the model needs" in err, err


def test_unrounded_weights_are_checked_before_the_rounded_ones_take_their_room(fresh_cache, folder):
    with (
        patch.object(audit.Audit, "check", side_effect=ZeroDivisionError),
        patch.object(CpuBackend, "_round") as rounding,
        pytest.raises(ZeroDivisionError),
    ):
        load(folder, "cpu", Precision("int4"))
    assert not rounding.called


def test_check_allows_for_bf16_beside_a_cache_in_fp16(torch_backend, fresh_cache, tmp_path, capsys):
    tiny.build("llama").bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--kv-cache-dtype", "fp16", "--draft", "lookup"
    status, out, _ = tiny.cli(capsys, "check", "Hello", *flags)
    assert status == 0, out


def test_a_gpu_with_no_bf16_computes_in_fp32(card, tmp_path, caplog):
    tiny.build("llama").bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert load(tmp_path).backend.precision == "bfloat16"
    card.capability = 7, 5
    assert load(tmp_path).backend.precision == "float32" and "no bf16" in caplog.text


def test_a_cache_in_fp16_runs_on_the_gpu(card, folder):
    model = load(folder, precision=Precision(kv_cache_dtype="fp16"))
    caches = [x for name, x in Runner(model).prefill(TOKENS).memory.items() if "keys" in name]
    assert model.backend.kind == "cuda" and {x.dtype for x in caches} == {torch.float16}
    error = (tiny.logits(model, TOKENS) - tiny.logits(load(folder), TOKENS)).abs().max()
    assert 0 < error < 0.02


def test_a_value_beyond_fp16_becomes_the_largest_that_fits():
    data = kernel_cases.run("a cache in fp16", TorchBackend, gpu.DEVICE)
    assert max(float(x.abs().max()) for x in data.batch[0].memory.values()) == 65504


def test_integers_need_our_own_kernels(card, folder):
    assert kind(folder, precision=Precision("int8")) == "cpu"
    with pytest.raises(selfspec.SelfspecError, match="needs the CPU, or .* SELFSPEC_TRITON=1"):
        opening.open_checkpoint(folder, "cuda", precision=Precision("int8"))
    with pytest.raises(selfspec.SelfspecError, match="needs the CPU, or .* SELFSPEC_TRITON=1"):
        selfspec.load(folder, draft="low-bit")


def test_a_model_that_fits_only_once_it_is_quantised_takes_the_gpu(triton, folder):
    triton.free = placement.SPARE + 2 * tiny.build("llama").num_parameters()
    ours, cpus = (load(folder, x, Precision("int8", "fp16")) for x in ("auto", "cpu"))
    assert ours.backend.kind == "cuda in Triton" and kind(folder) == "cpu"
    torch.testing.assert_close(*(tiny.logits(x, TOKENS) for x in (ours, cpus)), atol=0.1, rtol=0)


def test_a_gguf_file_keeps_its_size(triton, tmp_path):
    module = tiny.build("llama", **WIDE)
    path = converter.write(tmp_path / "model.gguf", module, "Q4_K Q6_K Q8_0")
    triton.free = placement.SPARE + os.path.getsize(path)
    ours, cpus = load(path), load(path, "cpu")
    assert ours.backend.kind == "cuda in Triton" and ours.bits < 1.03 * cpus.bits < 8
    found, expected = (tiny.logits(x, TOKENS) for x in (ours, cpus))
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_for_torch_a_gguf_file_is_widened_a_matrix_at_a_time(card, tmp_path):
    path = converter.write(tmp_path / "model.gguf", tiny.build("llama", **WIDE), "Q4_K")
    load(path)  # Its check reads the matrices too.
    events, real = [], Place.dequantized

    def read(place, *rows):
        events.append("" if rows else "r")  # A fingerprint reads a few rows.
        return real(place, *rows)

    with (
        patch.object(Place, "dequantized", read),
        patch.object(
            TorchBackend, "_pack", lambda *x, f=TorchBackend._pack: events.append(" ") or f(*x)
        ),
    ):
        assert kind(path) == "cuda"
    assert max(map(len, "".join(events).split())) == 3  # Queries, keys and values.


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_a_doubtful_check_loads_its_second_model_into_main_memory(
    card, folder, monkeypatch, device_map
):
    maps, real = [], Checkpoint.module
    monkeypatch.setattr(
        Checkpoint, "module", lambda x, device_map=None: maps.append(device_map) or real(x)
    )
    monkeypatch.setattr(audit, "FULL_PRECISION", 0)
    monkeypatch.setattr(audit, "MARGIN", 100)
    opening.open_checkpoint(folder, device_map=device_map).load()
    assert maps == [device_map, None]


def test_blocks_that_torch_has_cached_are_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 450)
    assert TorchBackend(CUDA).free_bytes() == 350


def fail(error):
    def raising(*_, **__):
        raise error

    return raising


@pytest.mark.parametrize(
    "error", [NO_MEMORY, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_command_that_runs_out_of_a_gpus_memory_says_so(capsys, folder, monkeypatch, error):
    tiny.load(folder)
    monkeypatch.setattr(Runner, "run", fail(error))
    status, out, err = tiny.cli(capsys, "generate", "Hi", "--model", folder)
    assert (status, out) == (2, "") and "error: out of memory" in err.splitlines()[-1]


def test_so_does_the_server_and_it_logs_no_traceback(caplog):
    with served.serving() as server:
        with patch.object(Runner, "run", fail(NO_MEMORY)), pytest.raises(Exception, match="503"):
            server.complete("Hi")
        assert server.complete("Hi", max_tokens=2).usage.completion_tokens == 2
    assert not any(x.exc_info for x in caplog.records)


def test_a_whole_reply_is_not_lost_for_want_of_memory_to_learn_from_it(monkeypatch):
    monkeypatch.setattr(Recall, "observe", fail(NO_MEMORY))
    assert len(tiny.pipeline().generate(TOKENS, draft="lookup", max_new_tokens=1).token_ids) == 1


@pytest.mark.parametrize("way", ["kernel", "gathered", "loop"])
@pytest.mark.parametrize("inner", [24, 21])
def test_experts_of_any_width_multiply_in_each_way(monkeypatch, way, inner):
    """torch's kernel refuses rows that are not aligned, on a CPU as on a GPU."""
    monkeypatch.setattr(grouped, "_never_waits", lambda _: way == "kernel")
    monkeypatch.setattr(grouped, "MOST_GATHERED", 0 if way == "loop" else 1 << 30)
    module = tiny.build("qwen3_moe", moe_intermediate_size=inner, num_hidden_layers=1)
    model, waits = tiny.ours(module, "torch"), []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: waits.append(x) or x.numpy().tolist())
    with patch.object(F, "grouped_mm", wraps=F.grouped_mm) as kernel:
        found, waited = tiny.logits(model, TOKENS), bool(waits)
    torch.testing.assert_close(found, tiny.logits(tiny.ours(module), TOKENS), atol=1e-4, rtol=0)
    assert (kernel.called, waited) == (way == "kernel", way == "loop")
