"""The parts of an assistant's answer, which arrive a piece at a time."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call begins. The `Arguments` that follow are its own."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    text: str


Part = Thought | Content | Call | Arguments


def unambiguous(text: str, markers: tuple[str, ...]) -> int:
    """How much of `text` is sure to be neither the start of a marker nor white space before one."""
    earliest = max(0, len(text) - max(map(len, markers)))
    starts = (
        at
        for at in range(earliest, len(text))
        if any(marker.startswith(text[at:]) for marker in markers)
    )
    return len(text[: next(starts, len(text))].rstrip())
