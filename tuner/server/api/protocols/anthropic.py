"""The body of Anthropic's `/v1/messages`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.config.chat import ThinkingBudget
from spectune.tuner.server.api.protocols.anthropic_events import MessageWriter
from spectune.tuner.server.api.protocols.chat import effort_variables
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import AgentBody, schema_of
from spectune.tuner.server.api.protocols.common.content import (
    join_parts,
    refuse_unreadable,
)
from spectune.tuner.server.api.protocols.common.shapes import Many, Name, Shape, Stops, Text
from spectune.tuner.server.api.protocols.common.turns import newest_from_user, past_call, turns

_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: ?[\w-]+=[^;\n]*;)*\s*")
"""Claude Code begins its system prompt with this, and changes it with every request. It says
nothing to a model, and would leave no prefix to reuse."""
_MAX_HEADER_CHARACTERS = 4096
_BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
_BUILT_IN_BLOCKS = ("server_tool_use", "_tool_result", "mcp_tool_use")
"""A block whose type ends so is the work of Anthropic's own tools, in a chat that began there."""


def _blocks(content: Any) -> Any:
    """Returns the content as blocks, with attachments as text and built-in tools' work left out."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        return content
    kept = [block for block in checked(content) if not _is_built_in(block)]
    return [_attachment_as_text(block) if _is_attachment(block) else block for block in kept]


def _attachment_as_text(block: Json) -> Json:
    return {"type": "text", "text": join_parts([block])}


def _is_built_in(block: Any) -> bool:
    return _type_of(block).endswith(_BUILT_IN_BLOCKS)


def _is_attachment(block: Any) -> bool:
    """Says whether the block is an attachment, such as a document, a search result or an image."""
    return isinstance(block, dict) and "type" in block and block["type"] not in _BLOCK_TYPES


def _type_of(block: Any) -> str:
    return str(block.get("type")) if isinstance(block, dict) else ""


class Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Text = ""
    is_error: bool = False
    loaded: Many[str] = []
    """The deferred tools that a result refers to."""

    @model_validator(mode="before")
    @classmethod
    def _take_references(cls, block: Any) -> Any:
        if not isinstance(block, dict) or not isinstance(block.get("content"), list):
            return block
        parts = []
        loaded = []
        for part in checked(block["content"]):
            if _type_of(part) == "tool_reference":
                loaded.append(part.get("tool_name"))
            else:
                parts.append(part)
        return block | {"content": parts, "loaded": loaded}

    def result(self, keeps_references: bool) -> str | list[Json]:
        text = f"Error: {self.content}" if self.is_error else self.content
        texts = [text] if text else []
        if keeps_references and self.loaded:
            references = [{"type": "tool_reference", "name": name} for name in self.loaded]
            return [{"type": "text", "text": text} for text in texts] + references
        return "\n".join(texts + [f"Loaded the tool {name}." for name in self.loaded])


Blocks = Annotated[Many[Block], BeforeValidator(_blocks)]


class Message(Shape):
    role: Literal["system", "user", "assistant"]
    content: Blocks

    def for_template(self, keeps_references: bool) -> Iterator[Json]:
        """Yields each tool result as a message of its own, ahead of any text beside it."""
        results = self._blocks_of_type("tool_result")
        for block in results:
            content = block.result(keeps_references)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        if results and len(results) == len(self.content):
            return
        texts = [block.text for block in self._blocks_of_type("text")]
        thoughts = [block.thinking for block in self._blocks_of_type("thinking")]
        calls = self._blocks_of_type("tool_use")
        yield {
            "role": self.role,
            "content": "\n".join(texts),
            "reasoning_content": "\n".join(thoughts),
            "tool_calls": [past_call(call.id, call.name, call.input) for call in calls],
        }

    def _blocks_of_type(self, kind: str) -> list[Block]:
        return [block for block in self.content if block.type == kind]


class OfferedTool(Shape):
    type: str = "custom"
    """A tool of any other type is one of Anthropic's own, which comes without a schema."""
    name: Name = ""
    description: str = ""
    input_schema: Json = {}
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self

    def tool(self, is_deferred: bool) -> Tool:
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            is_strict=self.strict,
            is_deferred=is_deferred,
        )


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def mode(self) -> Literal["auto", "none", "required"]:
        """Returns OpenAI's name for the type."""
        if self.type == "any" or self.type == "tool":
            return "required"
        return self.type


class Thinking(Shape):
    type: str
    budget_tokens: ThinkingBudget = -1


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: Annotated[Json, Field(alias="schema")]


class OutputConfig(Shape):
    format: OutputFormat | None = None
    effort: str = ""


class MessagesBody(AgentBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: Blocks = []
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Many[OfferedTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    @field_validator("messages", mode="wrap")
    @classmethod
    def _newest_is_readable(
        cls, messages: Any, validate: Callable[[Any], Any], info: ValidationInfo
    ) -> Any:
        validated = validate(messages)
        newest = newest_from_user(messages)
        if isinstance(newest, list):
            blocks = [block for block in newest if not _is_built_in(block)]
            attachments = [block for block in blocks if _is_attachment(block)]
            refuse_unreadable(attachments, info)
        return validated

    def thinking_budget(self) -> int | None:
        if self.thinking and self.thinking.budget_tokens >= 0:
            return self.thinking.budget_tokens
        return super().thinking_budget()

    def answer_schema(self) -> Schema | None:
        wanted = self.output_config.format or self.output_format
        return schema_of(wanted.schema_) if wanted else super().answer_schema()

    def compose(self, composer: Composer, limit: int) -> Composition:
        variables = effort_variables(self.output_config.effort)
        if self.thinking and self.thinking.type != "adaptive":  # That leaves it to --reasoning.
            variables["enable_thinking"] = self.thinking.type != "disabled"
        reveals_tools = composer.template.describe().reveals_tools
        messages = [self._system()]
        for message in checked(self.messages):
            messages += message.for_template(keeps_references=reveals_tools)
        choice = self.tool_choice
        conversation = Conversation(
            messages=turns(messages),
            tools=self._tools(reveals_tools),
            tool_choice=choice.mode,
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=False if choice.disable_parallel_tool_use else None,
            grammar=self.answer_grammar(),
            variables=variables | self.chat_template_kwargs,
            thinking_budget=self.thinking_budget(),
        )
        return composer.compose(conversation, limit)

    def writer(self, answer: Answer) -> Writer:
        return MessageWriter(answer)

    def _system(self) -> Json:
        text = "\n".join(block.text for block in self.system)
        header = _BILLING_HEADER.match(text, endpos=_MAX_HEADER_CHARACTERS)
        if header:
            text = text[header.end() :]
        return {"role": "system", "content": text}

    def _tools(self, template_reveals: bool) -> list[Tool]:
        """Returns the tools to show. A deferred one follows the others, once a result names it."""
        by_name = {tool.name: tool for tool in checked(self.tools) if tool.type == "custom"}
        # The search would be Anthropic's to run, so nothing would ever load one.
        shows_all = any(tool.type.startswith("tool_search") for tool in self.tools)
        if template_reveals and not shows_all:
            return [offered.tool(offered.defer_loading) for offered in by_name.values()]

        names = [name for name, tool in by_name.items() if shows_all or not tool.defer_loading]
        for message in checked(self.messages):
            for block in message.content:
                names += block.loaded
        names.append(self.tool_choice.name)
        unique_names = dict.fromkeys(names)
        return [by_name[name].tool(is_deferred=False) for name in unique_names if name in by_name]
