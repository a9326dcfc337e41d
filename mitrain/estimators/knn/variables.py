"""A variable as the neighbour estimators see it: which columns are numbers, which are labels, and what repeats."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from functools import cached_property, reduce

import numpy as np
from scipy.special import bdtrc, ndtr

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.estimators import columns
from mitrain.estimators.columns import Labels, Mask, labelled, looks_normal, paired
from mitrain.notices import Notice

# A column of at most this many values is discrete, and a value with over one in this many draws is an atom.
FEW_VALUES = 20


class Variable:
    """The varying columns of a matrix, with what their sorted values show.

    Attributes:
        numbers, labels: The columns of each type, a row per draw.
        distinct, repeated: How many values each column of numbers takes, and how many of them more than once.
        smooth: Which of them have no atom.
        whole: Which of them hold whole numbers only.
        tied: Which of them have ties in `standard`. One huge outlier can merge values that were distinct.
        normal: Whether all that are smooth look normal.
    """

    def __init__(self, matrix: Floats, is_label: Mask | bool = False) -> None:
        ordered = matrix.T.copy()
        ordered.sort()
        varies = ordered[:, 0] != ordered[:, -1]
        numeric = varies & ~np.asarray(is_label)
        self.numbers, self.labels = matrix, matrix.T[varies & is_label].T
        if not numeric.all():
            self.numbers, ordered = matrix.T[numeric].T, ordered[numeric]
        run = max(len(matrix) // FEW_VALUES, 2)
        same = ordered[:, 1:] == ordered[:, :-1]
        self.distinct = len(matrix) - np.array([np.count_nonzero(column) for column in same], dtype=int)
        self.repeated = np.array([np.count_nonzero(column[1:] > column[:-1]) + column[0] for column in same], dtype=int)
        self.smooth: Mask = (ordered[:, run:] != ordered[:, :-run]).all(axis=1)
        self.whole: Mask = (ordered == np.rint(ordered)).all(axis=1)
        # A power of two scales exactly, and keeps squares in range.
        # Moments come from the sorted values, so that not even their rounding depends on the order of the rows.
        self._scale = np.ldexp(1.0, -np.maximum(np.frexp(np.maximum(-ordered[:, 0], ordered[:, -1]))[1], -1020))
        ordered = ordered.T * self._scale
        self._mean = ordered.mean(axis=0)
        ordered -= self._mean
        self._deviation = np.sqrt(np.einsum("ij,ij->j", ordered, ordered) / len(matrix))
        ordered /= self._deviation
        self.tied: Mask = (ordered[1:] == ordered[:-1]).any(axis=0)
        self.normal = all(looks_normal(ordered[:, column]) for column in np.flatnonzero(self.smooth))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def width(self) -> int:
        return int(self.numbers.shape[1] + self.labels.shape[1])

    @property
    def matrix(self) -> Floats:
        return np.hstack([self.numbers, self.labels])

    @property
    def standard(self) -> Floats:
        """The numbers at mean 0 and variance 1."""
        return np.asarray((self.numbers * self._scale - self._mean) / self._deviation)

    @property
    def kurtosis(self) -> float:
        """The largest among the numbers."""
        return float(np.mean(np.square(self.standard**2), axis=0).max(initial=0))

    @cached_property
    def rows(self) -> Labels:
        """One integer per draw, equal where the draws are equal."""
        return labelled(self.matrix) if self.width else np.zeros(len(self), dtype=np.int64)

    @cached_property
    def cells(self) -> Labels | None:
        """One integer per combination of labels, if there are any."""
        return labelled(self.labels) if self.labels.size else None

    def with_numbers(self, numbers: Floats) -> Variable:
        """The same labels beside other numbers."""
        matrix = np.hstack([numbers, self.labels])
        return Variable(matrix, np.arange(matrix.shape[1]) >= numbers.shape[1])

    def subset(self, rows: Labels) -> Variable:
        return Variable(self.matrix[rows], np.arange(self.width) >= self.numbers.shape[1])

    def permuted(self, order: Labels, labels: Floats) -> Variable:
        """With these labels in place of its own, and its rows in another order. Nothing is sorted again."""
        moved = copy.copy(self)
        moved.numbers, moved.labels = self.numbers.T.take(order, axis=1).T, labels[order]
        for cached in ("rows", "cells"):
            vars(moved).pop(cached, None)
        return moved

    def without_redundant(self) -> Variable:
        """Less the numbers that are affine functions of earlier ones."""
        if not 1 < self.numbers.shape[1] <= len(self) / 2:
            return self
        # Affine relations survive a weight on each row. Equal weights would let one shared outlier fake a relation.
        scaled = columns.below_one(self.numbers.T).T
        offsets = scaled - np.median(scaled, axis=0)
        offsets /= [max(np.median(np.abs(column[column != 0])), 1e-100) for column in offsets.T]
        rows = np.column_stack([np.ones(len(self)), offsets])
        rows /= np.abs(rows).max(axis=1, keepdims=True)
        kept = columns.independent(rows / np.sqrt(np.mean(rows**2, axis=0)))[1:]
        return self if kept.all() else self.with_numbers(self.numbers[:, kept])


def joint_cells(*cells: Labels | None) -> Labels | None:
    """One integer per combination of the labels that are present."""
    present = [labels for labels in cells if labels is not None]
    return reduce(paired, present) if present else None


def in_canonical_order(variables: Sequence[Variable]) -> list[Variable]:
    """Rows and label codes in an order set by the numbers alone, so that seeded choices ignore how they came in."""
    key = _sorting_key(variables)
    if not any(side.labels.size for side in variables):
        order = columns.ascending(key)
        return [side.permuted(order, side.labels) for side in variables]
    ranks = labelled(key[:, None])
    # Order a column's labels by the sum of random integers given to their draws, which ignores the labels' names.
    marks = np.random.default_rng(0).integers(2**30, size=len(ranks))[ranks]
    labels = [side.labels.copy() for side in variables]
    for column in (column for matrix in labels for column in matrix.T):
        codes = labelled(column[:, None])
        column[:] = np.argsort(np.argsort(np.bincount(codes, marks)))[codes]
    order = np.argsort(labelled(np.column_stack([ranks, *labels])) if ranks.max() + 1 < len(ranks) else ranks)
    return [side.permuted(order, codes) for side, codes in zip(variables, labels, strict=True)]


def _sorting_key(variables: Sequence[Variable]) -> Floats:
    """The first column without ties. Failing that, a random blend of all columns, in which only equal rows agree."""
    for side in variables:
        if (untied := side.distinct == len(side)).any():
            return side.numbers[:, untied.argmax()]
    numbers = np.hstack([side.standard for side in variables]).T
    return np.asarray(np.sum(numbers * (1 + np.random.default_rng(0).random((len(numbers), 1))), axis=0))


def canonical_sides(x: Variable, y: Variable) -> tuple[Variable, Variable]:
    """Return x and y in an order set by their values alone, with the better regression target second."""
    keys = [
        (not (side.numbers.size and side.smooth.all()), side.numbers.shape[1], side.width, -side.distinct.sum())
        for side in (x, y)
    ]
    if keys[0] != keys[1]:
        return (x, y) if keys[0] > keys[1] else (y, x)
    for a, b in zip(x.standard.T, y.standard.T, strict=True):
        lean = (a - b) @ np.abs(a + b + 0.3) / len(x)  # Any function that changes sign with the order.
        if abs(lean) > 1e-12:
            return (x, y) if lean > 0 else (y, x)
    return x, y


# Reading few values as labels loses nothing while at most this share of the draws lack k others with their labels.
MOST_STRAYS = 0.005
FALSE_ALARM = 1e-3
# How many columns of the other variables, and how many draws, are searched for a sign that whole numbers are codes.
MOST_COVARIATES = 16
ROWS_TESTED = 16_384


def declared(categorical: str | Collection[str] | None, names: Collection[str]) -> set[str]:
    """The variables that `categorical` names."""
    chosen = [] if categorical is None else categorical if isinstance(categorical, Collection) else [categorical]
    chosen = [chosen] if isinstance(chosen, str) else list(chosen)
    if not all(isinstance(name, str) and name in names for name in chosen):
        raise InputError(
            f"categorical is {categorical!r}, but it must name variables of this call: {', '.join(map(repr, names))}, "
            "or a list of them. To mark single columns, pass a DataFrame and give them the dtype 'category'."
        )
    return set(chosen)


def few_values_as_labels(sides: Sequence[Variable], k: int) -> list[Variable]:
    """Return the variables with few-valued columns as labels, or unchanged if many draws would lack k neighbours."""
    x, *ys, given = moved = [_as_labels(side, side.distinct <= min(FEW_VALUES, len(side) / 2)) for side in sides]
    for y in ys:
        cells = joint_cells(x.cells, y.cells, given.cells)
        if cells is not None and np.mean(np.bincount(cells)[cells] <= k) > MOST_STRAYS:
            return list(sides)
    return moved


def codes_as_labels(sides: Sequence[Variable], names: Sequence[str]) -> tuple[list[Variable], tuple[Notice, ...]]:
    """Return the variables with integer columns that act as category codes marked as labels, and notes saying so."""
    x, *ys, given = sides
    decided, notes = [], {}
    for index, (side, name) in enumerate(zip(sides, names, strict=True)):
        doubtful = side.whole & (side.distinct > 2) & (side.distinct <= len(side) / 2)
        others = [*ys, given] if index == 0 else [x, *ys] if side is given else [x, given]
        codes = doubtful.copy()
        if doubtful.any():
            rows = slice(None, None, len(side) // ROWS_TESTED + 1)
            covariates = _covariates(others, rows)
            codes[doubtful] = [_looks_categorical(column, covariates) for column in side.numbers[rows].T[doubtful]]
        if codes.any():
            notes[name, True] = Notice("read_as_labels", name=name)
        if (doubtful & ~codes).any():
            notes[name, False] = Notice("read_as_quantities", name=name)
        decided.append(_as_labels(side, codes))
    return decided, tuple(notes.values())


def _as_labels(side: Variable, moved: Mask) -> Variable:
    return Variable(side.matrix, np.append(moved, np.ones(side.labels.shape[1], dtype=bool))) if moved.any() else side


def _covariates(others: Sequence[Variable], rows: slice) -> Floats:
    """Return normal scores of the first columns of `others`. A label is coded by the first row in which it occurs."""
    found = []
    for other in others[:MOST_COVARIATES]:
        found += list(other.numbers[rows].T)
        for labels in other.labels[rows].T:
            _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
            found.append(firsts[codes].astype(np.float64))
    return columns.normal_scores(np.column_stack(found[:MOST_COVARIATES]))


def _looks_categorical(column: Floats, covariates: Floats) -> bool:
    """Return whether the mean of some `covariates` column jumps between adjacent values of `column`, as for codes.

    This is a sign test on second differences, so that one special value, such as a frequent zero, does not decide it.
    """
    levels = labelled(column[:, None])
    counts = np.bincount(levels)
    if not 2 < len(counts) < len(column):
        return False
    within = columns.within_cells(covariates, levels)
    means = np.empty((len(counts), covariates.shape[1]))
    means[levels] = covariates - within
    variances = np.sum(within**2, axis=0) / (len(column) - len(counts))
    noise = np.outer(np.convolve(1 / counts, [1, 4, 1], "valid"), variances)
    bends, steps = np.diff(means, 2, axis=0) ** 2, np.diff(means, axis=0) ** 2
    # With many draws any curve bends by more than its noise, but by less than it moves.
    jumps = np.count_nonzero(bends > np.maximum(noise, (steps[1:] + steps[:-1]) / 4) + 1e-12, axis=0).max()
    return bool(bdtrc(jumps - 1, len(bends), 2 * ndtr(-1)) < FALSE_ALARM / covariates.shape[1])


# About this many repeated rows show how often they agree.
REPEATS_TESTED = 4096
# Fewer repeated values could all agree by luck.
LEAST_SUSPECTS = 5


def look_copied(x: Variable, y: Variable) -> bool:
    """Whether rows that agree in a seemingly continuous variable nearly always agree in the other, beyond chance."""
    size = len(x)
    for side, second in ((x, y), (y, x)):
        limit = max(FEW_VALUES, size / 10) if side.whole.all() else FEW_VALUES
        if np.all(side.distinct <= limit) or side.repeated.max() < LEAST_SUSPECTS:
            continue
        own, other = side.rows, second.rows
        counts = np.bincount(own)
        # A frequent value is an atom of the distribution, as in zero-inflated data.
        suspects = (counts > 1) & (counts <= max(size / FEW_VALUES, 5))
        if suspects.sum() < LEAST_SUSPECTS:
            continue
        rows = suspects[own]
        rows &= own % (1 + rows.sum() // REPEATS_TESTED) == 0
        by_chance = _agreeing_pairs(other) / (size * (size - 1))
        least = (0.9 + 0.1 * by_chance) * _agreeing_pairs(own[rows])
        if rows.any() and _agreeing_pairs(paired(own[rows], other[rows])) > least:
            return True
    return False


def share_values(x: Variable, y: Variable) -> bool:
    """Whether, in several draws, a column of x equals a column of y that has no ties, as when W is one of the examples.

    Between continuous variables with a joint density that never happens.
    """
    # Ranks and ids agree by chance.
    return bool(x.numbers.size) and any(
        np.count_nonzero(x.numbers == column[:, None], axis=0).max() >= 3
        for column in y.numbers.T[(y.distinct == len(y)) & ~y.whole]
    )


def _agreeing_pairs(labels: Labels) -> int:
    counts = np.bincount(labels)
    return int(counts @ (counts - 1))
