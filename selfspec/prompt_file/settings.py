"""A record's own settings, which have the names that they have in a request to the server."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

FRACTIONS = (
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip
LIMITS = "max_new_tokens", "max_completion_tokens", "max_tokens"
WHOLE = *LIMITS, "seed", "top_k", "n", "logprobs", "top_logprobs"
SWITCHES = "logprobs", "echo", "ignore_eos", "parallel_tool_calls", "continue_final_message"
OBJECTS = (
    "response_format", "json_schema", "logit_bias", "tools", "tool_choice", "chat_template_kwargs",
)  # fmt: skip
TEXTS = "stop", "regex", "reasoning_effort"
SETTINGS = {*FRACTIONS, *WHOLE, *SWITCHES, *OBJECTS, *TEXTS}
# pandas writes 8.0 and a spreadsheet 8E+00, but 1.000 may mean a thousand.
_WHOLE = re.compile(r"-?(\d{1,4300}([.,]00?)?|\d([.,]\d*)?[eE]\+?\d{1,2})")
_SWITCH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def settings_in(record: dict[str, Any]) -> dict[str, Any]:
    given = (name for name, x in record.items() if name in SETTINGS and x not in (None, ""))
    settings = {name: typed(name, record[name]) for name in given}
    if "tools" in settings and not re.match(r"\s*[\[{]", str(settings["tools"])):
        del settings["tools"]  # Such as "hammer, drill", which is data.
    return settings


def typed(name: str, value: Any) -> Any:
    """A table has only text. What cannot be read stays as it is, to be refused with the rest."""
    if not isinstance(value, str | int | float):
        return value
    text = str(value).strip()
    number = text.replace(",", ".")  # As much of Europe writes it.
    if name in WHOLE and _WHOLE.fullmatch(text) and Decimal(number) == int(Decimal(number)):
        return int(Decimal(number))
    if name in SWITCHES:
        return _SWITCH.get(text.lower(), value)
    with suppress(ValueError, RecursionError):
        if name in FRACTIONS:
            return float(number)
        if name in OBJECTS or (name == "stop" and re.match(r'\[\s*("|]$)', text)):
            return json.loads(text)
    return str(value) if name in TEXTS else value
