"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from spectune.tuner.api.answers import Answer
from spectune.tuner.api.bodies import Body, ChatBody
from spectune.tuner.api.exchange import Generation, event_stream, owner_of, read_body
from spectune.tuner.api.front import Front, Ticket


async def complete(front: Front, shape: type[Body], http: HttpRequest) -> Response:
    service = front.ready()
    body = await read_body(front, http, shape)
    request = await asyncio.to_thread(body.to_request, service.composer, owner_of(http))

    async def respond(ticket: Ticket) -> Response:
        is_chat = isinstance(body, ChatBody)
        answer = Answer(ticket.job, service.models.setup.target.path.name, is_chat=is_chat)
        if not body.stream:
            return await _whole(answer, ticket)
        return event_stream(
            answer.events(ticket.replies(), bool(body.stream_options.include_usage))
        )

    return Generation(front, request, respond)


async def _whole(answer: Answer, ticket: Ticket) -> Response:
    replies = [reply async for reply in ticket.replies() if reply]
    if error := replies[-1].error:
        raise HTTPException(503 if ticket.job.request.cancelled.is_set() else 500, error)
    text = "".join(reply.text for reply in replies)
    return JSONResponse(answer.whole(text, replies[-1].finish_reason))
