"""Recorded answers and a cost table, standing where the real models stand."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spectune.runtime.model import Feed, Row
from spectune.runtime.sampler import Sampler
from spectune.runtime.step import Guess

END_TOKEN = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Recording:
    prompt: tuple[int, ...]
    output: tuple[int, ...]
    guesses: tuple[Guess, ...]
    """The draft model's guess at each output token, given the true tokens before it."""


class VirtualClock:
    """Advances only by modelled costs. `now` carries timing noise; `true_seconds` does not."""

    def __init__(self, noise: float = 0.0, seed: int = 0) -> None:
        self.now = 0.0
        self.true_seconds = 0.0
        self.slowdown = 1.0
        self._noise = noise
        self._random = random.Random(seed)

    def __call__(self) -> float:
        return self.now

    def spend(self, seconds: float) -> None:
        seconds *= self.slowdown
        self.true_seconds += seconds
        self.now += seconds * (self._random.lognormvariate(0, self._noise) if self._noise else 1)


class RecordedVocabulary:
    def piece(self, token: int) -> bytes:
        return b""

    def is_end(self, token: int) -> bool:
        return token == END_TOKEN


class _RecordedRow(NamedTuple):
    recording: Recording

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        return self.recording.output[len(history) - len(self.recording.prompt)]

    def guess(self, sampler: Sampler, position: int) -> Guess:
        # What the model would guess after a miss was not recorded, so this stands in for it.
        guesses, index = self.recording.guesses, position - len(self.recording.prompt)
        return guesses[index] if index < len(guesses) else Guess("model", END_TOKEN, 0.0)


class RecordedContext:
    """Plays `recording`, and charges each pass to the clock."""

    size = 2**30
    batch_size = 512

    def __init__(self, clock: VirtualClock, pass_seconds: Callable[[int], float]) -> None:
        self.cached: list[list[int]] = [[]]
        self.recording = Recording((), (), ())
        self._clock = clock
        self._pass_seconds = pass_seconds

    def keep(self, slot: int, count: int) -> None:
        del self.cached[slot][count:]

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        (feed,) = feeds
        self.cached[feed.slot] += feed.tokens
        self._clock.spend(self._pass_seconds(len(feed.tokens)))
        return [[_RecordedRow(self.recording)] * feed.rows]
