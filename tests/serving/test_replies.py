"""Replies as real models write them. The parser and the grammar must take each in the same way."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import openai
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from served import chat_request, serving
from tool_calls import CALLS, FORMATS, TOOLS, Reciter, speaking

from selfspec.errors import SelfspecError
from selfspec.sampling.grammars import Grammars, json_rule
from selfspec.serving.events import End
from selfspec.serving.reply_grammar import reply_grammar
from selfspec.serving.reply_parser import ReplyParser
from selfspec.serving.tool_formats import format_of
from selfspec.serving.tool_formats.qwen import MOST_PARAMETERS
from selfspec.serving.tools import Tools
from selfspec.text.reasoning import ReasoningFormat
from selfspec.text.stream import TextStream

QWEN, LLAMA, GRANITE = "<tool_call><function=<parameter=", "ipython", "<|tool_call|>"
NONE, BEGUN, EXPECTED = (
    ReasoningFormat(),
    *(ReasoningFormat.after(x, "<think>") for x in ("<think>", "")),
)
TEXT, NULL, NUMBER = {"type": "string"}, {"type": "null"}, {"type": "integer"}
ENDED = End("stop")
BYTES = tiny.tokenizer()


@cache
def vocabulary(template, special):
    words = speaking(template, special=special)
    return words, Grammars(words, 259)


def tool(properties, strict=False, **more):
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": "f", "parameters": parameters, "strict": strict}
    return [{"type": "function", "function": function}]


class Asked:
    """A request, as its reply's parser and grammar see it."""

    def __init__(self, template, tools=TOOLS, reasoning=NONE, content=None, special=False, **more):
        asked = chat_request(tools=tools, **more).tools
        self.tools = Tools.of(asked, format_of(template), shaped=content is not None)
        self.reasoning, self.content = reasoning, content and json_rule(content)
        self.words, self.grammars = vocabulary(template, special)

    def parse(self, text, cuts=(), ending=ENDED):
        parser, ends = ReplyParser(self.reasoning, self.tools), sorted(cuts)
        spans = zip([0, *ends], [*ends, None], strict=True)
        parts = [parser.push(text[a:b], ending if b is None else None) for a, b in spans]
        reasoning, content, calls = zip(*parts, strict=True)
        return "".join(reasoning), "".join(content), [call for some in calls for call in some]

    def read(self, text):
        assert self.parse(text) == self.parse(text, range(len(text)))
        return self.parse(text)

    def constraint(self):
        lark = reply_grammar(self.grammars.literal, self.content, self.reasoning, self.tools)
        return self.grammars.constraint(lark, [tiny.END])

    def allows(self, text, spelled=False):
        """If it is `spelled`, it has no special tokens."""
        constraint = self.constraint()
        for token in [*(BYTES if spelled else self.words).encode(text), tiny.END]:
            if constraint.complete():
                return token == tiny.END
            if constraint.mask(np.zeros(259))[token]:
                return False
            constraint.push(token)
        return True


def written(template):
    """`CALLS`, as a grammar has them."""
    return FORMATS[template].replace(', "id": "a1b2c3d4e"', "").replace('"type": "function", ', "")


