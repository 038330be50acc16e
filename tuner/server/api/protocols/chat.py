"""OpenAI's `/v1/chat/completions`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.chat.parts import Arguments, Call, Content, Part, Thought
from spectune.tuner.config.chat import ReasoningFormat, ThinkingBudget
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, ToolCall, Writer
from spectune.tuner.server.api.protocols.common.bodies import Continuing
from spectune.tuner.server.api.protocols.common.content import (
    join_parts,
    refuse_unreadable,
)
from spectune.tuner.server.api.protocols.common.shapes import Alternatives, Many, Shape
from spectune.tuner.server.api.protocols.common.turns import newest_from_user
from spectune.tuner.server.api.protocols.openai import OpenAiBody, OpenAiWriter

_DEFAULT_ALTERNATIVES = 20
"""This is llama-server's number for `logprobs` without `top_logprobs`."""


def _text_or_parts(content: Any) -> Any:
    """Keeps a list of parts as a list, since some templates take the parts one by one."""
    if isinstance(content, list):
        return [_part(part) for part in checked(content)]
    if not isinstance(content, str):
        raise ValueError("content must be a string or a list of parts")
    return content


def _part(part: Any) -> Json:
    is_reference = isinstance(part, dict) and part.get("type") == "tool_reference"
    if is_reference and isinstance(part.get("name"), str):
        return {"type": "tool_reference", "name": part["name"]}
    return {"type": "text", "text": join_parts([part])}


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


class OfferedTool(Shape):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool = False

    def tool(self) -> Tool:
        function = self.function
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


class Called(Shape):
    name: str
    arguments: Annotated[Any, BeforeValidator(_counted)] = {}


class PastCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Shape):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(_text_or_parts)] = None
    reasoning_content: str | None = None
    tool_calls: Many[PastCall] = []

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> Json:
        # Some templates take a message for a call if it has the key at all.
        excluded = None if self.tool_calls else {"tool_calls"}
        fields = self.model_dump(exclude_none=True, exclude=excluded)
        return fields | {"content": self.content or ""}


class ChatBody(Continuing, OpenAiBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    tools: Many[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | OfferedTool = "auto"
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    reasoning_effort: str = ""
    reasoning_format: ReasoningFormat | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    reasoning_budget_tokens: ThinkingBudget | None = None
    thinking_budget_tokens: ThinkingBudget | None = None
    reasoning_budget_message: str | None = None

    @field_validator("messages", mode="wrap")
    @classmethod
    def _newest_is_readable(
        cls, messages: Any, validate: Callable[[Any], Any], info: ValidationInfo
    ) -> Any:
        validated = validate(messages)
        refuse_unreadable(newest_from_user(messages), info)
        return validated

    @model_validator(mode="after")
    def _asks_for_logprobs_first(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def alternatives(self) -> int | None:
        if not self.logprobs:
            return super().alternatives()
        return _DEFAULT_ALTERNATIVES if self.top_logprobs is None else self.top_logprobs

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        budget = self.reasoning_budget_tokens
        if budget is None:
            budget = self.thinking_budget_tokens
        splits_thinking = None
        if self.reasoning_format:
            splits_thinking = self.reasoning_format != "none"
        variables = self.chat_template_kwargs | effort_variables(self.reasoning_effort)
        return Conversation(
            messages=[message.for_template() for message in checked(self.messages)],
            tools=[offered.tool() for offered in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            grammar=self.answer_grammar(),
            variables=variables | {"add_generation_prompt": self.add_generation_prompt},
            continues=self.continue_final_message,
            splits_thinking=splits_thinking,
            thinking_budget=None if budget == -1 else budget,
            budget_message=self.reasoning_budget_message,
        )

    def compose(self, composer: Composer, limit: int) -> Composition:
        return composer.compose(self.conversation(), limit)

    def writer(self, answer: Answer) -> Writer:
        return ChatWriter(answer, self.stream_options)


class ChatWriter(OpenAiWriter):
    ID_PREFIX = "chatcmpl-"
    WHOLE_KIND = "chat.completion"
    CHUNK_KIND = "chat.completion.chunk"
    _has_begun = False

    def whole_choice(self) -> Json:
        answer = self.answer
        message: Json = {"role": "assistant", "content": answer.content}
        if answer.thought:
            message["reasoning_content"] = answer.thought
        if answer.calls:
            message["tool_calls"] = [_call(call) for call in answer.calls]
        return {"message": message}

    def chunk_choices(self, parts: Iterator[Part]) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"delta": {"role": "assistant", "content": ""}}
        for part in parts:
            yield {"delta": self._delta(part)}

    def empty_choice(self) -> Json:
        return {"delta": {}}

    def _delta(self, part: Part) -> Json:
        calls = self.answer.calls
        match part:
            case Thought(text):
                return {"reasoning_content": text}
            case Content(text):
                return {"content": text}
            case Call():
                return {"tool_calls": [{"index": len(calls) - 1, **_call(calls[-1])}]}
            case Arguments(text):
                return {"tool_calls": [{"index": len(calls) - 1, "function": {"arguments": text}}]}


def effort_variables(effort: str) -> Json:
    return {"reasoning_effort": effort} if effort else {}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
