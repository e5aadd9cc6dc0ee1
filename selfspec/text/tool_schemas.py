"""Rewrites a tool's schema for a chat template that spells it out, and knows few keywords."""

import json
from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Any

from selfspec.errors import SelfspecError
from selfspec.text.schemas import DEFINITIONS, Schema, referred, types_of, values_of, with_parts

DEEPEST = 24  # References within references. A template recurses as deep as the schema goes.
GROWTH = 4  # First copies of definitions may add this many times the schema, and so may repeats.
UNIONS = "anyOf", "oneOf"


def followable(tools: list[Any], hidden: Collection[str]) -> list[Any]:
    """`tools` without the `hidden` keywords."""

    def rewritten(tool: Any) -> Any:
        if not isinstance(tool, Mapping):
            return tool
        if "function" in tool:
            return {**tool, "function": rewritten(tool["function"])}
        if not isinstance(schema := tool.get("parameters"), Mapping):
            return tool
        return {**tool, "parameters": Flattener(schema).flat(schema, hidden, (id(schema),))}

    try:
        return [rewritten(tool) for tool in tools] if hidden else tools
    except RecursionError as error:
        raise SelfspecError("the parameters of a tool are too deep") from error


def hidden_keywords(render: Callable[[list[Any]], str]) -> set[str]:
    """Those that a template does not follow. `render` shows it a property behind each."""
    inner = {"type": "object", "properties": {"inner_property": {"type": "string"}}}

    def show(own: Schema) -> str | None:
        defined = {"$defs": {"Inner": inner}} if "$ref" in own else {}
        schema = {"type": "object", "properties": {"outer": own}, **defined}
        function = {"name": "probe", "description": "", "parameters": schema}
        try:
            return render([{"type": "function", "function": function}])
        except SelfspecError:
            return None

    if show({"type": "string"}) is None:  # It fails for some other reason.
        return set()
    probes: dict[str, Schema] = {key: {key: [inner]} for key in ("allOf", *UNIONS)}
    probes |= {"$ref": {"$ref": "#/$defs/Inner"}, "type": inner | {"type": ["object", "null"]}}
    return {key for key, own in probes.items() if "inner_property" not in (show(own) or "")}


class Flattener:
    def __init__(self, root: Schema) -> None:
        self._root = root
        # By whether a copy is a repeat.
        self._room = dict.fromkeys([False, True], GROWTH * _size(root))
        self._shown: set[int] = set()  # By `id`, since a pointer has many spellings.

    def flat(self, schema: Any, hidden: Collection[str], within: tuple[int, ...]) -> Any:
        """`within` holds the `id` of each definition that led to it."""
        if not isinstance(schema, Mapping):
            return schema
        dropped = DEFINITIONS if "$ref" in hidden else ()
        own = {key: value for key, value in schema.items() if key not in dropped}
        unions = [x for x in UNIONS if x in hidden and isinstance(own.get(x), list)]
        cases = [case for key in unions for case in own.pop(key)]
        own = with_parts(own, lambda part: self.flat(part, hidden, within))
        if "$ref" in hidden and "$ref" in own:
            own = _merged(self._inlined(own.pop("$ref"), hidden, within), own)
        if "allOf" in hidden and isinstance(own.get("allOf"), list):
            own = _merged(*own.pop("allOf"), own)
        if cases:
            own = self._with_cases(own, cases, hidden, within)
        if "type" in hidden and isinstance(own.get("type"), list):
            own |= _typed(own["type"])
        return own

    def _inlined(self, pointer: Any, hidden: Collection[str], within: tuple[int, ...]) -> Any:
        """Where that would have no end, or take too much room, it is only named."""
        if (target := referred(self._root, pointer)) is None:
            return {"$ref": pointer}
        repeated = id(target) in self._shown
        if id(target) in within or len(within) > DEEPEST or self._room[repeated] < 0:
            name = pointer.rpartition("/")[2] if "/" in pointer else "set of these parameters"
            kind = target.get("type")
            return {"type": kind if isinstance(kind, str) else "object", "description": f"A {name}"}
        self._room[repeated] -= _size(target)
        self._shown.add(id(target))
        return self.flat(target, hidden, (*within, id(target)))

    def _with_cases(
        self, own: Schema, cases: list[Any], hidden: Collection[str], within: tuple[int, ...]
    ) -> dict[str, Any]:
        """One case besides null takes the union's place. Several go into its description."""
        others = [x for x in cases if not isinstance(x, Mapping) or types_of(x) != ["null"]]
        nullable = {"nullable": True} if len(others) < len(cases) else {}
        if len(others) == 1:
            case = _merged(self.flat(others[0], hidden, within))
            listed = {**_typed(types_of(case)), "enum": values_of(case)} if values_of(case) else {}
            if own.get("default", "") is None:  # Some templates fail on it, beside an enum.
                own = {key: value for key, value in own.items() if key != "default"}
            return _merged(case, listed, nullable, own)
        shown = [_merged(self.flat(x, {"$ref"} & set(hidden), within)) for x in others]
        listed_cases = json.dumps(shown, ensure_ascii=False, default=str)
        description = f"{own.get('description', '')} One of: {listed_cases}".lstrip()
        types = _typed([kind for case in shown for kind in types_of(case)])
        return _merged(types, nullable, own, {"description": description})


def _typed(types: list[Any]) -> dict[str, Any]:
    """In OpenAPI's way, which such templates were written for."""
    others = list(dict.fromkeys(x for x in types if isinstance(x, str) and x != "null"))
    if not others:
        return {}
    nullable = {"nullable": True} if "null" in types else {}
    return {"type": others[0] if len(others) == 1 else others, **nullable}


def _merged(*schemas: Any) -> dict[str, Any]:
    """It has the properties of them all. For any other keyword, the last wins."""
    merged: dict[str, Any] = {}
    for schema in (x for x in schemas if isinstance(x, Mapping)):
        for key, value in schema.items():
            if key == "properties" and type(merged.get(key)) is type(value) is dict:
                merged[key].update(value)
            elif key == "required" and type(merged.get(key)) is type(value) is list:
                merged[key].extend(value)
            else:
                merged[key] = copy(value)
    return merged


def _size(schema: Schema) -> int:
    return len(json.dumps(schema, default=str))
