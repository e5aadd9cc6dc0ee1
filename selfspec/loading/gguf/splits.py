"""How a byte-level tokenizer splits text into words. A file only names it: `tokenizer.ggml.pre`."""

from typing import NamedTuple

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from selfspec.adapters.checks import Unsupported
from selfspec.errors import SelfspecError
from selfspec.loading.gguf.header import Metadata


class Split(NamedTuple):
    patterns: list[str]  # Each cuts the pieces that the one before has left.
    bos: bool = False  # Whether a text begins with BOS, if the file does not say.
    whole_words: bool = False  # A word that is a token is taken whole, whatever the merges say.
    composes: bool = False  # Accents are composed first.


LLAMA_3, TEKKEN, GPT_4O, QWEN_2, QWEN_35 = (
    GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("llama3", "tekken", "gpt-4o", "qwen2", "qwen35")
)
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, LINE_BREAK = r"\p{N}", r"[\r\n]"
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
TEKKEN_THOUSANDS = TEKKEN.replace(f"|{DIGIT}|", f"|{THOUSANDS}|")
ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM lists its letters one by one. They are those that have a case, less a few blocks.
CASED = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a]]+"
)
SYMBOLS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"

SPLITS = {
    **dict.fromkeys(
        ["llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2"],
        Split([LLAMA_3], bos=True, whole_words=True),
    ),
    "smaug-bpe": Split([LLAMA_3], whole_words=True),  # As in SmolLM3's own, unlike llama.cpp.
    "dbrx": Split([LLAMA_3]),
    "gpt-4o": Split([GPT_4O]),
    # transformers gives Pixtral the pattern of Llama 3, and warns elsewhere that this is wrong.
    **dict.fromkeys(["tekken", "pixtral"], Split([TEKKEN], bos=True, whole_words=True)),
    "tekken-num3": Split([TEKKEN_THOUSANDS], bos=True, whole_words=True),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], Split([QWEN_2], composes=True)),
    "qwen35": Split([QWEN_35], composes=True),
    **dict.fromkeys(["gpt-2", "granite-docling"], Split([GPT_2])),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Split([DIGIT, GPT_2])),
    "deepseek-coder": Split([LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, DIGIT], bos=True),
    "deepseek-llm": Split([LINE_BREAK, CASED, SYMBOLS, r"\s+$", ASIAN, DIGIT], bos=True),
}
# Old files and some of Ollama's name no split. One token and its id tell whose vocabulary it is.
LANDMARKS = [
    ("<think>", 128002, "smaug-bpe"),  # SmolLM3's is Llama 3's, with no BOS.
    ("<|begin_of_text|>", 128000, "llama-bpe"),
    ("<|endoftext|>", 50256, "gpt-2"),
    ("<|endoftext|>", 100257, "dbrx"),
    ("<|endoftext|>", 151643, "qwen2"),
    ("<|endoftext|>", 199999, "gpt-4o"),
    ("<|endoftext|>", 248044, "qwen35"),
    ("<|tool_call_start|>", 10, "lfm2"),
    ("[INST]", 3, "tekken"),
    ("<｜begin▁of▁sentence｜>", 32013, "deepseek-coder"),
    ("<｜begin▁of▁sentence｜>", 100000, "deepseek-llm"),
]


def split_of(metadata: Metadata, ids: dict[str, int]) -> Split:
    name = metadata.get("tokenizer.ggml.pre")
    if not name or name == "default":
        name = next((pre for token, number, pre in LANDMARKS if ids.get(token) == number), None)
    if not name:
        raise SelfspecError(
            "it does not say how to split text (tokenizer.ggml.pre), and we do not know its "
            "vocabulary; convert it again with llama.cpp"
        )
    if name not in SPLITS:
        raise Unsupported(f"tokenizer.ggml.pre {name!r}", ", ".join(SPLITS))
    if name == "refact" and metadata.get("general.architecture", "").startswith("granite"):
        return SPLITS["gpt-2"]  # Granite has Refact's vocabulary, but not its cut at each digit.
    return SPLITS[name]
