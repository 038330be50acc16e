"""What OpenAI's chat and text completions share."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from spectune.runtime.model import Logprob
from spectune.runtime.step import Round
from spectune.tuner.chat.parts import Part
from spectune.tuner.server.api.protocols.common.answer import BUILD, Answer, Json, Writer, new_id
from spectune.tuner.server.api.protocols.common.bodies import Body
from spectune.tuner.server.api.protocols.common.merger import ChoicesMerger, Merger
from spectune.tuner.server.api.protocols.common.shapes import Shape


class StreamOptions(Shape):
    include_usage: bool = False


class OpenAiBody(Body):
    FOR_WRITERS: ClassVar[set[str]] = Body.FOR_WRITERS | {"stream_options"}

    stream_options: StreamOptions = StreamOptions()

    def merger(self) -> Merger:
        return ChoicesMerger(self.n)


class OpenAiWriter(Writer):
    END = "data: [DONE]\n\n"
    ALWAYS_SENDS_USAGE = False
    """Whether a stream ends with `usage` unasked, as llama-server's text completions do."""
    ID_PREFIX: str
    WHOLE_KIND: str
    CHUNK_KIND: str

    def __init__(self, answer: Answer, options: StreamOptions) -> None:
        super().__init__(answer)
        self._includes_usage = options.include_usage
        self._common_fields = {
            "id": new_id(self.ID_PREFIX),
            "created": int(time.time()),
            "model": answer.model,
            "system_fingerprint": BUILD,
        }

    @abstractmethod
    def whole_choice(self) -> Json:
        """Returns the protocol's own fields of the whole answer's choice."""

    @abstractmethod
    def chunk_choices(self, parts: Iterator[Part]) -> Iterable[Json]:
        """Returns those fields for each chunk that these parts make."""

    @abstractmethod
    def empty_choice(self) -> Json:
        """Returns those fields for a chunk that adds no text."""

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        return {"content": self.answer.logprob_entries(logprobs)}

    def whole(self) -> Json:
        choice = self._choice(self.whole_choice(), self.answer.logprobs, self._finish_reason())
        return {
            **self._common_fields,
            "object": self.WHOLE_KIND,
            "choices": [choice],
            "usage": self._usage(),
            "timings": self.answer.timings(),
        }

    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterator[Json]:
        choices = list(self.chunk_choices(parts))
        logprobs = self.answer.new_logprobs
        if logprobs and not choices:  # Text that the parser holds back still has its tokens.
            choices = [self.empty_choice()]
        for fields in choices:
            is_last = fields is choices[-1]
            choice = self._choice(fields, logprobs if is_last else ())
            yield self._chunk(choice)
        if self.answer.finish_reason:
            yield from self._closing_chunks()

    def _closing_chunks(self) -> list[Json]:
        choice = self._choice(self.empty_choice(), (), self._finish_reason())
        last = self._chunk(choice)
        usage = {"usage": self._usage()}
        if self._includes_usage:
            return [last, self._chunk() | usage]
        if self.ALWAYS_SENDS_USAGE:
            return [last | usage]
        return [last]

    def empty_chunks(self) -> list[Json]:
        return [self._chunk(self._choice(self.empty_choice(), ()))]

    def _chunk(self, *choices: Json) -> Json:
        return {**self._common_fields, "object": self.CHUNK_KIND, "choices": choices}

    def _choice(
        self, fields: Json, logprobs: Sequence[Logprob], finish_reason: str | None = None
    ) -> Json:
        logprobs_json = None
        if logprobs or self.answer.job.request.scores_prompt:
            logprobs_json = self.logprobs(logprobs)
        return {"index": 0, **fields, "logprobs": logprobs_json, "finish_reason": finish_reason}

    def _finish_reason(self) -> str | None:
        if self.answer.has_cut_call:
            return "length"
        return "tool_calls" if self.answer.ends_in_calls else self.answer.finish_reason

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": len(answer.tokens),
            "total_tokens": answer.prompt_tokens + len(answer.tokens),
            "prompt_tokens_details": {"cached_tokens": answer.job.cached_tokens},
        }
