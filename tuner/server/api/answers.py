"""Queues a request's answers as their turns come, and hands each reply to its writer."""

from collections.abc import AsyncIterator
from functools import partial

from starlette.exceptions import HTTPException

from spectune.runtime.errors import RequestError
from spectune.runtime.request import Request
from spectune.tuner.server.api.answer import Answer, Writer
from spectune.tuner.server.api.background import Lane
from spectune.tuner.server.api.bodies import Prepared
from spectune.tuner.server.api.frontend import Frontend, RequestHandle
from spectune.tuner.server.job import Job, Reply


class Answers:
    """At most `-np` are under way, so other clients' requests get their turns between them.

    Each waits until its prompt's first answer has prefilled that prompt, and then finds it in the
    cache. The other prompts wait for the first, as they often begin alike.
    """

    def __init__(
        self, frontend: Frontend, handle: RequestHandle, prepared: Prepared, lane: Lane
    ) -> None:
        """The handle has the first answer's job. `lane` is for compiling the others' grammars."""
        self.writers: list[Writer] = []
        self._frontend = frontend
        self._composer = frontend.ready().composer
        self._handle = handle
        self._body, self._choices = prepared.body, prepared.choices
        self._lane = lane
        self._indices: dict[Request, int] = {}
        self._begin(handle.job)

    @property
    def are_read(self) -> bool:
        return len(self.writers) == len(self._choices) and not self._handle.unread

    async def replies(self) -> AsyncIterator[tuple[int, Reply | None]]:
        """Each with its answer's index, and None for each long silence."""
        async for reply in self._handle.replies():
            if reply and reply.error:
                raise HTTPException(self._handle.status_of(reply), reply.error)
            yield self._indices[reply.round.request] if reply and reply.round else 0, reply
            while self._is_next_due():
                job = self._handle.add(await self._next_request())
                job.shows_progress = self._handle.job.shows_progress
                self._begin(job)
                self._frontend.ready().loop.waiting.put(job)

    def _is_next_due(self) -> bool:
        index, n = len(self.writers), self._body.n
        if index == len(self._choices) or self._handle.unread >= self._frontend.config.parallel:
            return False
        leader = self.writers[index - index % n if index % n else 0].answer
        return bool(leader.tokens or leader.finish_reason)

    async def _next_request(self) -> Request:
        choice = self._choices[len(self.writers)]
        if not choice.grammar:
            return choice.request
        try:
            compile_it = partial(choice.compiled, self._composer)
            return await self._frontend.background.run(self._lane, compile_it)
        except RequestError as error:
            raise HTTPException(400, str(error)) from None

    def _begin(self, job: Job) -> None:
        index = self._indices[job.request] = len(self.writers)
        answer = Answer(job, self._composer, self._choices[index].parser)
        self.writers.append(self._body.writer(answer))
