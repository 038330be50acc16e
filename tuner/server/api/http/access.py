"""Who gets in: a page from an origin that is allowed, and a client that has a key."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import ServerConfig
from spectune.tuner.server.api.http.errors import error_body

_OPEN_PATHS = frozenset({"/", "/health", "/v1/health"})
_READS = ("GET", "HEAD")
_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?"
"""Only a program on the browser's own machine can serve such a page."""
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")
"""No site can register these, nor an address or a name without a dot."""


def guarded(app: ASGIApp, config: ServerConfig) -> ASGIApp:
    """A preflight carries no key, and a refusal must be readable, so CORS stands outside keys."""
    if keys := config.api_keys():
        open_paths = _OPEN_PATHS if config.protect_metrics else _OPEN_PATHS | {"/metrics"}
        app = _KeyGuard(app, tuple(map(_digest, keys)), open_paths)
    elif config.protect_metrics:
        raise ConfigError("--protect-metrics needs a key: give --api-key or --api-key-file.")
    origins = config.cors_origins or ()
    pattern = _LOCAL_ORIGIN if config.cors_origins is None else None
    if origins or pattern:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_origin_regex=pattern,
            allow_methods=[each.upper() for each in config.cors_methods],
            allow_headers=config.cors_headers,
            allow_credentials=config.cors_credentials,
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    return app if "*" in origins else _OriginGuard(app, origins, pattern, checks_host=not keys)


@dataclass(frozen=True, slots=True)
class _KeyGuard:
    """Names what is open, so that a new route is closed until it is listed."""

    app: ASGIApp
    digests: tuple[bytes, ...]
    open_paths: frozenset[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = MutableHeaders(scope=scope), self.app
        if key := next(filter(self._opens, presented_keys(headers)), None):
            # The key that was checked decides whose memory the request uses, and no other header.
            headers["authorization"] = f"Bearer {key}"
        elif not self._is_open(scope):
            message = "Invalid API Key. Send one as a bearer token, or in X-Api-Key."
            body = error_body(401, message, type="authentication_error")
            app = JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    def _opens(self, key: str) -> bool:
        """Digests have one length and all are compared, so the time taken tells nothing."""
        digest = _digest(key)
        return sum(hmac.compare_digest(digest, each) for each in self.digests) > 0

    def _is_open(self, scope: Scope) -> bool:
        return _is_page_file(scope) or (
            scope["method"] in _READS and scope["path"] in self.open_paths
        )


@dataclass(frozen=True, slots=True)
class _OriginGuard:
    """CORS only hides the answer. A foreign page's form could still generate text, or reset."""

    app: ASGIApp
    origins: tuple[str, ...]
    pattern: str | None
    checks_host: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self.app
        # A module script is fetched with an Origin, and with no header of the page's choosing.
        origin = None if _is_page_file(scope) else headers.get("origin")
        if origin is not None and not self._is_allowed(origin) and not _is_own(origin, headers):
            message = f"A page from {origin!r} may not call this daemon: see --cors-origins."
            app = JSONResponse(error_body(403, message, type="permission_error"), 403)
        elif self.checks_host and self._may_be_rebound(scope, headers):
            message = (
                f"A browser may not call this daemon by the name {headers['host']!r}. "
                "Give that site's origin to --cors-origins, or set --api-key."
            )
            app = JSONResponse(error_body(403, message, type="permission_error"), 403)
        await app(scope, receive, send)

    def _is_allowed(self, origin: str) -> bool:
        return origin in self.origins or bool(self.pattern and re.fullmatch(self.pattern, origin))

    def _may_be_rebound(self, scope: Scope, headers: Headers) -> bool:
        """A site that points its own name at our address is same-origin, and can add any header."""
        if not _is_from_browser(headers) or _is_page_file(scope):
            return False
        name = _name_in(headers.get("host", "localhost"))
        if "." not in name or name.endswith(_PRIVATE_DOMAINS) or _is_address(name):
            return False
        return name not in [_name_in(each.partition("://")[2]) for each in self.origins]


def _name_in(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_from_browser(headers: Headers) -> bool:
    """Over plain HTTP, a page's GET of its own site has neither of the first two headers."""
    has_browsers_headers = "origin" in headers or "sec-fetch-site" in headers
    return has_browsers_headers or headers.get("user-agent", "").startswith("Mozilla/")


def _is_page_file(scope: Scope) -> bool:
    return scope["method"] in _READS and str(scope["path"]).startswith("/page/")


def _is_own(origin: str, headers: Headers) -> bool:
    """Whether the page came from the address that it calls, which may be a reverse proxy's."""
    if site := headers.get("sec-fetch-site"):  # Browsers send it over HTTPS and to localhost.
        return site == "same-origin"
    # A foreign page cannot add a header without a preflight, and its preflight is refused.
    if headers.get("x-requested-with") == "spectune":
        return True
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    return origin.partition("://")[2] in [host.strip().lower() for host in hosts if host]


def presented_keys(headers: Headers) -> list[str]:
    """llama-server also takes a key with no `Bearer` before it."""
    authorization = headers.get("authorization", "")
    scheme, _, token = authorization.partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else authorization
    return [bearer, headers.get("x-api-key", "")]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