def tagged(**values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


@pytest.mark.parametrize("template", FORMATS)
def test_a_call_counts_whatever_stands_before_it(template):
    asked, calls = Asked(template), written(template)
    assert asked.read(f"A.\n{calls}\nB.\n{calls} C.\n") == ("", "A.\nB. C.", CALLS * 2)
    broken = f"Use {asked.tools.format.openers[0]} so."
    assert asked.read(f"{broken}\n{calls}") == ("", broken, CALLS)
    unknown = calls.replace("time", "other").replace("note", "other")
    assert asked.read(f"{unknown}\n{calls}") == ("", unknown, CALLS)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("template", [x for x in FORMATS if x != LLAMA])
def test_a_grammar_lets_prose_stand_between_calls(template, special):
    calls = written(template)
    asked = Asked(template, [*TOOLS, *tool({}, strict=True)], special=special)
    assert asked.allows(f"A.\n{calls}\nB.\n{calls} C.")
    assert not asked.allows(f"A.\n{calls}\nB.\n{calls.replace('note', 'other')}")


@pytest.mark.parametrize("template", FORMATS)
def test_calls_count_if_they_end_the_reasoning_and_no_answer_follows(template):
    asked, calls = Asked(template, reasoning=BEGUN), written(template)
    for ending in "", "\n", "\n</think>\n\n":
        assert asked.read(f"Hm.\n{calls}{ending}") == ("Hm.", "", CALLS)
    assert asked.read(f"{calls} Or:\n{calls}") == (f"{calls} Or:", "", CALLS)
    assert asked.read(f"Hm.\n{calls}\nNo.") == (f"Hm.\n{calls}\nNo.", "", [])
    assert asked.read(f"Hm.\n{calls}</think>No.") == (f"Hm.\n{calls}", "No.", [])
    assert asked.read(f"{calls}</think>{calls}") == (calls, "", CALLS)
    single = Asked(template, reasoning=BEGUN, parallel_tool_calls=False)
    assert single.read(calls) == ("", "", CALLS[:1])


@pytest.mark.parametrize("template", FORMATS)
def test_calls_in_the_reasoning_do_not_count_if_the_reply_was_cut_off(template):
    asked, calls = Asked(template, reasoning=BEGUN), written(template)
    for ending in End("length"), End("stop", "No"), End("stop", "\n"):
        for cuts in (), range(len(calls)):
            assert asked.parse(f"Hm.{calls}", cuts, ending) == (f"Hm.{calls}", "", [])
            assert asked.parse(f"{calls}</think>", cuts, ending) == (calls, "", [])
            assert asked.parse(f"Hm.</think>{calls}", cuts, ending) == ("Hm.", "", CALLS)
    if tag := re.search("<[^<]*>$", calls):
        assert asked.parse(calls[: tag.start()], (), End("stop", tag[0])) == ("", "", CALLS)


def test_the_server_gives_a_call_in_the_reasoning_only_if_the_model_ended_with_it():
    thought = "<think>So " + written("<tool_call>").partition("\n<tool_call>")[0]
    reciter = Reciter(words := speaking("<think>"))
    with serving(words, logits_processors=[reciter], max_new_tokens=300, draft="none") as server:
        for rest, limits, count in [
            ("</think>No.", {"stop": "No"}, 0),
            (" no, wait", {"max_tokens": len(thought)}, 0),
            (" no, wait", {"stop": ["</tool_call>", "</think>"]}, 1),
            ("", {}, 1),
        ]:
            reciter.script = thought + rest
            for way in server.chat, server.streamed:
                assert len(way(tools=TOOLS, **limits).choices[0].message.tool_calls or ()) == count


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("reasoning, start", [(BEGUN, ""), (EXPECTED, "<think>")])
def test_a_call_in_the_reasoning_is_enforced(reasoning, start, choice, special):
    tools = tool({"a": {"enum": ["x"]}}, strict=True)
    asked = Asked(QWEN, tools, reasoning, special=special, tool_choice=choice)
    assert asked.allows(f"{start}Hm.{tagged(a='x')}")
    assert asked.allows(f"{start}Hm.{tagged(a='x')} Yes.</think>\n{tagged(a='x')}")
    for spelled in False, True:
        assert not asked.allows(f"{start}Hm.{tagged(a='y')}</think>", spelled)


@pytest.mark.parametrize("template", FORMATS)
def test_a_tag_that_is_spelled_out_does_not_escape_the_grammar(template):
    asked = Asked(template, special=True, parallel_tool_calls=False)
    assert asked.allows("Only words.", spelled=True)
    assert not asked.allows(written(template), spelled=True)
    assert not asked.allows(f"So: {written(template)}", spelled=True)


@pytest.mark.parametrize("content", [None, {"type": "object"}])
@pytest.mark.parametrize("opener", ["<tool_call>", "<|tool_call|>"])
def test_granite_may_begin_a_call_in_either_way(opener, content):
    asked = Asked(GRANITE, tool({"a": NUMBER}, strict=True), content=content, special=True)
    call = opener + '[{"name": "f", "arguments": {"a": 1}}]'
    assert asked.allows(call) and not asked.allows(call.replace("1", "true"))
    assert asked.read(call) == ("", "", [("f", {"a": 1})])


@pytest.mark.parametrize("template", FORMATS)
def test_content_that_has_a_schema_stays_whole(template):
    asked = Asked(template, content={"type": "object", "properties": {"name": TEXT}})
    text = json.dumps({"name": written(template).replace('"', "'")})
    assert asked.allows(text) and asked.read(text) == ("", text, [])
    assert asked.allows(written(template)) and asked.read(written(template)) == ("", "", CALLS)


PIECES = "<think>", "</think>", "<response>", "</response>", "<", " ", "\n", "a", "{"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.sampled_from(list(FORMATS)), st.sampled_from([None, TEXT]))
def test_the_parts_are_the_same_however_the_text_is_cut(data, template, content):
    reasoning = data.draw(st.sampled_from([NONE, BEGUN, EXPECTED, BEGUN._replace(wraps=True)]))
    asked, calls = Asked(template, reasoning=reasoning, content=content), written(template)
    pieces = st.sampled_from([*PIECES, *asked.tools.format.openers, calls, calls[:40]])
    text = data.draw(st.lists(pieces, max_size=8).map("".join))
    assert asked.parse(text, data.draw(st.lists(st.integers(0, len(text))))) == asked.read(text)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "text",
    ["<a>\n<parameter>b</parameter>\n</a>", "a\n</parameter>\nb", "</parameter>", "</function>",
     "<parameter=b>", "a\n</tool_call>\n", ""],
)  # fmt: skip
def test_a_bare_value_may_hold_tags(text, strict):
    asked = Asked(QWEN, tool({"a": TEXT, "b": TEXT}, strict), parallel_tool_calls=False)
    assert asked.read(tagged(a=text, b=text)) == ("", "", [("f", {"a": text, "b": text})])
    assert asked.allows(tagged(a=text, b=text))


