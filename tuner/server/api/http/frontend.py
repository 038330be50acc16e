"""The HTTP side of the request queue: submits a request to the loop, and reads its replies."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import structlog

from spectune.runtime.errors import RequestError, SpectuneError
from spectune.runtime.request import Request
from spectune.tuner.config import Config
from spectune.tuner.server.api.http.background import Background
from spectune.tuner.server.api.http.errors import Refusal
from spectune.tuner.server.api.http.parsing import MAX_VALUES, parse_body
from spectune.tuner.server.api.http.recent_items import RecentItems
from spectune.tuner.server.api.http.record import Record
from spectune.tuner.server.job import Job, Reply
from spectune.tuner.server.loop import Loop
from spectune.tuner.server.service import Service
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.util.reading import Model

SHUTTING_DOWN = "The daemon is shutting down."

_GATHER_SECONDS = 0.03
"""After a reply, others are gathered for this long. Waking a handler slows a fast model."""

Compile = Callable[[], Awaitable[Request]]
"""Returns a job's request with its grammar compiled."""

_log = structlog.get_logger()


class RequestHandle:
    """Holds the jobs of one HTTP request, which share one `cancelled`, and their replies.

    The replies queue without limit, so a slow reader never holds up the loop.
    """

    def __init__(self, loop: Loop, shows_progress: bool, record: Record | None = None) -> None:
        """A request of the daemon's own has no record."""
        self.record = record or Record(id="", address="", client="")
        self._loop = loop
        self._shows_progress = shows_progress
        self._replies: asyncio.Queue[tuple[Job, Reply]] = asyncio.Queue()
        self._event_loop = asyncio.get_running_loop()
        self._gathered: deque[tuple[Job, Reply]] = deque()
        self._is_gathering = False
        self._timer: asyncio.TimerHandle | None = None
        self._compiling: set[asyncio.Task[None]] = set()
        self._finished_jobs = 0
        self._read_jobs = 0
        self.jobs: list[Job] = []

    @property
    def job(self) -> Job:
        """Returns the request's first job."""
        return self.jobs[0]

    @property
    def unfinished(self) -> int:
        """Counts the jobs that the loop is not done with, however far behind their client is."""
        return len(self.jobs) - self._finished_jobs

    @property
    def unread(self) -> int:
        """Counts the jobs whose last reply has not been read."""
        return len(self.jobs) - self._read_jobs

    @property
    def has_replies(self) -> bool:
        return not self._replies.empty()

    def add(self, request: Request, compile_request: Compile | None = None) -> Job:
        """Queues a job. `compile_request` is awaited when the job is the next in line."""
        job = Job(
            request,
            send=_ignore,
            caller=self.record.caller,
            shows_progress=self._shows_progress,
            is_ready=compile_request is None,
        )
        job.send = partial(self._send, job)
        if compile_request:
            start = partial(self._start_compiling, job, compile_request)
            job.on_next = partial(self._call_soon, start)
        self.jobs.append(job)
        self.record.usages.append(job)
        self._loop.waiting.put(job)
        return job

    def cancel(self, cause: str, reason: str) -> None:
        if self.unread:
            self.record.cause = cause
        self.job.request.cancelled.set()
        self._replies.put_nowait((self.job, Reply(error=reason)))

    def close(self) -> None:
        """Cancels and withdraws the jobs. The loop spends at most one more step on them."""
        self.job.request.cancelled.set()
        for task in self._compiling:
            task.cancel()
        for job in self.jobs:
            self._loop.withdraw(job)
            # These callbacks refer to the job, and the cycles would keep it in memory.
            job.send = _ignore
            job.on_next = None

    async def replies(
        self, ping_seconds: float | None = None
    ) -> AsyncIterator[tuple[Job, Reply | None]]:
        """Yields replies up to the last job's last, or up to the first error.

        It yields None in place of a reply for each silence of `ping_seconds`.
        """
        reply = None
        while self.unread and not (reply and reply.error):
            if self.has_replies:
                job, reply = self._replies.get_nowait()
            else:
                job, reply = await self._next(ping_seconds)
            if reply and reply.is_last:
                self._read_jobs += 1
            yield job, reply

    def status_of(self, failure: Reply) -> int:
        if failure.is_refusal:
            return 400
        return 503 if self.job.request.cancelled.is_set() else 500

    async def _next(self, seconds: float | None) -> tuple[Job, Reply | None]:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._replies.get()
        return self.job, None

    def _call_soon(self, work: Callable[[], None]) -> None:
        self._event_loop.call_soon_threadsafe(work)

    def _start_compiling(self, job: Job, compile_request: Compile) -> None:
        if not job.request.cancelled.is_set():
            task = asyncio.create_task(self._compile(job, compile_request))
            self._compiling.add(task)
            task.add_done_callback(self._compiling.remove)

    async def _compile(self, job: Job, compile_request: Compile) -> None:
        try:
            self._loop.waiting.make_ready(job, await compile_request())
            return
        except SpectuneError as error:
            failure = Reply(error=str(error), is_refusal=isinstance(error, RequestError))
        except Exception:
            _log.exception("could not compile a grammar")
            failure = Reply(error="An internal error. See the daemon's log.")
        self._loop.withdraw(job)
        self._replies.put_nowait((job, failure))

    def _send(self, job: Job, reply: Reply) -> None:
        """Takes a reply on the loop's thread, and wakes the event loop unless it is gathering."""
        if reply.is_last:
            self._finished_jobs += 1
        self._gathered.append((job, reply))
        if not self._is_gathering or reply.is_last:
            self._is_gathering = True
            self._call_soon(self._receive)

    def _receive(self) -> None:
        """Moves the gathered replies to the handler's queue, on the event loop's thread."""
        self._is_gathering = False  # First, so that a reply which comes just now is not stranded.
        if self._timer:
            self._timer.cancel()  # Also one that has run: its cycle would keep a grammar's process.
        if self._gathered:
            self._is_gathering = True
            self._timer = self._event_loop.call_later(_GATHER_SECONDS, self._receive)
        while self._gathered:
            self._replies.put_nowait(self._gathered.popleft())


