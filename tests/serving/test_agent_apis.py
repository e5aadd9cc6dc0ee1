"""OpenAI's Responses and Anthropic's Messages, through their official clients and types."""

import json

import anthropic
import openai
import pydantic
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from served import CHAT, HI, MESSAGES, RESPONSES, Server, serving

from selfspec.serving.codecs.messages_request import MessagesBody
from selfspec.serving.codecs.responses_request import ResponsesBody
from selfspec.text.prompts import PromptFormat

# It shows all that it is given, so equal prompts mean equal requests.
TEMPLATE = (
    "{# <think> <tool_call> #}{{ enable_thinking }},{{ thinking }}"
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}{{ m.tool_call_id }}{{ m.reasoning_content }}:"
    "{% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function | tojson }}{% endfor %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
FUNCTIONS = [{"type": "function", "name": x, "parameters": SCHEMA} for x in "fg"]
TOOLS = [{"name": x, "input_schema": SCHEMA} for x in "fg"]
VALID = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI}}
TYPES = {
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


FULL = f"<think>Hm é</think>So.\n{call('f', a=1)}\n{call('g', a=1)}"


class Model:
    """A logits processor that notes the prompt, and has the model say its `script`, if any."""

    words, script, prompt = tiny.tokenizer(end="</s>"), None, ""

    def __call__(self, ids, scores):
        ids = ids[0].tolist()
        self.text = self.words.decode(ids)
        if self.script is None:
            return scores
        if isinstance(self.script, Exception):
            raise self.script
        script = [*self.words.encode(self.script), tiny.END]
        said = len(ids) - len(
            self.words.encode(self.text.rpartition("assistant:")[0] + "assistant:")
        )
        return scores + 100 * (torch.arange(259) == script[min(said, len(script) - 1)])


@pytest.fixture(scope="module")
def running():
    model, words = Model(), tiny.tokenizer(end="</s>")
    words.chat_template = TEMPLATE
    with serving(words, logits_processors=[model], max_new_tokens=200, draft="none") as server:
        server.model = model
        yield server


@pytest.fixture
def server(running):
    running.model.script = None
    return running


def prompt_of(server, path, **body):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    status, reply = server.ask(path, body | {limit: 1})
    assert status == 200, reply
    return server.model.text


def respond(server, stream, **given):
    given = {"model": "tiny", "input": "Hi"} | given
    if not stream:
        return server.client.responses.create(**given)
    with server.client.responses.stream(**given) as events:
        events = list(events)
    deltas = [x.delta for x in events if x.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text
    return events[-1].response


def message(server, stream, **given):
    given = {"model": "tiny", "messages": HI, "max_tokens": 200} | given
    if not stream:
        return server.anthropic.messages.create(**given)
    with server.anthropic.messages.stream(**given) as events:
        return events.get_final_message()


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "top_k": 9, "seed": 5}]
)
def test_the_three_apis_give_the_same_text(server, stream, sampling):
    system = "Be brief. " * 9
    chat = server.chat(
        [{"role": "system", "content": system}, *HI], max_tokens=12, extra_body=sampling
    )
    response = respond(
        server, stream, instructions=system, max_output_tokens=12, extra_body=sampling
    )
    said = message(server, stream, system=system, max_tokens=12, extra_body=sampling)
    assert chat.choices[0].message.content == response.output_text == said.content[0].text != ""
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output[0].status, said.stop_reason) == ("incomplete", "max_tokens")
    assert response.usage.output_tokens == said.usage.output_tokens == 12
    assert (
        response.usage.input_tokens_details.cached_tokens
        == said.usage.cache_read_input_tokens
        == 64
    )
    assert response.usage.input_tokens == said.usage.input_tokens + 64 == chat.usage.prompt_tokens


@pytest.mark.parametrize("script", [FULL, "", "<think>Hm", call("f", a=1)], ids=range(4))
@pytest.mark.parametrize("path", TYPES)
def test_the_bodies_have_the_published_shape(server, path, script):
    server.model.script, (whole, event) = script, map(pydantic.TypeAdapter, TYPES[path])
    more = {"tools": FUNCTIONS, "top_logprobs": 1} if path == RESPONSES else {"tools": TOOLS}
    whole.validate_python(server.ask(path, VALID[path] | more)[1], strict=True)
    for found in server.events(path, VALID[path] | more):
        event.validate_python(found, strict=True)


