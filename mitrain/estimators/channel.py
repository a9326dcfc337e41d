"""I(W;S), and the Gaussian form of I(W;Zi), for a learner that adds Gaussian noise to its output.

Both are sums over the eigenvalues λ of Cov f of a concave function: ½ ln(1 + λ/s²), and t = λ/(λ + s²). So variances
along any other axes give at least as much. Here those are held-out runs' variances along the others' principal axes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy.special import gammaincinv, logsumexp
from scipy.special import ndtr as normal_cdf

from mitrain.arguments import check_confidence
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.covariance import (
    Draws,
    Spectrum,
    column_blocks,
    held_out_axes,
    held_out_divergences,
    principal_axes,
    span_of,
)
from mitrain.estimators.intervals import student_quantile
from mitrain.notices import Notice

FEWEST_RUNS = 5
LARGEST_SIDE = 5000
CONTRASTED_RUNS = 1000
CLEAR_WIN = 0.99
SPECTRAL_SLACK = 1.05
# What each column of a run costs, in nats, if it is spread ten times as widely as the noise.
LARGE_RUN_COST = math.log(10)
UNSEEN = Notice("rare_large_output")


def gaussian_channel(
    outputs: ArrayLike, *, noise_std: float, confidence: float | None = 0.95, deterministic: bool = False
) -> Estimate:
    """An upper estimate of I(W;S), in nats, for W = f(S) + N(0, noise_std² I).

    A law Q is fitted on some runs, and KL(N(f(S), noise_std² I) ‖ Q) is averaged over the others. That is at least
    I(W;S) in expectation whatever the law of f(S), and whether or not f is random. For outputs close to Gaussian with
    many strong directions, an estimate of ½ ln det(I + Cov f/noise_std²) takes over where it is clearly smaller.

    Args:
        outputs: f(S) before the noise is added, shaped (runs, p) or (runs,), from independent samples and seeds.
        noise_std: The standard deviation of the noise added to each coordinate.
        confidence: The interval's level; None skips the interval.
        deterministic: Your claim that f uses no randomness of its own. Then `low` is a contrastive lower bound, which
            stops at ln(runs). Otherwise it is 0, since the outputs may vary with the seed alone.
    """
    level = 0.95 if confidence is None else confidence
    check_confidence(level)
    signal = _in_noise_units(outputs, noise_std)
    rng = np.random.default_rng(0)
    span = span_of(signal, np.ones(signal.shape[1]))
    divergences = held_out_divergences(signal, span, rng)
    draws = Spectrum(span).at(1.0, rng)
    value, high, spectral = upper_estimate(divergences, draws[0] if draws else None, level)
    method = "Gaussian channel, from the spectrum" if spectral else "held-out Gaussian channel"
    warnings = _repeats(signal) + (UNSEEN,) * (signal.shape[1] * LARGE_RUN_COST / len(signal) > value)
    if confidence is None:
        return Estimate(value, -math.inf, math.inf, "upper", warnings, method=method)
    low = min(_contrastive_limit(span.points, level, rng), value) if deterministic else 0.0
    return Estimate(value, low, high, "upper", warnings, method=method)


def upper_estimate(
    terms: Floats, spectral: Draws | None, confidence: float, *, unseen: float | None = None
) -> tuple[float, float, bool]:
    """Return an estimate, its upper limit, and whether the spectral estimate replaced the mean of `terms`.

    `unseen` is the least excess over the mean assumed for a run too rare to be seen. The default is ln(runs) + 1.
    """
    unseen = math.log(len(terms)) + 1 if unseen is None else unseen
    # The minimum of two close estimates is biased low, so the spectral one is used only if it is clearly smaller.
    if spectral is None or not np.quantile(spectral.draws, 0.999) < CLEAR_WIN * terms.mean():
        return float(terms.mean()), _upper_limit(terms, confidence, unseen), False
    # Strong directions can mask many weak ones. The point estimate then omits those, but its error draws reflect them.
    value = max(spectral.value, float(np.quantile(spectral.draws, 0.75)) / SPECTRAL_SLACK)
    high = max(value, float(np.quantile(spectral.draws, (1 + confidence) / 2)))
    return value, high + _upper_limit(np.zeros(len(terms)), confidence, unseen), True


def _in_noise_units(outputs: ArrayLike, noise_std: float) -> Floats:
    """A centred copy of the outputs, divided by the noise's standard deviation."""
    if isinstance(noise_std, bool) or not isinstance(noise_std, Real) or not 0 < float(noise_std) < math.inf:
        raise InputError(
            f"noise_std is {noise_std!r}, but it must be one finite number above 0: without noise, a continuous output "
            "carries infinite information. For a level per column, divide each column by its level and pass 1."
        )
    try:
        given = np.asarray(outputs)
        signal = given.astype(float, casting="unsafe" if given.dtype == object else "same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"outputs must be a dense array of real numbers with one row per run ({error}).") from error
    if signal.ndim not in (1, 2) or signal.shape[1:] == (0,):
        raise InputError(f"outputs has shape {signal.shape}, but it must be (runs, p). Flatten each run into one row.")
    if len(signal) < FEWEST_RUNS:
        raise InputError(f"outputs has {len(signal)} runs (rows), but at least {FEWEST_RUNS} are needed; 200 do well.")
    signal = signal.reshape(len(signal), -1)
    if min(signal.shape) > LARGEST_SIDE:
        raise InputError(
            f"outputs has shape {signal.shape}, but the runs and the columns cannot both exceed {LARGEST_SIDE:,}, "
            f"since time grows with the cube of the lesser. Pass outputs[:{LARGEST_SIDE}]."
        )
    if not (finite := np.isfinite(signal).all(axis=1)).all():
        raise InputError(
            f"Row {finite.argmin()} of outputs holds NaN or infinity. If that run diverged, mend the learner: leaving "
            "the run out would change the algorithm being measured."
        )
    signal -= signal[0].copy()
    if max(signal.max(), -signal.min()) > 1e50 * noise_std:
        raise InputError(f"The outputs differ by over 1e50 times noise_std ({noise_std!r}). Check for a diverged run.")
    signal -= signal.mean(axis=0)
    signal /= noise_std
    return signal


def _repeats(signal: Floats) -> tuple[Notice, ...]:
    """Return a warning if some outputs are duplicates, unless there are so few values that W is clearly discrete."""
    runs, distinct = len(signal), len({hash(row.tobytes()) for row in signal})
    if not math.sqrt(runs) < distinct < runs:
        return ()
    return (Notice("duplicate_outputs", copies=runs - distinct, runs=runs),)


def _upper_limit(divergences: Floats, confidence: float, unseen: float) -> float:
    """An upper limit for the mean that allows for rare large terms.

    It is a quantile of the Bayesian bootstrap's mean after one more run is added (Gaffke 2005), from a gamma law with
    the same three moments. That run is as costly as the worst seen, and costs at least `unseen` more than the mean.
    """
    runs = len(divergences)
    terms = np.append(divergences, max(divergences.max(), divergences.mean() + unseen))
    deviations = terms - terms.mean()
    spread = math.sqrt(np.mean(deviations**2) / (runs + 2))
    skew = 2 * np.mean((deviations / spread) ** 3) / ((runs + 2) * (runs + 3))
    shape = 4 / max(skew, 1e-3) ** 2
    level = normal_cdf(student_quantile(runs - 1, confidence))
    quantile = (gammaincinv(shape, level) - shape) / math.sqrt(shape)
    return float(max(terms.mean() + spread * quantile, divergences.mean()))


def _contrastive_limit(points: Floats, confidence: float, rng: np.random.Generator) -> float:
    """A lower limit from how well a noisy output picks its own run out of a block of runs (Poole et al. 2019)."""
    terms = []
    for rows in np.array_split(rng.permutation(len(points)), math.ceil(len(points) / CONTRASTED_RUNS)):
        block = points[rows]
        closeness = -scipy.spatial.distance.cdist(block, block, "sqeuclidean") / 2
        projections = rng.standard_normal(block.shape) @ block.T
        projections -= np.diag(projections).copy()[:, None]
        # Opposite noise vectors cancel the first-order term, which would drown a weak signal.
        misses = [logsumexp(closeness + sign * projections, axis=1) for sign in (1, -1)]
        terms.append(math.log(len(rows)) - np.mean(misses, axis=0))
    scores = np.concatenate(terms)
    # A run also enters the other runs' terms, which can double the standard error.
    error = 2 * scores.std(ddof=1) / math.sqrt(len(scores))
    return max(float(scores.mean() - student_quantile(len(scores) - 1, confidence) * error), 0.0)


def within_seeds(pairs: Sequence[Floats]) -> Floats:
    """Return the difference of each pair of runs that share a seed U, over √2.

    Their covariance is E Cov(f | U), so they bound I(W;S | U). More runs at fewer seeds would resolve more
    directions, but could miss a kind of seed that reveals more.
    """
    return np.array([(first - second) / math.sqrt(2) for first, second in pairs])


# The sample rank is taken as the true rank only if it is below the number of runs by more than this.
_SPARE_RUNS = 2
# Beyond this share of interactions the series in `interplay` would diverge.
_MOST_INTERACTION = 0.9
# Sixteen crossed runs measure that share with nine degrees of freedom, so it may be this many times as large.
_INTERACTION_DOUBT = 2.0


@dataclass(frozen=True)
class DegreesOfFreedom:
    """The effective degrees of freedom of the output, with t = λ/(λ + s²) for each eigenvalue λ of Cov f.

    Attributes:
        count: d_eff = Σ t, an upper estimate.
        strength: Σ t² / Σ t, which is near 1 if those directions stand far above the noise.
        interaction: The share of the variance that no sum of a function of each half of the sample explains.
    """

    count: Estimate
    strength: float
    interaction: float = 0.0

    def interplay(self, doubt: float = 1.0) -> float:
        """The factor by which interactions between examples raise the information.

        The share V₂ of the variance that is due to pairs does not move W's conditional mean, but moves its covariance
        by what is worth 2tV₂ in least squares. Shares that fall geometrically with the order give V₂ ≈ 2ρ/(1 − ρ).
        """
        share = min(doubt * self.interaction, _MOST_INTERACTION)
        return 1 + max(2 * self.strength - 1, 0) * 2 * share / (1 - share)

    def gaussian_form(self, n: int) -> Estimate:
        """−½ Σ ln(1 − t/n), for directions of equal strength, times the `interplay`."""
        share = self.strength / n
        each = (math.inf if share >= 1 else -math.log1p(-share) / share if share else 1) / (2 * n)
        ends = self.count.value * self.interplay(), self.count.high * self.interplay(_INTERACTION_DOUBT)
        value, high = (each * end if end else 0.0 for end in ends)
        return Estimate(value, 0, high, "upper", method="Gaussian form")


class Directions:
    """The decompositions of `outputs`, shaped (runs, p), which all levels share. `crossed` is as in `freedom`."""

    def __init__(self, outputs: Floats, crossed: Floats | None = None) -> None:
        signal = outputs - outputs[0]
        signal -= signal.mean(axis=0)
        self._unit = max(float(signal.max()), -float(signal.min())) or 1.0
        signal /= self._unit
        span = span_of(signal, np.ones(signal.shape[1]))
        self._folds = held_out_axes(span, np.random.default_rng(0))
        self._spectrum = Spectrum(span)
        self._variances = np.einsum("rj,rj->j", signal, signal) / (len(signal) - 1)
        self._crossed = None if crossed is None else crossed / self._unit

    def at(self, noise_std: float, confidence: float) -> tuple[Estimate, DegreesOfFreedom]:
        """Upper estimates of I(W;S) and of the degrees of freedom."""
        noise, divergences, errors, moments = (noise_std / self._unit) ** 2, [], [], np.zeros(2)
        for axes, variances in self._folds:
            shares = variances / (variances + noise)
            squares = axes.squares / (variances + noise)
            divergences.append(((np.log1p(variances / noise) - shares) @ axes.sizes + squares.sum(axis=1)) / 2)
            # The error of the denoiser that multiplies each coordinate by its share, in units of the noise.
            errors.append(shares**2 @ axes.sizes + squares @ (1 - shares))
            moments += shares @ axes.sizes, shares**2 @ axes.sizes
        spectral = self._spectrum.at(math.sqrt(noise), np.random.default_rng(0)) or (None, None)
        value, high, _ = upper_estimate(np.concatenate(divergences), spectral[0], confidence)
        mutual = Estimate(value, 0, high, "upper", method="Gaussian channel")
        # A run of an unseen kind is taken to add one direction. No more can move than there are columns.
        count = upper_estimate(np.concatenate(errors), spectral[1], confidence, unseen=1)[:2]
        value, high = (min(end, len(self._variances)) for end in count)
        strength = moments[1] / moments[0] if moments[0] else 0.0
        interaction = _interaction(self._crossed, self._variances, noise)
        return mutual, DegreesOfFreedom(Estimate(value, 0, high, "upper"), float(strength), interaction)


def freedom(outputs: Floats, *, noise_std: float, confidence: float, crossed: Floats | None = None) -> DegreesOfFreedom:
    """Return the effective degrees of freedom of noise-free `outputs`, shaped (runs, p). `noise_std` may be 0.

    `crossed` is (a, b, p): the outputs, at one seed, on every union of a first halves and b second halves of a sample.
    """
    if noise_std:
        return Directions(outputs, crossed).at(noise_std, confidence)[1]
    spreads = np.concatenate([(outputs[:, part] - outputs[0, part]).std(axis=0) for part in column_blocks(outputs)])
    # A column that differs by rounding alone is constant.
    moving = spreads > 1e-12 * np.abs(outputs[0])
    count = int(moving.sum())
    if count:
        signal = outputs[:, moving]
        signal -= signal.mean(axis=0)
        signal /= spreads[moving]
        rank = len(principal_axes(signal, with_basis=False)[0])
        count = rank if rank < len(outputs) - _SPARE_RUNS else count
    interaction = _interaction(None if crossed is None else crossed[..., moving], spreads[moving] ** 2, 0.0)
    return DegreesOfFreedom(Estimate(count, 0, count, "upper"), 1.0, interaction)


def _interaction(crossed: Floats | None, variances: Floats, noise: float) -> float:
    """The share of the variance that is interaction, as in a two-way analysis of variance of each column."""
    if crossed is None or not variances.any():
        return 0.0
    residuals = crossed - crossed.mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    parts = np.square(residuals).sum(axis=(0, 1)) / ((len(crossed) - 1) * (crossed.shape[1] - 1))
    return float((parts / (variances + noise)).sum() / (variances / (variances + noise)).sum())
