"""From a prompt to token ids. Generation and training both come through here."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from jinja2 import TemplateError

from selfspec.errors import SelfspecError, first_line

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]


class PromptFormat:
    """A tokenizer with its chat template, and the model's limits."""

    def __init__(self, tokenizer: Any, context: int, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.context = context
        self.vocabulary = vocabulary

    @property
    def chat(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def encode(self, prompt: Prompt, raw: bool = False, system: str | None = None) -> list[int]:
        """Checked ids for text, chat messages or ready-made ids."""
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise SelfspecError("a prompt is text, a list of messages or a list of token ids")
        ids = [] if isinstance(prompt, str) else [int(x) for x in prompt if isinstance(x, Integral)]
        if not ids or len(ids) < len(prompt):
            text = self.render(prompt, raw, system)
            self._refuse_huge(text)
            ids = self.tokenize(text, start=raw or not self.chat)
        if not ids:
            raise SelfspecError("the prompt is empty")
        if len(ids) >= self.context:
            raise SelfspecError(
                f"the prompt has {len(ids)} tokens but the model's context holds {self.context}, "
                "reply included; shorten it"
            )
        if not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise SelfspecError(f"the prompt has a token id outside 0 to {self.vocabulary - 1}")
        return ids

    def render(self, prompt: Prompt, raw: bool = False, system: str | None = None) -> str:
        """The text that the model reads."""
        if self.tokenizer is None:
            raise SelfspecError("text needs a tokenizer: pass one to selfspec.load")
        messages = as_messages(prompt)
        if system is not None:
            messages = [{"role": "system", "content": system}] + [
                message for message in messages if message["role"] != "system"
            ]
        if raw or not self.chat:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            )
        except TemplateError as error:
            raise SelfspecError(f"the chat template refused it: {first_line(error)}") from error

    def tokenize(self, text: str, start: bool = False) -> list[int]:
        """`start` adds what the tokenizer puts before a document; templates add their own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SelfspecError("the prompt is not valid Unicode text") from error
        return list(self.tokenizer(text, add_special_tokens=start, verbose=False)["input_ids"])

    def _refuse_huge(self, text: str) -> None:
        """Tokenising takes about a second a megabyte, so rule out what cannot fit."""
        if len(text) < 200_000:
            return
        fewest = len(text) // max(map(len, self.tokenizer.get_vocab()))
        if fewest >= self.context:
            raise SelfspecError(
                f"the prompt has {len(text)} characters, at least {fewest} tokens, but the "
                f"model's context holds {self.context}; shorten it"
            )


def as_messages(prompt: Any) -> list[dict[str, Any]]:
    """Checked chat messages, each with plain text as its content."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence):
        raise SelfspecError("messages must be a list")
    messages = []
    for message in prompt:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise SelfspecError('each message needs a "role" and a "content"')
        messages.append({**message, "content": _text_of(message.get("content"))})
    if not any(message["content"].strip() for message in messages):
        raise SelfspecError("the prompt is empty")
    return messages


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise SelfspecError('a message\'s "content" must be text')
