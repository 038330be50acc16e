"""Recorded answers and a cost table, standing where the real models stand."""

import random
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spectune.runtime.backends.decoder import Decoder
from spectune.runtime.cells import Cells
from spectune.runtime.draft import MAX_DRAFT_TOKENS, DraftToken
from spectune.runtime.model import Feed, Logprob, Row, TokenSampler, path_to, shape_of
from spectune.runtime.retention import NO_CHECKPOINTS, Checkpoint
from spectune.runtime.sampling.logits import model_proposal
from spectune.runtime.shape import ShapeHistory

END_TOKEN = 2**31 - 1

Choices = list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Recording:
    prompt: tuple[int, ...]
    output: tuple[int, ...]
    draft_choices: list[Choices]
    """The draft model's likeliest tokens at each output token, given the true tokens before it."""
    coupled_choices: list[Choices]
    """The draft model's likeliest tokens given the target's random noise, for a sampled answer."""
    target_choices: list[Choices]
    """The target's likeliest tokens, where they were recorded."""


class VirtualClock:
    """Advances by modelled costs, and with `own_time` by this thread's real CPU time too.

    Its readings carry timing noise, and `true_seconds` does not.
    """

    def __init__(self, noise: float = 0.0, seed: int = 0, *, own_time: bool = False) -> None:
        self.slowdown = 1.0
        self._noisy_seconds = 0.0
        self._modelled_seconds = 0.0
        self._own_seconds: Callable[[], float] = time.thread_time if own_time else float
        self._noise = noise
        self._random = random.Random(seed)

    def __call__(self) -> float:
        return self._noisy_seconds + self._own_seconds()

    @property
    def true_seconds(self) -> float:
        return self._modelled_seconds + self._own_seconds()

    def spend(self, seconds: float, since: float | None = None) -> None:
        """With `since`, the work began at that true time, and only the rest is waited for."""
        seconds *= self.slowdown
        error = self._random.lognormvariate(0, self._noise) if self._noise else 1
        passed = 0.0 if since is None else self.true_seconds - since
        self._modelled_seconds += max(0.0, seconds - passed)
        self._noisy_seconds += max(0.0, seconds * error - passed)


class RecordedVocabulary:
    def piece(self, token: int) -> bytes:
        return b""

    def is_end(self, token: int) -> bool:
        return token == END_TOKEN


class _RecordedRow(NamedTuple):
    recording: Recording
    at: int
    """The index of the output token that it yields; -1 off the recorded text."""

    @property
    def is_lasting(self) -> bool:
        return True

    def sample(self, sampler: TokenSampler, history: list[int]) -> int:
        return self.recording.output[len(history) - len(self.recording.prompt)]

    def proposal(self, drafter: str, sampler: TokenSampler, position: int) -> DraftToken:
        # What the model would propose after a miss was not recorded, so this stands in for it.
        plain = self.recording.draft_choices
        coupled = self.recording.coupled_choices
        index = position - len(self.recording.prompt)
        if index >= len(plain):
            return DraftToken(drafter, END_TOKEN, 0.0)
        noisy = model_proposal(drafter, coupled[index]) if coupled else None
        return model_proposal(drafter, plain[index], noisy)

    def likeliest(self, count: int) -> Choices:
        choices = self.recording.target_choices
        return choices[self.at][:count] if 0 <= self.at < len(choices) else []

    def logprob(self, token: int, alternatives: int) -> Logprob:
        """A recording is certain to yield its own tokens."""
        return Logprob(token, 0.0, ())


