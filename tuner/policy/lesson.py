"""What one request teaches: its graded guesses, sorted into samples for the learner."""

from spectune.bandit.cost import Prices
from spectune.bandit.policy import OFF
from spectune.bandit.shadow import Mark, Shadow
from spectune.runtime.step import DraftToken, Outcome, Round
from spectune.tuner.policy.evidence import Bet
from spectune.tuner.policy.learner import Learner
from spectune.tuner.policy.odds import FREE_DRAFTERS, RequestOdds

_COPY_BATCH_TOKENS = 64
_HINDSIGHT_TOKENS = 128
"""The draft model is never graded further back than this."""


class Lesson:
    def __init__(self, learner: Learner, sample_tokens: int) -> None:
        self.learner = learner
        self.odds = RequestOdds(learner.odds)
        self.rate = learner.rate.for_request()
        self.gain = learner.gain.for_request()
        self.generated = 0
        self.earlier_tokens: int | None = None
        """What earlier turns of its conversation generated. None until its prompt is begun."""
        self._sample_tokens = sample_tokens
        self._samples: dict[int, int] = {}
        self._free_bets: dict[int, list[Bet]] = {}
        self._copies: dict[int, tuple[int, bool]] = {}
        self._copy_shadow = Shadow(learner.roster.without_model)
        self._copied_to = 0
        self._model_shadow: Shadow | None = None
        self._marks: list[Mark] = []
        self._marked_to = 0
        self._has_news = False

    def learn(self, round_: Round, played: tuple[int, float] | None, prices: Prices) -> None:
        """`played` is the arm and its cost in passes, if the request had the step to itself."""
        learner, tokens = self.learner, len(round_.tokens)
        self.generated = round_.index + tokens
        self._copied_to = self._copied_to or round_.index  # No arm drafts the first token.
        arm, passes = played or (OFF, tokens)
        learner.record_play(self._sample(self.generated - 1), arm, tokens, passes, prices)
        if arm == learner.roster.adaptive:
            self.rate.observe(tokens * (1 + prices.overhead), passes + prices.overhead, tokens)
        # Free guesses first, because the model's are judged beside them.
        self._grade_free(round_)
        for graded in round_.graded:
            if graded.guess.drafter == "model":
                self._mark(graded, prices)
        if self.generated - self._copied_to >= _COPY_BATCH_TOKENS:
            self._score_copies(prices)
        self._review()

    def close(self, prices: Prices) -> None:
        self._score_marks(prices)
        self._score_copies(prices)
        self._review()

    def _review(self) -> None:
        if self._has_news:
            self.learner.bandit.review()
        self._has_news = False

    def _sample(self, index: int) -> int:
        if (stretch := index // self._sample_tokens) not in self._samples:
            self._samples[stretch] = self.learner.bandit.board.open()
            self._has_news = True
        return self._samples[stretch]

    def _grade_free(self, round_: Round) -> None:
        offered: dict[int, list[DraftToken]] = {}
        for graded in round_.graded:
            index, guess = graded.index, graded.guess
            if guess.drafter in FREE_DRAFTERS:
                offered.setdefault(index, []).append(guess)
            # As llama-server would see it, which has no memory of earlier requests.
            if guess.drafter == "suffix" and not guess.from_memory:
                self._copies[index] = guess.match_tokens, guess.token == graded.truth
        for index, truth in enumerate(round_.tokens, start=round_.index):
            self._free_bets.pop(index - _HINDSIGHT_TOKENS, None)
            if index in offered:
                self._free_bets[index] = self.odds.free(offered[index], truth)[:1]

    def _mark(self, graded: Outcome, prices: Prices) -> None:
        index, guess = graded.index, graded.guess
        if self.learner.roster.adaptive is not None:
            self.odds.with_model(guess, self._free_bets.get(index, []), graded.truth)
        if index != self._marked_to:
            self._score_marks(prices)
            self._model_shadow = None
        self._marks.append(Mark(guess.confidence, guess.token == graded.truth, *self._copy(index)))
        self._marked_to = index + 1
        if self._marked_to % self._sample_tokens == 0:
            self._score_marks(prices)

    def _copy(self, index: int) -> tuple[int, bool]:
        return self._copies.get(index, (0, False))

    def _score_marks(self, prices: Prices) -> None:
        lineup = self.learner.roster.with_model
        if self._marks and lineup.settings:
            self._model_shadow = self._model_shadow or Shadow(lineup)
            tally, sample = self._model_shadow.play(self._marks), self._sample(self._marked_to - 1)
            self.learner.record_with_model(sample, tally, prices, len(self._marks))
            self._has_news = True
        self._marks = []

    def _score_copies(self, prices: Prices) -> None:
        indices = range(self._copied_to or self.generated, self.generated)
        if marks := [Mark(0.0, False, *self._copy(index)) for index in indices]:
            self.learner.record_without_model(self._copy_shadow.play(marks), prices)
            self._copied_to = self.generated
