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

_MIN_LOGPROB = -9999.0
"""JSON has no infinity. This is what OpenAI sends for it."""


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str = ""
    id: str = field(default_factory=lambda: new_id("call_"))


class Answer:
    """Holds what the model has generated so far: its tokens, and the parts parsed from them."""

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
        """These came with the latest round."""
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._context_size = composer.context_size
        self._parser = choice.parser.another()
        self._check = SchemaCheck(composer.compiler, choice.strict) if choice.strict else None
        self._piece = partial(_piece, job.request.shown_tokens, composer.vocabulary)
        self._logprobs = TextLogprobs(self._piece, has_stops=bool(job.request.stops))

    @property
    def fills_context(self) -> bool:
        """Says whether the end of the context cut it short."""
        is_full = self.prompt_tokens + len(self.tokens) >= self._context_size
        is_at_own_limit = len(self.tokens) == self.job.request.max_tokens
        return self.finish_reason == "length" and is_full and not is_at_own_limit

    @property
    def ends_in_calls(self) -> bool:
        """Says whether it ends in whole calls. A limit or a stop string may cut the last short."""
        return bool(self.calls) and self.finish_reason == "stop" and self.stop_string is None

    @property
    def has_cut_call(self) -> bool:
        """Says whether a stop string came in the middle of a call's arguments."""
        if self.stop_string is None or not self.calls:
            return False
        return not is_whole_object(self.calls[-1].arguments)

    async def add(self, reply: Reply, round_: Round) -> Iterator[Part]:
        """Adds a round, and returns an iterator over its parts.

        Each part is taken in just before it is yielded, so `calls[-1]` is then that part's call.
        """
        self.tokens += round_.tokens
        self.new_logprobs = self._logprobs.released(round_)
        self.logprobs += self.new_logprobs
        self.finish_reason = reply.finish_reason
        self.stop_string = round_.stop_string
        parts = await self._parser.feed(reply.text, round_.tokens, is_last=reply.is_last)
        if self._check and (reply.is_last or any(isinstance(part, Arguments) for part in parts)):
            await self._check.follow(
                self._parser.message,
                has_stopped=self.finish_reason == "stop",
                is_cut=self.stop_string is not None,
            )
        return self._absorb(parts)

    def _absorb(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            match part:
                case Thought(text):
                    self.thought += text
                case Content(text):
                    self.content += text
                case Call(name, call_id):
                    self.calls.append(ToolCall(name, id=call_id or new_id("call_")))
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
        tokens_per_second = job.tokens_per_second or 0.0
        prefilled_tokens = self.prompt_tokens - job.cached_tokens
        timings = self.prefill_timings(prefilled_tokens, prompt_ms) | {
            "predicted_n": job.generated_tokens,
            "predicted_ms": (job.last_token_at - job.first_token_at) * 1000,
            "predicted_per_token_ms": 1000 / tokens_per_second if tokens_per_second else 0.0,
            "predicted_per_second": tokens_per_second,
            "draft_n": job.drafted_tokens,
            "draft_n_accepted": job.accepted_tokens,
            "queue_ms": 1000 * job.queue_seconds,
        }
        if job.speedup:
            timings["speedup"] = job.speedup
        return timings

    def logprob_entries(self, logprobs: Iterable[Logprob]) -> list[Json]:
        """Returns the JSON of each token's log probability, with those of its alternatives."""
        entries = []
        for sampled in checked(logprobs):
            entry = _logprob_entry(sampled.token, self._logprobs.text_of(sampled), sampled.logprob)
            entry["top_logprobs"] = [
                _logprob_entry(token, self._piece(token), logprob) for token, logprob in sampled.top
            ]
            entries.append(entry)
        return entries


class Writer(ABC):
    """Writes one answer as one protocol's JSON."""

    END = ""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self) -> Json:
        """Returns the finished answer."""

    @abstractmethod
    def chunks(self, parts: Iterator[Part], round_: Round) -> Iterable[Json]:
        """Returns what one round adds to a stream. The last round also adds all that closes it."""

    def empty_chunks(self) -> list[Json]:
        """Returns chunks that add nothing, the last of which can carry the prefill's progress."""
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


def _logprob_entry(token: int, piece: bytes, logprob: float) -> Json:
    return {
        "id": token,
        "token": piece.decode(errors="ignore"),
        "bytes": list(piece),
        "logprob": max(_MIN_LOGPROB, logprob),
    }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
