"""OpenAI's `/v1/completions`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from spectune.runtime.errors import RequestError
from spectune.runtime.images import Tile
from spectune.runtime.model import Logprob
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.parts import Content, Part
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import Continuing, tokens_of
from spectune.tuner.server.api.protocols.common.prompts import Prompted
from spectune.tuner.server.api.protocols.common.shapes import Alternatives
from spectune.tuner.server.api.protocols.openai import OpenAiBody, OpenAiWriter


def _count(value: Any) -> Any:
    return None if value is False else value


class TextBody(OpenAiBody, Prompted):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        name: harmless for name, harmless in Continuing.UNSUPPORTED.items() if name != "suffix"
    }

    logprobs: Annotated[Alternatives | None, BeforeValidator(_count)] = None
    echo: bool = False
    suffix: str = ""

    @model_validator(mode="after")
    def _scores_only_whole(self) -> Self:
        if self.stream and self.scores_prompt():
            raise ValueError("echo with logprobs is not supported in a stream")
        return self

    def tokenize(
        self, pieces: list[str | int], composer: Composer, limit: int
    ) -> tuple[list[int], list[Tile]]:
        """With a suffix, the answer is the text between the prompt and that."""
        if not self.suffix:
            return super().tokenize(pieces, composer, limit)
        vocabulary = composer.vocabulary
        fim = vocabulary.fim
        if not vocabulary.can_infill:
            raise RequestError("suffix is not supported: this model has no tokens for infill.")
        framed = [fim["pre"], *pieces, fim["suf"], self.suffix, fim["mid"]]
        if vocabulary.adds_bos:
            framed.insert(0, vocabulary.bos)
        return tokens_of(framed, vocabulary, limit, add_special=False, parse_special=False), []

    def alternatives(self) -> int | None:
        return super().alternatives() if self.logprobs is None else self.logprobs

    def repeats_start(self) -> bool:
        return self.echo

    def scores_prompt(self) -> bool:
        return self.echo and self.alternatives() is not None

    def writer(self, answer: Answer) -> Writer:
        return TextWriter(answer, self.stream_options)


class TextWriter(OpenAiWriter):
    ALWAYS_SENDS_USAGE = True
    ID_PREFIX = "cmpl-"
    WHOLE_KIND = "text_completion"
    CHUNK_KIND = "text_completion"
    _text_offset = 0

    def whole_choice(self) -> Json:
        return {"text": self.answer.content}

    def chunk_choices(self, parts: Iterator[Part]) -> Iterable[Json]:
        return [{"text": part.text} for part in parts if isinstance(part, Content)]

    def empty_choice(self) -> Json:
        return {"text": ""}

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        """Returns OpenAI's lists for this route, and without echo also llama-server's `content`."""
        answer = self.answer
        job = answer.job
        if not job.request.scores_prompt:
            entries = answer.logprob_entries(logprobs)
            return {"content": entries} | self._lists(entries)
        first = Logprob(job.request.prompt[0], 0.0, ())
        with_prompt = [first, *job.prompt_logprobs, *logprobs]
        lists = self._lists(answer.logprob_entries([logprob])[0] for logprob in with_prompt)
        # Nothing predicts the first token.
        lists["token_logprobs"][0] = None
        lists["top_logprobs"][0] = None
        return lists

    def _lists(self, entries: Iterable[Json]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            top = {other["token"]: other["logprob"] for other in reversed(entry["top_logprobs"])}
            lists["tokens"].append(entry["token"])
            lists["token_logprobs"].append(entry["logprob"])
            lists["top_logprobs"].append(top)
            lists["text_offset"].append(self._text_offset)
            # The offset is in characters, so UTF-8's continuation bytes do not count.
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
        return lists
