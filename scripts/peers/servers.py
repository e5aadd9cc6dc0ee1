"""Starts a server of the OpenAI API on the loopback address, and times its streams."""

import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from results import Reply, digest

from selfspec.errors import SelfspecError

SELFSPEC = sys.executable, "-m", "selfspec", "serve", "--device", "cpu"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LONGEST_START = 1800  # Seconds, which allow for a download.


class ServerEnded(SelfspecError):
    """It ended before it was ready, as it does for an unknown flag, but not for lack of memory."""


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

    @contextmanager
    def response(self, path: str, body: dict[str, Any]) -> Iterator[HTTPResponse]:
        with closing(self.send(path, body)) as connection:
            if (response := connection.getresponse()).status != 200:
                raise SelfspecError(f"status {response.status}: {response.read()!r}")
            yield response

    def reply(self, ids: list[int], **fields: Any) -> Reply:
        body = {"prompt": ids, "stream": True, "stream_options": {"include_usage": True}} | fields
        text, tokens, times = "", 0, [perf_counter()]
        with self.response(COMPLETE, body) as response:
            for event in events(response):
                if "error" in event:
                    raise SelfspecError(f"a reply failed: {event['error']}")
                times.append(perf_counter())
                text += "".join(choice["text"] for choice in event["choices"])
                tokens = event["usage"]["completion_tokens"] if event.get("usage") else tokens
        if not tokens:
            raise SelfspecError("a server's stream ended with no count of its tokens")
        return Reply(
            digest=digest(text),
            tokens=tokens,
            decoded=tokens - 1,
            prefill_seconds=times[1] - times[0],
            decode_seconds=times[-1] - times[1],
        )

    def peak_mb(self) -> float:
        """Of resident memory, since it started."""
        (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(kib) * 1024 / 1e6

    def is_ready(self) -> bool:
        with suppress(OSError), closing(self.send("/health")) as connection:
            return connection.getresponse().status == 200
        return False


def events(lines: Any) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def version_of(program: list[str]) -> str:
    done = subprocess.run([*program, "--version"], capture_output=True, text=True)
    return " ".join(re.findall(r"(?m)^version: (.*)", done.stdout + done.stderr))


@contextmanager
def started(command: Sequence[Any]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
    ):
        try:
            server, began = Server(port, process.pid), perf_counter()
            while not server.is_ready():
                if (status := process.poll()) is not None:
                    log.seek(0)
                    error = SelfspecError if status == -signal.SIGKILL else ServerEnded
                    raise error(f"a server ended with {status=}: {log.read()[-500:].strip()}")
                if perf_counter() - began > LONGEST_START:
                    raise SelfspecError("a server did not answer on /health")
                sleep(0.02)
            yield server
        finally:
            process.kill()
