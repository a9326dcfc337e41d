"""Signs that a table's rows are not independent draws. A held-out row then has relatives in training."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mitrain.data.copies import UNREADABLE, columns_of, comparable, counted_once, parts_of, row_bytes
from mitrain.data.sources import Sampler, Table
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.randomness import own_globals
from mitrain.rows import Positions, as_array, as_numbers, take
from mitrain.runs.identity import condensed

# Enough to see an order, and to keep the check's cost below that of one training.
_MOST_ROWS, _MOST_COLUMNS = 5000, 64
# Neighbours must share half their variance, as mere drift seldom makes them, and by more than chance in any column.
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.5, 4.5
# In a sorted table, rows this far apart are as alike as neighbours. In a time series they are not.
_NEARBY = 10


def ordered_rows(table: Table) -> tuple[Notice, ...]:
    """A warning if consecutive examples are alike, by more than sorting the table would make them."""
    firsts = np.arange(table.size) if table.groups is None else np.sort(table.groups.order[table.groups.starts])
    if len(firsts) < 3 * _NEARBY:
        return ()
    columns = [_ranks(column) for column in _numeric_columns(take(table.data, firsts[:_MOST_ROWS]))]
    keys = [column for column in columns if _is_sort_key(column)]
    others = [column for column in columns if not any(column is key for key in keys)]
    found = [_serial_correlation(column, _stretches(keys) if keys else None) for column in others]
    if (most := max(found, default=0.0)) < max(_LEAST_CORRELATION, _STANDARD_ERRORS / math.sqrt(len(firsts))):
        return ()
    return (Notice("serial_rows", most=most),)


def certified_rows(inputs: Any, labels: Any) -> tuple[Positions, tuple[Notice, ...]]:
    """Return the rows that a certificate may count, and warnings if they do not look independent."""
    kept, repeats = counted_once(inputs, labels)
    # Copies often stand next to their originals, and would look like a series.
    serial = ordered_rows(Table(take(Table((inputs, labels)).data, kept[:_MOST_ROWS])))
    return kept, (*repeats, *(Notice("serial_certified_rows", most=each.fields["most"]) for each in serial))


def holds_rows(value: Any, inputs: Any) -> bool:
    """Return whether `value` shares more rows with `inputs` than chance explains, given how often `inputs` repeat."""
    with suppress(Exception):
        value = value.get_features() if type(value).__name__ == "Pool" else value  # CatBoost's
        if not (hasattr(value, "shape") or isinstance(value, list)) or _row_shape(value) != _row_shape(inputs):
            return False
        theirs, ours = _row_hashes(value), _row_hashes(inputs)
        counts = Counter(ours)
        chance = sum(count for count in counts.values() if count > 1) / len(ours)
        variance = max(chance, 1 / len(ours)) * (1 - chance) * (1 / len(theirs) + 2 / len(ours))
        share = sum(row in counts for row in theirs) / len(theirs)
        return theirs == ours or share > chance + _STANDARD_ERRORS * math.sqrt(variance)
    return False


def _row_shape(part: Any) -> tuple[int, ...]:
    return np.shape(part[0]) if isinstance(part, list) else tuple(part.shape[1:])


def _row_hashes(part: Any) -> list[int]:
    """Numbers are compared in single precision, in which boosters and networks take them."""
    if not _row_shape(part) and isinstance(next(iter(part)), str):
        return [hash(str(text)) for text in part]
    with suppress(TypeError, ValueError):
        part = (part if sparse.issparse(part) else as_array(part)).astype(np.float32)
    return [hash(row) for row in row_bytes(part)]


def _numeric_columns(data: Any) -> Iterator[NDArray[Any]]:
    """Yield the non-constant columns as numbers. Text is coded in sorted order, since it may be the sort key."""
    for part in parts_of(data):
        try:
            varying = (column for column in columns_of(part) if (column != column[0]).any())
            for column in islice(varying, _MOST_COLUMNS):
                yield _as_floats(column)
        except UNREADABLE:
            continue


def _as_floats(column: NDArray[Any]) -> NDArray[Any]:
    try:
        return column.astype(float)
    except (TypeError, ValueError):
        return np.unique(comparable(column), return_inverse=True)[1]


def _ranks(column: NDArray[Any]) -> Floats:
    _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[codes])


def _is_sort_key(ranks: Floats) -> bool:
    """Return whether a column looks like a sort key: monotone but for a few restarts, or seldom changing."""
    steps = np.diff(ranks)
    turns = min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0))
    return bool(turns <= math.sqrt(len(ranks)) / 2 and _serial_correlation(ranks, None) > 0.5)


def _stretches(keys: list[Floats]) -> NDArray[np.int64]:
    """Return a block number for each row. A new block starts where a slow sort key, such as the class, changes."""
    moves = [np.diff(key, prepend=key[0]) != 0 for key in keys]
    seldom = [each for each in moves if each.sum() < len(each) / (2 * _NEARBY)]
    return np.cumsum(np.any([np.zeros_like(moves[0]), *seldom], axis=0))


def _serial_correlation(ranks: Floats, stretches: NDArray[np.int64] | None) -> float:
    """Return 1 − a/b. a is the mean squared rank difference of neighbours, and b that of random pairs of rows
    or, in a sorted table, of rows `_NEARBY` apart.

    A column that is nearly constant has too few steps to tell, and counts as 0.
    """

    def squares(lag: int) -> float:
        steps = ranks[lag:] - ranks[:-lag]
        within = steps if stretches is None else steps[stretches[lag:] == stretches[:-lag]]
        return float(within @ within) / max(len(within), 1)

    apart = 2 * float(ranks.var()) if stretches is None else squares(_NEARBY)
    return 1 - squares(1) / apart if apart and np.count_nonzero(ranks != np.median(ranks)) >= _NEARBY else 0.0


def misaligned(data: Any) -> tuple[Notice, ...]:
    """A warning if one pandas part was shuffled or sorted without the others."""
    indexes = [part.index for part in (data if isinstance(data, tuple) else ()) if hasattr(part, "iloc")]
    if any(not index.equals(indexes[0]) and index.isin(indexes[0]).all() for index in indexes[1:]):
        return (Notice("reordered_index"),)
    return ()


# Two draws from one law are refused with at most this chance. Wider data is not compared.
_FALSE_ALARM, _MOST_COMPARED = 1e-9, 1000


def check_fresh_draws(sampler: Sampler, first: Table) -> None:
    """Refuse a sampler with a fixed seed, which gives every run one sample, and one whose law changes between calls."""
    with own_globals():
        second = sampler.draw(first.size, np.random.default_rng(1))
    if condensed(first.data) == condensed(second.data) != condensed(take(first.data, np.zeros(first.size, np.int64))):
        raise InputError(
            "The sampling function returned the same rows for two different generators, so every run would train on "
            "one sample. Draw from the rng that it is given, or pass its rows as a table."
        )
    if not first.lazy and _laws_differ(first.data, second.data):
        raise InputError(
            "Two calls of the sampling function gave rows from clearly different distributions, so runs would be "
            "trained on one and tested on another. make_classification and its relatives draw a new distribution on "
            "each call, and a random walk drifts. Draw independent rows from one distribution, or audit a table."
        )


def _laws_differ(first: Any, second: Any) -> bool:
    """A Kolmogorov-Smirnov test of each column, and of its product with the last, which holds any labels."""
    one, other = (as_numbers(data, most_columns=_MOST_COMPARED) for data in (first, second))
    if one is None or other is None or one.shape != other.shape:
        return False
    with np.errstate(over="ignore"):
        one, other = (np.sort(np.hstack([rows, rows * rows[:, -1:]]), axis=0).T for rows in (one, other))
    # The samples' distribution functions are more than k/n apart if one's i-th value lies above the other's (i + k)-th.
    # That has chance at most 2 exp(−k²/n), by the two-sample Dvoretzky-Kiefer-Wolfowitz inequality.
    columns, rows = one.shape
    k = math.ceil(math.sqrt(rows * math.log(2 * columns / _FALSE_ALARM)))
    return bool((one[:, :-k] > other[:, k:]).any() or (other[:, :-k] > one[:, k:]).any())
