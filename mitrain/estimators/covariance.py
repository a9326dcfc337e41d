"""The covariance of a learner's output over runs, also where it has more columns than there are runs.

I(W;S) ≤ E KL(N(f, I) ‖ Q) for every Q that has not seen f, so nothing in the fit can make the bound invalid: a better
fit only makes it tighter. Q mixes Gaussians, and KL(P ‖ Σ w_k Q_k) ≤ −ln Σ w_k exp(−KL(P ‖ Q_k)) keeps the score in
closed form (Hershey and Olsen 2007).

A fitted Q pays for every direction that it gets wrong, but a determinant needs only the spectrum. While the degrees of
freedom tr Σ(Σ + κ)⁻¹ stay below the number of runs, random matrix theory gives ln det(I + Σ/κ) from the sample
eigenvalues (Kammoun, Couillet, Najim and Debbah 2013). From there down to κ = 1, Gauss quadrature on three moments
bounds what remains from above (Bai and Golub 1997). The theory needs all runs to have about the same leverage.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import logsumexp, polygamma

from mitrain.estimate import Floats

Rows = NDArray[np.intp]
BLOCK_ENTRIES = 2**19
# Eigenvalues below this share of the largest have too few correct digits to give orthogonal axes.
_RESOLVED = 1e-12


class Span(NamedTuple):
    """The runs and the unit noise, after each column has been rescaled. Lengths and angles are kept.

    `points` has no more columns than runs. `noise` is the noise's covariance in their basis, or just its diagonal if
    that is all, and `noise_variances` its variance in each original column.
    """

    points: Floats
    noise: Floats
    noise_variances: Floats


def column_blocks(signal: Floats) -> list[slice]:
    step = max(BLOCK_ENTRIES // len(signal), 256)
    return [slice(start, start + step) for start in range(0, signal.shape[1], step)]


def span_of(signal: Floats, variances: Floats) -> Span:
    """The span of the runs once column j is divided by the root of `variances[j]`."""
    runs, dimension = signal.shape
    if dimension <= runs:
        return Span(signal / np.sqrt(variances), 1 / variances, 1 / variances)
    gram = _gram(signal, np.sqrt(variances))
    # Each run gets a direction of its own, just above the rounding error. That can only add information.
    jitter = np.diag(1e-14 * runs * np.diag(gram) + 1e-100)
    points = np.asarray(np.linalg.cholesky(gram + jitter), dtype=float)
    if not np.ptp(variances):
        return Span(points, np.full(runs, 1 / variances[0]), 1 / variances)
    half = scipy.linalg.solve_triangular(points, _gram(signal, variances) + jitter * np.mean(1 / variances), lower=True)
    return Span(points, scipy.linalg.solve_triangular(points, half.T, lower=True), 1 / variances)


def principal_axes(centred: Floats, *, with_basis: bool = True) -> tuple[Floats, Floats, Floats]:
    """The scatter's eigenvalues above rounding, largest first; their axes; and the rows' coordinates along them."""
    wide = len(centred) <= centred.shape[1]
    values, vectors = np.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    kept = np.flatnonzero(values > _RESOLVED * values[-1])[::-1]
    values, vectors = values[kept], vectors[:, kept]
    if not wide:
        return values, vectors, centred @ vectors
    roots = np.sqrt(values)
    return values, centred.T @ (vectors / roots) if with_basis else np.empty(0), vectors * roots


def _gram(signal: Floats, divisors: Floats) -> Floats:
    gram = np.zeros((len(signal), len(signal)))
    for columns in column_blocks(signal):
        block = signal[:, columns] / divisors[columns]
        gram += block @ block.T
    return gram


# Multiples of the fitted signal covariance: around the mean, for heavy tails and rare large outputs, and around each
# training run, for clusters and curved or skewed laws.
SCALES = np.concatenate([[0.0], 2.0 ** np.arange(-12, 12, 0.5), 4.0 ** np.arange(6, 20)])
BANDWIDTHS = np.concatenate([[0.0], 4.0 ** -np.arange(1, 7)])
# Multiples of the noise, for an output in a direction where the training runs never varied.
SURPRISES = 4.0 ** np.arange(20)
MOST_CENTRES = 300
MOST_WEIGHING_RUNS = 1000
# Up to so many runs or columns, every fold is affordable. Beyond, each fold has runs enough to spare.
SMALL = 400
FOLDS = 10
# A basis with less of the mixture's weight than this is not worth a second decomposition.
LEAST_WEIGHT = 0.01
# The relative error of a squared distance that is taken from inner products. Adding it errs on the safe side.
ROUNDING = 1e-15


def held_out_divergences(signal: Floats, raw: Span, rng: np.random.Generator) -> Floats:
    """For each run, an upper bound on KL(N(f, I) ‖ Q), with every choice in Q made without that run."""
    runs = len(signal)
    small = min(signal.shape) <= SMALL
    folds = int(np.clip(round(FOLDS * (SMALL / min(signal.shape)) ** 2), 2, FOLDS))
    divergences = np.empty(runs)
    for train, test in _folds(rng.permutation(runs), folds):
        variances = 1 + _column_variances(signal, train)
        spans = [raw, span_of(signal, variances)] if np.ptp(variances) > 1e-9 * variances.max() else [raw]
        fitted = [_validated(span, _folds(train, 8)[: 8 if small else 1]) for span in spans]
        weights = _mixture_weights(np.hstack([validation for _, validation in fitted])).reshape(len(spans), -1)
        used = np.flatnonzero(weights.sum(axis=1) > (0 if small else LEAST_WEIGHT))
        scores = [_component_divergences(_axes(spans[k], train, test), fitted[k][0], slice(None)) for k in used]
        divergences[test] = -logsumexp(-np.hstack(scores), b=weights[used].ravel(), axis=1)
    return np.maximum(divergences, 0) if signal.any() else np.zeros(runs)


def held_out_axes(span: Span, rng: np.random.Generator) -> list[tuple[Axes, Floats]]:
    """Return each fold projected on the other runs' principal axes, with variances cross-validated on other folds."""
    folds = [_axes(span, *fold) for fold in _folds(rng.permutation(len(span.points)), FOLDS)]
    return [
        (axes, _along(axes, _out_of_sample_spectrum(folds[:place] + folds[place + 1 :])))
        for place, axes in enumerate(folds)
    ]


