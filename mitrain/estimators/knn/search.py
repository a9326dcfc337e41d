"""One KSG search on prepared coordinates, with its standard error and the diagnostics of its bias.

Let r = A(y − Bx) be y's whitened residual on x. Given x this is an invertible linear map of y, so
H(y | x) = H(r | x) − ln det A, and for any distribution

    I(x; y) = I(x; r) + H(y) − H(r) + ln det A.

For a Gaussian, x and r are independent, which is where KSG has no bias, and y and r have the same law, so the biases of
their entropies cancel. A condition, and y's own labels, are carried along in every term.

A KSG term measures the density ratio averaged over a ball, so it misses what varies within one. Two quantities show how
much that is, both from a second search with larger balls:

- the *remainder*, the information that is not linear. Without any, KSG has no bias;
- the *growth*, the information that appears when the larger balls shrink to the smaller.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np

from mitrain.estimate import Estimate, Floats
from mitrain.estimators.columns import Mask, ascending, looks_normal, whitened
from mitrain.estimators.intervals import student_quantile
from mitrain.estimators.knn.balls import Balls, find_balls, space
from mitrain.estimators.knn.coordinates import Coordinates, cell_gap, log_volume, principal_variances, unexplained
from mitrain.estimators.knn.kdtree import Indices
from mitrain.estimators.knn.variables import joint_cells

# A thinner residual is rounding error: y is a linear function of x.
LEAST_VARIANCE = 1e-13
# The error of the fit smears an atom of the noise into a peak. So the densest tenth of r may be only this many times
# as dense as that of y, which even exponential noise is not.
MOST_PEAK = 4
# Scores cost a residual of deviation σ about RANK_LOSS/Nσ nats. That was measured, and holds only while it is small.
RANK_LOSS = 5
MOST_LOST_TO_RANKS = 0.1
# The noise of an entropy is small by this many neighbours, and a search in several columns slows with more.
MOST_NEIGHBOURS_IN_A_TREE = 24


def residualized(
    x: Coordinates, y: Coordinates, given: Coordinates, k: int, probes: Indices
) -> tuple[Coordinates, Floats, Floats] | None:
    """Regress x out of y. None if an entropy may be −∞ (an atom, or y partly a linear function of x).

    Returns r; each draw's share of H(y) − H(r) + ln det A; and the *drift*, which is how much the shares of the probes
    fall with four times the neighbours. If the biases of the two entropies cancel, its mean is 0.
    """
    if not (y.numbers.size and y.smooth and given.smooth) or _lost_to_ranks(y, x, given) > MOST_LOST_TO_RANKS:
        return None
    size, y = len(x.numbers), _scattered(y)
    own, rest = unexplained(y, given), unexplained(y, x, given)
    if (left := principal_variances(rest))[0] < LEAST_VARIANCE:
        return None
    before, after = (replace(y, numbers=whitened(numbers)) for numbers in (own, rest))
    columns, labelled = y.numbers.shape[1] + given.numbers.shape[1], y.cells is not None or given.cells is not None
    room = _typical_cell(y, given) // 2 if labelled else size - 1
    fine = max(min(4 * k, room // 4, MOST_NEIGHBOURS_IN_A_TREE if labelled or columns > 1 else size), 1)
    sides = [space(np.hstack([side.points, given.points])) for side in (before, after)]
    radii = [side.radii(np.arange(size), fine) for side in sides]
    densest = [np.partition(each, size // 10)[size // 10] for each in radii]
    if densest[0] > MOST_PEAK ** (1 / columns) * densest[1]:
        return None
    # The difference of two entropy estimates of Kozachenko and Leonenko (1987), whose constants cancel.
    entropy = columns * _log_ratio(radii[0], radii[1], size)
    coarser = columns * _log_ratio(sides[0].radii(probes, 4 * fine), sides[1].radii(probes, 4 * fine), size)
    return after, entropy + np.log(principal_variances(own) / left).sum() / 2, entropy[probes] - coarser


def _lost_to_ranks(y: Coordinates, *known: Coordinates) -> float:
    """Return the nats lost to normal scores, whose rank noise inflates a small regression residual."""
    if not y.scored:
        return 0.0
    deviations = np.sqrt(np.maximum(principal_variances(unexplained(y, *known)), LEAST_VARIANCE))
    return float(RANK_LOSS * np.sum(np.maximum(1 / deviations - 1, 0)) / len(y.numbers))


def _scattered(y: Coordinates) -> Coordinates:
    """One column of normal scores, as a random normal sample in the same order.

    Scores are evenly spaced and residuals are not, which would put the estimate of H(y) − H(r) too high by 1/2k.
    """
    if not (y.scored and y.numbers.shape[1] == 1):
        return y
    order, numbers = ascending(y.numbers[:, 0]), np.empty_like(y.numbers)
    # Seeded by the data, so that examples and repeats do not all share one sample's luck.
    sample = np.sort(np.random.default_rng(order[:32]).standard_normal(len(order)))
    numbers[order, 0] = sample - sample.mean()
    return replace(y, numbers=numbers)


def _log_ratio(first: Floats, second: Floats, size: int) -> Floats:
    """Zero where a ball has left its cell, or holds only copies of its centre."""
    measured = (first < cell_gap(size) / 2) & (np.minimum(first, second) > 0)
    return np.log(np.divide(first, second, out=np.ones_like(first), where=measured))


# The second search has this many times the neighbours, or, where k is large and that would be slow, 2k + MOST_EXTRA.
COARSER = 8
MOST_EXTRA = 32
# It runs on this many draws, or on one in PROBE_SHARE if that is more. Growth is then known to about 0.01 nats.
PROBES = 4096
PROBE_SHARE = 64
FEWEST_PROBES = 96
# Nearby draws count each other, which adds this share to the counting noise of their mean (measured at independence).
SHARED = 2 / 3
# Regressing x out of y adds noise, so in two dimensions it is skipped if KSG's bias is under this many standard errors.
HARMLESS = 2 / 3
# Standard errors at which a diagnostic counts as seen.
SEEN = 3.0
# Information that rises by this much for each factor e in 1/k is far from its limit. The slope is 1 if it is infinite.
STEEP = 0.1
# The standard error is itself known only to about this factor.
MARGIN = 1.1
# A result is `lower` once its probable bias exceeds both so many standard errors and this share of its value.
MOST_BIAS_IN_ERRORS = 2
MOST_BIAS_SHARE = 0.2


@dataclass(frozen=True)
class KsgResult:
    """KSG estimates with their standard error and bias diagnostics.

    Attributes:
        values: The estimate for each example.
        error: The standard error of their mean.
        k: The neighbours used, which are fewer than asked for if labels are rare.
        bias: How far that mean probably falls short of the truth: infinite if the draws cannot say.
        most_bias: How far it may fall short, given that `bias` is itself noisy.
        strays: The share of draws with fewer than k others of the same labels.
        ball: How many draws a typical ball holds when only the condition is looked at.
    """

    values: Floats
    error: float
    k: int
    bias: float
    most_bias: float
    strays: float = 0.0
    ball: int = 0

    @property
    def resolved(self) -> bool:
        """Whether the probable bias is small enough for the result to be called an estimate."""
        return self.bias <= max(MOST_BIAS_IN_ERRORS * self.error, MOST_BIAS_SHARE * float(self.values.mean()))

    def estimate(self, size: int, confidence: float | None) -> Estimate:
        """The mean, with Student's interval widened by the possible bias."""
        value, low, high = float(self.values.mean()), -math.inf, math.inf
        if confidence is not None:
            half = MARGIN * self.error * student_quantile(max(size / self.k, 2), confidence)
            # A value far below zero is bad luck, and no proof of independence.
            low, high = value - half, max(value + half + self.most_bias, half / 2)
        return Estimate(value, low, high, "estimate", per_example=self.values, method=f"KSG, k = {self.k}")


