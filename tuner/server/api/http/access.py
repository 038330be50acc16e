"""Who gets in: a page from an origin that is allowed, and a client that has a key."""

import hashlib
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from spectune.tuner.config import ServerConfig
from spectune.tuner.server.api.http.errors import error_response
from spectune.tuner.server.api.http.record import record_of
from spectune.tuner.server.api.http.request_log import ID_HEADERS
from spectune.tuner.server.keyring import Keyring

_OPEN_PATHS = frozenset({"/", "/health", "/v1/health"})
_READ_METHODS = ("GET", "HEAD")
_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?"
"""Only a program on the browser's own machine can serve such a page."""
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")
"""No site can register these, nor an address or a name without a dot."""


def add_guards(app: ASGIApp, config: ServerConfig, keyring: Keyring) -> ASGIApp:
    """Wraps the app in the key check, then in CORS, then in the origin check.

    CORS stands outside the key check, because a preflight carries no key and a page must be able to
    read a refusal.
    """
    open_paths = _OPEN_PATHS if config.protect_metrics else _OPEN_PATHS | {"/metrics"}
    app = _KeyGuard(app, keyring, open_paths)

    origins = config.cors_origins or ()
    pattern = _LOCAL_ORIGIN if config.cors_origins is None else None
    if origins or pattern:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_origin_regex=pattern,
            allow_methods=[method.upper() for method in config.cors_methods],
            allow_headers=config.cors_headers,
            allow_credentials=config.cors_credentials,
            allow_private_network=True,
            expose_headers=["Retry-After", *ID_HEADERS],
        )
    if "*" in origins:
        return app
    return _OriginGuard(app, origins=origins, pattern=pattern, keyring=keyring)


@dataclass(frozen=True, slots=True)
class _KeyGuard:
    """Asks for a key on every path but the open ones, so a new route is closed by default."""

    app: ASGIApp
    keyring: Keyring
    open_paths: frozenset[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if self.keyring and not (self._identify(scope) or self._is_open(scope)):
            message = "Invalid API Key. Send one as a bearer token, or in X-Api-Key."
            error = HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            app = error_response(Request(scope), error)
        await app(scope, receive, send)

    def _identify(self, scope: Scope) -> bool:
        headers = MutableHeaders(scope=scope)
        for key in presented_keys(headers):
            if name := self.keyring.name_of(key):
                # The key that was checked decides whose memory it uses, and no other header.
                headers["authorization"] = f"Bearer {key}"
                record = record_of(scope)
                record.key_name = name
                record.client = owner_of(Request(scope))
                return True
        return False

    def _is_open(self, scope: Scope) -> bool:
        if _is_page_file(scope):
            return True
        return scope["method"] in _READ_METHODS and scope["path"] in self.open_paths


@dataclass(frozen=True, slots=True)
class _OriginGuard:
    """Refuses requests from foreign pages.

    CORS only hides the answer: such a page's form could still generate text, or reset the tuner.
    """

    app: ASGIApp
    origins: tuple[str, ...]
    pattern: str | None
    keyring: Keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if message := self._refusal(scope):
            app = error_response(Request(scope), HTTPException(403, message))
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        """Returns the reason to refuse the request, or None if it may pass."""
        headers = Headers(scope=scope)
        # A module script is fetched with an Origin, and with no header of the page's choosing.
        origin = None if _is_page_file(scope) else headers.get("origin")
        if origin is not None and not (
            self._is_allowed(origin) or _is_same_origin(origin, headers)
        ):
            return f"A page from {origin!r} may not call this daemon: see --cors-origins."
        if not self.keyring and self._may_be_rebound(scope, headers):
            return (
                f"A browser may not call this daemon by the name {headers['host']!r}. "
                "Give that site's origin to --cors-origins, or set --api-key."
            )
        return None

    def _is_allowed(self, origin: str) -> bool:
        return origin in self.origins or bool(self.pattern and re.fullmatch(self.pattern, origin))

    def _may_be_rebound(self, scope: Scope, headers: Headers) -> bool:
        """Says whether the request could come from DNS rebinding.

        A site that points its own name at our address is same-origin, and can add any header.
        """
        if not _is_from_browser(headers) or _is_page_file(scope):
            return False
        name = _hostname(headers.get("host", "localhost"))
        if "." not in name or name.endswith(_PRIVATE_DOMAINS) or _is_ip_address(name):
            return False
        allowed_names = [_hostname(_without_scheme(origin)) for origin in self.origins]
        return name not in allowed_names


def _without_scheme(origin: str) -> str:
    return origin.partition("://")[2]


def _hostname(host: str) -> str:
    """Returns the host without its port, and an IPv6 address without its brackets."""
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0].lower()


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_from_browser(headers: Headers) -> bool:
    if "origin" in headers or "sec-fetch-site" in headers:
        return True
    # Over plain HTTP, a page's GET of its own site has neither of those headers.
    return headers.get("user-agent", "").startswith("Mozilla/")


def _is_page_file(scope: Scope) -> bool:
    return scope["method"] in _READ_METHODS and str(scope["path"]).startswith("/page/")


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Says whether the page came from the address that it calls, which may be a reverse proxy's."""
    if site := headers.get("sec-fetch-site"):  # Browsers send it over HTTPS and to localhost.
        return site == "same-origin"
    # A foreign page cannot add a header without a preflight, and its preflight is refused.
    if headers.get("x-requested-with") == "spectune":
        return True
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    return _without_scheme(origin) in [host.strip().lower() for host in hosts if host]


def presented_keys(headers: Headers) -> list[str]:
    """Returns the keys in both headers. As in llama-server, `Bearer` may be left out."""
    authorization = headers.get("authorization", "")
    scheme, _, token = authorization.partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else authorization
    return [bearer, headers.get("x-api-key", "")]


def owner_of(http: Request) -> str:
    """Returns a digest of the client's key. Each key has a cache and a memory of its own."""
    key = next(filter(None, presented_keys(http.headers)), "")
    return hashlib.sha256(key.encode()).hexdigest()
