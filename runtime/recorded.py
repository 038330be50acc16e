"""Recorded answers and a cost table, standing where the real models stand."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spectune.runtime.model import Feed, Row, path_to
from spectune.runtime.sampler import Sampler
from spectune.runtime.step import DraftToken, Logprob

END_TOKEN = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Recording:
    prompt: tuple[int, ...]
    output: tuple[int, ...]
    guesses: tuple[DraftToken, ...]
    """The draft model's guess at each output token, given the true tokens before it."""
    runners_up: tuple[list[tuple[int, float]], ...] = ()
    """The target's likeliest tokens at each output token, where they were recorded."""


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
    at: int
    """The index of the output token that it yields; -1 off the recorded text."""

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        return self.recording.output[len(history) - len(self.recording.prompt)]

    def guess(self, sampler: Sampler, position: int) -> DraftToken:
        # What the model would guess after a miss was not recorded, so this stands in for it.
        guesses, index = self.recording.guesses, position - len(self.recording.prompt)
        return guesses[index] if index < len(guesses) else DraftToken("model", END_TOKEN, 0.0)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        runners_up = self.recording.runners_up
        return runners_up[self.at][:count] if 0 <= self.at < len(runners_up) else []

    def logprob(self, token: int, alternatives: int) -> Logprob:
        """A recording is certain to yield its own tokens."""
        return Logprob(token, 0.0, ())


class ListContext:
    """The part of a context that only keeps track of tokens."""

    def __init__(self, slots: int) -> None:
        self.cached: list[list[int]] = [[] for _ in range(slots)]
        self._trees: dict[int, Feed] = {}

    def keep(self, slot: int, count: int) -> None:
        del self.cached[slot][count:]

    def follow(self, slot: int, node: int) -> None:
        feed = self._trees.pop(slot)
        path = [feed.tokens[each] for each in path_to(node, feed.parents)]
        self.cached[slot][-len(feed.tokens) :] = path

    def copy(self, source: int, slot: int) -> None:
        self.cached[slot][:] = self.cached[source]

    def state_bytes(self, slot: int) -> int:
        return len(self.cached[slot])

    def save(self, slot: int) -> bytearray:
        return bytearray(self.state_bytes(slot))

    def load(self, slot: int, tokens: list[int], state: bytearray) -> None:
        self.cached[slot][:] = tokens

    def append(self, feed: Feed) -> None:
        self.cached[feed.slot] += feed.tokens
        if feed.parents:
            self._trees[feed.slot] = feed


class RecordedContext(ListContext):
    """Plays each slot's recording, and charges each pass to the clock."""

    size = 2**30
    batch_size = 512

    def __init__(
        self,
        clock: VirtualClock,
        pass_seconds: Callable[[int], float],
        *,
        slots: int = 1,
        branches: int = 0,
    ) -> None:
        super().__init__(slots)
        self.branches = branches
        self.recordings: dict[int, Recording] = {}
        self._clock = clock
        self._pass_seconds = pass_seconds

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        self._clock.spend(self._pass_seconds(sum(len(feed.tokens) for feed in feeds)))
        return list(map(self._play, feeds))

    def _play(self, feed: Feed) -> list[Row]:
        recording, first = self.recordings[feed.slot], len(feed.tokens) - feed.rows
        start = len(self.cached[feed.slot]) + first + 1 - len(recording.prompt)
        self.append(feed)
        indices = [start][: feed.rows]
        for node in range(first + 1, len(feed.tokens)):
            at = indices[(feed.parents[node] if feed.parents else node - 1) - first]
            is_true = at >= 0 and recording.output[at : at + 1] == (feed.tokens[node],)
            indices.append(at + 1 if is_true else -1)
        return [_RecordedRow(recording, at) for at in indices]
