"""Gives each request an id, and at its end one line in the log. No line holds a client's text."""

import re
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import structlog
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spectune.tuner.server.api.http.record import GONE, Record
from spectune.tuner.telemetry.client_metrics import CAUSES, ClientMetrics

ID_HEADERS = ("X-Request-Id", "Request-Id")
"""OpenAI's SDKs read the first, and Anthropic's the second."""

_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_HEALTH_PATHS = ("/health", "/v1/health")
_LINES_A_MINUTE = 10
"""So many refusals are logged for each cause."""

_log = structlog.get_logger()


@dataclass(slots=True)
class _Minute:
    ends_at: float = 0.0
    lines: int = 0
    unlogged: int = 0


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: ClientMetrics, paths: Collection[str]) -> None:
        self.app = app
        self._metrics = metrics
        self._paths = paths
        self._minutes = {cause: _Minute() for causes in CAUSES.values() for cause in causes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address = scope["client"][0] if scope.get("client") else ""
        record = Record(_id_for(scope), address, client=address)
        record.attach_to(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception:  # Its client has had a 500, or its stream has been cut.
            record.error_status = 500
            _log.exception("a handler failed", id=record.id)
            if record.status != 500:
                raise
        finally:
            if scope["path"] not in _HEALTH_PATHS:
                self._report(record, scope)
            # An idle connection keeps its last scope, which would keep a grammar's process.
            record.usages.clear()

    def _report(self, record: Record, scope: Scope) -> None:
        status = record.error_status or record.status
        fields = {
            "id": record.id,
            "key": record.key_name or None,
            "address": record.address,
            "route": self._route(scope),
            "status": record.status,
            "seconds": round(time.perf_counter() - record.arrived_at, 3),
            **_usage_fields(record),
        }
        if status == 500:
            self._metrics.failures.inc()
        if status in CAUSES and record.cause != GONE:
            self._refuse(status, record.cause or CAUSES[status][0], fields)
        elif scope["method"] == "POST" or status == 500:
            _log.info("request finished", **fields)
        else:  # A scrape, or the page looking at the status.
            _log.debug("request finished", **fields)

    def _refuse(self, status: int, cause: str, fields: dict[str, Any]) -> None:
        self._metrics.refused(status, cause)
        minute = self._minutes[cause]
        now = time.monotonic()
        if now >= minute.ends_at:
            minute.ends_at = now + 60
            minute.lines = 0
        if minute.lines == _LINES_A_MINUTE:
            minute.unlogged += 1
            return
        minute.lines += 1
        _log.info("request refused", **fields, cause=cause, unlogged_before=minute.unlogged)
        minute.unlogged = 0

    def _route(self, scope: Scope) -> str:
        """A path that is no route is the client's own text."""
        if route := scope.get("route"):
            return str(route.path)
        return str(scope["path"]) if scope["path"] in self._paths else "unknown"


def _id_for(scope: Scope) -> str:
    """Keeps the id that a proxy or the client has given."""
    given = Headers(scope=scope).get("x-request-id", "")
    return given if _CLIENTS_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def _usage_fields(record: Record) -> dict[str, Any]:
    """Counts cover all of the request's answers. Times and speeds are its first answer's."""
    usages = record.usages
    if not usages:
        return {}
    first = usages[0]
    first_token_seconds = None
    if first.generated_tokens:
        first_token_seconds = round(first.first_token_at - first.queued_at, 3)
    has_failed = record.error_status and record.cause != GONE
    return {
        "outcome": "error" if has_failed else usages[-1].ending or "cancelled",
        "queue_seconds": round(first.queue_seconds, 3),
        "first_token_seconds": first_token_seconds,
        "tokens_per_second": round(first.tokens_per_second or 0, 1),
        "speedup": first.speedup and round(first.speedup, 2),
        "prompt_tokens": sum(len(usage.request.prompt) for usage in usages),
        "cached_tokens": sum(usage.cached_tokens for usage in usages),
        "generated_tokens": sum(usage.generated_tokens for usage in usages),
        "drafted_tokens": sum(usage.drafted_tokens for usage in usages),
        "accepted_tokens": sum(usage.accepted_tokens for usage in usages),
    }
