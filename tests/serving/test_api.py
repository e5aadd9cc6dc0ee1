"""OpenAI's API, through its official client."""

import json
import re
from collections import defaultdict

import openai
import pytest
import tiny
import torch
from served import CHAT, COMPLETE, HI, serving
from transformers.convert_slow_tokenizer import bytes_to_unicode

SAMPLED = dict(temperature=0.9, top_p=0.9, seed=5)
TOKENS = tiny.tokens(230)  # Three chunks.


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


def expected(prompt=HI, **options):
    return tiny.decoder().generate(prompt, **{"max_new_tokens": 24, "draft": "none"} | options)


def ids_of(choice):
    """In the tiny vocabulary, each byte has a token."""
    ids = tiny.tokenizer().get_vocab()
    spelled = {bytes([byte]): ids[letter] for byte, letter in bytes_to_unicode().items()}
    spelled |= {b"</s>": 256, b"<s>": 257, b"<pad>": 258}
    return [spelled[bytes(x.bytes)] for x in choice.logprobs.content]


@pytest.mark.parametrize("options", [{}, SAMPLED])
@pytest.mark.parametrize("way", ["chat", "streamed"])
def test_a_reply_is_the_librarys(server, way, options):
    extra = dict(stream_options={"include_usage": True}) if way == "streamed" else {}
    reply, result = getattr(server, way)(**options, **extra), expected(**options)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", result.text)
    assert (reply.model, choice.finish_reason) == ("tiny", "length")
    prompt = result.stats.num_prompt_tokens
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + 24)


def test_the_bodies_have_the_published_shape(server):
    asked = dict(messages=HI, n=2, logprobs=True, top_logprobs=1)
    openai.types.chat.ChatCompletion.model_validate(server.ask(CHAT, asked)[1], strict=True)
    asked |= dict(stream=True, stream_options={"include_usage": True})
    response = server.send(CHAT, asked).getresponse()
    assert response.headers.get_content_type() == "text/event-stream"
    *lines, done, end = response.read().decode("ascii").split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    *events, last = found = [json.loads(line.removeprefix("data: ")) for line in lines]
    for event in found:
        openai.types.chat.ChatCompletionChunk.model_validate(event, strict=True)
    assert len({event["id"] for event in found}) == 1
    assert all(event["usage"] is None for event in events)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 48)


def test_later_choices_have_seeds_of_their_own(server):
    def texts(reply):
        return [choice.message.content for choice in reply.choices]

    three = texts(server.chat(n=3, **SAMPLED))
    assert three[0] == expected(**SAMPLED).text
    assert three == texts(server.streamed(n=4, **SAMPLED))[:3]
    assert len({*three, *texts(server.chat(n=3, **SAMPLED | {"seed": 6}))}) == 6
    assert texts(server.chat(temperature=1, seed=-1)) == texts(server.chat(temperature=1, seed=-1))


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_either_name_limits_the_reply(server, name):
    assert server.chat(**{name: 3}).usage.completion_tokens == 3


def test_a_stop_string_ends_it(server):
    text = expected(regex="[a-z]{24}").text
    for way in server.chat, server.streamed:
        (choice,) = way(stop=text[9:12], extra_body={"regex": "[a-z]{24}"}).choices
        assert (choice.message.content, choice.finish_reason) == (text.split(text[9:12])[0], "stop")


def test_penalties_and_biases_are_the_specifications(server):
    module, prompt, reply = tiny.build("llama"), tiny.tokenizer().apply_chat_template, []
    prompt = prompt(HI, add_generation_prompt=True)["input_ids"]
    for _ in range(24):
        logits = module(torch.tensor([prompt + reply])).logits[0, -1].detach()
        counts = torch.bincount(torch.tensor(reply, dtype=int), minlength=259)
        logits[[7, 8]] += torch.tensor([6.0, 5.0])
        reply.append(int((logits - 0.7 * counts - 1.5 * (counts > 0)).argmax()))
    asked = dict(frequency_penalty=0.7, presence_penalty=1.5, logit_bias={"7": 6, "8": 5})
    assert ids_of(server.chat(logprobs=True, **asked).choices[0]) == reply
    assert 1 < reply.count(7) < 12


