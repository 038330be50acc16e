"""Makes prompts, constraints and sampling defaults for one model."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from spectune.runtime.checkpoints import checked
from spectune.runtime.errors import ConfigError, RequestError
from spectune.runtime.grammar.compiler import Compiler
from spectune.runtime.grammar.source import Grammar, Schema
from spectune.runtime.llama.chat import ChatTemplate
from spectune.runtime.llama.vocabulary import LlamaVocabulary
from spectune.runtime.llama.weights import Weights
from spectune.tuner.chat.capabilities import capabilities_of, without_system_role
from spectune.tuner.chat.conversation import Conversation, Message
from spectune.tuner.chat.formats import FORMATS
from spectune.tuner.chat.parser import OutputParser
from spectune.tuner.chat.parts import Content, Part, Thought
from spectune.tuner.chat.reasoning import Start, continued
from spectune.tuner.chat.sampling import default_sampling
from spectune.tuner.chat.tools import Calling
from spectune.tuner.config import RequestConfig
from spectune.tuner.util.reading import read_text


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


class Composer:
    """Rendering, tokenizing and compiling all take time, so they belong on a worker thread."""

    def __init__(self, config: RequestConfig, weights: Weights) -> None:
        self._config = config
        self.model_name = config.alias or weights.path.name
        self.vocabulary = weights.vocabulary
        self.sampling = default_sampling(config, weights)
        self.template, self._tool_template = _templates(config, weights)
        tool_format = capabilities_of(self._tool_template).tool_format
        self.capabilities = replace(capabilities_of(self.template), tool_format=tool_format)
        tags = self.capabilities.thinking_tags
        markers = [
            *(tool_format.markers if tool_format else ()),
            *((tags.opening, tags.closing) if tags else ()),
        ]
        self.shown_tokens = _control_tokens(markers, self.vocabulary)
        self.compiler = Compiler(self.vocabulary, self.shown_tokens)

    def prompt(self, messages: Sequence[Message], limit: int = sys.maxsize) -> list[int]:
        return self.compose(Conversation(messages), limit).tokens

    def text(self, conversation: Conversation) -> str:
        return self._render(conversation)[0]

    def compose(self, conversation: Conversation, limit: int = sys.maxsize) -> Composition:
        """`limit` is how many tokens of the prompt are worth reading."""
        calling = self._calling(conversation)
        text, start = self._render(conversation)
        tokens = self.template.tokenize(text, limit)
        splits, thinking = conversation.splits_thinking, start.thinking
        splits = self._config.reasoning_format != "none" if splits is None else splits
        grammar = calling.grammar() if calling else conversation.grammar
        if thinking and not (splits or thinking.is_open or calling):
            thinking = None  # It would be part of the content, where a schema forbids it.
        if grammar and thinking:
            grammar = thinking.before(grammar)
        parser = OutputParser(thinking if splits or calling else None, calling, splits)
        parts: list[Thought | Content] = [Thought(start.thought), Content(start.content)]
        said = [each for each in (parts if splits else [Content(start.text)]) if each.text]
        return Composition(tokens, grammar, "" if calling else start.content, parser, said)

    def stop_tokens(self, stops: Sequence[str]) -> dict[int, str]:
        """The control tokens that these stop strings spell out. An end token stops by itself."""
        vocabulary = self.vocabulary
        return {
            token: vocabulary.special_piece(token).decode(errors="replace")
            for stop in checked(stops)
            for token in vocabulary.tokenize(stop, add_special=False)
            if not (vocabulary.piece(token) or vocabulary.is_end(token))
        }

    def _calling(self, conversation: Conversation) -> Calling | None:
        if not (tools := conversation.callable()):
            return None
        if not (form := self.capabilities.tool_format):
            known = " or ".join(each.name for each in FORMATS)
            raise RequestError(
                "tools is not supported with this chat template, which writes no tool call in "
                f"the {known} format. Start the daemon with a --chat-template-file that does."
            )
        if conversation.grammar and not isinstance(conversation.grammar, Schema):
            raise RequestError("grammar and tools cannot be used together.")
        is_named = conversation.named_tool is not None
        is_required = is_named or conversation.tool_choice == "required"
        is_parallel = conversation.parallel_calls and not is_named
        return Calling(form, tools, is_required, is_parallel, conversation.grammar)

    def _render(self, conversation: Conversation) -> tuple[str, Start]:
        """The prompt, and the part of the answer that it ends in."""
        messages, last = conversation.split()
        if not self.capabilities.has_system_role:
            messages = without_system_role(messages)
        variables = dict(conversation.variables)
        if last:
            variables["add_generation_prompt"] = True
        template = self.template
        if tools := [each.for_template() for each in conversation.offered]:
            template, variables["tools"] = self._tool_template, tools
        text, content = template.render(messages, variables), last["content"] if last else ""
        start = Start(content, "", content)
        if tags := self.capabilities.thinking_tags:
            start = continued(text, tags, (last or {}).get("reasoning_content", ""), content)
        return text + start.text, start


def _templates(config: RequestConfig, weights: Weights) -> tuple[ChatTemplate, ChatTemplate]:
    """For chat without tools and with them. Some GGUFs carry one for each."""
    make = partial(
        ChatTemplate, vocabulary=weights.vocabulary, defaults=config.chat_template_kwargs
    )
    if path := config.chat_template_file:
        source = read_text(path)
        template = make(source)
        if fault := template.fault if source.strip() else "it is empty":
            raise ConfigError(f"{path} is not a Jinja chat template: {fault}")
        return template, template
    template = make(weights.chat_template)
    for_tools = weights.metadata("tokenizer.chat_template.tool_use")
    return template, make(for_tools) if for_tools else template


def _control_tokens(markers: list[str], vocabulary: LlamaVocabulary) -> Mapping[int, bytes]:
    return {
        token: marker.encode()
        for marker in markers
        for token in vocabulary.tokenize(marker, add_special=False)
        if vocabulary.token_text(token) == marker and not vocabulary.piece(token)
    }
