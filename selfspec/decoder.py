"""Text in, text out: the library's public face."""

from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from selfspec.engine.results import Chunk, Result
from selfspec.loading.opening import open_model
from selfspec.options import DEFAULT_MODEL, Options, check_number
from selfspec.pipeline import Pipeline
from selfspec.precision import Precision
from selfspec.text.prompts import Prompt


class Decoder:
    """Made by `load`. Any number of threads may use one, and their requests run as a batch."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continues text, chat messages or token ids. The options are those of the command."""
        return self._pipeline.generate(prompt, **options)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk]:
        """As `generate`, a token at a time. Bad input raises here, before the first chunk."""
        return self._pipeline.stream(prompt, **options)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """What `generate` gives for each prompt, in order. Up to `batch_size` run together."""
        return self._pipeline.generate_batch(prompts, **options)


def load(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    head: str | Path | None = None,
    device: str = "auto",
    device_map: Any = None,
    threads: int | None = None,
    quantize: str | None = None,
    kv_cache_dtype: str = "auto",
    **options: Any,
) -> Decoder:
    """Loads a model given by Hub name, folder or GGUF file, or one that transformers has loaded.

    `head` is a folder, a Hub id or "none"; by default one that fits is found. A loaded model
    runs where it is. Any `options` become the defaults of the decoder's methods.

    `quantize` ("int8" or "int4") and `kv_cache_dtype` ("fp16") save memory, and change the output.
    """
    defaults = Options().but(**options)
    check_number("threads", threads, 1, whole=True)
    source = open_model(model, device, device_map, Precision(quantize, kv_cache_dtype))
    return Decoder(Pipeline.open(source, defaults, head, threads, tokenizer))
