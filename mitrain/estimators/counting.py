"""Entropy and mutual information of discrete variables, from their counts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, exp1, ndtri

from mitrain.arguments import check_confidence
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats, Kind
from mitrain.estimators.columns import Labels, as_variables, labelled, paired
from mitrain.estimators.dependence import allow_for_order
from mitrain.estimators.intervals import chi_square_interval, unseen_share
from mitrain.notices import Notice

# Subtracting the mean of 16 shuffles raises the variance under independence by only 1/16.
SHUFFLES = 16


def entropies(counts: Labels) -> Floats:
    """The plug-in entropy; that of Chao, Wang and Jost (2013); and the part of it that stands for unseen labels."""
    counts = np.sort(counts)  # so that not even rounding depends on the labels' names
    size = counts.sum()
    unseen = _unseen(np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)) / size
    shares = counts / size
    return np.array([-shares @ np.log(shares), digamma(size) - shares @ digamma(counts) + unseen, unseen])


def information(rows: Labels, columns: Labels, cells: Labels) -> Floats:
    """Return a table's plug-in information, its bias-corrected value, and the amount deducted for unseen cells."""
    return np.asarray((entropies(rows) + entropies(columns) - entropies(cells)) * np.array([1, 1, -1]))


def leverage(counts: Labels) -> Floats:
    """For each label, the jackknife's pseudo-value of the corrected entropy, up to a constant."""
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    fewer = counts - 1
    left_out = _unseen(once - (counts == 1) + (counts == 2), twice - (counts == 2) + (counts == 3))
    return np.asarray(fewer * digamma(np.maximum(fewer, 1)) - counts * digamma(counts) - left_out)


def shuffled(rows: Labels, columns: Labels, strata: tuple[Labels, Labels]) -> Floats:
    """The mean of `information` when one variable is shuffled within each stratum.

    `strata` gives the stratum of each row and of each column. Only the counts matter, never the labels' names.
    """
    profiles = []
    for counts, stratum in zip((rows, columns), strata, strict=True):
        ordered = counts[np.lexsort((counts, stratum))]
        profiles.append([part.tolist() for part in np.split(ordered, np.cumsum(np.bincount(stratum))[:-1])])
    pairs = min(sorted(zip(*profiles, strict=True)), sorted(zip(*profiles[::-1], strict=True)))
    first, second = (np.repeat(np.arange(len(c)), c) for c in map(np.concatenate, zip(*pairs, strict=True)))
    within = np.repeat(np.arange(len(pairs)), [sum(counts) for counts, _ in pairs])
    rng = np.random.default_rng(0)
    orders = (np.argsort(within + rng.random(len(within))) for _ in range(SHUFFLES))
    tables = (np.bincount(paired(first, second[order])) for order in orders)
    return np.asarray(np.mean([information(rows, columns, cells) for cells in tables], axis=0))


def _unseen(once: ArrayLike, twice: ArrayLike) -> Floats:
    """Return N × the unseen-label term of Chao, Wang and Jost: f1·e^t·E1(t), t being a rare label's expected count."""
    expected = np.minimum(2 * (np.asarray(twice) + 1) / np.maximum(once, 1), 500)
    return np.asarray(np.asarray(once) * np.exp(expected) * exp1(expected))


CONSTANT = Estimate(0.0, 0.0, 0.0, "exact", method="a constant carries no information")


def discrete(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    correct_bias: bool = True,
    confidence: float | None = 0.95,
) -> Estimate:
    """The mutual information I(x; y), or I(x; y | given), of discrete variables, in nats.

    Args:
        x, y, given: Labels, as numbers or text, one row per draw. The columns of a row form one label.
        correct_bias: False gives the plain plug-in value, which is too large by about (cells − 1)/(2·draws).
        confidence: The interval's level, or None for no interval.

    Returns:
        An `estimate`, signed, or `lower` when the labels repeat too seldom to fill the table.
    """
    if confidence is not None:
        check_confidence(confidence)
    named = {"x": x, "y": y} if given is None else {"x": x, "y": y, "given": given}
    matrices = as_variables(**named)
    codes = [labelled(matrix) for matrix in matrices]
    if not (codes[0].any() and codes[1].any()):
        return CONSTANT
    for name, matrix, labels in zip(named, matrices, codes, strict=True):
        whole_numbers = np.array_equal(matrix, np.round(matrix))
        if seen_once(labels) > (1 - 1e-12 if whole_numbers else 0.9):
            raise InputError(
                f"{name} takes {labels.max() + 1} distinct values in {len(labels)} rows, so counts would measure only "
                "the number of rows. Use mitrain.estimators.ksg for a continuous variable."
            )

    def on(rows: slice) -> Estimate:
        first, second, *rest = codes if rows == slice(None) else (labelled(matrix[rows]) for matrix in matrices)
        strata = rest[0] if rest else np.zeros_like(first)
        found = from_tables(first, [second], confidence, given=strata, correct_bias=correct_bias)
        return replace(found, per_example=None)

    return allow_for_order(on(slice(None)), on, *matrices)


def entropy(labels: ArrayLike, *, confidence: float = 0.95) -> Estimate:
    """The entropy of a discrete variable from repeated draws: `lower` when its values hardly repeat."""
    check_confidence(confidence)
    return _entropy(labelled(*as_variables(labels=labels)), confidence)


