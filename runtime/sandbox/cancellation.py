"""Places at which long work for a request can be paused or dropped, by whoever runs it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


@contextmanager
def checking(check: Callable[[], None] | None) -> Iterator[None]:
    """Within the block, each cancellation point calls `check`, which may sleep or raise."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def cancellation_point() -> None:
    if check := _check.get():
        check()


def checked(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yields the items, with a cancellation point before each."""
    check = _check.get()
    for item in items:
        if check:
            check()
        yield item
