"""Reshapes a conversation that a chat template refuses, or of which it leaves messages out.

Each change is made in place, so that the prompt of a longer conversation still begins alike.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.text.messages import for_template

Messages = list[dict[str, Any]]
Render = Callable[[Messages], str]  # Raises SelfspecError if the template refuses.
PROBE = "7305918264"  # Digits, which no filter of a template changes.
CALL, RESULT = "<tool_call>\n{}\n</tool_call>", "<tool_response>\n{}\n</tool_response>"


def render_whole(messages: Messages, render: Render) -> str:
    """The text of the least changed version that shows every message, or else that is taken."""
    texts, errors = [], []
    for version, _ in groupby(_versions(messages)):  # Skips a repair that changed nothing.
        try:
            texts.append(render(version))
        except SelfspecError as error:
            errors.append(error)
            continue
        if _shows_all(version, render):
            return texts[-1]
    if texts:
        return texts[0]
    raise errors[0]


def _versions(messages: Messages) -> Iterator[Messages]:
    yield messages
    for repair in _with_sound_arguments, _with_one_system, _with_results_after_calls, _in_turns:
        messages = repair(messages)
        yield messages
    yield _in_turns(_system_as_user(messages))
    messages = with_results_in_text(with_calls_in_text(messages, tagged_calls))
    yield _in_turns(messages)
    yield _in_turns(_system_as_user(messages))


def _shows_all(messages: Messages, render: Render) -> bool:
    """A template may trim or encode a text, so we look for a number put at the end of each.

    Some leave out the text beside a call on purpose, so that does not count.
    """
    probed, wanted = list(messages), set()
    for number, message in enumerate(messages):
        if message["content"].strip() and not message.get("tool_calls"):
            probed[number] = message | {"content": f"{message['content']}{PROBE}{number:08}"}
            wanted.add(f"{number:08}")
    try:
        return wanted <= set(re.findall(PROBE + r"(\d{8})", render(probed)))
    except SelfspecError:  # It reads the text closely, so it does not pass over it.
        return True


def _with_sound_arguments(messages: Messages) -> Messages:
    """Templates list a call's arguments by name. The model still sees what it wrote."""

    def sound(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            return call
        given = value = function.get("arguments") or None
        with suppress(TypeError, ValueError, RecursionError):
            value = json.loads(given or "null")
        if isinstance(value, dict):
            return call
        arguments = json.dumps({} if value is None else {"invalid_json": str(given)})
        return call | {"function": function | {"arguments": arguments}}

    return [
        x | {"tool_calls": [sound(call) for call in x["tool_calls"]]} if x.get("tool_calls") else x
        for x in messages
    ]


def with_opening_joined(messages: Messages) -> Messages:
    """The system messages at the start become one, since many templates take no more."""
    opening = list(takewhile(lambda x: x["role"] == "system", messages))
    return [_joined(opening), *messages[len(opening) :]] if opening else messages


def _with_one_system(messages: Messages) -> Messages:
    joined = with_opening_joined(messages)
    return joined[:1] + _system_as_user(joined[1:])


def _system_as_user(messages: Messages) -> Messages:
    return [x | {"role": "user"} if x["role"] == "system" else x for x in messages]


def _with_results_after_calls(messages: Messages) -> Messages:
    """A result anywhere else becomes the user's words."""
    sound: Messages = []
    for message in messages:
        expected = sound and (sound[-1]["role"] == "tool" or sound[-1].get("tool_calls"))
        sound += [message] if expected else with_results_in_text([message])
    return sound


def _in_turns(messages: Messages) -> Messages:
    """The user begins, and each turn of the assistant's ends in words and not in a call."""
    *earlier, last = messages  # The last may be empty, for the model to continue.
    said = [x for x in earlier if x["role"] != "assistant" or x["content"] or x.get("tool_calls")]
    runs: list[Messages] = []
    for message in [*said, last]:
        before = runs[-1][-1] if runs else {"role": None}
        calling = before["role"] == "tool" or before.get("tool_calls")
        if message["role"] == before["role"] and not calling:
            runs[-1].append(message)
            continue
        if message["role"] == "user" and calling:
            runs.append([{"role": "assistant", "content": "OK."}])
        runs.append([message])
    turns = [_joined(run) for run in runs]
    first = 1 if turns[0]["role"] == "system" else 0
    if first == len(turns) or turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def _joined(run: Messages) -> dict[str, Any]:
    return run[-1] | {"content": "\n\n".join(x["content"] for x in run if x["content"])}


def with_calls_in_text(messages: Messages, write: Callable[[list[Any]], str]) -> Messages:
    """For a template that would leave calls out. `write` spells a message's functions."""

    def plain(message: dict[str, Any]) -> dict[str, Any]:
        calls = for_template(message)["tool_calls"]
        written = write([x.get("function", x) if isinstance(x, dict) else x for x in calls])
        text = "\n".join(filter(None, [message["content"], written]))
        return {"role": message["role"], "content": text}

    return [plain(x) if x.get("tool_calls") else x for x in messages]


def tagged_calls(functions: list[Any]) -> str:
    """As Hermes writes them, and as a model is asked to if it was taught no way of its own."""
    return "\n".join(CALL.format(json.dumps(x, ensure_ascii=False, default=str)) for x in functions)


def with_results_in_text(messages: Messages) -> Messages:
    """Results and the user's words beside them make one turn, since roles may have to alternate."""
    plain: Messages = []
    for _, group in groupby(messages, lambda x: x["role"] in ("tool", "user")):
        run = list(group)
        if any(x["role"] == "tool" for x in run):
            texts = (
                RESULT.format(x["content"]) if x["role"] == "tool" else x["content"] for x in run
            )
            run = [{"role": "user", "content": "\n".join(texts)}]
        plain += run
    return plain
