"""Closes connections that do nothing, so that they never use up the file descriptors."""

import asyncio
import resource
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_CONNECTIONS = 4096
_FILES_A_CONNECTION = 4
"""asyncio accepts a whole backlog before any of it is seen here, and models need files too."""


def connection_class(idle_seconds: float) -> type[H11Protocol]:
    """uvicorn's own timeout starts only after an answer, and any one byte ends it."""
    most = max(1, min(_MAX_CONNECTIONS, _raise_file_limit() // _FILES_A_CONNECTION))
    idle: dict[H11Protocol, asyncio.TimerHandle] = {}
    """Those that wait for a request or for their client to read, longest first."""

    class Connection(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._watch()
            if len(self.connections) > most:
                _close(next(iter(idle)))

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _forget(self)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._watch()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._watch()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._watch()

        def _watch(self) -> None:
            is_serving = self.cycle and not self.cycle.response_complete
            if self not in self.connections or (is_serving and not self.flow.write_paused):
                _forget(self)
            elif self not in idle:
                unsent = self.transport.get_write_buffer_size()
                idle[self] = self.loop.call_later(idle_seconds, self._expire, unsent)

        def _expire(self, unsent: int) -> None:
            if 0 < self.transport.get_write_buffer_size() < unsent:  # It reads, if slowly.
                _forget(self)
                self._watch()
            else:
                _close(self)

    def _forget(connection: H11Protocol) -> None:
        if timer := idle.pop(connection, None):
            timer.cancel()

    def _close(connection: H11Protocol) -> None:
        _forget(connection)
        connection.connections.discard(connection)
        connection.transport.abort()

    return Connection


def _raise_file_limit() -> int:
    """Shells and launchd start with a soft limit of 1,024 or less. Returns the new one."""
    wanted = _MAX_CONNECTIONS * _FILES_A_CONNECTION
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
