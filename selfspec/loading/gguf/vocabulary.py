"""A file's tokenizer, chat template, end tokens and sampling settings."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as splits
from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from selfspec.adapters.checks import Unsupported
from selfspec.errors import SelfspecError
from selfspec.loading.gguf.header import Metadata, under

# Values of `tokenizer.ggml.pre`. These take a word whole if it is a token, and begin with BOS.
LIKE_LLAMA_3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "tekken"
LIKE_QWEN = "qwen2", "deepseek-r1-qwen", "qwen35"  # These compose accents first.
SPLITS = *LIKE_LLAMA_3, *LIKE_QWEN, "smollm", "gpt-2"
NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token, where a model may have several. llama.cpp knows these by sight.
ENDS = "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"
SAMPLING = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}  # fmt: skip


def tokenizer(metadata: Metadata) -> Any:
    about = under("tokenizer.ggml.", metadata)
    if about.get("model") not in ("gpt2", "llama"):
        raise Unsupported(f"the GGUF tokenizer {about.get('model')!r}", "gpt2, llama")
    tokens = about["tokens"]
    kinds = about.get("token_type") or [TokenType.NORMAL] * len(tokens)
    used = max(n for n, kind in enumerate(kinds) if kind != TokenType.UNUSED) + 1  # Then padding.
    ids = {token: number for number, token in enumerate(tokens[:used])}
    core = (_byte_level if about["model"] == "gpt2" else _sentencepiece)(about, ids)
    core.add_tokens([
        AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ])  # fmt: skip

    numbers = {name: about.get(f"{key}_token_id", -1) for name, key in NAMED.items()}
    named = {name: tokens[number] for name, number in numbers.items() if 0 <= number < used}
    usual = about["model"] == "llama" or about["pre"] in LIKE_LLAMA_3
    first = [named["bos"]] if "bos" in named and about.get("add_bos_token", usual) else []
    last = [named["eos"]] if "eos" in named and about.get("add_eos_token") else []
    core.post_processor = TemplateProcessing(
        [*first, "$A", *last], special_tokens=[(token, ids[token]) for token in {*first, *last}]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_chat_template(metadata),
        **{f"{name}_token": token for name, token in named.items()},
    )


def generation_config(metadata: Metadata) -> GenerationConfig:
    about, sampling = under("tokenizer.ggml.", metadata), under("general.sampling.", metadata)
    ends = {about[key] for key in about.keys() & {"eos_token_id", "eot_token_id", "eom_token_id"}}
    ends |= {number for number, token in enumerate(about["tokens"]) if token in ENDS}
    # The file has them in fp32, where 0.7 is 0.699999988.
    settings = {ours: round(sampling[key], 6) for ours, key in SAMPLING.items() if key in sampling}
    warm = settings.get("temperature", 0) > 0
    return GenerationConfig(eos_token_id=sorted(ends) or None, do_sample=warm, **settings)


def unapplied(metadata: Metadata) -> list[str]:
    others = under("general.sampling.", metadata).keys() - SAMPLING.values()
    return [f"general.sampling.{key}" for key in sorted(others)]


def _byte_level(about: Metadata, ids: dict[str, int]) -> Tokenizer:
    if not (kind := about.get("pre")) or kind == "default":
        raise SelfspecError("it does not say how to split text (tokenizer.ggml.pre); convert again")
    if kind not in SPLITS:
        raise Unsupported(f"tokenizer.ggml.pre {kind!r}", ", ".join(SPLITS))
    core = Tokenizer(models.BPE(ids, _merges(about), ignore_merges=kind in LIKE_LLAMA_3))
    if kind in LIKE_QWEN:
        core.normalizer = normalizers.NFC()
    pattern = GGUF_PRE_TOKENIZER_SPLITS.get(kind)  # Without one, GPT-2's applies.
    steps: list[Any] = [splits.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [splits.Digits(individual_digits=True)] if kind == "smollm" else []
    steps += [splits.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    core.pre_tokenizer, core.decoder = splits.Sequence(steps), decoders.ByteLevel()
    return core


def _sentencepiece(about: Metadata, ids: dict[str, int]) -> Any:
    """A file that was converted from a tokenizer.json has one score for all its tokens."""
    scores = {token: about["scores"][number] for token, number in ids.items()}
    ranked = len(set(scores.values())) > 1
    merges = _merges(about) or generate_merges(ids, scores if ranked else None)
    return LlamaTokenizer(
        ids, merges, add_prefix_space=about.get("add_space_prefix", True),
        bos_token=None, eos_token=None, unk_token=None,
    ).backend_tokenizer  # fmt: skip


def _merges(about: Metadata) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in about.get("merges", ())]


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.get("tokenizer.chat_template")
    others = under("tokenizer.chat_template.", metadata)
    return {"default": default} | others if default and others else default
