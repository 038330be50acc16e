"""Lets one pass of a drafter's model serve every request."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Protocol, TypeVar

from spectune.runtime.draft import MAX_DRAFT_TOKENS, DraftToken


class _Sized(Protocol):
    @property
    def tokens(self) -> list[int]: ...

    @property
    def rows(self) -> int: ...


Input = TypeVar("Input", bound=_Sized)
Output = TypeVar("Output")


def in_batches(
    jobs: list[Generator[Input, Output, DraftToken | None]],
    decode: Callable[[list[Input]], list[Output]],
    batch_size: int,
) -> list[DraftToken | None]:
    """Runs the jobs side by side, and returns their proposals in order.

    Each job yields what it needs decoded, is sent the result, and returns its proposal.
    """
    if len(jobs) == 1:
        return [_run_alone(jobs[0], decode)]
    proposals: list[DraftToken | None] = [None] * len(jobs)
    waiting: deque[tuple[int, Input]] = deque()

    def resume(index: int, output: Output | None) -> None:
        job = jobs[index]
        try:
            feed = next(job) if output is None else job.send(output)
        except StopIteration as end:
            proposals[index] = end.value
        else:
            waiting.append((index, feed))

    for index in range(len(jobs)):
        resume(index, None)
    while waiting:
        batch = _take_batch(waiting, batch_size)
        outputs = decode(list(batch.values()))
        for index, output in zip(batch, outputs, strict=True):
            resume(index, output)
    return proposals


def _take_batch(waiting: deque[tuple[int, Input]], batch_size: int) -> dict[int, Input]:
    """Takes as many feeds as fit in one pass, and at least one. The key is the job's index."""
    batch: dict[int, Input] = {}
    tokens = 0
    rows = 0
    while waiting:
        index, feed = waiting[0]
        tokens += len(feed.tokens)
        rows += feed.rows
        if batch and (tokens > batch_size or rows > MAX_DRAFT_TOKENS + 1):
            break
        waiting.popleft()
        batch[index] = feed
    return batch


def _run_alone(
    job: Generator[Input, Output, DraftToken | None], decode: Callable[[list[Input]], list[Output]]
) -> DraftToken | None:
    try:
        feed = next(job)
        while True:
            feed = job.send(decode([feed])[0])
    except StopIteration as end:
        proposal: DraftToken | None = end.value
        return proposal
