"""Makes prompts, constraints and sampling defaults for one model."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import structlog

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.images import Tile
from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.structured.chat.template import Reader
from spectune.runtime.structured.chat.values import Lead, Rendering
from spectune.runtime.structured.grammar.compiler import Compiler, schema_texts
from spectune.runtime.structured.grammar.source import Grammar, Schema
from spectune.tuner.chat import images
from spectune.tuner.chat.checks import StrictSchemas
from spectune.tuner.chat.constraints import answer_grammar, with_thoughts
from spectune.tuner.chat.conversation import Conversation, Message, text_of
from spectune.tuner.chat.inputs import chat_of, template_of
from spectune.tuner.chat.parser import OutputParser, Reading, parts_of
from spectune.tuner.chat.parts import Part
from spectune.tuner.chat.sampling import default_sampling
from spectune.tuner.config import Config

if TYPE_CHECKING:
    from spectune.runtime.backends.llama.vision.projector import Projector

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
    """The stop strings that the template adds to the request's."""
    shown_tokens: Mapping[int, bytes] = field(default_factory=dict)
    """Control tokens that the parser must see."""
    strict: StrictSchemas = field(default_factory=StrictSchemas)
    tiles: Sequence[Tile] = ()

    @classmethod
    def without_template(
        cls, tokens: list[int], grammar: Grammar | None, said: Sequence[Part] = ()
    ) -> Self:
        return cls(tokens, grammar, said=said, strict=StrictSchemas(_if_strict(grammar)))


class Composer:
    """Rendering, tokenizing and compiling all take time, so they belong on a worker thread."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        projector: "Projector | None" = None,
        context_size: int = sys.maxsize,
    ) -> None:
        self.context_size = context_size
        self._config = config
        self._projector = projector
        self.reads_images = projector is not None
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
        conversation, _ = self._take_images(conversation)
        rendering, _ = self._render(conversation)
        return images.with_markers(rendering.prompt)

    def compose(self, conversation: Conversation, limit: int = sys.maxsize) -> Composition:
        """`limit` is how many tokens of the prompt are worth reading."""
        conversation, sources = self._take_images(conversation)
        rendering, reader = self._render(conversation)
        texts, numbers = images.split_at_images(rendering.prompt)
        tokens, tiles = self.tokenize(texts, [sources[int(number)] for number in numbers], limit)
        shown_tokens = {}
        reading = None
        if reader:
            shown_tokens = {
                token: self.vocabulary.special_piece(token) for token in rendering.markers
            }
            reading = self._reading(reader, shown_tokens, rendering)
        is_continued = bool(conversation.continuation(self._config.prefill_assistant))
        messages = conversation.messages_to_render(is_continued)
        return Composition(
            tokens=tokens,
            grammar=self._grammar(conversation, rendering, limit),
            begun=text_of(messages[-1]) if is_continued else "",
            parser=OutputParser(reading),
            said=list(parts_of(rendering.said, {})),
            stops=rendering.stops,
            shown_tokens=shown_tokens,
            strict=_strict_schemas(conversation, rendering),
            tiles=tiles,
        )

    def tokenize(
        self, texts: list[str], sources: list[str], limit: int
    ) -> tuple[list[int], list[Tile]]:
        """Returns the tokens and the tiles of a prompt with an image between each two texts."""
        if not sources:
            return self.template.tokenize(texts[0], limit), []
        if not self._projector:
            raise RequestError(f"An image is not supported: {images.NO_PROJECTOR}.")
        from spectune.tuner.chat.image_prompts import ImagePrompts  # It needs mtmd.

        prompts = ImagePrompts(self._config, self.vocabulary, self._projector)
        return prompts.tokenize(texts, sources, limit)

    def stop_tokens(self, stops: Sequence[str]) -> dict[int, str]:
        """Returns the control tokens that the stop strings spell. An end token stops by itself."""
        vocabulary = self.vocabulary
        texts = {}
        for stop in checked(stops):
            for token in vocabulary.tokenize(stop, add_special=False):
                if not vocabulary.piece(token) and not vocabulary.is_end(token):
                    texts[token] = vocabulary.special_piece(token).decode(errors="replace")
        return texts

    def _take_images(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """Returns what the template is to see, and the sources of the images that it numbers."""
        if not self.reads_images:
            return replace(conversation, messages=images.drop_images(conversation.messages)), []
        messages, sources = images.number_images(conversation.messages)
        return replace(conversation, messages=messages), sources

    def _reading(
        self, reader: Reader, shown_tokens: Mapping[int, bytes], rendering: Rendering
    ) -> Reading:
        vocabulary = self.vocabulary
        last_pieces = {
            token: piece for token, piece in shown_tokens.items() if vocabulary.is_end(token)
        }

        def piece(token: int) -> bytes:
            if vocabulary.is_end(token):
                return b""
            return shown_tokens.get(token) or vocabulary.piece(token)

        return Reading(reader=reader, piece=piece, last_pieces=last_pieces, said=rendering.said)

    def _render(self, conversation: Conversation) -> tuple[Rendering, Reader | None]:
        schemas = conversation.callable()
        if isinstance(conversation.grammar, Schema):
            schemas[""] = conversation.grammar
        schema_texts(schemas)  # It refuses those that are too large.
        return self.template.render(chat_of(conversation, self._config, self.template))

    def _grammar(
        self, conversation: Conversation, rendering: Rendering, limit: int
    ) -> Grammar | None:
        vocabulary = self.vocabulary
        if conversation.tools and conversation.tool_choice != "none" and not rendering.calls:
            self._check_without_calls(conversation)
        budget = conversation.thinking_budget
        if budget is None:
            budget = self._config.reasoning_budget
        message = conversation.budget_message
        if message is None:
            message = self._config.reasoning_budget_message
        message_tokens = []
        if message:
            message_tokens = vocabulary.tokenize(message, add_special=False, limit=limit)
        grammar = answer_grammar(conversation, rendering, vocabulary)
        return with_thoughts(
            grammar, rendering, budget=budget, message=tuple(message_tokens), vocabulary=vocabulary
        )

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
        tools={
            name: schema for name, schema in conversation.callable().items() if schema.is_strict
        },
        begun="" if rendering.needs_parser else rendering.said.get("content", ""),
        lead_end=lead.heading or lead.closing,
    )
