"""Accepts connections, and closes those that do nothing, so that descriptors never run out."""

import asyncio
import resource
import socket
from contextlib import suppress
from typing import NamedTuple

import structlog
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_CONNECTIONS = 4096
_FILES_PER_CONNECTION = 2
"""Models and helper processes need descriptors too."""
_GRACE_SECONDS = 5.0
"""A connection that has idled for less may be about to send its request."""
_RETRY_SECONDS = 0.05
_WARNING_SECONDS = 60

_log = structlog.get_logger()


class _Idle(NamedTuple):
    since: float
    timer: asyncio.TimerHandle


class Connections:
    """Past the limit, a new connection takes the place of an idle one, or else waits for one."""

    def __init__(self, server: uvicorn.Server, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds
        self.idle: dict[_Connection, _Idle] = {}
        """Those that wait for a request or for their client to read, longest wait first."""
        self._server = server
        self._limit = max(1, _raise_file_limit() // _FILES_PER_CONNECTION)
        self._accepting: list[asyncio.Task[None]] = []
        self._quiet_until = 0.0

    def accept_from(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._accepting.append(asyncio.create_task(self._accept(listener)))

    def stop_accepting(self) -> None:
        for task in self._accepting:
            task.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        event_loop = asyncio.get_running_loop()
        with listener:
            while True:
                try:
                    accepted, _ = await event_loop.sock_accept(listener)
                    await self._make_room()
                    await event_loop.connect_accepted_socket(self._protocol, accepted)
                except OSError as error:
                    self._warn("could not accept a connection", reason=error.strerror)
                    await asyncio.sleep(_RETRY_SECONDS)

    def _protocol(self) -> "_Connection":
        connection = _Connection(self._server.config, self._server.server_state, app_state={})
        connection.pool = self
        return connection

    async def _make_room(self) -> None:
        while len(self._server.server_state.connections) >= self._limit:
            self._warn("connections are at their limit, so new ones wait", limit=self._limit)
            longest_idle = next(iter(self.idle), None)
            now = asyncio.get_running_loop().time()
            if longest_idle and now - self.idle[longest_idle].since >= _GRACE_SECONDS:
                longest_idle.abort()
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    def _warn(self, event: str, **facts: object) -> None:
        now = asyncio.get_running_loop().time()
        if now >= self._quiet_until:
            self._quiet_until = now + _WARNING_SECONDS
            _log.warning(event, **facts)


class _Connection(H11Protocol):
    """uvicorn's own timeout starts only after an answer, and any one byte ends it."""

    pool: Connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_timer()

    def abort(self) -> None:
        self._cancel_timer()
        self.connections.discard(self)
        self.transport.abort()

    def _update_timer(self) -> None:
        is_serving = self.cycle and not self.cycle.response_complete
        if self not in self.connections or (is_serving and not self.flow.write_paused):
            self._cancel_timer()
        elif self not in self.pool.idle:
            unsent_bytes = self.transport.get_write_buffer_size()
            timer = self.loop.call_later(self.pool.idle_seconds, self._expire, unsent_bytes)
            self.pool.idle[self] = _Idle(self.loop.time(), timer)

    def _expire(self, unsent_bytes: int) -> None:
        if 0 < self.transport.get_write_buffer_size() < unsent_bytes:  # It reads, if slowly.
            self._cancel_timer()
            self._update_timer()
        else:
            self.abort()

    def _cancel_timer(self) -> None:
        if idle := self.pool.idle.pop(self, None):
            idle.timer.cancel()


def _raise_file_limit() -> int:
    """Raises the soft limit, and returns as much of it as is wanted.

    Shells and launchd start with 1,024 or less.
    """
    wanted = _MAX_CONNECTIONS * _FILES_PER_CONNECTION
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