def test_events_come_in_the_published_order(server):
    def names(path, tools):
        events = server.events(path, VALID[path] | {"tools": tools})
        assert [x.get("sequence_number", n) for n, x in enumerate(events)] == [*range(len(events))]
        named = [
            (x.get("delta") if path == MESSAGES and "index" in x else None) or x for x in events
        ]
        found = [x["type"].removeprefix("response.") for x in named if x["type"] != "ping"]
        return " ".join(x for n, x in enumerate(found) if not n or x != found[n - 1])

    server.model.script = FULL
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    called = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done "
    assert names(RESPONSES, FUNCTIONS) == (
        f"created in_progress {part.format('reasoning_text')}{part.format('output_text')}{called * 2}completed"
    )
    kinds = "thinking_delta signature_delta", "text_delta", "input_json_delta", "input_json_delta"
    blocks = "".join(f"content_block_start {x} content_block_stop " for x in kinds)
    assert names(MESSAGES, TOOLS) == f"message_start {blocks}message_delta message_stop"


def as_chat(server, ids, results):
    """The prompt for the turn after `FULL`."""
    calls = [
        {"id": x, "function": {"name": name, "arguments": '{"a": 1}'}}
        for x, name in zip(ids, "fg", strict=True)
    ]
    messages = [
        *HI,
        {"role": "assistant", "reasoning_content": "Hm é", "content": "So.", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": x, "content": y}
            for x, y in zip(ids, results, strict=True)
        ),
        {"role": "user", "content": "On"},
    ]
    return prompt_of(
        server,
        CHAT,
        messages=messages,
        tools=[{"type": "function", "function": x} for x in FUNCTIONS],
    )


@both_ways
def test_a_responses_items_can_be_sent_back(server, stream):
    server.model.script = FULL
    response = respond(server, stream, tools=FUNCTIONS)
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text, response.status) == (
        "Hm é",
        "So.",
        "completed",
    )
    assert [(x.name, x.arguments) for x in calls] == [("f", '{"a": 1}'), ("g", '{"a": 1}')]
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm é".encode())
    outputs = ["one", [{"type": "input_text", "text": x} for x in "ab"]]
    items = [*HI, *(x.to_dict() for x in response.output)]
    for made, output in zip(calls, outputs, strict=True):
        items.append({"type": "function_call_output", "call_id": made.call_id, "output": output})
    items.append({"role": "user", "content": [{"type": "input_text", "text": "On"}]})
    prompt = prompt_of(server, RESPONSES, input=items, tools=FUNCTIONS)
    assert (
        prompt == as_chat(server, [x.call_id for x in calls], ["one", "a\nb"]) and "Hm é" in prompt
    )


@both_ways
def test_a_messages_blocks_can_be_sent_back(server, stream):
    server.model.script = FULL
    said = message(server, stream, tools=TOOLS)
    thought, text, *calls = said.content
    assert (thought.thinking, text.text, said.stop_reason) == ("Hm é", "So.", "tool_use")
    assert thought.signature and [(x.name, x.input) for x in calls] == [
        ("f", {"a": 1}),
        ("g", {"a": 1}),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "one", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": calls[1].id,
            "content": [{"type": "text", "text": x} for x in "ab"],
        },
        {"type": "text", "text": "On", "cache_control": {"type": "ephemeral"}},
    ]
    blocks = [{"type": "redacted_thinking", "data": "x"}, *(x.to_dict() for x in said.content)]
    messages = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    prompt = prompt_of(server, MESSAGES, messages=messages, tools=TOOLS)
    assert prompt == as_chat(server, [x.id for x in calls], ["Error: one", "a\nb"])


@pytest.mark.parametrize(
    "for_responses, for_messages, script, names",
    [
        ({"tool_choice": "none"}, {"type": "none"}, call("f", a=1), []),
        ({"tool_choice": "required"}, {"type": "any"}, "x" + call("g", a=1)[1:], ["g"]),
        (
            {"tool_choice": {"type": "function", "name": "g"}},
            {"type": "tool", "name": "g"},
            FULL,
            ["g"],
        ),
        (
            {"parallel_tool_calls": False},
            {"type": "auto", "disable_parallel_tool_use": True},
            FULL,
            ["f"],
        ),
    ],
    ids=range(4),
)
def test_the_choice_of_tools_is_enforced(server, for_responses, for_messages, script, names):
    server.model.script = script.replace("So.\n", "")
    output = respond(server, False, tools=FUNCTIONS, **for_responses).output
    content = message(server, False, tools=TOOLS, tool_choice=for_messages).content
    assert [x.name for x in output if x.type == "function_call"] == names
    assert [x.name for x in content if x.type == "tool_use"] == names


