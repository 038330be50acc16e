"""JSON in and out. pydantic holds Python's lock for a whole call, so no call is given much."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.util.reading import Model, describe

MAX_VALUES = 500_000
MAX_CONTAINERS = 100_000
"""An object or a list takes several times the time and memory of a number."""

_SLICE_BYTES = 2**16
_SLICE_ITEMS = 128
_MAX_FAULT_CHARACTERS = 1000
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


class Tally:
    """Counts the values in a body's JSON, and in any JSON within its strings, before parsing."""

    def __init__(self, max_values: int) -> None:
        self.values = self.containers = 0
        self._max_values = max_values

    def count(self, data: bytes | bytearray) -> None:
        for outside in _outside_strings(data):
            containers = outside.count(b"[") + outside.count(b"{")
            self.containers += containers
            self.values += containers + outside.count(b",")
            if self.values > self._max_values:
                raise RequestError(f"The body's JSON has over {self._max_values} values.")
            if self.containers > MAX_CONTAINERS:
                raise RequestError(f"The body's JSON has over {MAX_CONTAINERS} objects and lists.")


def parsed(data: bytearray, shape: type[Model], max_values: int) -> Model:
    if data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
    tally = Tally(max_values)
    tally.count(data)
    try:
        return shape.model_validate_json(data, context=tally)
    except ValidationError as error:
        is_json = error.errors()[0]["type"] != "json_invalid"
        fault = describe(error)[-_MAX_FAULT_CHARACTERS:]
    if not is_json and (mended := _without_half_characters(data)):
        return parsed(mended, shape, max_values)
    raise RequestError(fault)


def json_pieces(value: Any) -> Iterator[bytes]:
    """A number too large for a float, which a model may write in a call, becomes null.

    A list's items are taken to be small, and a tuple's to be large.
    """
    if isinstance(value, dict) and 0 < len(value) <= _SLICE_ITEMS:
        for at, (key, each) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if at else b"{", to_json(key))
            yield from json_pieces(each)
        yield b"}"
    elif value and (isinstance(value, tuple) or (isinstance(value, list) and len(value) == 1)):
        for at, each in enumerate(checked(value)):
            yield from (b"," if at else b"[", *json_pieces(each))
        yield b"]"
    elif isinstance(value, list) and value:
        for at in checked(range(0, len(value), _SLICE_ITEMS)):
            items = to_json(value[at : at + _SLICE_ITEMS], inf_nan_mode="null")
            yield (b"," if at else b"[") + items[1:-1]
        yield b"]"
    else:
        yield to_json(value, inf_nan_mode="null")


def _without_half_characters(data: bytearray) -> bytearray | None:
    """JavaScript cuts a string in the middle of an emoji. Each such half becomes U+FFFD.

    Returns None if there is none.
    """
    # With each escaped backslash respelled, any backslash that is left begins an escape.
    mended, count = _HALF_CHARACTER.subn(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
    return bytearray(mended) if count else None


def _outside_strings(data: bytes | bytearray) -> Iterator[bytes]:
    is_inside, escape = False, b""
    for at in checked(range(0, len(data), _SLICE_BYTES)):
        piece = (escape + data[at : at + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        yield b"".join(parts[is_inside::2])
        is_inside ^= len(parts) % 2 == 0
