"""The one handler behind every route that generates, whatever its protocol."""

import math
from collections.abc import AsyncIterator, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from spectune.runtime.errors import ContextOverflowError, SpectuneError
from spectune.runtime.request import Request
from spectune.runtime.step import Round
from spectune.tuner.chat.checks import SchemaViolationError
from spectune.tuner.server.api.http.access import owner_of
from spectune.tuner.server.api.http.background import Lane, lane_of
from spectune.tuner.server.api.http.errors import cause_of, status_of
from spectune.tuner.server.api.http.exchange import (
    Generation,
    event_stream,
    in_background,
    json_response,
    reading_limit,
    receive_body,
)
from spectune.tuner.server.api.http.frontend import Frontend, RequestHandle
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.http.record import record_of
from spectune.tuner.server.api.protocols.common.answer import Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import Body, Prepared
from spectune.tuner.server.api.protocols.common.choice import Choice
from spectune.tuner.server.api.routes.answers import Answers, compile_later

_EVENTS_PER_WRITE = 32
_BYTES_PER_LOGPROB = 2000
"""This is the size of one token's JSON with the usual number of alternatives."""


async def complete(frontend: Frontend, shape: type[Body], http: HttpRequest) -> Response:
    """Reads and checks a request, and returns the response that queues it and sends its answers."""
    service = frontend.ready()
    owner = owner_of(http)
    record = record_of(http.scope)
    composer = service.composer

    def prepare(data: bytearray) -> Prepared | Response:
        body = frontend.parse(data, shape)
        body.recall(OwnItems(frontend.recent_items, owner))
        try:
            with reading_limit(frontend) as limit:
                prepared = body.prepare(
                    composer, frontend.config, owner=owner, client=record.client, limit=limit
                )
            for choice in prepared.choices:
                service.loop.engine.check(choice.request)
        except ContextOverflowError as error:
            if events := body.overflow_events(error):
                record.error_status = 400
                record.cause = cause_of(error)
                return Response(events, media_type="text/event-stream")
            raise
        return prepared

    async with receive_body(frontend, http) as data:
        frontend.check_queue_limit(record.client)
        body_lane = lane_of(len(data))
        prepared = await in_background(frontend, http, body_lane, work=prepare, argument=data)
        if isinstance(prepared, Response):
            return prepared
        first = prepared.choices[0]
        grammar_lane = lane_of(max(len(data), first.breaker_bytes), "grammar")
        request = await _check_and_compile(frontend, http, first, lane=grammar_lane)

    compile_request = None
    if service.loop.waiting.qsize():  # It has been checked, and holds no process while it waits.
        first.parser.release()
        request = first.request
        compile_request = compile_later(frontend, first, grammar_lane)

    body = prepared.body

    async def respond(handle: RequestHandle) -> Response:
        answers = Answers(frontend, handle, prepared, lane=grammar_lane)
        if body.stream:
            return event_stream(_events(frontend, handle, answers=answers, body=body))
        return await _whole(frontend, answers, body)

    return Generation(
        frontend,
        request,
        respond,
        compile_request=compile_request,
        shows_progress=body.stream and body.return_progress,
    )


async def _check_and_compile(
    frontend: Frontend, http: HttpRequest, choice: Choice, *, lane: Lane
) -> Request:
    """Returns the choice's request, ready to run, so a bad grammar is refused before it queues."""
    if not (choice.needs_compiling or choice.strict):
        return choice.request
    if frontend.background.is_full(lane):
        choice.parser.release()
    composer = frontend.ready().composer
    work = choice.checked_and_compiled
    return await in_background(frontend, http, lane, work=work, argument=composer)


async def _whole(frontend: Frontend, answers: Answers, body: Body) -> Response:
    writers = answers.writers
    async for index, reply in answers.replies(ping_seconds=None):
        try:
            if reply and reply.round:
                parts = await writers[index].answer.add(reply, reply.round)
                list(parts)  # The answer takes in each part only as it is iterated.
        except SchemaViolationError:
            if not answers.draw_again(index):
                raise

    def write() -> Response:
        merger = body.merger()
        payloads = [writer.whole() for writer in writers]
        return json_response(merger.whole(payloads))

    logprob_count = 0
    for writer in writers:
        logprob_count += len(writer.answer.logprobs) + len(writer.answer.job.prompt_logprobs)
    lane = lane_of(logprob_count * _BYTES_PER_LOGPROB, "answer")
    return await frontend.background.run(lane, write, max_seconds=math.inf)


async def _events(
    frontend: Frontend, handle: RequestHandle, answers: Answers, body: Body
) -> AsyncIterator[str]:
    """Yields server-sent events. As in llama-server, only pings leave before the first token."""
    writer = answers.writers[0]
    merger = body.merger()
    ping_seconds = frontend.ping_seconds(body.sse_ping_interval)
    events: list[str] = []
    try:
        async for index, reply in answers.replies(ping_seconds):
            writer = answers.writers[index]
            if reply and reply.round:
                round_ = reply.round
                chunks = list(_progress(writer, round_, body)) if body.return_progress else []
                if round_.tokens or reply.is_last:
                    parts = await writer.answer.add(reply, round_)
                    chunks += writer.chunks(parts, round_)
                if chunks and (reply.is_last or (body.timings_per_token and round_.tokens)):
                    chunks[-1]["timings"] = writer.answer.timings()
                merged = merger.chunks(chunks, index, is_last=answers.are_all_read)
                events += map(writer.event, merged)
            else:
                events.append(writer.ping())
            # Replies that came together leave in one write.
            if events and (not handle.has_replies or len(events) >= _EVENTS_PER_WRITE):
                yield "".join(events)
                events.clear()
    except HTTPException as error:
        handle.record.error_status = error.status_code
        events.append(writer.error(error.status_code, error.detail))
    except SpectuneError as error:
        handle.record.error_status = status_of(error)
        events.append(writer.error(status_of(error), str(error)))
    rest = "".join(events) + writer.END
    if rest:
        yield rest


def _progress(writer: Writer, round_: Round, body: Body) -> Iterator[Json]:
    """Yields the prefill's progress. Before its first chunk, it also reports what was cached."""
    answer = writer.answer
    job = answer.job
    if not round_.prefill_tokens or answer.tokens:
        return
    ms_by_position: dict[int, float] = {}
    if round_.depth == job.cached_tokens:
        ms_by_position[round_.depth] = 0.0
    end_position = round_.depth + round_.prefill_tokens
    ms_by_position[end_position] = 1000 * (job.first_token_at - job.started_at)

    for position, elapsed_ms in ms_by_position.items():
        fields: Json = {
            "prompt_progress": {
                "total": answer.prompt_tokens,
                "cache": job.cached_tokens,
                "processed": position,
                "time_ms": elapsed_ms,
            }
        }
        if body.timings_per_token:
            fields["timings"] = answer.prefill_timings(position - job.cached_tokens, elapsed_ms)
        chunks = writer.empty_chunks()
        if chunks:
            yield from chunks[:-1]
            yield chunks[-1] | fields
