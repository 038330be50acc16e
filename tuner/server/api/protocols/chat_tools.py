"""The tools of a chat request, the choice among them, and the calls in its earlier turns."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from spectune.tuner.chat.conversation import Tool
from spectune.tuner.server.api.protocols.common.answer import Json
from spectune.tuner.server.api.protocols.common.custom_tools import InputGrammar, custom_tool
from spectune.tuner.server.api.protocols.common.shapes import Many, Shape


def _counted(arguments: Any, info: ValidationInfo) -> Any:
    """Counts the JSON within a call's arguments towards the body's limits, as it is parsed too."""
    if isinstance(arguments, str) and info.context:
        info.context.tally.count(arguments.encode())
    return arguments


ToolName = Annotated[str, Field(min_length=1, max_length=256)]


class Function(Shape):
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    defer_loading: bool | None = None


class InputFormat(Shape):
    grammar: InputGrammar = InputGrammar()


class Custom(Shape):
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()


class OfferedTool(Shape):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    defer_loading: bool = False

    @model_validator(mode="after")
    def _is_of_its_type(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a {self.type} tool needs the field {self.type}")
        return self

    def tool(self) -> Tool:
        if self.type == "custom" and (custom := self.custom):
            return custom_tool(custom.name, custom.description, custom.format.grammar)
        function = self.function
        assert function
        is_deferred = function.defer_loading
        if is_deferred is None:
            is_deferred = self.defer_loading
        return Tool(
            name=function.name,
            description=function.description,
            parameters=function.parameters,
            is_strict=function.strict,
            is_deferred=is_deferred,
        )


class Allowed(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[OfferedTool]


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Called(Shape):
    name: str
    arguments: Annotated[Any, BeforeValidator(_counted)] = {}


class PastCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called

    @model_validator(mode="before")
    @classmethod
    def _take_a_custom_call(cls, call: Any) -> Any:
        match call:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                function = {"name": name, "arguments": {"input": text}}
                return {"id": call.get("id"), "function": function}
        return call
