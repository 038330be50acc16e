"""Errors in OpenAI's shape, with llama-server's names for their types."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from spectune.runtime.errors import ContextOverflowError, RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    501: "not_supported_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}


def error_body(status: int, message: str, **details: Any) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status, **details}}


def error_response(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)
    if isinstance(error, ContextOverflowError):
        sizes = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context_size}
        body = error_body(400, str(error), type="exceed_context_size_error", **sizes)
        return JSONResponse(body, 400)
    if isinstance(error, RequestError):
        return JSONResponse(error_body(400, str(error)), 400)
    return JSONResponse(error_body(500, "An internal error. See the daemon's log."), 500)
