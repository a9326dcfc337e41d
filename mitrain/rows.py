"""Row-wise access to users' containers, which keep their types, and checks on their values."""

import copy
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice

Positions = NDArray[np.int64]

# The field that holds the labels, in data of named fields: the first of these that is there.
LABEL_FIELDS = ("labels", "label", "target", "y")
# The analysis takes sixth powers of losses, which must stay within the range of a float.
LARGEST_LOSS = 1e40
_IMMUTABLE = {bool, int, float, complex, str, bytes, type(None), np.str_, np.int64, np.float64}


class Lazy(ABC):
    """Data that is too large to hold. Picking rows reads them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, positions: Positions) -> Any: ...


@dataclass(frozen=True, eq=False)
class View(Lazy):
    """Rows of `data`, which is `table`'s data or its inputs, as positions. Only mitrain's own code ever gets one."""

    table: object
    data: Any
    rows: Positions

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, positions: Positions | slice) -> Any:
        return take(self.data, self.rows[positions])


@dataclass(frozen=True)
class LoadedData:
    """Data as loaded. `data` is scored; `live` is the dataset to train on, if it augments or is not in memory."""

    data: Any
    live: Any = None
    augments: bool = False
    notes: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()


def is_dataset(data: Any) -> bool:
    """Whether it is read item by item: a dataset of torch's or of Hugging Face's."""
    return is_torch(data, "utils", "data", "Dataset") or type(data).__module__ == "datasets.arrow_dataset"


def is_torch(value: Any, *path: str) -> bool:
    """Whether `value` is of the torch class at `path`, without loading torch to find out."""
    owner: Any = sys.modules.get("torch")
    for name in path:
        owner = getattr(owner, name, None)
    return owner is not None and isinstance(value, owner)


def indexable(data: Any) -> Any:
    """The data in a form whose rows can be picked, after checking that its parts line up."""
    if isinstance(data, tuple):
        data = _like(data, _aligned(data, "A tuple holds aligned parts such as (X, y)"))
    else:
        data = _indexable_part(data)
    if isinstance(pair := labelled(data), tuple) and len(pair) > 1:
        refuse_missing(pair[1], "labels")
    return data


def labelled(data: Any) -> Any:
    """Named fields, as columns or as a list of rows, split into (the other fields, labels) if they have labels."""
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        data = {name: [row.get(name) for row in data] for name in data[0]}
    if not isinstance(data, Mapping) or (label := label_field(data)) is None or len(data) == 1:
        return data
    return {name: column for name, column in data.items() if name != label}, data[label]


def label_field(fields: Container[Any]) -> str | None:
    return next((name for name in LABEL_FIELDS if name in fields), None)


def refuse_missing(values: Any, what: str) -> None:
    """Refuse NaN, None and infinities, naming the first row that has one."""
    try:
        array = as_array(values)
    except ValueError:
        return  # Ragged labels, such as tag sequences, are for the user's own loss to read.
    if array.dtype.kind in "fc":
        bad = ~np.isfinite(array)
    elif array.dtype.kind in "OMm" and array.ndim:
        import pandas as pd

        bad = np.asarray(pd.isna(array))
    else:
        return
    if len(rows := np.flatnonzero(bad.any(axis=tuple(range(1, bad.ndim))))):
        raise InputError(
            f"The {what} are missing (NaN or None) or infinite in {len(rows)} of {len(array)} rows, first at position "
            f"{rows[0]}. Such a row cannot be scored. Drop these rows or fill them in."
        )


def row_count(data: Any) -> int:
    first = fields_of(data)[0]
    return int(first.shape[0]) if sparse.issparse(first) else len(first)


def evenly_spaced(data: Any, most: int) -> Any:
    """Rows from all over a table, which may be sorted."""
    rows = row_count(data)
    return take(data, np.linspace(0, rows - 1, min(rows, most)).astype(np.int64))


def take(data: Any, positions: Positions) -> Any:
    """A copy of some rows, so that nothing a learner does to them reaches the caller's data."""
    if isinstance(data, tuple):
        return _like(data, [take(part, positions) for part in data])
    if isinstance(data, Mapping):
        return {name: take(column, positions) for name, column in data.items()}
    if isinstance(data, list):
        return copied([data[row] for row in positions])
    if hasattr(data, "iloc") or type(data).__module__.startswith("pyarrow"):
        return copied(data.take(positions), objects=False)
    if isinstance(data, View):
        return data[positions]
    rows = data[positions]
    # Indexing copies numbers, but objects stay shared.
    return copied(rows) if isinstance(data, Lazy) or isinstance(rows, list) or _holds_objects(rows) else rows


