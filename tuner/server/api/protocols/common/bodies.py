"""The fields that every generating route takes. One that no known server reads is ignored."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AliasChoices, Field, model_validator

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary, TooManyTokensError
from spectune.runtime.errors import RequestError
from spectune.runtime.request import Pinned, Request
from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.structured.grammar.gbnf import from_gbnf
from spectune.runtime.structured.grammar.source import Grammar, Schema
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.config import Config
from spectune.tuner.config.chat import ThinkingBudget
from spectune.tuner.config.fields import Count, Length, Share
from spectune.tuner.config.requests import AnswerLimit
from spectune.tuner.config.server import PingSeconds
from spectune.tuner.server.api.http.recent_items import OwnItems
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.choice import Choice
from spectune.tuner.server.api.protocols.common.foreign_fields import thinking_switch, translated
from spectune.tuner.server.api.protocols.common.merger import Merger
from spectune.tuner.server.api.protocols.common.sampling import SamplingFields
from spectune.tuner.server.api.protocols.common.shapes import (
    MAX_ANSWERS,
    Alternatives,
    Name,
    Shape,
    Stops,
)

_PINNED_LENGTH = 3
"""llama-server's draft length, for a request that pins only the threshold."""
_UNTIL_FULL = -2
"""llama.cpp's length for an answer that may fill the context. -1 leaves the length to -n."""
_MAX_CHOICES = 128


class Speculative(Shape):
    n_max: Length | None = None
    p_min: Share | None = None


class NamedSchema(Shape):
    schema_: Annotated[Json, Field(alias="schema")] = {}
    strict: bool = True


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None

    def as_schema(self, otherwise: Json | None) -> Schema | None:
        """With no type, it asks for JSON if it has a schema."""
        named = self.json_schema or self
        if self.type == "text" or not (self.type or self.json_schema or self.schema_):
            return None
        return schema_of(named.schema_ or otherwise or {}, named.strict and self.strict)


class Body(SamplingFields):
    """A dialect says what its prompt is, and how its answer is written."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "functions": [[]],
        "lora": [[]],
        "post_sampling_probs": [False],
    }

    FOR_WRITERS: ClassVar[set[str]] = {
        *("n", "stream", "timings_per_token", "return_progress", "sse_ping_interval")
    }
    """The fields that are still needed once the request is queued."""

    n: int = Field(1, ge=1, le=_MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    timings_per_token: bool = False
    return_progress: bool = False
    sse_ping_interval: PingSeconds | None = None
    cache_prompt: bool | None = None
    cache_salt: Name = ""
    max_tokens: AnswerLimit | None = None
    max_completion_tokens: AnswerLimit | None = None
    max_output_tokens: AnswerLimit | None = None
    n_predict: AnswerLimit | None = None
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    stop: Stops = []
    n_probs: Alternatives = 0
    grammar: str = ""
    json_schema: Json | None = None
    response_format: ResponseFormat = ResponseFormat()
    speculative: Speculative = Speculative()
    n_max: Annotated[Length | None, Field(alias="speculative.n_max")] = None
    p_min: Annotated[Share | None, Field(alias="speculative.p_min")] = None

    @model_validator(mode="before")
    @classmethod
    def _take_other_servers_fields(cls, body: Any) -> Any:
        return translated(body, cls.model_fields) if isinstance(body, dict) else body

    @model_validator(mode="after")
    def _has_one_grammar(self) -> Self:
        if self.grammar and self.answer_schema():
            raise ValueError("grammar and a JSON schema cannot be used together")
        return self

    def recall(self, recent: OwnItems) -> None:
        """Puts in what the body refers to of its key's earlier answers."""

    def compose(self, composer: Composer, limit: int) -> Composition:
        """`limit` is how many tokens of the prompt are worth reading."""
        raise NotImplementedError

    def compositions(self, composer: Composer, config: Config, limit: int) -> Iterable[Composition]:
        """One for each prompt."""
        return [self.compose(composer, limit)]

    def scores_prompt(self) -> bool:
        return False

    def repeats_start(self) -> bool:
        """Whether the answer begins with what the prompt holds of it."""
        return False

    def writer(self, answer: Answer) -> Writer:
        raise NotImplementedError

    def merger(self) -> Merger:
        return Merger()

    def brief(self) -> Self:
        """Without the prompt, which would stay in memory for as long as the request waits."""
        kept = {name: value for name, value in self if name in self.FOR_WRITERS}
        return cast(Self, self.model_construct(**kept))

    def answer_schema(self) -> Schema | None:
        if schema := self.response_format.as_schema(self.json_schema):
            return schema
        return None if self.json_schema is None else schema_of(self.json_schema)

    def answer_grammar(self) -> Grammar | None:
        return from_gbnf(self.grammar) if self.grammar else self.answer_schema()

    def alternatives(self) -> int | None:
        """How many other tokens to give with each log-probability, if those are wanted."""
        return self.n_probs or None

    def prepare(self, composer: Composer, config: Config, owner: str, limit: int) -> "Prepared":
        """Renders and tokenizes, so it belongs on a worker thread."""
        # A stop string could only cut the JSON, which ends by itself.
        stops = [] if self.answer_schema() else self.stop
        shared = Request(
            prompt=(),
            max_tokens=self._max_tokens(config),
            sampling=self.sampling(composer),
            owner=f"{owner} {self.cache_salt}" if self.cache_salt else owner,
            reuses_cache=config.cache_prompt if self.cache_prompt is None else self.cache_prompt,
            logprobs=self.alternatives(),
            scores_prompt=self.scores_prompt(),
            min_indent=self.n_indent,
            line_seconds=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
            pinned=self._pinned(config),
            stop_tokens=composer.stop_tokens(stops),
        )
        choices: list[Choice] = []
        for composed in checked(self.compositions(composer, config, limit)):
            if len(choices) + self.n > MAX_ANSWERS:
                raise RequestError(f"The prompts times n are over the limit of {MAX_ANSWERS}.")
            composed.parser.is_streamed = self.stream
            if self.repeats_start():
                composed.parser.begin_with(composed.said)
            request = replace(
                shared,
                prompt=tuple(composed.tokens),
                stops=(*stops, *composed.stops),
                shown_tokens=composed.shown_tokens,
            )
            first = Choice(
                request, composed.parser, composed.grammar, composed.begun, composed.strict
            )
            choices += [first, *map(first.another, checked(range(1, self.n)))]
        return Prepared(self.brief(), choices)

    def _max_tokens(self, config: Config) -> int | None:
        own = (self.max_output_tokens, self.max_completion_tokens, self.max_tokens, self.n_predict)
        limits = (*own, config.n_predict)
        limit = next((each for each in limits if each not in (None, -1)), None)
        return None if limit == _UNTIL_FULL else limit

    def _pinned(self, config: Config) -> Pinned | None:
        n_max = self.speculative.n_max if self.n_max is None else self.n_max
        p_min = self.speculative.p_min if self.p_min is None else self.p_min
        if n_max is None and p_min is None:
            return None
        return Pinned(
            n_max=(config.spec_draft_n_max or _PINNED_LENGTH) if n_max is None else n_max,
            p_min=(config.spec_draft_p_min or 0.0) if p_min is None else p_min,
        )


