"""Finds a running daemon, and asks it things."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import httpx

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.config import Config
from spectune.tuner.config.server import is_socket_path
from spectune.tuner.config.settings import read_config
from spectune.tuner.util.reading import Model

SERVICE_DIR = Path("/etc/spectune")
"""Where the service's unit looks for `config.toml` and `api-key`."""

_TIMEOUT_SECONDS = 30
_UNIX = "unix://"
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class NoDaemonError(SpectuneError):
    """Nothing answers at the address, or something else does."""


@dataclass(frozen=True, slots=True)
class Client:
    url: str
    key: str | None = field(repr=False)

    @classmethod
    def find(cls, url: str | None, config: Config) -> Self:
        """With no address named, the daemon is this machine's service, or at the default one."""
        keys = config.api_keys()
        if not url and not config.model_fields_set & {"host", "port"}:
            config = _service_config()
            keys = keys or _service_keys(config)
        key = keys[0] if keys else None
        place = url or config.hosts[0]
        if place.startswith(_UNIX) or (place.startswith("/") if url else is_socket_path(place)):
            return cls(_UNIX + place.removeprefix(_UNIX), key)
        host = _ANY_ADDRESS.get(config.hosts[0], config.hosts[0])
        url = url or (f"[{host}]:{config.port}" if ":" in host else f"{host}:{config.port}")
        base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        return cls(base, key)

    def ask(self, method: Literal["GET", "POST"], route: str, shape: type[Model]) -> Model:
        response = self._send(method, route)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            fault = "does not know that API key" if self.key else "needs an API key"
            raise SpectuneError(
                f"The daemon at {self._place} {fault}. "
                "Give it in SPECTUNE_API_KEY, --api-key-file or --api-key."
            )
        if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
            with suppress(ValueError, LookupError, TypeError):
                message = response.json()["error"]["message"]
                raise SpectuneError(f"The daemon at {self._place} says: {message}")
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            raise SpectuneError(f"The daemon at {self._place} is still loading, or is stopping.")
        try:
            return shape.model_validate_json(response.content)
        except ValueError as error:
            raise NoDaemonError(
                f"{self._place} answered {route} with {response.status_code} and no "
                f"{shape.__name__.lower()}. Is it a spectune daemon of this version?"
            ) from error

    @property
    def _place(self) -> str:
        """Without any user name and password."""
        return self.url.partition("://")[2].rpartition("@")[2]

    def _send(self, method: str, route: str) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else None
        try:
            if self.url.startswith(_UNIX):
                url = httpx.URL(f"http://localhost{route}")
                transport = httpx.HTTPTransport(uds=self.url.removeprefix(_UNIX))
            else:
                url, transport = httpx.URL(self.url + route), None
            # A proxy cannot reach this machine's loopback, and would see the key.
            uses_proxy = url.host not in ("localhost", *_ANY_ADDRESS.values())
            with httpx.Client(transport=transport, trust_env=uses_proxy) as http:
                return http.request(method, url, headers=headers, timeout=_TIMEOUT_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise NoDaemonError(
                f"Could not reach a daemon at {self._place}: {error}. Name it with --url."
            ) from error


def _service_config() -> Config:
    path = SERVICE_DIR / "config.toml"
    return read_config(path) if os.access(path, os.R_OK) else Config()


def _service_keys(config: Config) -> list[str]:
    """As a rule only root can read them."""
    for each in config, Config(api_key_file=SERVICE_DIR / "api-key"):
        with suppress(ConfigError):
            if keys := each.api_keys():
                return keys
    return []
