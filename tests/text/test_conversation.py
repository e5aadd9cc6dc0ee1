"""Conversations and tools that a chat template refuses, or does not show whole."""

import json
from itertools import product

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from selfspec.errors import SelfspecError
from selfspec.options import Options
from selfspec.text.prompts import PromptFormat

WORDS = PromptFormat(tiny.tokenizer(end="</s>"), 9999, 999)
TURNS = (
    "{% for m in messages if SHOWN %}[{{ m.role }}]{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}({% for k, v in c.function.arguments | items %}"
    "{{ k }}={{ v }}{% endfor %}){% endfor %}{% endfor %}"
)


def showing(condition="true"):
    return TURNS.replace("SHOWN", condition)


def refusing(condition, among="true"):
    check = f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    return f"{{% for m in messages if {among} %}}{check}{{% endfor %}}"


ONE_SYSTEM = refusing("m.role == 'system' and not loop.first")
ALTERNATING = refusing(
    "m.role != loop.cycle('user', 'assistant') or not (m.content or m.role == 'user')",
    "m.role in ('user', 'assistant') and not m.tool_calls",
)
TEMPLATES = {
    "any": showing(),
    "one system": ONE_SYSTEM + showing(),
    "drops later systems": showing("m.role != 'system' or m is sameas messages[0]"),
    "drops systems": showing("m.role != 'system'"),
    "alternating": ONE_SYSTEM + ALTERNATING + showing(),
    "results follow calls": refusing(
        "m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or "
        "loop.previtem.role == 'tool'))"
    )
    + showing(),
    "two roles": refusing("m.role != loop.cycle('user', 'assistant')") + showing(),
}


def conversation(text):
    """Each word is a message: a letter for its role, and its content or a call's arguments."""
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": word[1:]}}]}
        if word[0] == "c"
        else {"role": roles[word[0]], "content": word[1:]}
        for word in text.split()
    ]


def render(template, messages, **options):
    return WORDS.with_template(template).render(messages, Options(**options))


@pytest.mark.parametrize(
    "template, text, wanted",
    [
        ("any", "a1 s2 u3 u4 t5 a", "[assistant]1[system]2[user]3[user]4[tool]5[assistant]"),
        ("one system", "s1 d2 u3 a4 d5 u6", "[system]1\n\n2[user]3[assistant]4[user]5[user]6"),
        ("drops later systems", "s1 u1 s1", "[system]1[user]1[user]1"),
        ("drops systems", "s1 u2", "[user]1\n\n2"),
        ("alternating", "s1 a2 a3 u4 s5", "[system]1[user][assistant]2\n\n3[user]4\n\n5"),
        ("alternating", "u1 a u2", "[user]1\n\n2"),
        ("alternating", "u1 c{} t2 u3", "[user]1[assistant]()[tool]2[assistant]OK.[user]3"),
        ("alternating", "u1 a2 c{} t3 a4", "[user]1[assistant]2()[tool]3[assistant]4"),
        ("results follow calls", "t1", "[user]<tool_response>\n1\n</tool_response>"),
        ("any", 'c{"a":1} c{"a": cnull', '[assistant](a=1)[assistant](invalid_json={"a":)[assistant]()'),
        ("any", "c[1]", "[assistant](invalid_json=[1])"),
    ],
)  # fmt: skip
def test_a_conversation_changes_only_as_far_as_the_template_needs(template, text, wanted):
    assert render(TEMPLATES[template], conversation(text)) == wanted


@given(st.sampled_from(list(TEMPLATES)), st.lists(st.sampled_from("sduatc"), min_size=1))
def test_every_message_reaches_the_model_once_and_in_order(template, roles):
    text = " ".join(f"{role}#{number}#" for number, role in enumerate(roles))
    shown = render(TEMPLATES[template], conversation(text)).split("#")[1::2]
    assert shown == [str(number) for number in range(len(roles))]


def test_a_template_that_encodes_a_text_has_not_dropped_it():
    template = "{% for m in messages %}{{ m.role }}{{ m.content | upper | tojson }}{% endfor %}"
    assert render(template, conversation('s"a" ub')) == 'system"\\"A\\""user"B"'


def test_a_repair_keeps_typed_markers_as_text_and_the_last_message_open():
    prompts = WORDS.with_template(TEMPLATES["alternating"])
    assert tiny.END not in prompts.encode(conversation("u1 s</s> c</s> t</s> u2"))
    options = Options(continue_final_message=True)
    assert prompts.render(conversation("u1 u2 a3"), options) == "[user]1\n\n2[assistant]3"


