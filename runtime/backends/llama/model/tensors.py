"""What is in a GGUF file, without loading it."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spectune.runtime.backends.llama.library import ggml
from spectune.runtime.errors import ConfigError

_POINTER = ctypes.c_void_p
_INDEX = ctypes.c_int64
_TEXT = 8  # gguf_type
_KEPT_HEADERS = 64


class _ReadParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


class Stored(NamedTuple):
    name: str
    type_name: str
    size: int
    path: Path
    offset: int


class _Header(NamedTuple):
    architecture: str | None = None
    tensors: tuple[Stored, ...] = ()


def check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigError(f"Could not read the model {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        raise ConfigError(
            f"{path} is not a GGUF file (it starts with {magic!r}). "
            "`spectune pull REPO` fetches or converts one."
        )


def tensor_bytes(path: Path) -> dict[str, int]:
    return {tensor.name: tensor.size for tensor in stored_tensors(path)}


def type_bytes(path: Path) -> Counter[str]:
    """Returns the size of the file's tensors by the name of their type, such as q8_0."""
    sizes = Counter[str]()
    for tensor in stored_tensors(path):
        sizes[tensor.type_name] += tensor.size
    return sizes


def stored_tensors(path: Path) -> Iterator[Stored]:
    """Yields the tensors of all parts. A damaged part adds none: loading it says what is wrong."""
    for part in parts_of(path):
        yield from _header(part).tensors


def architecture(path: Path) -> str | None:
    return _header(path).architecture


def _header(path: Path) -> _Header:
    """Parses a file's header once for each version of it, since that reads the whole vocabulary."""
    try:
        status = path.stat()
    except OSError:
        return _Header()
    return _parse(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=_KEPT_HEADERS)
def _parse(path: Path, _version: tuple[int, ...]) -> _Header:
    with _opened(path) as file:
        if not file:
            return _Header()
        return _Header(_read_architecture(file), tuple(_read_tensors(file, path)))


def _read_tensors(file: int, path: Path) -> Iterator[Stored]:
    get_name = ggml("gguf_get_tensor_name", ctypes.c_char_p, _POINTER, _INDEX)
    get_size = ggml("gguf_get_tensor_size", ctypes.c_size_t, _POINTER, _INDEX)
    get_offset = ggml("gguf_get_tensor_offset", ctypes.c_size_t, _POINTER, _INDEX)
    get_type = ggml("gguf_get_tensor_type", ctypes.c_int, _POINTER, _INDEX)
    get_type_name = ggml("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
    data_offset = ggml("gguf_get_data_offset", ctypes.c_size_t, _POINTER)(file)
    for index in range(ggml("gguf_get_n_tensors", _INDEX, _POINTER)(file)):
        yield Stored(
            name=get_name(file, index).decode(errors="replace"),
            type_name=get_type_name(get_type(file, index)).decode(),
            size=get_size(file, index),
            path=path,
            offset=data_offset + get_offset(file, index),
        )


def _read_architecture(file: int) -> str | None:
    key = ggml("gguf_find_key", _INDEX, _POINTER, ctypes.c_char_p)(file, b"general.architecture")
    if key < 0 or ggml("gguf_get_kv_type", ctypes.c_int, _POINTER, _INDEX)(file, key) != _TEXT:
        return None
    name: bytes = ggml("gguf_get_val_str", ctypes.c_char_p, _POINTER, _INDEX)(file, key)
    return name.decode(errors="replace")


def without_tensors(path: Path) -> bytes:
    """Returns a whole GGUF file that has only the metadata of this one, and so its vocabulary."""
    with _opened(path) as file:
        if not file:
            raise ConfigError(f"Could not read the metadata of {path}.")
        copy = ggml("gguf_init_empty", _POINTER)()
        try:
            ggml("gguf_set_kv", None, _POINTER, _POINTER)(copy, file)
            for key in b"split.no", b"split.count", b"split.tensors.count":
                ggml("gguf_remove_key", _INDEX, _POINTER, ctypes.c_char_p)(copy, key)
            data = ctypes.create_string_buffer(
                ggml("gguf_get_meta_size", ctypes.c_size_t, _POINTER)(copy)
            )
            ggml("gguf_get_meta_data", None, _POINTER, _POINTER)(copy, data)
            return data.raw
        finally:
            ggml("gguf_free", None, _POINTER)(copy)


@contextmanager
def _opened(path: Path) -> Iterator[int | None]:
    read = ggml("gguf_init_from_file", _POINTER, ctypes.c_char_p, _ReadParams)
    file = read(bytes(path), _ReadParams(no_alloc=True))
    try:
        yield file
    finally:
        ggml("gguf_free", None, _POINTER)(file)


def parts_of(path: Path) -> list[Path]:
    split = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)
    if not split:
        return [path]
    stem, total = split.groups()
    numbers = range(1, int(total) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{total}.gguf") for number in numbers]
