"""Finds a running daemon, and asks it things."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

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


class NotReadyError(SpectuneError):
    pass


@dataclass(frozen=True, slots=True)
class Client:
    url: str
    key: str | None = field(repr=False)

    @classmethod
    def find(cls, url: str | None, config: Config) -> Self:
        """Returns a client for the daemon that `url` or `config` names.

        With no address named, the daemon is this machine's service, or at the default address.
        """
        keys = config.api_keys()
        if not url and not config.model_fields_set & {"host", "port"}:
            config = _service_config()
            keys = keys or _service_keys(config)
        key = keys[0] if keys else None
        return cls(_base_url(url, config), key)

    def ask(self, method: Literal["GET", "POST"], route: str, shape: type[Model]) -> Model:
        with self._exchange(method, route, timeout=_TIMEOUT_SECONDS) as response:
            response.read()
        self._check(response)
        try:
            return shape.model_validate_json(response.content)
        except ValueError as error:
            raise NoDaemonError(
                f"{self._address} answered {route} with {response.status_code} and no "
                f"{shape.__name__.lower()}. Is it a spectune daemon of this version?"
            ) from error

    def events(self, route: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Posts the body, and yields the stream's events. Closing the generator hangs up."""
        timeout = httpx.Timeout(_TIMEOUT_SECONDS, read=None)
        with self._exchange("POST", route, json=body, timeout=timeout) as response:
            if not response.is_success:
                response.read()
                self._check(response)
                raise self._refusal(response)
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    @property
    def _address(self) -> str:
        """The daemon's address for messages, without any user name and password."""
        return self.url.partition("://")[2].rpartition("@")[2]

    def _check(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            fault = "does not know that API key" if self.key else "needs an API key"
            raise SpectuneError(
                f"The daemon at {self._address} {fault}. "
                "Give it in SPECTUNE_API_KEY, --api-key-file or --api-key."
            )
        if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
            raise self._refusal(response)
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            raise NotReadyError(f"The daemon at {self._address} is still loading, or is stopping.")

    def _refusal(self, response: httpx.Response) -> SpectuneError:
        with suppress(ValueError, LookupError, TypeError):
            message = response.json()["error"]["message"]
            return SpectuneError(f"The daemon at {self._address} says: {message}")
        return NoDaemonError(
            f"{self._address} answered with {response.status_code}. Is it a spectune daemon?"
        )

    @contextmanager
    def _exchange(self, method: str, route: str, **options: Any) -> Iterator[httpx.Response]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else None
        try:
            if self.url.startswith(_UNIX):
                url = httpx.URL(f"http://localhost{route}")
                transport = httpx.HTTPTransport(uds=self.url.removeprefix(_UNIX))
            else:
                url = httpx.URL(self.url + route)
                transport = None
            # A proxy cannot reach this machine's loopback, and would see the key.
            uses_proxy = url.host not in ("localhost", *_ANY_ADDRESS.values())
            with (
                httpx.Client(transport=transport, trust_env=uses_proxy) as http,
                http.stream(method, url, headers=headers, **options) as response,
            ):
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise NoDaemonError(
                f"Could not reach a daemon at {self._address}: {error}. Name it with --url."
            ) from error


def _base_url(url: str | None, config: Config) -> str:
    address = url or config.hosts[0]
    is_path = address.startswith("/") if url else is_socket_path(address)
    if address.startswith(_UNIX) or is_path:
        return _UNIX + address.removeprefix(_UNIX)
    if not url:
        host = _ANY_ADDRESS.get(address, address)
        if ":" in host:
            host = f"[{host}]"
        url = f"{host}:{config.port}"
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def _service_config() -> Config:
    path = SERVICE_DIR / "config.toml"
    return read_config(path) if os.access(path, os.R_OK) else Config()


def _service_keys(config: Config) -> list[str]:
    """Returns the service's API keys if they can be read, which as a rule only root can do."""
    for source in config, Config(api_key_file=SERVICE_DIR / "api-key"):
        with suppress(ConfigError):
            if keys := source.api_keys():
                return keys
    return []
