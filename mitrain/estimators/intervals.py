"""The formulas for confidence intervals, and allowances for events too rare to have been seen."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, chndtr, chndtrinc, ndtri, rel_entr, stdtrit

from mitrain.estimate import Estimate, Floats, Kind
from mitrain.notices import Notice

Limits = tuple[float, float]
# Fewer independent replicates than this say little of their own spread.
FEWEST_REPLICATES = 4


def unseen_share(draws: Any, confidence: float) -> Any:
    """The greatest chance of an event that none of these independent draws showed. An array gives an array."""
    return 1 - (1 - confidence) ** (1 / draws)


def missed_share(draws: int, confidence: float) -> float:
    """A slightly larger `unseen_share`, for one end of a two-sided interval."""
    return min(-math.log((1 - confidence) / 2) / draws, 1.0)


def mean_of(replicates: ArrayLike, *, confidence: float, limits: Limits | None = None) -> Estimate:
    """The mean with Student's interval, its end on the side of a long tail moved out to allow for skew.

    The shift is the first Cornish–Fisher term of the t statistic (Johnson 1978). Losses are skewed to the right, where
    a symmetric interval would stop short. If `limits` gives a replicate's range and nearly all replicates are equal,
    the interval also allows for a rare value that was never observed.
    """
    values = np.asarray(replicates, dtype=float)
    mean, count = float(values.mean()), len(values)
    if count < 2:
        return Estimate(mean, -math.inf, math.inf, "estimate", (Notice("one_run"),), method="mean")
    std = float(values.std(ddof=1))
    quantile, error = student_quantile(count - 1, confidence), std / math.sqrt(count)
    skew = float(np.mean(((values - mean) / std) ** 3)) if std else 0.0
    shift = skew * (2 * quantile**2 + 1) / (6 * math.sqrt(count))
    low, high = mean - error * (quantile - min(shift, 0)), mean + error * (quantile + max(shift, 0))
    if limits is not None:
        # The allowance shrinks as more replicates differ from the mode, since Student's interval then becomes reliable.
        unusual = count - int(np.unique(values, return_counts=True)[1].max())
        share = unseen_share(count, confidence) / (1 + unusual) ** 2
        low, high = min(low, mean - share * (mean - limits[0])), max(high, mean + share * (limits[1] - mean))
    return Estimate(mean, low, high, "estimate", method="mean")


def chi_square_interval(value: float, *, null_variance: float, slope: float, confidence: float) -> tuple[float, float]:
    """Invert an unbiased estimate of information I whose variance is null_variance + slope·I.

    The estimate is taken as a scaled and centred noncentral chi-square with those two moments.
    """
    tail = (1 - confidence) / 2
    quantile, scale = float(ndtri(1 - tail)), slope / 4
    noise = quantile * math.sqrt(null_variance)
    if null_variance + slope * max(value, 0) >= 1e5 * scale**2:
        half = quantile * math.sqrt(null_variance + slope * max(value, 0))
        low, high = value - half, value + half
    else:
        freedom = null_variance / (2 * scale**2)
        statistic = max(value / scale + freedom, 0)
        low, high = (
            scale * float(chndtrinc(statistic, freedom, level)) if chndtr(statistic, freedom, 0) > level else 0.0
            for level in (1 - tail, tail)
        )
    # An unusually small statistic rejects every I, zero included. That is luck, and no proof of independence.
    return min(max(low, 0), value), max(high, value, noise)


def missed_pairs(shape: tuple[int, ...], confidence: float) -> float:
    """Return an upper limit on the probability of a type of pair absent from all K·n pairs, for `shape` (K, n, ...).

    The limit is one-sided. It is 0 for a single supersample, since the results are then conditional on its pairs.
    """
    supersamples, pairs = shape[:2]
    return min(-math.log(1 - confidence) / (supersamples * pairs), 1.0) if supersamples > 1 else 0.0


def missed_when_pooled(shape: tuple[int, ...], varying: float, confidence: float, *, exact: bool) -> float:
    """Return the probability to allow for unobserved values, if a share `varying` of the draws differ from the usual.

    Missed pairs matter only while the draws hardly vary. Beyond that, the interval of the mean is the wider.
    """
    rare = missed_pairs(shape, confidence)
    pairs = rare**2 * (1 - varying) / (rare + varying) if rare else 0.0
    return max(pairs, 0.0 if exact else missed_share(math.prod(shape), confidence))


def missed_information(draws: int, confidence: float) -> float:
    """Return an upper limit on the information carried by outcomes too rare to appear in `draws` draws."""
    return missed_share(draws, confidence) * math.log(2)


def student_quantile(freedom: Any, confidence: Any) -> Any:
    """Return the half-width of Student's two-sided interval, in standard errors. Arrays give an array."""
    quantile = stdtrit(freedom, (1 + confidence) / 2)
    return quantile if np.ndim(quantile) else float(quantile)


def binomial_limits(hits: ArrayLike, misses: ArrayLike, tail: float) -> tuple[Floats, Floats]:
    """Return the Clopper–Pearson limits of a rate. The truth lies beyond each with a chance of at most `tail`."""
    hits, misses = np.asarray(hits, dtype=float), np.asarray(misses, dtype=float)
    low = np.where(hits > 0, betaincinv(hits, misses + 1, tail), 0.0)
    return low, np.where(misses > 0, betaincinv(hits + 1, misses, 1 - tail), 1.0)


def binary_kl(q: Floats, p: Floats) -> Floats:
    """Return kl(q‖p) for arrays of rates. Rounding can carry p to 0 or 1 when q is a hair away, so p is clipped."""
    q, p = np.clip(q, 0, 1), np.clip(p, 1e-15, 1 - 1e-15)
    return np.asarray(rel_entr(q, p) + rel_entr(1 - q, 1 - p))


def allowing_for(missed: float, found: Estimate, ends: Limits) -> Estimate:
    """Return `found` with its interval widened in case an unobserved share `missed` of draws lies at either end."""
    low, high = (found.value + missed * (end - found.value) for end in ends)
    return replace(found, low=min(found.low, low), high=max(found.high, high)).within(*ends)


# With fewer values above zero than this, their spread says little of how large a rare one can be.
_FEW = 3


def averaged(
    values: ArrayLike, confidence: float, *, most: float = math.inf, kind: Kind = "estimate", method: str = "mean"
) -> Estimate:
    """The mean over supersamples of a quantity that lies in [0, most]."""
    # Averaging differences from the first keeps a constant, such as n ln 2, free of rounding error.
    values = np.asarray(values)
    first, nearly_all_zero = values[0], most < math.inf and np.count_nonzero(values) < _FEW
    limits = (-first, most - first) if kind == "exact" and nearly_all_zero else None
    # Zero on every supersample drawn is only an estimate: another supersample could give more.
    kind = "estimate" if kind == "exact" and len(values) > 1 and not values.any() else kind
    rest = mean_of(values - first, confidence=confidence, limits=limits)
    warnings = (Notice("one_supersample_no_interval"),) if rest.warnings else ()
    ends = max(first + rest.low, 0.0), first + rest.high
    return Estimate(first + rest.value, *ends, kind, warnings, method=method).at_most(most)
