"""Makes prompts, constraints and sampling defaults for one model."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import structlog

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.structured.chat.template import Reader
from spectune.runtime.structured.chat.values import Lead, Rendering
from spectune.runtime.structured.grammar.compiler import Compiler, schema_texts
from spectune.runtime.structured.grammar.source import Grammar, Schema
from spectune.tuner.chat.checks import StrictSchemas
from spectune.tuner.chat.constraints import answer_grammar, with_thoughts
from spectune.tuner.chat.conversation import Conversation, Message, text_of
from spectune.tuner.chat.inputs import chat_of, template_of
from spectune.tuner.chat.parser import OutputParser, Reading, parts_of
from spectune.tuner.chat.parts import Part
from spectune.tuner.chat.sampling import default_sampling
from spectune.tuner.config import RequestConfig

_log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Composition:
    """A prompt, what its answer must obey, and how to parse that answer."""

    tokens: list[int]
    grammar: Grammar | None = None
    begun: str = ""
    """The end of the prompt that is already the start of the grammar's text."""
    parser: OutputParser = field(default_factory=OutputParser)
    said: Sequence[Part] = ()
    """What the prompt holds of the answer."""
    stops: Sequence[str] = ()
    """Those that the template adds to the request's own."""
    shown_tokens: Mapping[int, bytes] = field(default_factory=dict)
    """Control tokens that the parser must see."""
    strict: StrictSchemas = field(default_factory=StrictSchemas)

    @classmethod
    def without_template(
        cls, tokens: list[int], grammar: Grammar | None, said: Sequence[Part] = ()
    ) -> Self:
        return cls(tokens, grammar, said=said, strict=StrictSchemas(_if_strict(grammar)))


class Composer:
    """Rendering, tokenizing and compiling all take time, so they belong on a worker thread."""

    def __init__(self, config: RequestConfig, weights: Weights) -> None:
        self._config = config
        self.model_name = next(iter(config.aliases), weights.path.name)
        self.vocabulary = weights.vocabulary
        self.sampling = default_sampling(config, weights)
        self.template = template_of(config, weights)
        self.compiler = Compiler(weights)
        self.fork_servers = [self.template.fork_server, self.compiler.fork_server]
        self._has_warned = False

    def prompt(self, messages: Sequence[Message], limit: int = sys.maxsize) -> list[int]:
        return self.template.tokenize(self.text(Conversation(messages)), limit)

    def text(self, conversation: Conversation) -> str:
        return self._render(conversation)[0].prompt

    def compose(self, conversation: Conversation, limit: int = sys.maxsize) -> Composition:
        """`limit` is how many tokens of the prompt are worth reading."""
        rendering, reader = self._render(conversation)
        vocabulary = self.vocabulary
        tokens = self.template.tokenize(rendering.prompt, limit)
        shown = {each: vocabulary.special_piece(each) for each in rendering.markers if reader}
        last = {token: piece for token, piece in shown.items() if vocabulary.is_end(token)}

        def piece(token: int) -> bytes:
            return b"" if vocabulary.is_end(token) else shown.get(token) or vocabulary.piece(token)

        is_continued = conversation.continuation(self._config.prefill_assistant)
        messages = conversation.messages_to_render(bool(is_continued))
        return Composition(
            tokens=tokens,
            grammar=self._grammar(conversation, rendering, limit),
            begun=text_of(messages[-1]) if is_continued else "",
            parser=OutputParser(Reading(reader, piece, last, rendering.said) if reader else None),
            said=[*parts_of(rendering.said, {})],
            stops=rendering.stops,
            shown_tokens=shown,
            strict=_strict_schemas(conversation, rendering),
        )

    def stop_tokens(self, stops: Sequence[str]) -> dict[int, str]:
        """The control tokens that these stop strings spell out. An end token stops by itself."""
        vocabulary = self.vocabulary
        return {
            token: vocabulary.special_piece(token).decode(errors="replace")
            for stop in checked(stops)
            for token in vocabulary.tokenize(stop, add_special=False)
            if not (vocabulary.piece(token) or vocabulary.is_end(token))
        }

    def _render(self, conversation: Conversation) -> tuple[Rendering, Reader | None]:
        schemas = conversation.callable()
        if isinstance(conversation.grammar, Schema):
            schemas[""] = conversation.grammar
        schema_texts(schemas)  # It refuses those that are too large.
        return self.template.render(chat_of(conversation, self._config, self.template))

    def _grammar(
        self, conversation: Conversation, rendering: Rendering, limit: int
    ) -> Grammar | None:
        config, vocabulary = self._config, self.vocabulary
        if conversation.tools and conversation.tool_choice != "none" and not rendering.calls:
            self._check_without_calls(conversation)
        budget, message = conversation.thinking_budget, conversation.budget_message
        budget = config.reasoning_budget if budget is None else budget
        message = config.reasoning_budget_message if message is None else message
        said = vocabulary.tokenize(message, add_special=False, limit=limit) if message else []
        grammar = answer_grammar(conversation, rendering, vocabulary)
        return with_thoughts(grammar, rendering, budget, tuple(said), vocabulary)

    def _check_without_calls(self, conversation: Conversation) -> None:
        advice = "Start the daemon with a --chat-template-file that writes tool calls."
        if conversation.tool_choice == "required" or conversation.named_tool:
            raise RequestError(f"tool_choice requires a call, and none can be made. {advice}")
        if not self._has_warned and not self.template.describe().caps.get("supports_tool_calls"):
            self._has_warned = True
            _log.warning("the chat template has no tool calls", advice=advice)


def _if_strict(grammar: Grammar | None) -> Schema | None:
    return grammar if isinstance(grammar, Schema) and grammar.is_strict else None


def _strict_schemas(conversation: Conversation, rendering: Rendering) -> StrictSchemas:
    lead = rendering.lead or Lead()
    return StrictSchemas(
        answer=_if_strict(conversation.grammar),
        tools={name: each for name, each in conversation.callable().items() if each.is_strict},
        begun="" if rendering.needs_parser else rendering.said.get("content", ""),
        lead_end=lead.heading or lead.closing,
    )
