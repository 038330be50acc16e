"""`/generate` and `/generate/stream`: one greedy answer, with statistics of its rounds."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.errors import RequestError
from spectune.runtime.request import Pinned, Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.server.api.http.access import owner_of
from spectune.tuner.server.api.http.exchange import (
    Generation,
    event_stream,
    reading_limit,
    work_on_body,
)
from spectune.tuner.server.api.http.frontend import Frontend, RequestHandle
from spectune.tuner.server.api.http.record import record_of
from spectune.tuner.server.api.routes.generation_stats import Detail, GenerationStats, Json, Mode


class GenerateBody(BaseModel):
    prompt: Annotated[str, Field(min_length=1)]
    K: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] = 4
    mode: Mode = "speculative"
    max_new_tokens: Annotated[int, Field(ge=1)] = 128
    detail: bool = False
    """Whether to add what the page needs to mark the tokens and to explain their speed."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}

    @property
    def pinned(self) -> Pinned | None:
        if self.mode == "baseline":
            return Pinned(n_max=0)
        if self.mode == "speculative":
            return Pinned(n_max=self.K)
        return None


def routes(frontend: Frontend) -> list[BaseRoute]:
    return [
        Route("/generate", partial(_generate, frontend, "whole"), methods=["POST"]),
        Route("/generate/stream", partial(_generate, frontend, "stream"), methods=["POST"]),
    ]


async def _generate(
    frontend: Frontend, form: Literal["whole", "stream"], http: HttpRequest
) -> Response:
    service = frontend.ready()

    def with_prompt(body: GenerateBody) -> tuple[GenerateBody, list[int]]:
        message = {"role": "user", "content": body.prompt}
        with reading_limit(frontend) as limit:
            return body, service.composer.prompt([message], limit)

    body, prompt = await work_on_body(frontend, http, GenerateBody, work=with_prompt)
    if body.mode == "speculative" and not service.tuner.drafters.models:
        raise RequestError(
            "mode: speculative needs a draft model, and this daemon is using none. "
            "Start it with --model-draft, or ask for baseline or auto."
        )
    request = Request(
        prompt=tuple(prompt),
        max_tokens=body.max_new_tokens,
        sampling=GREEDY,
        owner=owner_of(http),
        client=record_of(http.scope).client,
        uses_memory=False,  # In a comparison, the tuner would copy its answer of the run before.
        pinned=body.pinned,
    )
    detail = None
    if body.detail:
        history = service.loop.history
        split = history.time_splits.follow(request)
        detail = Detail(service.composer.vocabulary, split, history.started_unix_seconds)

    async def respond(handle: RequestHandle) -> Response:
        stats = GenerationStats(handle.job, mode=body.mode, gamma=body.K, detail=detail)
        if form == "stream":
            return event_stream(_events(body, stats, handle, ping_seconds=frontend.ping_seconds()))
        return await _whole(stats, handle)

    return Generation(frontend, request, respond)


async def _whole(stats: GenerationStats, handle: RequestHandle) -> Response:
    async for _, reply in handle.replies():
        if reply and reply.error:
            raise HTTPException(handle.status_of(reply), reply.error)
        if reply and reply.round:
            stats.add(reply.round)
    return JSONResponse(stats.result())


async def _events(
    body: GenerateBody, stats: GenerationStats, handle: RequestHandle, ping_seconds: float | None
) -> AsyncIterator[str]:
    settings = body.model_dump(include={"mode", "K", "max_new_tokens"})
    yield _event({"type": "start", **settings})
    async for _, reply in handle.replies(ping_seconds):
        if reply is None:
            yield ": ping\n\n"
        elif reply.error:
            handle.record.error_status = handle.status_of(reply)
            yield _event({"type": "error", "message": reply.error})
            return
        elif reply.round:
            yield "".join(map(_event, stats.add(reply.round)))
    yield _event({"type": "done", **stats.result()})


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"
