"""What OpenAI's chat and text completions share, and `/v1/completions` itself."""
# ruff: noqa: RUF012  (pydantic copies defaults)

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from spectune.runtime.grammar.source import Schema
from spectune.runtime.model import Logprob
from spectune.runtime.step import Round
from spectune.tuner.chat.composer import Composer, Composition
from spectune.tuner.chat.parts import Content, Part
from spectune.tuner.server.api.answer import BUILD, Answer, Json, Writer, new_id
from spectune.tuner.server.api.bodies import Body, prompt_of, schema_of
from spectune.tuner.server.api.shapes import Alternatives, Prompt, Shape


class StreamOptions(Shape):
    include_usage: bool = False


class NamedSchema(Shape):
    schema_: Annotated[Json, Field(alias="schema")] = {}
    strict: bool = False


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class OpenAiBody(Body):
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def answer_schema(self) -> Schema | None:
        if self.response_format.type == "text":
            return super().answer_schema()
        named = self.response_format.json_schema or self.response_format
        return schema_of(named.schema_ or self.json_schema or {}, named.strict)


class OpenAiWriter(Writer):
    END = "data: [DONE]\n\n"
    ALWAYS_COUNTS = False
    """Whether a stream ends with `usage` unasked, as llama-server's text completions do."""
    ID_PREFIX: str
    WHOLE_KIND: str
    CHUNK_KIND: str

    def __init__(self, answer: Answer, options: StreamOptions) -> None:
        super().__init__(answer)
        self._includes_usage = options.include_usage
        self._head = {
            "id": new_id(self.ID_PREFIX),
            "created": int(time.time()),
            "model": answer.model,
            "system_fingerprint": BUILD,
        }

    @abstractmethod
    def said(self) -> Json:
        """The whole answer's choice."""

    @abstractmethod
    def additions(self, parts: Iterator[Part]) -> Iterable[Json]:
        """A choice for each chunk that these parts make."""

    @abstractmethod
    def nothing(self) -> Json:
        """A chunk's choice that adds no text."""

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        return {"content": self.answer.scored(logprobs)}

    def whole(self) -> Json:
        choice = self._choice(self.said(), self.answer.logprobs, self._finish_reason())
        counts = {"usage": self._usage(), "timings": self.answer.timings()}
        return {**self._head, "object": self.WHOLE_KIND, "choices": [choice], **counts}

    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterator[Json]:
        additions = list(self.additions(parts))
        if round_.logprobs and not additions:  # Text that is held back still has its tokens.
            additions = [self.nothing()]
        for each in additions:
            yield self._chunk(self._choice(each, round_.logprobs if each is additions[-1] else ()))
        if self.answer.finish_reason:
            last = self._chunk(self._choice(self.nothing(), (), self._finish_reason()))
            usage = {"usage": self._usage()}
            if self._includes_usage:
                yield from (last, self._chunk() | usage)
            else:
                yield last | usage if self.ALWAYS_COUNTS else last

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.CHUNK_KIND, "choices": choices}

    def _choice(self, said: Json, logprobs: Sequence[Logprob], finish: str | None = None) -> Json:
        scores = self.logprobs(logprobs) if logprobs else None
        return {"index": 0, **said, "logprobs": scores, "finish_reason": finish}

    def _finish_reason(self) -> str | None:
        return "tool_calls" if self.answer.ends_in_calls else self.answer.finish_reason

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": len(answer.tokens),
            "total_tokens": answer.prompt_tokens + len(answer.tokens),
            "prompt_tokens_details": {"cached_tokens": answer.job.cached_tokens},
        }


def _count(value: Any) -> Any:
    return None if value is False else value


class TextBody(OpenAiBody):
    prompt: Prompt
    logprobs: Annotated[Alternatives | None, BeforeValidator(_count)] = None

    def alternatives(self) -> int | None:
        return super().alternatives() if self.logprobs is None else self.logprobs

    def compose(self, composer: Composer, limit: int) -> Composition:
        tokens = prompt_of(self.prompt, composer.vocabulary, limit)
        return Composition(tokens, self.answer_grammar())

    def writer(self, answer: Answer) -> Writer:
        return TextWriter(answer, self.stream_options)


class TextWriter(OpenAiWriter):
    ALWAYS_COUNTS = True
    ID_PREFIX = "cmpl-"
    WHOLE_KIND = CHUNK_KIND = "text_completion"
    _offset = 0

    def said(self) -> Json:
        return {"text": self.answer.content}

    def additions(self, parts: Iterator[Part]) -> Iterable[Json]:
        return [{"text": part.text} for part in parts if isinstance(part, Content)]

    def nothing(self) -> Json:
        return {"text": ""}

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        """llama-server's `content`, and beside it the lists that OpenAI has on this route."""
        scored, offsets = self.answer.scored(logprobs), []
        for each in scored:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in each["bytes"])
        return {
            "content": scored,
            "tokens": [each["token"] for each in scored],
            "token_logprobs": [each["logprob"] for each in scored],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in reversed(each["top_logprobs"])}
                for each in scored
            ],
            "text_offset": offsets,
        }
