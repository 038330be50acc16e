"""An answer as every API sees it, and the part that each API writes in its own way."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

from spectune.runtime.model import Logprob, Vocabulary
from spectune.runtime.request import FinishReason
from spectune.runtime.sandbox.cancellation import checked
from spectune.runtime.step import Round
from spectune.tuner.chat.checks import SchemaCheck, is_whole_object
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.parts import Arguments, Call, Content, Part, Thought
from spectune.tuner.server.api.http.errors import error_body
from spectune.tuner.server.api.protocols.common.choice import Choice
from spectune.tuner.server.api.protocols.common.logprobs import TextLogprobs
from spectune.tuner.server.job import Job, Reply

Json = dict[str, Any]

BUILD = f"spectune-{version('spectune')}"

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity. This is what OpenAI sends for it."""


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str = ""
    id: str = field(default_factory=lambda: new_id("call_"))


class Answer:
    """What has been said so far."""

    def __init__(self, job: Job, composer: Composer, choice: Choice) -> None:
        self.job = job
        self.model = composer.model_name
        self.vocabulary = composer.vocabulary
        self.prompt_tokens = len(job.request.prompt)
        self.thought = ""
        self.content = ""
        self.calls: list[ToolCall] = []
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.new_logprobs: list[Logprob] = []
        """Those that came with the latest round."""
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._parser = choice.parser.another()
        self._check = SchemaCheck(composer.compiler, choice.strict) if choice.strict else None
        self._piece = partial(_piece, job.request.shown_tokens, composer.vocabulary)
        self._logprobs = TextLogprobs(self._piece, has_stops=bool(job.request.stops))

    @property
    def ends_in_calls(self) -> bool:
        """A limit or a stop string may have cut the last call short."""
        return bool(self.calls) and self.finish_reason == "stop" and self.stop_string is None

    @property
    def has_cut_call(self) -> bool:
        """Whether a stop string came in the middle of a call's arguments."""
        is_stopped_in_call = self.stop_string is not None and self.calls
        return bool(is_stopped_in_call) and not is_whole_object(self.calls[-1].arguments)

    async def add(self, reply: Reply, round_: Round) -> Iterator[Part]:
        """Takes in each part and then yields it, so `calls[-1]` is the call that it belongs to."""
        self.tokens += round_.tokens
        self.new_logprobs = self._logprobs.released(round_)
        self.logprobs += self.new_logprobs
        self.finish_reason, self.stop_string = reply.finish_reason, round_.stop_string
        parts = await self._parser.feed(reply.text, round_.tokens, is_last=reply.is_last)
        if self._check and (reply.is_last or any(isinstance(each, Arguments) for each in parts)):
            await self._check.follow(
                self._parser.message,
                has_stopped=self.finish_reason == "stop",
                is_cut=self.stop_string is not None,
            )
        return self._taken(parts)

    def _taken(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            match part:
                case Thought(text):
                    self.thought += text
                case Content(text):
                    self.content += text
                case Call(name, own_id):
                    self.calls.append(ToolCall(name, id=own_id or new_id("call_")))
                case Arguments(text):
                    self.calls[-1].arguments += text
            yield part

    def prefill_timings(self, tokens: int, milliseconds: float) -> Json:
        return {
            "cache_n": self.job.cached_tokens,
            "prompt_n": tokens,
            "prompt_ms": milliseconds,
            "prompt_per_token_ms": milliseconds / tokens if tokens else 0.0,
            "prompt_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
            "predicted_n": 0,
            "predicted_ms": 0.0,
            "predicted_per_token_ms": 0.0,
            "predicted_per_second": 0.0,
        }

    def timings(self) -> Json:
        job = self.job
        prompt_ms = (job.first_token_at - job.started_at) * 1000
        speed = job.tokens_per_second or 0.0
        return self.prefill_timings(self.prompt_tokens - job.cached_tokens, prompt_ms) | {
            "predicted_n": job.generated_tokens,
            "predicted_ms": (job.last_token_at - job.first_token_at) * 1000,
            "predicted_per_token_ms": 1000 / speed if speed else 0.0,
            "predicted_per_second": speed,
            "draft_n": job.drafted_tokens,
            "draft_n_accepted": job.accepted_tokens,
        }

    def scored(self, logprobs: Iterable[Logprob]) -> list[Json]:
        return [
            _score(each.token, self._logprobs.text_of(each), each.logprob)
            | {"top_logprobs": [_score(t, self._piece(t), logprob) for t, logprob in each.top]}
            for each in checked(logprobs)
        ]


class Writer(ABC):
    """One API's JSON for one answer."""

    END = ""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self) -> Json:
        """The finished answer."""

    @abstractmethod
    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterable[Json]:
        """What one round adds to a stream. With the last round, all that closes it."""

    def waiting(self) -> list[Json]:
        """Chunks that add nothing, the last of which can carry the prefill's progress."""
        return []

    def ping(self) -> str:
        return ": ping\n\n"

    def event(self, payload: Json) -> str:
        # ASCII, because some clients split a stream on U+2028 and its kin as well as on newlines.
        return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"

    def error(self, status: int, message: str) -> str:
        return self.event(error_body(status, message))


def _piece(shown_tokens: Mapping[int, bytes], vocabulary: Vocabulary, token: int) -> bytes:
    return shown_tokens.get(token) or vocabulary.piece(token)


def _score(token: int, piece: bytes, logprob: float) -> Json:
    return {
        "id": token,
        "token": piece.decode(errors="ignore"),
        "bytes": list(piece),
        "logprob": max(_LEAST_LOGPROB, logprob),
    }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
