"""Which file a model was loaded from. Its path alone may name another by now."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from spectune.runtime.backends.llama.model.tensors import parts_of
from spectune.tuner.loading.fingerprint import digest, fingerprint

_PLACES = 256


class ModelFile(NamedTuple):
    name: str
    real_path: str
    """Its links are followed. In the Hugging Face cache, it then ends in the file's SHA-256."""
    bytes: int
    modified: str
    fingerprint: str

    @classmethod
    def of(cls, path: Path) -> Self:
        parts = parts_of(path)
        modified = max(part.stat().st_mtime for part in parts)
        return cls(
            name=_printable(path.name),
            real_path=_printable(str(path.resolve())),
            bytes=sum(part.stat().st_size for part in parts),
            modified=datetime.fromtimestamp(modified, UTC).isoformat(timespec="seconds"),
            fingerprint=digest(*(fingerprint(part, _PLACES) for part in parts)),
        )


def _printable(path: str) -> str:
    return path.encode(errors="replace").decode()
