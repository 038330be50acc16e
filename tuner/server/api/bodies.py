"""The fields that every generating route takes. Unknown fields are ignored."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    model_validator,
)

from spectune.runtime.checkpoints import checked, checking
from spectune.runtime.grammar.gbnf import from_gbnf
from spectune.runtime.grammar.source import Grammar, Schema
from spectune.runtime.llama.vocabulary import LlamaVocabulary, TooManyTokensError
from spectune.runtime.request import Pinned, Request
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.parser import OutputParser
from spectune.tuner.config import Config
from spectune.tuner.config.fields import Length, Share
from spectune.tuner.config.requests import AnswerLimit
from spectune.tuner.server.api.answer import Answer, Json, Writer
from spectune.tuner.server.api.sampling import SamplingFields
from spectune.tuner.server.api.shapes import Alternatives, Shape, Stops

_PINNED_LENGTH = 3
"""llama-server's draft length, for a request that pins only the threshold."""
_UNTIL_FULL = -2
"""llama.cpp's length for an answer that may fill the context. -1 leaves the length to -n."""
_FOR_WRITERS = {"stream", "stream_options", "timings_per_token", "return_tokens"}
_FOR_WRITERS |= {"stop", "ignore_eos", "n_probs", "grammar"}


class Speculative(Shape):
    n_max: Length | None = None
    p_min: Share | None = None


class Body(SamplingFields):
    """A dialect says what its prompt is, and how its answer is written."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "n_cmpl": [1],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "functions": [[]],
        "lora": [[]],
        "post_sampling_probs": [False],
    }

    stream: bool = False
    timings_per_token: bool = False
    max_tokens: AnswerLimit | None = None
    max_completion_tokens: AnswerLimit | None = None
    n_predict: AnswerLimit | None = None
    stop: Stops = []
    n_probs: Alternatives = 0
    grammar: str = ""
    json_schema: Json | None = None
    speculative: Speculative = Speculative()
    n_max: Annotated[Length | None, Field(alias="speculative.n_max")] = None
    p_min: Annotated[Share | None, Field(alias="speculative.p_min")] = None

    @model_validator(mode="after")
    def _has_one_grammar(self) -> Self:
        if self.grammar and self.answer_schema():
            raise ValueError("grammar and a JSON schema cannot be used together")
        return self

    def compose(self, composer: Composer, limit: int) -> Composition:
        """`limit` is how many tokens of the prompt are worth reading."""
        raise NotImplementedError

    def repeats_start(self) -> bool:
        """Whether the answer begins with what the prompt holds of it."""
        return False

    def writer(self, answer: Answer) -> Writer:
        raise NotImplementedError

    def answer_schema(self) -> Schema | None:
        return None if self.json_schema is None else schema_of(self.json_schema)

    def answer_grammar(self) -> Grammar | None:
        return from_gbnf(self.grammar) if self.grammar else self.answer_schema()

    def alternatives(self) -> int | None:
        """How many other tokens to give with each log-probability, if those are wanted."""
        return self.n_probs or None

    def prepare(self, composer: Composer, config: Config, owner: str, limit: int) -> "Prepared":
        """Renders and tokenizes, so it belongs on a worker thread."""
        composed = self.compose(composer, limit)
        if self.repeats_start():
            composed.parser.begin_with(composed.said)
        request = Request(
            prompt=tuple(composed.tokens),
            max_tokens=self._max_tokens(config),
            sampling=self.sampling(composer),
            stops=(*self.stop, *composed.stops),
            owner=owner,
            logprobs=self.alternatives(),
            pinned=self._pinned(config),
            shown_tokens={**composer.shown_tokens, **composed.shown_tokens},
            stop_tokens=composer.stop_tokens(self.stop),
        )
        kept = {name: value for name, value in self if name in _FOR_WRITERS}
        brief = self.model_construct(**kept)
        return Prepared(brief, request, composed.parser, composed.grammar, composed.begun)

    def _max_tokens(self, config: Config) -> int | None:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict, config.n_predict)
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

    def repeats_start(self) -> bool:
        """As in llama-server."""
        return self.echo or not self.stream


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request that lacks only its compiled grammar, and what is needed to write its answer."""

    body: Body
    """Without the prompt, which would stay in memory for as long as the request waits."""
    request: Request
    parser: OutputParser
    grammar: Grammar | None
    begun: str

    def compiled(self, composer: Composer) -> Request:
        if not self.grammar:
            return self.request
        with checking(None):  # The compiler tokenizes from native code, which must not be unwound.
            constraint = composer.compiler.compile(self.grammar, self.begun)
        return replace(self.request, constraint=constraint)


def schema_of(document: Json, is_strict: bool = False) -> Schema:
    """As in llama-server, an empty schema asks for any object."""
    return Schema(document or {"type": "object"}, is_strict)


def prompt_of(pieces: list[str | int], vocabulary: LlamaVocabulary, limit: int) -> list[int]:
    """An empty prompt is the start of a text, if the model has a token for that."""
    tokens = tokens_of(pieces, vocabulary, limit, add_special=True)
    return tokens or [vocabulary.bos] * (vocabulary.bos >= 0)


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
