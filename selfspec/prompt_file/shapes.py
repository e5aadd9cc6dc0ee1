"""From a record to a prompt: ours, Alpaca's, ShareGPT's, MT-Bench's and OpenAI's batch shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.options import Options, check_number
from selfspec.prompt_file.settings import LIMITS, settings_in, typed
from selfspec.text.messages import as_messages, text_of, with_system
from selfspec.text.prompts import Prompt

Say = Callable[[str], None]

# In order of preference. Alpaca's "text" holds the answer too, so it comes last.
PROMPTS = "messages", "prompt", "instruction", "conversations", "conversation", "turns", "text"
LISTS = {"messages", "conversations", "conversation", "turns", "history"}
IDS = "id", "custom_id", "question_id"
ANSWERERS = "gpt", "assistant", "model", "chatgpt", "bard", "bing", "function_call"
ROLES = {
    "system": "system", "human": "user", "user": "user", "observation": "tool", "tool": "tool",
} | dict.fromkeys(ANSWERERS, "assistant")  # fmt: skip
TEMPLATING = "tools", "chat_template_kwargs", "continue_final_message"
NOT_SETTINGS = "messages", "prompt", "model", "stream", "stream_options"  # In a request's body.
_LIST_AS_TEXT = "[{", "['", '["'


@dataclass(frozen=True)
class Entry:
    prompt: Prompt
    task: str = ""
    place: str = ""  # Where it came from, for error messages.
    id: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # Its own, which win over the flags.
    settings: dict[str, Any] = field(default_factory=dict)  # Likewise, but only for `generate`.
    error: str = ""  # Why it has no prompt.

    def placed(self, error: object) -> str:
        """The error's message, after the entry's place if it has one."""
        return f"{self.place}: {error}" if self.place else str(error)


def key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def fields(record: dict[str, Any]) -> dict[str, Any]:
    """With keys in lower case. pandas writes a missing value as NaN."""
    return {
        key(name): None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def first(record: dict[str, Any], *names: str) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "")), None)


def is_conversation(value: list[Any]) -> bool:
    return bool(value) and all(
        isinstance(item, dict)
        and ("role" in (keys := fields(item)) or {"from", "value"} <= {*keys})
        for item in value
    )


def entry(record: dict[str, Any], say: Say, continuing: bool = False) -> Entry:
    """A conversation's last answer is a reference, unless the model is `continuing` it."""
    if isinstance(record.get("body"), dict) and first(record, *PROMPTS) is None:
        return _request(fields(record["body"]))
    options, settings = _options_and_settings(settings_in(record))
    prompt = _prompt(record, say, options.get("continue_final_message", continuing))
    if (system := first(record, "system", "system_prompt")) is not None:
        options["system"] = text_of(system, '"system"')
        prompt = with_system(as_messages(prompt), options["system"])
    as_messages(prompt)
    return Entry(prompt, str(record.get("task") or ""), options=options, settings=settings)


def _prompt(record: dict[str, Any], say: Say, continuing: bool) -> Prompt:
    name = next((name for name in PROMPTS if _holds_prompt(name, record)), None)
    if name is None:
        others = f"; its fields are {', '.join(record)[:200]}" if record else ""
        raise SelfspecError(f'expected a "prompt" with text, or a list of "messages"{others}')
    value = record[name]
    if name == "instruction":
        return _instruction(record)
    if isinstance(value, str):
        if name in LISTS and value.startswith(_LIST_AS_TEXT):
            raise SelfspecError(f'"{name}" must be a list in JSON, and not text')
        return value
    # Any other list of texts may as well be a column of prompts, so `_messages` refuses it.
    texts = isinstance(value[0], str) and (name in LISTS or "category" in record)
    if texts or name == "turns":
        return _first_turn(value, say)
    messages = _messages(value)
    asked = max((n for n, x in enumerate(messages, 1) if x["role"] != "assistant"), default=0)
    if continuing or not asked:
        return messages
    if messages[asked:]:
        say("A conversation's last answer is left out, for the model to write.")
    return messages[:asked]


def _holds_prompt(name: str, record: dict[str, Any]) -> bool:
    value, text = record.get(name), record.get("text")
    if name == "instruction":  # Beside a "text", it counts only in Alpaca's shape.
        return isinstance(value, str) and (
            not isinstance(text, str) or value in text or "output" in record
        )
    if isinstance(value, str) and name in LISTS:
        return value.startswith(_LIST_AS_TEXT) or (name == "messages" and value != "")
    return isinstance(value, str) or (isinstance(value, list) and value != [])


def _first_turn(turns: list[Any], say: Say) -> Prompt:
    messages = [] if isinstance(turns[0], str) else _messages(turns)
    end = next((n for n, message in enumerate(messages, 1) if message["role"] == "user"), 1)
    if turns[end:]:
        say("Only the first of a record's turns is used.")
    return messages[:end] or turns[0]


def _instruction(record: dict[str, Any]) -> Prompt:
    """Alpaca's and Dolly's shape. LLaMA-Factory adds a history of questions and answers."""
    parts = record["instruction"], first(record, "input", "context")
    text = "\n\n".join(str(part) for part in parts if part is not None and str(part).strip())
    history = record.get("history")
    if not history:
        return text
    if not isinstance(history, list) or any(type(x) is not list or len(x) != 2 for x in history):
        raise SelfspecError('"history" must be a list of [question, answer] pairs')
    turns = [*(turn for pair in history for turn in pair), text]
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(turns)]


def _messages(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        value = [_message(fields(item)) if isinstance(item, dict) else item for item in value]
    return as_messages(value)


def _message(given: dict[str, Any]) -> dict[str, Any]:
    if "role" not in given and isinstance(given.get("from"), str):
        if (role := ROLES.get(key(given["from"]))) is None:
            raise SelfspecError(
                f'a message is "from" {given["from"][:40]!r}, not human, gpt or system'
            )
        return {"role": role, "content": given.get("value")}
    if isinstance(given.get("role"), str):
        given["role"] = ROLES.get(role := given["role"].strip().lower(), role)
    if isinstance(given.get("content"), list):
        given["content"] = [fields(x) if isinstance(x, dict) else x for x in given["content"]]
    return given


def _options_and_settings(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    options = {name: given[name] for name in TEMPLATING if name in given}
    if (limit := first(given, *LIMITS)) is not None:
        options["max_new_tokens"] = limit = typed("max_tokens", limit)
        check_number("the token limit", limit, 0, whole=True)
    Options(**options)
    settings = {name: x for name, x in given.items() if name not in (*TEMPLATING, *LIMITS)}
    if tools := options.get("tools"):
        settings["tools"] = tools
    return options, settings


def _request(body: dict[str, Any]) -> Entry:
    """A request holds no reference answer, so all of its messages are kept."""
    given = {name: x for name, x in body.items() if x is not None and name not in NOT_SETTINGS}
    options, settings = _options_and_settings(given)
    if body.get("messages") is not None:
        return Entry(_messages(body["messages"]), options=options, settings=settings)
    match body.get("prompt"):
        case str(prompt) | [str(prompt)]:
            as_messages(prompt)
            return Entry(prompt, options=options | {"raw": True}, settings=settings)
    raise SelfspecError('the "body" needs a list of "messages", or a "prompt" with text')
