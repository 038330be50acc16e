"""systemd's notify protocol, which is one datagram for each message."""

import asyncio
import os
import socket
from collections.abc import Callable

import structlog

_CHECKS_PER_TIMEOUT = 10

_log = structlog.get_logger()


def notify(message: str) -> None:
    """Sends the message to systemd. It does nothing outside a `Type=notify` service."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            is_abstract = address.startswith("@")
            destination = "\0" + address[1:] if is_abstract else address
            channel.sendto(message.encode(), destination)
    except OSError as error:
        _log.warning("could not notify systemd", socket=address, reason=str(error))


async def feed_watchdog(busy_seconds: Callable[[], float]) -> None:
    """Feeds the watchdog while the engine is idle, or in a step that began since the last check."""
    period_seconds = _watchdog_seconds() / _CHECKS_PER_TIMEOUT
    if not period_seconds:
        return
    while True:
        if busy_seconds() < period_seconds:
            notify("WATCHDOG=1")
        await asyncio.sleep(period_seconds)


def _watchdog_seconds() -> float:
    """Returns the watchdog's timeout, or 0 if there is none or it watches another process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    pid = str(os.getpid())
    is_ours = microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", pid) == pid
    return int(microseconds) / 10**6 if is_ours else 0.0
