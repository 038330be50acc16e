"""llama-server's sampling chain (bias, penalties, top-k, top-p, min-p, temperature).

Its other samplers, and other orders, come as a `SamplerChain`.

The final draw adds Gumbel noise to each candidate and takes the largest, which samples the same
distribution as a weighted choice. The noise depends only on the seed, the position and the token.
So the text does not depend on how it was drafted, and a draft model can be shown the same noise
and propose the token that the target will *draw*, instead of its most likely one.
"""

import math
import secrets
from collections import Counter
from itertools import filterfalse

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.images import is_cell
from spectune.runtime.model import Floats, Tokens
from spectune.runtime.request import Constraint
from spectune.runtime.sampling_params import BANNED, Sampling

MAX_DEVICE_TOP_K = 64
"""A request with a `top_k` up to this needs no more of a row than its likeliest tokens."""

_DRAFT_NOISE_SHARE = 0.65
_COLUMNS = 1024
_BANDS_PER_LOGIT = 64
_BANDS = 4096
_MASK = 2**64 - 1
_ALLOWED_FLOOR = np.float32(-1e30)
"""A token that a bias bans still beats one that the grammar forbids."""


def top_tokens(logits: NDArray[np.float32], count: int) -> tuple[Tokens, Floats]:
    """Returns the `count` likeliest tokens and their logits, best first. Lower ids win ties."""
    if count < _COLUMNS <= len(logits):
        # Folded into columns, `count` different tokens reach the count-th largest column maximum.
        # So one vectorised pass leaves only those columns to look through.
        folded_size = len(logits) // _COLUMNS * _COLUMNS
        maxima = logits[:folded_size].reshape(-1, _COLUMNS).max(axis=0)
        bound = np.partition(maxima, -count)[-count]
        (columns,) = (maxima >= bound).nonzero()
        tokens = (np.arange(0, folded_size, _COLUMNS)[:, None] + columns).ravel()
        tokens = np.concatenate([tokens, np.arange(folded_size, len(logits))])
        tokens = tokens[logits[tokens] >= bound]
    else:
        tokens = np.arange(len(logits))
    tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
    if not len(tokens):  # Every comparison with NaN is false.
        return np.zeros(1, np.intp), np.zeros(1)
    return tokens, logits[tokens].astype(np.float64)


def _nucleus(logits: Floats, top_p: float) -> Tokens:
    """Returns the fewest indices whose probability reaches `top_p`, in no order.

    It adds the probability up in narrow bands of logits, and sorts only the band where it ends.
    """
    probabilities = softmax(logits)
    depths = (logits.max() - logits) * _BANDS_PER_LOGIT
    bands = np.fmin(depths, _BANDS).astype(np.intp)
    totals = np.bincount(bands, probabilities).cumsum()
    last_band = min(int(totals.searchsorted(top_p)), len(totals) - 1)

    (edge,) = (bands == last_band).nonzero()
    edge = edge[np.argsort(-logits[edge], kind="stable")]
    total_before_edge = totals[last_band - 1] if last_band else 0
    edge_count = probabilities[edge].cumsum().searchsorted(top_p - total_before_edge) + 1
    (inside,) = (bands < last_band).nonzero()
    return np.concatenate([inside, edge[:edge_count]])


def softmax(scores: Floats) -> Floats:
    weights: Floats = np.exp(scores - scores.max())
    weights /= weights.sum()
    return weights


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Applies SplitMix64's finaliser, which turns a counter into uniform bits."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


