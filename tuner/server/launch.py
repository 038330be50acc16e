"""The daemon's start: listen, begin to load the models, and meanwhile import what serves them."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.server.checks import check_settings
from spectune.tuner.server.hangups import Reloader, Terminal
from spectune.tuner.server.listeners import listening
from spectune.tuner.server.threads import exit_now, start_thread

_SWITCH_SECONDS = 1e-4


def launch(config: Config, read_config: Callable[[], Config]) -> None:
    """Serves until a signal. What can be refused is refused before the load, which cannot stop."""
    reloader = Reloader(config, check_settings(config), read_config)
    terminal = Terminal()
    with listening(config.hosts, config.port) as listeners:
        for signal_number in signal.SIGTERM, signal.SIGINT:
            signal.signal(signal_number, lambda *_: exit_now())
        signal.signal(signal.SIGHUP, lambda *_: None)  # The daemon takes it in a moment.
        loading = start_thread("load", partial(models.load_to_serve, config))
        with _importing_beside_the_load():
            from spectune.tuner.server.daemon import Daemon
        asyncio.run(Daemon(config, reloader, terminal).serve(listeners, loading))


@contextmanager
def _importing_beside_the_load() -> Iterator[None]:
    """Keeps an import from holding up the load.

    Each of the hundreds of lines that llama.cpp logs waits for the GIL, by default for up to 5 ms.
    """
    usual_seconds = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.disable()  # Nearly all that an import makes is kept.
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()  # The collection just before `ready` then has little to walk.
        gc.enable()
        sys.setswitchinterval(usual_seconds)
