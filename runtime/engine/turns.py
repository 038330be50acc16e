"""Clients take turns, so that one's batch does not hold up another's short request."""

from collections import Counter
from collections.abc import Collection

from spectune.runtime.sampling.sequence import Sequence


def in_turn(sequences: Collection[Sequence]) -> list[Sequence]:
    """Given them oldest first, puts every client's first request before any client's second."""
    if len(sequences) < 2:
        return list(sequences)
    places = {}
    counts = Counter[str]()
    for sequence in sorted(sequences, key=lambda sequence: sequence.request.priority):
        counts[sequence.request.client] += 1
        places[sequence] = counts[sequence.request.client]
    return sorted(sequences, key=places.__getitem__)


class PrefillTurns:
    """Each prefill is for one client, so that a short prompt's pass is short.

    A client that had nothing to prefill goes next. No two do so in a row, or the rest could starve.

    >>> turns = PrefillTurns()
    >>> turns.update(["batch"])
    >>> turns.update(["batch", "editor", "chat"])
    >>> [turns.take() for _ in range(4)]
    ['editor', 'batch', 'chat', 'editor']
    """

    def __init__(self) -> None:
        self.is_newcomer_next = False
        self._order: list[str] = []
        self._was_newcomer_last = False

    def update(self, clients: list[str]) -> None:
        """Takes the clients that have a prompt to prefill."""
        if self._order and self._order[0] not in clients:
            self.is_newcomer_next = False
        self._order = [client for client in self._order if client in clients]
        for client in clients:
            if client in self._order:
                continue
            if self._order and not (self.is_newcomer_next or self._was_newcomer_last):
                self._order.insert(0, client)
                self.is_newcomer_next = True
            else:
                self._order.append(client)

    def take(self) -> str:
        self._was_newcomer_last = self.is_newcomer_next
        self.is_newcomer_next = False
        client = self._order.pop(0)
        self._order.append(client)
        return client
