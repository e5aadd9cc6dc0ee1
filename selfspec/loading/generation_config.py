"""What a checkpoint's generation_config.json asks for."""

from typing import Annotated, Any

import msgspec

from selfspec.description import Data
from selfspec.options import SAMPLING

Count = Annotated[int, msgspec.Meta(ge=0)]
Tokens = Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]


class Processors(Data, frozen=True):
    """The settings that change a token's score, by transformers' names. See `sampling.scoring`."""

    sequence_bias: tuple[tuple[Tokens, float], ...] = ()
    encoder_repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: tuple[Tokens, ...] = ()
    min_length: Count = 0
    min_new_tokens: Count | None = None
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Count | Tokens | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


class Decoding(Data, frozen=True):
    """All but the sampling and the end tokens."""

    processors: Processors = Processors()
    stop_strings: tuple[str, ...] = ()
    search: str = ""  # What it asks for in place of greedy decoding or sampling.
    fault: str = ""  # Why we cannot give its text at all.


TRUNCATION = "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"  # No flag sets these.
APPLIED = {
    *SAMPLING, *TRUNCATION, *Processors.__struct_fields__, "do_sample", "eos_token_id",
    "stop_strings",
}  # fmt: skip
SEARCHING = {
    "num_beams", "num_beam_groups", "length_penalty", "early_stopping", "diversity_penalty",
    "penalty_alpha", "low_memory",
}  # fmt: skip
# How a name begins if it changes no token. The number of replies and their limit are the caller's.
HARMLESS = (
    "_", "transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id", "max_",
    "num_return_sequences", "renormalize_logits", "remove_invalid_values", "use_cache", "cache_",
    "output_", "return_dict", "compile_config", "disable_compile", "continuous_batching",
    "prefill_", "assistant_", "num_assistant_", "is_assistant", "prompt_lookup_", "use_mtp",
    "target_lookbehind", "speculation_type",
)  # fmt: skip


def sampling(config: Any) -> dict[str, Any]:
    """Only what the checkpoint sets. transformers would add a top-k of 50."""
    warm = 1.0 if config.temperature is None else config.temperature
    return _given(config, (*SAMPLING, *TRUNCATION)) | {
        "temperature": warm if config.do_sample else 0.0
    }


def ends(config: Any) -> set[int]:
    ids = config.eos_token_id
    return {ids} if isinstance(ids, int) else set(ids or ())


def decoding(config: Any) -> Decoding:
    """It raises nothing, since the drop-in leaves all these settings to transformers."""
    if unsupported := _unsupported(config):
        return Decoding(fault=f"{unsupported[0]} is not supported")
    given, stops = _given(config, Processors.__struct_fields__), config.stop_strings or ()
    if isinstance(bias := given.get("sequence_bias"), dict):  # A program may have set it so.
        given["sequence_bias"] = list(bias.items())
    try:
        msgspec.convert(sampling(config), dict[str, float])
        processors = msgspec.convert(given, Processors)
        stops = msgspec.convert([stops] if isinstance(stops, str) else stops, tuple[str, ...])
    except msgspec.ValidationError as error:
        return Decoding(fault=f"a value is invalid ({error})")
    return Decoding(processors, tuple(filter(None, stops)), _search(config))


def _given(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(config, name)) is not None}


def _search(config: Any) -> str:
    if (config.num_beams or 1) > 1:
        return f"beam search (num_beams {config.num_beams})"
    if config.penalty_alpha and not config.do_sample and config.top_k not in (0, 1):
        return f"contrastive search (penalty_alpha {config.penalty_alpha})"
    return ""


def _unsupported(config: Any) -> list[str]:
    """Among those that transformers has. It ignores any others too."""
    names = vars(type(config)()).keys() - APPLIED - SEARCHING
    on = [name for name in sorted(names) if getattr(config, name) and not name.startswith(HARMLESS)]
    return [name for name in on if (name, getattr(config, name)) != ("guidance_scale", 1)]
