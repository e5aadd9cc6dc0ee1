"""The model that `first_run.py` tries, and the ways to load it."""

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from selfspec.analysis.benchmark import built_in_prompts
from selfspec.host.system import TRITON
from selfspec.kernels.gpu.backend import TritonBackend
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading import devices
from selfspec.loading.preparing import Unprepared
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.precision import Precision

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SHAPE = dict(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, num_attention_heads=32,
    vocab_size=49152,
)  # fmt: skip
TINY_SHAPE = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=1, vocab_size=64
)
HYBRIDS = "matched:parallel-mamba2", "matched:interleaved-deltanet"  # The package holds them.


class Subject:
    def __init__(self, model: str | None, scratch: Path, rehearsal: bool) -> None:
        downloaded = isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str)
        if downloaded and not (model or rehearsal):
            model = MODEL
        self.random, self.name, self.rehearsal = not model, model or str(scratch), rehearsal
        self.device = torch.device("cpu" if rehearsal else "cuda")
        self.others = () if rehearsal else HYBRIDS
        # A prompt's and a reply's tokens, and the turns of a timing.
        self.context, self.reply, self.turns = (4, 3, 1) if rehearsal else (200, 128, 5)

    def save_random_weights(self) -> None:
        config = LlamaConfig(
            **TINY_SHAPE if self.rehearsal else SHAPE, max_position_embeddings=8192,
            tie_word_embeddings=True, bos_token_id=None, eos_token_id=None,
        )  # fmt: skip
        torch.manual_seed(0)
        with self.device:
            module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        module.save_pretrained(self.name)
        words = models.WordLevel({str(x): x for x in range(config.vocab_size)}, unk_token="0")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(self.name)

    def load(self, backend: str, quantize: str | None = None, name: str | None = None) -> Pipeline:
        """On "triton", "torch" or "cpu", and checked as any first load is."""
        os.environ[TRITON] = str(int(backend == "triton"))
        device = "cpu" if backend == "cpu" else str(self.device)
        source = Unprepared(name or self.name, device, None, Precision(quantize))
        if not self.rehearsal or backend == "cpu":
            return Pipeline.open(source)
        kind = TritonBackend if backend == "triton" else TorchBackend
        with patch.object(devices, "backend_for", lambda device, dtype, **_: kind(device, dtype)):
            return Pipeline.open(source)

    def prompts(self, pipeline: Pipeline, count: int) -> list[list[int]]:
        if pipeline.target.facts.name != self.name or not self.random:
            entries = built_in_prompts()[:count]
            found = [pipeline.prompts.encode(x.prompt, Options()) for x in entries]
            return [ids[-self.context :] for ids in found] if self.rehearsal else found
        generator = torch.Generator().manual_seed(0)
        shape = count, self.context
        ids: list[Any] = torch.randint(
            pipeline.model.vocabulary, shape, generator=generator
        ).tolist()
        return ids
