"""What a codec must do."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from selfspec.serving.errors import ApiError
from selfspec.serving.events import Event, Usage
from selfspec.serving.request import ChatRequest, CompletionRequest, Json
from selfspec.serving.tool_formats.base import Call

Frame = Json | str  # Of a stream: one event's data, or else the very text to send.


class Codec(ABC):
    """One request, and its response. In the JSON that it gives, an iterator stands for a list.

    An iterator is read as its items are sent, which keeps a long list from holding up others.
    """

    request: ChatRequest | CompletionRequest

    @abstractmethod
    def __init__(self, body: Json, model: str) -> None:
        """Raises if `body` is no request. `model` is the name for the response."""

    @abstractmethod
    def whole(self, choices: Iterator[Iterator[Event]], usage: Usage) -> Json: ...

    def opening(self, usage: Usage) -> Iterable[Frame]:
        return ()

    @abstractmethod
    def frames(self, choice: int, events: Iterator[Event]) -> Iterable[Frame]: ...

    @abstractmethod
    def closing(self, usage: Usage) -> Iterable[Frame]: ...

    @abstractmethod
    def keep_alive(self) -> Iterable[Frame]:
        """For a stream that has had nothing to say for a while."""

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[Frame]:
        """In place of the closing, since the status has gone out."""


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def arguments_of(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
