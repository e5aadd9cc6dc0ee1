"""Clients beside each other: none changes or holds up another's reply."""

import http.client
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
from served import CHAT, COMPLETE, HI, command, serving, until
from tiny import cli

from selfspec.blocks.runner import Runner
from selfspec.cli import serve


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
