"""What every route that generates has in common: a body in, a job queued, an answer out."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from spectune.runtime.errors import RequestError
from spectune.runtime.request import Request
from spectune.tuner.server.api.frontend import Frontend, RequestHandle
from spectune.tuner.util.reading import Model, describe

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Generation(Response):
    """A response that spans its request from the queueing to the end, and then cancels it."""

    def __init__(
        self,
        frontend: Frontend,
        request: Request,
        respond: Callable[[RequestHandle], Awaitable[Response]],
    ) -> None:
        self._frontend = frontend
        self._request = request
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._frontend.submit(self._request) as handle:
            watcher = asyncio.create_task(_cancel_on_disconnect(handle, receive))
            try:
                response = await self._respond(handle)
                with suppress(ClientDisconnect):
                    await response(scope, _silence, send)
            finally:
                watcher.cancel()


async def read_body(frontend: Frontend, http: HttpRequest, shape: type[Model]) -> Model:
    try:
        data = await _read(http, frontend.config.max_body_bytes)
        return await asyncio.to_thread(shape.model_validate_json, data)
    except ClientDisconnect:
        raise RequestError("The body ended early.") from None
    except ValidationError as error:
        raise RequestError(describe(error)) from None


def json_response(payload: Any) -> Response:
    """A number too large for a float, which a model may write in a call, becomes null."""
    return Response(to_json(payload, inf_nan_mode="null"), media_type="application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")


def owner_of(http: HttpRequest) -> str:
    """Whichever key the client presents has a memory of its own."""
    bearer = http.headers.get("authorization", "").rpartition(" ")[2]
    return hashlib.sha256((bearer or http.headers.get("x-api-key", "")).encode()).hexdigest()


async def _read(http: HttpRequest, limit: int) -> bytes:
    data = bytearray()
    declared = int(http.headers.get("content-length", 0))
    if declared <= limit:
        async for chunk in http.stream():
            data += chunk
            if len(data) > limit:
                break
    if max(declared, len(data)) > limit:
        raise HTTPException(413, f"The body is over the limit of {limit} bytes (--max-body-bytes).")
    return bytes(data)


async def _cancel_on_disconnect(handle: RequestHandle, receive: Receive) -> None:
    """A failed write would tell too late: a prefill or an unstreamed answer writes nothing."""
    while (await receive())["type"] != "http.disconnect":
        pass
    handle.cancel("The client went away.")


async def _silence() -> Message:
    """Stands in for `receive`, which has a reader already."""
    return await asyncio.Future[Message]()
