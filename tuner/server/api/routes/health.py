"""`/health`, which is ok only while a request would be served."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from spectune.runtime.errors import SpectuneError
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.server.api.http.frontend import Frontend
from spectune.tuner.server.service import Service

_PROBE_SECONDS = 1.0
"""A probe that takes longer goes on, and a later check has its outcome."""


class Health:
    """Probes the daemon after a fault, since a load balancer sends a sick one no requests."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._probe: asyncio.Task[None] | None = None

    async def respond(self, _: HttpRequest) -> Response:
        service = self._frontend.service
        if service is None:
            unknown = dict.fromkeys(["device", "target_model", "draft_model"])
            return JSONResponse({"status": "loading", **unknown}, 503)
        if _fault_of(service):
            if not self._probe or self._probe.done():
                self._probe = asyncio.create_task(self._try_again(service))
            await asyncio.wait([self._probe], timeout=_PROBE_SECONDS)
        if fault := _fault_of(service):
            return JSONResponse({"status": "error", "reason": fault, **_facts_of(service)}, 503)
        return JSONResponse({"status": "ok", **_facts_of(service)})

    async def _try_again(self, service: Service) -> None:
        for fork_server in service.composer.fork_servers:
            if fork_server.outage:
                with suppress(SpectuneError):
                    await asyncio.to_thread(fork_server.prepared)
        if service.loop.fault:
            request = Request(
                prompt=(0,), max_tokens=1, sampling=GREEDY, owner="health", uses_memory=False
            )
            with suppress(HTTPException), self._frontend.submit(request) as handle:
                async for _ in handle.replies():
                    pass


def _fault_of(service: Service) -> str:
    faults = [service.loop.fault]
    faults += [fork_server.outage for fork_server in service.composer.fork_servers]
    return " ".join(fault for fault in faults if fault)


def _facts_of(service: Service) -> dict[str, Any]:
    target = service.models.target
    draft = service.models.draft
    facts: dict[str, Any] = {
        "device": target.weights.device,
        "target_model": target.weights.path.name,
        "draft_model": draft.weights.path.name if draft else None,
    }
    if seconds := service.loop.pauses.long_step_seconds:
        facts["waiting_for"] = service.loop.pauses.awaited
        facts["waiting_seconds"] = round(seconds, 1)
    return facts
