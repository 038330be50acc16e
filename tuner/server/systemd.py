"""systemd's notify protocol, which is one datagram for each message."""

import asyncio
import os
import socket
from collections.abc import Callable

import structlog

_LOOKS_A_TIMEOUT = 10

_log = structlog.get_logger()


def notify(message: str) -> None:
    """Does nothing outside a `Type=notify` service."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            is_abstract = address.startswith("@")
            channel.sendto(message.encode(), "\0" + address[1:] if is_abstract else address)
    except OSError as error:
        _log.warning("could not notify systemd", socket=address, reason=str(error))


async def feed_watchdog(busy_seconds: Callable[[], float]) -> None:
    """Feeds it while the engine is idle, or in a step that began since the last look."""
    if not (period_seconds := _watchdog_seconds() / _LOOKS_A_TIMEOUT):
        return
    while True:
        if busy_seconds() < period_seconds:
            notify("WATCHDOG=1")
        await asyncio.sleep(period_seconds)


def _watchdog_seconds() -> float:
    """0 where there is no watchdog, or it watches another process."""
    microseconds, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    is_ours = microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", pid) == pid
    return int(microseconds) / 10**6 if is_ours else 0.0
