"""The daemon's life: answer while the models load, then serve, drain and save."""

import asyncio
import gc
import math
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import structlog
import uvicorn

from spectune.tuner.config import Config
from spectune.tuner.loading.models import Models
from spectune.tuner.server import systemd
from spectune.tuner.server.api.app import create_app
from spectune.tuner.server.api.http.frontend import SHUTTING_DOWN, Frontend
from spectune.tuner.server.connections import Connections
from spectune.tuner.server.hangups import Reloader, Terminal
from spectune.tuner.server.listeners import Listener
from spectune.tuner.server.service import Service
from spectune.tuner.server.threads import exit_now, start_thread
from spectune.tuner.telemetry.metrics import Metrics

_HEARTBEAT_SECONDS = 5
_EXTEND_MICROSECONDS = 60 * 10**6
_LAST_STEP_SECONDS = 10
"""After the drain, nobody waits for the step that is running. It may be stuck."""
_LAST_SAVED_STEP_SECONDS = 40
"""Conversations can be saved only after it, and a deep prefill's chunk may take this long."""
_OPEN_TO_ALL = "anyone who can reach this address may use it: set --api-key"

_Result = TypeVar("_Result")

_log = structlog.get_logger()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the daemon.

        uvicorn would raise the signal again on its way out, before the state is saved.
        """
        yield


class Daemon:
    def __init__(self, config: Config, reloader: Reloader, terminal: Terminal) -> None:
        self._config = config
        self._reloader = reloader
        self._terminal = terminal
        self._keyring = reloader.keyring
        self._frontend = Frontend(config, Metrics(config.request_speed_weight))
        self._frontend.metrics.clients.name_keys(self._keyring.names)
        self._stopping = self._frontend.stopping
        self._hangup = asyncio.Event()
        self._server = _Server(
            uvicorn.Config(
                create_app(self._frontend, self._keyring),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=math.ceil(config.idle_seconds),
            )
        )
        self._connections = Connections(self._server, config.idle_seconds)

    async def serve(self, listeners: list[Listener], loading: Future[Models]) -> None:
        event_loop = asyncio.get_running_loop()
        for signal_number in signal.SIGTERM, signal.SIGINT:
            event_loop.add_signal_handler(signal_number, self._on_signal)
        event_loop.add_signal_handler(signal.SIGHUP, self._hangup.set)
        hangups = asyncio.create_task(self._answer_hangups())
        try:
            await self._serve(listeners, loading)
        finally:
            hangups.cancel()

    async def _serve(self, listeners: list[Listener], loading: Future[Models]) -> None:
        url = listeners[0].url
        http = self._start_http(listeners)
        try:
            service = await self._await_service(loading)
        except BaseException:
            self._stop_listening()
            await http
            raise
        # A full collection stops every thread, for some 50 ms if it walks all that is loaded.
        gc.collect()
        gc.freeze()
        engine = self._start_engine(service)
        self._frontend.service = service
        systemd.notify(f"READY=1\nSTATUS=Serving on {url}")
        watchdog = asyncio.create_task(systemd.feed_watchdog(lambda: service.loop.busy_seconds))
        _log.info("ready", url=url)
        try:
            while not await self._stops_within(self._config.save_seconds):
                await _in_thread("save", service.save)
            await self._drain(http, service)
        finally:
            watchdog.cancel()
            service.loop.stop()
            if service.conversations:
                systemd.notify(f"EXTEND_TIMEOUT_USEC={_EXTEND_MICROSECONDS}")
            patience = _LAST_SAVED_STEP_SECONDS if service.conversations else _LAST_STEP_SECONDS
            await asyncio.wait([engine], timeout=patience)
            service.save()
        if not engine.done():
            _log.warning("stopped in the middle of a step")
            exit_now()
        engine.result()
        await _save_conversations(service)
        _log.info("stopped")
        if self._frontend.background.threads:
            exit_now()

    def _start_http(self, listeners: list[Listener]) -> asyncio.Task[None]:
        http = asyncio.create_task(self._server.serve(sockets=[]))
        for listener in listeners:
            self._connections.accept_from(listener.socket)
            _log.info("listening", url=listener.url)
            if not (listener.is_local or self._keyring):
                _log.warning(_OPEN_TO_ALL, url=listener.url)
        return http

    def _start_engine(self, service: Service) -> asyncio.Future[None]:
        """Starts the engine's thread, and the thread that watches for pauses."""
        engine = _in_thread("engine", service.loop.run)
        engine.add_done_callback(lambda _: self._stopping.set())
        all_weights = [context.weights for context in service.models.by_role.values()]
        target_device = all_weights[0].device
        workers = {worker for weights in all_weights for worker in weights.placement.workers}
        _in_thread("watch", partial(service.loop.pauses.watch, target_device, sorted(workers)))
        return engine

    async def _await_service(self, loading: Future[Models]) -> Service:
        metrics = self._frontend.metrics
        service = _in_thread("start", lambda: Service(self._config, loading.result(), metrics))
        stopping = asyncio.create_task(self._stopping.wait())
        awaited: list[asyncio.Future[Any]] = [service, stopping]
        while not service.done():
            systemd.notify(f"STATUS=Loading models\nEXTEND_TIMEOUT_USEC={_EXTEND_MICROSECONDS}")
            await asyncio.wait(
                awaited, timeout=_HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if stopping.done():
                # A download or a load cannot be interrupted, and there is nothing yet to save.
                _log.info("stopped while loading")
                exit_now()
        stopping.cancel()
        return service.result()

    async def _drain(self, http: asyncio.Task[None], service: Service) -> None:
        microseconds = int(10**6 * min(self._config.drain_seconds, 10**9)) + _EXTEND_MICROSECONDS
        systemd.notify(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={microseconds}")
        _log.info("stopping", running=len(self._frontend.handles))
        await _in_thread("save", service.save)  # In case the supervisor runs out of patience.
        self._stop_listening()
        await asyncio.wait([http], timeout=self._config.drain_seconds)
        self._frontend.abort(SHUTTING_DOWN)
        await asyncio.wait([http], timeout=1)
        self._server.force_exit = True
        await http

    def _stop_listening(self) -> None:
        self._connections.stop_accepting()
        self._server.should_exit = True

    async def _answer_hangups(self) -> None:
        metrics = self._frontend.metrics.clients
        closing = None
        while await self._hangup.wait():
            self._hangup.clear()
            if closing:
                closing.cancel()
            closing = asyncio.create_task(self._stop_if_the_terminal_closes())
            if not await _in_thread("reload", self._reloader.reload):
                metrics.failed_reloads.inc()
            metrics.name_keys(self._keyring.names)

    async def _stop_if_the_terminal_closes(self) -> None:
        if await self._terminal.closes():
            _log.info("the terminal has closed")
            self._stopping.set()

    async def _stops_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)
        return self._stopping.is_set()

    def _on_signal(self) -> None:
        if self._stopping.is_set():  # A second signal does not wait for requests.
            self._frontend.abort(SHUTTING_DOWN)
        self._stopping.set()


async def _save_conversations(service: Service) -> None:
    saving = _in_thread("save", service.save_conversations)
    while not (await asyncio.wait([saving], timeout=_HEARTBEAT_SECONDS))[0]:
        systemd.notify(f"STATUS=Saving conversations\nEXTEND_TIMEOUT_USEC={_EXTEND_MICROSECONDS}")
    saving.result()


def _in_thread(name: str, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
    return asyncio.wrap_future(start_thread(name, work))