def _folds(rows: Rows, count: int) -> list[tuple[Rows, Rows]]:
    fold = np.arange(len(rows)) % count
    return [(rows[fold != k], rows[fold == k]) for k in range(min(count, len(rows)))]


def _column_variances(signal: Floats, train: Rows) -> Floats:
    """Return each column's variance, with the log variances shrunk toward their mean by empirical Bayes."""
    variances = np.concatenate([signal[train, columns].var(axis=0) for columns in column_blocks(signal)])
    live = variances > 1e-12 * variances.max()
    if live.any():
        logs = np.log(variances[live])
        chance = polygamma(1, (len(train) - 1) / 2)
        variances[live] = np.exp(logs + (logs.mean() - logs) * chance / max(logs.var(), chance))
    return variances


class Axes(NamedTuple):
    """Runs seen along the principal axes of the training runs. A last slot stands for all other directions."""

    centres: Floats
    points: Floats
    squares: Floats
    sizes: Floats
    """The number of directions in each slot."""
    noise: Floats
    """The noise's variance in each slot."""
    mismatch: float
    """Twice the KL from the noise to a Gaussian that is independent along the axes, with these variances."""


def _axes(span: Span, train: Rows, test: Rows) -> Axes:
    mean = span.points[train].mean(axis=0)
    centred, offsets = span.points[train] - mean, span.points[test] - mean
    _, basis, centres = principal_axes(centred)
    points = offsets @ basis
    noise = span.noise @ basis**2 if span.noise.ndim == 1 else np.sum(basis * (span.noise @ basis), axis=0)
    others = len(span.noise_variances) - len(noise)
    residual = np.sum((offsets - points @ basis.T) ** 2, axis=1) * (others > 0)
    sizes = np.append(np.ones(len(noise)), others)
    noise = np.append(noise, (span.noise_variances.sum() - noise.sum()) / others if others else 1)
    noise = np.maximum(noise, span.noise_variances.min())
    mismatch = max(float(sizes @ np.log(noise) - np.log(span.noise_variances).sum()), 0.0)
    return Axes(centres[:MOST_CENTRES], points, np.column_stack([points**2, residual]), sizes, noise, mismatch)


def _validated(span: Span, inner: list[tuple[Rows, Rows]]) -> tuple[Floats, Floats]:
    """The spectrum, and every component's KL, on validation runs."""
    validation = [_axes(span, *fold) for fold in inner]
    spectrum = _out_of_sample_spectrum(validation)
    share = MOST_WEIGHING_RUNS // len(inner)
    return spectrum, np.vstack([_component_divergences(axes, spectrum, slice(share)) for axes in validation])


