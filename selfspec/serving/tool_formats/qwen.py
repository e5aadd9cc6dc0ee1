"""Calls with a tag for each argument."""

import json
import re
from collections.abc import Mapping
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.sampling.keywords import assertions
from selfspec.serving.tool_formats.bare_values import BareValue
from selfspec.serving.tool_formats.base import (
    OBJECT_KEYWORDS,
    Call,
    Parameters,
    Quote,
    Rules,
    closed,
    match,
)
from selfspec.serving.tool_formats.json_calls import Hermes
from selfspec.text.schemas import Schema

MOST_PARAMETERS = 160  # Each one's rule holds the next one's, and llguidance's stack is finite.
KEY = r"[^>\n]+"
GAP = r"[ \t\r\n]*"
# Nothing is escaped, so a closing tag ends a value only if what follows it belongs to the call.
PARAMETER = re.compile(
    rf"""\s*<parameter=({KEY})>\n?(.*?)
    (?: \n</parameter>(?=\n</function>)
      | \n?</parameter>(?={GAP}<parameter=|{GAP}</function>\s*(?:</?tool_call>|(?:<[\w/]*)?\Z))
    )""",
    re.DOTALL | re.VERBOSE,
)
HOLDS_AN_END = rf"/(?s:.*)<\/parameter>{GAP}(<parameter=|<\/function>)(?s:.*)/"


class Qwen(Hermes):
    """Qwen3.5 and Qwen3-Coder. See `bare_values`.

    <tool_call>\\n<function=f>\\n<parameter=x>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
    """

    def read(self, text: str, known: Mapping[str, Parameters]) -> tuple[list[Call], str]:
        head = match(rf"<tool_call>\s*<function=({KEY})>", text)
        (schema, enforced), arguments, at = known.get(head[1], Parameters({})), {}, head.end()
        while found := PARAMETER.match(text, at):
            arguments[found[1]] = _value(schema, found[1]).read(found[2], enforced)
            at = found.end()
        tail = match(r"\s*</function>", text[at:])
        return [Call(head[1], arguments)], closed(text[at + tail.end() :], "</tool_call>")

    def rule(self, name: str, schema: Schema, strict: bool, quote: Quote) -> str:
        """Bare text ends only at the tag after its own, so each value's term takes that in too."""
        keys, required = list(_properties(schema)), schema.get("required", [])
        plain = isinstance(required, list) and all(x in keys for x in required)
        plain &= all(re.fullmatch(KEY, key) for key in keys)
        if not plain or (strict and assertions(schema) - OBJECT_KEYWORDS):
            raise SelfspecError(f"for this model, {name} must have plain properties as parameters")
        if len(keys) > MOST_PARAMETERS:
            raise SelfspecError(
                f"for this model, a call can be enforced with {MOST_PARAMETERS} parameters at "
                f"most, and {name} has {len(keys)}"
            )
        rules, (parameter, end) = Rules(name), ("<parameter=", "</function>")
        # From the last parameter back: the tags that may come next, and the rule that follows each.
        sequels = {end: ""}
        if not keys and schema.get("additionalProperties") is not False:
            sequels[parameter] = rules.prefix
            value = _ended(_value(schema, ""), strict, sequels, rules)
            rules.add(f"{rules.prefix}: /{KEY}>\\n/ ({value})")
        for key in reversed(keys):
            head = json.dumps(f"{key}>\n", ensure_ascii=False)
            own = f"{head} ({_ended(_value(schema, key), strict, sequels, rules)})"
            if key in required:
                sequels = {}
            skipped = f" | {sequels[parameter]}" if parameter in sequels else ""
            sequels[parameter] = rules.named(own + skipped)
        head = quote(f"<function={name}>\n")
        starts = " | ".join(f"{json.dumps(tag)} {rest}" for tag, rest in sequels.items())
        return "\n".join([f"{head} ({starts})", *rules.lines])


def _ended(value: BareValue, strict: bool, sequels: dict[str, str], rules: Rules) -> str:
    """A term for a value and the rest of its call."""
    cases = []
    if term := value.json_term(strict):
        name = rules.named(f'({term}) "\\n</parameter>\\n"')
        cases += [f"{name} {json.dumps(tag)} {rest}" for tag, rest in sequels.items()]
    if text := value.text_term():
        for tag, rest in sequels.items():
            whole = f'({text} & ~{HOLDS_AN_END}) "</parameter>" /{GAP}/ {json.dumps(tag)}'
            cases.append(f"{rules.named(whole, terminal=True)} {rest}")
    return " | ".join(cases)


def _properties(schema: Schema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _value(schema: Schema, key: str) -> BareValue:
    return BareValue(_properties(schema).get(key, schema.get("additionalProperties")), schema)