def test_what_no_repair_helps_is_refused_for_the_first_reason():
    with pytest.raises(SelfspecError, match="refused it: 2"):
        render("{{ raise_exception(messages | length | string) }}", conversation("u1 u2"))
    with pytest.raises(SelfspecError, match="tool_calls"):
        render(showing(), [{"role": "assistant", "tool_calls": 1}])


SPELLING = (
    "{% macro spell(x) %}{{ x.type }}{{ '?' if x.nullable }}{{ x.description }}"
    "{% if x.type == 'string' %}{{ x.enum }}{% elif x.type == 'array' %}[{{ spell(x['items']) }}]"
    "{% elif x.type == 'object' %}({% for key, own in x.properties | items %}"
    "{{ key }}:{{ spell(own) }} {% endfor %}){% endif %}{% endmacro %}"
    "{{ spell(tools[0].function.parameters) }}"
)
TEXT, NULL, PLACE = {"type": "string"}, {"type": "null"}, {"$ref": "#/$defs/Place"}
DEFINED = {
    "Place": {"type": "object", "properties": {"city": TEXT}},
    "Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}},
}


def shown(template, own, defined=DEFINED):
    schema = {"type": "object", "properties": {"a": own}, "$defs": defined}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    before = json.dumps(tools)
    text = render(template, "Hi", tools=tools)
    assert json.dumps(tools) == before
    return text


@pytest.mark.parametrize(
    "own, wanted",
    [
        ({"anyOf": [PLACE, NULL], "description": "!"}, "object?!(city:string )"),
        ({"type": "array", "items": {"allOf": [PLACE, {"properties": {"zip": TEXT}}]}},
         "array[object(city:string zip:string )]"),
        ({"type": ["string", "null"], "enum": ["x"]}, "string?['x']"),
        ({"oneOf": [{"const": "x"}]}, "string['x']"),
        ({"$ref": "#/$defs/Place/properties/city"}, "string"),
        ({"$ref": "#/$defs/Node"}, "object(next:objectA Node() )"),
        ({"anyOf": [PLACE, {"const": 1}]},
         f"['object', 'integer']One of: {json.dumps([DEFINED['Place'], {'const': 1}])}"),
        ({"$ref": "#/$defs/none", "anyOf": 1, "allOf": [True]}, ""),
    ],
)  # fmt: skip
def test_a_schema_is_spelled_out_for_a_template_that_cannot_follow_it(own, wanted):
    assert shown(SPELLING, own) == f"object(a:{wanted} )"
    whole = json.loads(shown("{{ tools[0].function.parameters | tojson }}", own))
    assert whole["properties"]["a"] == own and whole["$defs"] == DEFINED


def test_a_template_that_fails_on_any_tool_of_ours_has_hidden_nothing():
    template = "{{ tools[0].function.parameters.properties.a | tojson }}"
    assert json.loads(shown(template, PLACE)) == PLACE


def test_an_optional_enum_loses_its_null_default():
    template = SPELLING.replace("{{ x.enum }}", "{{ x.enum }}{{ '=' + x.default | default('') }}")
    own = {"anyOf": [{"enum": ["x"]}, NULL], "default": None}
    assert shown(template, own) == "object(a:string?['x']= )"


@pytest.mark.parametrize("keyword", ["properties", "anyOf", "allOf"])
@pytest.mark.parametrize("count", [20, 2000])
def test_references_that_double_at_each_step_keep_the_prompt_in_proportion(keyword, count):
    def twice(number):
        following = {"$ref": f"#/$defs/{number + 1}"}
        parts = dict.fromkeys("ab", following) if keyword == "properties" else [following] * 2
        return {"type": "object", keyword: parts}

    defined = {str(number): twice(number) for number in range(count)}
    assert len(shown(SPELLING, {"$ref": "#/$defs/0"}, defined)) < 12 * len(json.dumps(defined))


def test_references_that_spell_one_place_in_many_ways_keep_the_prompt_in_proportion():
    defined = {"abcdef": (inner := {"type": "string", "description": "x" * 20_000})}
    spellings = map("".join, product(*((x, f"%{ord(x):x}") for x in "abcdef")))
    for _ in range(30):
        inner = {"type": "array", "items": inner}
    nested = ("abcdef" + "/items" * depth for depth in range(30))
    for names, definitions in (spellings, defined), (nested, {"abcdef": inner}):
        own = {"type": "object", "properties": {x: {"$ref": f"#/$defs/{x}"} for x in names}}
        assert 20_000 < len(shown(SPELLING, own, definitions)) < 12 * 20_000
