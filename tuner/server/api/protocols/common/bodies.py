"""The fields that every generating route takes. One that no known server reads is ignored."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AliasChoices, Field, model_validator

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary, TooManyTokensError
from spectune.runtime.errors import ContextOverflowError, RequestError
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
from spectune.tuner.server.api.protocols.common.foreign_fields import (
    thinking_variables,
    translate_fields,
)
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
"""This is llama-server's draft length, for a request that pins only the threshold."""
_UNTIL_FULL = -2
"""In llama.cpp, this length lets an answer fill the context. -1 leaves the length to -n."""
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

    def as_schema(self, fallback: Json | None) -> Schema | None:
        """Returns the schema that is asked for. With no type, having a schema asks for JSON."""
        if self.type == "text" or not (self.type or self.json_schema or self.schema_):
            return None
        named = self.json_schema or self
        document = named.schema_ or fallback or {}
        return schema_of(document, is_strict=named.strict and self.strict)


class Body(SamplingFields):
    """Each protocol's subclass says what its prompt is, and how its answer is written."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "functions": [[]],
        "lora": [[]],
        "post_sampling_probs": [False],
    }

    FOR_WRITERS: ClassVar[set[str]] = {
        "n",
        "stream",
        "timings_per_token",
        "return_progress",
        "sse_ping_interval",
    }
    """The fields that are still needed once the request is queued."""

    n: int = Field(1, ge=1, le=_MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    timings_per_token: bool = False
    return_progress: bool = False
    sse_ping_interval: PingSeconds | None = None
    cache_prompt: bool | None = None
    cache_salt: Name = ""
    id_slot: int = -1
    priority: int = 0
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
        return translate_fields(body, cls.model_fields) if isinstance(body, dict) else body

    @model_validator(mode="after")
    def _has_one_grammar(self) -> Self:
        if self.grammar and self.answer_schema():
            raise ValueError("grammar and a JSON schema cannot be used together")
        return self

    def recall(self, recent: OwnItems) -> None:
        """Replaces the body's references to its key's earlier answers with the items themselves."""

    def compose(self, composer: Composer, limit: int) -> Composition:
        """Renders and tokenizes the prompt, of which `limit` tokens are worth reading."""
        raise NotImplementedError

    def compositions(self, composer: Composer, config: Config, limit: int) -> Iterable[Composition]:
        """Returns one composition for each prompt."""
        return [self.compose(composer, limit)]

    def scores_prompt(self) -> bool:
        return False

    def repeats_start(self) -> bool:
        """Says whether the answer begins with what the prompt already holds of it."""
        return False

    def writer(self, answer: Answer) -> Writer:
        raise NotImplementedError

    def overflow_events(self, error: ContextOverflowError) -> str | None:
        """Returns a stream that says that the prompt is too long, if a 400 would not do."""
        return None

    def merger(self) -> Merger:
        return Merger()

    def without_prompt(self) -> Self:
        """Returns a copy for the writers. The prompt would stay in memory while a request waits."""
        kept = {name: value for name, value in self if name in self.FOR_WRITERS}
        return cast(Self, self.model_construct(**kept))

    def answer_schema(self) -> Schema | None:
        if schema := self.response_format.as_schema(self.json_schema):
            return schema
        return None if self.json_schema is None else schema_of(self.json_schema)

    def answer_grammar(self) -> Grammar | None:
        return from_gbnf(self.grammar) if self.grammar else self.answer_schema()

    def alternatives(self) -> int | None:
        """Returns how many alternatives go with each log probability, or None for no logprobs."""
        return self.n_probs or None

    def prepare(
        self, composer: Composer, config: Config, *, owner: str, client: str, limit: int
    ) -> "Prepared":
        """Returns a choice for each answer. It renders and tokenizes, so use a worker thread."""
        shared = replace(self._shared_request(composer, config, owner), client=client)
        choices: list[Choice] = []
        for composition in checked(self.compositions(composer, config, limit)):
            if len(choices) + self.n > MAX_ANSWERS:
                raise RequestError(f"The prompts times n are over the limit of {MAX_ANSWERS}.")
            first = self._first_choice(shared, composition)
            choices.append(first)
            for seed_offset in checked(range(1, self.n)):
                choices.append(first.another(seed_offset))
        return Prepared(self.without_prompt(), choices)

    def _shared_request(self, composer: Composer, config: Config, owner: str) -> Request:
        """Returns a request with no prompt, which holds all that the body's prompts share."""
        # A stop string could only cut the JSON, which ends by itself.
        stops = [] if self.answer_schema() else self.stop
        return Request(
            prompt=(),
            max_tokens=self._max_tokens(config),
            sampling=self.sampling(composer),
            stops=tuple(stops),
            owner=f"{owner} {self.cache_salt}" if self.cache_salt else owner,
            priority=self.priority,
            reuses_cache=config.cache_prompt if self.cache_prompt is None else self.cache_prompt,
            slot=self.id_slot % config.parallel if self.id_slot >= 0 else None,
            logprobs=self.alternatives(),
            scores_prompt=self.scores_prompt(),
            min_indent=self.n_indent,
            line_seconds=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
            pinned=self._pinned(config),
            stop_tokens=composer.stop_tokens(stops),
        )

    def _first_choice(self, shared: Request, composition: Composition) -> Choice:
        parser = composition.parser
        parser.is_streamed = self.stream
        if self.repeats_start():
            parser.begin_with(composition.said)
        request = replace(
            shared,
            prompt=tuple(composition.tokens),
            tiles=tuple(composition.tiles),
            stops=(*shared.stops, *composition.stops),
            shown_tokens=composition.shown_tokens,
        )
        return Choice(
            request=request,
            parser=parser,
            grammar=composition.grammar,
            begun=composition.begun,
            strict=composition.strict,
        )

    def _max_tokens(self, config: Config) -> int | None:
        """Returns the first limit that is set, of the request's four and then the daemon's."""
        limits = (
            self.max_output_tokens,
            self.max_completion_tokens,
            self.max_tokens,
            self.n_predict,
            config.n_predict,
        )
        for limit in limits:
            if limit == _UNTIL_FULL:
                return None
            if limit not in (None, -1):
                return limit
        return None

    def _pinned(self, config: Config) -> Pinned | None:
        n_max = self.speculative.n_max if self.n_max is None else self.n_max
        p_min = self.speculative.p_min if self.p_min is None else self.p_min
        if n_max is None and p_min is None:
            return None
        if n_max is None:
            n_max = config.spec_draft_n_max or _PINNED_LENGTH
        if p_min is None:
            p_min = config.spec_draft_p_min or 0.0
        return Pinned(n_max=n_max, p_min=p_min)


