"""The texts in a file of JSON records: one on each line, or the items of an array."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import ijson

from spectune.runtime.errors import ConfigError

_LISTED_FIELDS = 12
_SNIFFED_CHARACTERS = 8000


def json_texts(file: io.TextIOWrapper, path: Path, fields: tuple[str, ...]) -> Iterator[str]:
    record = None
    has_records = False
    has_text = False
    for record in _records(file, path):
        try:
            texts = list(_strings(record, fields, is_wanted=isinstance(record, str)))
        except RecursionError:
            raise ConfigError(f"{path} has a record that is nested too deeply.") from None
        has_records = True
        if texts:
            has_text = True
        yield from texts
    if has_records and not has_text:
        found = list(record)[:_LISTED_FIELDS] if isinstance(record, dict) else []
        hint = f": its last record has {', '.join(map(repr, found))}" if found else ""
        raise ConfigError(
            f"{path} has no text in a field named {' or '.join(fields)}. "
            f"Name one with --field{hint}."
        )


def _records(file: io.TextIOWrapper, path: Path) -> Iterator[object]:
    """In a .jsonl file, a line that is a whole array is one record, such as a chat."""
    start = file.read(_SNIFFED_CHARACTERS).lstrip()
    file.seek(0)
    is_array = start.startswith("[") and path.suffix.lower() == ".json"
    if is_array or start.partition("\n")[0].strip() in ("[", "[{"):
        return _array_items(file, path)
    return _line_records(file, path)


def _line_records(lines: Iterable[str], path: Path) -> Iterator[object]:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        try:
            # Files that were joined end to end keep each one's byte order mark.
            yield json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
            raise ConfigError(
                f"{path}, line {number} is not JSON ({reason}). Each line must hold one whole "
                "record, as `jq -c` writes them, unless the file is one array."
            ) from error


def _array_items(file: io.TextIOWrapper, path: Path) -> Iterator[object]:
    """Holds one item in memory at a time. ijson's `items` would take the square of the depth."""
    as_bytes = SimpleNamespace(read=lambda size: file.read(size).encode())
    events = ijson.basic_parse(as_bytes, multiple_values=True)
    items = 0
    is_in_array = False
    try:
        for event, value in events:
            if event == ("end_array" if is_in_array else "start_array"):
                is_in_array = not is_in_array
                continue
            yield _built(chain([(event, value)], events))
            items += 1
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{path} is not JSON after its record {items} ({reason}).") from error


def _built(events: Iterable[tuple[str, object]]) -> object:
    """Returns the value that the events begin with, and reads no further."""
    builder = ijson.ObjectBuilder()
    depth = 0
    for event, value in events:
        builder.event(event, value)
        depth += event.startswith("start_") - event.startswith("end_")
        if not depth:
            break
    return builder.value


def _strings(value: object, fields: tuple[str, ...], is_wanted: bool) -> Iterator[str]:
    """Yields the strings under `fields` at any depth, such as a chat's messages and their parts."""
    if isinstance(value, str) and is_wanted:
        yield value.replace("\r\n", "\n")
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, fields, is_wanted)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, fields, name in fields)
