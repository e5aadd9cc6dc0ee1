"""Chat messages as clients send them, and as chat templates want them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from selfspec.errors import SelfspecError

Message = Mapping[str, Any]


def as_messages(prompt: Any) -> list[dict[str, Any]]:
    """Checked chat messages, each with plain text as its content."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence):
        raise SelfspecError("messages must be a list")
    if prompt and all(isinstance(item, Sequence) for item in prompt):
        raise SelfspecError(
            "this is a list of prompts; pass one at a time, as text, a list of messages or a "
            "flat list of token ids"
        )
    messages = [_checked(message) for message in prompt]
    if not any(message["content"].strip() or message.get("tool_calls") for message in messages):
        raise SelfspecError("the prompt is empty")
    return messages


def _checked(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise SelfspecError('each message needs a "role" and a "content"')
    if not isinstance(message.get("tool_calls") or [], Iterable):
        raise SelfspecError('a message\'s "tool_calls" must be a list')
    content = message.get("content")
    if content is None and message.keys() & {"tool_calls", "function_call"}:
        content = ""  # Many templates would fail on None, or print it.
    role = "system" if message["role"] == "developer" else message["role"]
    return {**message, "role": role, "content": text_of(content, 'a message\'s "content"')}


def text_of(content: Any, name: str) -> str:
    """Text may come as a list of parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise SelfspecError(f"{name} must be text")


def with_system(messages: Sequence[dict[str, Any]], system: str) -> list[dict[str, Any]]:
    """`system` takes the place of any system message among them."""
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *others]


def for_template(message: Message) -> dict[str, Any]:
    """Templates ask whether `tool_calls` is there, and take a call's arguments as an object.

    OpenAI's clients send an empty `tool_calls`, and the arguments as JSON text.
    """
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    calls = message.get("tool_calls")
    return rest | {"tool_calls": [_parsed(call) for call in calls]} if calls else rest


def _parsed(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _parsed(call["function"])}
    # A model may have written broken JSON.
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return {**call, "arguments": json.loads(call["arguments"] or "{}")}
    return call
