"""The body of Anthropic's `/v1/messages`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from spectune.runtime.checkpoints import checked
from spectune.runtime.grammar.source import Schema
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.server.api.answer import Answer, Json, Writer
from spectune.tuner.server.api.bodies import Continuing, schema_of
from spectune.tuner.server.api.dialects.anthropic_events import MessageWriter
from spectune.tuner.server.api.dialects.chat import Text, ToolName, effort_variables
from spectune.tuner.server.api.shapes import Many, Shape, Stops

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code begins its system prompt with this line, and changes it with every request. It says
nothing to a model, and would leave no prefix to reuse."""
_BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Text = ""

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.type not in _BLOCK_TYPES:
            raise ValueError(f"blocks of type {self.type[:40]!r} are not supported")
        return self


Blocks = Annotated[Many[Block], BeforeValidator(_blocks)]


class Message(Shape):
    role: Literal["system", "user", "assistant"]
    content: Blocks

    def for_template(self) -> Iterator[Json]:
        """Each tool result is a message of its own, ahead of any text beside it."""
        results = self._of("tool_result")
        for each in results:
            yield {"role": "tool", "tool_call_id": each.tool_use_id, "content": each.content}
        text = "\n".join(each.text for each in self._of("text"))
        message: Json = {"role": self.role, "content": text}
        if thought := "\n".join(each.thinking for each in self._of("thinking")):
            message["reasoning_content"] = thought
        if uses := self._of("tool_use"):
            message["tool_calls"] = [
                {"id": u.id, "type": "function", "function": {"name": u.name, "arguments": u.input}}
                for u in uses
            ]
        if len(results) < len(self.content) or not results:
            yield message

    def _of(self, kind: str) -> list[Block]:
        return [each for each in self.content if each.type == kind]


def _is_the_clients(kind: str) -> str:
    if kind != "custom":
        raise ValueError("Anthropic's built-in tools are not supported")
    return kind


class OfferedTool(Shape):
    type: Annotated[str, AfterValidator(_is_the_clients)] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json = {}
    strict: bool = False


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Shape):
    type: str


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: Annotated[Json, Field(alias="schema")]


class OutputConfig(Shape):
    format: OutputFormat | None = None
    effort: str = ""


class MessagesBody(Continuing):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: Blocks = []
    stop: Annotated[Stops, Field(alias="stop_sequences")] = []
    tools: Many[OfferedTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, body: Any) -> Any:
        """llama-server takes its own fields, such as `seed`, under this key."""
        extra = body.get("extra_params") if isinstance(body, dict) else None
        return body | extra if isinstance(extra, dict) else body

    def answer_schema(self) -> Schema | None:
        wanted = self.output_config.format or self.output_format
        return schema_of(wanted.schema_) if wanted else super().answer_schema()

    def compose(self, composer: Composer, limit: int) -> Composition:
        choice, variables = self.tool_choice, effort_variables(self.output_config.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        messages = [m for each in checked(self.messages) for m in each.for_template()]
        conversation = Conversation(
            messages=[*self._system(), *messages],
            tools=[Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            tool_choice="required"
            if choice.type == "any" or choice.type == "tool"
            else choice.type,
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            grammar=self.answer_grammar(),
            variables=variables | self.chat_template_kwargs,
        )
        return composer.compose(conversation, limit)

    def writer(self, answer: Answer) -> Writer:
        return MessageWriter(answer)

    def _system(self) -> list[Json]:
        text = "\n".join(each.text for each in self.system)
        if text.startswith(_BILLING_HEADER):
            text = text.partition("\n")[2]
        return [{"role": "system", "content": text}] if text else []
