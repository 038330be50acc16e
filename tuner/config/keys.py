"""A file of API keys: one a line, with a name if you like.

sk-4f1c
sk-9be2  name=laptop    # A comment.
"""

import re
from pathlib import Path

from spectune.runtime.errors import ConfigError
from spectune.tuner.util.reading import read_text

KEY = re.compile(r"[ -~]+")
NOT_A_KEY = "a key must be printable ASCII, or clients cannot send it"
UNNAMED = "unnamed"

_COMMENT = re.compile(r"(^|\s)#.*")
_NAMING = re.compile(r"(?:^|[\s,;])name\s*[=:]", re.IGNORECASE)
_MAX_NAME_CHARACTERS = 64


def read_keys(path: Path) -> dict[str, str]:
    """Returns each key's name. No error quotes the file."""
    names: dict[str, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        entry = _COMMENT.sub("", line).strip()
        if not entry:
            continue
        try:
            key, name = _parse(entry)
            if names.setdefault(key, name) != name:
                raise ValueError("an earlier line has this key under another name")
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}.") from None
    if names.keys() & names.values():
        raise ConfigError(f"{path} has a key for a name, and names are logged. Choose another.")
    return names


def _parse(entry: str) -> tuple[str, str]:
    key, *naming = _NAMING.split(entry, maxsplit=1)
    name = UNNAMED
    if naming:
        key = key.rstrip(" \t,;")
        name = naming[0].strip().strip("\"'")
    if not key:
        raise ValueError("the key comes first, as in KEY name=laptop")
    if not KEY.fullmatch(key):
        raise ValueError(NOT_A_KEY)
    if not (name and name.isprintable() and len(name) <= _MAX_NAME_CHARACTERS):
        raise ValueError(f"a name has 1 to {_MAX_NAME_CHARACTERS} printable characters")
    return key, name
