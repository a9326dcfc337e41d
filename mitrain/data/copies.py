"""Finds the rows of a table that belong together, as copies do, and makes groups of them."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import gammainc

from mitrain.data.sources import Source, Table, as_source
from mitrain.errors import listed
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.rows import Positions, as_array, fields_of

# Below this share of duplicate rows, the bias in the gap is smaller than the gap's confidence interval.
_COPIED_SHARE = 0.01
_FALSE_ALARM, _MANY = 1e-4, 10
# Rows that vary in more columns than this, a one-hot block counting as one, do not repeat by chance.
_MOST_COLUMNS = 500
# An audit looks for copies when it chooses groups, and again in its checks.
_ROW_CODES: WeakKeyDictionary[Table, Positions] = WeakKeyDictionary()
UNREADABLE = (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError)


class Relatives(NamedTuple):
    """Groups that the table itself shows: for each row the first row of its group, and the evidence."""

    firsts: Positions
    notice: Notice


def with_groups(data: Any, groups: Any, n: Any, *, begun_apart: bool = False) -> tuple[Source, Any, Any, list[Notice]]:
    """Return the source, its groups, n in its examples, and warnings. `groups` None finds them, and False has none."""
    source = as_source(data, None if groups is False or isinstance(groups, Relatives) else groups)
    if groups is False or not isinstance(source, Table):
        return source, None, n, []
    if source.groups is not None:
        return source, groups, n, _respelt(source.groups.names)
    if (found := groups or relatives(source)) is None or begun_apart:
        return source, None, n, [Notice("store_begun_ungrouped")] if found else []
    names = source.index[found.firsts] if len(set(source.index.tolist())) == source.size else found.firsts
    table = Table(data, names)
    # The caller counted rows, so a training set gets as many groups as hold that many rows on average.
    if isinstance(n, Integral) and int(n) > 1:
        n = max(int(n) * table.size // table.n_rows, 1)
    return table, names, n, [found.notice]


def relatives(table: Table, ids: Positions | None = None) -> Relatives | None:
    """Join the rows that are copies beyond chance, and those with one id. An id is a number below that of the rows."""
    rows, codes, code = table.n_rows, _copies(table), "copies_grouped"
    if ids is not None and 1 < len(np.unique(ids)) <= (1 - _COPIED_SHARE) * rows:
        ends = np.arange(rows) if codes is None else codes, ids + rows
        links = sparse.coo_array((np.ones(rows), ends), (2 * rows, 2 * rows))
        codes, code = connected_components(links)[1][ids + rows], "ids_grouped"
    if codes is None:
        return None
    _, firsts, codes = np.unique(codes, return_index=True, return_inverse=True)
    return Relatives(firsts[codes], Notice(code, copies=rows - len(firsts), rows=rows, groups=len(firsts)))


def copied_rows(table: Table) -> tuple[Notice, ...]:
    """A warning if copies beyond chance lie in different examples."""
    codes = _copies(table)
    return () if codes is None else (Notice("duplicate_rows", copies=_repeats(table, codes), rows=table.n_rows),)


def counted_once(inputs: Any, labels: Any) -> tuple[Positions, tuple[Notice, ...]]:
    """Return the rows that a certificate may count, which are all but the copies, and a warning if inputs repeat."""
    table = Table((inputs, labels))
    if found := relatives(table):
        kept = np.unique(found.firsts)
        return kept, (Notice("copies_counted_once", rows=table.size, distinct=len(kept)),)
    # Copies of rows that repeat by chance too cannot be told from those.
    share = 1 - len(np.unique(_equal_rows(table.data[0], table))) / table.size
    return np.arange(table.size), (Notice("repeated_test_rows", share=share),) * (share > 0.05)


def _equal_rows(data: Any, table: Table) -> Positions:
    """Return a number for each row, equal for equal rows. Rows that cannot be compared, or not at once, all differ."""
    with suppress(*UNREADABLE):
        if not table.lazy and (parts := parts_of(data)):
            return np.unique([hash(row) for row in zip(*map(row_bytes, parts), strict=True)], return_inverse=True)[1]
    return np.arange(table.n_rows)


def _copies(table: Table) -> Positions | None:
    """Return a number for each row, equal for copies, if examples share far more rows than chance explains."""
    if table not in _ROW_CODES:
        _ROW_CODES[table] = _equal_rows(table.data, table)
    codes, least = _ROW_CODES[table], max(_COPIED_SHARE * table.n_rows, 1)
    if codes.max(initial=0) + 1 > table.n_rows - least or _repeats(table, codes) < least:
        return None
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    columns = (column[firsts] for part in parts_of(table.data) for column in columns_of(part))
    expected = _chance_twins(_one_hot_joined(columns), counts)
    # A row this common by chance is a part of the population, as a blank one may be, and keeps its weight.
    rare = expected <= np.sqrt(len(codes))
    seen, chance = counts @ (rare & (counts > 1)), counts @ (rare * np.minimum(expected, 1))
    codes = np.where(rare[codes], firsts[codes], np.arange(len(codes)))
    # Twins come in pairs, whose number by chance is nearly Poisson.
    beyond = seen > 2 * chance and gammainc(seen / 2, chance / 2) < _FALSE_ALARM
    return codes if beyond and _repeats(table, codes) >= least else None


def _repeats(table: Table, codes: Positions) -> int:
    """Count the rows that repeat one of another example."""
    owners = np.repeat(np.arange(table.size), table.groups.sizes if table.groups else 1)
    return len(np.unique(owners * table.n_rows + codes[table.rows_of(np.arange(table.size))])) - len(np.unique(codes))


def _one_hot_joined(columns: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Yield the columns, with each stretch of indicators that are never 1 together as one column of categories."""
    blocks: list[NDArray[Any]] = []
    for place, column in enumerate(columns, start=1):
        if column.dtype.kind not in "biuf" or not np.array_equal(column, ones := column == 1):
            yield from (*blocks, column)
            blocks = []
        elif blocks and not blocks[0][ones].any():
            blocks[0][ones] = place
        else:
            yield from blocks
            blocks = [place * ones]
    yield from blocks


