"""Queues a request's answers as their turns come, and hands each reply to its writer."""

from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

from starlette.exceptions import HTTPException

from spectune.tuner.server.api.http.background import Lane
from spectune.tuner.server.api.http.frontend import Compile, Frontend, RequestHandle
from spectune.tuner.server.api.protocols.common.answer import Answer, Writer
from spectune.tuner.server.api.protocols.common.bodies import Prepared
from spectune.tuner.server.api.protocols.common.choice import Choice
from spectune.tuner.server.job import Job, Reply

_MAX_REDRAWS = 3
_SEEDS_APART = 2**32
"""The draws of one answer have seeds this far apart, so none has that of another of the `n`."""


class Answers:
    """Runs at most `-np` of a request's answers at once, so other clients get turns between them.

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
        self._body = prepared.body
        self._choices = prepared.choices
        self._lane = lane
        self._index_by_job = {handle.job.number: 0}
        self._redraws = Counter[int]()
        self.writers.append(self._writer(handle.job, self._choices[0]))

    @property
    def are_all_read(self) -> bool:
        return len(self.writers) == len(self._choices) and not self._handle.unread

    async def replies(self, ping_seconds: float | None) -> AsyncIterator[tuple[int, Reply | None]]:
        """Yields each reply with its answer's index, and None for a silence of `ping_seconds`."""
        async for job, reply in self._handle.replies(ping_seconds):
            if reply and reply.error:
                raise HTTPException(self._handle.status_of(reply), reply.error)
            yield self._index_by_job[job.number], reply
            while self._is_next_due():
                index = len(self.writers)
                self.writers.append(self._queue(index, self._choices[index]))

    def draw_again(self, index: int) -> bool:
        """Samples a finished answer again, and says whether it did.

        It does not if the new answer would be the same, or one too many.
        """
        choice = self._choices[index]
        if choice.request.sampling.is_greedy or self._redraws[index] == _MAX_REDRAWS:
            return False
        self._redraws[index] += 1
        reseeded = choice.another(seed_offset=self._redraws[index] * _SEEDS_APART)
        self.writers[index] = self._queue(index, reseeded)
        return True

    def _is_next_due(self) -> bool:
        index = len(self.writers)
        if index == len(self._choices) or self._handle.unread >= self._frontend.config.parallel:
            return False
        index_in_prompt = index % self._body.n
        # The leader is the answer whose prefill the next one waits for.
        leader_index = index - index_in_prompt if index_in_prompt else 0
        leader = self.writers[leader_index].answer
        return bool(leader.tokens or leader.finish_reason)

    def _queue(self, index: int, choice: Choice) -> Writer:
        compile_request = compile_later(self._frontend, choice, self._lane)
        job = self._handle.add(choice.request, compile_request)
        self._index_by_job[job.number] = index
        return self._writer(job, choice)

    def _writer(self, job: Job, choice: Choice) -> Writer:
        return self._body.writer(Answer(job, self._composer, choice))


def compile_later(frontend: Frontend, choice: Choice, lane: Lane) -> Compile | None:
    """Returns the function that compiles the choice when its turn is near, if it needs one."""
    if not choice.needs_compiling:
        return None
    work = partial(choice.compiled, frontend.ready().composer)
    return partial(frontend.background.run, lane, work)
