"""Short names for the contents of files, and for anything else."""

import hashlib
import re
from pathlib import Path

_FINGERPRINT_BYTES = 2**16
_FINGERPRINT_PLACES = 16


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def fingerprint(path: Path, places: int = _FINGERPRINT_PLACES) -> str:
    """Returns a hash of the file at so many places, since reading all of it can take minutes."""
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for place in range(places):
            file.seek(size * place // places)
            hashed.update(file.read(_FINGERPRINT_BYTES))
    # The first part of a split model can hold nothing but what its quantisations have in common.
    is_split = re.search(r"-00001-of-\d{5}\.gguf$", path.name)
    return hashed.hexdigest() + (path.name if is_split else "")
