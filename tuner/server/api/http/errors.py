"""Errors in OpenAI's shape, with llama-server's names for their types."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from spectune.runtime.errors import ContextOverflowError, RequestError, SpectuneError
from spectune.runtime.sandbox.channel import HelperError
from spectune.tuner.chat.checks import SchemaViolationError
from spectune.tuner.server.api.http.record import record_of

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    422: "schema_violation_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class Refusal(HTTPException):
    """This is for a status that has several causes, which the metrics tell apart."""

    def __init__(self, status: int, cause: str, message: str) -> None:
        super().__init__(status, message, {"Retry-After": "1"} if status == 429 else None)
        self.cause = cause


def status_of(error: SpectuneError) -> int:
    if isinstance(error, RequestError):
        return 400
    if isinstance(error, SchemaViolationError):
        return 422
    if isinstance(error, HelperError):
        return 503
    return 500


def error_body(status: int, message: str, **details: Any) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status, **details}}


def error_response(http: Request, error: Exception) -> JSONResponse:
    headers = None
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, error.detail)
        headers = error.headers
    elif isinstance(error, ContextOverflowError):
        body = _context_overflow_body(error)
    elif isinstance(error, SpectuneError):
        body = error_body(status_of(error), str(error))
    else:
        body = error_body(500, "An internal error. See the daemon's log.")
    if cause := cause_of(error):
        record_of(http.scope).cause = cause
    if http.scope["path"].startswith("/v1/messages"):
        body["type"] = "error"  # With this key, the shape is Anthropic's too.
    return JSONResponse(body, body["error"]["code"], headers)


def cause_of(error: Exception) -> str:
    if isinstance(error, ContextOverflowError):
        return "context_overflow"
    return error.cause if isinstance(error, Refusal) else ""


def _context_overflow_body(error: ContextOverflowError) -> dict[str, Any]:
    """Claude Code and LangChain know an overflow by the words in the brackets."""
    counts = f"{error.prompt_tokens} tokens > {error.context_size}"
    return error_body(
        400,
        f"{error} (context_length_exceeded; prompt is too long: {counts})",
        type="exceed_context_size_error",
        n_prompt_tokens=error.prompt_tokens,
        n_ctx=error.context_size,
    )
