"""The one handler behind every route that generates, whatever its dialect."""

import math
from collections.abc import AsyncIterator, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from spectune.runtime.errors import SpectuneError
from spectune.runtime.step import Round
from spectune.tuner.chat.checks import SchemaViolationError
from spectune.tuner.server.api.http.background import lane_of
from spectune.tuner.server.api.http.errors import status_of
from spectune.tuner.server.api.http.exchange import (
    Generation,
    event_stream,
    in_background,
    json_response,
    owner_of,
    reading_limit,
    received,
)
from spectune.tuner.server.api.http.frontend import Frontend, RequestHandle
from spectune.tuner.server.api.http.parsing import parsed
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols.common.answer import Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import Body, Prepared
from spectune.tuner.server.api.routes.answers import Answers, compile_later

_EVENTS_A_WRITE = 32
_BYTES_A_LOGPROB = 2000
"""With the usual number of alternatives."""


async def complete(frontend: Frontend, shape: type[Body], http: HttpRequest) -> Response:
    service, owner = frontend.ready(), owner_of(http)
    composer = service.composer

    def prepare(data: bytearray) -> Prepared:
        body = parsed(data, shape, frontend.max_values)
        body.recall(OwnItems(frontend.recent_items, owner))
        with reading_limit(frontend) as limit:
            return body.prepare(composer, frontend.config, owner, limit)

    async with received(frontend, http) as data:
        frontend.check_queue_limit()
        prepared = await in_background(frontend, http, lane_of(len(data)), prepare, data)
        for each in prepared.choices:
            service.loop.engine.check(each.request)
        body, first = prepared.body, prepared.choices[0]
        lane = lane_of(max(len(data), first.breaker_bytes), "grammar")
        request, compile_it = first.request, None
        if first.needs_compiling or first.strict:
            if frontend.background.is_full(lane):
                first.parser.release()
            work = first.checked_and_compiled
            request = await in_background(frontend, http, lane, work, composer)
    if service.loop.waiting.qsize():  # It has been checked, and holds no process while it waits.
        first.parser.release()
        request, compile_it = first.request, compile_later(frontend, first, lane)

    async def respond(handle: RequestHandle) -> Response:
        answers = Answers(frontend, handle, prepared, lane)
        if body.stream:
            return event_stream(_events(frontend, handle, answers, body))
        return await _whole(frontend, answers, body)

    shows_progress = body.stream and body.return_progress
    return Generation(
        frontend, request, respond, compile_it=compile_it, shows_progress=shows_progress
    )


async def _whole(frontend: Frontend, answers: Answers, body: Body) -> Response:
    writers = answers.writers
    async for index, reply in answers.replies(ping_seconds=None):
        try:
            if reply and reply.round:
                list(await writers[index].answer.add(reply, reply.round))
        except SchemaViolationError:
            if not answers.draw_again(index):
                raise

    def write() -> Response:
        return json_response(body.merger().whole([each.whole() for each in writers]))

    logprobs = sum(len(w.answer.logprobs) + len(w.answer.job.prompt_logprobs) for w in writers)
    lane = lane_of(logprobs * _BYTES_A_LOGPROB, "answer")
    return await frontend.background.run(lane, write, math.inf)


async def _events(
    frontend: Frontend, handle: RequestHandle, answers: Answers, body: Body
) -> AsyncIterator[str]:
    """Server-sent events. As in llama-server, none but pings leaves before the first token."""
    writer, merger, events = answers.writers[0], body.merger(), list[str]()
    try:
        async for index, reply in answers.replies(frontend.ping_seconds(body.sse_ping_interval)):
            writer = answers.writers[index]
            if reply and (round_ := reply.round):
                chunks = list(_progress(writer, round_, body)) if body.return_progress else []
                if round_.tokens or reply.is_last:
                    chunks += writer.chunks(await writer.answer.add(reply, round_), round_)
                if chunks and (reply.is_last or (body.timings_per_token and round_.tokens)):
                    chunks[-1]["timings"] = writer.answer.timings()
                events += map(writer.event, merger.chunks(chunks, index, answers.are_read))
            else:
                events.append(writer.ping())
            # Replies that came together leave in one write.
            if events and (not handle.has_replies or len(events) >= _EVENTS_A_WRITE):
                yield "".join(events)
                events.clear()
    except HTTPException as error:
        events.append(writer.error(error.status_code, error.detail))
    except SpectuneError as error:
        events.append(writer.error(status_of(error), str(error)))
    if rest := "".join(events) + writer.END:
        yield rest


def _progress(writer: Writer, round_: Round, body: Body) -> Iterator[Json]:
    """Before the first chunk of the prefill is reported, so is what was cached."""
    answer, job = writer.answer, writer.answer.job
    if not round_.prefill_tokens or answer.tokens:
        return
    marks = {round_.depth: 0.0} if round_.depth == job.cached_tokens else {}
    marks[round_.depth + round_.prefill_tokens] = 1000 * (job.first_token_at - job.started_at)
    for processed, milliseconds in marks.items():
        known = {"total": answer.prompt_tokens, "cache": job.cached_tokens}
        progress = known | {"processed": processed, "time_ms": milliseconds}
        more: Json = {"prompt_progress": progress}
        if body.timings_per_token:
            more["timings"] = answer.prefill_timings(processed - job.cached_tokens, milliseconds)
        chunks = writer.waiting()
        yield from chunks[:-1]
        yield from (each | more for each in chunks[-1:])
