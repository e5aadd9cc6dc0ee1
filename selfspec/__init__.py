"""Exact self-speculative decoding for Hugging Face language models.

The names below are the public interface. They load on first use, so `--help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selfspec.errors import SelfspecError

if TYPE_CHECKING:
    from selfspec.analysis.comparison.study import compare
    from selfspec.decoder import Decoder, load
    from selfspec.dropin import speculate
    from selfspec.engine.results import Chunk, Result
    from selfspec.engine.stats import Stats

__all__ = ["Chunk", "Decoder", "Result", "SelfspecError", "Stats", "compare", "load", "speculate"]

_HOMES = {
    "Chunk": "engine.results",
    "Decoder": "decoder",
    "Result": "engine.results",
    "Stats": "engine.stats",
    "compare": "analysis.comparison.study",
    "load": "decoder",
    "speculate": "dropin",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'selfspec' has no attribute {name!r}")
    return getattr(import_module(f"selfspec.{_HOMES[name]}"), name)
