"""How the daemon listens, whom it lets in, and how it saves and logs."""

import csv
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from spectune.runtime.errors import ConfigError
from spectune.tuner.config.fields import Also, Positive, Section, UserPath, Weight, split_commas
from spectune.tuner.config.keys import KEY, NOT_A_KEY, UNNAMED, read_keys
from spectune.tuner.util.files import credential

DEFAULT_PORT = 9931

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]+")


def _split_keys(value: Any) -> list[SecretStr]:
    """Wraps the keys before anything is checked, because an error message quotes a bare value."""
    if not isinstance(value, list | tuple):
        line = re.sub(r"[\r\n]", ",", str(value))
        value = next(csv.reader([line]))
    keys = (key.get_secret_value() if isinstance(key, SecretStr) else str(key) for key in value)
    return [SecretStr(key.strip()) for key in keys]


def _check_keys(keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
    if not any(keys):  # An unset shell variable must not open the daemon to all.
        raise ValueError("it is empty: give a key, or leave the setting out")
    if not all(KEY.fullmatch(key.get_secret_value()) for key in keys if key):
        raise ValueError(NOT_A_KEY)
    return tuple(filter(None, keys))


def _origins(values: tuple[str, ...]) -> tuple[str, ...]:
    """Spells origins as browsers do. To llama-server, `localhost` means no other origin."""
    origins = [value.strip().lower().removesuffix("/") for value in values]
    origins = [origin for origin in origins if origin not in ("", "localhost")]
    for origin in origins:
        if origin != "*" and not _ORIGIN.fullmatch(origin):
            raise ValueError(f"{origin!r} is not an origin, such as http://localhost:3000, or *")
    return tuple(_without_default_port(origin) for origin in origins)


def _without_default_port(origin: str) -> str:
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


Keys = Annotated[tuple[SecretStr, ...], AfterValidator(_check_keys), BeforeValidator(_split_keys)]
Origins = Annotated[tuple[str, ...], AfterValidator(_origins), BeforeValidator(split_commas)]
Word = Annotated[str, Field(pattern=r"^\s*[A-Za-z0-9_*-]+\s*$"), AfterValidator(str.strip)]
Words = Annotated[tuple[Word, ...], BeforeValidator(split_commas)]
PingSeconds = Annotated[float, Field(ge=-1, le=2**31)]


def is_socket_path(host: str) -> bool:
    """Returns whether a host is a Unix socket. llama-server takes any *.sock name for one too."""
    return "/" in host or host.endswith(".sock")


class ServerConfig(Section):
    host: Annotated[str, Field(pattern=r"^\s*[^,\s]")] = "127.0.0.1"
    """The address to listen on, or several between commas. A path is a Unix socket."""
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    """The port to listen on; 0 takes a free one, which the log names."""
    api_key: Keys | None = None
    """Keys that clients must present, separated by commas. By default none is needed."""
    api_key_file: UserPath | None = None
    """A file of such keys, one a line, each with a name=NAME if you like. SIGHUP rereads it."""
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
    """A file that the log is added to, beside stderr. SIGHUP reopens it."""

    @property
    def hosts(self) -> list[str]:
        hosts = (host.strip() for host in self.host.split(","))
        return list(dict.fromkeys(host for host in hosts if host))

    def api_keys(self) -> list[str]:
        return list(self.named_keys())

    def named_keys(self) -> dict[str, str]:
        """Returns the name of each key that is given, in the file, or in systemd's credential."""
        names = {key.get_secret_value(): UNNAMED for key in self.api_key or ()}
        if self.api_key_file:
            from_file = read_keys(self.api_key_file)
            if not from_file:
                raise ConfigError(f"{self.api_key_file} holds no API key: put one on each line.")
            names |= from_file
        if path := credential("api-key"):
            names |= read_keys(path)
        return names
