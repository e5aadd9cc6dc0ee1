"""Saves a transformers tokenizer for `light_tokenizer`, after checking that the two agree."""

from itertools import product
from typing import Any

from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from selfspec.loading.checkpoint import quiet
from selfspec.loading.light_tokenizer import FEATURES, LightTokenizer, SavedTokenizer, features
from selfspec.text.prompts import reserved_names

# A class that has its own version of one of these may do anything.
METHODS = "__call__", "_encode_plus", "decode", "_decode", "apply_chat_template"
TEXTS = "Hello, world!", "  two  spaces \n\n1. é漢字🙂\t12345 don't ", "\n", "a"
SYSTEM, USER, ASSISTANT = (
    {"role": role, "content": f' The {role} says <é> & "this". '}
    for role in ("system", "user", "assistant")
)
TOOL = {
    "type": "function",
    "function": {
        "name": "time",
        "description": "Tells the <time> in é.",
        "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}},
    },
}
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "time", "arguments": {"zone": "é"}},
}
GIVEN: tuple[dict[str, Any], ...] = (
    {"tools": None},
    {"tools": [TOOL]},
    {"tools": None, "documents": [{"title": "é", "text": "It is <noon>."}]},
)
CONVERSATIONS: tuple[list[Any], ...] = (
    [USER],
    [SYSTEM, USER],
    [USER, ASSISTANT],
    [USER, ASSISTANT, USER],
    [USER, ASSISTANT | {"reasoning_content": "Hm."}],
    [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "12:00", "name": "time", "tool_call_id": CALL["id"]},
    ],
)


def export(tokenizer: Any) -> SavedTokenizer | None:
    """None if only transformers can give this tokenizer's ids."""
    base = PreTrainedTokenizerFast
    if not isinstance(tokenizer, base) or tokenizer.split_special_tokens:
        return None
    if any(getattr(type(tokenizer), name) is not getattr(base, name) for name in METHODS):
        return None
    core = tokenizer.backend_tokenizer
    core.no_padding()  # transformers turns these off at each call, whatever the file says.
    core.no_truncation()
    saved = SavedTokenizer(
        core.to_str(), tokenizer.eos_token_id, dict(tokenizer.special_tokens_map),
        tokenizer.chat_template, tuple(reserved_names(tokenizer)), (),
    )  # fmt: skip
    light = LightTokenizer(saved, "")
    with quiet():
        if _ids_and_texts(light, tokenizer) != _ids_and_texts(tokenizer, tokenizer):
            return None
        return replace(saved, features=_agreed(light, tokenizer) if saved.chat_template else ())


def _ids_and_texts(subject: Any, original: Any) -> list[Any]:
    specials = " a".join(original.all_special_tokens[:32])
    found = []
    for text, special in product((*TEXTS, specials), (False, True)):
        encoded = subject(text, add_special_tokens=special, return_special_tokens_mask=True)
        ids, names = encoded["input_ids"], map(subject.convert_ids_to_tokens, encoded["input_ids"])
        said = subject.decode(ids, skip_special_tokens=special, clean_up_tokenization_spaces=False)
        found.append((ids, encoded["special_tokens_mask"], list(names), said))
    return found


def _agreed(light: LightTokenizer, tokenizer: Any) -> tuple[str, ...]:
    """The features that are in no conversation which the two render differently."""
    agreed = set(FEATURES)
    for given, going_on, messages in product(GIVEN, (False, True), CONVERSATIONS):
        arguments = given | {"tokenize": False, "add_generation_prompt": not going_on}
        arguments["continue_final_message"] = going_on
        asked = features(messages, arguments)
        renderers = light.render, tokenizer.apply_chat_template
        if asked <= agreed and len({_rendered(x, messages, arguments) for x in renderers}) > 1:
            agreed -= asked - {"chat"} or asked
    return tuple(sorted(agreed))


def _rendered(render: Any, messages: Any, arguments: dict[str, Any]) -> str | None:
    try:
        return str(render(messages, **arguments))
    except Exception:  # A template may refuse a conversation.
        return None
