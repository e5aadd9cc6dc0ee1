"""Tool calls and reasoning, in each format."""

import json
from itertools import product

import jsonschema
import openai
import pytest
import tiny
from served import HI, chat_request, serving
from tool_calls import CALLS, FORMATS, TIME, TOOLS, Reciter, speaking

from selfspec.engine.generation import OWNER
from selfspec.pipeline import Pipeline
from selfspec.serving.chat import chat_replies
from selfspec.serving.events import End
from selfspec.serving.reply_parser import ReplyParser
from selfspec.serving.tool_formats import format_of
from selfspec.serving.tools import Tools
from selfspec.text.reasoning import ReasoningFormat

END = End("stop")
HERMES = FORMATS["<tool_call>"]
FIRST = HERMES[: HERMES.index("\n<tool_call>")]
# Starting a server is slow, so the later formats, which share these ones' code, get fewer.
SERVED = list(FORMATS)[:5]
BOTH_WAYS = list(product(SERVED, [False, True]))


def parse(text, template="", cuts=(), prompt="", thinks="<think>"):
    tools = Tools.of(chat_request(tools=TOOLS).tools, format_of(template))
    parser, ends = ReplyParser(ReasoningFormat.after(prompt, thinks), tools), sorted(cuts)
    parts = [
        parser.push(text[a:b], END if b is None else None)
        for a, b in zip([0, *ends], [*ends, None], strict=True)
    ]
    calls = [call for part in parts for call in part.calls]
    return "".join(x.reasoning for x in parts), "".join(x.content for x in parts), calls


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("cuts", [(), range(500)])
def test_each_format_is_read(template, cuts):
    said = "" if template == "ipython" else "Let me see."
    text = f"<think>\nSo,\nthen.\n</think>\n\n{said}\n{FORMATS[template]}\n"
    assert parse(text, template, cuts) == ("So,\nthen.", said, CALLS)


@pytest.mark.parametrize(
    "text, template",
    [
        (" a <think> b <tool_ \n", ""), ("<thin", ""), ("See <tool_call>{broken", ""),
        (FIRST.replace("time", "other"), ""), (FIRST.replace("[1]", "NaN"), ""),
        (FIRST.replace("[1]", "1e999"), ""),
        ("<tool_call>" + "[" * 5000, ""), ('{"name": "time", "age": 3}', "ipython"),
        ('Try {"name": "time", "parameters": {}}', "ipython"),
        *((f"<|tool_call_start|>[{x}]<|tool_call_end|>", "<|tool_call_start|>") for x in (
            "", "time(1)", "time(a=exit())", "time(a=1+1)", "time(a=1e999)", "time(a='b)",
            r"time(a='\ud800')", "time(a=" + "[" * 5000,
        )),
        ('<|tool_call>call:time{a:<|"|>b}<tool_call|>', "<|tool_call>"),
    ],
    ids=range(18),
)  # fmt: skip
def test_what_is_no_call_stays_content(text, template):
    assert parse(text, template) == parse(text, template, range(200)) == ("", text, [])


def test_whole_calls_outlast_one_that_is_cut_short():
    assert parse(HERMES[:-3]) == ("", "", CALLS)
    assert parse(HERMES[:-30]) == ("", HERMES[HERMES.index("\n<tool_call>") : -30], CALLS[:1])


def test_reasoning_may_begin_in_the_prompt_and_hold_a_call():
    assert parse(f"\n{HERMES}</think> b", prompt="<think>\n") == (HERMES, "b", [])
    assert parse("[THINK]a[/THINK]b") == ("a", "b", [])
    assert parse("<think>unfinished") == ("unfinished", "", [])


@pytest.mark.parametrize(
    "template, text, content",
    [
        ("<|channel>thought", "<|channel>thought\nHm\n<channel|>Yes", "Yes"),
        ("<think><response>", "<think>Hm</think> <response>a</response>b</response>\n", "a</response>b"),
        ("<think><response>", "<think>Hm</think><res", "<res"),
        ("<think>", "<think>Hm</think><response>a</response>", "<response>a</response>"),
        ("Here is my response:", "Here is my thought process:\nHm\n\nHere is my response:\na", "a"),
    ],
    ids=range(5),
)  # fmt: skip
def test_each_family_sets_its_reasoning_apart(template, text, content):
    for cuts in (), range(99):
        assert parse(text, cuts=cuts, thinks=template) == ("Hm", content, [])


def test_ordinary_words_are_no_tags():
    for text in "Here is my thought process: a", "<response>a</response>":
        assert parse(text, thinks="<think><response>") == ("", text, [])


