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
    id: str = ""
    """The id that the model wrote, in a format that has one."""


@dataclass(frozen=True, slots=True)
class Arguments:
    text: str


Part = Thought | Content | Call | Arguments
