"""Starts a server of the OpenAI API on the loopback address, and times its streams."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

from selfspec.errors import SelfspecError

SELFSPEC = sys.executable, "-m", "selfspec", "serve"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class Stream:
    text: str
    tokens: int
    times: list[float]  # When it was asked for, and when each piece of text came.


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def send(self, path: str, body: dict[str, Any] | bytes | None = None) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=3600)
        data = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, path, data, {"Content-Type": "application/json"})
        return connection

    def stream(self, ids: list[int], most: int) -> Stream:
        """Greedy. The prompt is token ids, so that every server reads the same ones."""
        body = {"prompt": ids, "max_tokens": most, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        text, times = "", [time.perf_counter()]
        with closing(self.send(COMPLETE, body)) as connection:
            for event in events(connection.getresponse()):
                if piece := "".join(choice["text"] for choice in event["choices"]):
                    text += piece
                    times.append(time.perf_counter())
        return Stream(text, event["usage"]["completion_tokens"], times)

    def is_ready(self) -> bool:
        with suppress(OSError), closing(self.send("/health")) as connection:
            return connection.getresponse().status == 200
        return False


def events(lines: Any) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


@contextmanager
def started(command: Sequence[Any]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port, process.pid)
            while not server.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise SelfspecError(f"the server ended: {log.read()[-500:]!r}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
