"""Clients beside each other: none changes or holds up another's reply."""

import asyncio
import http.client
import json
import logging
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
import tiny
from served import CHAT, COMPLETE, HI, MESSAGES, RESPONSES, Server, command, serving, until
from tiny import cli

from selfspec.blocks.runner import Runner
from selfspec.cli import serve
from selfspec.serving.codecs import completions


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, the engine stands still before a pass. `passes` counts those."""
    event, run = threading.Event(), Runner.run
    event.passes = 0

    def held(self, trees):
        event.passes += 1
        assert event.wait(60)
        run(self, trees)

    tiny.target("llama")  # Loading runs passes too.
    monkeypatch.setattr(Runner, "run", held)
    yield event
    event.set()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_replies_are_the_same_under_load(family):
    rng, shared = random.Random(0), tiny.tokens(150)
    kinds = [{}, {"temperature": 1, "seed": 1, "n": 2}, {"regex": "([a-c]{3}, ){9}"},
             {"frequency_penalty": 1}, {"echo": True, "logprobs": 2}]  # fmt: skip
    bodies = [
        {"prompt": [*shared[: rng.randrange(150)], n], "max_tokens": rng.randrange(1, 40)} | rng.choice(kinds)
        for n in range(40)
    ]  # fmt: skip
    with serving(family=family, draft="none", batch_size=2) as plain:
        alone = [plain.ask(COMPLETE, body)[1]["choices"] for body in bodies]
    with (
        serving(family=family, draft_bits=4, batch_size=5) as server,
        ThreadPoolExecutor(8) as pool,
    ):

        def ask(body):
            leaving = server.send(COMPLETE, body | {"stream": True})
            leaving.getresponse()
            leaving.close()
            return server.ask(COMPLETE, body)[1]["choices"]

        assert list(pool.map(ask, bodies)) == alone


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_within_a_step(gate, stream):
    with serving(settings=dict(capacity=2), batch_size=1) as server:
        body = {"messages": HI, "max_tokens": 900, "stream": stream}
        clients = [server.send(CHAT, body) for _ in range(2)]
        until(lambda: gate.passes == server.metric("num_requests_waiting") == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat()
        assert refusal.value.response.headers["retry-after"] == "1"
        status, told = server.ask(MESSAGES, {"messages": HI})
        assert (status, told["error"]["type"]) == (429, "rate_limit_error")
        assert server.ask(CHAT, body | {"n": 3})[0] == 400  # It would never fit.
        for client in clients:
            client.close()
        until(lambda: server.metric("request_success_total", finished_reason="abort") == 2)
        gate.set()
        until(lambda: server.metric("num_requests_running") == 0)
        assert server.chat(max_tokens=1).choices and gate.passes == 2


def test_a_client_that_does_not_read_holds_up_nobody():
    body = {"messages": HI, "n": 8, "max_tokens": 900, "logprobs": True, "top_logprobs": 20}
    with serving(batch_size=8, draft="none") as server:
        idle = server.send(CHAT, body | {"stream": True})
        until(lambda: server.metric("num_requests_running") == 8)
        assert server.chat().choices
        text = idle.getresponse().read()
        assert len(text) > 8e6  # More than the sockets can hold.
        assert text.count(b'"finish_reason": "length"') == 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(monkeypatch, stream):
    monkeypatch.setattr("selfspec.serving.response.UNREAD_SECONDS", 0.2)
    body = {"messages": HI, "n": 8, "max_tokens": 900, "logprobs": True, "top_logprobs": 20}
    with serving(settings=dict(capacity=8), draft="none") as server:
        idle = server.send(CHAT, body | {"stream": stream})
        until(lambda: server.metric("num_requests_running") == 8)
        until(lambda: server.ask(CHAT, {"messages": HI})[0] == 200)
        with pytest.raises(http.client.IncompleteRead):
            idle.getresponse().read()


SIGNS_OF_LIFE = {
    CHAT: ({"messages": HI}, b": keep-alive\n"),
    COMPLETE: ({"prompt": "Hi"}, b": keep-alive\n"),
    RESPONSES: ({"input": "Hi"}, b"event: response.in_progress\n"),
    MESSAGES: ({"messages": HI}, b"event: ping\n"),
}


def test_a_stream_is_kept_alive_while_it_waits_or_its_prompt_is_read(gate, monkeypatch):
    monkeypatch.setattr("selfspec.serving.response.SILENT_SECONDS", 0.01)
    with serving(batch_size=1) as server:
        for path, (body, sign) in SIGNS_OF_LIFE.items():
            lines = server.send(path, body | {"stream": True}).getresponse()
            assert all(sign in lines for _ in range(3))
        asked = dict(model="tiny", messages=HI, max_tokens=24)
        with (
            server.client.responses.stream(model="tiny", input="Hi") as response,
            server.anthropic.messages.stream(**asked) as message,
        ):
            assert [next(response).type for _ in range(4)][-1] == "response.in_progress"
            gate.set()
            text = server.chat().choices[0].message.content
            assert [*response][-1].response.output_text == message.get_final_text() == text


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_stream_is_kept_alive_while_a_call_is_written(monkeypatch, path):
    """Its tokens keep coming, so no wait ever runs out. The clock is the number of passes."""
    passes = []
    clock = SimpleNamespace(monotonic=lambda: len(passes))
    monkeypatch.setattr("selfspec.serving.response.time", clock)
    schema = {"type": "object", "properties": {"a": {"const": "a" * 200}}, "required": ["a"]}
    tool = {"name": "f", "input_schema" if path == MESSAGES else "parameters": schema}
    tool = {"function": tool} if path == CHAT else tool
    body, sign = SIGNS_OF_LIFE[path]
    body = body | {
        "tools": [{"type": "custom" if path == MESSAGES else "function", **tool}],
        "tool_choice": {"type": "any"} if path == MESSAGES else "required",
    }

    def counting(_, scores):
        passes.append(1)
        if len(passes) % 20 == 0:
            server.ask("/health")  # So the event loop has had a turn.
        return scores

    words = tiny.tokenizer()
    words.chat_template = "{# tools <tool_call> #}" + tiny.TEMPLATE
    with serving(words, logits_processors=[counting], max_new_tokens=200, draft="none") as server:
        assert server.send(path, body | {"stream": True}).getresponse().read().count(sign) > 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_takes_turns_with_other_clients(monkeypatch, stream):
    """Counts the entries that are written out between one turn of the event loop and the next."""
    written, top = [0], completions._top

    def counted(*arguments):
        if not written[-1]:
            asyncio.get_running_loop().call_soon(written.append, 0)
        written[-1] += 1
        return top(*arguments)

    monkeypatch.setattr(completions, "_top", counted)
    body = {"prompt": tiny.tokens(500), "echo": True, "logprobs": 20, "n": 3, "max_tokens": 0}
    with serving(draft="none") as server:
        found = server.events(COMPLETE, body) if stream else [server.ask(COMPLETE, body)[1]]
    assert [len(x["logprobs"]["top_logprobs"]) for y in found for x in y["choices"]] == [500] * 3
    assert sum(written) == 1500 and max(written) < 300


def test_each_request_is_logged_without_a_word_of_the_clients(caplog):
    def faulty(ids, scores):
        return 1 / 0 if ids[0, 0] == 7 else scores

    def logged(path, body=None, **more):
        caplog.clear()
        with closing(server.send(path, body, **more)) as connection:
            response = connection.getresponse()
            if not (body or {}).get("ignore_eos"):
                response.read()
            response.close()
        until(
            lines := lambda: [x.message for x in caplog.records if x.name.endswith("request_log")]
        )
        (line,) = lines()
        return re.sub(r"\d+\.\d+", "X", line).split(" ", 2)[2]

    caplog.set_level(logging.INFO, "selfspec")
    with serving(logits_processors=[faulty]) as server:
        assert logged(COMPLETE, {"prompt": "secret", "n": 2, "user": "secret"}) == (
            "POST /v1/completions 200 X s, 6 prompt tokens (0 cached), 48 new, X tokens/s"
        )
        assert (
            logged(f"{CHAT}?secret", {"model": "secret", "messages": HI}) == f"POST {CHAT} 404 X s"
        )
        assert logged("/v1/models/secret%0AGET", method="PROPFIND") == "- - 404 X s"
        for stream in False, True:
            assert " 500 " in logged(COMPLETE, {"prompt": [7], "stream": stream})
        endless = {"prompt": "a", "n": 99, "max_tokens": 999, "stream": True, "ignore_eos": True}
        assert " 499 " in logged(COMPLETE, endless)


def test_slow_schemas_hold_up_nobody(monkeypatch):
    waiting, done = [], threading.Event()
    monkeypatch.setattr(
        "selfspec.sampling.grammars.survives", lambda *_: waiting.append(1) or not done.wait(60)
    )
    with serving() as server:
        slow = [server.send(CHAT, {"messages": HI, "regex": "a" * 5000}) for _ in range(40)]
        try:
            until(lambda: len(waiting) == 40, 20)
            assert server.chat().choices
        finally:
            done.set()
        assert {connection.getresponse().status for connection in slow} == {400}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_does_so_alone(stream):
    def faulty(ids, scores):
        if ids[0, 0] == 7 and ids.shape[1] > 5:
            raise KeyError("a secret")
        return scores

    with serving(logits_processors=[faulty]) as server:
        alone = server.complete([8], max_tokens=200).choices[0].text
        other = server.complete([8], max_tokens=200, stream=True)
        with pytest.raises(openai.APIError, match="failed with KeyError") as failure:
            list(server.complete([[7], [9]], max_tokens=900, stream=stream))
        assert failure.value.type == "server_error" and "secret" not in str(failure.value)
        assert "".join(event.choices[0].text for event in other) == alone


def test_the_server_outlives_a_failed_pass(monkeypatch):
    with serving() as server:
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "run", lambda *_: 1 / 0)
            assert server.ask(CHAT, {"messages": HI})[0] == 500
        assert server.chat().choices


def test_the_command_takes_its_key_from_the_environment_and_drains(tmp_path, folder):
    flags, environment = ("--model", folder, "--draft", "none"), os.environ | {serve.KEY: "k"}
    with command(tmp_path / "log", *flags, key="k", env=environment) as (process, server):
        assert server.ask("/v1/models")[0] == 401
        stream = server.chat(max_tokens=990, n=16, stream=True)
        process.send_signal(signal.SIGTERM)
        assert [x.choices[0].finish_reason for x in stream].count("length") == 16
        assert process.wait(60) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_second_ctrl_c_ends_it_at_once(tmp_path, folder):
    with command(log := tmp_path / "log", "--model", folder) as (process, server):
        stream = server.chat(max_tokens=990, n=128, stream=True)
        process.send_signal(signal.SIGINT)
        until(lambda: "Finishing" in log.read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and "Traceback" not in log.read_text()
        stream.close()


# The command, with a load that waits for a line of input, and then fails unless that is empty.
SLOW_START = """
import sys
from selfspec.cli import flags, main
from selfspec.errors import SelfspecError

