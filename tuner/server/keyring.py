"""The keys that are valid now. A reload replaces them all at once."""

import hashlib
import hmac

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import ServerConfig


class Keyring:
    def __init__(self, config: ServerConfig) -> None:
        self._piped: dict[str, str] = {}
        """The keys of a file that is a pipe, which can be read only once."""
        if config.api_key_file and config.api_key_file.is_fifo():
            self._piped = ServerConfig(api_key_file=config.api_key_file).named_keys()
        self._names = self._read(config)
        if config.protect_metrics and not self._names:
            raise ConfigError("--protect-metrics needs a key: give --api-key or --api-key-file.")

    def __len__(self) -> int:
        return len(self._names)

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def name_of(self, key: str) -> str | None:
        """Compares digests, all of one length, with every key's, so the time tells nothing."""
        digest = _digest(key)
        found = [name for known, name in self._names.items() if hmac.compare_digest(digest, known)]
        return found[0] if found else None

    def reload(self, config: ServerConfig) -> None:
        names = self._read(config)
        if self._names and not names:
            raise ConfigError("No key is left. Opening the daemon to all takes a restart.")
        self._names = names

    def _read(self, config: ServerConfig) -> dict[bytes, str]:
        if self._piped:
            config = config.model_copy(update={"api_key_file": None})
        names = config.named_keys() | self._piped
        return {_digest(key): name for key, name in names.items()}


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
