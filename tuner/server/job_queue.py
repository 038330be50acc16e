"""The jobs that wait for a slot. Any thread may use the queue."""

import threading
from bisect import insort
from typing import Protocol

from spectune.runtime.request import Request
from spectune.tuner.server.job import Job


class Slots(Protocol):
    def has_room_for(self, request: Request) -> bool: ...

    def requests_of(self, client: str) -> int: ...


class JobQueue:
    """The client with the fewest running requests goes first, and equals take turns.

    A client's own jobs go by priority and then by arrival. One that is not ready lets others pass.
    """

    def __init__(self) -> None:
        self._by_client: dict[str, list[Job]] = {}
        """The client whose last turn was longest ago comes first."""
        self._size = 0
        self._changed = threading.Condition()
        self._is_closed = False
        self._is_woken = False

    def qsize(self) -> int:
        return self._size

    def can_start(self, slots: Slots) -> bool:
        if not self._size:
            return False
        with self._changed:
            return self._next(slots) is not None

    def put(self, job: Job) -> None:
        with self._changed:
            insort(self._by_client.setdefault(job.request.client, []), job, key=_place)
            self._size += 1
            self._note_change(job.request.client)

    def make_ready(self, job: Job, request: Request) -> None:
        """Lets the job start. `request` is the job's request, with its grammar compiled."""
        with self._changed:
            job.request = request
            job.is_ready = True
            self._changed.notify()

    def remove(self, job: Job) -> bool:
        """Removes the job, and returns whether it was still waiting."""
        client = job.request.client
        with self._changed:
            jobs = self._by_client.get(client, [])
            others = [other for other in jobs if other is not job]
            if len(others) == len(jobs):
                return False
            self._size -= 1
            self._by_client[client] = others
            self._note_change(client)
            return True

    def get(self, slots: Slots, *, waits: bool) -> Job | None:
        with self._changed:
            if waits:
                self._changed.wait_for(lambda: self._has_news(slots))
            self._is_woken = False
            if job := self._next(slots):
                client = job.request.client
                self._by_client[client] = self._by_client.pop(client)
                self.remove(job)
            return job

    def wake(self) -> None:
        """Makes the present or the next call of `get` return, even with no job."""
        with self._changed:
            self._is_woken = True
            self._changed.notify_all()

    def close(self) -> None:
        """Wakes every caller of `get`, and keeps later ones from waiting."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _has_news(self, slots: Slots) -> bool:
        return self._is_closed or self._is_woken or self._next(slots) is not None

    def _next(self, slots: Slots) -> Job | None:
        firsts = map(_first_ready, self._by_client.values())
        startable = [job for job in firsts if job and slots.has_room_for(job.request)]
        return min(startable, key=lambda job: slots.requests_of(job.request.client), default=None)

    def _note_change(self, client: str) -> None:
        jobs = self._by_client[client]
        if not jobs:
            del self._by_client[client]
        elif on_next := jobs[0].on_next:
            jobs[0].on_next = None
            on_next()
        self._changed.notify()


def _place(job: Job) -> tuple[int, int]:
    return job.request.priority, job.number


def _first_ready(jobs: list[Job]) -> Job | None:
    return next((job for job in jobs if job.is_ready), None)
