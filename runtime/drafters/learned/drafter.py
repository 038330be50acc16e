"""Drafts with the head that spectune has learned for the target."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.draft import MAX_DRAFT_TOKENS, DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.drafters.batching import in_batches
from spectune.runtime.drafters.learned.mentions import WINDOW_TOKENS
from spectune.runtime.drafters.learned.network import Answer, Floats, Question
from spectune.runtime.sampling.sequence import Sequence
from spectune.runtime.shape import ShapeHistory

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.drafters.learned.head import LearnedHead

_HINDSIGHT_TOKENS = 16
KEPT_STATES = _HINDSIGHT_TOKENS + MAX_DRAFT_TOKENS + 1
"""So many that a rejected draft leaves enough."""

Path = tuple[int, ...]


class _Feed(NamedTuple):
    questions: list[Question]

    @property
    def tokens(self) -> list[int]:
        return [each.text[-1] for each in self.questions]

    @property
    def rows(self) -> int:
        return len(self.questions)


@dataclass(slots=True)
class _Progress:
    reported_to: int
    known: int = 0
    """The length of the text that the paths start from."""
    lasts: dict[Path, Floats] = field(default_factory=dict)
    proposals: dict[Path, DraftToken] = field(default_factory=dict)
    hindsight: list[Outcome] = field(default_factory=list)


class LearnedDrafter(Drafter):
    """It keeps no cache. To catch up is only to propose in hindsight for the latest tokens."""

    name = "learned"
    traits = Traits(runs_model=True)

    def __init__(self, head: "LearnedHead", clock: Callable[[], float]) -> None:
        self._head = head
        self._clock = clock
        self._shapes = ShapeHistory()
        self._progress: dict[int, _Progress] = {}

    def start(self, sequence: Sequence) -> None:
        self._progress[sequence.slot] = _Progress(len(sequence.tokens) + 1)

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        behind = len(sequence.tokens) + 1 - self._progress[sequence.slot].reported_to
        return min(max(1, behind), _HINDSIGHT_TOKENS)

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        state = np.zeros_like(self._head.file.network.mean)
        self._decode(passes, [_Feed([Question(_window(sequence.tokens), state, None)] * count)])

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        jobs = [self._answer(each.sequence, tuple(each.after)) for each in queries]
        return in_batches(jobs, partial(self._decode, passes), MAX_DRAFT_TOKENS + 1)

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress, true = self._progress[sequence.slot], sequence.tokens
        if not progress.lasts:
            return []
        outcomes, reported_to = progress.hindsight, progress.known
        for at in range(progress.known, len(true)):
            if proposal := progress.proposals.get(tuple(true[progress.known : at])):
                outcomes.append(Outcome(at - len(sequence.request.prompt), proposal, true[at]))
                reported_to = at + 1
        self._progress[sequence.slot] = _Progress(reported_to)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        del self._progress[sequence.slot]

    def _answer(
        self, sequence: Sequence, after: Path
    ) -> Generator[_Feed, list[Answer], DraftToken | None]:
        progress, true = self._progress[sequence.slot], sequence.tokens
        if not (states := self._head.states[sequence.slot]):  # A prefill leaves none.
            return None
        if not progress.lasts:
            progress.known, count = len(true), min(self.catch_up_tokens(sequence) or 1, len(states))
            ends = range(len(true) + 1 - count, len(true) + 1)
            *past, now = yield _Feed(
                [Question(_window(true, end), states[end - len(true) - 1], None) for end in ends]
            )
            for at, answer in zip(ends, past, strict=False):
                if answer.row:
                    proposal = answer.row.proposal(self.name, sequence.sampler, at)
                    position = at - len(sequence.request.prompt)
                    progress.hindsight.append(Outcome(position, proposal, true[at]))
            self._take(sequence, (), now)
        for depth in range(1, len(after) + 1):
            path, is_last = after[:depth], depth == len(after)
            if path not in (progress.proposals if is_last else progress.lasts):
                text = _window([*true[-WINDOW_TOKENS:], *path])
                question = Question(text, states[-1], progress.lasts[path[:-1]], is_last)
                self._take(sequence, path, *(yield _Feed([question])))
        return progress.proposals[after]

    def _take(self, sequence: Sequence, path: Path, answer: Answer) -> None:
        progress, at = self._progress[sequence.slot], len(sequence.tokens) + len(path)
        progress.lasts[path] = answer.last
        if answer.row:
            progress.proposals[path] = answer.row.proposal(self.name, sequence.sampler, at)

    def _decode(self, passes: list[Pass], feeds: list[_Feed]) -> list[list[Answer]]:
        started, questions = self._clock(), [each for feed in feeds for each in feed.questions]
        answers, width = iter(self._head.answer(questions)), len(questions)
        passes.append(Pass(self.name, width, self._clock() - started, self._shapes.note(width)))
        return [list(islice(answers, feed.rows)) for feed in feeds]


def _window(tokens: list[int], end: int | None = None) -> NDArray[np.int32]:
    end = len(tokens) if end is None else end
    return np.array(tokens[max(0, end - WINDOW_TOKENS) : end], np.int32)
