"""What a checkpoint's generation_config.json asks for, and which of it we do not apply."""

from typing import Any

from selfspec.options import SAMPLING

APPLIED = {*SAMPLING, "do_sample", "eos_token_id"}
# These have no bearing on the text.
HARMLESS = (
    "_", "transformers_version", "bos_token_id", "pad_token_id", "use_cache", "cache_", "output_",
    "return_dict", "compile_config", "disable_compile", "assistant_", "num_assistant_",
    "chat_format", "trust_remote_code",
)  # fmt: skip
# Old checkpoints spell out settings that are off. These are off at 1, and the others at 0.
OFF_AT_ONE = {
    "num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty",
    "encoder_repetition_penalty", "guidance_scale",
}  # fmt: skip


def sampling(config: Any) -> dict[str, Any]:
    """Only what the checkpoint sets. transformers would add a top-k of 50."""
    found = {name: getattr(config, name, None) for name in SAMPLING}
    warm = 1.0 if config.temperature is None else config.temperature
    found["temperature"] = warm if config.do_sample else 0.0
    return {name: value for name, value in found.items() if value is not None}


def ends(config: Any) -> set[int]:
    ids = config.eos_token_id
    return {ids} if isinstance(ids, int) else set(ids or ())


def unapplied(config: Any) -> list[str]:
    return sorted(
        name
        for name, value in config.to_diff_dict().items()
        if name not in APPLIED
        and not name.startswith(HARMLESS)
        and (value not in (None, 1) if name in OFF_AT_ONE else value)
    )
