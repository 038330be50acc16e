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
    """Each job yields what it needs decoded, is sent the result, and returns its proposal."""
    if len(jobs) == 1:
        return [_alone(jobs[0], decode)]
    proposals: list[DraftToken | None] = [None] * len(jobs)
    waiting: deque[tuple[int, Input]] = deque()

    def resume(job: int, output: Output | None) -> None:
        try:
            waiting.append((job, next(jobs[job]) if output is None else jobs[job].send(output)))
        except StopIteration as end:
            proposals[job] = end.value

    for job in range(len(jobs)):
        resume(job, None)
    while waiting:
        batch, tokens, rows = dict[int, Input](), 0, 0
        while waiting:
            job, feed = waiting[0]
            tokens, rows = tokens + len(feed.tokens), rows + feed.rows
            if batch and (tokens > batch_size or rows > MAX_DRAFT_TOKENS + 1):
                break
            batch[job] = waiting.popleft()[1]
        for job, output in zip(batch, decode(list(batch.values())), strict=True):
            resume(job, output)
    return proposals


def _alone(
    job: Generator[Input, Output, DraftToken | None], decode: Callable[[list[Input]], list[Output]]
) -> DraftToken | None:
    try:
        feed = next(job)
        while True:
            feed = job.send(decode([feed])[0])
    except StopIteration as end:
        proposal: DraftToken | None = end.value
        return proposal
