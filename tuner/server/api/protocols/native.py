"""llama-server's own `/completion`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Annotated, Any, ClassVar

from pydantic import Field

from spectune.runtime.images import is_cell
from spectune.runtime.model import Logprob
from spectune.runtime.sampling_params import Sampling
from spectune.runtime.step import Round
from spectune.tuner.chat.parts import Content, Part
from spectune.tuner.server.api.protocols.common.answer import Answer, Json, Writer
from spectune.tuner.server.api.protocols.common.bodies import Body
from spectune.tuner.server.api.protocols.common.prompts import Prompted
from spectune.tuner.server.api.protocols.common.shapes import Many, Name

_MAX_FIELDS = 64
_SETTINGS = {"stop", "stream", "ignore_eos", "n_probs", "grammar"}
"""An answer repeats these fields of its request, beside the samplers' settings."""


class NativeFields(Body):
    FOR_WRITERS: ClassVar[set[str]] = {
        *Body.FOR_WRITERS,
        *_SETTINGS,
        "return_tokens",
        "response_fields",
    }

    return_tokens: bool = False
    response_fields: Annotated[Many[Name], Field(max_length=_MAX_FIELDS)] = []

    def writer(self, answer: Answer) -> Writer:
        return NativeWriter(answer, self)


class NativeBody(NativeFields, Prompted):
    pass


class NativeWriter(Writer):
    def __init__(self, answer: Answer, body: NativeFields) -> None:
        super().__init__(answer)
        self._body = body

    def whole(self) -> Json:
        answer = self.answer
        tokens = answer.tokens if self._body.return_tokens else []
        payload = self._payload(answer.content, tokens, answer.logprobs)
        payload |= self._ending()
        payload["timings"] = answer.timings()
        if not self._body.response_fields:
            return payload
        selected = {path: _value_at(path, payload) for path in self._body.response_fields}
        return {path: value for path, value in selected.items() if value is not None}

    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterator[Json]:
        text = "".join(part.text for part in parts if isinstance(part, Content))
        yield self._payload(text, round_.tokens, self.answer.new_logprobs)
        if self.answer.finish_reason:
            yield self._payload("", [], []) | self._ending()

    def empty_chunks(self) -> list[Json]:
        return [self._payload("", [], [])]

    def _payload(self, text: str, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Json:
        payload: Json = {
            "index": 0,
            "content": text,
            "tokens": tokens,
            "id_slot": self.answer.job.slot,
            "stop": False,
            "tokens_predicted": len(self.answer.tokens),
            "tokens_evaluated": self.answer.prompt_tokens,
        }
        if logprobs:
            payload["completion_probabilities"] = self.answer.logprob_entries(logprobs)
        return payload

    def _ending(self) -> Json:
        answer = self.answer
        request = answer.job.request
        is_limited = answer.finish_reason == "length"
        if is_limited:
            stop_type = "limit"
        elif answer.stop_string:
            stop_type = "word"
        else:
            stop_type = "eos"
        settings = settings_of(request.sampling, request.max_tokens)
        settings |= self._body.model_dump(include=_SETTINGS)
        text_tokens = filterfalse(is_cell, request.prompt)
        prompt = b"".join(map(answer.vocabulary.special_piece, text_tokens))
        return {
            "stop": True,
            "model": answer.model,
            "prompt": prompt.decode(errors="replace"),
            "generation_settings": settings,
            "has_new_line": "\n" in answer.content,
            "truncated": is_limited and len(answer.tokens) != request.max_tokens,
            "stop_type": stop_type,
            "stopping_word": answer.stop_string or "",
            "tokens_cached": answer.prompt_tokens + max(0, len(answer.tokens) - 1),
        }


def _value_at(path: str, value: Any) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def settings_of(sampling: Sampling, max_tokens: int | None) -> Json:
    limit = -1 if max_tokens is None else max_tokens
    logit_bias = [{"token": token, "bias": bias} for token, bias in sampling.logit_bias.items()]
    return sampling.settings() | {
        "seed": -1 if sampling.seed is None else sampling.seed,
        "logit_bias": logit_bias,
        "max_tokens": limit,
        "n_predict": limit,
    }
