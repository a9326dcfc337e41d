"""Means over the pairs and masks of several supersamples, with their intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtri

from mitrain.estimate import Estimate, Floats, Kind
from mitrain.estimators.intervals import student_quantile

# Student's interval from fewer degrees of freedom is several times wider than the error that it describes.
LEAST_FREEDOM = 5
# The level of the test that supersample means vary more than independent pairs would explain.
_FALSE_ALARM = 0.02


@dataclass(frozen=True)
class Terms:
    """One estimate for each pair of each supersample, with what is needed to judge their mean.

    Attributes:
        values: (K, n) estimates.
        effects: (K, n, M) each run's jackknife effect on each estimate, centred over runs. None if nothing is random
            given the supersample.
        excess: (K, n) by how much the jackknife overstates each estimate's variance.
    """

    values: Floats
    effects: Floats | None
    excess: Floats | float = 0.0

    @classmethod
    def of_mean(cls, draws: Floats, *, exact: bool = False) -> Self:
        """The terms of a plain mean of (K, n, M) draws."""
        values = draws.mean(axis=2)
        return cls(values, None if exact else draws - values[..., None])

    def estimate(self, confidence: float) -> Estimate:
        """The mean with its interval. With one supersample, the interval is conditional on it."""
        value, (below, above) = float(self.values.mean()), self.margins(confidence)
        # Supersamples that were drawn, and all showed nothing, do not prove that none would.
        sampled_zero = len(self.values) > 1 and not self.values.any()
        kind: Kind = "exact" if self.effects is None and not sampled_zero else "estimate"
        return Estimate(value, value - below, value + above, kind, method="mean")

    def margins(self, confidence: float) -> tuple[float, float]:
        """How far the interval reaches below and above the mean: farther on the side of a long tail."""
        margin = self._margin(confidence)
        replicates = [self.values] if len(self.values) > 1 else []
        if self.effects is not None:
            replicates.append(self.effects.mean(axis=1))
        quantile = student_quantile(max(len(self.values) - 1, LEAST_FREEDOM), confidence)
        shifts = [0.0, *(_skew_shift(each, quantile) for each in replicates)]
        return margin - min(shifts), margin + max(shifts)

    def mask_margin(self, confidence: float) -> float:
        """Half the interval of the mean, given the supersamples."""
        variance = self._noise[0] / len(self.values)
        if self.effects is None or variance == 0:
            return 0.0
        return float(student_quantile(len(self.values) * (self.effects.shape[2] - 1), confidence)) * math.sqrt(variance)

    def _margin(self, confidence: float) -> float:
        """Student's interval across supersamples, which allows for every source of error.

        With under six supersamples, its missing degrees of freedom come from the variance that independent pairs would
        give, unless the runs or the supersamples show that the pairs move together. It is never narrower than the
        masks' noise allows.
        """
        supersamples, pairs = self.values.shape
        floor, (of_mean, of_term, shared) = self.mask_margin(confidence), self._noise
        if supersamples == 1:
            return math.inf if self.effects is not None and self.effects.shape[2] == 1 else floor

        means = self.values.mean(axis=1)
        squares = float(np.sum((means - means.mean()) ** 2))
        freedom = supersamples - 1
        student = student_quantile(freedom, confidence) * math.sqrt(squares / freedom / supersamples)
        borrowed = LEAST_FREEDOM - freedom
        if borrowed <= 0 or pairs == 1:
            return max(student, floor)

        def moderated(expected: float) -> float:
            variance = (squares + borrowed * expected) / LEAST_FREEDOM
            return float(student_quantile(LEAST_FREEDOM, confidence)) * math.sqrt(variance / supersamples)

        # A position that is special in every supersample, as the last one is for one-pass SGD, adds no variance.
        residuals = self.values - means[:, None] - self.values.mean(axis=0) + means.mean()
        between_pairs = float(np.sum(residuals**2)) / (freedom * (pairs - 1))
        independent = of_mean + max(between_pairs - of_term, 0.0) / pairs
        # An effect common to all pairs varies about as much between supersamples as between the runs of one.
        borrowing = max(min(student, moderated(independent + shared)), moderated(independent))
        by_chance = independent * float(chdtri(freedom, _FALSE_ALARM))
        unexplained = student * math.sqrt(1 - by_chance / squares) if squares > by_chance else 0.0
        return max(borrowing, unexplained, floor)

    @cached_property
    def _noise(self) -> tuple[float, float, float]:
        """Variances given a supersample: of its mean, of a typical term, and of what all pairs share in one run."""
        if self.effects is None or self.effects.shape[2] < 2 or not (squares := np.vdot(self.effects, self.effects)):
            return 0.0, 0.0, 0.0
        supersamples, pairs, masks = self.effects.shape
        of_term = float(squares) / self.values.size / (masks * (masks - 1))
        together, apart = float(np.mean(self.effects.mean(axis=1) ** 2)) / (masks - 1), of_term / pairs
        kept = min(max(1 - float(np.mean(self.excess)) / of_term, 0.25), 1.0)
        by_chance = apart * (1 + 3 * math.sqrt(2 / (supersamples * (masks - 1))))
        # The excess lies in each pair's own variance. What the pairs share through a run's output is left whole.
        of_mean = together - (1 - kept) * min(together, apart)
        return of_mean, kept * of_term, masks * max(together - by_chance, 0.0)


def _skew_shift(replicates: Floats, quantile: float) -> float:
    """The first Cornish–Fisher term of the interval for the mean of these replicates (Johnson 1978)."""
    centred = replicates - replicates.mean()
    squares = float(np.sum(centred**2))
    return float(np.sum(centred**3)) / squares / centred.size * (2 * quantile**2 + 1) / 6 if squares else 0.0