@both_ways
def test_custom_tools_and_namespaces_come_back_as_they_were_offered(server, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a.b"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "box", "description": "", "tools": FUNCTIONS[:1]},
    ]
    server.model.script = call("patch", input="a\nb") + call("box__f", a=1)
    custom, inner = output = respond(server, stream, tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert (inner.type, inner.namespace, inner.name) == ("function_call", "box", "f")
    for event in server.events(RESPONSES, {"input": "Hi", "tools": tools}):
        pydantic.TypeAdapter(TYPES[RESPONSES][1]).validate_python(event, strict=True)
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    prompt = prompt_of(
        server, RESPONSES, input=[*HI, *(x.to_dict() for x in output), result], tools=tools
    )
    assert r'{"input": "a\nb"}' in prompt and prompt.count("box__f") == 2 and "a.b" in prompt


def test_structured_output(server):
    class Answer(pydantic.BaseModel):
        good: bool

    server.model.script = '<think>Hm</think>{"evil": true}'
    response = server.client.responses.parse(model="tiny", input="Hi", text_format=Answer)
    said = server.anthropic.messages.parse(
        model="tiny", messages=HI, max_tokens=99, output_format=Answer
    )
    assert response.output_parsed == said.parsed_output == Answer(good=True)
    server.model.script = "<think>Hm</think>x}"
    response = respond(server, False, text={"format": {"type": "json_object"}})
    assert json.loads(response.output_text) == {}


@both_ways
def test_a_responses_logprobs_are_the_chats(server, stream):
    wanted = server.chat(max_tokens=9, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    (item,) = respond(server, stream, max_output_tokens=9, top_logprobs=2).output
    assert [x.to_dict() for x in item.content[0].logprobs] == [x.to_dict() for x in wanted]


@both_ways
@pytest.mark.parametrize("thought", ["", "<think>Hm</think>", " <think></think>\n\n"])
def test_the_texts_logprobs_leave_out_the_reasonings(server, stream, thought):
    server.model.script = f"{thought}<this> is it"
    (part,) = respond(server, stream, top_logprobs=1).output[-1].content
    assert "".join(x.token for x in part.logprobs) == part.text == "<this> is it"


def test_a_tools_examples_are_shown(server):
    tools = [TOOLS[0] | {"description": "Adds.", "input_examples": [{"a": 1}, {"a": 2}]}]
    shown = json.dumps('Adds.\nExample input: {"a": 1}\nExample input: {"a": 2}')
    assert shown in prompt_of(server, MESSAGES, messages=HI, tools=tools)


@pytest.mark.parametrize("on", [False, True])
def test_each_api_sets_the_templates_switch_for_thinking(server, on):
    effort, thinking = (
        ("low", {"type": "enabled", "budget_tokens": 1024})
        if on
        else ("none", {"type": "disabled"})
    )
    prompts = {
        prompt_of(server, CHAT, messages=HI, reasoning_effort=effort),
        prompt_of(server, RESPONSES, input="Hi", reasoning={"effort": effort, "summary": "auto"}),
        prompt_of(server, MESSAGES, messages=HI, thinking=thinking),
    }
    assert prompts == {f"{on},{on}<s>user:Hi</s><s>assistant:"}
    own = {"enable_thinking": "own"}
    assert prompt_of(
        server, CHAT, messages=HI, reasoning_effort=effort, chat_template_kwargs=own
    ).startswith("own,")
    assert prompt_of(server, MESSAGES, messages=HI).startswith(",<s>")


@both_ways
def test_a_message_says_why_it_stopped(server, stream):
    def ending(**given):
        said = message(server, stream, **given)
        return said.content[0].text, said.stop_reason, said.stop_sequence

    server.model.script = "one two three"
    assert ending(stop_sequences=["three", "tw"]) == ("one ", "stop_sequence", "tw")
    assert ending(stop_sequences=["four"]) == ("one two three", "end_turn", None)
    long = [{"role": "user", "content": "a" * 1002}]
    assert ending(messages=long) == ("one", "model_context_window_exceeded", None)


def test_a_final_assistant_message_is_continued(server):
    def after(content):
        return prompt_of(
            server, MESSAGES, messages=[*HI, {"role": "assistant", "content": content}]
        )

    assert after("Once").endswith("Hi</s><s>assistant:Once")
    assert after("").endswith("Hi</s><s>assistant:")


def test_what_agents_send_besides_has_no_bearing_on_the_prompt(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": x, **cached}
        for x in ("x-anthropic-billing-header: cch=1;", "Hush")
    ]
    claude = dict(
        system=system,
        tools=[x | cached for x in TOOLS],
        metadata={"user_id": "u"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    codex = dict(
        instructions="Hush",
        tools=[x | {"strict": False} for x in FUNCTIONS],
        store=False,
        include=["reasoning.encrypted_content"],
        reasoning=None,
        prompt_cache_key="k",
        client_metadata={"a": "b"},
        text={"verbosity": "low"},
        background=False,
    )
    plain = prompt_of(server, MESSAGES, messages=HI, system="Hush", tools=TOOLS)
    assert prompt_of(server, CHAT, messages=HI, verbosity="low").endswith("Hi</s><s>assistant:")
    assert prompt_of(server, f"{MESSAGES}?beta=true", messages=HI, **claude) == plain
    assert prompt_of(server, RESPONSES, input=[{"type": "message", **HI[0]}], **codex) == plain


def test_tokens_are_counted_even_beyond_the_context(server):
    used = respond(server, False, tools=FUNCTIONS, max_output_tokens=1).usage.input_tokens
    counted = server.client.responses.input_tokens.count(model="tiny", input="Hi", tools=FUNCTIONS)
    long = [{"role": "user", "content": "Hi" + "a" * 5000}]
    more = server.anthropic.messages.count_tokens(model="tiny", messages=long, tools=TOOLS)
    assert used == counted.input_tokens == more.input_tokens - 5000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(server, False, messages=long)


@pytest.mark.parametrize("path", [f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"])
def test_a_count_refuses_what_a_reply_would_without_tokenising(server, monkeypatch, path):
    def refusal(server, text):
        messages = [{"role": "user", "content": text}]
        status, body = server.ask(path, {"input" if RESPONSES in path else "messages": messages})
        assert status == 400
        return body["error"]["message"]

    (words := tiny.tokenizer()).chat_template = None
    with serving(words) as plain:
        assert "no chat template" in refusal(plain, "Hi")
    monkeypatch.setattr(PromptFormat, "tokenize", None)
    assert "characters, at least" in refusal(server, "1 " * 200_000)


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    "path, fields, cause",
    [
        (
            RESPONSES,
            {"previous_response_id": "r"},
            "previous_response_id: this server keeps nothing",
        ),
        (RESPONSES, {"conversation": {"id": "c"}}, "conversation: this server keeps nothing"),
        (RESPONSES, {"prompt": {"id": "p"}}, "prompt: this server keeps nothing"),
        (RESPONSES, {"background": True}, "background: this server keeps nothing"),
        (RESPONSES, {"input": [{"id": "m"}]}, "item_reference: this server keeps nothing"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "'input_image' is not supported"),
        (RESPONSES, {"input": []}, "empty"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "not in tools"),
        (RESPONSES, {"metadata": {"a": "b" * 2**17}}, "128 KiB"),
        (RESPONSES, {"messages": HI}, "messages is not supported"),
        (MESSAGES, {"messages": user({"type": "image"})}, "'image' is not supported"),
        (MESSAGES, {"messages": user()}, "empty"),
        (
            MESSAGES,
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "'bash_20250124' is not",
        ),
        (MESSAGES, {"tools": [{"name": "f"}]}, "input_schema"),
        (RESPONSES, {"text": {"type": "json_object"}}, "text.type is not supported"),
        (RESPONSES, {"text": {"format": {"type": "json_object", "schema": SCHEMA}}}, "schema is"),
        (RESPONSES, {"reasoning": {"efort": "none"}}, "reasoning.efort is not supported"),
        (RESPONSES, {"input": [HI[0] | {"tool_calls": [{}]}]}, "tool_calls is not supported"),
        (RESPONSES, {"tools": [TOOLS[0] | {"type": "function"}]}, "input_schema is not supported"),
        (MESSAGES, {"messages": [HI[0] | {"tool_calls": [{}]}]}, "tool_calls is not supported"),
        (MESSAGES, {"output_config": {"fromat": {}}}, "output_config.fromat is not supported"),
        (MESSAGES, {"tool_choice": {"tpye": "any"}}, "tool_choice.tpye is not supported"),
        (MESSAGES, {"container": "c"}, "container is not supported"),
        (MESSAGES, {"stop_sequences": ["a"] * 17}, "16"),
    ],
)
def test_a_refusal_names_its_cause(server, path, fields, cause):
    status, body = server.ask(path, VALID[path] | fields)
    assert status == 400 and cause in body["error"]["message"]
    assert error_of(path, body).type == "invalid_request_error"


def error_of(path, body):
    if path == MESSAGES:
        return anthropic.types.ErrorResponse.model_validate(body, strict=True).error
    return openai.types.ErrorObject.model_validate(body["error"], strict=True)


def test_nothing_is_stored(server):
    with pytest.raises(openai.NotFoundError, match="keeps nothing"):
        server.client.responses.retrieve("resp_1")
    with pytest.raises(openai.NotFoundError, match="keeps nothing"):
        server.client.conversations.create()


@both_ways
def test_a_failure_is_raised_by_each_client(server, stream):
    server.model.script = KeyError("a secret")
    with pytest.raises(openai.APIError, match="failed with KeyError"):
        respond(server, stream)
    with pytest.raises(anthropic.APIStatusError, match="failed with KeyError") as failure:
        message(server, stream)
    assert error_of(MESSAGES, failure.value.body).type == "api_error"
    events = server.events(RESPONSES, VALID[RESPONSES])
    *_, error, failed = map(pydantic.TypeAdapter(TYPES[RESPONSES][1]).validate_python, events)
    assert (error.type, failed.response.error.code) == ("error", "server_error")


def test_anthropics_client_has_its_own_key_and_errors():
    def refusal(server, **given):
        with pytest.raises(anthropic.APIStatusError) as failure:
            message(server, False, **given)
        return failure.value.status_code, error_of(MESSAGES, failure.value.body).type

    with serving(settings=dict(api_keys=("a", "b"))) as server:
        assert message(server, False, max_tokens=1).content
        (model,) = server.anthropic.models.list()
        assert anthropic.types.ModelInfo.model_validate(model.to_dict()).id == "tiny"
        assert refusal(Server(server.port, "c")) == (401, "authentication_error")
        assert refusal(server, model="other") == (404, "not_found_error")
        assert refusal(server, extra_headers={"Host": "a.example"}) == (403, "permission_error")
        assert server.ask("/v1/models", Authorization="Bearer stale", X_Api_Key="b")[0] == 200
        assert server.ask("/v1/other", X_Api_Key="b", Anthropic_Version="1")[1]["type"] == "error"


def test_a_user_is_a_tenant_in_each_api(server):
    def cached(name):
        said = message(
            server, False, system="Tenant. " * 9, max_tokens=1, metadata={"user_id": name}
        )
        return said.usage.cache_read_input_tokens

    assert [cached(x) for x in "aab"] == [0, 64, 0]
    responses = (
        respond(server, False, instructions="Tenant. " * 9, max_output_tokens=1, user=x)
        for x in "ac"
    )
    assert [x.usage.input_tokens_details.cached_tokens for x in responses] == [64, 0]


WORDS = "", "a", "auto", "user", "assistant", "text", "function", "custom", "tool_use", "reasoning"
JSON = st.recursive(
    st.sampled_from([None, True, 0, -1, 2.5, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "name", "format"]), inner)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("path, kind", [(RESPONSES, ResponsesBody), (MESSAGES, MessagesBody)])
@settings(max_examples=100)
@given(data=st.data())
def test_no_value_of_any_field_is_a_fault_of_the_servers(running, path, kind, data):
    running.model.script = ""
    names = st.sampled_from(sorted(kind.model_fields.keys() - {"ignore_eos"}))
    response = running.send(path, VALID[path] | {data.draw(names): data.draw(JSON)}).getresponse()
    assert response.status in (200, 400, 404) and b"failed with" not in response.read()
