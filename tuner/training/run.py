"""`spectune head train`: takes examples from the target for most of the time, then fits a head."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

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
from spectune.tuner.training.ensemble import members_of, merged
from spectune.tuner.training.examples import Example
from spectune.tuner.training.fitting import fit
from spectune.tuner.training.progress import advance, progress_bar
from spectune.tuner.training.questions import Questions
from spectune.tuner.training.trainer import acceptance, new_members
from spectune.tuner.util.files import replacing, scratch_beside

_OWN_ANSWERS = "answers"
_RECORDING_SHARE = 0.77
_STORING_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Trained:
    head: HeadFile
    is_new: bool
    """If this is false, the head that was there is better, and stays."""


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
        return _train(
            config,
            setup,
            output,
            seconds=seconds,
            corpus=corpus,
            keeps_other_text=keeps_other_text,
            clock=clock,
        )


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    """Locks the output, because a second run could replace a better head.

    If the output cannot be written, this fails now and not after the training.
    """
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
    *,
    seconds: float,
    corpus: Corpus | None,
    keeps_other_text: bool,
    clock: Callable[[], float],
) -> Trained:
    started_at = clock()
    random = np.random.default_rng(config.tuner_seed)
    source = corpus.source if corpus else _OWN_ANSWERS
    with closing(setup.load()) as weights:
        origin = origin_of(weights)
        rows = TokenRows.of(weights)
        old_head = read_for(output, weights) if output.exists() else None
        sources = _all_sources(source, old_head)
        if len(sources) > 1 and not keeps_other_text:
            raise ConfigError(
                f"The head {output} may have been taught other text, which it can give away. "
                "Add --continue to go on from it. For a head that knows only this text, delete it "
                "or name another file with --head."
            )
        if old_head:
            origin = origin.model_copy(update={"taps": old_head.header.taps})
        dataset = Dataset(config.cache_dir / "lessons" / digest(origin.fingerprint), origin)
        questions = Questions(Composer(config, weights), random)
        scripts = _corpus_scripts(corpus.texts, weights) if corpus else iter(questions.script, None)
        with closing(_context(setup, weights, questions.slot_tokens)) as target:
            _record(
                collect_examples=partial(collect, target, origin.taps, scripts),
                store=partial(dataset.put, source),
                seconds=_RECORDING_SHARE * seconds,
                clock=clock,
            )

    training, held_out = _split(dataset.examples(sources), rows)
    if old_head:
        members = members_of(old_head.network, old_head.header.members)
    else:
        target_bytes = setup.path.stat().st_size
        members = new_members(
            training, taps=len(origin.taps), target_bytes=target_bytes, random=random
        )
    deadline = max(started_at + seconds, clock() + seconds / 10)
    threads = setup.kernels.threads
    fit(members, training, random=random, threads=threads, deadline=deadline, clock=clock)
    network = merged(members)
    rates = acceptance(network, held_out)
    if old_head and acceptance(old_head.network, held_out)[:1] > rates[:1]:
        return Trained(old_head, is_new=False)

    header = Header(
        **dict(origin),
        taught_tokens=len(training),
        acceptance=rates,
        sources=sources,
        members=len(members),
    )
    head = HeadFile(header, network)
    save(output, head)
    return Trained(head, is_new=True)


def _all_sources(source: str, old_head: HeadFile | None) -> tuple[str, ...]:
    sources = {source}
    if old_head:
        sources.update(old_head.header.sources)
    return tuple(sorted(sources))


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
    prefix = [vocabulary.bos] if vocabulary.adds_bos else []
    for text in corpus:
        tokens = vocabulary.tokenize(text, add_special=False, parse_special=False)
        for start in range(0, len(tokens) - 1, SLOT_TOKENS - 1):
            yield read(prefix + tokens[start : start + SLOT_TOKENS - 1])


def _record(
    *,
    collect_examples: Callable[[Callable[[], bool]], Iterator[Example]],
    store: Callable[[list[Example]], None],
    seconds: float,
    clock: Callable[[], float],
) -> None:
    """Collects examples until the time or the room runs out, and stores them as it goes."""
    started_at = clock()
    stored_at = started_at
    unstored: list[Example] = []
    tokens = 0
    state_bytes = 0

    def should_continue() -> bool:
        progress = (clock() - started_at) / seconds
        advance(bar, progress, f"{tokens:,} tokens")
        return progress < 1 and state_bytes < MOST_BYTES

    with progress_bar("Recording") as bar:
        try:
            for example in collect_examples(should_continue):
                unstored.append(example)
                tokens += len(example.states)
                state_bytes += example.states.nbytes
                now = clock()
                if now > stored_at + _STORING_SECONDS:
                    store(unstored)
                    unstored = []
                    stored_at = now
        finally:
            store(unstored)


def _split(examples: list[Example], rows: TokenRows) -> tuple[Positions, Positions]:
    """Returns the positions to train on, and those that are held out to test on."""
    examples = [example for example in examples if len(example.states) > 1]
    training = [example for example in examples if not example.is_held_out]
    held_out = [example for example in examples if example.is_held_out]
    if training and not held_out:
        held_out = [training.pop()]
    if not training:
        error_type = SpectuneError if examples else ConfigError
        raise error_type(
            "There is too little text to learn from and to test on. Give it more --minutes, or a "
            "larger --corpus. What has been recorded is kept."
        )
    return Positions(training, rows), Positions(held_out, rows)
