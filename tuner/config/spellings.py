"""What a setting is called as a flag and as a variable, and what kind of value it takes."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from spectune.tuner.config.fields import Also


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"SPECTUNE_{name.upper()}"


def spellings(name: str, field: FieldInfo) -> list[str]:
    main = f"{flag(name)}/{flag('no_' + name)}" if is_switch(field) else flag(name)
    for marker in field.metadata:
        if isinstance(marker, Also):
            return [main, *marker.flags.split()]
    return [main]


def parts_of_type(annotation: Any) -> Iterator[Any]:
    """Yields a type, and every type that it is made of."""
    yield annotation
    for argument in get_args(annotation):
        yield from parts_of_type(argument)


def holds(field: FieldInfo, kind: type) -> bool:
    return any((get_origin(part) or part) is kind for part in parts_of_type(field.annotation))


def is_switch(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))
