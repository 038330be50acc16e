"""What the daemon and the template's processes tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from spectune.runtime.sandbox.channel import ModelSource
from spectune.runtime.structured.grammar.source import TokenGrammar

Json = Mapping[str, Any]
Continuation = bool | Literal["content", "reasoning_content"]


@dataclass(frozen=True, slots=True)
class Setup:
    model: ModelSource
    source: str
    """Empty for the model's own template."""
    is_jinja: bool


@dataclass(frozen=True, slots=True)
class Description:
    source: str = ""
    caps: Json = field(default_factory=dict)
    """As llama-server's `/props` lists them."""
    can_think: bool = False
    fault: str = ""
    """Why the template takes no conversation."""

    @property
    def reveals_tools(self) -> bool:
        """Says whether the template shows a deferred tool where a message refers to it."""
        return "tool_reference" in self.source


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages and tools are in OpenAI's shape."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str = "auto"
    named_tool: str | None = None
    parallel_calls: bool = False
    schema: Json | None = None
    has_grammar: bool = False
    """Whether the request has GBNF of its own."""
    variables: Json = field(default_factory=dict)
    adds_generation_prompt: bool = True
    continues: Continuation = False
    thinks: bool = True
    splits_thinking: bool = True
    skips_parsing: bool = False
    is_jinja: bool = True


@dataclass(frozen=True, slots=True)
class Tags:
    opening: str
    closings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Lead:
    """What comes before an answer whose content needs no marker after it: a thought, if any."""

    opening: str = ""
    """The thought's opening tag. It is empty if the prompt has opened the thought."""
    closing: str = ""
    """The thought's closing tag. It is empty if there can be no thought."""
    heading: str = ""
    """The markers between the thought and the content."""


@dataclass(frozen=True, slots=True)
class Rendering:
    prompt: str
    read: tuple[int, ...]
    """The tokens at the prompt's end that open the answer."""
    calls: TokenGrammar | None
    framed: TokenGrammar | None
    """The schema within the format's markers, where there is no `lead`."""
    lead: Lead | None
    tags: Tags | None
    markers: tuple[int, ...]
    """Control tokens that the parser must see."""
    stops: tuple[str, ...]
    said: Json
    """The message that the prompt has begun."""
    needs_parser: bool