@pytest.mark.parametrize("way", ["chat", "streamed"])
def test_logprobs_are_the_targets_own(server, way):
    (choice,) = getattr(server, way)(logprobs=True, top_logprobs=3, **SAMPLED).choices
    result = expected(logprobs=True, **SAMPLED)
    assert ids_of(choice) == result.token_ids
    assert [x.logprob for x in choice.logprobs.content] == result.logprobs
    prompt = tiny.tokenizer().apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    logits = tiny.build("llama")(torch.tensor([prompt + result.token_ids])).logits[0]
    top = torch.tensor([[y.logprob for y in x.top_logprobs] for x in choice.logprobs.content])
    assert torch.allclose(top, logits[len(prompt) - 1 : -1].log_softmax(1).topk(3)[0], atol=1e-3)


@pytest.mark.parametrize("prompt", ["Once", ["Once", "Twice"], [5, 6], [[5, 6], [7]]])
def test_completions_take_text_or_ids(server, prompt):
    prompts = [prompt] if prompt in ("Once", [5, 6]) else prompt
    results = [expected(x, raw=True) for x in prompts]
    reply, streamed = server.complete(prompt, n=2), defaultdict(str)
    assert [x.text for x in reply.choices] == [x.text for x in results for _ in range(2)]
    assert reply.usage.prompt_tokens == sum(x.stats.num_prompt_tokens for x in results)
    for event in server.complete(prompt, n=2, stream=True):
        streamed[event.choices[0].index] += event.choices[0].text
    assert streamed == {x.index: x.text for x in reply.choices}


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_the_whole_prompt_even_if_it_was_read_before(family, new):
    with serving(family=family) as server:
        server.complete(TOKENS)
        found = server.complete(TOKENS, echo=True, logprobs=1, max_tokens=new).choices[0].logprobs
    theirs = tiny.build(family)(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(1)
    assert len(found.tokens) == len(found.text_offset) == len(found.top_logprobs) == 230 + new
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    assert found.token_logprobs[1:230] == pytest.approx(
        theirs[range(229), TOKENS[1:]].tolist(), abs=1e-3
    )
    best = [max(top.values()) for top in found.top_logprobs[1:230]]
    assert best == pytest.approx(theirs.amax(1).tolist(), abs=1e-3)


def test_echo_gives_the_prompt_first_and_each_tokens_place(server):
    asked = dict(echo=True, logprobs=0, extra_body={"regex": "xyz"})
    (choice,) = server.complete("aé", **asked).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aéxyz", [0, 1, 1, 2, 3, 4])
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "x", "y", "z"]
    events = [x.choices[0] for x in server.complete("aé", stream=True, **asked)]
    assert "".join(x.text for x in events) == "aéxyz"
    assert [y for x in events for y in x.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_stop_string_moves_no_offset(server):
    (choice,) = server.complete("a", logprobs=0, stop="xyq", extra_body={"regex": "xyz"}).choices
    assert choice.logprobs.text_offset == [0, 1, 2]


def test_response_formats(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
    text = server.chat(response_format=wanted, max_tokens=200, **SAMPLED).choices[0].message.content
    assert text == expected(json_schema=schema, max_new_tokens=200, **SAMPLED).text
    assert [type(x) for x in json.loads(text)] == [bool, bool]
    brief = {str(tiny.tokenizer().encode("}")[0]): 100}
    reply = server.chat(response_format={"type": "json_object"}, logit_bias=brief)
    assert reply.choices[0].message.content == "{}"


def test_an_omitted_parameter_takes_the_flag():
    flags = SAMPLED | dict(top_k=5, system="Hush", regex="[a-z]{30}", max_new_tokens=9)
    with serving(**flags) as server:

        def text(*messages, **given):
            return server.chat([*messages, *HI], **given).choices[0].message.content

        assert text() == text(temperature=None) == expected(**flags).text
        assert text(temperature=0) == expected(**flags | {"temperature": 0}).text != text()
        free = dict(response_format={"type": "text"}, seed=0, extra_body={"top_k": -1})
        own = flags | dict(system="Shout", regex=None, seed=0, top_k=0)
        assert text({"role": "developer", "content": "Shout"}, **free) == expected(**own).text
        plain = expected("Once", **flags | {"system": None, "raw": True})
        assert server.complete("Once").choices[0].text == plain.text


def test_an_end_token_stops_it_unless_it_is_ignored():
    with serving(tiny.tokenizer(end="</s>")) as server:
        asked = dict(logit_bias={str(tiny.END): 100}, logprobs=True)
        (choice,) = server.chat(**asked).choices
        assert (choice.message.content, choice.finish_reason, choice.logprobs.content) == (
            "",
            "stop",
            [],
        )
        assert server.chat(**asked, extra_body={"ignore_eos": True}).usage.completion_tokens == 24
        # lm-evaluation-harness drops the last score as the new token's, so that must be there.
        scored = server.complete([1, 2], **asked | {"logprobs": 1}, echo=True).choices[0].logprobs
        assert scored.tokens[2:] == ["</s>"]


def test_models_and_health(server):
    assert [x.id for x in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").owned_by == "selfspec"
    assert server.ask("/health") == (200, {"status": "ok"})
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.chat.completions.create(model="../other", messages=HI)
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_metrics_count_what_the_library_does():
    options = dict(draft="low-bit", num_draft_tokens=3)
    stats = tiny.decoder().generate(TOKENS, max_new_tokens=24, **options).stats
    with serving(**options) as server:
        cached = [server.complete(TOKENS).usage.prompt_tokens_details.cached_tokens for _ in "12"]
        counts = {
            "prompt_tokens_total": 230, "generation_tokens_total": 24,
            "spec_decode_num_draft_tokens_total": stats.num_draft_tokens,
            "spec_decode_num_accepted_tokens_total": stats.num_accepted_draft_tokens,
            "spec_decode_num_accepted_tokens_per_pos_total": stats.num_accepted_draft_tokens,
            "time_to_first_token_seconds_count": 1, "e2e_request_latency_seconds_count": 1,
            "num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0,
        }  # fmt: skip
        assert {name: server.metric(name, model_name="tiny") / 2 for name in counts} == counts
        assert server.metric("prefix_cache_hits_total") == sum(cached) == 192
        assert server.metric("request_success_total", finished_reason="length") == 2
        # The last round may have no room for a draft.
        assert stats.num_spec_steps - server.metric("spec_decode_num_drafts_total") / 2 in (0, 1)
        assert re.search(
            r"^vllm:num_requests_running\{",
            server.send("/metrics").getresponse().read().decode(),
            re.M,
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_each_token_comes_with_its_source(path, stream):
    options = dict(draft="low-bit", num_draft_tokens=3, max_new_tokens=24)
    chunks = list(tiny.decoder().stream(HI if path == CHAT else TOKENS, **options))
    body = {"messages": HI} if path == CHAT else {"prompt": TOKENS}
    body |= {"cache_salt": "s", "return_drafts": True, "stream": stream}
    with serving(**options) as server:

        def drafts(**given):
            found = (
                server.events(path, body | given) if stream else [server.ask(path, body | given)[1]]
            )
            return [(x["text"], x["source"]) for one in found for x in one["choices"][0]["drafts"]]

        assert drafts() == drafts(draft="auto") == [(x.text, x.rung) for x in chunks]
        assert drafts(draft="none") == [(x.text, None) for x in chunks] != drafts()
        assert drafts(max_tokens=0) == []


def test_a_client_cannot_turn_on_drafts_that_the_owner_turned_off():
    with serving(draft="none", draft_bits=4) as server:
        server.chat(extra_body={"draft": "auto", "regex": "a{24}"})
        assert server.metric("spec_decode_num_draft_tokens_total") == 0
