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
"""The target keeps so many hidden states that a rejected draft still leaves enough."""

Path = tuple[int, ...]


class _Feed(NamedTuple):
    questions: list[Question]

    @property
    def tokens(self) -> list[int]:
        return [question.text[-1] for question in self.questions]

    @property
    def rows(self) -> int:
        return len(self.questions)


@dataclass(slots=True)
class _Progress:
    reported_to: int
    """The first position whose outcome has not been returned."""
    draft_start: int = 0
    """The length of the text that the paths start from."""
    activations: dict[Path, Floats] = field(default_factory=dict)
    """The head's last activations after each path of draft tokens."""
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
        tokens_behind = len(sequence.tokens) + 1 - self._progress[sequence.slot].reported_to
        return min(max(1, tokens_behind), _HINDSIGHT_TOKENS)

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        state = np.zeros_like(self._head.file.network.mean)
        question = Question(_window(sequence.tokens), state, previous=None)
        self._decode(passes, [_Feed([question] * count)])

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        jobs = [self._answer(query.sequence, tuple(query.after)) for query in queries]
        return in_batches(jobs, partial(self._decode, passes), MAX_DRAFT_TOKENS + 1)

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress = self._progress[sequence.slot]
        if not progress.activations:
            return []
        text = sequence.tokens
        prompt_tokens = len(sequence.request.prompt)
        outcomes = progress.hindsight
        reported_to = progress.draft_start
        for position in range(progress.draft_start, len(text)):
            path = tuple(text[progress.draft_start : position])
            if proposal := progress.proposals.get(path):
                outcomes.append(Outcome(position - prompt_tokens, proposal, text[position]))
                reported_to = position + 1
        self._progress[sequence.slot] = _Progress(reported_to)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        del self._progress[sequence.slot]

    def _answer(
        self, sequence: Sequence, after: Path
    ) -> Generator[_Feed, list[Answer], DraftToken | None]:
        """Runs the head along whatever part of `after` is new, and proposes the next token."""
        progress = self._progress[sequence.slot]
        states = self._head.states[sequence.slot]
        if not states:  # A prefill leaves none.
            return None
        if not progress.activations:
            yield from self._start_draft(sequence)
        for depth in range(1, len(after) + 1):
            path = after[:depth]
            wants_row = depth == len(after)
            answered_paths = progress.proposals if wants_row else progress.activations
            if path in answered_paths:
                continue
            window = _window([*sequence.tokens[-WINDOW_TOKENS:], *path])
            previous = progress.activations[path[:-1]]
            question = Question(window, states[-1], previous, wants_row)
            (answer,) = yield _Feed([question])
            self._record_answer(sequence, path, answer)
        return progress.proposals[after]

    def _start_draft(self, sequence: Sequence) -> Generator[_Feed, list[Answer], None]:
        """Proposes the draft's first token and, in the same pass, the latest ones in hindsight."""
        progress = self._progress[sequence.slot]
        states = self._head.states[sequence.slot]
        text = sequence.tokens
        progress.draft_start = len(text)
        count = min(self.catch_up_tokens(sequence) or 1, len(states))
        positions = range(len(text) + 1 - count, len(text) + 1)
        questions = [
            Question(_window(text, position), states[position - len(text) - 1], None)
            for position in positions
        ]
        *past_answers, next_answer = yield _Feed(questions)

        prompt_tokens = len(sequence.request.prompt)
        for position, answer in zip(positions, past_answers, strict=False):
            if answer.row:
                proposal = answer.row.proposal(self.name, sequence.sampler, position)
                outcome = Outcome(position - prompt_tokens, proposal, text[position])
                progress.hindsight.append(outcome)
        self._record_answer(sequence, (), next_answer)

    def _record_answer(self, sequence: Sequence, path: Path, answer: Answer) -> None:
        progress = self._progress[sequence.slot]
        progress.activations[path] = answer.last
        if answer.row:
            position = len(sequence.tokens) + len(path)
            progress.proposals[path] = answer.row.proposal(self.name, sequence.sampler, position)

    def _decode(self, passes: list[Pass], feeds: list[_Feed]) -> list[list[Answer]]:
        started_at = self._clock()
        questions = [question for feed in feeds for question in feed.questions]
        answers = iter(self._head.answer(questions))
        width = len(questions)
        seconds = self._clock() - started_at
        repeats = self._shapes.note(width)
        passes.append(Pass(self.name, width, seconds, repeats))
        return [list(islice(answers, feed.rows)) for feed in feeds]


def _window(tokens: list[int], end: int | None = None) -> NDArray[np.int32]:
    end = len(tokens) if end is None else end
    return np.array(tokens[max(0, end - WINDOW_TOKENS) : end], np.int32)
