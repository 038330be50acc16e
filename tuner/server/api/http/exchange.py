"""What every route that generates has in common: a body in, a job queued, an answer out."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from spectune.runtime.backends.llama.model.vocabulary import TooManyTokensError
from spectune.runtime.errors import ContextOverflowError, RequestError
from spectune.runtime.request import Request
from spectune.tuner.server.api.http.access import presented_keys
from spectune.tuner.server.api.http.background import SMALL_BYTES, Lane, lane_of
from spectune.tuner.server.api.http.frontend import SHUTTING_DOWN, Compile, Frontend, RequestHandle
from spectune.tuner.server.api.http.parsing import json_pieces, parsed
from spectune.tuner.util.reading import Model

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_GONE = "The client went away."
_BODIES_HELD = 8
"""Of the largest size."""
_SLOWEST_BYTES = 2**16
"""Each so many bytes of a body give it one second more to arrive."""

_Given = TypeVar("_Given")
_Made = TypeVar("_Made")


class Generation(Response):
    """A response that spans its request from the queueing to the end, and then cancels it."""

    def __init__(
        self,
        frontend: Frontend,
        request: Request,
        respond: Callable[[RequestHandle], Awaitable[Response]],
        *,
        compile_it: Compile | None = None,
        shows_progress: bool = False,
    ) -> None:
        self._frontend = frontend
        self._request = request
        self._respond = respond
        self._compile_it = compile_it
        self._shows_progress = shows_progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._frontend.submit(self._request, self._compile_it, self._shows_progress) as handle:
            watcher = asyncio.create_task(_cancel_on_disconnect(handle, receive))
            try:
                response = await self._respond(handle)
                with suppress(ClientDisconnect):
                    await response(scope, _silence, send)
            finally:
                watcher.cancel()


@asynccontextmanager
async def received(frontend: Frontend, http: HttpRequest) -> AsyncIterator[bytearray]:
    """The body. Within the block it counts towards the memory that all bodies may take."""
    config, data = frontend.config, bytearray()
    _check_size(int(http.headers.get("content-length", 0)), config.max_body_bytes)
    try:
        await _read(frontend, http, data)
        yield data
    finally:
        frontend.body_bytes -= len(data)


async def in_background(
    frontend: Frontend, http: HttpRequest, lane: Lane, work: Callable[[_Given], _Made], on: _Given
) -> _Made:
    """Dropped if the client goes away or the daemon stops. The body must have been read."""
    running = asyncio.create_task(frontend.background.run(lane, partial(work, on)))
    gone = asyncio.create_task(_disconnect(http.receive))
    stopped = asyncio.create_task(frontend.stopping.wait())
    try:
        await asyncio.wait([running, gone, stopped], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            return running.result()
        raise HTTPException(503, _GONE if gone.done() else SHUTTING_DOWN)
    finally:
        for task in running, gone, stopped:
            task.cancel()
        del running  # Its error would refer back to it, and keep the body until a full collection.


async def work_on_body(
    frontend: Frontend, http: HttpRequest, shape: type[Model], work: Callable[[Model], _Made]
) -> _Made:
    def parse_and_work(data: bytearray) -> _Made:
        return work(parsed(data, shape, frontend.max_values))

    async with received(frontend, http) as data:
        return await in_background(frontend, http, lane_of(len(data)), parse_and_work, data)


async def read_body(frontend: Frontend, http: HttpRequest, shape: type[Model]) -> Model:
    return await work_on_body(frontend, http, shape, lambda body: body)


@contextmanager
def reading_limit(frontend: Frontend) -> Iterator[int]:
    """How many of a prompt's tokens to read. Agents shorten one by the count in its refusal."""
    size = frontend.ready().models.target.size
    try:
        yield 2 * size
    except TooManyTokensError as error:
        raise ContextOverflowError(error.estimate, size) from None


def json_response(payload: Any) -> Response:
    return Response(b"".join(json_pieces(payload)), media_type="application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")


def owner_of(http: HttpRequest) -> str:
    """Whichever key the client presents has a cache and a memory of its own."""
    key = next(filter(None, presented_keys(http.headers)), "")
    return hashlib.sha256(key.encode()).hexdigest()


async def _read(frontend: Frontend, http: HttpRequest, data: bytearray) -> None:
    config, started = frontend.config, asyncio.get_running_loop().time()
    most_bytes = _BODIES_HELD * max(config.max_body_bytes, 2**24)
    try:
        async with asyncio.timeout(config.idle_seconds) as timeout:
            async for chunk in http.stream():
                data += chunk
                frontend.body_bytes += len(chunk)
                _check_size(len(data), config.max_body_bytes)
                if frontend.body_bytes > most_bytes and len(data) > SMALL_BYTES:
                    message = f"{most_bytes} bytes of bodies are waiting already. Try again later."
                    raise HTTPException(429, message, {"Retry-After": "1"})
                timeout.reschedule(None)
                started += await frontend.background.pace_upload(len(data), len(chunk))
                timeout.reschedule(started + config.idle_seconds + len(data) / _SLOWEST_BYTES)
    except ClientDisconnect:
        raise RequestError("The body ended early.") from None
    except TimeoutError:
        message = f"The body came too slowly: {len(data)} bytes so far (--idle-seconds)."
        raise HTTPException(408, message, {"Connection": "close"}) from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"The body is over the limit of {limit} bytes (--max-body-bytes).")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _cancel_on_disconnect(handle: RequestHandle, receive: Receive) -> None:
    """A failed write would tell too late: a prefill or an unstreamed answer writes nothing."""
    await _disconnect(receive)
    handle.cancel(_GONE)


async def _silence() -> Message:
    """Stands in for `receive`, which has a reader already."""
    return await asyncio.Future[Message]()
