"""Errors in OpenAI's shape, with llama-server's names for their types."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from spectune.runtime.errors import ContextOverflowError, RequestError, SpectuneError
from spectune.runtime.sandbox.channel import HelperError
from spectune.tuner.chat.checks import SchemaViolationError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    422: "schema_violation_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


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
    is_anthropic = http.scope["path"].startswith("/v1/messages")
    headers = None
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, error.detail)
        headers = error.headers
    elif isinstance(error, ContextOverflowError):
        body = _context_overflow_body(error, is_anthropic)
    elif isinstance(error, SpectuneError):
        body = error_body(status_of(error), str(error))
    else:
        body = error_body(500, "An internal error. See the daemon's log.")
    if is_anthropic:
        body["type"] = "error"  # With this key, the shape is Anthropic's too.
    return JSONResponse(body, body["error"]["code"], headers)


def _context_overflow_body(error: ContextOverflowError, is_anthropic: bool) -> dict[str, Any]:
    message = str(error)
    if is_anthropic:  # Claude Code compacts when it reads these words.
        message += f" (prompt is too long: {error.prompt_tokens} tokens > {error.context_size})"
    return error_body(
        400,
        message,
        type="exceed_context_size_error",
        n_prompt_tokens=error.prompt_tokens,
        n_ctx=error.context_size,
    )
