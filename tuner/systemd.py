"""systemd's notify protocol, which is one datagram for each message."""

import os
import socket

import structlog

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