def start(*arguments, start=flags.start):
    print("loading", flush=True)
    if line := input():
        raise SelfspecError(line)
    return start(*arguments)

flags.start = start
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "ending, status", [("", 0), ("no luck", 2), (signal.SIGINT, 130), (signal.SIGTERM, -15)]
)
def test_requests_get_503_while_the_model_loads(folder, ending, status):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1])
    flags = "serve", "--model", folder, "--port", server.port, "--draft", "none"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_START, *map(str, flags)], text=True, **pipes
    ) as process:
        try:
            assert process.stdout.readline() == "loading\n"
            response = server.send("/health").getresponse()
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
            assert json.load(response)["error"]["message"] == "the model is loading"
            assert server.ask(MESSAGES, {"messages": HI})[1]["error"]["type"] == "overloaded_error"
            if isinstance(ending, str):
                print(ending, file=process.stdin, flush=True)
            else:
                process.send_signal(ending)
            if not ending:
                assert any("Serving" in line for line in process.stderr)
                assert server.ask(CHAT, {"messages": HI, "max_tokens": 1})[0] == 200
                process.terminate()
            assert process.wait(60) == status
        finally:
            process.kill()
        errors = process.stderr.read()
    assert "Traceback" not in errors and errors.endswith("error: no luck\n") == (status == 2)


