"""What `/generate` says of one answer: its rounds, and the classic analysis of them."""

from dataclasses import dataclass
from typing import Any, Literal

from spectune.runtime.model import Vocabulary
from spectune.runtime.sampling.transcript import Transcript
from spectune.runtime.step import Round
from spectune.tuner.server.job import Job
from spectune.tuner.telemetry.time_split import TimeSplit

Json = dict[str, Any]
Mode = Literal["baseline", "speculative", "auto"]


@dataclass(frozen=True, slots=True)
class Detail:
    """Holds what it takes to answer `"detail": true`."""

    vocabulary: Vocabulary
    split: TimeSplit
    started_unix_seconds: float
    """This tells daemons apart, so that a client never compares the runs of two."""


class GenerationStats:
    """Collects the rounds of one answer.

    The prefill yields the first token, so it counts as a round that proposed nothing. Every target
    call is then a round, and every round yields one token more than it accepted.
    """

    def __init__(self, job: Job, mode: Mode, gamma: int, detail: Detail | None) -> None:
        self._job = job
        self._mode = mode
        self._gamma = gamma
        self._detail = detail
        self._transcript = Transcript(())
        self._texts: list[str] = []
        self._rounds: list[dict[str, int]] = []

    def add(self, round_: Round) -> list[Json]:
        """Records the round, and returns its events."""
        self._texts.append(round_.text)
        tokens_event = {"type": "tokens", "text": round_.text, "count": len(round_.tokens)}
        if self._detail:
            tokens_event |= self._pieces(round_, self._detail.vocabulary)
        if self._mode == "baseline":
            return [tokens_event]
        self._rounds.append({"proposed": len(round_.draft.nodes), "accepted": round_.accepted})
        return [tokens_event, {"type": "round", **self._rounds[-1]}]

    def result(self) -> Json:
        job = self._job
        result = {
            "mode": self._mode,
            "text": "".join(self._texts),
            "total_time_ms": 1000 * (job.last_token_at - job.started_at),
            "target_calls": len(self._texts),
            "tokens_generated": job.generated_tokens,
            "rounds": self._rounds,
        }
        if self._detail:
            result["time_split_ms"] = self._time_split(self._detail.split)
            result["disturbed_steps"] = self._detail.split.disturbed_steps
            result["started_unix_seconds"] = self._detail.started_unix_seconds
        if self._mode == "baseline":
            return result
        return result | self._analysis()

    def _analysis(self) -> Json:
        """Returns the measured acceptance rate and cost ratio, and the speedup they predict."""
        job = self._job
        gamma = self._gamma if self._mode == "speculative" else None
        alpha = _ratio(job.accepted_tokens, job.drafted_tokens)
        cost = _ratio(job.draft_seconds * job.target_calls, job.drafted_tokens * job.target_seconds)
        predicted = None
        if alpha is not None and gamma is not None and cost is not None:
            predicted = classic_speedup(alpha, gamma, cost)
        return {
            "round_texts": self._texts,
            "gamma": gamma,
            "alpha_hat": alpha,
            "c_hat": cost,
            "predicted_speedup": predicted,
            "draft_time_ms": 1000 * job.draft_seconds,
            "target_time_ms": 1000 * job.target_seconds,
        }

    def _time_split(self, split: TimeSplit) -> Json:
        # With no draft, that phase only lays out the batch.
        draft_seconds = 0.0 if self._mode == "baseline" else split.draft_seconds
        decode_seconds = self._job.last_token_at - self._job.first_token_at
        return {
            "draft": 1000 * draft_seconds,
            "draft_prefill": 1000 * split.draft_prefill_seconds,
            "verify": 1000 * split.verify_seconds,
            "rest": 1000 * max(0.0, decode_seconds - draft_seconds - split.verify_seconds),
        }

    def _pieces(self, round_: Round, vocabulary: Vocabulary) -> Json:
        """Returns each token's text and drafter, and the text that the target rejected."""
        drafters = [round_.draft.nodes[node].drafter for node in round_.path]
        pieces = []
        for index, token in enumerate(round_.tokens):
            piece = b"" if vocabulary.is_end(token) else vocabulary.piece(token)
            drafter = drafters[index] if index < len(drafters) else None
            pieces.append({"text": self._transcript.add(piece), "drafter": drafter})
        return {
            "pieces": pieces,
            "rejected": _rejected_text(round_, vocabulary),
            "decode_time_ms": 1000 * (self._job.last_token_at - self._job.first_token_at),
        }


def _rejected_text(round_: Round, vocabulary: Vocabulary) -> str:
    """Returns the text of the draft's likeliest branch that was not taken."""
    draft = round_.draft
    node = round_.path[-1] if round_.path else -1
    rejected = b""
    while node in draft.parents:
        node = draft.parents.index(node)  # This is its first child.
        rejected += vocabulary.piece(draft.nodes[node].token)
    return rejected.decode(errors="replace")


def classic_speedup(alpha: float, gamma: int, cost: float) -> float:
    """Returns (1 − alpha^(gamma + 1)) / ((1 − alpha)(gamma × cost + 1)).

    alpha is the acceptance rate, gamma the draft's length, and cost the time to draft one token
    over that of a target call. It is computed as a sum, which also holds where alpha is 1.

    >>> classic_speedup(0.5, 2, 0.125), classic_speedup(1, 4, 0.25)
    (1.4, 2.5)
    """
    return sum(alpha**power for power in range(gamma + 1)) / (gamma * cost + 1)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