def test_a_bare_value_cannot_smuggle_an_argument_past_a_strict_schema():
    asked = Asked(QWEN, tool({"a": TEXT, "b": NUMBER}, strict=True, required=["b"]))
    assert asked.allows(tagged(a="x", b=1))
    for end in "</parameter><parameter=c>\ny", "</parameter> </function></tool_call>":
        assert not asked.allows(tagged(a=f"x{end}", b=1))
    xml = "<function>\n <parameter>a</parameter>\n</function>\n</api>"
    assert Asked(QWEN, tool({"a": TEXT})).read(tagged(a=xml))[2] == [("f", {"a": xml})]


def test_arguments_that_are_not_enforced_may_come_in_any_order():
    asked = Asked(QWEN, tool({"a": NUMBER, "b": TEXT}), parallel_tool_calls=False)
    assert asked.allows(tagged(b="x", a=1)) and asked.allows(tagged())


LIST = {"type": "array", "items": TEXT}
DEFINED = {"$defs": {"some": {"anyOf": [NUMBER, NULL]}, "loop": {"$ref": "#/$defs/loop"}}}
BARE = [  # A schema, what the model writes, and what it means.
    ({"oneOf": [TEXT, NULL]}, "true", "true"),
    ({"anyOf": [TEXT, NUMBER]}, "7", 7),
    ({"anyOf": [TEXT, NUMBER]}, "7.5", "7.5"),
    ({"anyOf": [TEXT, LIST]}, '["a"]', ["a"]),
    ({"anyOf": [TEXT, LIST]}, '{"a": 1}', '{"a": 1}'),
    ({"allOf": [{"$ref": "#/$defs/some"}]}, "7", 7),
    ({"anyOf": [{"$ref": "#/properties/b"}, NULL]}, "7", "7"),
    ({"type": "string", "minLength": 1}, '"a"', '"a"'),
    ({"type": "string", "minLength": 2}, "a\n\\b", "a\n\\b"),
    ({"type": "string", "maxLength": 2}, '"ab"', "ab"),
    ({"type": ["string", "null"], "minLength": 9}, "None", None),
    ({"type": "string", "format": "path", "x-note": 1}, "1", "1"),
    ({"type": "string", "pattern": "^[0-9]+$"}, '"12"', "12"),
    ({"enum": ["1", 2]}, "1", "1"),
    ({}, "some words", "some words"),
]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("schema, text, value", BARE)
def test_a_bare_value_means_what_its_schema_says(schema, text, value, strict):
    asked = Asked(QWEN, tool({"a": schema, "b": TEXT}, strict, **DEFINED), tool_choice="required")
    free = Asked(QWEN, tool({"a": schema, "b": TEXT}, **DEFINED))
    assert asked.read(tagged(a=text))[2] == free.read(tagged(a=text))[2] == [("f", {"a": value})]
    assert asked.allows(tagged(a=text))


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"type": "string", "pattern": r"\S", "maxLength": 9}, '"a"', '"a"'),
        ({"type": "string", "pattern": "(?=a)", "minLength": "1"}, '"a"', '"a"'),
        ({"type": "string", "pattern": 1, "maxLength": -1}, "1", "1"),
        ({"type": "string", "format": "date"}, '"2020-01-01"', "2020-01-01"),
        (LIST, "['a', \"b\"]", ["a", "b"]),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        (TEXT, "[" * 5000, "[" * 5000),
    ],
    ids=range(7),
)
def test_a_bare_value_that_no_grammar_has_shaped_is_read_too(schema, text, value):
    asked = Asked(QWEN, tool({"a": schema}, **DEFINED))
    assert asked.parse(tagged(a=text))[2] == [("f", {"a": value})]


