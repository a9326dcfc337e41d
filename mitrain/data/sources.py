"""Where examples come from: a table of rows, or a sampling function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import check_counts
from mitrain.data.tasks import has_labels, labels_of
from mitrain.errors import InputError, require
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.randomness import own_globals, seed_globals
from mitrain.rows import (
    Lazy,
    LoadedData,
    Positions,
    View,
    as_array,
    copied,
    evenly_spaced,
    fields_of,
    indexable,
    is_dataset,
    labelled,
    refuse_missing,
    row_count,
    storable,
    take,
)

# For data too large for memory: the rows read at a time, and the size of the preview used in checks.
_LAZY_ROWS = 32
# A user's function may run a network on all that it is given.
_ROWS_FOR_A_FUNCTION = 1024
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}


class Table:
    """Examples by position. With groups, an example is a group: it is taken whole, and its loss is its rows' mean."""

    def __init__(self, data: Any, groups: Any = None) -> None:
        self.reading = _read(data)
        self.data = self.reading.data
        self.lazy = isinstance(self.data, Lazy)
        self.n_rows = row_count(self.data)
        self.groups = None if groups is None else _Groups(groups, self.n_rows)
        self.size = self.n_rows if self.groups is None else len(self.groups.names)

    def rows_of(self, examples: Positions) -> Positions:
        if self.groups is None:
            return examples
        sizes = self.groups.sizes[examples]
        offsets = np.repeat(self.groups.starts[examples] - (np.cumsum(sizes) - sizes), sizes)
        return np.asarray(self.groups.order[offsets + np.arange(sizes.sum())])

    def take(self, examples: Positions) -> Any:
        return take(self.data, self.rows_of(examples))

    @cached_property
    def pair(self) -> Any:
        """The data, as (inputs, labels) if it has labels. Of lazy data, only a few rows from all over it."""
        return labelled(indexable(evenly_spaced(self.data, _LAZY_ROWS)) if self.lazy else self.data)

    def rows_at_once(self, fit: Any) -> int | None:
        """How many rows a loss may be given; None for all. Models of scikit-learn's and ours take any number."""
        stated = getattr(fit, "eval_batch_size", None)
        check_counts(eval_batch_size=stated)
        takes_all = hasattr(fit, "fit_many") or hasattr(fit, "estimator")
        return stated or (_LAZY_ROWS if self.lazy else None if takes_all else _ROWS_FOR_A_FUNCTION)

    def warnings(self, fit: Any) -> tuple[Notice, ...]:
        once = self.reading.augments and not getattr(fit, "takes_datasets", False)
        return (*self.reading.warnings, Notice("augmented_once")) if once else self.reading.warnings

    def select(self, shape: tuple[int, ...], rng: np.random.Generator, *, distinct: bool) -> Examples:
        drawn = rng.choice(self.size, size=shape, replace=False) if distinct else rng.integers(self.size, size=shape)
        return Examples(self, drawn)

    @property
    def row_weights(self) -> Floats:
        """Each row's share of the population, in which every example counts alike."""
        weights = np.ones(self.n_rows) if self.groups is None else 1 / self.groups.sizes[self.groups.codes]
        return weights / self.size

    @property
    def index(self) -> NDArray[Any]:
        """What the user calls each example."""
        if self.groups is not None:
            return self.groups.names
        parts = self.data if isinstance(self.data, tuple) else (self.data,)
        return next((storable(part.index) for part in parts if hasattr(part, "iloc")), np.arange(self.size))

    @property
    def labels(self) -> NDArray[Any] | None:
        """One label per example, where there is such a thing."""
        if self.lazy or (labels := labels_of(self.pair)).shape[1] != 1:
            return None
        if self.groups is None:
            return labels[:, 0].copy()
        first = labels[self.groups.order[self.groups.starts], 0]
        return first if np.array_equal(first[self.groups.codes], labels[:, 0]) else None

    def __str__(self) -> str:
        name = getattr(self.data[1], "name", None) if has_labels(self.data) else None
        groups, target = f" in {self.size:,} groups" if self.groups else "", f", target {name!r}" if name else ""
        return f"a table of {self.n_rows:,} rows{groups}{target}"


class _WholeGroups(tuple[Any, ...]):
    """(X, y) of consecutive groups, for a loss that compares the rows of a group."""

    group_sizes: Positions


