"""The one handler behind every route that generates, whatever its dialect."""

import asyncio
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from spectune.tuner.server.api.answer import Answer, Writer
from spectune.tuner.server.api.bodies import Body
from spectune.tuner.server.api.exchange import (
    Generation,
    event_stream,
    json_response,
    owner_of,
    read_body,
)
from spectune.tuner.server.api.frontend import Frontend, RequestHandle

_EVENTS_A_WRITE = 32


async def complete(frontend: Frontend, shape: type[Body], http: HttpRequest) -> Response:
    composer = frontend.ready().composer
    body = await read_body(frontend, http, shape)
    frontend.check_queue_limit()
    request, parser = await asyncio.to_thread(
        body.prepare, composer, frontend.config, owner_of(http)
    )

    async def respond(handle: RequestHandle) -> Response:
        writer = body.writer(Answer(handle.job, composer, parser))
        if body.stream:
            return event_stream(_events(handle, writer, body.timings_per_token))
        return await _whole(handle, writer)

    return Generation(frontend, request, respond)


async def _whole(handle: RequestHandle, writer: Writer) -> Response:
    async for reply in handle.replies():
        if reply and reply.error:
            raise HTTPException(handle.status_of(reply), reply.error)
        if reply and reply.round:
            list(writer.answer.add(reply, reply.round))
    return await asyncio.to_thread(lambda: json_response(writer.whole()))


async def _events(
    handle: RequestHandle, writer: Writer, is_always_timed: bool
) -> AsyncIterator[str]:
    """Server-sent events. As in llama-server, none but pings leaves before the first token."""
    answer, events = writer.answer, list[str]()
    async for reply in handle.replies():
        if reply is None:
            events.append(writer.PING)
        elif reply.error:
            events.append(writer.error(handle.status_of(reply), reply.error))
        elif reply.round:
            chunks = list(writer.chunks(answer.add(reply, reply.round), reply.round))
            if chunks and (reply.is_last or is_always_timed):
                chunks[-1]["timings"] = answer.timings()
            events += map(writer.event, chunks)
        # Replies that came together leave in one write.
        if events and (not handle.has_replies or len(events) >= _EVENTS_A_WRITE):
            yield "".join(events)
            events.clear()
    if rest := "".join(events) + writer.END:
        yield rest