def calls_of(choice):
    return [
        (x.function.name, json.loads(x.function.arguments)) for x in choice.message.tool_calls or ()
    ]


@pytest.mark.parametrize("template", SERVED)
def test_calls_and_reasoning_come_in_their_own_fields(template):
    reciter = Reciter(words := speaking(template), f"<think>Hm</think>{FORMATS[template]}")
    with serving(words, logits_processors=[reciter], max_new_tokens=400) as server:
        for way in server.chat, server.streamed:
            (choice,) = way(tools=TOOLS).choices
            assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
            assert choice.message.reasoning_content == "Hm" and not choice.message.content
            assert len({call.id for call in choice.message.tool_calls}) == 2
        (choice,) = server.chat(tools=TOOLS, tool_choice="none").choices
        assert (choice.message.content, choice.finish_reason) == (FORMATS[template], "stop")


@pytest.mark.parametrize("template, special", [*BOTH_WAYS, ("<|tool_call>", True)])
def test_a_call_that_is_required_fits_its_schema(template, special):
    with serving(speaking(template, special=special), max_new_tokens=900, temperature=1) as server:
        choices = server.chat(tools=TOOLS[:2], tool_choice="required", n=8, seed=0).choices
        calls = [calls_of(x) for x in choices if x.finish_reason == "tool_calls"]
        assert all(x.finish_reason != "stop" for x in choices) and len(calls) > 3
        for name, arguments in (call for some in calls for call in some):
            jsonschema.validate(arguments, TIME if name == "time" else {"const": {}})
        named = {"type": "function", "function": {"name": "time"}}
        for choice in server.streamed(tools=TOOLS, tool_choice=named, n=3, seed=0).choices:
            assert [name for name, _ in calls_of(choice)] == ["time"]


@pytest.mark.parametrize("template, special", [*BOTH_WAYS, *product(list(FORMATS)[5:], [True])])
def test_a_model_that_may_choose_is_held_to_one_call_or_to_the_content(template, special):
    text = FORMATS[template].removeprefix("<|python_tag|>").replace(', "id": "a1b2c3d4e"', "")
    reciter = Reciter(words := speaking(template, special=special))
    with serving(words, logits_processors=[reciter], max_new_tokens=400) as server:

        def reply(script, **given):
            reciter.script = script
            (choice,) = server.chat(tools=TOOLS, parallel_tool_calls=False, **given).choices
            return choice.message.content, calls_of(choice)

        said = None if template == "ipython" else "So."
        assert reply((said or "") + text) == (said, CALLS[:1])
        assert reply("Just {this}.") == ("Just {this}.", [])
        shaped = dict(response_format={"type": "json_object"})
        assert reply(text, **shaped) == (None, CALLS[:1])
        assert reply('{"a": 1} and more', **shaped) == ('{"a": 1}', [])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("opened", ["", "<think>"])
