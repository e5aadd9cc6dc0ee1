"""Arguments as Gemma 4 and LFM2 write them: what is read, and what a grammar lets through."""

import random

import jsonschema
import numpy as np
import pytest
import tiny
from served import chat_request

from selfspec.errors import SelfspecError
from selfspec.sampling.grammars import Grammars
from selfspec.serving.reply_grammar import reply_grammar
from selfspec.serving.tool_formats.literal_calls import Gemma, Pythonic
from selfspec.serving.tools import Tools
from selfspec.text.reasoning import ReasoningFormat

WORDS = tiny.tokenizer()
GRAMMARS = Grammars(WORDS, 259)
FRAMES = {
    Gemma: "<|tool_call>call:a-b{{{}}}<tool_call|>",
    Pythonic: "<|tool_call_start|>[a-b({})]<|tool_call_end|>",
}
NODE = {"$ref": "#/$defs/node"}
SCHEMA = {
    "properties": {
        "to": {"type": ["string", "null"], "enum": ["it's", None]},
        "from": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "Tree": NODE,
        "code": {"type": "string", "pattern": "^[a-z]$"},
        "odd:": {"anyOf": [{"const": 1}, {"const": 2.5}, {"type": "null"}]},
        "both": {"allOf": [NODE]},
    },
    "required": ["from"],
    "$defs": {
        "node": {"type": "object", "properties": {"next": NODE}, "additionalProperties": False}
    },
}


def constraint(form, schema, strict=True):
    tool = {"type": "function", "function": {"name": "a-b", "parameters": schema, "strict": strict}}
    asked = chat_request(tools=[tool], tool_choice=tool).tools
    lark = reply_grammar(GRAMMARS.literal, None, ReasoningFormat(), Tools.of(asked, form()))
    return GRAMMARS.constraint(lark, ())


def allowed(form, schema, arguments, strict=True):
    return constraint(form, schema, strict).complete(WORDS.encode(FRAMES[form].format(arguments)))


def read(form, text):
    ((_, arguments),), rest = form().read(text, {})
    assert not rest
    return arguments


@pytest.mark.parametrize(
    "form, written",
    [
        (Gemma, 'code:"a",from:[true,false],to:<|"|>it\'s<|"|>,Tree:{next:{}}'),
        (Pythonic, 'to="it\'s", from=[True, false], Tree={\'next\': {}}, code="a"'),
    ],
)
def test_a_model_keeps_its_own_way_of_writing(form, written):
    wanted = {"to": "it's", "from": [True, False], "Tree": {"next": {}}, "code": "a"}
    assert read(form, FRAMES[form].format(written)) == wanted
    assert allowed(form, SCHEMA, written)
    for wrong in ("it's", "its"), ("false", "false,true"), ('"a"', '"1"'), ("next", "last"):
        assert not allowed(form, SCHEMA, written.replace(*wrong))


@pytest.mark.parametrize(
    "form, written",
    [
        (Gemma, 'b:{c:[-1.5e3,null,<|"|>\\n"<|"|>]},a:<|"|><|"|>'),
        (Pythonic, r"""b={"c": [-1.5e3, None, '\\n"']}, a=''"""),
    ],
)
def test_a_schema_may_allow_anything(form, written):
    assert read(form, FRAMES[form].format(written)) == {"b": {"c": [-1500, None, '\\n"']}, "a": ""}
    assert allowed(form, {}, written)


def test_careless_python_is_read():
    written = r"""a = 'it's', b=(1,), c="\d\/\ud83d\ude42\x41", """
    wanted = {"a": "it's", "b": [1], "c": "\\d/🙂A"}
    assert read(Pythonic, FRAMES[Pythonic].format(written)) == wanted


@pytest.mark.parametrize("form", FRAMES)
def test_whatever_the_grammar_allows_fits_the_schema(form):
    seen, choose = set(), random.Random(0).choice
    for _ in range(15):
        grammar, ids = constraint(form, SCHEMA), []
        while not grammar.complete():
            ids.append(int(choose(np.flatnonzero(grammar.mask(np.zeros(259)) == 0))))
            grammar.push(ids[-1])
        jsonschema.validate(arguments := read(form, WORDS.decode(ids)), SCHEMA)
        seen |= arguments.keys()
    assert seen == SCHEMA["properties"].keys()


@pytest.mark.parametrize("form", FRAMES)
@pytest.mark.parametrize(
    "schema, reason",
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"a": {}}, "minProperties": 1}, "plain properties"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(form, schema, reason):
    assert allowed(form, schema, "a:[1,1]" if form is Gemma else "a=[1, 1]", strict=False)
    with pytest.raises(SelfspecError, match=reason):
        constraint(form, schema)


def test_a_schema_that_would_make_a_huge_grammar_is_refused():
    properties = {f"p{n}": NODE | {"maxProperties": n} for n in range(400)}
    with pytest.raises(SelfspecError, match="too large for this model"):
        constraint(Gemma, {"properties": properties, "$defs": SCHEMA["$defs"]})


def test_a_text_in_triple_quotes_loses_them_all():
    calls, _ = Pythonic().read(FRAMES[Pythonic].format("a='''it's''', b='', c=\"\"\"x\"\"\""), {})
    assert calls[0].arguments == {"a": "it's", "b": "", "c": "x"}
