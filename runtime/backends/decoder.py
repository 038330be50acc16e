"""The part of `model.Context` that is the same on every backend."""

from abc import ABC, abstractmethod

from spectune.runtime.draft import Work
from spectune.runtime.model import Feed, Row


class Decoder(ABC):
    is_async: bool

    @abstractmethod
    def launch(self, feeds: list[Feed]) -> None: ...

    @abstractmethod
    def collect(self) -> list[list[Row]]: ...

    def decode(self, feeds: list[Feed], idle_work: Work | None = None) -> list[list[Row]]:
        self.launch(feeds)
        try:
            if idle_work and self.is_async:
                idle_work()
        finally:
            rows = self.collect()
        return rows
