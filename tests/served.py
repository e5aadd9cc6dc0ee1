"""Real servers on the loopback address: in a thread of the tests, or as the command."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cached_property

import openai
import tiny
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.serving.app import make_app
from selfspec.serving.codecs.chat import ChatCodec
from selfspec.serving.server import listen
from selfspec.serving.settings import ServerSettings

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def chat_request(messages=HI, **given):
    """Our own, from OpenAI's fields."""
    return ChatCodec({"messages": messages, **given}, "tiny").request


class Server:
    def __init__(self, port, key=None):
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=120,
        )

    @cached_property
    def anthropic(self):
        import anthropic  # It is slow to import, and few tests need it.

        url = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(
            base_url=url, api_key=self.client.api_key, max_retries=0, timeout=120
        )

    def chat(self, messages=HI, **given):
        return self.client.chat.completions.create(model="tiny", messages=messages, **given)

    def streamed(self, messages=HI, **given):
        """As `chat`, put together from a stream by the client's own code."""
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for event in self.chat(messages, stream=True, **given):
            state.handle_chunk(event)
        return state.current_completion_snapshot

    def complete(self, prompt, **given):
        return self.client.completions.create(model="tiny", prompt=prompt, **given)

    def send(self, path, body=None, method=None, **headers):
        """Gives the connection, with nothing read from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Content_Type": "application/json"} | headers
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            json.dumps(body) if isinstance(body, dict) else body,
            {name.replace("_", "-"): value for name, value in headers.items()},
        )
        return connection

    def ask(self, path, body=None, **headers):
        response = self.send(path, body, **headers).getresponse()
        return response.status, json.load(response)

    def events(self, path, body):
        """The data of a stream's events. One that has a type must be named by it."""
        response = self.send(path, body | {"stream": True}).getresponse()
        assert response.status == 200, response.read()
        found = re.findall(
            r"^(?:event: (.*)\n)?data: (\{.*)\n\n", response.read().decode("ascii"), re.M
        )
        events = [json.loads(data) for _, data in found]
        assert [name for name, _ in found] == [event.get("type", "") for event in events]
        return events

    def metric(self, name, **labels):
        text = self.send("/metrics", Authorization="Bearer a").getresponse().read().decode()
        samples = (x for family in text_string_to_metric_families(text) for x in family.samples)
        return sum(
            x.value
            for x in samples
            if x.name == f"vllm:{name}" and labels.items() <= x.labels.items()
        )


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(tokenizer=None, settings=None, family="llama", **defaults):
    target, options = tiny.target(family), Options(**{"max_new_tokens": 24} | defaults)
    pipeline = Pipeline(target, tokenizer or tiny.tokenizer(), options, tiny.untrained_head(target))
    settings = ServerSettings("tiny", port=0, **settings or {})
    app = make_app(pipeline, settings)
    running = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with listen(settings) as listener:
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        try:
            until(lambda: running.started)
            yield Server(listener.getsockname()[1], *settings.api_keys[:1])
        finally:
            running.should_exit = True
            thread.join()


@contextmanager
def command(log, *flags, key=None, **popen):
    """Yields the process and its server. What it prints goes to the file `log`."""
    arguments = "-m", "selfspec", "serve", "--port", 0, "--served-model-name", "tiny", *flags
    with (
        log.open("w") as file,
        subprocess.Popen([sys.executable, *map(str, arguments)], stderr=file, **popen) as process,
    ):
        try:
            until(lambda: "/v1\n" in log.read_text() or process.poll() is not None, 300)
            found = re.search(r":(\d+)/v1", log.read_text())
            assert found, log.read_text()
            yield process, Server(int(found[1]), key)
        finally:
            process.terminate()