class Continuing(Body):
    """The last message of such a body may be the start of its answer."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        name: harmless for name, harmless in Body.UNSUPPORTED.items() if name != "echo"
    }

    echo: bool = False
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _take_other_switches_for_thinking(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        variables = thinking_variables(body)
        given_variables = body.get("chat_template_kwargs") or {}
        if not variables or not isinstance(given_variables, dict):
            return body
        return body | {"chat_template_kwargs": variables | given_variables}

    def repeats_start(self) -> bool:
        """As in llama-server, only a stream without `echo` leaves the answer's start out."""
        return self.echo or not self.stream


class AgentBody(Continuing):
    """Its protocol has one answer to a request, and no place for llama-server's own fields."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Continuing.UNSUPPORTED | {"n": [1], "n_cmpl": [1]}

    thinking_budget_tokens: ThinkingBudget = Field(
        -1, validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens")
    )

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, body: Any) -> Any:
        """llama-server takes its own fields, such as `seed`, under this key."""
        if not isinstance(body, dict):
            return body
        extra = body.get("extra_params")
        return body | extra if isinstance(extra, dict) else body

    def thinking_budget(self) -> int | None:
        return None if self.thinking_budget_tokens < 0 else self.thinking_budget_tokens


@dataclass(frozen=True, slots=True)
class Prepared:
    body: Body
    """This is the copy that `without_prompt` makes."""
    choices: list[Choice]
    """Each prompt's `n` answers come together, in the order of the prompts."""


def schema_of(document: Json, is_strict: bool = True) -> Schema:
    """As in llama-server, an empty schema asks for any object."""
    return Schema(document or {"type": "object"}, is_strict)


def tokens_of(
    pieces: list[str | int],
    vocabulary: LlamaVocabulary,
    limit: int,
    add_special: bool,
    parse_special: bool = True,
) -> list[int]:
    """Returns the tokens of a prompt whose pieces are text or token ids."""
    tokens: list[int] = []
    for index, piece in enumerate(checked(pieces)):
        if len(tokens) > limit:
            estimated_total = len(tokens) * len(pieces) // index
            raise TooManyTokensError(estimated_total, limit)
        if isinstance(piece, int):
            tokens.append(vocabulary.check(piece))
        else:
            tokens += vocabulary.tokenize(
                piece,
                add_special=add_special and index == 0,
                parse_special=parse_special,
                limit=limit,
            )
    return tokens
