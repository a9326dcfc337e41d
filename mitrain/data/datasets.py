"""A torch dataset as a table: held in memory where it fits, and read anew for training where it augments."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset, default_collate

from mitrain.data.free_memory import free
from mitrain.errors import InputError
from mitrain.nn.tensors import RandomnessWatcher, leaves
from mitrain.notices import Notice
from mitrain.randomness import own_globals, seed_globals
from mitrain.rows import Lazy, LoadedData, Positions, as_array, copied, indexable

# Reading holds the items and their stack at once, and the samples of the runs need room too.
_MOST_HELD_SHARE = 1 / 4
# What a tensor takes besides its numbers, which is most of a small one.
_BYTES_PER_OBJECT = 300
# Rows that are read twice to see whether they change. A draw from a global generator shows in any one.
_PROBED_ROWS = 32
# Under noise, or a flip half of the time, two draws differ by at least as much as a draw and the plain example.
_MOST_SQUARED_DISTANCE_RATIO = 2.0


def read(dataset: Any) -> LoadedData:
    if type(dataset) is TensorDataset:
        return LoadedData(indexable(dataset.tensors if len(dataset.tensors) > 1 else dataset.tensors[0]))
    room = _MOST_HELD_SHARE * free()
    with own_globals(0):
        if isinstance(dataset, IterableDataset):
            return _read_stream(dataset, room)
        if not len(dataset):
            raise InputError("The dataset has no items. Check its path and any filter.")
        rows = _probed_rows(dataset)
        _refuse_overwriting(dataset, rows)
        fits = len(dataset) * np.mean([_size(dataset[int(row)]) for row in rows[::4]]) <= room
        if not _is_random(dataset, rows):
            if not fits:
                return LoadedData(Items(dataset), dataset)
            # An augmentation of a rare class may escape the probe.
            draws = RandomnessWatcher()
            data = as_columns([dataset[row] for row in range(len(dataset))])
            if not draws.made:
                return LoadedData(indexable(data))
        plain, note = _plain(dataset, rows)
        items = Items(dataset if plain is None else plain)
        data = indexable(items[np.arange(len(dataset))]) if fits else items
        unseeded = _content(Items(dataset)[rows]) != _content(Items(dataset)[rows])
    warnings = (Notice("dataset_own_generator"),) if unseeded else ()
    if plain is None:
        return LoadedData(data, dataset, augments=True, warnings=(note, *warnings))
    return LoadedData(data, dataset, augments=True, notes=(note,), warnings=warnings)


def _read_stream(stream: Iterable[Any], room: float) -> LoadedData:
    draws, items = RandomnessWatcher(), list[Any]()
    for item in stream:
        if (room := room - _size(item)) < 0:
            raise InputError(Notice("stream_too_large", count=len(items)))
        items.append(item)
    return LoadedData(indexable(as_columns(items)), warnings=(Notice("iterable_read_once"),) if draws.made else ())


def _size(item: Any) -> int:
    return sum(array.nbytes + _BYTES_PER_OBJECT for array in _arrays(item))


class Items(Lazy):
    """A dataset's rows, read when they are asked for. Each has its own seed, so that it is the same every time."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, positions: Positions) -> Any:
        items = []
        with own_globals():
            for row in positions.tolist():
                seed_globals(row % 2**32)
                items.append(self.dataset[row])
        return as_columns(items)


class Sample(Subset[Any]):
    """A run's training rows, for a learner that reads them at every step."""

    def __init__(self, reading: LoadedData, rows: Positions) -> None:
        super().__init__(reading.live, rows.tolist())
        self.augments = reading.augments

    def __getitem__(self, row: Any) -> Any:
        return copied(self.dataset[self.indices[row]])

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return [self[row] for row in rows]

    def drawn(self, seed: int) -> Any:
        """One draw of each row, for a learner that takes tensors."""
        # The run itself starts from `seed`, and must not repeat the augmentation's numbers.
        with own_globals(int(np.random.default_rng([seed, 1]).integers(2**32))):
            return as_columns([self[row] for row in range(len(self))])


def as_columns(items: Sequence[Any]) -> Any:
    """Items as a table. A field that does not stack, such as text or sequences of unequal length, stays a list."""
    if not isinstance(items[0], tuple | list) or (len(items[0]) > 2 and isinstance(items[0][0], Number)):
        return _column(items)
    parts = tuple(_column(values) for values in zip(*items, strict=True))
    return parts if len(parts) > 1 else parts[0]


