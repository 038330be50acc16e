"""How the daemon listens, whom it lets in, and how it saves and logs."""

import csv
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from spectune.runtime.errors import ConfigError
from spectune.tuner.config.fields import Also, Positive, Section, UserPath, Weight, split_commas
from spectune.tuner.util.files import credential
from spectune.tuner.util.reading import read_text

DEFAULT_PORT = 9931

_KEY = re.compile(r"[ -~]+")
_NOT_A_KEY = "a key must be printable ASCII, or clients cannot send it"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]+")


def _split_keys(value: Any) -> list[SecretStr]:
    """Wraps them before anything is checked, because an error message quotes a bare value."""
    if not isinstance(value, list | tuple):
        value = next(csv.reader([re.sub(r"[\r\n]", ",", str(value))]))
    keys = (each.get_secret_value() if isinstance(each, SecretStr) else str(each) for each in value)
    return [SecretStr(key.strip()) for key in keys]


def _check_keys(keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
    if not any(keys):  # An unset shell variable must not open the daemon to all.
        raise ValueError("it is empty: give a key, or leave the setting out")
    if not all(_KEY.fullmatch(key.get_secret_value()) for key in keys if key):
        raise ValueError(_NOT_A_KEY)
    return tuple(filter(None, keys))


def _origins(values: tuple[str, ...]) -> tuple[str, ...]:
    """As browsers spell them. To llama-server, `localhost` means no other origin."""
    origins = [value.strip().lower().removesuffix("/") for value in values]
    origins = [origin for origin in origins if origin not in ("", "localhost")]
    for origin in origins:
        if origin != "*" and not _ORIGIN.fullmatch(origin):
            raise ValueError(f"{origin!r} is not an origin, such as http://localhost:3000, or *")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each) for each in origins)


Keys = Annotated[tuple[SecretStr, ...], AfterValidator(_check_keys), BeforeValidator(_split_keys)]
Origins = Annotated[tuple[str, ...], AfterValidator(_origins), BeforeValidator(split_commas)]
Word = Annotated[str, Field(pattern=r"^\s*[A-Za-z0-9_*-]+\s*$"), AfterValidator(str.strip)]
Words = Annotated[tuple[Word, ...], BeforeValidator(split_commas)]
PingSeconds = Annotated[float, Field(ge=-1, le=2**31)]


def is_socket_path(host: str) -> bool:
    """llama-server takes a name that ends in .sock for one."""
    return "/" in host or host.endswith(".sock")


class ServerConfig(Section):
    host: Annotated[str, Field(pattern=r"^\s*[^,\s]")] = "127.0.0.1"
    """The address to listen on, or several between commas. A path is a Unix socket."""
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    """The port to listen on; 0 takes a free one, which the log names."""
    api_key: Keys | None = None
    """Keys that clients must present, separated by commas. By default none is needed."""
    api_key_file: UserPath | None = None
    """A file of such keys, one a line, which keeps them out of the process list."""
    protect_metrics: bool = False
    """Ask for a key at /metrics too."""
    slots: bool = True
    """Show at /slots what each slot is working on."""
    ui: Annotated[bool, Also("--webui/--no-webui")] = True
    """Serve the live page at /."""
    sse_ping_interval: PingSeconds = 10.0
    """Seconds of silence after which a stream gets a ping; -1 is never."""
    cors_origins: Origins | None = None
    """Web origins whose pages may call, separated by commas, or *. By default any on localhost."""
    cors_methods: Words = ("GET", "POST")
    """The methods that those pages may use."""
    cors_headers: Words = ("*",)
    """The headers that they may send, or *."""
    cors_credentials: bool = False
    """Let them send cookies too, which only a proxy in front would read."""
    idle_seconds: Annotated[float, Field(gt=0, le=86400)] = 75.0
    """How long a connection may go without sending a request, or without reading its answer."""
    drain_seconds: Annotated[float, Field(ge=0)] = 20.0
    """How long running requests may take to finish after SIGTERM."""
    save_seconds: Annotated[float, Field(gt=0)] = 30.0
    """How often new learning is saved."""
    request_speed_weight: Weight = 0.3
    """The weight of one request in the moving average of request speed."""
    summary_steps: Positive = 50
    """Steps between summaries in the log."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["auto", "console", "json"] = "auto"
    """With auto, readable on a terminal and JSON elsewhere."""
    log_file: UserPath | None = None
    """A file that the log is added to, beside stderr."""

    @property
    def hosts(self) -> list[str]:
        return [*dict.fromkeys(filter(None, map(str.strip, self.host.split(","))))]

    def api_keys(self) -> list[str]:
        """Every key that opens the daemon: those given, the file's and systemd's credential's."""
        keys = [key.get_secret_value() for key in self.api_key or ()]
        if self.api_key_file:
            if not (listed := _read_keys(self.api_key_file)):
                raise ConfigError(f"{self.api_key_file} holds no API key: put one on each line.")
            keys += listed
        return keys + (_read_keys(path) if (path := credential("api-key")) else [])


def _read_keys(path: Path) -> list[str]:
    lines = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    keys = {number: line for number, line in lines if line and not line.startswith("#")}
    for number, key in keys.items():
        if not _KEY.fullmatch(key):
            raise ConfigError(f"{path}, line {number}: {_NOT_A_KEY}.")
    return list(keys.values())
