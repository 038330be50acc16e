"""`spectune head train`: takes examples from the target for most of the time, then fits a head."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.ggml.matrix import TokenRows
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.drafters.learned.file import Header, HeadFile, write_head
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.loading.fingerprint import digest
from spectune.tuner.loading.learned import origin_of, read_for
from spectune.tuner.loading.setup import ModelSetup
from spectune.tuner.training.batches import Positions
from spectune.tuner.training.collector import SLOT_TOKENS, SLOTS, Script, collect
from spectune.tuner.training.dataset import MOST_BYTES, Dataset
from spectune.tuner.training.examples import Example
from spectune.tuner.training.questions import Questions
from spectune.tuner.training.trainer import BATCH, Trainer, acceptance, new_network
from spectune.tuner.util.files import replacing, scratch_beside

_OWN_ANSWERS = "answers"
_RECORDING_SHARE = 0.6
_EPOCHS = 5
"""With more, it learns its examples by heart."""
_WARM_UP_STEPS = 20
_STORING_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Trained:
    head: HeadFile
    is_new: bool
    """Otherwise the one that was there is better, and stays."""


@dataclass(frozen=True, slots=True)
class Corpus:
    texts: Iterator[str]
    source: str
    """Names these very files as they are now."""


def train(
    config: Config,
    setup: ModelSetup,
    output: Path,
    seconds: float,
    corpus: Corpus | None,
    *,
    keeps_other_text: bool = False,
    clock: Callable[[], float] = time.monotonic,
) -> Trained:
    """A head can give its text away, so it is taught only the corpus, or the target's own answers.

    With `keeps_other_text` it also goes on from whatever the head at `output` was taught.
    """
    with _writing(output):
        return _train(config, setup, output, seconds, corpus, keeps_other_text, clock)


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    """Fails now and not after the training. A second run could replace a better head."""
    lock = FileLock(output.with_name(f".{output.name}.lock"), timeout=0)
    try:
        with scratch_beside(output):
            lock.acquire()
    except Timeout:
        raise SpectuneError(f"Another `spectune head train` is writing {output}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write the head to {output}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def _train(
    config: Config,
    setup: ModelSetup,
    output: Path,
    seconds: float,
    corpus: Corpus | None,
    keeps_other_text: bool,
    clock: Callable[[], float],
) -> Trained:
    started, random = clock(), np.random.default_rng(config.tuner_seed)
    source = corpus.source if corpus else _OWN_ANSWERS
    with closing(setup.load()) as weights:
        origin, rows = origin_of(weights), TokenRows.of(weights)
        before = read_for(output, weights) if output.exists() else None
        sources = tuple(sorted({source, *(before.header.sources if before else ())}))
        if len(sources) > 1 and not keeps_other_text:
            raise ConfigError(
                f"The head {output} may have been taught other text, which it can give away. "
                "Add --continue to go on from it. For a head that knows only this text, delete it "
                "or name another file with --head."
            )
        origin = origin.model_copy(update={"taps": before.header.taps}) if before else origin
        dataset = Dataset(config.cache_dir / "lessons" / digest(origin.fingerprint), origin)
        questions = Questions(Composer(config, weights), random)
        scripts = _corpus_scripts(corpus.texts, weights) if corpus else iter(questions.script, None)
        with closing(_context(setup, weights, questions.slot_tokens)) as target:
            examples = partial(collect, target, origin.taps, scripts)
            _record(examples, partial(dataset.put, source), _RECORDING_SHARE * seconds, clock)
    taught, held_out = _split(dataset.examples(sources), rows)
    network = new_network(taught, len(origin.taps), setup.path.stat().st_size, random)
    trainer = Trainer(before.network if before else network, random)
    with threadpool_limits(setup.kernels.threads, "blas"):
        _fit(trainer, taught, max(started + seconds, clock() + seconds / 10), clock)
        marks = acceptance(trainer.network, held_out)
        if before and acceptance(before.network, held_out)[:1] > marks[:1]:
            return Trained(before, is_new=False)
    header = Header(**dict(origin), taught_tokens=len(taught), acceptance=marks, sources=sources)
    save(output, head := HeadFile(header, trainer.network))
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


def _corpus_scripts(corpus: Iterator[str], weights: Weights) -> Iterator[Script]:
    def read(text: list[int]) -> Script:
        yield text

    vocabulary = weights.vocabulary
    first = [vocabulary.bos] * vocabulary.adds_bos
    for text in corpus:
        tokens = vocabulary.tokenize(text, add_special=False, parse_special=False)
        for start in range(0, len(tokens) - 1, SLOT_TOKENS - 1):
            yield read(first + tokens[start : start + SLOT_TOKENS - 1])


def _record(
    examples: Callable[[Callable[[], bool]], Iterator[Example]],
    store: Callable[[list[Example]], None],
    seconds: float,
    clock: Callable[[], float],
) -> None:
    started = stored_at = clock()
    fresh, tokens, size = list[Example](), 0, 0

    def goes_on() -> bool:
        _advance(bar, done := (clock() - started) / seconds, f"{tokens:,} tokens")
        return done < 1 and size < MOST_BYTES

    with _bar("Recording") as bar:
        try:
            for example in examples(goes_on):
                fresh.append(example)
                tokens, size = tokens + len(example.states), size + example.states.nbytes
                if (now := clock()) > stored_at + _STORING_SECONDS:
                    store(fresh)
                    fresh, stored_at = [], now
        finally:
            store(fresh)


def _split(examples: list[Example], rows: TokenRows) -> tuple[Positions, Positions]:
    examples = [each for each in examples if len(each.states) > 1]
    taught = [each for each in examples if not each.is_held_out]
    held_out = [each for each in examples if each.is_held_out] or taught[-1:]
    if not (taught := [each for each in taught if each is not held_out[0]]):
        kind = SpectuneError if examples else ConfigError
        raise kind(
            "There is too little text to learn from and to test on. Give it more --minutes, or a "
            "larger --corpus. What has been recorded is kept."
        )
    return Positions(taught, rows), Positions(held_out, rows)


def _fit(
    trainer: Trainer, positions: Positions, deadline: float, clock: Callable[[], float]
) -> None:
    """The rate falls to nothing at the last epoch or at the deadline, whichever comes first."""
    started, steps, done = clock(), max(_EPOCHS * len(positions) / BATCH, 2 * _WARM_UP_STEPS), 0.0
    with _bar("Fitting") as bar:
        while done < 1:
            loss = trainer.step(positions, min((trainer.steps + 1) / _WARM_UP_STEPS, 1 - done))
            done = max(trainer.steps / steps, (clock() - started) / (deadline - started))
            _advance(bar, done, f"loss {loss:.2f}")


def _bar(phase: str) -> "tqdm[NoReturn]":
    form = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    return tqdm(desc=phase, total=1.0, bar_format=form, mininterval=1, smoothing=0)


def _advance(bar: "tqdm[NoReturn]", done: float, figure: str) -> None:
    bar.set_postfix_str(figure, refresh=False)
    bar.update(min(done, 1) - bar.n)
