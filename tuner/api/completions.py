"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from spectune.runtime.errors import RequestError
from spectune.runtime.request import Request
from spectune.tuner.api.answers import Answer
from spectune.tuner.api.bodies import Body, ChatBody
from spectune.tuner.api.front import Front, Ticket
from spectune.tuner.reading import describe

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True, slots=True)
class Completions:
    """A bare ASGI endpoint, so that one block spans the answer from its queueing to its end."""

    front: Front
    body_type: type[Body]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, service = HttpRequest(scope, receive), self.front.ready()
        try:
            data = await _read(http, self.front.config.max_body_bytes)
        except ClientDisconnect:
            return
        body, request = await asyncio.to_thread(self._parse, data, _owner(http))
        with self.front.submit(request) as ticket:
            is_chat = isinstance(body, ChatBody)
            answer = Answer(ticket.job, service.models.setup.target.path.name, is_chat=is_chat)
            watching = asyncio.create_task(_cancel_on_disconnect(ticket, receive))
            try:
                response = (
                    _stream(answer, ticket, body) if body.stream else await _whole(answer, ticket)
                )
                with suppress(ClientDisconnect):
                    await response(scope, _silence, send)
            finally:
                watching.cancel()

    def _parse(self, data: bytes, owner: str) -> tuple[Body, Request]:
        try:
            body = self.body_type.model_validate_json(data)
        except ValidationError as error:
            raise RequestError(describe(error)) from None
        return body, body.to_request(self.front.ready().models, owner)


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


def _owner(http: HttpRequest) -> str:
    """Whichever key the client presents has a memory of its own."""
    bearer = http.headers.get("authorization", "").rpartition(" ")[2]
    return hashlib.sha256((bearer or http.headers.get("x-api-key", "")).encode()).hexdigest()


async def _cancel_on_disconnect(ticket: Ticket, receive: Receive) -> None:
    """A failed write would tell too late: a prefill or an unstreamed answer writes nothing."""
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.cancel("The client went away.")


async def _silence() -> Message:
    """Stands in for `receive`, which has a reader already."""
    return await asyncio.Future[Message]()


def _stream(answer: Answer, ticket: Ticket, body: Body) -> Response:
    events = answer.events(ticket.replies(), bool(body.stream_options.include_usage))
    return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")


async def _whole(answer: Answer, ticket: Ticket) -> Response:
    replies = [reply async for reply in ticket.replies() if reply]
    if error := replies[-1].error:
        raise HTTPException(503 if ticket.job.request.cancelled.is_set() else 500, error)
    text = "".join(reply.text for reply in replies)
    return JSONResponse(answer.whole(text, replies[-1].finish_reason))
