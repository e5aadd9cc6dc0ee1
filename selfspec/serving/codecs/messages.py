"""Anthropic's /v1/messages. A message is a list of blocks, and a stream builds them one by one."""

from collections.abc import Iterator

from selfspec.serving.codecs.base import Codec, Frame, arguments_of, new_id
from selfspec.serving.codecs.fields import validated
from selfspec.serving.codecs.messages_request import MessagesBody
from selfspec.serving.errors import ApiError
from selfspec.serving.events import End, Event, Reasoning, Text, Usage
from selfspec.serving.request import ChatRequest, Json
from selfspec.serving.tool_formats.base import Call

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}
SIGNATURE = "unsigned"  # Clients drop a thinking block that has none. We do not check it.


class MessagesCodec(Codec):
    request: ChatRequest

    def __init__(self, body: Json, model: str) -> None:
        given = validated(body, MessagesBody)
        self.request, self._limit = given.decode(), given.max_tokens
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []
        self._end = End("stop")

    def whole(self, choices: Iterator[Iterator[Event]], usage: Usage) -> Json:
        for _ in self.frames(0, next(choices)):
            pass
        return self._head | {"content": self._blocks, "usage": _usage(usage)} | self._stop(usage)

    def opening(self, usage: Usage) -> Iterator[Frame]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._head | empty | {"usage": _usage(usage)}}

    def frames(self, choice: int, events: Iterator[Event]) -> Iterator[Frame]:
        for event in events:
            match event:
                case Reasoning(text):
                    yield from self._write("thinking", text)
                case Text(text):
                    yield from self._write("text", text)
                case Call(name, arguments):
                    block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
                    yield from self._start(block)
                    self._blocks[-1]["input"] = arguments
                    yield self._delta("input_json", partial_json=arguments_of(event))
                case End():
                    self._end = event
                    if not self._blocks:
                        yield from self._write("text", "")
                    yield from self._close()

    def closing(self, usage: Usage) -> Iterator[Frame]:
        yield {"type": "message_delta", "delta": self._stop(usage), "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def keep_alive(self) -> list[Frame]:
        return [{"type": "ping"}]

    def failure(self, error: ApiError) -> list[Frame]:
        return [error_body(error)]

    def _write(self, kind: str, text: str) -> Iterator[Frame]:
        if not self._blocks or self._blocks[-1]["type"] != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._start({"type": kind, kind: "", **unsigned})
        self._blocks[-1][kind] += text
        yield self._delta(kind, **{kind: text})

    def _start(self, block: Json) -> Iterator[Frame]:
        if self._blocks:
            yield from self._close()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(dict(block))

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": f"{kind}_delta", **fields}
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Frame]:
        if self._blocks[-1]["type"] == "thinking":
            self._blocks[-1]["signature"] = SIGNATURE
            yield self._delta("signature", signature=SIGNATURE)
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _stop(self, usage: Usage) -> Json:
        reason, stop = STOP_REASONS[self._end.reason], None
        if reason == "end_turn" and self._end.stop:
            reason, stop = "stop_sequence", self._end.stop
        elif reason == "max_tokens" and usage.new < (self._limit or 0):
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop}


def _usage(usage: Usage) -> Json:
    """Here the input tokens are only those that were not cached."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.new,
    }


def error_body(error: ApiError) -> Json:
    kind, message = ERROR_TYPES.get(error.status, "invalid_request_error"), str(error)
    if error.code == "context_length_exceeded":  # Clients know it by these words.
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
