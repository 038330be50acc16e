"""The one handler behind every route that generates, whatever its dialect."""

import math
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from spectune.tuner.server.api.answer import Answer, Writer
from spectune.tuner.server.api.background import lane_of
from spectune.tuner.server.api.bodies import Body, Prepared
from spectune.tuner.server.api.exchange import (
    Generation,
    event_stream,
    in_background,
    json_response,
    owner_of,
    reading_limit,
    received,
)
from spectune.tuner.server.api.frontend import Frontend, RequestHandle
from spectune.tuner.server.api.parsing import parsed

_EVENTS_A_WRITE = 32
_BYTES_A_LOGPROB = 2000
"""With the usual number of alternatives."""


async def complete(frontend: Frontend, shape: type[Body], http: HttpRequest) -> Response:
    service, owner = frontend.ready(), owner_of(http)
    composer = service.composer

    def prepare(data: bytearray) -> Prepared:
        body = parsed(data, shape, frontend.max_values)
        with reading_limit(frontend) as limit:
            return body.prepare(composer, frontend.config, owner, limit)

    async with received(frontend, http) as data:
        frontend.check_queue_limit()
        prepared = await in_background(frontend, http, lane_of(len(data)), prepare, data)
        body, request, parser = prepared.body, prepared.request, prepared.parser
        if prepared.grammar:
            service.loop.engine.check(request)
            lane = lane_of(len(data), "grammar")
            request = await in_background(frontend, http, lane, prepared.compiled, composer)

    async def respond(handle: RequestHandle) -> Response:
        writer = body.writer(Answer(handle.job, composer, parser))
        if body.stream:
            return event_stream(_events(handle, writer, body.timings_per_token))
        return await _whole(frontend, handle, writer)

    return Generation(frontend, request, respond)


async def _whole(frontend: Frontend, handle: RequestHandle, writer: Writer) -> Response:
    async for reply in handle.replies():
        if reply and reply.error:
            raise HTTPException(handle.status_of(reply), reply.error)
        if reply and reply.round:
            list(await writer.answer.add(reply, reply.round))
    lane = lane_of(len(writer.answer.logprobs) * _BYTES_A_LOGPROB, "answer")
    return await frontend.background.run(lane, lambda: json_response(writer.whole()), math.inf)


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
            chunks = list(writer.chunks(await answer.add(reply, reply.round), reply.round))
            if chunks and (reply.is_last or is_always_timed):
                chunks[-1]["timings"] = answer.timings()
            events += map(writer.event, chunks)
        # Replies that came together leave in one write.
        if events and (not handle.has_replies or len(events) >= _EVENTS_A_WRITE):
            yield "".join(events)
            events.clear()
    if rest := "".join(events) + writer.END:
        yield rest
