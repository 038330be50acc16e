"""OpenAI's `/v1/completions`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from spectune.runtime.model import Logprob
from spectune.tuner.chat.parts import Content, Part
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import Continuing
from spectune.tuner.server.api.protocols.common.prompts import Prompted
from spectune.tuner.server.api.protocols.common.shapes import Alternatives
from spectune.tuner.server.api.protocols.openai import OpenAiBody, OpenAiWriter


def _count(value: Any) -> Any:
    return None if value is False else value


class TextBody(OpenAiBody, Prompted):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Continuing.UNSUPPORTED

    logprobs: Annotated[Alternatives | None, BeforeValidator(_count)] = None
    echo: bool = False

    @model_validator(mode="after")
    def _scores_only_whole(self) -> Self:
        if self.stream and self.scores_prompt():
            raise ValueError("echo with logprobs is not supported in a stream")
        return self

    def alternatives(self) -> int | None:
        return super().alternatives() if self.logprobs is None else self.logprobs

    def repeats_start(self) -> bool:
        return self.echo

    def scores_prompt(self) -> bool:
        return self.echo and self.alternatives() is not None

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
        """The lists that OpenAI has on this route, and without echo llama-server's `content`."""
        answer, job = self.answer, self.answer.job
        if not job.request.scores_prompt:
            scored = answer.scored(logprobs)
            return {"content": scored} | self._lists(scored)
        logprobs = [Logprob(job.request.prompt[0], 0.0, ()), *job.prompt_logprobs, *logprobs]
        lists = self._lists(answer.scored([each])[0] for each in logprobs)
        lists["token_logprobs"][0] = lists["top_logprobs"][0] = None  # Nothing predicts the first.
        return lists

    def _lists(self, scored: Iterable[Json]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for each in scored:
            top = {other["token"]: other["logprob"] for other in reversed(each["top_logprobs"])}
            values = (each["token"], each["logprob"], top, self._offset)
            for column, value in zip(lists.values(), values, strict=True):
                column.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in each["bytes"])
        return lists