class Mean(NamedTuple):
    """The mean of (examples, draws) terms, and the variance of one draw's share in it."""

    value: float
    variance: float
    draws: int

    @classmethod
    def of(cls, terms: Floats, *, less: float = 0) -> Self:
        by_draw = terms.mean(axis=0)  # Averaging over the examples first allows for their sharing x.
        return cls(float(by_draw.mean()) - less, float(by_draw.var(ddof=1)), len(by_draw))

    @property
    def error(self) -> float:
        return math.sqrt((1 + SHARED) * self.variance / self.draws)


def checked_ksg(x: Coordinates, ys: list[Coordinates], given: Coordinates, k: int, *, adapt: bool) -> KsgResult:
    """Estimate I(x; y | given) for each y, with the linear dependence taken out first if `adapt`."""
    size, cell = len(x.numbers), min(_typical_cell(x, y, given) for y in ys)
    k = k if cell == size else min(k, max(cell // 4, 1))
    coarse_k = min(COARSER * k, 2 * k + MOST_EXTRA, size // 3, cell // 2)
    if coarse_k < 1.5 * k:
        return plain_ksg(x, ys, given, k)
    p, q = x.numbers.shape[1], max(y.numbers.shape[1] for y in ys)
    dimensions = max(p + q + given.numbers.shape[1], 2)
    count = min(max(2 * PROBES // (len(ys) + 1), size // PROBE_SHARE, FEWEST_PROBES), size)
    probes = (2 * np.arange(count) + 1) * size // (2 * count)

    linear = float(np.mean([log_volume(y, given) - log_volume(y, x, given) for y in ys]))
    harmless = dimensions == 2 and _harmless_in_plane(linear, k, cell, size * len(ys))
    regressed = _all_residualized(x, ys, given, k, probes[::2]) if adapt and not harmless else None
    residuals, entropy_terms, drift_variance = regressed or (ys, 0.0, 0.0)
    fine, coarse = _search(x, residuals, given, (k, np.arange(size)), (coarse_k, probes))
    (terms, inside), (coarse_terms, compared) = _terms(fine), _terms(coarse)
    growths = np.where(compared, terms[:, probes] - coarse_terms, 0)
    growth, strays = Mean.of(growths), 1 - float(inside.mean())
    # A ball of radius ε has variance ε²/3 in each column, which is this share of the column's once they are added.
    smear = float(np.mean(1 - 3 / (3 + fine.radii[:, probes] ** 2), where=inside[:, probes])) if strays < 0.5 else 0

    chance = p * q / (2 * size)  # What a linear fit finds between independent variables.
    known = -chance if regressed else linear if harmless else 0
    remainders = [Mean.of(each, less=known) for each in (coarse_terms, terms)]
    bias = most_bias = 0.0
    curved = any(mean.value > SEEN * mean.error for mean in (*remainders, growth))
    if curved and regressed and len(ys) > 1 and x.scored:
        # With many examples k is large, and regressing x out then hides the growth that comes from heavy tails.
        return checked_ksg(x, ys, given, k, adapt=False)
    if curved or (regressed and not all(looks_normal(np.sort(column)) for r in residuals for column in r.numbers.T)):
        # Averaging over a ball scales Hermite terms of degree m by (1 − smear)^m. The plainest dependence that is not
        # linear, a shared scale, has degree 4.
        smooth = max(remainders[0].value * ((1 - smear) ** -4 - 1), 0)
        # At a hard edge the loss is proportional to the balls' radius, or k^(1/dimensions). Extrapolate to k = 0.
        widening = (coarse_k / k) ** (1 / dimensions) - 1
        bias, most_bias = max(smooth, growth.value / widening), max(smooth, (growth.value + growth.error) / widening)
    slopes = growths / math.log(coarse_k / k)
    errors = slopes.std(axis=1) * math.sqrt((1 + SHARED) / len(probes))
    still_rising = np.any(slopes.mean(axis=1) > STEEP + math.sqrt(SEEN**2 + 2 * math.log(len(ys))) * errors)
    # A draw with under k neighbours of the same labels got a term of 0. Allow ln(size/k) nats for each.
    lost = math.inf if still_rising else strays * math.log(size / k)

    terms, counting = terms + entropy_terms, growth.variance + drift_variance
    if regressed:
        most_bias += sum(_lost_to_ranks(y, x, given) / len(ys) for y in ys)
    # Smearing hides that share of the terms' variance.
    error = math.sqrt((Mean.of(terms).variance / (1 - smear) + SHARED * counting) / size)
    if len(ys) == 1:
        # A lone value that is low by luck has a low error too. Against a normal y, the truth is at least `linear`.
        most_bias = max(most_bias, min(linear - chance - float(terms.mean()), error))
    ball = int(np.median(fine.counts[-1, 0, probes]))
    return KsgResult(terms.mean(axis=1), error, k, bias + lost, most_bias + lost, strays, ball)


def plain_ksg(x: Coordinates, ys: list[Coordinates], given: Coordinates, k: int) -> KsgResult:
    """Return plain KSG estimates without bias diagnostics, so the possible bias is reported as infinite."""
    terms, inside = _terms(*_search(x, ys, given, (k, np.arange(len(x.numbers)))))
    return KsgResult(terms.mean(axis=1), Mean.of(terms).error, k, math.inf, math.inf, 1 - float(inside.mean()))


def _all_residualized(
    x: Coordinates, ys: list[Coordinates], given: Coordinates, k: int, probes: Indices
) -> tuple[list[Coordinates], Floats, float] | None:
    """`residualized` for every y, with the variance of the drift. None if any y fails, or the mean drift is not 0."""
    found = list(takewhile(bool, (residualized(x, y, given, k, probes) for y in ys)))
    if len(found) < len(ys):
        return None
    residuals, terms, drifts = zip(*found, strict=True)
    drift = Mean.of(np.array(drifts))
    # Giving up the regression can cost a Gaussian its estimate, so this asks for more than other diagnostics do.
    return None if abs(drift.value) > (SEEN + 1.5) * drift.error else (list(residuals), np.array(terms), drift.variance)


def _harmless_in_plane(information: float, k: int, cell: int, terms: int) -> bool:
    """Whether a rough limit on KSG's bias for a Gaussian pair is well under its standard error at independence."""
    bias = k / cell * math.exp(information) * min(10 * information, 1)
    return bias < HARMLESS * math.sqrt((1 + SHARED) / (k * terms))


def _typical_cell(*sides: Coordinates) -> int:
    """How many draws share all the labels of the median draw."""
    cells = joint_cells(*(side.cells for side in sides))
    return len(sides[0].numbers) if cells is None else int(np.median(np.bincount(cells)[cells]))


def _search(x: Coordinates, ys: list[Coordinates], given: Coordinates, *searches: tuple[int, Indices]) -> list[Balls]:
    each = [y.points for y in ys]
    points = np.zeros((len(ys), len(x.numbers), max(rows.shape[1] for rows in each)))  # Padding changes no distance.
    for padded, rows in zip(points, each, strict=True):
        padded[:, : rows.shape[1]] = rows
    return find_balls(x.points, points, given.points, *searches)


def _terms(balls: Balls) -> tuple[Floats, Mask]:
    """The terms, and which balls stayed within their cell. The others measure nothing, and count as 0."""
    inside = balls.radii < cell_gap(balls.size) / 2
    return np.where(inside, balls.terms, 0), inside
