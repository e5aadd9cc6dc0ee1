"""The engines behind one interface. Each imports its library late, so as to pay for no other."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any


@dataclass(frozen=True)
class Terms:
    """What every engine is given."""

    model: str
    threads: int
    context: int  # The longest text, reply included.
    ends: frozenset[int]
    folder: Path

    def gguf(self, weights: str) -> Path:
        return self.folder / f"{weights}.gguf"


@dataclass
class Reply:
    token_ids: list[int]
    decoded: int  # How many of them came after the first pass.
    prefill_seconds: float  # Up to the first token.
    decode_seconds: float  # From it to the last.
    peak_mib: float = 0.0


class Engine(ABC):
    @abstractmethod
    def reply(self, prompt: list[int], most: int, **settings: Any) -> Reply:
        """Decodes greedily."""

    def replies(self, prompts: list[list[int]], most: int, **settings: Any) -> list[list[int]]:
        return [self.reply(prompt, most, **settings).token_ids for prompt in prompts]

    def forget(self) -> None:  # noqa: B027
        """Makes the next reply read its whole prompt."""


class Selfspec(Engine):
    def __init__(self, terms: Terms, head: str | None = None) -> None:
        from selfspec.drafting.recalled.library import EMPTY
        from selfspec.loading.opening import open_checkpoint
        from selfspec.options import Options
        from selfspec.pipeline import Pipeline

        source = open_checkpoint(terms.model, "cpu")
        greedy = Options(temperature=0, repetition_penalty=1)
        self.pipeline = Pipeline.open(source, greedy, head, terms.threads)
        self.pipeline.library = EMPTY  # Recall starts each reply knowing nothing.

    def reply(self, prompt: list[int], most: int, **settings: Any) -> Reply:
        self.pipeline.engine.store.clear()
        chunks = self.pipeline.stream(prompt, max_new_tokens=most, **settings)
        return _timed(token for chunk in chunks for token in chunk.token_ids)

    def replies(self, prompts: list[list[int]], most: int, **settings: Any) -> list[list[int]]:
        results = self.pipeline.generate_batch(prompts, max_new_tokens=most, **settings)
        return [result.token_ids for result in results]

    def forget(self) -> None:
        self.pipeline.engine.forget()


class Transformers(Engine):
    def __init__(
        self, terms: Terms, dtype: str, assistant: str | None = None, **quantized: str
    ) -> None:
        from selfspec.loading.checkpoint import Checkpoint

        self.module = (
            _quantized(dtype, **quantized) if quantized else Checkpoint(terms.model).module(dtype)
        )
        self.settings: dict[str, Any] = {"min_new_tokens": 0, "repetition_penalty": 1.0}
        self.settings["eos_token_id"] = sorted(terms.ends) or None
        if assistant:
            self.settings["assistant_model"] = Checkpoint(assistant).module(dtype)

    def reply(self, prompt: list[int], most: int, **settings: Any) -> Reply:
        from selfspec.analysis.baseline import time_generate

        result = time_generate(self.module, prompt, most, **self.settings, **settings)
        s = result.stats
        return Reply(result.token_ids, s.num_decoded_tokens, s.prefill_seconds, s.decode_seconds)


class LlamaCpp(Engine):
    def __init__(
        self, terms: Terms, flash: bool, weights: str | None = None, draft_model: str | None = None,
        **settings: Any,
    ) -> None:  # fmt: skip
        """Without `weights`, the model is a GGUF file."""
        from llama_loop import Context, Loop

        from selfspec.loading.gguf.location import locate

        def context(path: str | Path) -> Context:
            file = locate(str(path))
            return Context(file, terms.threads, terms.context, flash, **settings)

        target = context(terms.gguf(weights) if weights else terms.model)
        self.loop = Loop(target, context(draft_model) if draft_model else None)
        self.ends = terms.ends

    def reply(self, prompt: list[int], most: int, **settings: Any) -> Reply:
        return _timed(self.loop.tokens(prompt, most, self.ends, **settings))

    def forget(self) -> None:
        self.loop.forget()


class LlamaCppBatch(Engine):
    def __init__(self, terms: Terms, weights: str, **settings: Any) -> None:
        from llama_batch import Batch

        self.batch = Batch(terms.gguf(weights), terms.threads, terms.context, **settings)
        self.ends = terms.ends

    def reply(self, prompt: list[int], most: int, **settings: Any) -> Reply:
        return _timed(self.replies([prompt], most)[0])

    def replies(self, prompts: list[list[int]], most: int, **settings: Any) -> list[list[int]]:
        return self.batch.replies(prompts, most, self.ends)


ENGINES: dict[str, Any] = {
    "selfspec": Selfspec,
    "transformers": Transformers,
    "llama.cpp": LlamaCpp,
}


def _quantized(dtype: str, original: str, quantizer: str) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

    config = {
        "torchao int8": TorchAoConfig(Int8WeightOnlyConfig()),
        "bitsandbytes int8": BitsAndBytesConfig(load_in_8bit=True),
        "bitsandbytes nf4": BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        ),
    }[quantizer]
    return AutoModelForCausalLM.from_pretrained(
        original, dtype=dtype, quantization_config=config, device_map="cpu", use_safetensors=True
    )


def _timed(tokens: Iterable[int]) -> Reply:
    began = perf_counter()
    ids, times = zip(*((token, perf_counter()) for token in tokens), strict=True)
    return Reply(list(ids), len(ids) - 1, times[0] - began, times[-1] - times[0])
