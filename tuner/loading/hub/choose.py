"""Which of a repository's files are its model and its head. The model is llama-server's choice."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from spectune.runtime.errors import ConfigError

_PART = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf$")
_HEADS = ("mtp", "dspark", "dflash", "eagle3")
"""A repository's head has one of these and a hyphen in its name. The first are preferred."""
_NOT_MODELS = re.compile("|".join(["mmproj", "imatrix", *(f"{kind}-" for kind in _HEADS)]))
_PREFERRED = ("Q4_K_M", "Q8_0")


def choose_model(files: Sequence[str], quantisation: str, repo: str) -> str | None:
    """The file, or the first part of it. None where there is no GGUF at all."""
    whole = [name for name in files if name.endswith(".gguf") and parts_of(name)[0] == name]
    # A repository of nothing but heads may be named as a draft.
    models = [each for each in whole if not _NOT_MODELS.search(PurePosixPath(each).name)] or whole
    tags = [quantisation] if quantisation else _PREFERRED
    patterns = [rf"(^|[-./]){re.escape(tag)}[-.]" for tag in tags]
    patterns.append(rf"(^|[-._/]){re.escape(quantisation)}[-./]" if quantisation else "")
    for pattern in patterns:
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return found[0]
    if models:
        raise ConfigError(f"{repo} has no {quantisation} file. It has: {', '.join(models)}.")
    return None


def choose_head(files: Sequence[str], quantisation: str, kinds: Sequence[str]) -> str | None:
    """Of one of those kinds, or with none of any kind."""
    for kind in [each if each in _HEADS else "dflash" for each in kinds] or _HEADS:
        ggufs = sorted(name for name in files if name.endswith(".gguf"))
        if names := [name for name in ggufs if f"{kind}-" in PurePosixPath(name).name]:
            tags = [f"-{each}." for each in (quantisation, "Q8_0")]
            return max(names, key=lambda name: [tag in name.upper() for tag in tags])
    return None


def parts_of(name: str) -> list[str]:
    """
    >>> parts_of("m-00002-of-00002.gguf"), parts_of("m.gguf")
    (['m-00001-of-00002.gguf', 'm-00002-of-00002.gguf'], ['m.gguf'])
    """
    if not (part := _PART.search(name)):
        return [name]
    stem, count = name[: part.start()], max(1, int(part["count"]))
    return [f"{stem}-{number:05}-of-{part['count']}.gguf" for number in range(1, count + 1)]
