"""What one model's pass costs at each batch width, learned from noisy timings."""

import math

import numpy as np

from spectune.bandit import Floats
from spectune.runtime.shape import SETTLED
from spectune.tuner.policy.costs.experts import Experts

# Spreads of the prior, in log seconds. None of it describes a machine: the slope covers a flat
# curve and a linear one, and each width is free to differ from its neighbours.
_FIRST_COST_SD = 5.0
_SLOPE_SD = 0.6
_BEND_SD = 0.12
_JAG_SD = 0.06
_DEPTH_SD = 0.5
_DEPTH_WIDTH_SD = 0.1
_CHANGE_SD = 0.15
_TOKEN_PASSES = 0.3
"""What a further token is taken to add to a pass, until widths have been timed."""
_DEPTH_SCALE_TOKENS = 2048
_TIMING_SD = 0.1
# How far the machine's pace, and anything else, may move between two timings.
_PACE_DRIFT_SD = 0.02
_DRIFT_SD = 0.001
_OUTLIER_SDS = 2.5
_MAX_PACE_JUMP = 0.25
_REFUTING_RATIO = 1.5
# The state is a term for each width, and then these.
_CHANGE, _REPEAT, _PACE, _DEPTH, _DEPTH_WIDTH = range(-5, 0)


class CostCurve:
    """A Kalman filter over log cost = shape[width] + pace + terms in depth and in repeats.

    The pace drifts quickly and the shape slowly, so a busy neighbour moves every width at once
    and leaves their ratios alone. A width that has not been timed lately grows uncertain.
    A change of the batch's shape adds to its first pass, and less to its second. The curve is of
    passes that have settled.

    >>> curve = CostCurve(4)
    >>> for width, seconds in [(1, 0.1), (2, 0.1), (3, 0.2)] * 50:
    ...     _ = curve.observe(width, 0, seconds)
    >>> curve.estimate(0)[:3].round(2).tolist()
    [0.1, 0.1, 0.2]
    """

    def __init__(
        self, widths: int, first_cost: float = 1.0, experts: Experts | None = None
    ) -> None:
        self._log_widths = np.log(np.arange(1, widths + 1))
        slope = np.log1p(_TOKEN_PASSES * np.arange(widths))
        # A pass takes the longer of multiplying, and reading the experts that it wakes.
        if experts:
            slope = np.maximum(slope, np.log(experts.reading(widths)))
        others = (_CHANGE_SD, _CHANGE_SD / 2, _FIRST_COST_SD, _DEPTH_SD, _DEPTH_WIDTH_SD)
        self.mean: Floats = np.append(slope, np.zeros(len(others)))
        self.mean[_PACE] = math.log(first_cost)
        self.covariance: Floats = np.diag(np.square([*[_JAG_SD] * widths, *others]))
        self.covariance[:widths, :widths] += _SLOPE_SD**2 * np.outer(slope, slope)
        apart = self._log_widths[:, None] - self._log_widths
        self.covariance[:widths, :widths] += _BEND_SD**2 * np.exp(-np.square(apart))
        self._ceiling = self.covariance.diagonal().copy()
        self._drift = np.full(len(self.mean), _DRIFT_SD**2)
        self._drift[_PACE] = _PACE_DRIFT_SD**2

    @property
    def is_timed(self) -> bool:
        return bool(self.covariance[_PACE, 0])

    def observe(self, width: int, depth: int, cost: float, repeats: int = SETTLED) -> bool:
        """Returns whether the timing was far from what it expected."""
        variances = self.covariance.ravel()[:: len(self.mean) + 1]  # A view of the diagonal.
        row = np.zeros(len(self.mean))
        deep = _deep(depth)
        row[width - 1] = row[_PACE] = 1
        row[_DEPTH] = deep
        row[_DEPTH_WIDTH] = deep * self._log_widths[width - 1]
        if repeats < SETTLED:  # It takes the same time at any width, so less of a wide pass's.
            row[_CHANGE + repeats] = min(1, math.exp(self.mean.item(0) - self.mean.item(width - 1)))
        variances += self._drift * (variances < self._ceiling)
        linked = self.covariance @ row
        variance = float(row @ linked) + _TIMING_SD**2
        surprise = math.log(max(cost, 1e-9)) - float(row @ self.mean)
        # A busy machine makes timings too slow and never too quick, so only slow ones are clipped.
        limit = _OUTLIER_SDS * math.sqrt(variance)
        self.mean += linked * (min(limit, surprise) / variance)
        self.covariance -= linked[:, None] * (linked / variance)
        if abs(surprise) > limit:
            # A hiccup, a new pace or a wrong shape: believe little, and let the next timings say.
            variances[_PACE] += min(surprise**2, _MAX_PACE_JUMP)
            variances[width - 1] += (_JAG_SD / 2) ** 2
        return abs(surprise) > limit

    def is_refuted(self, width: int, depth: int, cost: float) -> bool:
        """Whether a timing is too quick for the estimate to be true."""
        return cost * _REFUTING_RATIO < self.estimate(depth).item(width - 1)

    def doubt(self, width: int, sd: float) -> None:
        """Frees one width from its neighbours."""
        self.covariance[width - 1, width - 1] += sd**2

    def doubt_slope(self) -> None:
        """Frees what each further token adds, unless that is as unknown as it was at first."""
        if self.covariance[1, 1] < self._ceiling[1]:
            slope_sds = _BEND_SD * self._log_widths
            self.covariance[:_CHANGE, :_CHANGE] += np.outer(slope_sds, slope_sds)

    def estimate(self, depth: int) -> Floats:
        """Each width's cost, from width 1 up."""
        pace, by_depth, by_depth_and_width = self.mean[_PACE:].tolist()
        deep = _deep(depth)
        shape = self.mean[:_CHANGE] + deep * by_depth_and_width * self._log_widths
        costs: Floats = np.exp(shape + (pace + deep * by_depth))
        return costs

    def change(self, errors: float = 0.0) -> tuple[float, float]:
        """What a new shape adds to its first pass and to its second, over the cost of width 1."""
        doubt = errors * math.sqrt(self.covariance.item(_CHANGE, _CHANGE))
        return math.expm1(self.mean.item(_CHANGE) + doubt), math.expm1(self.mean.item(_REPEAT))

    def spread(self, depth: int) -> Floats:
        """The standard error of each width's log cost, beyond the best-known width's."""
        links = self.covariance[_PACE, :_CHANGE] + _deep(depth) * self.covariance[_DEPTH, :_CHANGE]
        variance = self.covariance.diagonal()[:_CHANGE] + 2 * links
        spread: Floats = np.sqrt(variance - variance.min())
        return spread


def _deep(depth: int) -> float:
    return math.log1p(depth / _DEPTH_SCALE_TOKENS)