def copied(value: Any, *, objects: bool = True) -> Any:
    """A copy that shares nothing with `value`. Users' code may change its input in place, so each call gets one.

    With `objects=False` only writable containers are copied, and a callback, generator or model stays the same object.
    """
    if isinstance(value, tuple):
        return _like(value, copied(list(value), objects=objects))
    if type(value) is list:
        if set(map(type, value)) <= _IMMUTABLE:
            return value.copy()
        return [copied(part, objects=objects) for part in value]
    if type(value) is dict:
        return dict(zip(value, copied(list(value.values()), objects=objects), strict=True))
    if is_torch(value, "Tensor"):
        return value.clone()
    if sparse.issparse(value):
        return value.copy()
    if isinstance(value, np.ndarray) and (objects or value.flags.writeable):
        array = value.copy(order="K")
        if array.dtype == object and _holds_objects(array):
            for place, cell in np.ndenumerate(value):
                array[place] = copied(cell)
        return array
    if hasattr(value, "iloc"):
        return _copied_frame(value)
    if objects and type(value) not in _IMMUTABLE:
        with suppress(TypeError, RuntimeError):  # An open file, for one, has no copy.
            return copy.deepcopy(value)
    return value


def hand_over(rows: Any, model: Any) -> Any:
    """The rows for one call of a model: a copy, unless the model is one of mitrain's that only reads them."""
    return rows if getattr(type(model), "only_reads", False) else copied(rows)


def _copied_frame(frame: Any) -> Any:
    """A copy by pandas still shares the lists and arrays in its cells."""
    if _holds_objects(frame):
        return type(frame)(copied(frame.to_numpy()), index=frame.index, name=frame.name, dtype=object)
    own = frame.copy()
    for place, kind in enumerate(frame.dtypes if frame.ndim == 2 else ()):
        if kind.kind == "O" and _holds_objects(column := frame.iloc[:, place]):
            own.isetitem(place, _copied_frame(column))
    return own


def _holds_objects(column: Any) -> bool:
    kind = getattr(type(column), "dtype", None) and column.dtype
    return isinstance(kind, np.dtype) and kind.hasobject and not set(map(type, np.ravel(column))) <= _IMMUTABLE


def blocks(data: Any, size: int) -> Iterator[Any]:
    """The data in consecutive pieces of at most `size` rows."""
    rows = row_count(data)
    if rows <= size and not isinstance(data, Lazy):
        yield data
    else:
        yield from (take(data, np.arange(start, min(start + size, rows))) for start in range(0, rows, size))


def as_items(data: Any) -> list[Any]:
    """One item for each row, as a torch dataset would give them."""
    data = data[:] if isinstance(data, View) else data
    if isinstance(data, tuple):
        return list(zip(*map(as_items, data), strict=True))
    if isinstance(data, Mapping):
        return [dict(zip(data, row, strict=True)) for row in as_items(tuple(data.values()))]
    return list(as_array(data) if hasattr(data, "iloc") else data)


def as_array(values: Any) -> NDArray[Any]:
    if sparse.issparse(values):
        return np.asarray(values.toarray())
    if is_torch(values, "Tensor"):
        # numpy has no bfloat16.
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)
    return np.asarray(values)


def as_numbers(sample: Any, *, most_columns: int) -> Floats | None:
    """All parts side by side as one matrix, or None if they are wider than `most_columns` or are not all numbers."""
    columns = []
    for position, part in enumerate(fields_of(sample)):
        if np.prod(getattr(part, "shape", (0,))[1:]) > most_columns:
            return None
        try:
            array = as_array(part)
            if position == 1 and array.dtype.kind in "OUS":
                array = np.array([zlib.crc32(str(label).encode()) for label in array])
            columns.append(array.astype(float).reshape(len(array), -1))
        except (TypeError, ValueError):
            return None
    matrix = np.hstack(columns)
    return matrix if matrix.shape[1] <= most_columns and np.isfinite(matrix).all() else None