def test_the_thread_that_loads_the_model_ends(capsys, monkeypatch, folder):
    """Or its idle OpenMP workers would slow the engine's."""
    loaders, start = [], serve.flags.start

    def noted(*arguments):
        loaders.append(threading.current_thread())
        return start(*arguments)

    monkeypatch.setattr(serve.flags, "start", noted)
    monkeypatch.setattr("selfspec.serving.server.serve", lambda make_app, _: make_app() and None)
    assert cli(capsys, "serve", "--model", folder)[0] == 0
    assert not loaders[0].is_alive()


def test_the_command_says_what_is_wrong(capsys, monkeypatch):
    def refusal(*flags):
        status, _, errors = cli(capsys, "serve", "--model", "./absent", *flags)
        assert status == 2
        return errors

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("--port", taken.getsockname()[1])
    assert "key is empty" in refusal("--api-key", "")
    assert "Warning" not in refusal("--port", 0)
    assert "Warning" in refusal("--port", 0, "--host", "0.0.0.0")
    assert "Warning" not in refusal("--port", 0, "--host", "0.0.0.0", "--api-key", "k")
    monkeypatch.setattr(serve, "find_spec", lambda _: None)
    assert "pip install '.[serve]'" in refusal()
    assert "pip install '.[ray]'" in refusal("--replicas", 2)
