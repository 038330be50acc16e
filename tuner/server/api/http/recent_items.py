"""The items of recent responses, to which a later request may refer by their ids alone."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checked

MAX_BYTES = 2**26
"""This limits all keys' items together. They are kept in RAM only."""
_MAX_RECALLED_BYTES = 2**24
"""This limits one request, which could otherwise name one large item many times."""
_ENTRY_OVERHEAD_BYTES = 256


class RecentItems:
    """Keeps items as JSON, and evicts the least recently used first. Any thread may use it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._texts: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._held_bytes = 0
        self._lock = threading.Lock()

    def put(self, owner: str, item_id: str, text: str) -> None:
        with self._lock:
            self._texts[owner, item_id] = text
            self._held_bytes += len(text) + _ENTRY_OVERHEAD_BYTES
            while self._held_bytes > self._max_bytes:
                _, evicted = self._texts.popitem(last=False)
                self._held_bytes -= len(evicted) + _ENTRY_OVERHEAD_BYTES

    def get(self, owner: str, item_id: str) -> str | None:
        with self._lock:
            if (owner, item_id) not in self._texts:
                return None
            self._texts.move_to_end((owner, item_id))
            return self._texts[owner, item_id]


@dataclass(frozen=True, slots=True)
class OwnItems:
    """Gives one API key its view of the recent items."""

    items: RecentItems
    owner: str

    def remember(self, item: dict[str, Any]) -> None:
        self.items.put(self.owner, item["id"], json.dumps(item))

    def find(self, item_ids: list[str]) -> list[dict[str, Any]]:
        found = []
        size_bytes = 0
        for item_id in checked(item_ids):
            text = self.items.get(self.owner, item_id)
            if text is None:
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
