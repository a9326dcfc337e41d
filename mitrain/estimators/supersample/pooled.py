"""What is pooled over all the pairs of a supersample's runs: risks, ld-MI and single-loss information.

The two members of a pair are exchangeable, so each is a Jensen–Shannon divergence between two laws that all the runs
sample: of test − train and its negative, or of the training loss and the test loss.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri, chndtrinc, ndtri

from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats, Kind, Risks
from mitrain.estimators.intervals import missed_when_pooled
from mitrain.estimators.supersample.outcomes import Bits, by_column
from mitrain.estimators.supersample.terms import Terms
from mitrain.notices import Notice

# With more distinct values than this, a loss is rounded to a grid.
_LEVELS = 9


def check_method(method: str) -> None:
    if method not in ("corrected", "plug-in"):
        raise InputError(f"The estimator is {method!r}, but it must be 'corrected' or 'plug-in'.")


def are_all_masks(bits: Bits) -> bool:
    """Whether every supersample has each of the 2^n masks once."""
    _, pairs, masks = bits.shape
    if pairs > 40 or masks != 2**pairs:
        return False
    numbers = sum(bits[:, pair].astype(np.int64) << pair for pair in range(pairs))
    return bool(np.all(np.sort(numbers, axis=-1) == np.arange(masks)))


def check_column_order(bits: Bits, losses: NDArray[Any]) -> None:
    """Raise InputError if one column of the (K, n, 2, M) losses is lower under any mask, as with [train, test] order.

    The members of a pair are exchangeable, so a pair's mean difference is as likely to have either sign, and the sum
    over pairs passes z times the root of their squares with probability under 2 exp(−z²/2).
    """
    difference = np.subtract(losses[:, :, 1], losses[:, :, 0], dtype=float)
    under_one = np.sum(difference, axis=2, where=bits)
    under_zero = difference.sum(axis=2) - under_one

    def evidence(sums: NDArray[Any]) -> float:
        return float(sums.sum()) / (math.sqrt(np.vdot(sums, sums)) or 1.0)

    overall = evidence(under_zero + under_one)
    sign = math.copysign(1.0, overall)
    # Where the mask moves the difference by more than the columns do, they cannot be [train, test].
    follows_mask = abs(under_zero.sum() - under_one.sum()) > abs(under_zero.sum() + under_one.sum()) / 2
    if abs(overall) > 4.4 and min(sign * evidence(under_zero), sign * evidence(under_one)) > 2 and not follows_mask:
        raise InputError(
            f"Column {int(overall < 0)} of losses is the lower one whatever the mask, so the columns look stacked as "
            "[train, test] or [test, train], which hides the information. A column must be the same example under "
            "every mask, with losses[k, m, i, masks[k, m, i]] the training loss. From [train, test], use "
            "np.where(masks[..., None] == 1, losses[..., ::-1], losses). If the columns are already examples, draw "
            "both from one population."
        )


def train_and_test(bits: Bits, losses: NDArray[Any]) -> tuple[Floats, Floats]:
    """(K, n, M) training and held-out losses, from (K, n, 2, M) losses."""
    first, second = losses[:, :, 0], losses[:, :, 1]
    train, test = np.where(bits, second, first), np.where(bits, first, second)
    return train.astype(float, copy=False), test.astype(float, copy=False)


def by_pair(masks: NDArray[Any], losses: Floats) -> tuple[Bits, Floats]:
    """(K, n, M) bits and (K, n, 2, M) losses, from those of a record."""
    return masks.transpose(0, 2, 1).astype(bool, order="C"), by_column(losses)


def pooled_risks(
    masks: NDArray[Any], losses: Floats, *, limits: tuple[float, float] | None, deterministic: bool, confidence: float
) -> Risks:
    """Return the training risk, held-out risk and gap. Given `limits`, the intervals allow for unobserved losses."""
    bits, losses = by_pair(masks, losses)
    exact = deterministic and are_all_masks(bits)
    train, test = train_and_test(bits, losses)
    gaps = test - train
    found = [Terms.of_mean(draws, exact=exact).estimate(confidence) for draws in (train, test, gaps)]
    if limits is None:
        return Risks(*found)
    width = limits[1] - limits[0]
    slack = width * missed_when_pooled(gaps.shape, float((gaps != 0).mean()), confidence, exact=exact)
    wide = [replace(one, low=min(one.low, one.value - slack), high=max(one.high, one.value + slack)) for one in found]
    return Risks(wide[0].within(*limits), wide[1].within(*limits), wide[2].within(-width, width))


def of_rounded(estimate: Estimate) -> Estimate:
    warnings = (Notice("rounded_loss"), *estimate.warnings)
    return replace(estimate, warnings=warnings, method=f"rounded loss, {estimate.method}")


def loss_difference_information(gaps: Floats, *, confidence: float, exact: bool = False) -> Estimate:
    """ld-MI from (K, n, M) values of test − train, rounded without bias where they take many values."""
    grid, lossy = _difference_grid(gaps)
    place = np.interp(gaps, grid, np.arange(len(grid)))
    estimate = _divergence(place, len(grid) - 1 - place, len(grid), len(grid) // 2, confidence, exact)
    return of_rounded(estimate) if lossy else estimate


def difference_second_moment(gaps: Floats, *, confidence: float, exact: bool = False) -> Estimate:
    """E[Δ²] of the same rounded differences that `loss_difference_information` describes."""
    grid, _ = _difference_grid(gaps)
    terms = Terms.of_mean(np.interp(gaps, grid, grid**2), exact=exact)
    return replace(terms.estimate(confidence), per_example=terms.values)


def single_loss_information(train: Floats, test: Floats, *, confidence: float, exact: bool = False) -> Estimate:
    """The information between one column's loss and the mask bit."""
    grid = np.union1d(np.unique(train), np.unique(test))
    if lossy := len(grid) > _LEVELS:
        grid = grid[np.rint(np.linspace(0, len(grid) - 1, _LEVELS)).astype(np.intp)]
    first, second = (np.interp(losses, grid, np.arange(len(grid))) for losses in (train, test))
    estimate = _divergence(first, second, len(grid), len(grid) - 1, confidence, exact)
    return of_rounded(estimate) if lossy else estimate


