"""The items of recent responses, to which a later request may refer by their ids alone."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked

MAX_BYTES = 2**26
"""Of all keys' items together. They are kept in RAM only."""
_MAX_RECALLED_BYTES = 2**24
"""For one request, which could otherwise name one large item many times."""
_BYTES_AN_ENTRY = 256


class RecentItems:
    """The one that is longest unused is forgotten first. Any thread may use it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._texts: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._held_bytes = 0
        self._lock = threading.Lock()

    def put(self, owner: str, item_id: str, text: str) -> None:
        with self._lock:
            self._texts[owner, item_id] = text
            self._held_bytes += len(text) + _BYTES_AN_ENTRY
            while self._held_bytes > self._max_bytes:
                self._held_bytes -= len(self._texts.popitem(last=False)[1]) + _BYTES_AN_ENTRY

    def get(self, owner: str, item_id: str) -> str | None:
        with self._lock:
            if (owner, item_id) not in self._texts:
                return None
            self._texts.move_to_end((owner, item_id))
            return self._texts[owner, item_id]


@dataclass(frozen=True, slots=True)
class OwnItems:
    """One key's view of them."""

    items: RecentItems
    owner: str

    def remember(self, item: dict[str, Any]) -> None:
        self.items.put(self.owner, item["id"], json.dumps(item))

    def find(self, item_ids: list[str]) -> list[dict[str, Any]]:
        found, size_bytes = [], 0
        for item_id in checked(item_ids):
            if (text := self.items.get(self.owner, item_id)) is None:
                raise RequestError(
                    f"The item {item_id[:80]!r} is not known: only recent items are kept, for the "
                    "key that they were written for, until a restart. Send the item itself, as "
                    "clients do with store set to false."
                )
            size_bytes += len(text)
            if size_bytes > _MAX_RECALLED_BYTES:
                raise RequestError(f"The items referred to are over {_MAX_RECALLED_BYTES} bytes.")
            found.append(json.loads(text))
        return found
