"""The chance that the target accepts each of the guesses at one position."""

from collections.abc import Iterable

from spectune.bandit.calibration import Calibrator, logistic
from spectune.bandit.lookahead import Outlook
from spectune.runtime.step import DrafterName, DraftToken
from spectune.tuner.policy import evidence
from spectune.tuner.policy.evidence import KINDS, Bet, Evidence, chance_of

FREE_DRAFTERS: tuple[DrafterName, ...] = ("suffix", "datastore", "recycled")
"""Those that run no model, and are graded at every token whether or not they drafted it."""

_SHIFT_KEPT = 0.99
_MIN_CHANCE = 0.01


class Odds:
    """What has been learned from all requests."""

    def __init__(self) -> None:
        self.calibrators = {name: Calibrator(kind.prior) for name, kind in KINDS.items()}
        self.outlook = Outlook()


class RequestOdds:
    """The same, shifted by how each kind of guess has fared in one request.

    Given the `truth`, a method also learns from it. It returns the bets as they stood before.
    """

    def __init__(self, odds: Odds) -> None:
        self.outlook = Outlook(odds.outlook)
        self._calibrators = odds.calibrators
        # Long shots and likely guesses apart: the many long shots say little about the rest.
        self._shifts = {name: [0.0, 0.0] for name in KINDS}
        self._open_bets: list[tuple[Evidence, bool, float]] = []

    def free(self, guesses: list[DraftToken], truth: int | None = None) -> list[Bet]:
        """One bet for each token that the free drafters offer, likeliest first."""
        offers = [
            [
                self._bet(evidence.of_free(each, each is not guess))
                for each in (guess, *guess.rivals)
            ]
            for guess in guesses
        ]
        bets = offers[0] if len(offers) == 1 else list(map(self._bet, evidence.of_pool(offers)))
        self._settle(truth)
        return _ranked(bets)

    def with_model(self, model: DraftToken, free: list[Bet], truth: int | None = None) -> list[Bet]:
        """The same, now that the draft model's guess is known too."""
        guess, best_free = model.drawn or model, free[0] if free else None
        favourites = list(map(self._bet, evidence.of_model(guess, best_free)))
        # The others share what the favourites leave.
        left = max(0.0, 1 - sum(map(chance_of, favourites)))
        bets = {each.token: Bet(each, chance * left) for each, chance in free[1:]}
        for rival in guess.rivals:
            chance = self._bet(evidence.of_model_rival(rival)).chance
            chance += bets[rival.token].chance if rival.token in bets else 0.0
            bets[rival.token] = Bet(rival, min(left, chance))
        bets |= {bet.guess.token: bet for bet in favourites}
        if truth is not None:
            best, free_chance = max(favourites, key=chance_of), best_free.chance if best_free else 0
            self.outlook.observe(free_chance, best.chance, best.guess.token == truth)
        self._settle(truth)
        return _ranked(bets.values())

    def _bet(self, known: Evidence) -> Bet:
        log_odds = self._calibrators[known.kind].log_odds(known.features)
        chance = logistic(log_odds + self._shifts[known.kind][log_odds > 0])
        self._open_bets.append((known, log_odds > 0, chance))
        return Bet(known.guess, chance)

    def _settle(self, truth: int | None) -> None:
        """Only once all of a position's bets are made, or the first would give the rest away."""
        bets, self._open_bets = self._open_bets, []
        if truth is None:
            return
        for (kind, guess, features), is_likely, chance in bets:
            shifts, accepted = self._shifts[kind], guess.token == truth
            self._calibrators[kind].observe(features, shifts[is_likely], accepted)
            surprise = KINDS[kind].shift_rate * (accepted - chance)
            shifts[is_likely] = shifts[is_likely] * _SHIFT_KEPT + surprise


def _ranked(bets: Iterable[Bet]) -> list[Bet]:
    """Only one can be right, so each is held to what the likelier ones leave."""
    ranked, left = [], 1.0
    for guess, chance in sorted(bets, key=chance_of, reverse=True):
        if min(chance, left) < _MIN_CHANCE:
            break
        ranked.append(Bet(guess, min(chance, left)))
        left -= chance
    return ranked