def _entropy(codes: Labels, confidence: float) -> Estimate:
    size, counts = len(codes), np.bincount(codes)
    plug_in, value, unseen = entropies(counts)
    # Outputs of total probability this large may all have been missed, and each could be different.
    missed = unseen_share(size, confidence)
    variance = np.var(leverage(counts)[codes]) / size + (len(counts) - 1) / (8 * size**2)
    half = ndtri((1 + confidence) / 2) * math.sqrt(variance)
    if seen_once(codes) > 0.2:
        warning = Notice("values_seen_once", share=seen_once(codes))
        return Estimate(plug_in, max(plug_in - half, 0), math.inf, "lower", (warning,), method="plug-in entropy")
    rare = missed * (1 - math.log(missed))
    high = value + max(half + unseen, rare if len(counts) == 1 or counts.max() > 0.9 * size else 0)
    return Estimate(value, max(value - half, 0), high, "estimate", method="bias-corrected entropy")


def under_entropy(found: Estimate, x: Labels | None, ys: Sequence[Labels | None], confidence: float | None) -> Estimate:
    """Return `found` with each term capped by the entropy of x and of its y, where these are discrete (not None)."""

    def cap(level: float | None) -> Floats:
        first, *rest = (math.inf if codes is None else _most_entropy(codes, level) for codes in (x, *ys))
        return np.array([min(first, other) for other in rest])

    values = np.minimum(np.asarray(found.per_example), cap(None))
    value = float(values.mean())
    high = min(found.high, max(cap(confidence).mean(), value)) if math.isfinite(found.high) else math.inf
    return replace(found, value=value, low=min(found.low, value), high=high, per_example=values)


def _most_entropy(codes: Labels, confidence: float | None) -> float:
    counts = np.bincount(codes)
    # Labels seen once or twice are the sign of others not yet seen (Chao 1984). Without any, the alphabet is known.
    alphabet = math.log(len(counts)) if counts.min() > 2 and len(counts) > 1 else math.inf
    return min(alphabet, _entropy(codes, confidence).high) if confidence else alphabet


def seen_once(labels: Labels) -> float:
    """The share of draws whose label occurs once: Good and Turing's estimate of the probability of a new label."""
    return float(np.count_nonzero(np.bincount(labels) == 1) / len(labels))


def from_tables(
    x: Labels, ys: Sequence[Labels], confidence: float | None, *, given: Labels, correct_bias: bool = True
) -> Estimate:
    """The mean over ys of I(x; y | given), with its terms in `per_example`. A constant condition is none."""
    size, examples, unpaired = len(x), len(ys), (x, ys)
    x, ys = paired(given, x), [paired(given, y) for y in ys]
    strata, rows = np.bincount(given), np.bincount(x)
    condition = entropies(strata) * np.array([1, 1, -1])
    values, plug_ins, null_variances = np.zeros((3, examples))
    influence, joints = np.zeros(size), [paired(x, y) for y in ys]
    saturated = max(map(seen_once, [x, *ys])) > 0.1 or max(map(seen_once, joints)) > 0.3
    for index, (y, joint) in enumerate(zip(ys, joints, strict=True)):
        columns, cells = np.bincount(y), np.bincount(joint)
        plug_in, value, unseen = information(rows, columns, cells) - condition
        terms = leverage(rows)[x] + leverage(columns)[y] - leverage(cells)[joint] - leverage(strata)[given]
        fewest = (min(len(rows), len(columns)) - len(strata)) / 4
        freedom = max(len(cells) - len(rows) - len(columns) + len(strata), fewest)
        # The jackknife counts the noise that remains under independence twice.
        by_chance = np.clip(1 - value / plug_in, 0, 1) if plug_in > 1e-12 else 0
        null_variances[index] = max(freedom / (2 * size**2), by_chance * terms.var() / (2 * size))
        if saturated or unseen**2 > null_variances[index] / 4:
            homes = np.empty(len(rows), np.int64), np.empty(len(columns), np.int64)
            homes[0][x], homes[1][y] = given, given
            chance, bias, unseen_if_shuffled = shuffled(rows, columns, homes) - condition
            if saturated:
                value = plug_in - chance
            else:  # Unseen cells of unequal probability leave a bias, which shuffled labels show.
                value -= max(bias, 0) * unseen / max(unseen, unseen_if_shuffled, 1e-12)
        values[index], plug_ins[index] = value, plug_in
        influence += terms / examples

    warnings: tuple[Notice, ...] = ()
    if saturated:
        warnings = (Notice("labels_seen_once", size=size),)
    value = float(values.mean())
    low, high = -math.inf, math.inf
    if confidence is not None:
        null_variance = null_variances.sum() / examples**2
        slope = influence.var() / (size * plug_ins.mean()) if plug_ins.mean() > 1e-12 else 2 / (size * examples)
        low, high = chi_square_interval(value, null_variance=null_variance, slope=slope, confidence=confidence)
        # Lucky draws understate their own noise, so take at least the variance 2I/draws of weak dependence.
        reach = max(high - value, 2 * math.sqrt(2 * max(value, 0) / (size * examples)))
        if not saturated and reach > max(0.065, 0.26 * value):
            warnings = (Notice("few_draws_for_table", size=size),)
    method = "counts, less their value by chance" if saturated else "bias-corrected counts"
    if not correct_bias:
        values, method = plug_ins, "plug-in"
        value = float(values.mean())
        low, high = min(low, value), max(high, value)
    kind: Kind = "lower" if saturated and correct_bias else "estimate"
    found = Estimate(value, low, math.inf if saturated else high, kind, warnings, values, method)
    return under_entropy(found, *unpaired, confidence)
