"""The routes, and the guards in front of them."""

import asyncio
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from spectune.runtime.errors import RequestError
from spectune.tuner.chat.parser import UnreadableError
from spectune.tuner.server.api import inference, monitoring
from spectune.tuner.server.api.access import guarded
from spectune.tuner.server.api.errors import error_response
from spectune.tuner.server.api.frontend import Frontend

_STARTED = int(time.time())


def create_app(frontend: Frontend) -> ASGIApp:
    routes = [
        *inference.routes(frontend),
        *monitoring.routes(frontend),
        Route("/health", partial(_health, frontend)),
        Route("/v1/health", partial(_health, frontend)),
        Route("/metrics", partial(_metrics, frontend, ThreadPoolExecutor(1, "metrics"))),
    ]
    faults = (HTTPException, RequestError, UnreadableError, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, error_response))
    return guarded(app, frontend.config)


async def _health(frontend: Frontend, _: Request) -> Response:
    if frontend.service is None:
        unknown = dict.fromkeys(["device", "target_model", "draft_model"])
        return JSONResponse({"status": "loading", **unknown}, 503)
    target, draft = frontend.service.models.target, frontend.service.models.draft
    waiting: dict[str, str | float] = {}
    if seconds := frontend.service.loop.pauses.long_step_seconds:
        awaited = frontend.service.loop.pauses.awaited
        waiting = {"waiting_for": awaited, "waiting_seconds": round(seconds, 1)}
    return JSONResponse(
        {
            "status": "ok",
            "device": target.weights.device,
            "target_model": target.weights.path.name,
            "draft_model": draft.weights.path.name if draft else None,
            **waiting,
        }
    )


async def _metrics(frontend: Frontend, thread: Executor, _: Request) -> Response:
    """It waits for the tuner's lock, on a thread of its own: requests can fill the shared ones."""
    text = await asyncio.wrap_future(thread.submit(generate_latest, frontend.metrics.registry))
    text += frontend.metrics.llama.exposition().encode()
    response = Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
    response.raw_headers.append((b"Process-Start-Time-Unix", b"%d" % _STARTED))  # So spelled.
    return response
