"""The part of a transformers tokenizer that we use, without the seconds that importing it takes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, UndefinedError
from tokenizers import Tokenizer

from selfspec.description import Data
from selfspec.loading.chat_template import compile_template, is_plain

CHAT_KEYS, TOOL_KEYS = {"role", "content"}, {"name", "tool_calls", "tool_call_id"}
REASONING = "reasoning_content"
FEATURES = "chat", "tools", "continue", "reasoning", "documents"
# How a template refuses a conversation. transformers would say the same, after a slow import.
REFUSALS = TemplateError, UndefinedError, TypeError, ValueError
# Marks where a message that is to be continued ends. Some templates look for transformers' mark.
END = "CONTINUE_FINAL_MESSAGE_TAG"


class SavedTokenizer(Data, frozen=True):
    core: str  # As the `tokenizers` library saves one.
    eos_token_id: int | None
    special_tokens: dict[str, Any]  # By name, for the template.
    chat_template: str | dict[str, str] | None
    reserved_names: tuple[str, ...]
    # Which of FEATURES gave transformers' own text when it was saved.
    features: tuple[str, ...]


class LightTokenizer:
    """It hands to transformers any conversation that it has not been shown to render alike."""

    def __init__(self, saved: SavedTokenizer, name: str) -> None:
        self._saved, self._name = saved, name
        self.backend_tokenizer = Tokenizer.from_str(saved.core)
        self.eos_token_id, self.chat_template = saved.eos_token_id, saved.chat_template
        self.reserved_names = saved.reserved_names

    def __call__(self, text: str, add_special_tokens: bool, **_: Any) -> dict[str, list[int]]:
        # Unlike `encode`, this lets other threads run meanwhile.
        (found,) = self.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return {"input_ids": found.ids, "special_tokens_mask": found.special_tokens_mask}

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **_: Any) -> str:
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens))

    def convert_ids_to_tokens(self, token: int) -> Any:
        return self.backend_tokenizer.id_to_token(token)

    def get_vocab(self) -> Any:
        return self.backend_tokenizer.get_vocab()

    def apply_chat_template(self, messages: Sequence[Any], **arguments: Any) -> str:
        # A template that was swapped in could be compared only by importing transformers.
        swapped = self.chat_template != self._saved.chat_template
        if features(messages, arguments) <= set(FEATURES if swapped else self._saved.features):
            try:
                return self.render(messages, **arguments)
            except Exception as error:
                if type(error) in REFUSALS:  # Of any other, transformers may know better.
                    raise
        return str(self._full.apply_chat_template(messages, **arguments))

    def render(
        self, messages: Sequence[Any], tokenize: bool, continue_final_message: bool, **given: Any
    ) -> str:
        variables = self._saved.special_tokens | {"documents": None} | given
        if not all(isinstance(x, dict) for x in variables["documents"] or ()):
            raise TypeError("documents must be a list of objects")
        # Some templates know reasoning by another name.
        messages = [{"thinking": x[REASONING]} | x if REASONING in x else x for x in messages]
        if not continue_final_message:
            return str(self._template.render(variables, messages=messages))
        *earlier, last = messages
        marked = [*earlier, last | {"content": f"{last['content']}{END} "}]
        text, found, rest = str(self._template.render(variables, messages=marked)).rpartition(END)
        if not found or last["content"].strip() not in text:
            raise ValueError("the template has changed the last message")
        return text if rest.startswith(" ") else text.rstrip()  # A template may trim messages.

    @cached_property
    def _template(self) -> Any:
        source = self.chat_template
        return compile_template(source["default"] if isinstance(source, dict) else str(source))

    @cached_property
    def _full(self) -> Any:
        tokenizer = full_tokenizer(self._name)
        tokenizer.chat_template = self.chat_template
        return tokenizer


def features(messages: Sequence[Any], arguments: dict[str, Any]) -> set[str]:
    """What a conversation asks of a template. transformers tidies "other" things in its own way."""
    keys = {key for message in messages for key in message}
    unusual = any(value is None for message in messages for value in message.values())
    unusual |= not is_plain([*messages, arguments])
    asked = {
        "chat": True,
        "tools": arguments["tools"] or keys & TOOL_KEYS,
        "continue": arguments["continue_final_message"],
        "reasoning": REASONING in keys,
        "documents": "documents" in arguments,
        "other": unusual or keys - CHAT_KEYS - TOOL_KEYS - {REASONING},
    }
    return {name for name, wanted in asked.items() if wanted}


def full_tokenizer(name: str) -> Any:
    from selfspec.loading.formats import read_checkpoint

    return read_checkpoint(name).prompts.tokenizer