class Sampler:
    """One request's sampler. It draws only true tokens, so it has no state to roll back."""

    def __init__(self, sampling: Sampling, constraint: Constraint | None = None) -> None:
        self.sampling = sampling
        self.constraint = constraint
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._key = int(_mix(np.array([seed & _MASK], np.uint64))[0])
        self._chain = sampling.start_chain(sampling) if sampling.start_chain else None
        self.bans = [token for token, bias in sampling.logit_bias.items() if bias <= BANNED]
        has_penalty = (
            sampling.repeat_penalty != 1
            or sampling.frequency_penalty != 0
            or sampling.presence_penalty != 0
        )
        self._penalises = bool(sampling.repeat_last_n and not self._chain) and has_penalty

    @property
    def needs_whole_rows(self) -> bool:
        sampling = self.sampling
        if self.constraint or self._chain or self._penalises:
            return True
        top_k = 1 if sampling.is_greedy else sampling.top_k
        is_narrow = 0 < top_k <= MAX_DEVICE_TOP_K - len(self.bans)
        return not is_narrow or len(sampling.logit_bias) > len(self.bans)

    def sample(self, logits: NDArray[np.float32], history: list[int]) -> int:
        if self._penalises or self.sampling.logit_bias:
            logits = self._adjusted(logits, history)
        token = self._draw(logits, history)
        # Trying one token against a grammar is far cheaper than masking the vocabulary.
        if self.constraint is None or self.constraint.allows([token]):
            return token
        allowed = self.constraint.mask()[: len(logits)]
        return self._draw(np.where(allowed, np.fmax(logits, _ALLOWED_FLOOR), -np.inf), history)

    def draw(self, tokens: Tokens, logits: Floats, position: int) -> int:
        """Draws one of the top-k tokens, which come best first."""
        kept = self._kept(logits)
        if kept == 1:
            return int(tokens[0])
        scores = self._noisy(tokens[:kept], logits[:kept], position)
        return int(tokens[scores.argmax()])

    def scores(self, tokens: Tokens, logits: Floats, position: int) -> Floats:
        """Returns a drafter's logits, which come best first, moved by the noise of the draw.

        The target's logits will differ from these, so the noise decides less here than it does
        there. It lifts no token over the best one unless that token passes top-p and min-p.
        """
        noise = self._noise(tokens, position)
        kept = self._kept(logits)
        if self.sampling.top_k > 0:
            kept = min(kept, self.sampling.top_k)
        noise[kept:] = np.minimum(noise[kept:], noise[0])
        scores: Floats = logits + _DRAFT_NOISE_SHARE * self.sampling.temperature * noise
        return scores

    def _kept(self, logits: Floats) -> int:
        """Returns how many of the logits, which come best first, pass min-p and top-p."""
        sampling = self.sampling
        kept = len(logits)
        if sampling.min_p > 0:
            min_logit = logits[0] + math.log(sampling.min_p)
            kept = int(np.count_nonzero(logits >= min_logit))
        if sampling.top_p < 1 and kept > 1:
            cumulative = softmax(logits).cumsum()
            kept = min(kept, int(cumulative.searchsorted(sampling.top_p)) + 1)
        return max(kept, 1)

    def _noisy(self, tokens: Tokens, logits: Floats, position: int) -> Floats:
        scaled = (logits - logits.max()) / max(self.sampling.temperature, 1e-9)
        scores: Floats = scaled + self._noise(tokens, position)
        return scores

    def _noise(self, tokens: Tokens, position: int) -> Floats:
        counter = np.uint64((self._key + (position << 32)) & _MASK)
        bits = _mix(tokens.astype(np.uint64) + counter)
        uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
        gumbel: Floats = -np.log(-np.log(uniform))
        return gumbel

    def _draw(self, logits: NDArray[np.float32], history: list[int]) -> int:
        sampling = self.sampling
        position = len(history)
        if self._chain:
            candidates, scaled = self._chain.candidates(logits, history)
            noisy = scaled + self._noise(candidates, position)
            return int(candidates[noisy.argmax()])
        if sampling.is_greedy:
            return int(logits.argmax())
        if 0 < sampling.top_k < _COLUMNS:
            tokens, top_logits = top_tokens(logits, sampling.top_k)
            return self.draw(tokens, top_logits, position)
        tokens = self._many_candidates(logits)
        if not len(tokens):  # Every comparison with NaN is false.
            return 0
        scores = self._noisy(tokens, logits[tokens].astype(float), position)
        return int(tokens[scores.argmax()])

    def _many_candidates(self, logits: NDArray[np.float32]) -> Tokens:
        """Returns the tokens that pass a wide top-k or none, top-p and min-p.

        Nothing large is sorted.
        """
        sampling = self.sampling
        floor = -math.inf
        if 0 < sampling.top_k < len(logits):
            floor = np.partition(logits, -sampling.top_k).item(-sampling.top_k)
        tokens: Tokens = (logits > floor).nonzero()[0]
        if floor > -math.inf:
            ties = (logits == floor).nonzero()[0][: sampling.top_k - len(tokens)]
            tokens = np.concatenate([tokens, ties])
        if sampling.top_p < 1 and len(tokens):
            tokens = tokens[_nucleus(logits[tokens].astype(float), sampling.top_p)]
        if sampling.min_p > 0 and len(tokens):
            values = logits[tokens].astype(float)
            tokens = tokens[values >= values.max() + math.log(min(sampling.min_p, 1))]
        return tokens

    def _adjusted(self, logits: NDArray[np.float32], history: list[int]) -> NDArray[np.float32]:
        """Returns a copy of the logits with the request's bias and penalties applied."""
        sampling = self.sampling
        logits = logits.copy()
        for token, bias in sampling.logit_bias.items():
            logits[token] += bias
        if self._penalises:
            recent = history[-sampling.repeat_last_n :] if sampling.repeat_last_n > 0 else history
            counts = Counter(filterfalse(is_cell, recent))
            tokens = np.array(list(counts))
            uses = np.array(list(counts.values()))
            seen = logits[tokens]
            penalty = sampling.repeat_penalty
            seen = np.where(seen > 0, seen / penalty, seen * penalty)
            logits[tokens] = seen - uses * sampling.frequency_penalty - sampling.presence_penalty
        return logits