def _chance_twins(columns: Iterator[NDArray[Any]], counts: Positions) -> Floats:
    """Return how many equal rows each distinct row has by chance, at most. docs/pitfalls.md derives it.

    Chance makes near misses too, and copying does not. If two rows agree in a column with chance c, a row has
    c/(1 − c) twins for each row that differs from it there alone, however the other columns depend on each other.
    """
    rng, keys, kept = np.random.default_rng(0), np.zeros(len(counts), np.int64), []
    agreement, cells, widest = 1.0, 1, 0
    for place, column in enumerate(columns):
        if place == _MOST_COLUMNS:
            return np.zeros(len(counts))
        values, codes = np.unique(comparable(column), return_inverse=True)
        term = rng.integers(2**62, size=len(values))[codes]
        # A column that earlier columns fix, as a name fixes its code, would hide every near miss.
        before, cells = cells, cells if cells == len(counts) else len(np.unique(keys + term))
        if len(values) == 1 or before == cells < len(counts):
            continue
        shares = np.bincount(codes, counts) / counts.sum()
        agree = 0.0 if _is_measured(values, len(counts)) else shares @ shares
        # Once a few categories tell all rows apart, later columns may be computed from them.
        widest = max(widest, len(values)) if before < len(counts) else widest
        keys, agreement = keys + term, agreement * (agree if before < len(counts) or 2 * widest > before else 1)
        kept.append((term, agree / max(agree, 1 - agree)))
    twins = np.zeros(len(counts))
    for term, odds in kept:
        others = np.unique(keys - term, return_inverse=True)[1]
        twins += odds * (np.bincount(others, counts)[others] - counts)
    return twins.clip(agreement * int(counts.sum()))


def _is_measured(values: NDArray[Any], distinct_rows: int) -> bool:
    """Whether a column tells nearly all distinct rows apart, by long texts or by finely and unevenly spaced numbers."""
    if len(values) < max(0.9 * distinct_rows, _MANY):
        return False
    if values.dtype.kind in "UO":
        return bool(np.mean([*map(len, values)]) >= _MANY)
    return values.dtype.kind == "f" and bool(np.diff(values).min() < np.median(np.diff(values)) / _MANY)


def _respelt(names: NDArray[Any]) -> list[Notice]:
    usual: dict[str, Any] = {}
    pairs = [(usual.setdefault("".join(str(name).casefold().split()), name), name) for name in names.tolist()]
    alike = [f"{first!r} and {name!r}" for first, name in pairs if first != name]
    return [Notice("groups_alike", pairs=listed(alike))] if alike else []


def parts_of(data: Any) -> list[Any]:
    """Take tuples, dicts of columns and lists of records apart, into arrays, frames and lists of single values."""
    if isinstance(data, list):
        rows = [tuple(row.items()) if isinstance(row, Mapping) else row for row in data]
        if all(isinstance(row, tuple | list) and len(row) == len(rows[0]) for row in rows):
            data = tuple(map(list, zip(*rows, strict=True)))
    return [x for field in fields_of(data) for x in parts_of(field)] if isinstance(data, tuple | Mapping) else [data]


def row_bytes(part: Any) -> Iterator[Any]:
    if sparse.issparse(part):
        rows = part.tocsr().sorted_indices()
        for start, end in zip(rows.indptr, rows.indptr[1:], strict=False):
            yield rows.indices[start:end].tobytes(), rows.data[start:end].tobytes()
    elif isinstance(part, list) or (part := as_array(part)).dtype.kind == "O":
        yield from map(_content, part if isinstance(part, list) else part.tolist())
    else:
        # A random linear hash of each row's words: two unequal rows collide with a chance of at most 2⁻³³.
        words = np.ascontiguousarray(part.reshape(len(part), -1)).view(f"u{np.gcd(4, part.itemsize)}")
        factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
        yield from np.einsum("ij,j", words, factors).tolist()


def _content(cell: Any) -> Any:
    if isinstance(cell, str | float | int):
        return repr(cell)
    if isinstance(cell, list | tuple):
        return tuple(map(_content, cell))
    # An object's repr may leave out what tells it from others.
    return pickle.dumps(cell) if (array := as_array(cell)).dtype.kind == "O" else array.tobytes()


def columns_of(part: Any) -> Iterator[NDArray[Any]]:
    if sparse.issparse(part):
        columns = part.tocsc()
        yield from (columns[:, [place]].toarray().ravel() for place in np.flatnonzero(np.diff(columns.indptr)))
    elif hasattr(part, "columns") and hasattr(part, "iloc"):
        yield from (as_array(column) for _, column in part.items())
    elif isinstance(part, list) and (isinstance(part[0], str) or len({*map(np.shape, part)}) > 1):
        yield np.fromiter(part, object)
    else:
        array = as_array(part)
        yield from array.reshape(len(array), -1).T


def comparable(column: NDArray[Any]) -> NDArray[Any]:
    """Turn objects into their texts. An array of strings would pad every cell to the longest."""
    return np.fromiter(map(str, column), object) if column.dtype.kind == "O" else column