def test_whatever_bare_values_a_strict_grammar_allows_fit_the_schema():
    schemas = [schema for schema, _, _ in BARE] + [{"anyOf": [TEXT, NUMBER | {"minimum": 9}]}]
    pieces = "1", "a", "[", "]", '"', " ", "\n", "null", "{}", "</parameter>", "<parameter=b>"
    chance, count = random.Random(0), 0
    for schema in schemas:
        tools = tool({"a": schema, "b": TEXT}, strict=True, **DEFINED)
        asked = Asked(QWEN, tools)
        for _ in range(60):
            text = tagged(a="".join(chance.choices(pieces, k=chance.randint(1, 3))))
            if asked.allows(text):
                ((_, arguments),) = asked.parse(text)[2]
                jsonschema.validate(arguments, asked.tools.parameters["f"].schema)
                count += 1
    assert count > 300


UNENFORCEABLE = [
    {"type": "string", "pattern": r"(a)\1", "maxLength": 3},
    {"type": "string", "pattern": r"\bx", "maxLength": 3},
    {"type": "string", "maxLength": 3, "minLength": 4},
    {"type": "string", "maxLength": 3, "$ref": "#/nowhere"},
    {"anyOf": [{"type": "string", "maxLength": 3, "format": "iri", "not": {"const": "z"}}]},
]


@pytest.mark.parametrize("schema", UNENFORCEABLE)
@pytest.mark.parametrize(
    "template, call",
    [
        ("<tool_call>", '<tool_call>\n{"name": "f", "arguments": {"a": "X"}}\n</tool_call>'),
        (QWEN, tagged(a='"X"')),
        ("<|tool_call_start|>", '<|tool_call_start|>[f(a="X")]<|tool_call_end|>'),
    ],
    ids=range(3),
)
def test_a_loose_function_loses_only_what_cannot_be_enforced(template, call, schema):
    asked = Asked(template, tool({"a": schema}), tool_choice="required")
    assert asked.allows(call) and not asked.allows(call.replace("X", "long"))
    with pytest.raises(SelfspecError):
        Asked(template, tool({"a": schema}, strict=True, required=["a"])).constraint()


@pytest.mark.parametrize("template", ["<tool_call>", QWEN, "<|tool_call>"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"type": "str", "required": True}, "b": "text"}, "required": ["c"]},
        {"properties": [], "patternProperties": {"(?!a)": {}}, "additionalProperties": False},
        {"properties": {"a": {"enum": [], "anyOf": []}}, "required": "a"},
    ],
)
def test_a_loose_function_may_be_malformed(template, schema):
    asked = Asked(template, tool(**schema), tool_choice="required")
    assert not asked.allows("No call.")


@pytest.mark.parametrize("kind", ["dict", "OBJECT", ["object", "null"], ["null", "dict"], [{}]])
def test_parameters_are_an_object_whatever_its_type_is_called(kind):
    place = {"type": kind, "properties": {"zip": TEXT}, "required": ["zip"]}
    tools = tool(**place | {"properties": {"zip": TEXT, "near": place}})
    assert Asked(QWEN, tools).read(tagged(zip=12345))[2] == [("f", {"zip": "12345"})]
    asked = Asked("<tool_call>", tools, tool_choice="required")
    call = '<tool_call>\n{"name": "f", "arguments": X}\n</tool_call>'
    assert asked.allows(call.replace("X", '{"zip": "1", "near": {"zip": "2"}}'))
    for arguments in '{"x": 1}', "{}", "5", "null", '{"zip": "1", "near": {}}':
        assert not asked.allows(call.replace("X", arguments))


def test_a_type_in_capitals_decides_a_bare_value_too():
    tools = tool({"zip": {"type": "STRING"}, "floor": {"type": "INTEGER"}})
    calls = Asked(QWEN, tools).read(tagged(zip=12345, floor=3))[2]
    assert calls == [("f", {"zip": "12345", "floor": 3})]


def test_a_strict_function_must_take_an_object():
    for kind in "dict", "string":
        with pytest.raises(SelfspecError, match="f cannot be strict: its type is not object"):
            Asked(QWEN, tool({}, strict=True, type=kind))


@pytest.mark.parametrize("schema", [TEXT, LIST, {"anyOf": [TEXT, NUMBER]}])
def test_too_many_bare_values_are_refused_with_the_limit(schema):
    properties = {f"p{number}": schema for number in range(MOST_PARAMETERS)}
    Asked(QWEN, tool(properties), BEGUN, tool_choice="required").constraint()
    with pytest.raises(SelfspecError, match="160 parameters at most, and f has 161"):
        Asked(QWEN, tool(properties | {"more": TEXT}), tool_choice="required").constraint()


