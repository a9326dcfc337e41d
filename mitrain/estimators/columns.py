"""Read what users pass as a variable, and describe its columns."""

import datetime
import functools
import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from scipy.special import ndtri

from mitrain.errors import InputError
from mitrain.estimate import Floats

Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


def as_typed(values: Any, name: str) -> tuple[Floats, Mask]:
    """A finite float64 array of any shape, and which columns hold labels by their type: text, Booleans or categories.

    Labels are numbered, and times become quantities.
    """
    if hasattr(values, "iloc") and values.ndim == 2 and values.size:
        numbers, masks = zip(*(as_typed(column, name) for _, column in values.items()), strict=True)
        return np.array(numbers).T, np.array(masks)
    if str(getattr(values, "dtype", "")) == "category":
        codes = np.asarray(getattr(values, "cat", values).codes)
        return as_typed(np.where(codes < 0, np.nan, codes), name)[0], np.array(True)
    if issparse(values):
        raise InputError(f"{name} is a sparse matrix, but the estimators need every entry. Pass {name}.toarray().")
    if np.ma.isMaskedArray(values) and np.ma.getmaskarray(values).any():
        raise InputError(f"{name} has masked entries, which carry no value. Drop those rows from every variable.")
    try:
        # An array of strings would pad every text to the longest.
        is_text = isinstance(values, list | tuple) and values and isinstance(values[0], str)
        array = np.asarray(values, dtype=object if is_text else None)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Give every draw the same number of values.") from error
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}, so it holds no draws. Pass an array with one row per draw.")
    is_label = np.full(array.shape[1:], array.dtype.kind == "b")
    if array.dtype.kind in "OUST":
        # Read again as objects, since numpy turns the numbers and NaNs of a mixed list into text.
        columns = np.asarray(values, dtype=object).reshape(len(array), -1).T
        array = np.column_stack([_from_objects(column, name) for column in columns]).reshape(array.shape)
        is_label = np.reshape([isinstance(column[0], str | bytes | bool) for column in columns], array.shape[1:])
    if array.dtype.kind in "Mm":
        array = _from_times(array)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} has dtype {array.dtype}. Convert it to real numbers or to text labels.")
    if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53:
        # Hashes and ids this large would merge as floats. Their ranks carry the same information.
        array = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    array = np.asarray(array, dtype=np.float64)
    if not np.isfinite(array).all():
        rows = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
        raise InputError(
            f"{name} has NaN or infinite values in {len(rows)} of {len(array)} rows, first in row {rows[0]}. "
            "They have no distance or frequency. Fix their cause, or drop those rows from every variable."
        )
    return array, is_label


def _from_objects(column: NDArray[Any], name: str) -> Floats:
    kinds = set(map(type, column))
    text = [issubclass(kind, str | bytes) for kind in kinds]
    try:
        if all(text):
            codes = {label: code for code, label in enumerate(sorted(set(column)))}
            return np.fromiter(map(codes.get, column), np.float64)
        if not any(text) and any(issubclass(kind, _TIMES) or kind.__name__ == "Period" for kind in kinds):
            return _from_times(_as_times(column))
        if not any(text):
            return column.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"A column of {name} holds {', '.join(sorted({kind.__name__ for kind in kinds}))}. Each column must be all "
        "times, all numbers or all text, with nothing missing. Convert it, or drop the incomplete rows from every "
        "variable."
    )


def _as_times(column: NDArray[Any]) -> NDArray[Any]:
    """Return dates, moments in any time zones, periods or durations as numpy's own times."""
    import pandas as pd

    index = pd.Index(column.tolist())
    if index.inferred_type.startswith("mixed"):
        raise TypeError("pandas would read the numbers among these times as times too.")
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    return np.asarray(index if index.dtype.kind == "m" else pd.to_datetime(index, utc=True).tz_localize(None))


def _from_times(times: NDArray[Any]) -> Floats:
    """Return the ticks since 1970, or since the earliest time if floats would merge those. A missing time is NaN."""
    ticks = times.astype(np.int64)
    if len(np.unique(ticks.astype(np.float64))) < len(np.unique(ticks)):
        ticks = (ticks - ticks.min()).astype(np.uint64)
    return np.where(np.isnat(times), np.nan, ticks)


def as_variables(**variables: ArrayLike) -> list[Floats]:
    """Matrices with one row per draw, the same number in each."""
    return as_typed_variables(variables)[0]


def as_typed_variables(variables: Mapping[str, Any], labels: Container[str] = ()) -> tuple[list[Floats], list[Mask]]:
    """`as_variables`, and the columns of each that hold labels: by their type, or all if it is in `labels`."""
    matrices, masks = [], []
    for name, values in variables.items():
        array, is_label = as_typed(values, name)
        if array.ndim > 2:
            raise InputError(
                f"{name} has shape {array.shape}, but a variable is (draws,) or (draws, columns). "
                f"Flatten each draw: {name}.reshape(len({name}), -1)."
            )
        matrices.append(array.reshape(len(array), -1))
        masks.append(is_label.reshape(-1) | (name in labels))
    if len({len(matrix) for matrix in matrices}) > 1:
        sizes = ", ".join(f"{name} has {len(matrix)}" for name, matrix in zip(variables, matrices, strict=True))
        raise InputError(f"The numbers of rows differ: {sizes}. Row i of every variable must come from the same draw.")
    return matrices, masks


def varying(matrix: Floats) -> Floats:
    """The columns that are not constant."""
    kept = (matrix != matrix[0]).any(axis=0)
    return matrix if kept.all() else matrix[:, kept]


