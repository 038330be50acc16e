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
        logprobs = self.answer.new_logprobs
        if logprobs and not additions:  # Text that the parser holds back still has its tokens.
            additions = [self.nothing()]
        for each in additions:
            yield self._chunk(self._choice(each, logprobs if each is additions[-1] else ()))
        if self.answer.finish_reason:
            last = self._chunk(self._choice(self.nothing(), (), self._finish_reason()))
            usage = {"usage": self._usage()}
            if self._includes_usage:
                yield from (last, self._chunk() | usage)
            else:
                yield last | usage if self.ALWAYS_COUNTS else last

    def waiting(self) -> list[Json]:
        return [self._chunk(self._choice(self.nothing(), ()))]

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.CHUNK_KIND, "choices": choices}

    def _choice(self, said: Json, logprobs: Sequence[Logprob], finish: str | None = None) -> Json:
        request = self.answer.job.request
        scores = self.logprobs(logprobs) if logprobs or request.scores_prompt else None
        return {"index": 0, **said, "logprobs": scores, "finish_reason": finish}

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
