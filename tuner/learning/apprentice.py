"""With --learn: goes on teaching the head from the daemon's own answers, while nobody is served."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import structlog
from threadpoolctl import threadpool_limits

from spectune.runtime.learned.file import HeadFile
from spectune.runtime.learned.head import LearnedHead, Trail
from spectune.runtime.learned.network import unit_taps
from spectune.tuner.learning.examples import Examples
from spectune.tuner.learning.lessons import CHOICES, Lesson
from spectune.tuner.learning.student import BATCH, Student, acceptance
from spectune.tuner.learning.training import save

_MOST_BYTES = 2**28
"""Of the latest answers' states. They stay in RAM, and are never written."""
ROUND_TOKENS = 2048
_EPOCHS, _PACE = 4, 0.15
"""A gentle pace, so that it keeps what it knew of other text."""
_HELD_OUT_ONE_IN = 5
_QUIET_SECONDS = 1.0

_log = structlog.get_logger()


@dataclass(slots=True)
class Progress:
    waiting_tokens: int = 0
    """Towards the next round."""
    rounds: int = 0
    improvements: int = 0


class Apprentice:
    """It has a thread of its own, so a request waits for nothing. It stops within a step."""

    def __init__(self, head: LearnedHead, path: Path, is_idle: Callable[[], bool]) -> None:
        self.progress = Progress()
        self._head, self._path, self._is_idle = head, path, is_idle
        self._trails = deque[Trail](maxlen=64)
        self._lessons = deque[tuple[Lesson, bool]]()
        self._count = 0
        self._random = np.random.default_rng(0)
        self._stopping = threading.Event()
        head.listen(self._trails.append)

    def run(self) -> None:
        while not self._stopping.wait(_QUIET_SECONDS):
            try:
                self.study()
            except Exception:  # Serving does not depend on it.
                _log.exception("could not teach the head")
                self.progress.waiting_tokens = 0

    def stop(self) -> None:
        self._stopping.set()

    def study(self) -> None:
        """Does what is due."""
        while self._trails and self._is_idle():
            self._keep(self._lesson(self._trails.popleft()))
        if self.progress.waiting_tokens < ROUND_TOKENS or not self._wait_until_idle():
            return
        taught, held_out = (
            [e for e, is_out in self._lessons if is_out == out] for out in (False, True)
        )
        if taught and held_out:
            self._round(Examples(taught, self._head.rows), Examples(held_out, self._head.rows))

    def _round(self, taught: Examples, held_out: Examples) -> None:
        before, fresh = self._head.file, self.progress.waiting_tokens
        student, steps = Student(before.network, self._random), _EPOCHS * fresh // BATCH
        for step in range(steps):
            if not self._wait_until_idle():
                return
            with threadpool_limits(self._head.target.params.n_threads, "blas"):
                student.step(taught, _PACE * (1 - step / steps))
        marks = [
            acceptance(e, held_out)
            for e in (before.network, student.network)
            if self._wait_until_idle()
        ]
        if is_better := len(marks) == 2 and marks[1][0] > marks[0][0]:
            changes = {"taught_tokens": before.header.taught_tokens + fresh, "acceptance": marks[1]}
            self._head.file = HeadFile(before.header.model_copy(update=changes), student.network)
            save(self._path, self._head.file)
            _log.info("the head has improved", before=marks[0], now=marks[1])
        self.progress = Progress(
            0, self.progress.rounds + 1, self.progress.improvements + is_better
        )

    def _lesson(self, trail: Trail) -> Lesson:
        """The target's choices are worked out again from its final states."""
        network, tokens = self._head.file.network, np.array(trail.tokens, np.int32)
        states = unit_taps(np.stack(trail.states), len(self._head.file.header.taps))
        known = np.union1d(network.vocabulary, tokens)
        logits = network.sharpness * states[:, -network.width :] @ self._head.rows.outputs[known].T
        best = np.argpartition(-logits, range(CHOICES), axis=1)[:, :CHOICES]
        logits = np.take_along_axis(logits, best, axis=1)
        weights = np.exp(logits - logits[:, :1])
        shares = weights / weights.sum(axis=1, keepdims=True)
        return Lesson(tokens, states.astype(np.float16), known[best], shares.astype(np.float16))

    def _keep(self, lesson: Lesson) -> None:
        self._count += 1
        self._lessons.append((lesson, self._count % _HELD_OUT_ONE_IN == 0))
        self.progress.waiting_tokens += len(lesson.states)
        while sum(each.states.nbytes for each, _ in self._lessons) > _MOST_BYTES:
            self._lessons.popleft()

    def _wait_until_idle(self) -> bool:
        """Says whether to go on."""
        while not self._is_idle() and not self._stopping.wait(_QUIET_SECONDS):
            pass
        return not self._stopping.is_set()
