"""The Responses API's kinds of tool. To the model, each is a plain function."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.conversation import Tool
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.common.custom_tools import InputGrammar, custom_tool
from spectune.tuner.server.api.protocols.common.shapes import Many, Name, Shape

SEARCH = "tool_search"
"""The type of the tool that loads deferred ones, and its name, as it has none of its own."""


@dataclass(frozen=True, slots=True)
class Callee:
    """Names a tool as its client knows it."""

    type: str
    name: str
    namespace: str = ""

    @property
    def flat_name(self) -> str:
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class OfferedTool(Shape):
    type: str
    name: Name = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    defer_loading: bool = False
    execution: str = "server"
    format: InputGrammar = InputGrammar()
    tools: Many["OfferedTool"] = []

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError(f"a {self.type} tool needs a name")
        return self

    def functions(self, shows_deferred: bool, namespace: str = "") -> Iterator[tuple[Callee, Tool]]:
        """Yields the tool's functions. A built-in tool has none, as only OpenAI can run it."""
        if self.defer_loading and not shows_deferred:
            return
        if self.type == "namespace":
            for member in checked(self.tools):
                yield from member.functions(shows_deferred, self.name)
        elif self.type == "custom":
            callee = Callee(self.type, self.name, namespace)
            yield callee, custom_tool(callee.flat_name, self.description, self.format)
        elif self.type == "function" or self.searches:
            name = SEARCH if self.searches else self.name
            callee = Callee(self.type, name, namespace)
            tool = Tool(callee.flat_name, self.description, self.parameters, is_strict=self.strict)
            yield callee, tool

    @property
    def searches(self) -> bool:
        return self.type == SEARCH and self.execution == "client"


def functions_of(offered: list[OfferedTool], loaded: Iterable[OfferedTool]) -> dict[Callee, Tool]:
    """Returns the functions that the model is shown.

    Deferred tools wait to be loaded, unless the model has no way to ask for them.
    """
    can_search = any(tool.searches for tool in offered)
    found: dict[Callee, Tool] = {}
    for tool in checked(offered):
        found.update(tool.functions(shows_deferred=not can_search))
    for tool in checked(loaded):
        found.update(tool.functions(shows_deferred=True))
    names: set[str] = set()
    for callee in found:
        if callee.flat_name in names:
            raise RequestError(f"Two tools would have the name {callee.flat_name!r}: rename one.")
        names.add(callee.flat_name)
    return found
