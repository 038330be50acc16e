"""Errors in OpenAI's shape, with llama-server's names for their types."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from spectune.runtime.errors import ContextOverflowError, RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


def error_body(status: int, message: str, **details: Any) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status, **details}}


def error_response(http: Request, error: Exception) -> JSONResponse:
    headers = None
    if isinstance(error, HTTPException):
        body, headers = error_body(error.status_code, error.detail), error.headers
    elif isinstance(error, ContextOverflowError):
        sizes = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context_size}
        body = error_body(400, str(error), type="exceed_context_size_error", **sizes)
    elif isinstance(error, RequestError):
        body = error_body(400, str(error))
    else:
        body = error_body(500, "An internal error. See the daemon's log.")
    if http.scope["path"].startswith("/v1/messages"):
        body["type"] = "error"  # With this key, the shape is Anthropic's too.
    return JSONResponse(body, body["error"]["code"], headers)
