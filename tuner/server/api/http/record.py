"""What is known of one HTTP request. Each layer adds its part, and `request_log.py` reads it."""

import time
from dataclasses import dataclass, field

from starlette.types import Scope

from spectune.tuner.telemetry.usage import Caller, Usage

GONE = "gone"
"""This is the cause of a request that ends because its client has left. It is no refusal."""

_SCOPE_KEY = "spectune.record"


@dataclass(slots=True)
class Record:
    id: str
    address: str
    client: str
    """Whose turn it takes: its key's, or on a daemon with no keys its address's."""
    key_name: str = ""
    arrived_at: float = field(default_factory=time.perf_counter)
    status: int = 0
    error_status: int = 0
    """The status that an error would have had, if a stream had not begun with 200."""
    cause: str = ""
    usages: list[Usage] = field(default_factory=list)

    @property
    def caller(self) -> Caller:
        return Caller(self.id, self.key_name)

    def attach_to(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self


def record_of(scope: Scope) -> Record:
    record: Record = scope[_SCOPE_KEY]
    return record
