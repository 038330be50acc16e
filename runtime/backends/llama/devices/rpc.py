"""Both ends of llama.cpp's RPC backend, which makes another host's memory a device."""

import ctypes
import os
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import psutil

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.devices.device import Device, handles
from spectune.runtime.backends.llama.library import ggml
from spectune.runtime.errors import ConfigError, SpectuneError

_ANSWER_SECONDS = 10
_SILENCE_SECONDS = 60
"""After this long with no sign of life from a peer's kernel, its connection is broken off."""

_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_size_t
_TEXT = ctypes.c_char_p

_links: dict[str, int] = {}


@cache
def connect(endpoint: str) -> tuple[Device, ...]:
    """Returns a worker's devices.

    They stay out of ggml's registry, so no model lands there by default.
    """
    add_server = _function("ggml_backend_rpc_add_server", _POINTER, _TEXT)
    answer: Future[int | None] = Future()
    library.take_error()
    # llama.cpp would wait for ever on a worker that is serving someone else.
    threading.Thread(
        target=lambda: answer.set_result(add_server(endpoint.encode())), daemon=True
    ).start()
    try:
        registry = answer.result(_ANSWER_SECONDS)
    except TimeoutError:
        raise SpectuneError(
            f"The worker {endpoint} did not answer within {_ANSWER_SECONDS} seconds. Check the "
            "address, and that no other daemon is using it: a worker serves one at a time."
        ) from None
    if not registry:
        raise SpectuneError(
            f"Cannot use the worker {endpoint}: {library.take_error()}. "
            "Start `spectune worker` there, of the same version as this."
        )
    count = ggml("ggml_backend_reg_dev_count", _SIZE, _POINTER)(registry)
    get = ggml("ggml_backend_reg_dev_get", _POINTER, _POINTER, _SIZE)
    devices = tuple(Device.of(get(registry, index), is_remote=True) for index in range(count))
    # A backend that is never freed holds the one connection open, and the worker ours.
    ggml("ggml_backend_dev_init", _POINTER, _POINTER, _TEXT)(devices[0].handle, None)
    port = int(endpoint.rpartition(":")[2])
    for descriptor, remote_port in _established().items():
        if remote_port == port and descriptor not in _links.values():
            _links[endpoint] = descriptor
            _notice_silence(descriptor)
    return devices


def is_connected(endpoint: str) -> bool:
    return _links.get(endpoint) in _established()


def rehearse(context: llama_cpp.llama_context_p, rows: int) -> None:
    """Lays out a pass of every width up to `rows`, and runs none.

    llama.cpp asks a worker about each tensor shape that it has not met, a round trip at a time. A
    width's first pass would take several times as long, and the tuner would never try it again.
    """
    types = (_POINTER, _POINTER, *[ctypes.c_uint32] * 3)
    name = "_Z19llama_graph_reserveP13llama_contextjjj"  # It is exported only as C++.
    reserve = ctypes.CFUNCTYPE(*types)((name, llama_cpp.llama_cpp._lib))
    # The widest goes last, so that every later pass fits the layout that is left.
    for width in [*range(1, rows + 1), llama_cpp.llama_n_ubatch(context)]:
        reserve(context, width, 1, min(width, rows))


def serve(
    address: str, port: int, devices: list[Device], threads: int, cache_dir: Path | None
) -> threading.Thread:
    """Returns once it listens. It runs on a thread of its own, since C never checks for signals."""
    start = _function("ggml_backend_rpc_start_server", None, _TEXT, _TEXT, _SIZE, _SIZE, _POINTER)
    endpoint = f"{address}:{port}"
    folder = bytes(cache_dir) if cache_dir else None
    arguments = (endpoint.encode(), folder, threads, len(devices), handles(devices))
    library.take_error()
    thread = threading.Thread(target=start, args=arguments, name="worker", daemon=True)
    thread.start()
    while thread.is_alive():
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.status == psutil.CONN_LISTEN:
                _notice_silence(connection.fd)  # Each connection inherits it.
                return thread
        thread.join(0.02)
    raise SpectuneError(
        f"Cannot listen on {endpoint}: {library.take_error()}. Choose another --port or --host."
    )


def _established() -> dict[int, int]:
    """Returns the remote port of each of this process's open connections, by descriptor."""
    connections = psutil.Process().net_connections("tcp4")
    return {
        connection.fd: connection.raddr.port
        for connection in connections
        if connection.raddr and connection.status == psutil.CONN_ESTABLISHED
    }


def _function(name: str, *types: Any) -> Any:
    if "RPC" not in library.backends():
        raise ConfigError(
            "This build of llama.cpp has no RPC backend. "
            "Run `make install`, or reinstall with CMAKE_ARGS=-DGGML_RPC=ON."
        )
    return ctypes.CFUNCTYPE(*types)(library.backend_function("RPC", name))


def _notice_silence(descriptor: int) -> None:
    """A host that loses power closes nothing, and llama.cpp's sockets would wait for ever."""
    options = {
        "TCP_KEEPIDLE": _SILENCE_SECONDS // 2,
        "TCP_KEEPALIVE": _SILENCE_SECONDS // 2,  # What macOS calls it.
        "TCP_KEEPINTVL": _SILENCE_SECONDS // 6,
        "TCP_KEEPCNT": 3,
        "TCP_USER_TIMEOUT": _SILENCE_SECONDS * 1000,
    }
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
