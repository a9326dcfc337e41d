"""I(W;Zi) for each position in the sample and for each row of a table, and the mean of its roots."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtri, logsumexp

from mitrain.estimate import Estimate, Floats
from mitrain.estimators.columns import normal_scores
from mitrain.estimators.covariance import principal_axes
from mitrain.estimators.intervals import mean_of, student_quantile
from mitrain.estimators.knn.nearest import ksg_per_sample, usual_k

# One run in so many chooses the blocks. Within a block, the strengths of dependence differ by at most this factor.
_CHOOSING, _BLOCK_RATIO = 5, 4
# A critic needs a dozen arrays of runs × rows, so the rows are taken in blocks.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Profile(Estimate):
    """A mean over examples. `intervals` has a row (low, high) for each term in `per_example`."""

    intervals: Floats = field(kw_only=True, compare=False, repr=False)


def by_position(found: Estimate, w: Floats, z: Floats, confidence: float) -> Profile:
    """Return `found`, the result of `ksg_per_sample(w, z)`, with an interval for each position."""
    k = usual_k(len(w), w.shape[1] + z.shape[2], min(z.shape[1], 30))
    alone = (ksg_per_sample(w, z[:, [i]], k=k, confidence=confidence) for i in range(z.shape[1]))
    margins = np.array([(each.low - each.value, each.high - each.value) for each in alone])
    return Profile(**vars(found), intervals=np.maximum(np.asarray(found.per_example)[:, None] + margins, 0))


def mean_of_roots(w: Floats, z: Floats, confidence: float) -> Estimate | None:
    """An upper estimate of (mean_i √I(W;Zi))², or None if it gains nothing over the mean of I(W;Zi).

    The root of a noisy term is biased. So a few runs sort the positions into blocks of like strength, and the others
    measure each block's mean. Its root is at least the block's mean of roots, whatever the blocks (Jensen).
    """
    apart, n = len(w) // _CHOOSING, z.shape[1]
    outputs, examples = _moments(w[:apart]), _moments(z[:apart].reshape(apart, -1)).reshape(apart, 2, n, -1)
    strengths = np.square(np.einsum("rap,rbid->iapbd", outputs, examples, optimize=True)).reshape(n, -1)
    by_chance = chdtri(strengths.shape[1], 0.2 / n) * apart
    levels = np.ceil(np.emath.logn(_BLOCK_RATIO, np.maximum(strengths.sum(axis=1) / by_chance, 1)))
    roots = np.zeros(3)
    for level in np.unique(levels):
        # The weakest block's noise weighs most under the root, and more neighbours lessen it.
        block, k = levels == level, usual_k(len(w) - apart, w.shape[1] + z.shape[2], 20 if level else 100)
        found = None if block.all() else ksg_per_sample(w[apart:], z[apart:, block], k=k, confidence=confidence)
        if found is None or not found.feeds_bounds:
            return None
        # An eighth of the margin, about a quarter of a standard error, outweighs what the root's curvature takes off.
        value = max(found.value, 0) + (found.high - max(found.value, 0)) / 8
        roots += block.mean() * np.sqrt(np.maximum([value, found.low, found.high], 0))
    value, low, high = roots**2
    return Estimate(value, low, high, "upper", method="KSG in blocks of positions")


def _moments(columns: Floats) -> Floats:
    """The columns' normal scores and their squares, standardized and shaped (runs, 2, columns)."""
    return _standardized(normal_scores(columns)[:, None] ** np.array([[1], [2]]))


def _standardized(values: Floats) -> Floats:
    return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12 * np.abs(values).max() + 1e-300))


def by_row(losses: Floats, copies: Floats, w: Floats | None, confidence: float) -> Profile:
    """A lower estimate of KL(law of W given Zi = z ‖ law of W) for each row z. Their mean is I(W;Zi).

    `losses` and `copies`, how often each run drew each row, are (runs, rows). With r the copies over their mean,
    E[rT − exp(T) + 1] is at most that divergence for every T(W) (Nguyen, Wainwright and Jordan 2010). Each half of the
    runs fits the other's T: linear in the row's loss or in W, whichever promises more.
    """
    axes = np.zeros((len(losses), 0)) if w is None else principal_axes(_standardized(w))[2]
    axes, usual, terms = axes / axes.std(axis=0), copies.mean(), np.empty(losses.shape)
    for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, losses.shape[1], _ROWS_AT_ONCE)):
        terms[:, rows] = _critic_terms(_standardized(losses[:, rows].astype(float)), copies[:, rows] / usual, axes)
    # The halves fit each other, which can double the variance.
    means, errors = terms.mean(axis=0), terms.std(axis=0, ddof=1) * math.sqrt(2 / len(terms))
    ends = means[:, None] + np.outer(errors, [-1, 1]) * student_quantile(len(terms) - 1, confidence)
    whole = mean_of(terms.mean(axis=1), confidence=confidence)
    value, low, method = max(whole.value, 0), max(whole.low, 0), "held-out critics"
    return Profile(value, low, math.inf, "lower", (), means.clip(0), method, intervals=ends.clip(0))


def _critic_terms(own: Floats, ratios: Floats, axes: Floats) -> Floats:
    halves, terms = (slice(0, None, 2), slice(1, None, 2)), np.empty(own.shape)
    for fit, scored in (halves, halves[::-1]):
        excess = (ratios[fit] - 1) / len(ratios[fit])
        pull, shift, noise = (excess * own[fit]).sum(axis=0), axes[fit].T @ excess, np.square(excess).sum(axis=0)
        lengths = np.array([pull**2, np.square(shift).sum(axis=0)])
        # Each slope shrinks by the share of its square that noise explains.
        signals = np.maximum(lengths - np.outer([1, axes.shape[1]], noise), 0)
        shrinkage = signals / np.maximum(lengths, 1e-300)
        critic = np.where(signals[0] >= signals[1], own * pull * shrinkage[0], axes @ shift * shrinkage[1])
        critic -= logsumexp(critic[fit], axis=0) - math.log(len(excess))
        terms[scored] = ratios[scored] * critic[scored] - np.expm1(critic[scored])
    return terms