def _difference_grid(gaps: Floats) -> tuple[Floats, bool]:
    """Return a symmetric grid of the gaps that occur, and whether too many forced a geometric grid in its place."""
    sizes = np.unique(np.abs(gaps))
    sizes = sizes[sizes > 0]
    if lossy := len(sizes) > _LEVELS:
        sizes = sizes[-1] / 2.0 ** np.arange(_LEVELS)[::-1]
    return np.concatenate([-sizes[::-1], [0.0], sizes]), lossy


def _law(places: Floats, levels: int) -> Floats:
    below = places.astype(np.intp).ravel()
    up = np.bincount(below, places.ravel() - below, levels)
    return np.asarray((np.bincount(below, minlength=levels) - up + np.roll(up, 1)) / places.size)


def _divergence(first: Floats, second: Floats, levels: int, freedom: int, confidence: float, exact: bool) -> Estimate:
    """The Jensen–Shannon divergence of two laws of places in a grid. A place's fraction is its chance to round up."""
    laws = np.stack([_law(first, levels), _law(second, levels)])
    ratios = np.log(np.divide(2 * laws, laws.sum(axis=0), out=np.ones_like(laws), where=laws > 0))
    positions = np.arange(levels)
    draws = (np.interp(first, positions, ratios[0]) + np.interp(second, positions, ratios[1])) / 2
    terms = Terms.of_mean(draws, exact=exact)
    value, (margin, above) = max(float(terms.values.mean()), 0.0), terms.margins(confidence)
    method = "pooled over pairs"
    if exact and len(draws) == 1:
        return Estimate(value, value, value, "exact", method=method)

    # A divergence is a squared distance near zero, so its root is what has normal errors.
    level = (1 + confidence) / 2
    root = math.sqrt(value)
    root_margin = margin / (2 * root) if root else 0.0
    low = value if root_margin == 0 else 0.0
    if 0 < root_margin < math.inf:
        unit = (root_margin / float(ndtri(level))) ** 2
        if value > 1e4 * unit:
            low = max(root - root_margin, 0.0) ** 2
        elif value > chdtri(freedom, 1 - level) * unit:
            low = unit * float(chndtrinc(value / unit, freedom, level))
    if low == 0 and root and confidence > 0.5:
        # An interval that reaches 0 can miss on one side only, so Student's part of it needs no second tail.
        above = max(terms.margins(2 * confidence - 1)[1], terms.mask_margin(confidence))
    missed = math.log(2) * missed_when_pooled(draws.shape, 1 - float(laws.mean(axis=0).max()), confidence, exact=exact)
    high = max((root + above / (2 * root)) ** 2 if root else 0.0, value + missed)
    kind: Kind = "exact" if exact and value else "estimate"
    return Estimate(value, low, min(high, math.log(2)), kind, per_example=terms.values, method=method)