def test_bare_values_that_would_make_a_huge_grammar_are_refused():
    long = {"$ref": "#/$defs/some", "description": "a" * 400}
    properties = {f"p{number}": long for number in range(MOST_PARAMETERS)}
    with pytest.raises(SelfspecError, match="too large for this model"):
        Asked(QWEN, tool(properties, strict=True, **DEFINED)).constraint()


def test_parameters_may_be_a_reference():
    node = {"type": "object", "properties": {"a": TEXT, "next": {"$ref": "#/$defs/node"}}}
    schema = {"$ref": "#/$defs/node", "$defs": {"node": node}}
    function = {"name": "f", "parameters": schema, "strict": True}
    asked = Asked(QWEN, [{"type": "function", "function": function}])
    call = tagged(a=1, next='{"a": "2"}')
    assert asked.allows(call) and asked.read(call)[2] == [("f", {"a": "1", "next": {"a": "2"}})]


@pytest.mark.parametrize(
    "reasoning, text, stops, wanted",
    [
        (BEGUN, "a\nb</think>\n\nc\nd", ["\n"], ("a\nb</think>\n\nc", "\n")),
        (EXPECTED, "\n<think>a</think>bac", ["<", "c", "a"], ("\n<think>a</think>b", "a")),
        (NONE, "[THINK]a", ["a"], ("[THINK]a", None)),
        (EXPECTED, "<this", ["<t"], ("", "<t")),
        (EXPECTED, "<thi", ["h"], ("<t", "h")),
        (BEGUN, "a</think>b", ["</think>"], ("a", "</think>")),
        (NONE._replace(possible=False), "<think>a", ["a"], ("<think>", "a")),
        (None, "<think>a", ["a"], ("<think>", "a")),
    ],
)
def test_a_stop_string_waits_for_the_answer(reasoning, text, stops, wanted):
    stream = TextStream(BYTES, stops, reasoning=reasoning)
    said = "".join(stream.push(token) for token in BYTES.encode(text) if not stream.stopped)
    assert (said + stream.close(), stream.stop) == wanted


@pytest.mark.parametrize("opened", ["", "<think>"])
def test_a_model_that_wants_prose_gives_the_schemas_content_and_no_call(opened):
    reciter = Reciter(words := speaking(opened, opened))

    def leaning(ids, scores):
        return scores + 50 * (torch.arange(259) == words.encode("<")[0])

    thought = "<think>Hm</think>\n" if opened else ""
    shaped = dict(tools=TOOLS, extra_body={"json_schema": {"const": 7}})
    with serving(words, logits_processors=[leaning, reciter], max_new_tokens=300) as server:
        reciter.script = f"{thought}It is seven."
        assert server.chat(**shaped).choices[0].message.content == "7"
        reciter.script = thought + written("<tool_call>")
        assert len(server.chat(**shaped).choices[0].message.tool_calls) == 2


@pytest.mark.parametrize(
    "template, special, shape, first",
    [
        ("[TOOL_CALLS]", True, {"json_schema": {"type": ["array", "integer"]}}, "["),
        ("<tool_call>", False, {"regex": "<a>|1"}, "<"),
        ("<think>", False, {"regex": "1"}, "<"),
    ],
)
def test_tools_leave_the_odds_of_content_and_reasoning_as_they_were(
    template, special, shape, first
):
    words = speaking(template, special=special)

    def fixed(ids, scores):
        scores = torch.full_like(scores, -30)
        scores[..., words.encode(f"S{first}1")] = torch.tensor([3.0, 0, -1])
        return scores

    with serving(words, logits_processors=[fixed], max_new_tokens=1) as server:
        for tools in [], TOOLS:
            assert server.chat(tools=tools, extra_body=shape).choices[0].message.content == first


def test_the_server_stops_after_the_reasoning_and_names_a_function_that_it_refuses():
    reciter = Reciter(words := speaking("<think>", "<think>"), "<think>So. Hm</think>No. More")
    with serving(words, logits_processors=[reciter], max_new_tokens=99) as server:
        for way in server.chat, server.streamed:
            message = way(stop=".").choices[0].message
            assert (message.reasoning_content, message.content) == ("So. Hm", "No")
        tools = [*TOOLS, *tool({"a": UNENFORCEABLE[0]}, strict=True)]
        with pytest.raises(openai.BadRequestError, match=r"f cannot be strict.*backreferences"):
            server.chat(tools=tools)
