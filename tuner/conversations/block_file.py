"""A block's file: its bytes, and then a trailer with the format's version and a checksum."""

import os
import struct
import zlib
from pathlib import Path

_VERSION = 1
_TRAILER = struct.Struct("<II")


def size_of(data: bytearray) -> int:
    return len(data) + _TRAILER.size


def write(path: Path, name: str, data: bytearray) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.write(_trailer(name, data))


def read(path: Path, name: str) -> bytearray:
    with path.open("rb") as file:
        data = bytearray(max(0, os.fstat(file.fileno()).st_size - _TRAILER.size))
        file.readinto(data)
        if file.read() != _trailer(name, data):
            raise ValueError("its checksum is wrong")
    return data


def _trailer(name: str, data: bytearray) -> bytes:
    """The checksum covers the name too, so that no file can pass for another."""
    return _TRAILER.pack(_VERSION, zlib.crc32(data, zlib.crc32(name.encode())))
