"""Tests for dependence that an estimator would miss: nonlinear between variables, or serial between rows.

Two variables are independent exactly when no function of one is correlated with a function of the other. The dictionary
stands in for all functions: waves in each column, the vector's length, and products of columns.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.columns import Labels, by_rank, labelled, normal_scores, residuals, whitened
from mitrain.notices import Notice

# Single precision halves the time and the memory, and is far finer than a sample correlation.
Rows = NDArray[np.float32]

# The most columns and draws that get a dictionary. It then has about 3,200 functions, and takes 200 MB.
MOST_COLUMNS = 64
MOST_DRAWS = 16_384
WAVES = 16
# Triples of columns are multiplied only while there are no more of them than this.
MOST_TRIPLES = 500
# The draws whose nearest neighbour is sought, and how many at a time.
PROBES = 2048
AT_ONCE = 256
# A weaker correlation is about 0.001 nats, however certain many draws make it.
LEAST_CORRELATION = 0.05


@dataclass(frozen=True)
class Features:
    """Functions of a vector, one per row, centred and at unit variance. The vector's own columns come first.

    Attributes:
        rich: All of them.
        plain: The slowly varying ones. A test pairs these with the other side's `rich`, to keep its cost down.
        width: How many columns the vector has.
    """

    rich: Rows
    plain: Rows
    width: int

    def on(self, draws: Labels) -> Self:
        rich = self.rich.take(draws, axis=1)
        return replace(self, rich=rich, plain=rich[: len(self.plain)])


def features(matrix: Floats) -> Features:
    """The dictionary for varying columns. Increasing transforms of the columns do not change it."""
    size, width = matrix.shape
    scores = normal_scores(matrix)
    slow = int(np.clip(2 * WAVES // width, 2, WAVES // 2))
    columns = _cosine_basis(scores, WAVES)
    plain: list[Rows] = [scores.T.astype(np.float32), *columns[1:slow]]
    rest = [columns[0], *columns[slow:]]
    if width > 1:
        white = whitened(scores)
        lengths = normal_scores(np.column_stack([np.linalg.norm(white, order, axis=1) for order in (2, 1, np.inf)]))
        axes, radius = np.ascontiguousarray(white.T, dtype=np.float32), lengths[:, 0].astype(np.float32)
        plain += [lengths.T.astype(np.float32), *_cosine_basis(lengths, 2)]
        rest += [
            *(axes * bend for bend in (radius, radius**2 - 1, radius**3 - 3 * radius)),
            *(axes[:column] * axes[column] for column in range(width)),
        ]
        if math.comb(width, 3) <= MOST_TRIPLES:
            rest += [axes[:a] * (axes[a] * axes[b]) for a, b in itertools.combinations(range(width), 2)]
    rich = np.concatenate([*plain, *rest])
    rich -= rich.mean(axis=1, keepdims=True)
    # A wave on a column of two values can be constant, and must not be scaled up from its rounding error.
    rich /= np.sqrt(np.einsum("ij,ij->i", rich, rich) / size + 1e-6)[:, None]
    return Features(rich, rich[: sum(map(len, plain))], width)


def _cosine_basis(scores: Floats, count: int) -> list[Rows]:
    """cos jπu for j from 1, where u is a column's rank as a share."""
    angles = np.ascontiguousarray(np.pi * ndtr(scores.T), dtype=np.float32)
    return [np.cos(wave * angles) for wave in range(1, count + 1)]


def t_statistics(first: Rows, second: Rows) -> Rows:
    """For each pair of centred functions, the sum of their products over its own standard error.

    This is the generalised covariance measure of Shah and Peters (2020).
    """
    statistics: Rows = first @ second.T / np.sqrt(np.square(first) @ np.square(second).T + 1e-6)
    return statistics


def predicts(own: Features, targets: Rows, false_alarm: float, least: float = LEAST_CORRELATION) -> bool:
    """Whether a vector predicts one of the centred targets: by one function, by a blend, or through its neighbours.

    A blend is a linear combination of the functions. Correlations below `least` do not count as prediction.
    """
    size, half = targets.shape[1], targets.shape[1] // 2

    def beyond_chance(statistics: Rows, floor: float) -> bool:
        return bool(statistics.max() > max(-ndtri(false_alarm / statistics.size), floor))

    def t(products: Rows) -> Rows:
        statistics: Rows = products.sum(axis=1) / np.sqrt(np.square(products).sum(axis=1) + 1e-12)
        return statistics

    if beyond_chance(np.abs(t_statistics(own.rich, targets)), least * math.sqrt(size)):
        return True
    # Many slight correlations add up: weights found on one half of the draws are tried on the other.
    weights = targets[:, :half] @ own.rich[:, :half].T / half
    if beyond_chance(t(weights @ own.rich[:, half:] * targets[:, half:]), least * math.sqrt(half)):
        return True
    # Neighbours need no dictionary. Two draws can be each other's nearest, which at most doubles the variance.
    nearest = _nearest(own.rich[: own.width])
    products = targets[:, : len(nearest)] * targets[:, nearest]
    return beyond_chance(t(products) / math.sqrt(2), LEAST_CORRELATION * math.sqrt(len(nearest)))


