"""OpenAI's /v1/responses. A response is a list of items, and a stream builds them one by one."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count

from selfspec.serving.codecs.base import Codec, Frame, arguments_of, new_id
from selfspec.serving.codecs.fields import validated
from selfspec.serving.codecs.openai import error_body, scored_token
from selfspec.serving.codecs.responses_request import CustomTool, ResponsesBody
from selfspec.serving.errors import ApiError
from selfspec.serving.events import End, Event, Reasoning, ScoredTokens, Text, Usage
from selfspec.serving.request import ChatRequest, Json
from selfspec.serving.tool_formats.base import Call

# What a response repeats of its request, and what it says where that gave nothing.
REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


@dataclass
class Writing:
    """An item of reasoning or of text, which has one part."""

    kind: str  # Of the part, and in the names of its events.
    id: str
    text: str = ""
    scores: list[ScoredTokens] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": self.kind, "text": self.text}
        if self.kind == "reasoning_text":
            return part
        return part | {"annotations": [], "logprobs": _logprobs(self.scores)}

    def item(self, status: str) -> Json:
        content = iter([] if status == "in_progress" else [self.part()])
        item = {"id": self.id, "status": status, "content": content}
        if self.kind == "reasoning_text":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _logprobs(all_scores: list[ScoredTokens]) -> Iterator[Json]:
    return (scored_token(x, some.vocabulary) for some in all_scores for x in some.tokens)


class ResponsesCodec(Codec):
    request: ChatRequest

    def __init__(self, body: Json, model: str) -> None:
        given = validated(body, ResponsesBody)
        self.request = given.decode()
        self._offers = {offer.decode().name: offer for offer in given.offers()}
        repeated = {
            name: x if body.get(name) is None else body[name] for name, x in REPEATED.items()
        }
        self._head = repeated | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._numbers, self._end = count(), End("stop")
        self._done: list[tuple[Writing | Json, str]] = []  # Each item with its status.
        self._open: Writing | None = None
        self._scores: list[ScoredTokens] = []  # Those that wait for some text to go with.

    def whole(self, choices: Iterator[Iterator[Event]], usage: Usage) -> Json:
        for _ in self.frames(0, next(choices)):
            pass
        return self._ended(usage)

    def opening(self, usage: Usage) -> Iterator[Frame]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.keep_alive()

    def frames(self, choice: int, events: Iterator[Event]) -> Iterator[Frame]:
        for event in events:
            match event:
                case ScoredTokens():
                    self._scores.append(event)
                case Reasoning(text):
                    yield from self._write("reasoning_text", text)
                case Text(text):
                    yield from self._write("output_text", text)
                case Call():
                    yield from chain(self._close(), self._call(event))
                case End(reason):
                    self._end = event
                    if not self._open and not self._done:
                        yield from self._write("output_text", "")
                    yield from self._close("incomplete" if reason == "length" else "completed")

    def closing(self, usage: Usage) -> Iterator[Frame]:
        response = self._ended(usage)
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> Iterator[Frame]:
        """An event, since Codex does not count a comment as a sign of life."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def failure(self, error: ApiError) -> Iterator[Frame]:
        """The official client raises on the first. Others look for the second."""
        body = error_body(error)
        yield body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=response)

    def _write(self, kind: str, text: str) -> Iterator[Frame]:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = Writing(kind, new_id("msg_" if kind == "output_text" else "rs_"))
            yield self._item_event("output_item.added", item=self._open.item("in_progress"))
            yield self._part_event("content_part.added", self._open, part=self._open.part())
        self._open.text += text
        scored: Json = {}
        if kind == "output_text":
            scores = self._take_scores()
            self._open.scores += scores
            scored = {"logprobs": _logprobs(scores)}
        yield self._part_event(f"{kind}.delta", self._open, delta=text, **scored)

    def _close(self, status: str = "completed") -> Iterator[Frame]:
        if not (writing := self._open):
            return
        scored: Json = {}
        if writing.kind == "output_text":
            writing.scores += self._take_scores()
            scored = {"logprobs": _logprobs(writing.scores)}
        yield self._part_event(f"{writing.kind}.done", writing, text=writing.text, **scored)
        yield self._part_event("content_part.done", writing, part=writing.part())
        yield self._item_event("output_item.done", item=writing.item(status))
        self._done.append((writing, status))
        self._open = None

    def _take_scores(self) -> list[ScoredTokens]:
        """Those that have waited, without the reasoning's."""
        waiting, self._scores = self._scores, []
        return [
            some._replace(tokens=[x for x in some.tokens if x.offset >= waiting[-1].reasoned])
            for some in waiting
        ]

    def _call(self, call: Call) -> Iterator[Frame]:
        tool, namespace = self._offers[call.name]
        kind, name, value, prefix = "function_call", "arguments", arguments_of(call), "fc_"
        if isinstance(tool, CustomTool):
            text = call.arguments.get("input")
            kind, name, prefix = "custom_tool_call", "input", "ctc_"
            value = text if isinstance(text, str) else value
        item = {"type": kind, "id": new_id(prefix), "call_id": new_id("call_"), "name": tool.name}
        if namespace:
            item["namespace"] = namespace.name
        yield self._item_event("output_item.added", item=item | {name: "", "status": "in_progress"})
        yield self._item_event(f"{kind}_{name}.delta", item_id=item["id"], delta=value)
        yield self._item_event(f"{kind}_{name}.done", item_id=item["id"], **{name: value})
        item |= {name: value, "status": "completed"}
        yield self._item_event("output_item.done", item=item)
        self._done.append((item, "completed"))

    def _ended(self, usage: Usage) -> Json:
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": self._end.reasoning_tokens},
            "total_tokens": usage.prompt + usage.new,
        }
        if self._end.reason != "length":
            return self._response("completed") | {"usage": counts}
        cause = {"reason": "max_output_tokens"}
        return self._response("incomplete") | {"usage": counts, "incomplete_details": cause}

    def _response(self, status: str) -> Json:
        output = (x.item(state) if isinstance(x, Writing) else x for x, state in self._done)
        return self._head | {"status": status, "output": output}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, **fields: object) -> Json:
        return self._event(name, output_index=len(self._done), **fields)

    def _part_event(self, name: str, writing: Writing, **fields: object) -> Json:
        return self._item_event(name, item_id=writing.id, content_index=0, **fields)
