"""The HTTP side of the request queue: submits a request to the loop, and reads its replies."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from starlette.exceptions import HTTPException

from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.server.api.background import Background
from spectune.tuner.server.api.parsing import MAX_VALUES
from spectune.tuner.server.job import Job, Reply
from spectune.tuner.server.service import Service
from spectune.tuner.telemetry.metrics import Metrics

SHUTTING_DOWN = "The daemon is shutting down."

_PING_SECONDS = 10.0
"""A quiet stream gets a comment this often, or a proxy would hang up during a long prefill."""
_GATHER_SECONDS = 0.03
"""After a reply, others are gathered for this long. Waking a handler slows a fast model."""


class RequestHandle:
    """The jobs of one HTTP request, which share one `cancelled`, and their replies.

    Those queue without limit, so a slow reader never holds up the loop.
    """

    def __init__(self, request: Request) -> None:
        self._replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._event_loop = asyncio.get_running_loop()
        self._gathered: deque[Reply] = deque()
        self._is_gathering = False
        self._timer: asyncio.TimerHandle | None = None
        self._generated = self._read = 0
        self.jobs: list[Job] = []
        self.job = self.add(request)

    @property
    def unfinished(self) -> int:
        """Jobs that the loop is not done with, however far behind their client is."""
        return len(self.jobs) - self._generated

    @property
    def unread(self) -> int:
        """Jobs whose last reply has not been read."""
        return len(self.jobs) - self._read

    @property
    def has_replies(self) -> bool:
        return not self._replies.empty()

    def add(self, request: Request) -> Job:
        self.jobs.append(Job(request, self._send))
        return self.jobs[-1]

    def cancel(self, reason: str) -> None:
        self.job.request.cancelled.set()
        self._replies.put_nowait(Reply(error=reason))

    async def replies(self) -> AsyncIterator[Reply | None]:
        """Up to the last job's last reply or the first error, with None for each long silence."""
        reply = None
        while self.unread and not (reply and reply.error):
            reply = self._replies.get_nowait() if self.has_replies else await self._next()
            self._read += bool(reply and reply.is_last)
            yield reply

    def status_of(self, failure: Reply) -> int:
        if failure.is_refusal:
            return 400
        return 503 if self.job.request.cancelled.is_set() else 500

    async def _next(self) -> Reply | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PING_SECONDS):
                return await self._replies.get()
        return None

    def _send(self, reply: Reply) -> None:
        self._generated += reply.is_last
        self._gathered.append(reply)
        if not self._is_gathering or reply.is_last:
            self._is_gathering = True
            self._event_loop.call_soon_threadsafe(self._receive)

    def _receive(self) -> None:
        self._is_gathering = False  # First, so that a reply which comes just now is not stranded.
        if self._timer:
            self._timer.cancel()  # Also one that has run: its cycle would keep a grammar's process.
        if self._gathered:
            self._is_gathering = True
            self._timer = self._event_loop.call_later(_GATHER_SECONDS, self._receive)
        while self._gathered:
            self._replies.put_nowait(self._gathered.popleft())


class Frontend:
    """What every handler shares: the settings, the loaded service and the requests in flight."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        self.config = config
        self.metrics = metrics
        self.service: Service | None = None
        self.handles: set[RequestHandle] = set()
        self.background = Background(lambda: bool(self.service and self.service.loop.busy_seconds))
        self.stopping = asyncio.Event()
        self.body_bytes = 0
        """Of the bodies that are being read or worked on."""

    @property
    def max_values(self) -> int:
        """In one body's JSON. A prompt of token ids may always fill the context."""
        return MAX_VALUES + self.ready().models.target.size

    def ready(self) -> Service:
        if self.service is None:
            raise HTTPException(503, "The models are still loading.")
        return self.service

    def check_queue_limit(self) -> None:
        unfinished = sum(handle.unfinished for handle in self.handles)
        if unfinished >= self.config.parallel + self.config.max_queue:
            message = f"{self.config.max_queue} requests are waiting already. Try again later."
            raise HTTPException(429, message, {"Retry-After": "1"})

    @contextmanager
    def submit(self, request: Request, shows_progress: bool = False) -> Iterator[RequestHandle]:
        """However the block is left, the loop spends no more than one more step on the request."""
        self.ready().loop.engine.check(request)
        self.check_queue_limit()
        handle = RequestHandle(request)
        handle.job.shows_progress = shows_progress
        self.handles.add(handle)
        self.ready().loop.waiting.put(handle.job)
        try:
            yield handle
        finally:
            request.cancelled.set()
            self.handles.remove(handle)
            for job in handle.jobs:
                self.ready().loop.withdraw(job)
                job.send = lambda _: None  # That cycle would keep the request in memory.

    def abort(self, reason: str) -> None:
        for handle in self.handles:
            handle.cancel(reason)