def _out_of_sample_spectrum(validation: list[Axes]) -> Floats:
    """The variance of unseen runs along the first, second, … principal axis, and last along any other direction.

    Sample eigenvalues are too spread out; these are what they should be replaced with (Abadir, Distaso and Žikeš 2014).
    """
    slots = max(len(axes.sizes) for axes in validation)
    lengths = np.concatenate([axes.squares.sum(axis=1) for axes in validation])
    # One huge run would otherwise dictate the shape. The scale mixture takes care of its size.
    cap = 25 * np.median(lengths)
    totals, counts = np.zeros(slots), np.full(slots, 1e-9)
    for axes in validation:
        where = np.append(np.arange(len(axes.sizes) - 1), slots - 1)
        damping = cap / np.maximum(axes.squares.sum(axis=1), cap) if cap else np.ones(len(axes.squares))
        totals[where] += damping @ axes.squares
        counts[where] += len(axes.squares) * axes.sizes
    return np.asarray(scipy.optimize.isotonic_regression(totals / counts, weights=counts, increasing=False).x)


def _along(axes: Axes, spectrum: Floats) -> Floats:
    """The variance in each slot. Axes that no validation fold had are taken to be like the last one that they had."""
    slots = np.minimum(np.arange(len(axes.sizes) - 1), max(len(spectrum) - 2, 0))
    return np.append(spectrum[slots], spectrum[-1])


def _component_divergences(axes: Axes, spectrum: Floats, rows: slice) -> Floats:
    """KL(N(f, I) ‖ Q_k) for each run and component, shaped (runs, components)."""
    shape = _along(axes, spectrum) / axes.noise
    ratios = np.vstack([np.outer(SURPRISES, np.ones_like(shape)), np.outer(SCALES, shape), np.outer(BANDWIDTHS, shape)])
    precisions = 1 / (axes.noise * (1 + ratios))
    widening = (np.log1p(ratios) - ratios / (1 + ratios)) @ axes.sizes + axes.mismatch
    points, squares = axes.points[rows], axes.squares[rows]
    columns = [squares @ precisions[: -len(BANDWIDTHS)].T]
    for precision in precisions[-len(BANDWIDTHS) :]:
        lengths = (squares[:, :-1] @ precision[:-1])[:, None] + axes.centres**2 @ precision[:-1]
        distances = np.maximum(lengths * (1 + ROUNDING) - points @ (2 * axes.centres * precision[:-1]).T, 0)
        nearest = distances.min(axis=1)
        nearness = np.exp(np.maximum(nearest[:, None] - distances, -200) / 2).mean(axis=1)
        columns.append((nearest - 2 * np.log(nearness) + squares[:, -1] * precision[-1])[:, None])
    return np.asarray((np.hstack(columns) + widening) / 2)


def _mixture_weights(divergences: Floats) -> Floats:
    """EM for the weights that minimize the validation runs' score. A sliver is kept for components that none needed."""
    runs, components = divergences.shape
    likelihoods = np.exp(np.maximum(divergences.min(axis=1, keepdims=True) - divergences, -200))
    weights = np.full(components, 1 / components)
    for _ in range(200):
        weights = np.maximum(weights * (1 / (likelihoods @ weights) @ likelihoods) / runs, 1e-30)
    weights += 0.01 / (runs * components)
    return np.asarray(weights / weights.sum())


FEWEST_RUNS = 60
DRAWS = 20_000
# The errors are given the tails of Student's law with this freedom, since their variance is itself estimated.
ERROR_FREEDOM = 19
# The share of the runs' degrees of freedom that the random-matrix step may use.
LOAD = 0.8
# Gaussian outputs give about 3. Unequal leverages lower the result by about an eighth of this, in nats.
MOST_DISPERSION = 8.0
# Past this ratio of signal to noise variance, rounding hides directions that are as strong as the noise.
MOST_CONTRAST = 1e10
# More strong directions than the runs resolve are counted at this quantile of the error law, so as to err high.
BEYOND_REACH = 0.999


class Draws(NamedTuple):
    """An estimate, and draws from its jackknife error law."""

    value: float
    draws: Floats


