"""`--template`: a prompt made from a record's fields."""

import json
from string import Formatter
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.prompt_file.shapes import IDS, PROMPTS, key

_BRACES = "write {{ and }} for braces that are part of the text"


class Template:
    """A field's name is taken as it stands: unlike in `str.format`, it has no attributes."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(Formatter().parse(text))
        except ValueError as error:
            raise SelfspecError(f"cannot read the template ({error}); {_BRACES}") from error
        if any(name == "" or spec or conversion for _, name, spec, conversion in self._parts):
            raise SelfspecError(f"a template's field is a plain name, as in {{review}}; {_BRACES}")
        self.names = [key(name) for _, name, _, _ in self._parts if name]
        if not self.names:
            raise SelfspecError("the template names no field, as {review} would")

    def applied(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with its new prompt. The fields that went into that set nothing else."""
        used = {*PROMPTS, *self.names} - {*IDS}
        others = {name: value for name, value in record.items() if name not in used}
        return others | {"prompt": self._fill(record)}

    def _fill(self, record: dict[str, Any]) -> str:
        if missing := [name for name in self.names if record.get(name) is None]:
            known = ", ".join(name for name, value in record.items() if value is not None)
            raise SelfspecError(f'the template needs "{missing[0]}", but the fields are {known}')
        return "".join(
            text + (_as_text(record[key(name)]) if name else "") for text, name, _, _ in self._parts
        )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
