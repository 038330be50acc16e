"""An image's bytes, from base64, or from a file or an address that the settings allow."""

import base64
import time
from pathlib import Path

import httpx

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import cancellation_point
from spectune.tuner.config import Config

_FETCH_SECONDS = 10
"""This is for all of a request's images together."""
_MAX_REDIRECTS = 5
_MAX_ADDRESS_CHARACTERS = 8192


class ImageSources:
    """Reads one request's images. Those that it names may be as large together as a body."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._bytes_left = config.max_body_bytes
        self._deadline = time.monotonic() + _FETCH_SECONDS

    def read(self, source: str) -> bytes:
        scheme = source[:_MAX_ADDRESS_CHARACTERS].partition(":")[0].lower()
        if scheme in ("http", "https"):
            return self._fetch(source)
        if scheme == "file":
            return self._read_file(source.partition(":")[2].removeprefix("//"))
        encoded = source.partition(",")[2] if scheme == "data" else source
        try:
            return base64.b64decode(encoded + "==", altchars="-_")
        except ValueError:
            raise RequestError("An image is not valid base64.") from None

    def _read_file(self, name: str) -> bytes:
        folder = self._config.media_path
        if not folder:
            raise RequestError("An image names a file: send its base64, or set --media-path.")
        try:
            path = Path(folder, name).resolve()
            if path.is_relative_to(folder.resolve()) and path.is_file():
                self._spend(path.stat().st_size)
                return path.read_bytes()
        except (OSError, ValueError, RuntimeError):  # The last is a loop of links.
            pass
        raise RequestError(f"--media-path has no readable file {name[:200]!r}.")

    def _fetch(self, address: str) -> bytes:
        try:
            url = httpx.URL(address)
            self._check_host(url)
            with (
                httpx.Client(
                    follow_redirects=True,
                    max_redirects=_MAX_REDIRECTS,
                    timeout=_FETCH_SECONDS,
                    headers={"Accept-Encoding": "identity"},
                    event_hooks={"request": [lambda request: self._check_host(request.url)]},
                ) as client,
                client.stream("GET", url) as response,
            ):
                return self._body_of(response)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise RequestError(f"An image could not be fetched: {error}") from None

    def _body_of(self, response: httpx.Response) -> bytes:
        if not response.is_success:
            raise RequestError(f"An image's host answered with {response.status_code}.")
        data = bytearray()
        for chunk in response.iter_raw():
            self._spend(len(chunk))
            self._check_time()
            data += chunk
        return bytes(data)

    def _check_host(self, url: httpx.URL) -> None:
        self._check_time()
        if not {"*", url.host} & set(self._config.media_hosts):
            raise RequestError(
                f"An image is at {url.host[:200]!r}: send its base64, or give that host to "
                "--media-hosts."
            )

    def _check_time(self) -> None:
        cancellation_point()
        if time.monotonic() > self._deadline:
            raise RequestError(f"The images took over {_FETCH_SECONDS} seconds to fetch.")

    def _spend(self, size_bytes: int) -> None:
        self._bytes_left -= size_bytes
        if self._bytes_left < 0:
            limit = self._config.max_body_bytes
            raise RequestError(f"The images that are named have over {limit} bytes together.")
