"""Work on one slot that is not a request, such as saving it. It waits until the slot is idle."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from spectune.runtime.engine.engine import Engine
from spectune.runtime.kvcache.transfer import Moves
from spectune.tuner.conversations.named import Done


@dataclass(frozen=True, slots=True, eq=False)
class Action:
    slot: int
    start: Callable[[], Moves[Done]]
    outcome: Future[Done] = field(default_factory=Future)

    def moves(self) -> Moves[None]:
        if not self.outcome.set_running_or_notify_cancel():
            return
        try:
            self.outcome.set_result((yield from self.start()))
        except Exception as error:
            self.outcome.set_exception(error)


class WaitingActions:
    """Any thread may add one, and the loop's starts them."""

    def __init__(self) -> None:
        self._actions: list[Action] = []

    def __len__(self) -> int:
        return len(self._actions)

    def add(self, action: Action) -> None:
        self._actions.append(action)

    def start_on_free_slots(self, engine: Engine) -> None:
        for action in list(self._actions):
            if action.slot in engine.free_slots:
                self._actions.remove(action)
                engine.cache.begin_action(action.slot, action.moves())
