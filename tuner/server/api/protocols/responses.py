"""The body of OpenAI's `/v1/responses`. It holds the whole conversation, or refers to its items."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.conversation import Conversation
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols.chat import Called, effort_variables
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import AgentBody, ResponseFormat
from spectune.tuner.server.api.protocols.common.content import refuse_unreadable, unreadable_type
from spectune.tuner.server.api.protocols.common.shapes import Many, Name, Shape, Text
from spectune.tuner.server.api.protocols.common.turns import newest_from_user, past_call, turns
from spectune.tuner.server.api.protocols.responses_events import ResponseWriter
from spectune.tuner.server.api.protocols.responses_tools import (
    SEARCH,
    Callee,
    OfferedTool,
    functions_of,
)

_CALLS = {"function_call": "function", "custom_tool_call": "custom", "tool_search_call": SEARCH}
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_OTHERS = ("message", "reasoning", "additional_tools", "mcp_list_tools", "item_reference")


class Item(Called):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text | None = None
    summary: Text = ""
    call_id: str = ""
    name: Name = ""
    namespace: Name = ""
    input: str = ""
    output: Text = ""
    tools: Many[OfferedTool] = []

    @model_validator(mode="before")
    @classmethod
    def _empty_a_built_in_call(cls, item: Any) -> Any:
        """Such a tool is dropped, and so is what it did. Their fields have other types."""
        if isinstance(item, dict) and {name for name in item if item[name] is not None} == {"id"}:
            return item | {"type": "item_reference"}  # Its type may be left out.
        kind = str(item.get("type")) if isinstance(item, dict) else ""
        is_built_in = kind.endswith(("_call", "_call_output")) and kind not in (*_CALLS, *_OUTPUTS)
        return {"type": "mcp_list_tools"} if is_built_in or kind == "mcp_list_tools" else item

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type not in (*_CALLS, *_OUTPUTS, *_OTHERS):
            raise ValueError(f"items of type {self.type[:40]!r} are not supported")
        if self.type == "message" and (self.role is None or self.content is None):
            raise ValueError("a message needs a role and content")
        if self.type in _CALLS and not self.name and _CALLS[self.type] != SEARCH:
            raise ValueError(f"a {self.type} needs a name")
        return self

    def for_template(self) -> Iterator[Json]:
        if self.type == "message":
            role = "system" if self.role == "developer" else self.role
            yield {"role": role, "content": self.content}
        elif self.type == "reasoning" and (thought := self.content or self.summary):
            yield {"role": "assistant", "reasoning_content": thought}
        elif kind := _CALLS.get(self.type):
            name = Callee(kind, self.name or SEARCH, self.namespace).flat_name
            arguments = {"input": self.input} if kind == "custom" else self.arguments
            yield {"role": "assistant", "tool_calls": [past_call(self.call_id, name, arguments)]}
        elif self.type in _OUTPUTS:
            names = ", ".join(each.flat_name for each in functions_of([], self.tools))
            found = f"Loaded tools: {names or 'none'}." if self.type.startswith(SEARCH) else ""
            yield {"role": "tool", "tool_call_id": self.call_id, "content": self.output or found}


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Named(Shape):
    type: str
    name: Name = ""
    namespace: Name = ""

    @property
    def flat_name(self) -> str:
        return Callee(self.type, self.name or self.type, self.namespace).flat_name


class ToolChoice(Named):
    """One tool, or those that are allowed."""

    mode: Literal["auto", "none", "required"] = "required"
    tools: Many[Named] = []


def _choice(value: Any) -> Any:
    return {"type": "mode", "mode": value} if isinstance(value, str) else value


class Reasoning(Shape):
    effort: str = ""


class TextOptions(Shape):
    format: ResponseFormat = ResponseFormat()


class ResponsesBody(AgentBody):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = AgentBody.UNSUPPORTED | {
        "previous_response_id": [""],
        "conversation": [],
        "prompt": [],
        "background": [False],
        "top_logprobs": [0],
    }
    FOR_WRITERS: ClassVar[set[str]] = AgentBody.FOR_WRITERS | {"parallel_tool_calls"}

    input: Annotated[Many[Item], Field(min_length=1), BeforeValidator(_items)]
    instructions: str = ""
    tools: Many[OfferedTool] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_choice)] = ToolChoice(
        type="mode", mode="auto"
    )
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    store: bool = True
    _callees: dict[str, Callee] = {}
    _recent: OwnItems | None = None

    @field_validator("input", mode="wrap")
    @classmethod
    def _newest_is_readable(cls, items: Any, validate: Callable[[Any], Any]) -> Any:
        validated = validate(items)
        if isinstance(items, list):
            refuse_unreadable(unreadable_type(newest_from_user(items)))
        return validated

    def recall(self, recent: OwnItems) -> None:
        self._recent = recent if self.store else None
        referred = [each.id for each in self.input if each.type == "item_reference"]
        found = iter(recent.find(referred))
        self.input = [
            Item.model_validate(next(found)) if each.type == "item_reference" else each
            for each in checked(self.input)
        ]

    def answer_schema(self) -> Schema | None:
        return self.text.format.as_schema(self.json_schema) or super().answer_schema()

    def compose(self, composer: Composer, limit: int) -> Composition:
        functions = functions_of(self.tools, (t for item in self.input for t in item.tools))
        self._callees = {each.flat_name: each for each in functions}
        choice, tools = self.tool_choice, list(functions.values())
        if choice.type == "allowed_tools":
            allowed = {each.flat_name for each in choice.tools}
            tools = [each for each in tools if each.name in allowed]
        messages = [m for each in checked(self.input) for m in each.for_template()]
        conversation = Conversation(
            messages=turns([{"role": "system", "content": self.instructions}, *messages]),
            tools=tools,
            tool_choice=choice.mode,
            named_tool=None if choice.type in ("mode", "allowed_tools") else choice.flat_name,
            parallel_calls=self.parallel_tool_calls,
            grammar=self.answer_grammar(),
            variables=self.chat_template_kwargs | effort_variables(self.reasoning.effort),
            continues=False,
            thinking_budget=self.thinking_budget(),
        )
        return composer.compose(conversation, limit)

    def brief(self) -> Self:
        brief = super().brief()
        brief._callees = self._callees
        brief._recent = self._recent
        brief.tool_choice = ToolChoice(type="mode", mode=self.tool_choice.mode)
        return brief

    def writer(self, answer: Answer) -> Writer:
        asked = {"parallel_tool_calls": self.parallel_tool_calls is not False}
        asked_for = asked | {"tool_choice": self.tool_choice.mode}
        return ResponseWriter(answer, self._callees, asked_for, self._recent)
