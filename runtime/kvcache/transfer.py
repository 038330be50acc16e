"""A copy into or out of the context, made a block at a time between the engine's steps."""

from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

Moves = Generator[Future[Any] | None, None, Result]
"""It yields None after each piece of work, or a future that must be done before it goes on."""


class Transfer:
    def __init__(self, moves: Moves[None]) -> None:
        self.is_done = False
        self.is_moving = False
        """Whether the caller is, at some depth, this transfer's own code."""
        self.awaited: Future[Any] | None = None
        self._moves = moves

    @property
    def is_ready(self) -> bool:
        return not self.is_done and (self.awaited is None or self.awaited.done())

    def advance(self) -> None:
        """Does one piece of the work. If that raises, the transfer is over."""
        self.is_done = True
        self.is_moving = True
        try:
            self.awaited = next(self._moves)
            self.is_done = False
        except StopIteration:
            self.awaited = None
        finally:
            self.is_moving = False

    def finish(self) -> None:
        while not self.is_done:
            if self.awaited:
                wait([self.awaited])
            self.advance()

    def cancel(self) -> None:
        self.is_done = True
        self._moves.close()


def take_turns(
    transfers: list[Transfer], clock: Callable[[], float], seconds: float, *, may_wait: bool
) -> None:
    """Advances each that is ready in turn, until one is done or the time is up."""
    deadline = clock() + seconds
    while not any(transfer.is_done for transfer in transfers):
        if not any(transfer.is_ready for transfer in transfers):
            futures = [transfer.awaited for transfer in transfers if transfer.awaited]
            timeout = max(0.0, deadline - clock()) if may_wait else 0.0
            if not wait(futures, timeout, FIRST_COMPLETED).done:
                return
        for transfer in transfers:
            if transfer.is_ready:
                transfer.advance()
        if clock() >= deadline:
            return


def result_of(future: Future[Result]) -> Moves[Result]:
    yield future
    return future.result()


def done(result: Result) -> Future[Result]:
    future = Future[Result]()
    future.set_result(result)
    return future
