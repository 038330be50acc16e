"""What every route that generates has in common: a body in, a job queued, an answer out."""

import asyncio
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
from spectune.tuner.server.api.http.background import SMALL_BYTES, Lane, lane_of
from spectune.tuner.server.api.http.errors import Refusal
from spectune.tuner.server.api.http.frontend import SHUTTING_DOWN, Compile, Frontend, RequestHandle
from spectune.tuner.server.api.http.parsing import json_pieces
from spectune.tuner.server.api.http.record import GONE, record_of
from spectune.tuner.util.reading import Model

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_GONE = "The client went away."
_BODIES_HELD = 8
"""All bodies together may take as much memory as this many of the largest size."""
_MIN_BYTES_PER_SECOND = 2**16
"""A body gets one second more to arrive for each so many bytes that it has sent."""

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class Generation(Response):
    """A response that spans its request from the queueing to the end, and then cancels it."""

    def __init__(
        self,
        frontend: Frontend,
        request: Request,
        respond: Callable[[RequestHandle], Awaitable[Response]],
        *,
        compile_request: Compile | None = None,
        shows_progress: bool = False,
    ) -> None:
        self._frontend = frontend
        self._request = request
        self._respond = respond
        self._compile_request = compile_request
        self._shows_progress = shows_progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._frontend.submit(
            self._request, self._compile_request, self._shows_progress, record_of(scope)
        ) as handle:
            watcher = asyncio.create_task(_cancel_on_disconnect(handle, receive))
            try:
                response = await self._respond(handle)
                with suppress(ClientDisconnect):
                    await response(scope, _never_receive, send)
            finally:
                watcher.cancel()


@asynccontextmanager
async def receive_body(frontend: Frontend, http: HttpRequest) -> AsyncIterator[bytearray]:
    """Yields the body. Within the block it counts towards the memory that all bodies may take."""
    declared_bytes = int(http.headers.get("content-length", 0))
    _check_size(declared_bytes, frontend.config.max_body_bytes)
    data = bytearray()
    try:
        await _read(frontend, http, data)
        yield data
    finally:
        frontend.body_bytes -= len(data)


async def in_background(
    frontend: Frontend,
    http: HttpRequest,
    lane: Lane,
    *,
    work: Callable[[_Argument], _Result],
    argument: _Argument,
) -> _Result:
    """Returns `work(argument)` from a worker thread. The body must have been read.

    The work is dropped if the client goes away or the daemon stops.
    """
    running = asyncio.create_task(frontend.background.run(lane, partial(work, argument)))
    gone = asyncio.create_task(_wait_for_disconnect(http.receive))
    stopped = asyncio.create_task(frontend.stopping.wait())
    try:
        await asyncio.wait([running, gone, stopped], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            return running.result()
        if gone.done():
            raise Refusal(503, GONE, _GONE)
        raise Refusal(503, "stopping", SHUTTING_DOWN)
    finally:
        for task in running, gone, stopped:
            task.cancel()
        del running  # Its error would refer back to it, and keep the body until a full collection.


async def work_on_body(
    frontend: Frontend, http: HttpRequest, shape: type[Model], work: Callable[[Model], _Result]
) -> _Result:
    def parse_and_work(data: bytearray) -> _Result:
        return work(frontend.parse(data, shape))

    async with receive_body(frontend, http) as data:
        lane = lane_of(len(data))
        return await in_background(frontend, http, lane, work=parse_and_work, argument=data)


@contextmanager
def reading_limit(frontend: Frontend) -> Iterator[int]:
    """Yields how many of a prompt's tokens to read, which is more than the context holds.

    Agents shorten a prompt by the count in its refusal.
    """
    context_size = frontend.ready().models.target.size
    try:
        yield 2 * context_size
    except TooManyTokensError as error:
        raise ContextOverflowError(error.estimate, context_size) from None


def json_response(payload: Any) -> Response:
    return Response(b"".join(json_pieces(payload)), media_type="application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers=_STREAM_HEADERS, media_type="text/event-stream")


async def _read(frontend: Frontend, http: HttpRequest, data: bytearray) -> None:
    """Appends the body to `data`, unless it is too large or too slow, or too many are waiting."""
    config = frontend.config
    started_at = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(config.idle_seconds) as timeout:
            async for chunk in http.stream():
                data += chunk
                frontend.body_bytes += len(chunk)
                _check_size(len(data), config.max_body_bytes)
                _check_total_size(frontend, len(data))
                # The time for which we hold the upload back does not count against the client.
                timeout.reschedule(None)
                started_at += await frontend.background.pace_upload(len(data), len(chunk))
                earned_seconds = len(data) / _MIN_BYTES_PER_SECOND
                timeout.reschedule(started_at + config.idle_seconds + earned_seconds)
    except ClientDisconnect:
        raise RequestError("The body ended early.") from None
    except TimeoutError:
        message = f"The body came too slowly: {len(data)} bytes so far (--idle-seconds)."
        raise HTTPException(408, message, {"Connection": "close"}) from None


def _check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        message = f"The body is over the limit of {max_bytes} bytes (--max-body-bytes)."
        raise HTTPException(413, message)


def _check_total_size(frontend: Frontend, size_bytes: int) -> None:
    """Refuses any body but a small one while all bodies together take too much memory."""
    max_total_bytes = _BODIES_HELD * max(frontend.config.max_body_bytes, 2**24)
    if frontend.body_bytes > max_total_bytes and size_bytes > SMALL_BYTES:
        message = f"{max_total_bytes} bytes of bodies are waiting already. Try again later."
        raise Refusal(429, "too_many_bodies", message)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _cancel_on_disconnect(handle: RequestHandle, receive: Receive) -> None:
    """Cancels the request as soon as its client goes away.

    A failed write would tell too late: a prefill or an unstreamed answer writes nothing.
    """
    await _wait_for_disconnect(receive)
    handle.cancel(GONE, _GONE)


async def _never_receive() -> Message:
    """Stands in for `receive`, which has a reader already."""
    return await asyncio.Future[Message]()
