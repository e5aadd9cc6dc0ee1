"""Bad requests, limits, and who may ask."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from served import CHAT, COMPLETE, HI, Server, serving

from selfspec.serving.codecs.chat import ChatBody
from selfspec.serving.codecs.completions import CompletionBody

TOOL = {"type": "function", "function": {"name": "f"}}
VALID = {CHAT: {"messages": HI, "max_tokens": 2}, COMPLETE: {"prompt": "Hi", "max_tokens": 2}}


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}


@pytest.mark.parametrize(
    "path, fields, cause",
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages.0.role"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "must be text",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2000}]}, "context holds 1024"),
        (CHAT, {"messages": [*HI, {"role": "assistant", "function_call": {}}]}, "function_call"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"stop": ["a"] * 17}, "16"),
        (CHAT, {"stop": "a" * 257}, "256"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logit_bias": {"259": 1}}, "outside 0 to 258"),
        (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (CHAT, {"metadata": nested(64)}, "64 levels"),
        (CHAT, {"response_format": schema({"description": "a" * 2**17})}, "128 KiB"),
        (CHAT, {"response_format": schema({"not": {}}), "stream": True}, "unsupported schema"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs its json_schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "not both"),
        (CHAT, {"tools": [TOOL], "tool_choice": TOOL, "regex": "("}, "unsupported schema"),
        (CHAT, {"tools": [TOOL, TOOL]}, "same name"),
        (CHAT, {"tool_choice": "required"}, "not in tools"),
        (CHAT, {"tool_choice": TOOL}, "not in tools"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"draft": "low-bit"}, "draft: Input should be 'auto' or 'none'"),
        (CHAT, {"return_drafts": True, "user": "u"}, "needs a cache_salt"),
        (COMPLETE, {"return_drafts": True}, "needs a cache_salt"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        (CHAT, dict.fromkeys(map(str, range(300)), 1), "the body: it has more than 256 fields"),
        (CHAT, {"head": "/tmp"}, "head is not supported"),
        (CHAT, {"json_schema": "schema.json"}, "json_schema"),
        (COMPLETE, {"best_of": 2}, "best_of is not supported"),
        (COMPLETE, {"suffix": "."}, "suffix is not supported"),
        (COMPLETE, {"prompt": [1, 259]}, "outside 0 to 258"),
        (COMPLETE, {"prompt": ["a", ""]}, "empty"),
        (COMPLETE, {"prompt": ["a", "b"], "n": 65}, "128"),
    ],
)
def test_a_refusal_names_its_cause(server, path, fields, cause):
    status, body = server.ask(path, VALID[path] | fields)
    assert status == 400 and cause in body["error"]["message"]
    assert openai.types.ErrorObject.model_validate(body["error"]).type == "invalid_request_error"


def test_a_prompt_that_is_too_long_has_openais_code(server):
    assert (
        server.ask(COMPLETE, {"prompt": "a" * 2000})[1]["error"]["code"]
        == "context_length_exceeded"
    )


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "a', b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}',
     b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "a", "top_p": 1e999}', b"[" * 10**6],
    ids=range(8),
)  # fmt: skip
def test_a_body_that_is_no_request(server, body):
    assert server.ask(COMPLETE, body)[0] == 400


def test_what_changes_nothing_is_accepted(server):
    extra = {"user": "u", "best_of": 1, "suffix": None, "seed": None, "metadata": nested(63)}
    body = json.dumps(VALID[COMPLETE] | extra).encode("utf-8-sig")
    assert server.ask(COMPLETE, body, Content_Type="Application/JSON; charset=utf-8")[0] == 200


def test_an_earlier_reply_may_be_anything_that_a_model_wrote(server):
    call = {"function": {"name": "f", "arguments": "[" * 100_000}}
    refused, calling = {"content": None, "refusal": "No"}, {"tool_calls": [call]}
    first, second = (
        server.ask(CHAT, {"messages": [*HI, {"role": "assistant", **x}]})
        for x in (refused, calling)
    )
    assert first[0] == 200 and second[1]["error"]["code"] == "context_length_exceeded"


JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2.5, 1e300, 2**70, "", "a", "auto", "function", TOOL]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "function", "1"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("path, kind", [(CHAT, ChatBody), (COMPLETE, CompletionBody)])
@settings(max_examples=300)
@given(data=st.data())
def test_no_value_of_any_field_is_a_fault_of_the_servers(server, path, kind, data):
    names = st.sampled_from(
        sorted(kind.model_fields.keys() - {"max_tokens", "max_completion_tokens"})
    )
    response = server.send(path, VALID[path] | {data.draw(names): data.draw(JSON)}).getresponse()
    assert response.status in (200, 400, 404) and b"server_error" not in response.read()


def test_a_large_body_is_refused_before_it_has_come(server):
    assert server.ask(CHAT, b"{", Content_Length=str(2**22 + 1))[0] == 413
    assert server.ask(CHAT, iter([b" " * 2**20] * 4 + [b"{}"]))[0] == 413  # In chunks.


def test_other_routes_get_an_error_body_too(server):
    assert [server.ask(path)[0] for path in ("/docs", CHAT)] == [404, 405]
    assert server.ask("/v1/embeddings", {})[1]["error"]["message"] == "Not Found"


@pytest.mark.parametrize("kind", ["text/plain", "text/plain; application/json", ""])
def test_a_web_page_cannot_post_a_form(server, kind):
    assert server.ask(CHAT, VALID[CHAT], Content_Type=kind)[0] == 415


@pytest.mark.parametrize(
    "host, status",
    [("LOCALHOST:1", 200), ("[::1]:80", 200), ("10.0.0.7", 200), ("page.example", 403),
     ("127.0.0.1.example", 403), ("[", 403), ("", 403)],
)  # fmt: skip
def test_a_web_page_cannot_rebind_its_name(server, host, status):
    assert server.ask(CHAT, VALID[CHAT], Host=host)[0] == status


def test_only_the_sites_and_names_that_were_given_are_let_in(server):
    def allowed(server, origin):
        asking = dict(Origin=origin, Access_Control_Request_Method="POST")
        response = server.send(CHAT, method="OPTIONS", **asking).getresponse()
        return response.getheader("Access-Control-Allow-Origin")

    given = dict(
        allowed_origins=("http://a.example",), allowed_hosts=("LLM.example",), api_keys=("k",)
    )
    assert allowed(server, "http://a.example") is None
    with serving(settings=given) as other:
        assert allowed(other, "http://a.example") and not allowed(other, "http://b.example")
        assert other.ask("/health", Host="llm.example:8000")[0] == 200


def test_a_key_guards_all_but_health():
    with serving(settings=dict(api_keys=("secret",))) as server:
        assert server.chat().choices
        with pytest.raises(openai.AuthenticationError):
            Server(server.port, "secre").chat()
        assert [server.ask(x)[0] for x in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.ask("/v1/models", Authorization="Bearer é")[0] == 401