def test_a_schema_begins_after_the_reasoning(opened, special):
    words = speaking("<think>", opened, special)
    reciter = Reciter(words, "<think>\nNot <JSON>.\n</think>\n\nno")
    with serving(words, logits_processors=[reciter], max_new_tokens=99) as server:
        message = server.chat(extra_body={"json_schema": {"const": 7}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Not <JSON>.", "7")


@pytest.mark.parametrize("special", [False, True])
def test_a_schema_begins_after_a_channel_of_thought(special):
    words = speaking("<|channel>thought", special=special)
    reciter = Reciter(words, "<|channel>thought\nHm<channel|>no")
    with serving(words, logits_processors=[reciter], max_new_tokens=99) as server:
        message = server.chat(extra_body={"json_schema": {"const": 7}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "7")


def test_tools_go_into_the_text_if_the_template_has_no_place_for_them():
    reciter = Reciter(words := tiny.tokenizer(end="</s>"), HERMES)
    with serving(words, logits_processors=[reciter], max_new_tokens=300, system="Hush") as server:
        tools = [{"type": "function", "function": {"name": name}} for name in ("time", "note")]
        message = server.chat(tools=tools).choices[0].message
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
        server.chat([*HI, message, answer, answer, *HI], tools=tools, max_tokens=1)
    assert reciter.prompt.startswith(
        '<s>system:Hush\n\nYou can call these functions:\n{"name": "time", '
    )
    result = "<tool_response>\nnoon\n</tool_response>\n"
    assert f"assistant:{HERMES}</s><s>user:{result}{result}Hi</s>" in reciter.prompt


@pytest.mark.parametrize(
    "template", ["<tool_call>", "<|tool_call|>", "<|/tool|>", "List of tools: ["]
)
def test_past_calls_go_into_the_text_if_the_template_would_leave_them_out(template):
    calls = [{"function": {"name": name, "arguments": json.dumps(x)}} for name, x in CALLS]
    past = {"role": "assistant", "content": "So.", "tool_calls": calls}
    asked = chat_request([*HI, past, {"role": "tool", "content": "noon"}], tools=TOOLS)
    (choice,) = chat_replies(Pipeline(tiny.target(), words := speaking(template)), asked, OWNER)
    prompt = words.decode(choice.generation.tokens)
    assert f"assistant:So.\n{FORMATS[template]}</s><s>tool:noon" in prompt


def test_a_template_that_knows_tools_is_given_them():
    words = tiny.tokenizer(end="</s>")
    shown = "{{ tools | tojson }}{{ messages[1].tool_calls[0].function.arguments.a }}"
    words.chat_template, reciter = shown + tiny.TEMPLATE, Reciter(words)
    call = {"id": "x", "type": "function", "function": {"name": "note", "arguments": '{"a": 5}'}}
    with serving(words, logits_processors=[reciter]) as server:
        server.chat(
            [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}], tools=TOOLS
        )
    shown, found, _ = reciter.prompt.partition("5<s>user")
    first, second, _ = (tool["function"] for tool in json.loads(shown))
    assert found and first == TOOLS[0]["function"] | {"description": ""}
    assert second["parameters"] == {"type": "object", "properties": {}}


def test_a_template_that_only_mentions_tool_calls_gets_them_in_the_text():
    words = tiny.tokenizer(end="</s>")
    words.chat_template, reciter = "{# tool_calls #}" + tiny.TEMPLATE, Reciter(words)
    with serving(words, logits_processors=[reciter]) as server:
        server.chat(
            [{"role": x, "content": x} for x in ("system", "developer", "user")], tools=TOOLS
        )
    assert reciter.prompt.startswith("<s>system:system\n\ndeveloper\n\nYou can call")


def test_a_history_is_put_as_the_template_insists():
    calls = [{"id": name, "function": {"name": "time"}} for name in ("call_a", "call_b")]
    history = [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_b"},
    ]
    assert [x.get("tool_calls") for x in format_of("ipython").history(history)] == [
        calls[:1],
        calls[1:],
        None,
    ]
    asking, answer = format_of("[TOOL_CALLS]").history(history)
    first, second = (call["id"] for call in asking["tool_calls"])
    assert first != second == answer["tool_call_id"] and len(first) == 9 and first.isalnum()
    assert (
        format_of("assistant_tool_call<|tool_call|>").history(history)[1]["role"] == "tool_response"
    )
    said = [x | {"content": "So."} for x in history]
    assert [x["content"] for x in format_of("<|tool_call>").history(said)] == ["", "So."]


OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_value_with_no_quotes_takes_its_type_from_the_schema(choice):
    cases = [
        (OPTIONAL, "75001", "75001"), (OPTIONAL, "None", None), ({"type": "string"}, "null", "null"),
        ({"type": ["null", "string"]}, '"a"', '"a"'), ({"type": ["integer", "null"]}, "7", 7),
        ({"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]}, "2", "2"),
        ({"type": "string", "maxLength": 2}, '"12"', "12"), ({}, "[1]", [1]),
    ]  # fmt: skip
    schema = {"properties": {f"p{n}": case[0] for n, case in enumerate(cases)}}
    schema["$defs"] = {"unit": {"type": "string", "enum": ["one", "2"]}}
    written = "".join(f"<parameter=p{n}>\n{x[1]}\n</parameter>\n" for n, x in enumerate(cases))
    words = speaking("<function=<parameter=")
    reciter = Reciter(words, f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>")
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with serving(words, logits_processors=[reciter], max_new_tokens=500) as server:
        ((_, arguments),) = calls_of(server.chat(tools=tools, tool_choice=choice).choices[0])
    assert list(arguments.values()) == [case[2] for case in cases]


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    reciter = Reciter(
        words := speaking(""), '<tool_call>\n{"name": "f", "arguments": {"a": [], "b": 1}}'
    )
    with serving(words, logits_processors=[reciter], max_new_tokens=99) as server:

        def ask(strict):
            tool = {
                "type": "function",
                "function": {"name": "f", "parameters": schema, "strict": strict},
            }
            return server.chat(tools=[tool], tool_choice=tool)

        assert calls_of(ask(False).choices[0]) == [("f", {"a": []})]
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            ask(True)
        tagged = server.chat(extra_body={"regex": "<think>a"}).choices[0]
        assert tagged.message.content == "<think>a"
