"""JSON in and out. pydantic holds the GIL for a whole call, so no call is given much."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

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
_MAX_ERROR_CHARACTERS = 1000
_HIGH = rb"[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
"""Matches the escape of a high surrogate with no low one after it, or the other way round."""


class Tally:
    """Counts the values in a body's JSON, and in any JSON within its strings, before parsing."""

    def __init__(self, max_values: int) -> None:
        self.values = 0
        self.containers = 0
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


class Context(NamedTuple):
    """What a body's validators are told."""

    tally: Tally
    reads_images: bool


def parse_body(
    data: bytearray, shape: type[Model], max_values: int, reads_images: bool = False
) -> Model:
    if data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
    tally = Tally(max_values)
    tally.count(data)
    try:
        return shape.model_validate_json(data, context=Context(tally, reads_images))
    except ValidationError as error:
        is_json = error.errors()[0]["type"] != "json_invalid"
        message = describe(error)[-_MAX_ERROR_CHARACTERS:]
    if not is_json:
        repaired = _replace_lone_surrogates(data)
        if repaired:
            return parse_body(repaired, shape, max_values, reads_images)
    raise RequestError(message)


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yields the value's JSON in pieces. A list's items are taken to be small, and a tuple's large.

    A number too large for a float, which a model may write in a call, becomes null.
    """
    is_list = isinstance(value, list)
    if isinstance(value, dict) and 0 < len(value) <= _SLICE_ITEMS:
        opening = b"{"
        for key, item in value.items():
            yield b"%b%b:" % (opening, to_json(key))
            yield from json_pieces(item)
            opening = b","
        yield b"}"
    elif value and (isinstance(value, tuple) or (is_list and len(value) == 1)):
        opening = b"["
        for item in checked(value):
            yield opening
            yield from json_pieces(item)
            opening = b","
        yield b"]"
    elif is_list and value:
        opening = b"["
        for start in checked(range(0, len(value), _SLICE_ITEMS)):
            items = to_json(value[start : start + _SLICE_ITEMS], inf_nan_mode="null")
            yield opening + items[1:-1]
            opening = b","
        yield b"]"
    else:
        yield to_json(value, inf_nan_mode="null")


def _replace_lone_surrogates(data: bytearray) -> bytearray | None:
    """Returns the JSON with U+FFFD for each lone surrogate, or None if it has none.

    JavaScript leaves one when it cuts a string in the middle of an emoji.
    """
    # With each escaped backslash respelled, any backslash that is left begins an escape.
    repaired, count = _LONE_SURROGATE.subn(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
    return bytearray(repaired) if count else None


def _outside_strings(data: bytes | bytearray) -> Iterator[bytes]:
    """Yields the bytes of the JSON that are in no string, a slice at a time."""
    is_in_string = False
    open_escape = b""
    for start in checked(range(0, len(data), _SLICE_BYTES)):
        piece = open_escape + data[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        first_outside = 1 if is_in_string else 0
        yield b"".join(parts[first_outside::2])
        quotes = len(parts) - 1
        if quotes % 2:
            is_in_string = not is_in_string
