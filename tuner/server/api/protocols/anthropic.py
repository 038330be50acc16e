"""The body of Anthropic's `/v1/messages`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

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
    joined,
    refuse_unreadable,
    unreadable_type,
)
from spectune.tuner.server.api.protocols.common.shapes import Many, Name, Shape, Stops, Text
from spectune.tuner.server.api.protocols.common.turns import newest_from_user, past_call, turns

_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: ?[\w-]+=[^;\n]*;)*\s*")
"""Claude Code begins its system prompt with this, and changes it with every request. It says
nothing to a model, and would leave no prefix to reuse."""
_MAX_HEADER_CHARACTERS = 4096
_BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
_BUILT_IN_BLOCKS = ("server_tool_use", "_tool_result", "mcp_tool_use")
"""How the types end of what Anthropic's own tools did, in a chat that began there."""


def _blocks(content: Any) -> Any:
    if isinstance(content, list):
        kept = [each for each in checked(content) if not _type_of(each).endswith(_BUILT_IN_BLOCKS)]
        return [{"type": "text", "text": joined([e])} if _is_attachment(e) else e for e in kept]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _is_attachment(block: Any) -> bool:
    """Such as a document, a search result or an image."""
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
        parts, loaded = [], []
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
        """Each tool result is a message of its own, ahead of any text beside it."""
        results = self._of("tool_result")
        for each in results:
            content = each.result(keeps_references)
            yield {"role": "tool", "tool_call_id": each.tool_use_id, "content": content}
        if len(results) < len(self.content) or not results:
            yield {
                "role": self.role,
                "content": "\n".join(each.text for each in self._of("text")),
                "reasoning_content": "\n".join(each.thinking for each in self._of("thinking")),
                "tool_calls": [past_call(u.id, u.name, u.input) for u in self._of("tool_use")],
            }

    def _of(self, kind: str) -> list[Block]:
        return [each for each in self.content if each.type == kind]


class OfferedTool(Shape):
    type: str = "custom"
    """Any other is one of Anthropic's own, which comes without a schema."""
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
        return Tool(self.name, self.description, self.input_schema, self.strict, is_deferred)


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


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
    def _newest_is_readable(cls, messages: Any, validate: Callable[[Any], Any]) -> Any:
        validated = validate(messages)
        if isinstance(newest := newest_from_user(messages), list):
            blocks = (each for each in newest if not _type_of(each).endswith(_BUILT_IN_BLOCKS))
            refuse_unreadable(unreadable_type([*filter(_is_attachment, blocks)]))
        return validated

    def thinking_budget(self) -> int | None:
        own = self.thinking.budget_tokens if self.thinking else -1
        return own if own >= 0 else super().thinking_budget()

    def answer_schema(self) -> Schema | None:
        wanted = self.output_config.format or self.output_format
        return schema_of(wanted.schema_) if wanted else super().answer_schema()

    def compose(self, composer: Composer, limit: int) -> Composition:
        choice, variables = self.tool_choice, effort_variables(self.output_config.effort)
        if self.thinking and self.thinking.type != "adaptive":  # That leaves it to --reasoning.
            variables["enable_thinking"] = self.thinking.type != "disabled"
        reveals = composer.template.describe().reveals_tools
        messages = [m for each in checked(self.messages) for m in each.for_template(reveals)]
        conversation = Conversation(
            messages=turns([self._system(), *messages]),
            tools=self._tools(reveals),
            tool_choice="required"
            if choice.type == "any" or choice.type == "tool"
            else choice.type,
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
        text = "\n".join(each.text for each in self.system)
        header = _BILLING_HEADER.match(text, endpos=_MAX_HEADER_CHARACTERS)
        return {"role": "system", "content": text[header.end() :] if header else text}

    def _tools(self, template_reveals: bool) -> list[Tool]:
        """A deferred tool is shown once a result refers to it, after those that always are."""
        own = {each.name: each for each in checked(self.tools) if each.type == "custom"}
        # The search would be Anthropic's to run, so nothing would ever load one.
        shows_all = any(each.type.startswith("tool_search") for each in self.tools)
        if template_reveals and not shows_all:
            return [each.tool(each.defer_loading) for each in own.values()]
        names = [name for name, each in own.items() if shows_all or not each.defer_loading]
        names += [name for m in checked(self.messages) for b in m.content for name in b.loaded]
        shown = (
            own[name] for name in dict.fromkeys([*names, self.tool_choice.name]) if name in own
        )
        return [each.tool(is_deferred=False) for each in shown]
