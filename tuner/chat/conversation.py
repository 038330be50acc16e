"""A chat request, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.chat.values import Continuation
from spectune.runtime.structured.grammar.source import Grammar, Schema

Message = Mapping[str, Any]
"""In OpenAI's shape. Content is text or parts, and a call's arguments are JSON or an object."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    is_strict: bool = False
    is_deferred: bool = False
    """The model is shown it only where a `tool_reference` part names it."""

    def for_template(self) -> dict[str, Any]:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
            "defer_loading": self.is_deferred,
        }
        return {"type": "function", "function": function}

    def schema(self) -> Schema:
        if self.is_strict and "object" not in str(self.parameters.get("type", "object")).lower():
            raise RequestError(f"The parameters of the tool {self.name!r} must be an object.")
        return Schema(self.parameters, self.is_strict)


@dataclass(frozen=True, slots=True)
class Conversation:
    """A field that is None takes its value from the daemon's flags or from the template."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    """The one tool that the answer must call, once."""
    parallel_calls: bool | None = None
    grammar: Grammar | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The variables that the template is given."""
    continues: Continuation | None = None
    """Whether a last message from the assistant is the start of the answer, or which part is."""
    splits_thinking: bool | None = None
    thinking_budget: int | None = None
    """The most tokens of one thought; -1 is no limit."""
    budget_message: str | None = None
    """The text that ends a thought that has spent its budget."""

    def callable(self) -> dict[str, Schema]:
        offered = () if self.tool_choice == "none" else self.tools
        tools = {tool.name: tool for tool in offered if self.named_tool in (None, tool.name)}
        if self.named_tool is not None and not tools:
            raise RequestError(f"tool_choice names {self.named_tool!r}, which is not in tools.")
        if self.tool_choice == "required" and not tools:
            raise RequestError("tool_choice requires a call, but there are no tools.")
        if tools and self.grammar and not isinstance(self.grammar, Schema):
            raise RequestError("grammar and tools cannot be used together.")
        return {name: tool.schema() for name, tool in tools.items()}

    def continuation(self, by_default: bool) -> Continuation:
        last = self.messages[-1]
        continues = by_default if self.continues is None else self.continues
        if not continues or last["role"] != "assistant":
            return False
        if last.get("tool_calls"):
            raise RequestError("The last message holds tool calls: add their results after it.")
        return continues

    def messages_to_render(self, is_continued: bool) -> Sequence[Message]:
        """Joins several assistant messages at the end into one: many templates refuse several."""
        if not is_continued or self.continues is not None:
            return self.messages
        ending = list(takewhile(_is_assistants_text, reversed(self.messages)))
        ending.reverse()
        if len(ending) < 2:
            return self.messages
        texts = [text_of(message) for message in ending]
        joined = {**ending[-1], "content": "\n\n".join(filter(None, texts))}
        thoughts = [
            message["reasoning_content"] for message in ending if message.get("reasoning_content")
        ]
        if thoughts:
            joined["reasoning_content"] = "\n\n".join(thoughts)
        return [*self.messages[: -len(ending)], joined]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n\n".join(part.get("text", "") for part in content)


def _is_assistants_text(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")
