"""From a prompt to token ids. Generation and training both come through here."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

from selfspec.errors import PromptTooLong, SelfspecError, first_line
from selfspec.host.heap import release_freed_memory
from selfspec.host.locks import Lock
from selfspec.options import Options
from selfspec.text import templates
from selfspec.text.conversation import render_whole
from selfspec.text.markers import ESCAPE, Markers, unescaped
from selfspec.text.messages import Message, as_messages, for_template, with_system
from selfspec.text.token_ids import Landmarks, shared_length
from selfspec.text.tool_schemas import followable, hidden_keywords

Prompt = str | Sequence[Message] | Sequence[int]
PLAIN, RAW = Options(), Options(raw=True)
LARGE = 200_000  # Characters.
# Tokenising takes hundreds of bytes a character, so texts take turns. There is a lock for each
# power of two of their length, so that a short one need not wait for a long one. The last is for
# all from half a million characters up.
_TOKENIZING = [Lock() for _ in range(21)]
log = logging.getLogger(__name__)


class PromptFormat:
    """A tokenizer with its chat template, and the model's limits."""

    def __init__(self, tokenizer: Any, max_positions: int, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.max_positions = max_positions
        self.vocabulary = vocabulary
        self._warned_of_tools = False

    def with_template(self, template: str | None) -> "PromptFormat":
        """The same, but with `template` as the chat template, if it is given."""
        if template is None:
            return self
        tokenizer = copy(self.tokenizer)
        tokenizer.chat_template = template
        return PromptFormat(tokenizer, self.max_positions, self.vocabulary)

    @property
    def template(self) -> str:
        """The source of the chat template, or of them all if there are several."""
        return str(getattr(self.tokenizer, "chat_template", None) or "")

    @property
    def chat(self) -> bool:
        return bool(self.template)

    @property
    def ends(self) -> set[int]:
        """The tokenizer's end token and the template's. A configuration may name others."""
        end = getattr(self.tokenizer, "eos_token_id", None)
        names = templates.turn_ends(self.template)
        lasts = (token for name in names for token in self.tokenize(name)[-1:])
        turns = {token for token in lasts if self.tokenizer.convert_ids_to_tokens(token) in names}
        return turns if end is None else {end, *turns}

    def continues(self, prompt: Prompt, options: Options) -> bool:
        """Whether the new text carries on the prompt's own, or is a reply that begins afresh."""
        return not self._templated(options) or options.continue_final_message or _is_ids(prompt)

    def reads_tools(self, options: Options) -> bool:
        return self._templated(options) and templates.reads_tools(self.template)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.tokenizer, self.template)

    def prepare(self) -> None:
        """Does now the slow work that an unusual prompt would need."""
        self.markers.prepare()
        _ = self._longest_token

    def encode(self, prompt: Prompt, options: Options = PLAIN, escaped: bool = False) -> list[int]:
        """Checked ids for text, chat messages or ready-made ids.

        A caller that writes markers into the messages has `escaped` the rest of them itself.
        """
        _check_kind(prompt)
        if _is_ids(prompt):
            ids = [int(token) for token in prompt]  # type: ignore[arg-type]
        else:
            ids = self.encode_unchecked(prompt, options, escaped)
        if not ids:
            raise SelfspecError("the prompt is empty")
        if len(ids) >= self.max_positions:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens but the model's context holds "
                f"{self.max_positions}, reply included; shorten it"
            )
        if not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise SelfspecError(f"the prompt has a token id outside 0 to {self.vocabulary - 1}")
        return ids

    def encode_unchecked(self, prompt: Prompt, options: Options, escaped: bool) -> list[int]:
        """Ids that may not fit the context. Only a text that is far too long is refused."""
        text = self.render(prompt, options, escaped)
        self._refuse_huge(unescaped(text))
        return self.tokenize(text, start=not self._templated(options))

    def landmarks(
        self, ids: list[int], prompt: Prompt, options: Options, escaped: bool
    ) -> Landmarks:
        """Each is where the prompt's `ids` part from a conversation that differs there."""
        messages = as_messages(prompt) if self._templated(options) and not _is_ids(prompt) else []
        asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if not asked:
            return Landmarks()

        def parting(place: int, content: str) -> int:
            other = [*messages[:place], {"role": "user", "content": content}]
            text = self.render(other, replace(options, continue_final_message=False), escaped)
            return shared_length(ids, self.tokenize(text))

        first, last = asked[0], asked[-1]
        try:
            return Landmarks(parting(first, "?"), parting(last, messages[last]["content"] + "?"))
        except SelfspecError:  # The template may refuse a part of the conversation.
            return Landmarks()

    def preamble(self, options: Options) -> list[int]:
        """What comes before a user's first words, such as the template's own system message."""
        try:
            ids = self.encode("Hi", options)
        except SelfspecError:  # The template may refuse so plain a conversation.
            return []
        return ids[: self.landmarks(ids, "Hi", options, escaped=False).opening]

    def encode_ending(self, prompt: Prompt, options: Options = PLAIN) -> list[int]:
        """For our own prompts, which must fit any model: the ids that fill up to half of it."""
        room = self.max_positions // 2
        return self.tokenize(self.render(prompt, options))[-room:]

    def render(self, prompt: Prompt, options: Options = PLAIN, escaped: bool = False) -> str:
        """The text that the model reads, for `tokenize`. Typed markers in it are escaped."""
        if self.tokenizer is None:
            raise SelfspecError("text needs a tokenizer: pass one to selfspec.load or compare")
        messages = as_messages(prompt)
        if options.system is not None:
            messages = with_system(messages, options.system)
        is_raw = options.raw or (isinstance(prompt, str) and not self.chat)
        if not is_raw and not escaped:
            messages = self.markers.escape_messages(messages)
        if options.tools:
            self._warn_of_unseen_tools(options)
        if not self._templated(options):
            return "\n\n".join(message["content"] for message in messages)
        self._check_variables(options.chat_template_kwargs or {})
        tools = [_schema(tool) for tool in options.tools or ()]
        tools = followable(tools, self._hidden_keywords) if tools else []
        options = replace(options, tools=self.markers.escape(tools))
        return render_whole(messages, lambda version: self._render_as_is(version, options))

    def tokenize(self, text: str, start: bool = False) -> list[int]:
        """`start` adds what the tokenizer puts before a document; templates add their own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SelfspecError("the prompt is not valid Unicode text") from error
        with _TOKENIZING[min(len(text).bit_length(), len(_TOKENIZING) - 1)]:
            ids = self._tokenize(text, start)
            if len(text) >= LARGE:
                release_freed_memory()
        return ids

    def _tokenize(self, text: str, start: bool) -> list[int]:
        if ESCAPE in text:
            return self.markers.tokenize(text, start)
        found = self.tokenizer(
            text, add_special_tokens=start, return_special_tokens_mask=True, verbose=False
        )
        ids, added = list(found["input_ids"]), list(found["special_tokens_mask"])
        typed_too = added[:2] == [1, 0] and ids[0] == ids[1]
        return ids[1:] if typed_too else ids

    def _templated(self, options: Options) -> bool:
        return self.chat and not options.raw

    @cached_property
    def _hidden_keywords(self) -> set[str]:
        return hidden_keywords(lambda x: self._render_as_is(as_messages("Hi"), Options(tools=x)))

    def _render_as_is(self, messages: Sequence[Message], options: Options) -> str:
        if any("tool_calls" in message for message in messages):
            with suppress(Exception):  # A few templates, such as DeepSeek's, want the JSON text.
                return self._apply_template([for_template(x) for x in messages], options)
        try:
            return self._apply_template(messages, options)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = unescaped(first_line(error))
            raise SelfspecError(f"the chat template refused it: {reason}") from error

    def _apply_template(self, messages: Sequence[Message], options: Options) -> str:
        tools = list(options.tools or ())
        given = self.markers.escape(dict(options.chat_template_kwargs or {}))
        messages, variables = templates.with_tools(self.template, messages, tools)
        text = self.tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=not options.continue_final_message,
            continue_final_message=bool(options.continue_final_message),
            **variables | given,
        )
        return str(text)

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        """They share a call with transformers' own arguments, which could swap the template."""
        if variables and (clashes := variables.keys() & set(reserved_names(self.tokenizer))):
            raise SelfspecError(
                "chat_template_kwargs holds the template's variables, and cannot set "
                f"{min(clashes)}"
            )

    def _warn_of_unseen_tools(self, options: Options) -> None:
        if not self.reads_tools(options) and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning("The model will not see the tools: it has no chat template for them.")

    def _refuse_huge(self, text: str) -> None:
        """Tokenising takes about a second a megabyte, so rule out what cannot fit."""
        if len(text) < LARGE:
            return
        fewest = len(text) // self._longest_token
        if fewest >= self.max_positions:
            raise PromptTooLong(
                f"the prompt has {len(text)} characters, at least {fewest} tokens, but the "
                f"model's context holds {self.max_positions}; shorten it"
            )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))


def reserved_names(tokenizer: Any) -> Sequence[str]:
    """The arguments of transformers' `apply_chat_template` that are no template's variables."""
    if names := getattr(tokenizer, "reserved_names", None):
        return list(names)
    return sorted(
        inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    )


def _schema(tool: Any) -> Any:
    """transformers takes a function too, and describes it by its docstring."""
    if not callable(tool):
        return tool
    from transformers.utils import get_json_schema

    return get_json_schema(tool)


def _is_ids(prompt: Prompt) -> bool:
    return bool(prompt) and all(isinstance(item, Integral) for item in prompt)


def _check_kind(prompt: object) -> None:
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
        return
    advice = ""
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        advice = '; pass the messages themselves, or this dict\'s "input_ids" as a flat list'
    elif isinstance(prompt, Mapping):
        advice = '; pass a request\'s "messages", or put a single message in a list'
    elif hasattr(prompt, "tolist"):
        advice = "; pass one row of this array, with .tolist()"
    raise SelfspecError(f"a prompt is text, a list of messages or a list of token ids{advice}")
