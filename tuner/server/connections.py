"""Closes connections that do nothing, so that they never use up the file descriptors."""

import asyncio
import resource
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_CONNECTIONS = 4096
_FILES_PER_CONNECTION = 4
"""asyncio accepts a whole backlog before any of it is seen here, and models need files too."""


def connection_class(idle_seconds: float) -> type[H11Protocol]:
    """Returns a protocol class for uvicorn that closes a connection once it has idled that long.

    uvicorn's own timeout starts only after an answer, and any one byte ends it.
    """
    file_limit = _raise_file_limit()
    max_connections = max(1, min(_MAX_CONNECTIONS, file_limit // _FILES_PER_CONNECTION))
    idle: dict[H11Protocol, asyncio.TimerHandle] = {}
    """The connections that wait for a request or for their client to read, longest wait first."""

    class Connection(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._update_timer()
            if len(self.connections) > max_connections:
                longest_idle = next(iter(idle))
                _close(longest_idle)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel_timer(self)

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

        def _update_timer(self) -> None:
            is_serving = self.cycle and not self.cycle.response_complete
            if self not in self.connections or (is_serving and not self.flow.write_paused):
                _cancel_timer(self)
            elif self not in idle:
                unsent_bytes = self.transport.get_write_buffer_size()
                idle[self] = self.loop.call_later(idle_seconds, self._expire, unsent_bytes)

        def _expire(self, unsent_bytes: int) -> None:
            if 0 < self.transport.get_write_buffer_size() < unsent_bytes:  # It reads, if slowly.
                _cancel_timer(self)
                self._update_timer()
            else:
                _close(self)

    def _cancel_timer(connection: H11Protocol) -> None:
        if timer := idle.pop(connection, None):
            timer.cancel()

    def _close(connection: H11Protocol) -> None:
        _cancel_timer(connection)
        connection.connections.discard(connection)
        connection.transport.abort()

    return Connection


def _raise_file_limit() -> int:
    """Raises the soft limit and returns it. Shells and launchd start with 1,024 or less."""
    wanted = _MAX_CONNECTIONS * _FILES_PER_CONNECTION
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
