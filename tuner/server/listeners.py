"""The daemon's sockets. They are bound before the models load, so that a fault shows at once."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.config.server import is_socket_path

_BACKLOG = 1024


class AddressInUseError(SpectuneError):
    pass


class Listener(NamedTuple):
    socket: socket.socket
    url: str
    is_local: bool
    """Whether only this machine can reach it."""


@contextmanager
def listening(hosts: list[str], port: int) -> Iterator[list[Listener]]:
    listeners = []
    with ExitStack() as stack:
        for host in hosts:
            if is_socket_path(host):
                listeners.append(_listen_at_path(Path(host)))
                stack.callback(Path(host).unlink, missing_ok=True)
            else:
                listeners.append(_listen_at_port(host, port))
                port = listeners[-1].socket.getsockname()[1]  # The same for all, also if it was 0.
        yield listeners


def _listen_at_port(host: str, port: int) -> Listener:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot resolve --host {host!r}: {error}") from error
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        error_class = AddressInUseError if error.errno == errno.EADDRINUSE else SpectuneError
        raise error_class(
            f"Cannot listen on {host}:{port}: {_reason(error)}. Choose another --port or --host."
        ) from error
    # Inherited by each connection. Without it, a token can wait for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    bound_host, bound_port = listener.getsockname()[:2]
    url_host = f"[{bound_host}]" if ":" in bound_host else bound_host
    is_local = ipaddress.ip_address(bound_host).is_loopback
    return Listener(listener, f"http://{url_host}:{bound_port}", is_local)


def _listen_at_path(path: Path) -> Listener:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if _is_abandoned(path):
            path.unlink()
        listener.bind(str(path))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        error_class = AddressInUseError if error.errno == errno.EADDRINUSE else ConfigError
        raise error_class(
            f"Cannot listen on {path}: {_reason(error)}. Choose another --host."
        ) from error
    return Listener(listener, f"unix://{path.absolute()}", is_local=True)


def _is_abandoned(path: Path) -> bool:
    """Returns whether the path is the socket of a daemon that was killed."""
    with socket.socket(socket.AF_UNIX) as probe:
        return path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)
