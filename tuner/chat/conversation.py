"""A chat request, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.source import Grammar, Schema

Message = Mapping[str, Any]
"""As templates take it: OpenAI's shape, with text for content and an object for arguments."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    is_strict: bool = False
    is_deferred: bool = False
    """The model is shown it only where a `tool_reference` part names it."""

    def for_template(self) -> dict[str, Any]:
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": described | {"parameters": self.parameters}}

    def schema(self) -> Schema:
        if self.parameters.get("type", "object") != "object":
            raise RequestError(f"The parameters of the tool {self.name!r} must be an object.")
        return Schema({**(self.parameters or {"properties": {}}), "type": "object"}, self.is_strict)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    """The one tool that the answer must call, once."""
    parallel_calls: bool = True
    grammar: Grammar | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""
    continues: bool = True
    """Whether a last message from the assistant is the start of the answer."""
    splits_thinking: bool | None = None
    """By default, as --reasoning-format says."""
    thinking_budget: int | None = None
    """The most tokens of thought; -1 is no limit. By default, as --reasoning-budget says."""

    @property
    def offered(self) -> Sequence[Tool]:
        """With no call allowed the model is shown no tools, or it would write calls as text."""
        return () if self.tool_choice == "none" else self.tools

    def callable(self) -> dict[str, Schema]:
        tools = {each.name: each for each in self.offered if self.named_tool in (None, each.name)}
        if self.named_tool is not None and not tools:
            raise RequestError(f"tool_choice names {self.named_tool!r}, which is not in tools.")
        if self.tool_choice == "required" and not tools:
            raise RequestError("tool_choice requires a call, but there are no tools.")
        return {name: tool.schema() for name, tool in tools.items()}

    def split(self) -> tuple[Sequence[Message], Message | None]:
        """The finished messages, and the one to continue."""
        *earlier, last = self.messages
        if not self.continues or last["role"] != "assistant":
            return self.messages, None
        if earlier and earlier[-1]["role"] == "assistant":
            raise RequestError("The messages end with two from the assistant: join them.")
        if last.get("tool_calls"):
            raise RequestError("The last message holds tool calls: add their results after it.")
        return earlier, last