class Spectrum:
    """The runs' sample eigenvalues, which serve every level of noise."""

    def __init__(self, span: Span) -> None:
        self._runs, self._dimension = len(span.points), len(span.noise_variances)
        centred = span.points - span.points.mean(axis=0)
        self._values, _, scores = principal_axes(centred, with_basis=False)
        self._shares = scores**2 / self._values

    def at(self, noise_std: float, rng: np.random.Generator) -> tuple[Draws, Draws] | None:
        """½ ln det(I + Σ/s²), and tr Σ(Σ + s²)⁻¹. None where the theory does not apply."""
        n = self._runs - 1
        values = self._values / (n * noise_std**2)
        if self._runs < FEWEST_RUNS or not _freedom(values, 1.0) > 10 or values[0] > MOST_CONTRAST:
            return None
        kappa = 1.0
        if _freedom(values, 1 - LOAD) > LOAD * n:
            kappa = math.exp(
                scipy.optimize.brentq(lambda x: _freedom(values, math.exp(x)) - LOAD * n, math.log(1 - LOAD), 300)
            )
            kappa /= 1 - LOAD
        dispersion = max(_dispersion(self._shares @ (values / (values + kappa * factor))) for factor in (1 - LOAD, 2))
        if not dispersion <= MOST_DISPERSION:
            return None
        whole, replicates = _moments(n * values[:n] / kappa, self._shares[:, :n] * self._runs / n)
        errors = rng.standard_normal((DRAWS, len(whole))) @ np.linalg.qr(replicates - replicates.mean(axis=0), mode="r")
        errors *= np.sqrt(ERROR_FREEDOM / rng.chisquare(ERROR_FREEDOM, (DRAWS, 1)))
        moments = np.vstack([whole, whole + errors])
        nodes, weights = _two_point_law(moments, self._dimension)
        totals = (moments[:, 0] + np.sum(weights * np.log1p((kappa - 1) * nodes), axis=0)) / 2 + dispersion / 4
        counts = np.sum(weights * kappa * nodes / (1 + (kappa - 1) * nodes), axis=0)
        count = whole[1] if kappa == 1 else np.quantile(counts[1:], BEYOND_REACH)
        return Draws(float(totals[0]), totals[1:]), Draws(float(count), counts[1:])


def _freedom(values: Floats, ridge: float) -> float:
    return float(np.sum(values / (values + ridge)))


def _dispersion(hat: Floats) -> float:
    """The number of runs times the relative variance of their leave-one-out leverages."""
    leverages = hat / (1 - hat)
    return float(len(hat) * leverages.var() / leverages.mean() ** 2)


def _moments(values: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """ln det(I + Σ), then Σt, Σt² and Σt³ over t = λ/(λ + 1); from all runs, and with each left out.

    `values` are the eigenvalues of the centred Gram matrix K, and `shares` each run's squared eigenvector entries.
    Leaving run r out multiplies det(K + ρ) by m(ρ), the r-th diagonal entry of (K + ρ)⁻¹. The traces of that inverse's
    powers follow by differentiating in ρ, so no second decomposition is needed.
    """
    n = len(shares) - 1
    counts = np.append(np.ones(len(values)), n - len(values))
    values, shares = np.append(values, 0), np.column_stack([shares, np.maximum(1 - shares.sum(axis=1), 0)])
    ridge = n * scipy.optimize.brentq(lambda share: counts @ (1 / (values + share * n)) - 1, 1e-12, 1 + 1e-9)
    powers = (values + ridge)[:, None] ** -np.arange(1.0, 6)
    (_, second, third, fourth, _), log_determinant = counts @ powers, counts @ np.log(values + ridge)
    entries = (shares @ powers).T
    a, b, c, d = entries[1:] / entries[0]
    seconds, thirds = second - 2 * b + a**2, third - 3 * c + 3 * a * b - a**3
    fourths = fourth - 4 * d + 4 * a * c + 2 * b**2 - 4 * a**2 * b + a**4
    # One Newton step finds the ridge without the run.
    step = -a / seconds
    logs = log_determinant + np.log(entries[0]) + (1 - a) * step - seconds * step**2 / 2

    def of(size: int, rho: Floats, logs: Floats, seconds: Floats, thirds: Floats) -> Floats:
        higher = size - 1 / seconds, size - thirds / seconds**3
        return np.array([logs - size * math.log(size) + size - rho, size - rho, *higher]).T

    without = of(n - 1, ridge + step, logs, seconds - 2 * thirds * step, thirds - 3 * fourths * step)
    return of(n, ridge, log_determinant, second, third), without


def _two_point_law(moments: Floats, dimension: int) -> tuple[Floats, Floats]:
    """Two values of t and their numbers of directions, with the given moments.

    Of all such laws it maximizes both Σ ln(1 + (κ − 1)t) and Σ κt/(1 + (κ − 1)t), as Gauss's rule does.
    """
    first = np.maximum(moments[:, 1] / dimension, 1e-100)
    second = np.maximum(moments[:, 2] / dimension, first**2 * (1 + 1e-6))
    third = np.maximum(moments[:, 3] / dimension, second**2 / first)
    variance = second - first**2
    tilt = (third - 3 * first * variance - first**3) / variance
    up = (tilt + np.sqrt(tilt**2 + 4 * variance)) / 2
    down = variance / up
    return np.maximum([first - down, first + up], 0), dimension * np.array([up, down]) / (up + down)