def below_one(rows: Floats) -> Floats:
    """Return each row scaled into (−1, 1) by a power of two, which is exact and keeps squares from overflowing."""
    largest = np.maximum(rows.max(axis=1, keepdims=True), -rows.min(axis=1, keepdims=True))
    return np.asarray(rows * np.ldexp(1.0, -np.maximum(np.frexp(largest)[1], -1020)))


def standardized(matrix: Floats) -> Floats:
    """Varying columns at mean 0 and variance 1."""
    columns = below_one(np.ascontiguousarray(matrix.T))
    columns -= columns.mean(axis=1, keepdims=True)
    columns /= np.sqrt(np.mean(columns**2, axis=1, keepdims=True))
    return columns.T


def ascending(column: Floats) -> Labels:
    """The order that sorts a column: up to three times quicker than `argsort`, which is slow on ties."""
    bits, low = np.ascontiguousarray(column).view(np.int64), (1 << len(column).bit_length()) - 1
    # With all but their sign flipped, negative floats are in order as integers too. The last bits carry the row.
    order = bits >> 63
    order &= 2**63 - 1
    order ^= bits
    order &= ~low
    order |= np.arange(len(column))
    order.sort()
    order &= low
    nearly = column[order]
    return order[np.argsort(nearly, kind="stable")] if (nearly[1:] < nearly[:-1]).any() else order


def _groups(column: Floats) -> tuple[Labels, Labels]:
    """The order that sorts a column, and how many draws have each of its values."""
    order = ascending(column)
    ordered = column[order]
    return order, np.diff(np.flatnonzero(ordered[1:] != ordered[:-1]), prepend=-1, append=len(column) - 1)


def _codes(column: Floats) -> Labels:
    order, counts = _groups(column)
    codes = np.empty_like(order)
    codes[order] = np.repeat(np.arange(len(counts)), counts)
    return codes


def whitened(centred: Floats) -> Floats:
    """The uncorrelated columns of unit variance that are nearest to these."""
    spread, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return np.asarray(centred @ (axes / np.sqrt(np.maximum(spread, 1e-14)) @ axes.T))


def residuals(targets: Floats, regressors: Floats, cells: Labels | None = None) -> Floats:
    """Return the least-squares residuals of centred targets on centred regressors, with an intercept per cell."""
    targets, regressors = within_cells(targets, cells), within_cells(regressors, cells)
    if not regressors.size:
        return targets
    gram = regressors.T @ regressors
    gram.flat[:: len(gram) + 1] += 1e-13 * gram.trace() + 1e-100  # Regressors may repeat one another, or be zero.
    return np.asarray(targets - np.dot(regressors, np.linalg.solve(gram, regressors.T @ targets)))


def within_cells(matrix: Floats, cells: Labels | None) -> Floats:
    """Each column less its mean within each cell, if there are cells."""
    if cells is None:
        return matrix
    counts = np.maximum(np.bincount(cells), 1)
    means = np.array([np.bincount(cells, column) / counts for column in matrix.T]).reshape(-1, len(counts)).T
    return matrix - means[cells]


def independent(standard: Floats) -> Mask:
    """Which standardized columns are not linear combinations of earlier ones, to the precision of float32."""
    gram = standard.T @ standard / len(standard)
    kept = np.zeros(len(gram), dtype=bool)
    for column in range(len(gram)):
        if gram[column, column] > 1e-13:
            kept[column] = True
            gram[column:, column:] -= np.outer(gram[column:, column], gram[column, column:] / gram[column, column])
    return kept


def labelled(matrix: Floats) -> Labels:
    """One integer per row, from 0 up, equal where the rows are equal."""
    labels = _codes(matrix[:, 0])
    for column in matrix.T[1:]:
        if labels.max() == len(labels) - 1:
            break
        labels = paired(labels, _codes(column))
    return labels


def paired(first: Labels, second: Labels) -> Labels:
    """One label for each pair of labels that occurs."""
    pairs = first * (second.max() + 1) + second
    if pairs.max() > 4 * len(pairs):
        return _codes(pairs.astype(np.float64))
    return np.asarray((np.cumsum(np.bincount(pairs) > 0) - 1)[pairs])  # Counting is several times quicker than sorting.


@functools.lru_cache(maxsize=4)
def normal_quantiles(size: int) -> Floats:
    """Where the sorted values of a standard normal sample are expected (Blom), at variance 1."""
    quantiles: Floats = ndtri((np.arange(size) + 0.625) / (size + 0.25))
    quantiles /= quantiles.std()
    return quantiles


def by_rank(column: Floats, levels: Floats) -> Floats:
    """The j-th smallest value replaced by the j-th level. Tied values share their mean level."""
    (order, counts), replaced = _groups(column), np.empty(len(column))
    if len(counts) < len(column):
        levels = np.repeat(np.add.reduceat(levels, np.cumsum(counts) - counts) / counts, counts)
    replaced[order] = levels
    return replaced


def normal_scores(matrix: Floats) -> Floats:
    """Each column put through the increasing transform that makes it standard normal, as far as its ties allow."""
    scores = np.array([by_rank(column, normal_quantiles(len(matrix))) for column in matrix.T])
    return scores.reshape(matrix.shape[::-1]).T


def looks_normal(ordered: Floats) -> bool:
    """Whether sorted, standardized values follow the normal quantiles: Shapiro–Francia, ignoring slight departures."""
    size = len(ordered)
    if 1 - (ordered @ normal_quantiles(size) / size) ** 2 >= 0.005 + 15 / (size + 20):
        return False
    # In a few hundred draws that test misses a bounded variable, which its low kurtosis shows.
    return size > 1000 or bool(np.mean(np.square(ordered**2)) > 3 * math.exp(-0.08 - 4.7 / math.sqrt(size)))
