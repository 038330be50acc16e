"""Which of a repository's files are its model, head and projector, as llama-server chooses them."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from spectune.runtime.errors import ConfigError

_PART = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf$")
_HEADS = ("mtp", "dspark", "dflash", "eagle3")
"""A repository's head has one of these and a hyphen in its name. The first are preferred."""
_NOT_MODELS = re.compile("|".join(["mmproj", "imatrix", *(f"{kind}-" for kind in _HEADS)]))
_BITS = re.compile(r"[-.][A-Za-z]*(\d+)\w*\.gguf$")
_PREFERRED = ("Q4_K_M", "Q8_0")


def models_among(files: Sequence[str]) -> list[str]:
    """A repository of nothing but heads may be named as a draft, so those then count."""
    ggufs = [name for name in files if name.endswith(".gguf") and parts_of(name)[0] == name]
    return [name for name in ggufs if not _NOT_MODELS.search(PurePosixPath(name).name)] or ggufs


def choose_model(files: Sequence[str], quantisation: str, repo: str) -> str | None:
    """Returns the model's file, or its first part. Returns None if there is no GGUF at all."""
    models = models_among(files)
    for pattern in _name_patterns(quantisation):
        for name in models:
            if re.search(pattern, name, re.IGNORECASE):
                return name
    if models:
        raise ConfigError(f"{repo} has no {quantisation} file. It has: {', '.join(models)}.")
    return None


def _name_patterns(quantisation: str) -> list[str]:
    """Returns the patterns to try on a file's name, best first. An empty one matches any name."""
    tags = [quantisation] if quantisation else _PREFERRED
    patterns = [rf"(^|[-./]){re.escape(tag)}[-.]" for tag in tags]
    fallback = rf"(^|[-._/]){re.escape(quantisation)}[-./]" if quantisation else ""
    return [*patterns, fallback]


def choose_head(files: Sequence[str], quantisation: str, kinds: Sequence[str]) -> str | None:
    """Returns the file of a head of one of those kinds, or of any kind if none is given."""
    wanted_kinds = [kind if kind in _HEADS else "dflash" for kind in kinds]
    ggufs = sorted(name for name in files if name.endswith(".gguf"))
    preferred_tags = [f"-{quantisation}.", "-Q8_0."]
    for kind in wanted_kinds or _HEADS:
        heads = [name for name in ggufs if f"{kind}-" in PurePosixPath(name).name]
        if heads:
            return max(heads, key=lambda name: [tag in name.upper() for tag in preferred_tags])
    return None


def choose_projector(files: Sequence[str], model: str) -> str | None:
    """Returns the projector in the nearest folder above the model, with the nearest bits a weight.

    >>> files = ["mmproj-F32.gguf", "mmproj-F16.gguf", "other/mmproj-Q4_0.gguf"]
    >>> choose_projector(files, "model-Q4_0.gguf")
    'mmproj-F16.gguf'
    """
    folders = list(PurePosixPath(model).parents)
    projectors = [
        name
        for name in files
        if "mmproj" in name and name.endswith(".gguf") and PurePosixPath(name).parent in folders
    ]

    def distance(name: str) -> tuple[int, int]:
        return folders.index(PurePosixPath(name).parent), abs(_bits(name) - _bits(model))

    return min(projectors, key=distance, default=None)


def _bits(name: str) -> int:
    found = _BITS.search(_PART.sub(".gguf", name))
    return int(found[1]) if found else 0


def parts_of(name: str) -> list[str]:
    """Returns the names of all parts of the model that the file belongs to.

    >>> parts_of("m-00002-of-00002.gguf"), parts_of("m.gguf")
    (['m-00001-of-00002.gguf', 'm-00002-of-00002.gguf'], ['m.gguf'])
    """
    part = _PART.search(name)
    if not part:
        return [name]
    stem = name[: part.start()]
    count = max(1, int(part["count"]))
    return [f"{stem}-{number:05}-of-{part['count']}.gguf" for number in range(1, count + 1)]
