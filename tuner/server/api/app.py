"""The routes, and the guards in front of them."""

import asyncio
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from spectune.runtime.errors import SpectuneError
from spectune.tuner.server.api.http.access import add_guards
from spectune.tuner.server.api.http.errors import error_response
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.api.http.request_log import RequestLog
from spectune.tuner.server.api.routes import inference, monitoring
from spectune.tuner.server.api.routes.health import Health
from spectune.tuner.server.keyring import Keyring

_STARTED_UNIX_SECONDS = int(time.time())


def create_app(frontend: Frontend, keyring: Keyring) -> ASGIApp:
    health = Health(frontend)
    routes = [
        *inference.routes(frontend),
        *monitoring.routes(frontend),
        Route("/health", health.respond),
        Route("/v1/health", health.respond),
        Route("/metrics", partial(_metrics, frontend, ThreadPoolExecutor(1, "metrics"))),
    ]
    error_types = (HTTPException, SpectuneError, Exception)
    exception_handlers = dict.fromkeys(error_types, error_response)
    app = Starlette(routes=routes, exception_handlers=exception_handlers)
    guarded = add_guards(app, frontend.config, keyring)
    paths = {route.path for route in routes if isinstance(route, Route)}
    return RequestLog(guarded, frontend.metrics.clients, paths)


async def _metrics(frontend: Frontend, thread: Executor, _: Request) -> Response:
    """Waits for the tuner's lock on a dedicated thread, since requests can fill the shared ones."""
    text = await asyncio.wrap_future(thread.submit(generate_latest, frontend.metrics.registry))
    text += frontend.metrics.llama.exposition().encode()
    response = Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
    # A raw header keeps its capital letters.
    response.raw_headers.append((b"Process-Start-Time-Unix", b"%d" % _STARTED_UNIX_SECONDS))
    return response
