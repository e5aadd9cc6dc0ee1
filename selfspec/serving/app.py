"""The routes. A request is checked and prepared in threads, and handed to the worker."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from selfspec.errors import SelfspecError
from selfspec.pipeline import Pipeline
from selfspec.serving import body, page
from selfspec.serving.chat import chat_replies
from selfspec.serving.codecs.base import Codec
from selfspec.serving.codecs.chat import ChatCodec
from selfspec.serving.codecs.completions import CompletionCodec
from selfspec.serving.completions import completion_replies
from selfspec.serving.errors import ApiError
from selfspec.serving.guard import KEY, Guard
from selfspec.serving.metrics import Metrics
from selfspec.serving.replies import Reply
from selfspec.serving.request import ChatRequest, CompletionRequest, Json
from selfspec.serving.response import GenerationResponse, error_response
from selfspec.serving.settings import PREFIX_GRAIN, ServerSettings
from selfspec.serving.worker import Worker


class Service:
    def __init__(self, pipeline: Pipeline, settings: ServerSettings) -> None:
        self._pipeline, self._name, self._created = pipeline, settings.name, int(time.time())
        pipeline.engine.scheduler.prefixes.grain = PREFIX_GRAIN
        self._metrics = Metrics(settings.name, pipeline.engine.scheduler)
        self.worker = Worker(pipeline.engine, self._metrics, settings.capacity)
        self._pool = ThreadPoolExecutor(settings.capacity)  # None waits behind a slow schema.

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatCodec)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionCodec)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._name)]}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        known = {"id": name, "object": "model", "created": self._created, "owned_by": "selfspec"}
        return known | {"max_model_len": self._pipeline.model.max_positions}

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
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    for path in page.PATHS:
        app.add_route(path, page.send_file)
    for kind in SelfspecError, HTTPException, MemoryError, Exception:  # The last is logged too.
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, settings)
    if origins := settings.allowed_origins:  # Outermost, since a browser asks without the key.
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    return error_response(ApiError.of(error))