class Frontend:
    """Holds what every handler shares: the settings, the loaded service and the open requests."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        self.config = config
        self.metrics = metrics
        metrics.queue_limit.set(config.max_queue)
        self.service: Service | None = None
        self.handles: set[RequestHandle] = set()
        self.background = Background(self._is_engine_busy)
        self.recent_items = RecentItems()
        self.stopping = asyncio.Event()
        self.body_bytes = 0
        """The total size of the bodies that are being read or worked on."""

    @property
    def max_values(self) -> int:
        """Returns the most JSON values in one body. A prompt of ids may always fill the context."""
        return MAX_VALUES + self.ready().models.target.size

    def parse(self, data: bytearray, shape: type[Model]) -> Model:
        return parse_body(data, shape, self.max_values, self.ready().composer.reads_images)

    def ready(self) -> Service:
        if self.service is None:
            raise Refusal(503, "loading", "The models are still loading.")
        return self.service

    def check_queue_limit(self, client: str) -> None:
        """A full queue still takes a client that has less than an even share, up to twice its size.

        Otherwise one client's batch would shut out all the others.
        """
        limit = self.config.parallel + self.config.max_queue
        unfinished = Counter({client: 0})
        for handle in self.handles:
            unfinished[handle.job.request.client] += handle.unfinished
        is_below_share = unfinished[client] < limit / len(unfinished)
        if unfinished.total() >= (2 * limit if is_below_share else limit):
            message = f"{self.config.max_queue} requests are waiting already. Try again later."
            raise Refusal(429, "queue_full", message)

    def ping_seconds(self, requested_seconds: float | None = None) -> float | None:
        """Returns how long a stream may be silent. A proxy would hang up during a long prefill."""
        seconds = self.config.sse_ping_interval if requested_seconds is None else requested_seconds
        return seconds if seconds > 0 else None

    @contextmanager
    def submit(
        self,
        request: Request,
        compile_request: Compile | None = None,
        shows_progress: bool = False,
        record: Record | None = None,
    ) -> Iterator[RequestHandle]:
        """Queues the request and yields its handle. However the block is left, the request ends."""
        loop = self.ready().loop
        loop.engine.check(request)
        self.check_queue_limit(request.client)
        handle = RequestHandle(loop, shows_progress, record)
        handle.add(request, compile_request)
        self.handles.add(handle)
        try:
            yield handle
        finally:
            self.handles.remove(handle)
            handle.close()

    def abort(self, reason: str) -> None:
        for handle in self.handles:
            handle.cancel("stopping", reason)

    def _is_engine_busy(self) -> bool:
        return bool(self.service and self.service.loop.busy_seconds)


def _ignore(_: Reply) -> None:
    pass
