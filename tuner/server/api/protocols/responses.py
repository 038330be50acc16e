"""The body of OpenAI's `/v1/responses`. It holds the whole conversation, or refers to its items."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from spectune.runtime.errors import ContextOverflowError
from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.conversation import Conversation
from spectune.tuner.chat.images import PLACEHOLDER
from spectune.tuner.chat.truncation import truncated
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols.chat import effort_variables
from spectune.tuner.server.api.protocols.chat_tools import Called
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import AgentBody, ResponseFormat
from spectune.tuner.server.api.protocols.common.content import refuse_unreadable
from spectune.tuner.server.api.protocols.common.shapes import Alternatives, Many, Name, Shape, Text
from spectune.tuner.server.api.protocols.common.turns import newest_from_user, past_call, turns
from spectune.tuner.server.api.protocols.responses_events import ResponseWriter, overflow_events
from spectune.tuner.server.api.protocols.responses_tools import (
    SEARCH,
    Callee,
    OfferedTool,
    functions_of,
)

_CALLS = {"function_call": "function", "custom_tool_call": "custom", "tool_search_call": SEARCH}
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_OTHERS = ("message", "reasoning", "additional_tools", "item_reference")
_REFUSED = ("configuration_update", "compaction_trigger")
"""These ask for something, where other unknown items only record what OpenAI's servers did."""
_DROPPED = "dropped"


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
    def _take_other_types(cls, item: Any) -> Any:
        """Drops what a built-in tool did, as the tool is dropped. Its fields have other types."""
        if not isinstance(item, dict):
            return item
        given_fields = {name for name, value in item.items() if value is not None}
        if given_fields == {"id"}:
            return item | {"type": "item_reference"}  # Its type may be left out.
        match item:
            case {"type": "compaction"}:  # Only OpenAI can read the summary in it.
                return {"role": "user", "content": PLACEHOLDER}
            case {"type": "current_time_reminder", "current_time": str(time)}:
                return {"role": "system", "content": f"The time is now {time}."}
            case {"type": str(kind)} if kind not in (*_CALLS, *_OUTPUTS, *_OTHERS, *_REFUSED):
                return item if "role" in given_fields else {"type": _DROPPED}
        return item

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type not in (*_CALLS, *_OUTPUTS, *_OTHERS, _DROPPED):
            raise ValueError(f"items of type {self.type[:40]!r} are not supported")
        if self.type == "message" and (self.role is None or self.content is None):
            raise ValueError("a message needs a role and content")
        if self.type in _CALLS and not self.name and _CALLS[self.type] != SEARCH:
            raise ValueError(f"a {self.type} needs a name")
        return self

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    def for_template(self) -> Iterator[Json]:
        if self.type == "message":
            role = "system" if self.role == "developer" else self.role
            yield {"role": role, "content": self.content}
        elif self.type == "reasoning":
            thought = self.content or self.summary
            if thought:
                yield {"role": "assistant", "reasoning_content": thought}
        elif self.type in _CALLS:
            yield {"role": "assistant", "tool_calls": [self._past_call()]}
        elif self.type in _OUTPUTS:
            yield {"role": "tool", "tool_call_id": self.call_id, "content": self._output_text()}

    def _past_call(self) -> Json:
        tool_type = _CALLS[self.type]
        callee = Callee(tool_type, self.name or SEARCH, self.namespace)
        arguments = {"input": self.input} if tool_type == "custom" else self.arguments
        return past_call(self.call_id, callee.flat_name, arguments)

    def _output_text(self) -> str:
        """Returns the tool's output. A search that has none lists the tools that it loaded."""
        loaded = functions_of([], self.tools)  # This also refuses two tools with one name.
        if self.output or not self.type.startswith(SEARCH):
            return self.output
        names = ", ".join(callee.flat_name for callee in loaded)
        return f"Loaded tools: {names or 'none'}."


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
    """Names one tool, or lists those that are allowed."""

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
    include: Many[str] = []
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    _callees: dict[str, Callee] = {}
    _recent: OwnItems | None = None

    @field_validator("input", mode="wrap")
    @classmethod
    def _newest_is_readable(
        cls, items: Any, validate: Callable[[Any], Any], info: ValidationInfo
    ) -> Any:
        validated = validate(items)
        if isinstance(items, list):
            refuse_unreadable(newest_from_user(items), info)
        return validated

    def recall(self, recent: OwnItems) -> None:
        self._recent = recent if self.store else None
        referred_ids = [item.id for item in self.input if item.type == "item_reference"]
        found = iter(recent.find(referred_ids))
        self.input = [
            Item.model_validate(next(found)) if item.type == "item_reference" else item
            for item in checked(self.input)
        ]

    def answer_schema(self) -> Schema | None:
        return self.text.format.as_schema(self.json_schema) or super().answer_schema()

    def alternatives(self) -> int | None:
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            return self.top_logprobs
        return super().alternatives()

    def compose(self, composer: Composer, limit: int) -> Composition:
        if self.truncation == "disabled":
            return self._compose(self.input, composer, limit)
        starts = [index for index, item in enumerate(self.input) if item.role == "user"]

        def from_turn(start: int) -> Composition:
            instructions = [item for item in self.input[:start] if item.is_instruction]
            return self._compose(instructions + self.input[start:], composer, limit)

        return truncated(from_turn, [0, *starts[1:]], composer.context_size, self.max_output_tokens)

    def _compose(self, items: list[Item], composer: Composer, limit: int) -> Composition:
        loaded_tools = (tool for item in self.input for tool in item.tools)
        functions = functions_of(self.tools, loaded_tools)
        self._callees = {callee.flat_name: callee for callee in functions}
        tools = list(functions.values())
        choice = self.tool_choice
        if choice.type == "allowed_tools":
            allowed_names = {named.flat_name for named in choice.tools}
            tools = [tool for tool in tools if tool.name in allowed_names]

        messages: list[Json] = [{"role": "system", "content": self.instructions}]
        for item in checked(items):
            messages += item.for_template()
        conversation = Conversation(
            messages=turns(messages),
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

    def without_prompt(self) -> Self:
        copy = super().without_prompt()
        copy._callees = self._callees
        copy._recent = self._recent
        copy.tool_choice = ToolChoice(type="mode", mode=self.tool_choice.mode)
        return copy

    def overflow_events(self, error: ContextOverflowError) -> str | None:
        return overflow_events(error) if self.stream else None

    def writer(self, answer: Answer) -> Writer:
        echoed = {
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.tool_choice.mode,
        }
        return ResponseWriter(answer, callees=self._callees, echoed=echoed, recent=self._recent)
