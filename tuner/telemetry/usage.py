"""What one request has used, and when."""

import time
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from spectune.runtime.request import Request
from spectune.runtime.step import Round, Step
from spectune.tuner.telemetry.status import Prefill

Ending = Literal["stop", "length", "cancelled", "error"]


class Caller(NamedTuple):
    request_id: str = ""
    key_name: str = ""


@dataclass(slots=True)
class Usage:
    """Only the loop writes to it. The handler reads the counts after the last reply."""

    request: Request
    _: KW_ONLY
    caller: Caller = field(default_factory=Caller)
    ending: Ending | None = None
    number: int = field(default_factory=count().__next__)
    queued_at: float = field(default_factory=time.perf_counter)
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    target_calls: int = 0
    target_seconds: float = 0.0
    draft_passes: int = 0
    draft_seconds: float = 0.0
    """These four count whole steps, which other requests may share, after the first token."""
    decode_seconds: float = 0.0
    target_only_seconds: float = 0.0
    """The time of its steps that were no prefill, and what their tokens would take undrafted."""

    @property
    def queue_seconds(self) -> float:
        return (self.started_at or time.perf_counter()) - self.queued_at

    @property
    def speedup(self) -> float | None:
        if not (self.decode_seconds and self.target_only_seconds):
            return None
        return self.target_only_seconds / self.decode_seconds

    @property
    def tokens_per_second(self) -> float | None:
        """Returns the speed from the first token on, since that token comes with the prompt."""
        seconds = self.last_token_at - self.first_token_at
        return (self.generated_tokens - 1) / seconds if seconds > 0 else None

    def prefill(self) -> Prefill:
        """Returns how far its prompt has come. At least one chunk must have been prefilled."""
        return Prefill(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.cached_tokens,
            prefilled_tokens=self.prefilled_tokens,
            seconds=self.last_token_at - self.started_at,
        )

    def skip(self, seconds: float, until: float) -> None:
        """Leaves out a pause that was over by the time `until`."""
        phase_started_at = self.first_token_at or self.started_at
        seconds = max(0.0, min(seconds, until - phase_started_at))
        self.queued_at += seconds
        self.started_at += seconds
        if self.first_token_at:
            self.first_token_at += seconds

    def add(self, round_: Round, step: Step, plain_step_seconds: float) -> None:
        if not step.is_prefill:
            self.decode_seconds += step.seconds
            self.target_only_seconds += len(round_.tokens) * plain_step_seconds
        if not self.last_token_at:
            self.cached_tokens = round_.depth
        self.last_token_at = time.perf_counter()
        if self.generated_tokens:
            self.target_calls += 1
            self.target_seconds += step.target_seconds
            self.draft_passes += len(step.draft_passes)
            self.draft_seconds += step.seconds - step.target_seconds
        else:
            self.first_token_at = self.last_token_at
        self.prefilled_tokens += round_.prefill_tokens
        self.generated_tokens += len(round_.tokens)
        self.drafted_tokens += len(round_.draft.nodes)
        self.accepted_tokens += round_.accepted
