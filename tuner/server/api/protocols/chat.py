"""OpenAI's `/v1/chat/completions`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Callable, Iterator
from dataclasses import replace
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
from spectune.tuner.chat.conversation import Conversation
from spectune.tuner.chat.parts import Arguments, Call, Content, Part, Thought
from spectune.tuner.config.chat import ReasoningFormat, ThinkingBudget
from spectune.tuner.server.api.protocols.chat_tools import AllowedTools, OfferedTool, PastCall
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, ToolCall, Writer
from spectune.tuner.server.api.protocols.common.bodies import Continuing
from spectune.tuner.server.api.protocols.common.content import (
    join_parts,
    refuse_unreadable,
)
from spectune.tuner.server.api.protocols.common.custom_tools import input_of
from spectune.tuner.server.api.protocols.common.shapes import Alternatives, Many, Shape
from spectune.tuner.server.api.protocols.common.turns import newest_from_user
from spectune.tuner.server.api.protocols.openai import OpenAiBody, OpenAiWriter, StreamOptions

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


class Message(Shape):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(_text_or_parts)] = None
    refusal: str | None = None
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
        return fields | {"content": self.content or self.refusal or ""}


class ChatBody(Continuing, OpenAiBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    tools: Many[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | OfferedTool | AllowedTools = "auto"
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
    _custom_tools: set[str] = set()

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
        budget = self.reasoning_budget_tokens
        if budget is None:
            budget = self.thinking_budget_tokens
        splits_thinking = None
        if self.reasoning_format:
            splits_thinking = self.reasoning_format != "none"
        variables = self.chat_template_kwargs | effort_variables(self.reasoning_effort)
        conversation = Conversation(
            messages=[message.for_template() for message in checked(self.messages)],
            tools=[offered.tool() for offered in self.tools],
            parallel_calls=self.parallel_tool_calls,
            grammar=self.answer_grammar(),
            variables=variables | {"add_generation_prompt": self.add_generation_prompt},
            continues=self.continue_final_message,
            splits_thinking=splits_thinking,
            thinking_budget=None if budget == -1 else budget,
            budget_message=self.reasoning_budget_message,
        )
        return self._with_tool_choice(conversation)

    def compose(self, composer: Composer, limit: int) -> Composition:
        return composer.compose(self.conversation(), limit)

    def writer(self, answer: Answer) -> Writer:
        return ChatWriter(answer, self.stream_options, self._custom_tools)

    def without_prompt(self) -> Self:
        copy = super().without_prompt()
        copy._custom_tools = {tool.tool().name for tool in self.tools if tool.type == "custom"}
        return copy

    def _with_tool_choice(self, conversation: Conversation) -> Conversation:
        choice = self.tool_choice
        if isinstance(choice, OfferedTool):
            return replace(conversation, tool_choice="required", named_tool=choice.tool().name)
        if isinstance(choice, AllowedTools):
            names = {allowed.tool().name for allowed in choice.allowed_tools.tools}
            tools = [tool for tool in conversation.tools if tool.name in names]
            return replace(conversation, tools=tools, tool_choice=choice.allowed_tools.mode)
        return replace(conversation, tool_choice=choice)


class ChatWriter(OpenAiWriter):
    ID_PREFIX = "chatcmpl-"
    WHOLE_KIND = "chat.completion"
    CHUNK_KIND = "chat.completion.chunk"

    def __init__(self, answer: Answer, options: StreamOptions, custom_tools: set[str]) -> None:
        super().__init__(answer, options)
        self._custom_tools = custom_tools
        self._has_begun = False
        self._held_call: int | None = None
        """A custom tool's call is sent once it is whole, since its input comes out of JSON."""

    def whole_choice(self) -> Json:
        answer = self.answer
        message: Json = {"role": "assistant", "content": answer.content}
        if answer.thought:
            message["reasoning_content"] = answer.thought
        if answer.calls:
            message["tool_calls"] = [self._call(call) for call in answer.calls]
        return {"message": message}

    def chunk_choices(self, parts: Iterator[Part]) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"delta": {"role": "assistant", "content": ""}}
        for part in parts:
            if not isinstance(part, Arguments):
                yield from self._release_call()
            if isinstance(part, Call) and part.name in self._custom_tools:
                self._held_call = len(self.answer.calls) - 1
            if self._held_call is None:
                yield {"delta": self._delta(part)}
        if self.answer.finish_reason:
            yield from self._release_call()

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
                return {"tool_calls": [{"index": len(calls) - 1, **self._call(calls[-1])}]}
            case Arguments(text):
                return {"tool_calls": [{"index": len(calls) - 1, "function": {"arguments": text}}]}

    def _release_call(self) -> Iterator[Json]:
        index = self._held_call
        self._held_call = None
        if index is not None:
            call = self._call(self.answer.calls[index])
            yield {"delta": {"tool_calls": [{"index": index, **call}]}}

    def _call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": input_of(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}


def effort_variables(effort: str) -> Json:
    return {"reasoning_effort": effort} if effort else {}