class Examples(NamedTuple):
    """Some examples of a table, in an array of any shape."""

    table: Table
    positions: Positions

    @property
    def rows(self) -> Positions:
        return self.table.rows_of(self.positions.reshape(-1))

    def sample(self) -> Any:
        """Their rows, in the user's own containers."""
        return take(self.table.data, self.rows)

    def blocks(self, size: int | None, *, view: bool = False) -> Iterator[Any]:
        """`sample` in pieces of at most `size` rows. A group is cut only if it is larger than that.

        With `view`, the inputs of a labelled table in memory are not copied, but come as a `View`.
        """
        table, examples, groups = self.table, self.positions.reshape(-1), self.table.groups
        view = view and not table.lazy and isinstance(table.pair, tuple) and len(table.pair) == 2
        rows, start = table.rows_of(examples), 0
        ends = np.zeros(0, np.int64) if groups is None else np.cumsum(groups.sizes[examples])
        while start < len(rows):
            limit = start + (size or len(rows))
            within = ends[(start < ends) & (ends <= limit)]
            stop = int(within[-1]) if len(within) else limit
            own = rows[start:stop]
            block = (View(table, table.pair[0], own), take(table.pair[1], own)) if view else take(table.data, own)
            if type(block) is tuple and len(within) and (not start or start in ends):
                block = _WholeGroups(block)
                block.group_sizes = np.diff(within, prepend=start)
            yield block
            start = stop

    def for_training(self, fit: Any, seed: int) -> Any:
        """Return the training sample, augmented if the data is. A learner that takes datasets gets a lazy one."""
        reading, rows, takes_datasets = self.table.reading, self.rows, getattr(fit, "takes_datasets", False)
        if reading.live is None:
            ours = takes_datasets and type(fit).__module__.startswith("mitrain.learners.")
            return View(self.table, self.table.data, rows) if ours else self.sample()
        from mitrain.data.datasets import Sample

        sample = Sample(reading, rows)
        return sample if takes_datasets else sample.drawn(seed)

    def means(self, of_rows: NDArray[Any]) -> NDArray[Any]:
        """One value for each example, from one for each row of `sample`."""
        groups = self.table.groups
        return of_rows if groups is None else group_means(of_rows, groups.sizes[self.positions.reshape(-1)])

    @property
    def is_whole_table(self) -> bool:
        return self.positions.size == self.table.size and np.array_equal(self.positions, np.arange(self.table.size))


@dataclass(frozen=True)
class Sampler:
    """A function `draw(size, rng)` that returns i.i.d. examples."""

    function: Callable[[int, np.random.Generator], Any]

    def draw(self, size: int, rng: np.random.Generator) -> Table:
        seed_globals(int(rng.integers(2**32)))
        # The function may fill the same arrays again for its next draw.
        table = Table(copied(self.function(size, rng), objects=False))
        if table.size != size:
            raise InputError(f"draw({size}, rng) returned {table.size} rows. It must return the {size} asked for.")
        return table

    def select(self, shape: tuple[int, ...], rng: np.random.Generator, *, distinct: bool) -> Examples:
        return Examples(self.draw(math.prod(shape), rng), np.arange(math.prod(shape)).reshape(shape))

    def preview(self, size: int) -> Table:
        """A fixed draw, to learn the form of the data before any run."""
        with own_globals():
            return self.draw(size, np.random.default_rng(0))

    def __str__(self) -> str:
        return f"draws from {getattr(self.function, '__name__', type(self.function).__name__)}"


Source = Table | Sampler


def group_means(of_rows: NDArray[Any], sizes: Positions) -> Floats:
    """The mean over each stretch of consecutive rows."""
    means: Floats = (np.add.reduceat(of_rows, np.cumsum(sizes) - sizes, dtype=float).T / sizes).T
    # Rounding in the sum must not carry a mean outside the loss's range.
    return means.clip(np.nanmin(of_rows), np.nanmax(of_rows))


def as_source(data: Any, groups: Any) -> Source:
    if isinstance(data, list) and len(data) == 2 and all(getattr(part, "ndim", 0) for part in data):
        raise InputError("The data is a list of two arrays, which would be two rows. Pass them as a tuple: (X, y).")
    if not callable(data):
        return Table(data, groups)
    if groups is not None:
        raise InputError(
            "groups was given with a sampling function, whose rows are independent. Pass a table with groups, or let "
            "each row of the draw hold a whole group."
        )
    return Sampler(data)


def refuse_lazy_frames(data: Any) -> None:
    """Refuse the frames of Dask, Polars and Spark that are computed on demand."""
    for kind in map(type, fields_of(data)):
        if hasattr(kind, "divisions") or (hasattr(kind, "collect") and hasattr(kind, "columns")):
            raise InputError(Notice("lazy_frame", kind=kind.__name__))


def _read(data: Any) -> LoadedData:
    refuse_lazy_frames(data)
    fields = data if isinstance(data, Mapping) else {}
    if ("train" in fields and set(fields) <= _SPLITS) or any(map(is_dataset, fields.values())):
        raise InputError(Notice("dict_of_splits", names=", ".join(map(str, data))))
    if not is_dataset(data):
        return LoadedData(indexable(data))
    require("torch", extra="torch", needed_for="Reading a dataset")
    from mitrain.data.datasets import read

    return read(data)


class _Groups:
    """`codes` has each row's place in `names`. `order` lists the rows group by group, and `starts` points into it."""

    def __init__(self, groups: Any, n_rows: int) -> None:
        if isinstance(groups, str):
            raise InputError(f"groups is the text {groups!r}. It needs one name per row, such as frame[{groups!r}].")
        if (shape := as_array(groups).shape) != (n_rows,):
            raise InputError(f"groups has shape {shape}, but the data has {n_rows} rows. Give one group name per row.")
        refuse_missing(groups, "groups")
        self.names, self.codes, self.sizes = np.unique(storable(groups), return_inverse=True, return_counts=True)
        self.order, self.starts = np.argsort(self.codes, kind="stable"), np.cumsum(self.sizes) - self.sizes
