"""Mutual information of jointly Gaussian variables, in closed form."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, polygamma

from mitrain.arguments import check_confidence
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.columns import as_variables, independent, labelled, looks_normal, standardized, varying
from mitrain.estimators.counting import CONSTANT, seen_once
from mitrain.estimators.dependence import MOST_COLUMNS, allow_for_order, dependent
from mitrain.estimators.intervals import chi_square_interval
from mitrain.notices import Notice

# How often the test for nonlinear dependence may reject a true Gaussian.
FALSE_ALARM = 1e-6
# The canonical pairs that it also tests on their own.
LEADING = 2
METHOD = "Gaussian closed form"


def gaussian(x: ArrayLike, y: ArrayLike, *, confidence: float | None = 0.95) -> Estimate:
    """Mutual information between two jointly Gaussian vectors, in nats.

    This is −½ Σ ln(1 − ρ²) over the canonical correlations, less its exact bias. Constant and redundant columns are
    ignored.

    Args:
        x, y: One row per draw; the columns of a row form one vector.
        confidence: The interval's level, or None for no interval.

    Returns:
        An `estimate`, signed; `infinite` if a linear function of x equals one of y. Data that are visibly not Gaussian
        get a warning: the result is then `lower` if one side is Gaussian, and otherwise has no useful interval.
    """
    if confidence is not None:
        check_confidence(confidence)
    first, second = as_variables(x=x, y=y)
    found = closed_form(first, second, confidence)
    return allow_for_order(found, lambda rows: closed_form(first[rows], second[rows], confidence), first, second)


def closed_form(x: Floats, y: Floats, confidence: float | None, false_alarm: float | None = FALSE_ALARM) -> Estimate:
    """`gaussian` for matrices. With no `false_alarm` it skips the costliest test, and gives only a lower bound."""
    sides = [varying(x), varying(y)]
    if not (sides[0].size and sides[1].size):
        return CONSTANT
    size, columns = len(sides[0]), sides[0].shape[1] + sides[1].shape[1]
    if size < columns + 2:
        raise InputError(
            f"x and y have {columns} varying columns but {size} rows, so their covariance cannot be estimated. "
            f"At least {columns + 2} rows are needed. Use more draws or fewer columns."
        )
    sides = [side[:, independent(side)] for side in map(standardized, sides)]
    columns = sides[0].shape[1] + sides[1].shape[1]
    # Wider side first, so that the residuals have one singular value for each canonical pair.
    sides.sort(key=lambda side: -side.shape[1])
    wide, narrow = map(_orthonormal, sides)
    residuals = narrow - (narrow.T @ wide @ wide.T).T
    unexplained = np.minimum(np.linalg.svd(residuals, compute_uv=False) ** 2, 1)
    if unexplained.min() < 1e-13:
        if min(seen_once(labelled(side)) for side in sides) < 0.5:
            raise InputError(
                "x and y are linearly related, but their values repeat, so they are not Gaussian and the information "
                "may be finite. Use mitrain.estimators.discrete or ksg."
            )
        return Estimate(math.inf, math.inf, math.inf, "infinite", (Notice("linearly_related"),), method=METHOD)

    plug_in = float(-np.log(unexplained).sum() / 2)
    bias, null_variance = null_moments(size, wide.shape[1], narrow.shape[1])
    value, low, high = plug_in - bias, -math.inf, math.inf
    if confidence is not None:
        slope = (np.sum(1 - unexplained) / plug_in if plug_in > 1e-12 else 2) / (size - 1 - columns / 2)
        low, high = chi_square_interval(value, null_variance=null_variance, slope=slope, confidence=confidence)
    # Among many columns, clusters can hide from every test but one along the correlated directions.
    left, _, right = np.linalg.svd(wide.T @ narrow, full_matrices=False)
    variates = (left.T @ wide.T).T, (right @ narrow.T).T
    normal = [_is_gaussian(side) and _columns_normal(along) for side, along in zip(sides, variates, strict=True)]
    linear = all(normal) and _is_gaussian(np.hstack([wide, residuals]))
    if linear and not (false_alarm and _curved(sides, variates, false_alarm)):
        few = Notice("few_rows_for_columns", size=size, columns=columns)
        return Estimate(value, low, high, "estimate", (few,) if size < max(30, 10 * columns) else (), method=METHOD)
    if any(normal):
        # With Y Gaussian, H(Y) is exact and the Gaussian formula can only overstate H(Y given X).
        return Estimate(value, low, math.inf, "lower", (Notice("not_jointly_gaussian"),), method=METHOD)
    return Estimate(value, -math.inf, math.inf, "estimate", (Notice("neither_gaussian"),), method=METHOD)


def _orthonormal(matrix: Floats) -> Floats:
    """Q of the QR decomposition. Cholesky's way is much quicker, but its error is ε × the condition of `gram`."""
    gram = matrix.T @ matrix
    spread = np.linalg.eigvalsh(gram)
    quick = spread[0] > 1e-5 * spread[-1]
    basis: Floats = (np.linalg.inv(np.linalg.cholesky(gram)) @ matrix.T).T if quick else np.linalg.qr(matrix)[0]
    return basis


def null_moments(size: int, p: int, q: int) -> tuple[float, float]:
    """Mean and variance of the plug-in value under independence (Wilks). The mean is its bias under any dependence."""
    alone = (size - 1 - np.arange(q)) / 2
    after_x = alone - p / 2
    mean, variance = digamma(alone) - digamma(after_x), polygamma(1, after_x) - polygamma(1, alone)
    return float(mean.sum() / 2), float(variance.sum() / 4)


def _curved(sides: Sequence[Floats], variates: Sequence[Floats], false_alarm: float) -> bool:
    """Whether what a linear fit leaves of y still depends on x, as it never does in a Gaussian."""
    basis = _orthonormal(sides[0])
    leverage = np.sum(basis**2, axis=1, keepdims=True) + 1 / len(basis)
    # Nonlinear dependence tends to lie along the given columns, or along the most correlated directions.
    views = [[side[:, :MOST_COLUMNS] for side in sides]]
    if sides[0].shape[1] > 1:
        views.append([along[:, :LEADING] for along in variates])
    # A fit hugs the draws of high leverage, which would tie the size of their residuals to x.
    scale = np.sqrt(np.maximum(1 - leverage, 1e-12))
    return any(dependent(x, (y - basis @ (basis.T @ y)) / scale, false_alarm) for x, y in views)


def _columns_normal(matrix: Floats) -> bool:
    return all(looks_normal(np.sort(column)) for column in standardized(matrix).T)


def _is_gaussian(matrix: Floats) -> bool:
    """Each column passes a quantile test, and Mardia's kurtosis and skewness are within noise of a Gaussian's."""
    size, width = matrix.shape
    if not _columns_normal(matrix):
        return False
    white = _orthonormal(matrix) * math.sqrt(size)
    lengths = np.sum(white**2, axis=1)
    kurtosis = np.mean(lengths**2) / (width * (width + 2)) - (size - 1) / (size + 1)
    # The vector form of skewness (Móri, Rohatgi and Székely) is chi-square with `width` degrees of freedom.
    skewness = np.sum((lengths @ white) ** 2) / (2 * (width + 2) * size)
    noise = math.sqrt(8 / (width * (width + 2) * size))
    # One far row is left to the quantile test, since its fourth power gives the kurtosis a very long tail.
    but_one = kurtosis - (lengths.max() ** 2 - np.sort(lengths)[-2] ** 2) / (size * width * (width + 2))
    return bool(kurtosis > -4 * noise and but_one < 7 * noise and skewness < width + 8 * math.sqrt(2 * width) + 15)
