"""The routes. A request is checked and prepared in threads, and handed to the worker."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from selfspec.errors import SelfspecError
from selfspec.pipeline import Pipeline
from selfspec.serving import body, page
from selfspec.serving.chat import chat_replies, count_tokens
from selfspec.serving.codecs.base import Codec
from selfspec.serving.codecs.chat import ChatCodec
from selfspec.serving.codecs.completions import CompletionCodec
from selfspec.serving.codecs.messages import MessagesCodec
from selfspec.serving.codecs.responses import ResponsesCodec
from selfspec.serving.completions import completion_replies
from selfspec.serving.errors import NO_CONVERSATIONS, ApiError
from selfspec.serving.guard import KEY, guarded
from selfspec.serving.metrics import Metrics
from selfspec.serving.replies import Reply
from selfspec.serving.request import ChatRequest, CompletionRequest, Json
from selfspec.serving.response import GenerationResponse, error_response
from selfspec.serving.settings import PREFIX_GRAIN, ServerSettings
from selfspec.serving.worker import Worker


class Service:
    def __init__(self, pipeline: Pipeline, settings: ServerSettings) -> None:
        self._pipeline, self._name, self._created = pipeline, settings.name, int(time.time())
        pipeline.prepare()
        prefixes = pipeline.engine.scheduler.prefixes
        prefixes.grain = PREFIX_GRAIN
        prefixes.preamble = pipeline.prompts.preamble(pipeline.defaults)
        self._metrics = Metrics(settings.name, pipeline.engine.scheduler)
        self.worker = Worker(pipeline.engine, self._metrics, settings.capacity)
        self._pool = ThreadPoolExecutor(settings.capacity)  # None waits behind a slow schema.

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatCodec)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionCodec)

    async def respond(self, request: Request) -> Response:
        return await self._generate(request, ResponsesCodec)

    async def message(self, request: Request) -> Response:
        return await self._generate(request, MessagesCodec)

    async def count_input(self, request: Request) -> Json:
        counted = await self._count(request, ResponsesCodec)
        return {"object": "response.input_tokens", "input_tokens": counted}

    async def count_message(self, request: Request) -> Json:
        return {"input_tokens": await self._count(request, MessagesCodec)}

    async def models(self) -> Json:
        """This and `model` have the fields of both OpenAI's API and Anthropic's."""
        paging = {"first_id": self._name, "last_id": self._name, "has_more": False}
        return {"object": "list", "data": [await self.model(self._name)]} | paging

    async def model(self, name: str) -> Json:
        self._check_name(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "selfspec",
            "max_model_len": self._pipeline.model.max_positions,
            "type": "model",
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "display_name": name,
            "lifecycle": "active",
        }

    async def health(self) -> Json:
        if not self.worker.alive:
            raise ApiError("the engine has stopped", status=503)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        text = generate_latest(self._metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _generate(self, request: Request, kind: type[Codec]) -> Response:
        arrived = time.perf_counter()
        codec = await self._decode(request, kind)
        with self.worker.reserving(codec.request.choices):
            work = self._pool.submit(self._replies, codec.request, request.scope[KEY])
            replies = await asyncio.wrap_future(work)
        return GenerationResponse(self.worker, codec, replies, arrived)

    async def _count(self, request: Request, kind: type[Codec]) -> int:
        asked = (await self._decode(request, kind)).request
        assert isinstance(asked, ChatRequest)
        with self.worker.reserving(1):
            return await asyncio.wrap_future(self._pool.submit(count_tokens, self._pipeline, asked))

    async def _decode(self, request: Request, kind: type[Codec]) -> Codec:
        data = await body.receive(request)
        codec = await asyncio.to_thread(lambda: kind(body.parse(data), self._name))
        self._check_name(codec.request.model)
        return codec

    def _replies(self, asked: ChatRequest | CompletionRequest, key: int | None) -> list[Reply]:
        if isinstance(asked, ChatRequest):
            return chat_replies(self._pipeline, asked, asked.tenant(key))
        return completion_replies(self._pipeline, asked, asked.tenant(key))

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"this server has the model {self._name!r}, and not {name!r}"
            raise ApiError(message, "model", 404, "model_not_found")


def make_app(pipeline: Pipeline, settings: ServerSettings) -> FastAPI:
    service = Service(pipeline, settings)
    app = FastAPI(lifespan=service.worker.lifespan, openapi_url=None)
    app.state.worker = service.worker  # For a replica's health check.
    app.post("/v1/chat/completions")(service.chat)
    app.post("/v1/completions")(service.complete)
    app.post("/v1/responses")(service.respond)
    app.post("/v1/responses/input_tokens")(service.count_input)
    app.post("/v1/messages")(service.message)
    app.post("/v1/messages/count_tokens")(service.count_message)
    for path in "/v1/responses/{_:path}", "/v1/conversations{_:path}":
        app.add_route(path, _refuse_state, ["GET", "POST", "DELETE"])
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    page.add_routes(app)
    for kind in SelfspecError, HTTPException, MemoryError, Exception:  # The last is logged too.
        app.add_exception_handler(kind, _refuse)
    return guarded(app, settings)


async def _refuse_state(_: Request) -> Response:
    raise ApiError(NO_CONVERSATIONS, status=404)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    return error_response(ApiError.of(error), request.scope)
