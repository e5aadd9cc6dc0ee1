"""Chat templates in Jinja, with the helpers that transformers gives them.

A template comes from a stranger, so it runs in Jinja's sandbox, on plain data alone.
"""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        # Jinja's own are classes, whose attributes a template could reach.
        "dict": lambda *pairs, **named: dict(*pairs, **named),
        "namespace": _namespace,
    }
    return environment.from_string(source)


def is_plain(value: Any) -> bool:
    """Whether it is made of JSON's types, and of no subclass of them."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Scope:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError("a template may not set a private attribute")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **named: Any) -> Namespace:
    made = _Namespace()
    for name, value in dict(*pairs, **named).items():
        made[name] = value
    return made


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own would escape HTML and sort the keys."""
    if layout.keys() - {"indent", "separators", "sort_keys"}:
        raise TemplateError("tojson has no such argument")
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
