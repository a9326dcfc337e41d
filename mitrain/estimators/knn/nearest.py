"""Mutual information from nearest neighbours: the estimator of Kraskov, Stögbauer and Grassberger (KSG)."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mitrain.arguments import check_confidence, whole
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.columns import as_typed, as_typed_variables, labelled, paired
from mitrain.estimators.counting import CONSTANT, from_tables, seen_once, under_entropy
from mitrain.estimators.dependence import allow_for_order
from mitrain.estimators.knn import variables
from mitrain.estimators.knn.variables import Variable
from mitrain.notices import Notice

# Counting takes over when at most these shares of the draws are alone in their value, their pair (x, y) or their triple
# (x, y, given). They lie well inside the shares at which `discrete` says `lower`.
MOST_SINGLE_VALUES, MOST_SINGLE_PAIRS, MOST_SINGLE_TRIPLES = 0.05, 0.2, 0.01


def ksg(
    x: ArrayLike,
    y: ArrayLike,
    *,
    given: ArrayLike | None = None,
    categorical: str | Collection[str] | None = None,
    k: int = 3,
    adapt: bool = True,
    confidence: float | None = 0.95,
) -> Estimate:
    """The mutual information I(x; y), or I(x; y | given), in nats.

    Args:
        x, y, given: One row per independent draw; the columns of a row form one vector. Columns may be continuous,
            discrete or a mixture. Text, Booleans and pandas categories are labels. Scale, the names of labels, the
            order of the rows and the order of x and y do not change the value.
        categorical: "x", "y", "given" or several of them: variables whose numbers are all codes for labels.
        k: Neighbours per draw. More give less noise and see less detail.
        adapt: Transform columns that are not normal, take out linear dependence and the condition's trend, and
            summarize wide variables. False gives the textbook estimator, on columns of unit variance.
        confidence: The interval's level, or None for no interval.

    Returns:
        An `estimate`, signed; or `lower`, with a warning, where the draws cannot resolve all the information.
    """
    _check_options(k, confidence)
    named = {"x": x, "y": y} if given is None else {"x": x, "y": y, "given": given}
    matrices, masks = as_typed_variables(named, variables.declared(categorical, named))
    _check_size(len(matrices[0]), k, "rows")

    def on(rows: slice) -> Estimate:
        sides = [Variable(matrix[rows], mask) for matrix, mask in zip(matrices, masks, strict=True)]
        if given is None:
            sides.append(Variable(matrices[0][rows, :0]))
        if not (sides[0].width and sides[1].width):
            return CONSTANT
        return replace(_estimate(sides, ["x", "y", "given"], int(k), adapt, confidence), per_example=None)

    return _on_all_rows(on, *matrices)


def ksg_per_sample(
    w: ArrayLike,
    z: ArrayLike,
    *,
    categorical: str | Collection[str] | None = None,
    k: int | None = None,
    adapt: bool = True,
    confidence: float | None = 0.95,
) -> Estimate:
    """The mean over i of I(W; Z_i), in nats, from independent runs of a learner.

    Args:
        w: Each run's output, (runs,) or (runs, p).
        z: Each run's training examples, (runs, n) or (runs, n, d).
        categorical: "w", "z" or both, as in `ksg`.
        k: Neighbours per run. The default grows with n, as each example's share of the information falls, from 3 to 30
            as far as the runs allow.
        adapt, confidence: As in `ksg`.

    Returns:
        The mean of the signed estimates, which are in `per_example`. Its interval allows for their sharing W.
    """
    _check_options(3 if k is None else k, confidence)
    labels = variables.declared(categorical, ("w", "z"))
    ((outputs,), (output_mask,)), (samples, masks) = as_typed_variables({"w": w}, labels), as_typed(z, "z")
    if samples.ndim not in (2, 3) or len(samples) != len(outputs):
        raise InputError(
            f"z has shape {samples.shape} and w has {len(outputs)} rows. z must be (runs, n) or (runs, n, d), "
            "its row r being the sample that gave row r of w."
        )
    _check_size(len(outputs), k or 3, "runs")
    columns, masks = np.atleast_3d(samples).transpose(1, 2, 0).copy(), masks.reshape(len(masks), -1) | ("z" in labels)

    def on(rows: slice) -> Estimate:
        output = Variable(outputs[rows], output_mask)
        examples = [Variable(example.T[rows], mask) for example, mask in zip(columns, masks, strict=True)]
        active = [index for index, example in enumerate(examples) if example.width]
        terms = np.zeros(len(examples))
        if not (output.width and active):
            return replace(CONSTANT, per_example=terms)
        width = output.width + max(example.width for example in examples)
        neighbours = int(k or usual_k(len(output), width, min(len(examples), 30)))
        sides = [output, *(examples[index] for index in active), Variable(outputs[rows, :0])]
        mean = _estimate(sides, ["w", *"z" * len(active), ""], neighbours, adapt, confidence)
        terms[active], share = mean.per_example, len(active) / len(examples)
        return replace(mean, value=terms.mean(), low=share * mean.low, high=share * mean.high, per_example=terms)

    return _on_all_rows(on, outputs, samples.reshape(len(samples), -1))


def usual_k(runs: int, columns: int, most: int) -> int:
    """As many neighbours, from 3 to `most`, as the runs allow in so many columns."""
    return int(max(3, min(most, runs // (4 * 2 ** min(columns, 6)))))


def _on_all_rows(on: Callable[[slice], Estimate], *matrices: Floats) -> Estimate:
    from mitrain.estimators.knn.balls import threads_for_searches

    with threads_for_searches():
        return allow_for_order(on(slice(None)), on, *matrices)


def _check_options(k: int, confidence: float | None) -> None:
    whole("k", k)
    if confidence is not None:
        check_confidence(confidence)


def _check_size(size: int, k: int, unit: str) -> None:
    if size <= k:
        raise InputError(
            f"There are {size} {unit}, but k = {k} needs at least {k + 1}, since each must have {k} neighbours. "
            f"Use more {unit} (a useful estimate takes hundreds) or a smaller k."
        )


def _estimate(sides: Sequence[Variable], names: list[str], k: int, adapt: bool, confidence: float | None) -> Estimate:
    """For x, some ys and a condition of any width: the mean of I(x; y | given), with its terms in `per_example`."""
    from mitrain.estimators.knn.wide import as_lower, by_neighbours

    size = len(sides[0])
    _check_size(size, k, "distinct rows")
    repeats = all(side.repeated.all() for side in sides)
    if repeats and variables.look_copied(sides[0], sides[1]):
        fresh = np.unique(labelled(np.hstack([side.matrix for side in sides])), return_index=True)[1]
        if len(fresh) < 0.99 * size:
            warning = Notice("duplicate_draws", copies=size - len(fresh), size=size, distinct=len(fresh))
            found = _estimate([side.subset(fresh) for side in sides], names, k, adapt, confidence)
            # A condition can make a value too large, so there the kind stays as it was found.
            return replace(as_lower(found, warning), kind=found.kind if sides[-1].width else "lower")
    notes: tuple[Notice, ...] = ()
    if not (counted := repeats and _fill_tables(sides)):
        sides, notes = variables.codes_as_labels(variables.few_values_as_labels(sides, k), names)
    if counted or not any(side.numbers.size for side in sides):
        x, *ys, given = sides
        found = from_tables(x.rows, [y.rows for y in ys], confidence, given=given.rows)
    else:
        if len(sides) == 3:
            sides = [*variables.canonical_sides(*sides[:2]), sides[2]]
        x, *ys, given = variables.in_canonical_order(sides)
        found = by_neighbours(x, ys, given, k, adapt, confidence)
        if any(side.labels.size for side in sides):
            first, *rest = (None if side.numbers.size else side.cells for side in (x, *ys))
            found = under_entropy(found, first, rest, confidence)
            found = replace(found, method=f"{found.method}, discrete columns as labels")
    return replace(found, warnings=(*found.warnings, *notes))


def _fill_tables(sides: Sequence[Variable]) -> bool:
    """Return whether values repeat often enough to use a contingency table in place of a neighbour search."""
    x, *ys, given = sides
    if given.width:
        return seen_once(paired(paired(x.rows, ys[0].rows), given.rows)) <= MOST_SINGLE_TRIPLES
    repeat = all(seen_once(side.rows) <= MOST_SINGLE_VALUES for side in (x, *ys))
    return repeat and all(seen_once(paired(x.rows, y.rows)) <= MOST_SINGLE_PAIRS for y in ys)
