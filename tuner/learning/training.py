"""`spectune head train`: takes lessons from the target for most of the time, then fits a head."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.runtime.learned.file import Header, HeadFile, write_head
from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.llama.matrix import TokenRows
from spectune.runtime.llama.weights import Weights
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.learning.examples import Examples
from spectune.tuner.learning.lessons import Lesson
from spectune.tuner.learning.questions import Questions
from spectune.tuner.learning.shelf import MOST_BYTES, Shelf
from spectune.tuner.learning.student import BATCH, Student, acceptance, new_network
from spectune.tuner.learning.teacher import SLOT_TOKENS, SLOTS, Script, teach
from spectune.tuner.loading.learned import origin_of, read_for
from spectune.tuner.loading.setup import ModelSetup, digest
from spectune.tuner.util.files import replacing

_RECORDING_SHARE = 0.6
_EPOCHS = 5
"""With more, it learns its lessons by heart."""
_WARM_UP_STEPS = 20
_SHELVING_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Trained:
    head: HeadFile
    is_new: bool
    """Otherwise the one that was there is better, and stays."""


def train(
    config: Config,
    setup: ModelSetup,
    output: Path,
    seconds: float,
    corpus: Iterator[str] | None,
    clock: Callable[[], float] = time.monotonic,
) -> Trained:
    started, random = clock(), np.random.default_rng(config.tuner_seed)
    with closing(setup.load()) as weights:
        origin, rows = origin_of(weights), TokenRows.of(weights)
        before = read_for(output, weights) if output.exists() else None
        origin = origin.model_copy(update={"taps": before.header.taps}) if before else origin
        shelf = Shelf(config.cache_dir / "lessons" / digest(origin.fingerprint), origin)
        questions = Questions(Composer(config, weights), random)
        scripts = _readings(corpus, weights) if corpus else iter(questions.script, None)
        with closing(_context(setup, weights, questions.slot_tokens)) as target:
            lessons = partial(teach, target, origin.taps, scripts)
            _record(lessons, shelf, _RECORDING_SHARE * seconds, clock)
    taught, held_out = _split(shelf.lessons(), rows)
    network = new_network(taught, len(origin.taps), setup.path.stat().st_size, random)
    student = Student(before.network if before else network, random)
    with threadpool_limits(setup.kernels.threads, "blas"):
        _fit(student, taught, max(started + seconds, clock() + seconds / 10), clock)
        marks = acceptance(student.network, held_out)
        if before and acceptance(before.network, held_out)[:1] > marks[:1]:
            return Trained(before, is_new=False)
    header = Header(**dict(origin), taught_tokens=len(taught), acceptance=marks)
    save(output, head := HeadFile(header, student.network))
    return Trained(head, is_new=True)


def save(path: Path, head: HeadFile) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        write_head(file, head)


def _context(setup: ModelSetup, weights: Weights, slot_tokens: int) -> LlamaContext:
    return LlamaContext(
        weights,
        size=SLOTS * slot_tokens,
        threads=setup.kernels.threads,
        flash_attention="auto" if setup.placement.is_offloaded else "on",
        batch_size=2 * SLOTS,
        slots=SLOTS,
    )


def _readings(corpus: Iterator[str], weights: Weights) -> Iterator[Script]:
    def read(text: list[int]) -> Script:
        yield text

    vocabulary = weights.vocabulary
    first = [vocabulary.bos] * vocabulary.adds_bos
    for text in corpus:
        tokens = vocabulary.tokenize(text, add_special=False, parse_special=False)
        for start in range(0, len(tokens) - 1, SLOT_TOKENS - 1):
            yield read(first + tokens[start : start + SLOT_TOKENS - 1])


def _record(
    lessons: Callable[[Callable[[], bool]], Iterator[Lesson]],
    shelf: Shelf,
    seconds: float,
    clock: Callable[[], float],
) -> None:
    started = shelved = clock()
    fresh, tokens, size = list[Lesson](), 0, 0

    def goes_on() -> bool:
        _advance(bar, done := (clock() - started) / seconds, f"{tokens:,} tokens")
        return done < 1 and size < MOST_BYTES

    with _bar("Recording") as bar:
        try:
            for lesson in lessons(goes_on):
                fresh.append(lesson)
                tokens, size = tokens + len(lesson.states), size + lesson.states.nbytes
                if (now := clock()) > shelved + _SHELVING_SECONDS:
                    shelf.put(fresh)
                    fresh, shelved = [], now
        finally:
            shelf.put(fresh)


def _split(lessons: list[Lesson], rows: TokenRows) -> tuple[Examples, Examples]:
    lessons = [each for each in lessons if len(each.states) > 1]
    taught = [each for each in lessons if not each.is_held_out]
    held_out = [each for each in lessons if each.is_held_out] or taught[-1:]
    if not (taught := [each for each in taught if each is not held_out[0]]):
        kind = SpectuneError if lessons else ConfigError
        raise kind(
            "There is too little text to learn from and to test on. Give it more --minutes, or a "
            "larger --corpus. What has been recorded is kept."
        )
    return Examples(taught, rows), Examples(held_out, rows)


def _fit(student: Student, examples: Examples, deadline: float, clock: Callable[[], float]) -> None:
    """The rate falls to nothing at the last epoch or at the deadline, whichever comes first."""
    started, steps, done = clock(), max(_EPOCHS * len(examples) / BATCH, 2 * _WARM_UP_STEPS), 0.0
    with _bar("Fitting") as bar:
        while done < 1:
            loss = student.step(examples, min((student.steps + 1) / _WARM_UP_STEPS, 1 - done))
            done = max(student.steps / steps, (clock() - started) / (deadline - started))
            _advance(bar, done, f"loss {loss:.2f}")


def _bar(phase: str) -> "tqdm[NoReturn]":
    form = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    return tqdm(desc=phase, total=1.0, bar_format=form, mininterval=1, smoothing=0)


def _advance(bar: "tqdm[NoReturn]", done: float, figure: str) -> None:
    bar.set_postfix_str(figure, refresh=False)
    bar.update(min(done, 1) - bar.n)