def _nearest(columns: Rows) -> Labels:
    """The nearest other draw to each of the first draws."""
    halved, found = np.square(columns).sum(axis=0) / 2, []
    for start in range(0, min(PROBES, len(halved)), AT_ONCE):
        closeness = columns[:, start : start + AT_ONCE].T @ columns
        closeness -= halved
        np.fill_diagonal(closeness[:, start:], -np.inf)
        found.append(closeness.argmax(axis=1))
    return np.concatenate(found)


def dependent(x: Floats, y: Floats, false_alarm: float) -> bool:
    """Whether the dictionaries show any dependence. The order of the rows does not matter."""
    rows = np.argsort(x[:, 0])[np.random.default_rng(0).permutation(len(x))[: MOST_DRAWS // 2]]
    first, second = features(x[rows]), features(y[rows])
    return predicts(first, second.plain, false_alarm) or predicts(second, first.plain, false_alarm)


# Enough consecutive rows to show a correlation that matters, and enough columns to stand for a wide variable.
WINDOW = 4096
FALSE_ALARM = 1e-4
# By Bartlett's formula, series of autocorrelations a and b have a sample correlation whose variance is too large by a
# factor of 1 + 2ab + ... Below this product, intervals hold.
HARMLESS = 0.1
LEAST_ROWS = 30


def allow_for_order(found: Estimate, again: Callable[[slice], Estimate], *matrices: Floats) -> Estimate:
    """`found`, with a warning and a wider interval if the first two matrices both run on from row to row.

    One series against independent draws is harmless. `again` repeats the estimate on some of the rows.
    """
    step = _spacing(matrices) if found.kind not in ("exact", "infinite") else 1
    if step == 1:
        return found
    low, high, allowance = min(found.low, 0), math.inf, ""
    with suppress(InputError):
        if len(matrices[0]) >= LEAST_ROWS * step and (thinned := again(slice(None, None, step))).kind != "exact":
            low, high = min(found.low, thinned.low), max(found.high, thinned.high)
            allowance = Notice("thinned_estimate", step=step, value=thinned.value) + " "
    return replace(found, low=low, high=high, warnings=(*found.warnings, Notice("serial_draws", allowance=allowance)))


def _spacing(matrices: Sequence[Floats]) -> int:
    """The least power of two at which rows are nearly independent."""
    size, step = len(matrices[0]), 1
    while size >= LEAST_ROWS * step:
        windows = [matrix[::step, :MOST_COLUMNS][:WINDOW] for matrix in matrices]
        first = _autocorrelation(windows[0], None)
        if first < HARMLESS or first * _autocorrelation(windows[1], None) < HARMLESS:
            break
        # Independent draws that were sorted by one of their columns resemble their neighbours too.
        groups = _sorted_by(matrices, step)
        if groups is not None and math.prod(_autocorrelation(window, groups) for window in windows[:2]) < HARMLESS:
            break
        step *= 2
    return step


def _sorted_by(matrices: Sequence[Floats], step: int) -> Labels | None:
    """The groups in the window, by the finest column that is monotone or whose equal values are adjacent."""
    found = []
    for column in (column for matrix in matrices for column in matrix.T[:MOST_COLUMNS]):
        codes = labelled(column[:, None])
        changes = np.diff(codes)
        grouped = np.count_nonzero(changes) == codes.max() < len(codes) / 2
        if grouped or changes.min() >= 0 or changes.max() <= 0:
            found.append(codes[::step][:WINDOW])
    return max(found, key=lambda codes: len(np.unique(codes)), default=None)


def _autocorrelation(window: Floats, groups: Labels | None) -> float:
    """The largest beyond chance between consecutive ranks, or their distances from the middle, within groups."""
    ranks = np.array([by_rank(column, np.linspace(-1, 1, len(window))) for column in window.T])
    series = np.vstack([ranks, np.abs(ranks)])
    series -= series.mean(axis=1, keepdims=True)
    if groups is not None:
        series = residuals(series.T, series.T[:, :0], groups).T
    products = series[:, 1:] * series[:, :-1]
    # Centring a group of m rows makes the product of two of them −1/(m − 1) of their variance on average.
    if groups is not None:
        inside = (groups[1:] == groups[:-1]) / np.maximum(np.bincount(groups)[groups[1:]] - 1, 1)
        products = np.where(inside > 0, products + inside * series[:, 1:] ** 2, 0)
    sums = np.abs(products.sum(axis=1))
    certain = sums > -ndtri(FALSE_ALARM / 2 / len(series)) * np.sqrt(np.square(products).sum(axis=1)) + 1e-9
    return float(np.max(sums[certain] / np.square(series[certain]).sum(axis=1), initial=0))
