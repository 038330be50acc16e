"""What one request teaches: its graded guesses, sorted into samples for the learner."""

from spectune.bandit.cost import Prices
from spectune.bandit.shadow import Mark, Shadow
from spectune.runtime.step import Graded, Round
from spectune.tuner.learner import Learner
from spectune.tuner.odds import Bet, RequestOdds

_COPY_BATCH_TOKENS = 64


class Lesson:
    def __init__(self, learner: Learner, sample_tokens: int) -> None:
        self.learner = learner
        self.odds = RequestOdds(learner.odds)
        self.rate = learner.rate.for_request()
        self.gain = learner.gain.for_request()
        self.generated = 0
        self.has_begun = False
        self._sample_tokens = sample_tokens
        self._samples: list[int] = []
        self._copies: dict[int, tuple[Bet, bool]] = {}
        self._copy_shadow = Shadow(learner.roster.without_model)
        self._copied_to = 1  # The first token comes with the prompt, so no arm drafts it.
        self._model_shadow: Shadow | None = None
        self._marks: list[Mark] = []
        self._marked_to = 0
        self._has_news = False

    def learn(self, round_: Round, arm: int, passes: float, prices: Prices) -> None:
        """Takes a step that `arm` played at a cost of `passes`."""
        learner, tokens = self.learner, len(round_.tokens)
        self.generated = round_.index + tokens
        learner.record_play(self._sample(self.generated - 1), arm, tokens, passes)
        if arm == learner.roster.adaptive:
            self.rate.observe(tokens, passes, tokens)
        # Copies first, because the model's guesses are judged beside them.
        for graded in round_.graded:
            if graded.guess.drafter == "suffix":
                bet = self.odds.learn_copy(graded.guess, graded.truth)
                self._copies[graded.index] = bet, graded.guess.token == graded.truth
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
        while len(self._samples) <= index // self._sample_tokens:
            self._samples.append(self.learner.bandit.board.open())
            self._has_news = True
        return self._samples[index // self._sample_tokens]

    def _mark(self, graded: Graded, prices: Prices) -> None:
        index, guess = graded.index, graded.guess
        if self.learner.roster.adaptive is not None:
            copy = self._copies.get(index)
            self.odds.learn_model(guess, copy[0] if copy else None, graded.truth)
        if index != self._marked_to:
            self._score_marks(prices)
            self._model_shadow = None
        self._marks.append(Mark(guess.confidence, guess.token == graded.truth, *self._copy(index)))
        self._marked_to = index + 1
        if self._marked_to % self._sample_tokens == 0:
            self._score_marks(prices)

    def _copy(self, index: int) -> tuple[int, bool]:
        """As llama-server would see it, which has no memory of earlier requests."""
        bet, hit = self._copies.get(index, (None, False))
        return (0, False) if bet is None or bet.guess.remembered else (bet.guess.match_tokens, hit)

    def _score_marks(self, prices: Prices) -> None:
        lineup = self.learner.roster.with_model
        if self._marks and lineup.settings:
            self._model_shadow = self._model_shadow or Shadow(lineup)
            tally, sample = self._model_shadow.play(self._marks), self._sample(self._marked_to - 1)
            self.learner.record_with_model(sample, tally, prices, len(self._marks))
            self._has_news = True
        self._marks = []

    def _score_copies(self, prices: Prices) -> None:
        indices = range(self._copied_to, self.generated)
        if marks := [Mark(0.0, False, *self._copy(index)) for index in indices]:
            self.learner.record_without_model(self._copy_shadow.play(marks), prices)
            self._copied_to = self.generated
