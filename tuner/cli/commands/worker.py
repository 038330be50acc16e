import ipaddress
import os
import signal
import socket
from pathlib import Path

import click
import structlog

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.server import systemd
from spectune.tuner.util.files import default_cache_dir

_log = structlog.get_logger()


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="An IPv4 address or a name.")
@click.option("--port", type=click.IntRange(1, 65535), default=50052, show_default=True)
@click.option(
    "--device",
    "-dev",
    default="",
    help="Devices to offer, with commas, or none for the CPU. By default every GPU, or the CPU.",
)
@click.option("--threads", "-t", type=click.IntRange(1, 512), help="By default the usable cores.")
@click.option("--cache", is_flag=True, help="Keep large tensors on disk, to load faster next time.")
def worker(host: str, port: int, device: str, threads: int | None, cache: bool) -> None:
    """Hold layers for a daemon on another host, which names this one in --rpc.

    The protocol has no authentication. Whoever can reach the port can run code as this user.
    """
    from spectune.runtime.backends.llama import library
    from spectune.runtime.backends.llama.devices import rpc
    from spectune.runtime.backends.llama.devices.device import local_devices
    from spectune.runtime.backends.llama.devices.placement import Placement
    from spectune.tuner.loading.hardware import usable_cores

    address = _resolve(host)
    device_names = tuple(device.split(",")) if device else ()
    devices = Placement(device_names=device_names).devices()
    if not devices:
        devices = [local for local in local_devices() if local.name == "CPU"]
    if not ipaddress.ip_address(address).is_loopback:
        _log.warning("no authentication: whoever can reach this port can run code", host=address)
    # It has nothing to save, and unloading the library under a running pass would crash.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    folder = _tensor_cache() if cache else None
    server = rpc.serve(address, port, devices, threads=threads or usable_cores(), cache_dir=folder)
    systemd.notify("READY=1")
    names = ",".join(offered.name for offered in devices)
    _log.info("ready", endpoint=f"{address}:{port}", device=names, llama_cpp=library.version())
    server.join()
    raise SpectuneError(f"The worker stopped listening: {library.take_error()}.")


def _resolve(host: str) -> str:
    try:
        # An empty name would mean every interface.
        return socket.gethostbyname(host or "127.0.0.1")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot resolve --host {host!r} to an IPv4 address: {error}") from error


def _tensor_cache() -> Path:
    folder = default_cache_dir() / "tensors"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
