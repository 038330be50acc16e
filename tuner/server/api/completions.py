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
from spectune.tuner.server.api.front import Front, Ticket


async def complete(front: Front, shape: type[Body], http: HttpRequest) -> Response:
    composer = front.ready().composer
    body = await read_body(front, http, shape)
    front.check_room()
    request, reader = await asyncio.to_thread(body.prepare, composer, front.config, owner_of(http))

    async def respond(ticket: Ticket) -> Response:
        writer = body.writer(Answer(ticket.job, composer, reader))
        if body.stream:
            return event_stream(_events(ticket, writer, body.timings_per_token))
        return await _whole(ticket, writer)

    return Generation(front, request, respond)


async def _whole(ticket: Ticket, writer: Writer) -> Response:
    async for reply in ticket.replies():
        if reply and reply.error:
            raise HTTPException(ticket.status_of(reply), reply.error)
        if reply and reply.round:
            list(writer.answer.add(reply, reply.round))
    return await asyncio.to_thread(lambda: json_response(writer.whole()))


async def _events(ticket: Ticket, writer: Writer, is_always_timed: bool) -> AsyncIterator[str]:
    """Server-sent events. As in llama-server, none but pings leaves before the first token."""
    answer = writer.answer
    async for reply in ticket.replies():
        if reply is None:
            yield writer.PING
        elif reply.error:
            yield writer.error(ticket.status_of(reply), reply.error)
        elif reply.round:
            chunks = list(writer.chunks(answer.add(reply, reply.round), reply.round))
            if chunks and (reply.is_last or is_always_timed):
                chunks[-1]["timings"] = answer.timings()
            if chunks:
                yield "".join(map(writer.event, chunks))
    if writer.END:
        yield writer.END