def is_continuous(data: Any) -> bool:
    """Whether some part holds floats of which nearly every row is different, as draws from a density are."""
    for part in fields_of(data):
        if hasattr(part, "shape") and not sparse.issparse(part) and (array := as_array(part)).dtype.kind == "f":
            sums = array.reshape(len(array), -1).sum(axis=1, dtype=float)
            if len(np.unique(sums)) > 0.99 * len(sums) and (sums != np.round(sums)).any():
                return True
    return False


def storable(values: Any) -> NDArray[Any]:
    """Names or labels as an array that numpy can save without pickle."""
    try:
        array = as_array(values)
    except ValueError as error:
        raise InputError(
            "The labels, predictions or records differ in length from row to row, so they form no array. For sequences "
            "of labels, pass a function loss(hypothesis, sample) that returns one value per row."
        ) from error
    if array.dtype.kind != "O":
        return array
    plain = np.array(array.tolist()) if all(np.isscalar(value) for value in array.flat) else array
    return plain if plain.dtype.kind != "O" else np.array([str(value) for value in array.flat]).reshape(array.shape)


def nested_items(value: Any, containers: Any = (list, tuple, dict)) -> list[Any]:
    """What nested containers of these types hold."""
    if not isinstance(value, containers):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value
    return [item for part in parts for item in nested_items(part, containers)]


# The arrays, frames or lists that are the columns of some data.
fields_of = partial(nested_items, containers=(tuple, Mapping))


def _aligned(parts: Iterable[Any], why: str) -> list[Any]:
    columns = [_indexable_part(part) for part in parts]
    if len(set(lengths := [row_count(column) for column in columns])) != 1:
        raise InputError(
            f"The parts of the data have {' and '.join(map(str, lengths)) or 'no'} rows. {why}, so each needs the same "
            "number of rows."
        )
    return columns


def _like(template: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    return type(template)(*parts) if hasattr(template, "_fields") else tuple(parts)


def _indexable_part(part: Any) -> Any:
    if sparse.issparse(part):
        return part if part.format in ("csr", "csc") else part.tocsr()
    if isinstance(part, tuple | range):
        return list(part)
    if isinstance(part, Mapping):
        if "DESCR" in part:
            raise InputError(
                f"The data is a {type(part).__name__} whose fields are not all columns. Pass a tuple such as (X, y); "
                "scikit-learn's loaders give one with return_X_y=True."
            )
        columns = _aligned(part.values(), f"The fields {', '.join(map(str, part))} are columns of one table")
        return dict(zip(part, columns, strict=True))
    if isinstance(part, str | bytes) or not hasattr(part, "__getitem__") or getattr(part, "shape", None) == ():
        raise InputError(
            f"The data holds a {type(part).__name__}, which has no rows to draw. Pass an array, DataFrame, sparse "
            "matrix, list or tensor, a tuple or dict of them such as (X, y), or a function draw(size, rng)."
        )
    return part


def refuse_masked(data: Any, what: str) -> None:
    """Raise if the data has masked values, since scikit-learn, torch and mitrain all ignore the mask."""
    if count := sum(np.count_nonzero(x.mask) for x in fields_of(data) if isinstance(x, np.ma.MaskedArray)):
        raise InputError(
            f"The {what} have {count:,} masked values, which would be read as the numbers under the mask. Drop those "
            "rows or fill them in; for features, pass array.filled(numpy.nan) and impute inside the learner."
        )


def refuse_extreme(values: Any, what: str, *, power: int = 1) -> None:
    """Raise if the largest magnitude, raised to `power`, is above `LARGEST_LOSS` or below its reciprocal."""
    array = storable(values)
    largest = max(float(array.max()), -float(array.min())) if array.dtype.kind == "f" and array.size else 0.0
    if largest and not 1 / (limit := LARGEST_LOSS ** (1 / power)) <= largest <= limit:
        raise InputError(
            f"The {what} reach {largest:.3g}, too {'large' if largest > 1 else 'small'} for the powers of the losses "
            f"that the intervals need. Rescale them so that the largest lies between {1 / limit:.0e} and {limit:.0e}."
        )