def _column(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        return {name: _column([value[name] for value in values]) for name in first}
    of_numpy = isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
    numeric = of_numpy or isinstance(first, Tensor | Number)
    if numeric and len({tuple(getattr(value, "shape", ())) for value in values}) == 1:
        return default_collate(list(values))
    return list(values)


def _probed_rows(dataset: Any) -> Positions:
    return np.linspace(0, len(dataset) - 1, min(len(dataset), _PROBED_ROWS)).astype(np.int64)


def _plain(dataset: Any, rows: Positions) -> tuple[Any, Notice]:
    """The same rows without augmentation, or None, and what to tell the user."""
    if (plain := getattr(dataset, "plain", None)) is not None:
        if len(plain) != len(dataset) or _is_random(plain, rows):
            raise InputError("dataset.plain must hold the same rows in the same order, with nothing random about them.")
        return plain, Notice("plain_dataset_scored")
    if type(dataset) is Subset:
        plain, note = _plain(dataset.dataset, np.asarray(dataset.indices)[rows])
        return None if plain is None else Subset(plain, dataset.indices), note
    if type(dataset) is ConcatDataset:
        probes = [(part, _probed_rows(part)) for part in dataset.datasets]
        found = [_plain(part, own) if _is_random(part, own) else (part, None) for part, own in probes]
        if all(plain is not None for plain, _ in found) and (notes := [note for _, note in found if note]):
            return ConcatDataset([plain for plain, _ in found]), notes[0]
    plain = _without_random_transforms(dataset, rows)
    return plain, Notice("augmentation_frozen" if plain is None else "transform_left_out")


def _without_random_transforms(dataset: Any, rows: Positions) -> Any:
    """Return a copy without the random steps of `transform`, or None if its items do not resemble augmented ones."""
    if not callable(transform := getattr(dataset, "transform", None)):
        return None
    plain, kept = copy.copy(dataset), list[Any]()
    try:
        plain.transform = partial(reduce, lambda value, step: step(value), kept)
        for step in _steps(transform):
            kept.append(step)
            if _is_random(plain, rows):
                kept.pop()
        first, second, own = (
            np.concatenate([np.ravel(array) for row in rows.tolist() for array in _arrays(each[row])], dtype=float)
            for each in (dataset, dataset, plain)
        )
        alike = np.square(own - first).sum() <= _MOST_SQUARED_DISTANCE_RATIO * np.square(second - first).sum()
        forms = [[(array.shape, array.dtype) for array in _arrays(each[int(rows[0])])] for each in (dataset, plain)]
    except Exception:  # The steps that remain need not fit together.
        return None
    return plain if alike and forms[0] == forms[1] and not _is_random(plain, rows) else None


def _steps(transform: Any) -> list[Any]:
    """Return the steps of nested `Compose` and `Sequential`. `RandomApply` and `RandomChoice` stay single steps."""
    if type(transform) is torch.nn.Sequential:
        return [step for part in transform for step in _steps(part)]
    if any(kind.__name__ == "Compose" for kind in type(transform).__mro__):
        return [step for part in getattr(transform, "transforms", ()) for step in _steps(part)]
    return [transform]


def _is_random(dataset: Any, rows: Positions) -> bool:
    draws = RandomnessWatcher()
    return any(_content(dataset[row]) != _content(dataset[row]) for row in rows.tolist()) or draws.made


def _content(item: Any) -> list[bytes]:
    return [array.tobytes() for array in _arrays(item)]


def _arrays(item: Any) -> list[np.ndarray[Any, Any]]:
    """The numbers in an item, pictures included."""
    parts = leaves(tuple(item) if isinstance(item, tuple) else item)
    found = (as_array(leaf.to_dense()) if isinstance(leaf, Tensor) else np.asarray(leaf) for leaf in parts)
    return [array for array in found if array.dtype.kind != "O"]


def _refuse_overwriting(dataset: Any, rows: Positions) -> None:
    """An item that changes after it was read is the dataset's own storage, which each reading alters further."""
    before = _content(first := dataset[0])
    for row in (0, int(rows[-1])):
        dataset[row]
        if before != _content(first):
            raise InputError(
                "Reading the dataset changes its items in place, so every run would meet other rows. Copy an item "
                "before transforming it, or leave out inplace=True, and then load the dataset again."
            )