class ListContext(Decoder):
    """The part of a context that only keeps track of tokens."""

    max_rows = MAX_DRAFT_TOKENS + 1
    is_async = False
    is_recurrent = False
    prefers_empty_slots = False
    has_blocks = True
    retention = NO_CHECKPOINTS

    def __init__(self, slots: int) -> None:
        self.cached: list[list[int]] = [[] for _ in range(slots)]
        self.cells = Cells(self.cached)
        self.checkpoints: list[list[Checkpoint]] = [[] for _ in range(slots)]
        self.repeats = 0
        self._shapes = ShapeHistory()
        self._trees: dict[int, Feed] = {}
        self._rows: list[list[Row]] = []

    @abstractmethod
    def run(self, feeds: list[Feed]) -> list[list[Row]]:
        """Appends each feed, and makes its rows."""

    def want_whole_rows(self, slot: int, is_whole: bool) -> None:
        return None

    def launch(self, feeds: list[Feed]) -> None:
        self.repeats = self._shapes.note(shape_of(feeds))
        self._rows = self.run(feeds)

    def collect(self) -> list[list[Row]]:
        return self._rows

    def keep(self, slot: int, count: int) -> None:
        del self.cached[slot][count:]
        self.cells.note_cut(slot)

    def follow(self, slot: int, node: int) -> None:
        feed = self._trees.pop(slot)
        path = [feed.tokens[index] for index in path_to(node, feed.parents)]
        self.cached[slot][-len(feed.tokens) :] = path

    def floor(self, slot: int, *, once_saved: bool = False) -> int:
        return 0

    def checkpoint(self, slot: int, is_opening: bool) -> None:
        return None

    def copy(self, source: int, slot: int, count: int) -> None:
        self.keep(slot, 0)
        self.cached[slot] += self.cached[source][:count]
        self.cells.note_copy(source, slot)

    def state_bytes(self, slot: int) -> int:
        return len(self.cached[slot])

    def save(self, slot: int) -> bytearray:
        return bytearray(self.state_bytes(slot))

    def load(
        self, slot: int, tokens: list[int], state: bytearray, checkpoints: Sequence[Checkpoint] = ()
    ) -> None:
        self.keep(slot, 0)
        self.cached[slot] += tokens

    def save_block(self, slot: int, start: int, end: int) -> bytearray:
        return bytearray(end - start)

    def rest_bytes(self, slot: int) -> int:
        return 0

    def save_rest(self, slot: int) -> bytearray:
        return bytearray()

    def begin_load(self, slot: int, source: int, count: int) -> None:
        if source == slot:
            self.keep(slot, count)
        else:
            self.copy(source, slot, count)

    def load_block(self, slot: int, tokens: list[int], data: bytearray) -> bool:
        self.cached[slot] += tokens
        return True

    def load_rest(
        self, slot: int, tokens: list[int], rest: bytearray, checkpoints: Sequence[Checkpoint]
    ) -> None:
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
        pass_seconds: Callable[[int, int], float],
        *,
        slots: int = 1,
        branches: int = 0,
        is_async: bool = False,
    ) -> None:
        """`pass_seconds` takes a batch's width and the repeats of its shape."""
        super().__init__(slots)
        self.is_async = is_async
        self._pending_seconds = 0.0
        self._launch_seconds = 0.0
        self.branches = branches
        self.recordings: dict[int, Recording] = {}
        self._clock = clock
        self._pass_seconds = pass_seconds

    def run(self, feeds: list[Feed]) -> list[list[Row]]:
        seconds = self._pass_seconds(sum([len(feed.tokens) for feed in feeds]), self.repeats)
        if self.is_async:
            self._pending_seconds = seconds
            self._launch_seconds = self._clock.true_seconds
        else:
            self._clock.spend(seconds)
        return list(map(self._play, feeds))

    def collect(self) -> list[list[Row]]:
        if self.is_async:
            self._clock.spend(self._pending_seconds, since=self._launch_seconds)
        return self._rows

    def _play(self, feed: Feed) -> list[Row]:
        recording = self.recordings[feed.slot]
        first_row = len(feed.tokens) - feed.rows
        start = len(self.cached[feed.slot]) + first_row + 1 - len(recording.prompt)
        self.append(feed)
        indices = [start] if feed.rows else []
        for node in range(first_row + 1, len(feed.tokens)):
            parent = feed.parents[node] if feed.parents else node - 1
            index = indices[parent - first_row]
            is_true = index >= 0 and recording.output[index : index + 1] == (feed.tokens[node],)
            indices.append(index + 1 if is_true else -1)
        return [_RecordedRow(recording, index) for index in indices]
