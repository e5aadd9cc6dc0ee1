"""Calls with a tag for each argument."""

import json
import re
import zlib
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
    closed,
    match,
)
from selfspec.serving.tool_formats.json_calls import Hermes
from selfspec.text.schemas import Schema

KEY = r"[^>\n]+"
# Nothing is escaped, so a closing tag ends a value only if what follows it belongs to the call.
GAP = r"[ \t\r\n]*"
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
        """A value's term takes in the tag that follows it, so each leads on to the next."""
        keys, required = list(_properties(schema)), schema.get("required", [])
        plain = isinstance(required, list) and all(x in keys for x in required)
        plain &= all(re.fullmatch(KEY, key) for key in keys)
        if not plain or (strict and assertions(schema) - OBJECT_KEYWORDS):
            raise SelfspecError(f"for this model, {name} must have plain properties as parameters")
        prefix, rules = f"of_{zlib.crc32(name.encode()):x}", list[str]()
        following, may_end = "", True  # The rule for the parameters that are left, if any.
        if not keys and schema.get("additionalProperties") is not False:
            following = prefix
            value, terminals = _ended(prefix, _value(schema, ""), strict, following, may_end)
            rules += [f"{prefix}: /{KEY}>\\n/ ({value})", *terminals]
        for number, key in enumerate(reversed(keys)):
            own, head = f"{prefix}_{number}", json.dumps(f"{key}>\n", ensure_ascii=False)
            value, terminals = _ended(own, _value(schema, key), strict, following, may_end)
            skipped = f" | {following}" if following and key not in required else ""
            rules += [f"{own}: {head} ({value}){skipped}", *terminals]
            following, may_end = own, may_end and key not in required
        starts = (f"{json.dumps(tag)} {rest}" for tag, rest in _sequels(following, may_end))
        head = quote(f"<function={name}>\n")
        return "\n".join([f"{head} ({' | '.join(starts)})", *rules])


def _sequels(following: str, may_end: bool) -> list[tuple[str, str]]:
    """The tags that may come next, each with the rule for what comes after it."""
    sequels = [("<parameter=", following)] if following else []
    return [*sequels, ("</function>", "")] if may_end else sequels


def _ended(
    name: str, value: BareValue, strict: bool, following: str, may_end: bool
) -> tuple[str, list[str]]:
    """A term for a value and the rest of its call, and the terminals that it refers to."""
    text, other = value.text_term(), value.json_term(strict)
    cases, terminals = [], []
    for number, (tag, rest) in enumerate(_sequels(following, may_end)):
        if other:
            cases.append(f'({other}) "\\n</parameter>\\n" {json.dumps(tag)} {rest}')
        if text:
            terminal = f"{name.upper()}_TEXT{number}"
            end = f'"</parameter>" /{GAP}/ {json.dumps(tag)}'
            terminals.append(f"{terminal}: ({text} & ~{HOLDS_AN_END}) {end}")
            cases.append(f"{terminal} {rest}")
    return " | ".join(cases), terminals


def _properties(schema: Schema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _value(schema: Schema, key: str) -> BareValue:
    return BareValue(_properties(schema).get(key, schema.get("additionalProperties")), schema)