class Continuing(Body):
    """A body whose last message may be the start of its answer."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        name: harmless for name, harmless in Body.UNSUPPORTED.items() if name != "echo"
    }

    echo: bool = False
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _take_other_switches_for_thinking(cls, body: Any) -> Any:
        if not isinstance(body, dict) or not (variables := thinking_switch(body)):
            return body
        own = body.get("chat_template_kwargs") or {}
        return body | {"chat_template_kwargs": variables | own} if isinstance(own, dict) else body

    def repeats_start(self) -> bool:
        """As in llama-server."""
        return self.echo or not self.stream


class AgentBody(Continuing):
    """Of an API that has one answer to a request, and no place for llama-server's own fields."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Continuing.UNSUPPORTED | {"n": [1], "n_cmpl": [1]}

    thinking_budget_tokens: ThinkingBudget = Field(
        -1, validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens")
    )

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, body: Any) -> Any:
        """llama-server takes its own fields, such as `seed`, under this key."""
        extra = body.get("extra_params") if isinstance(body, dict) else None
        return body | extra if isinstance(extra, dict) else body

    def thinking_budget(self) -> int | None:
        return None if self.thinking_budget_tokens < 0 else self.thinking_budget_tokens


@dataclass(frozen=True, slots=True)
class Prepared:
    body: Body
    """Its `brief`."""
    choices: list[Choice]
    """For each prompt in turn, its `n` answers."""


def schema_of(document: Json, is_strict: bool = True) -> Schema:
    """As in llama-server, an empty schema asks for any object."""
    return Schema(document or {"type": "object"}, is_strict)


def tokens_of(
    pieces: list[str | int],
    vocabulary: LlamaVocabulary,
    limit: int,
    add_special: bool,
    parse: bool = True,
) -> list[int]:
    tokens: list[int] = []
    for at, piece in enumerate(checked(pieces)):
        if len(tokens) > limit:
            raise TooManyTokensError(len(tokens) * len(pieces) // at, limit)
        if isinstance(piece, int):
            tokens.append(vocabulary.check(piece))
        else:
            adds = add_special and at == 0
            tokens += vocabulary.tokenize(piece, add_special=adds, parse_special=parse, limit=limit)
    return tokens
