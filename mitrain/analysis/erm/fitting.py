"""Trains an ERM, ours or a user's, on many subsets of one pool of examples."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mitrain.data.learner import Output, Trained, digest
from mitrain.errors import InputError, MitrainError, RunError
from mitrain.estimate import Floats
from mitrain.learners.vc.hypothesis_class import ERM, Hypothesis, HypothesisClass, Rows
from mitrain.notices import Notice
from mitrain.rows import as_array, row_count, take
from mitrain.runs.identity import learner_name

Keys = NDArray[np.int64]
Masks = NDArray[np.uint8]

# Samples are handled in blocks of about this many examples, which stay in the processor's cache.
BLOCK = 2**17


class Pool(NamedTuple):
    """Examples. The inputs keep the caller's container; the labels are whole numbers where they can be."""

    inputs: Any
    y: NDArray[Any]

    def take(self, rows: Rows) -> Pool:
        return Pool(take(self.inputs, rows), self.y[rows])


class Masked:
    """The training sets that masks pick from a pool whose rows 2i and 2i + 1 are pair i, in blocks."""

    def __init__(self, masks: Masks) -> None:
        self.masks = masks

    def __iter__(self) -> Iterator[Rows]:
        count, n = self.masks.shape
        firsts, step = 2 * np.arange(n), max(16, BLOCK // n)
        return (np.add(firsts, self.masks[start : start + step], order="C") for start in range(0, count, step))


@dataclass(frozen=True)
class Fits:
    """The outputs of M fits, of which H differ visibly.

    Attributes:
        keys: (M,), equal for equal outputs.
        which: (M,), each fit's row of `predictions`.
        predictions: (H, size of the pool).
        y: The pool's labels.
        first: The first output in words.
        by_predictions: Whether outputs could only be told apart by what they predict.
    """

    keys: Keys
    which: NDArray[np.intp]
    predictions: NDArray[Any]
    y: NDArray[Any]
    first: Callable[[], str]
    by_predictions: bool = False

    @cached_property
    def losses(self) -> NDArray[Any]:
        """(H, size of the pool): squared loss, which for classifiers is 0-1 loss."""
        if self.predictions.dtype == bool:
            return np.asarray(self.predictions != (self.y == 1)).view(np.int8)
        return np.asarray((self.predictions - self.y) ** 2)

    def training_losses(self, masks: Masks, fits: Rows | slice = slice(None)) -> Floats:
        """The total loss of some fits, each on the training set that its mask picks."""
        own = self.losses[self.which[fits]]
        return np.asarray(np.where(masks, own[:, 1::2], own[:, ::2]).sum(axis=1, dtype=float))


@dataclass(frozen=True)
class ExactERM:
    """One of our ERMs, which solves whole blocks of samples at once."""

    erm: ERM

    @property
    def vectorized(self) -> bool:
        return self.erm.hypothesis_class._vectorized

    @property
    def draws_boundaries(self) -> bool:
        """Whether outputs have a density, and are keyed by the cell of the pool in which they fall."""
        return self.erm.tie_break == "random" and self.erm.hypothesis_class._is_continuous("random")

    def fit(self, pool: Pool, blocks: Iterable[Rows], rng: np.random.Generator, *, by_cell: bool = True) -> Fits:
        kind = self.erm.hypothesis_class
        x, y = kind._points(pool.inputs), pool.y.astype(float)
        parameters = kind._sweep(x, y, blocks.masks, self.erm.visible_rule) if isinstance(blocks, Masked) else None
        if parameters is None:
            parameters = np.concatenate([self.erm.minimize(x, y, rows, rng) for rows in blocks])
        keys = _row_keys(kind._cells(parameters, x) if by_cell and self.draws_boundaries else parameters)
        ordered = np.sort(keys)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        which, example = distinct.searchsorted(keys), np.empty(len(distinct), dtype=np.intp)
        example[which] = np.arange(len(keys))
        if self.erm.hides_sample:
            # The hidden digits spell out the sample, so the output is the visible part together with the sample.
            examples = _row_keys(np.column_stack([x, y]) + 0.0)
            keys = keys ^ np.concatenate([_row_keys(examples[rows]) for rows in blocks])
        shown = Hypothesis(kind, tuple(parameters[0].tolist()))
        hidden = f", hiding its sample of {next(iter(blocks)).shape[1]} in low digits" if self.erm.hides_sample else ""
        return Fits(keys, which, kind._predict(parameters[example], x), pool.y, lambda: f"{shown}{hidden}")

    def keys_of(self, outputs: list[Any]) -> Keys:
        """The keys that `fit` gives to these parameters."""
        width = len(self.erm.hypothesis_class._target)
        parameters = [_parameters(output, self.erm.hypothesis_class) for output in outputs]
        return _row_keys(np.array(parameters, dtype=float).reshape(-1, width) + 0.0)

    def __str__(self) -> str:
        return f"exact, with the {self.erm.tie_break} tie-break"


@dataclass(frozen=True)
class FunctionERM:
    """A user's `fit(sample, rng)`. Outputs without a key are told apart by their predictions, on `probe` too."""

    function: Callable[[Any, np.random.Generator], Any]
    hypothesis_class: HypothesisClass | None
    binary: bool
    probe: Any
    vectorized = False
    draws_boundaries = False

    def fit(self, pool: Pool, blocks: Iterable[Rows], rng: np.random.Generator, *, by_cell: bool = True) -> Fits:
        keys, which, first, by_predictions = [], [], None, False
        predictions: list[NDArray[Any]] = []
        seen: dict[int, int] = {}
        times: Counter[int] = Counter()
        for rows in (rows for block in blocks for rows in block):
            seed = int(rng.integers(2**32))
            try:
                result = self.function(tuple(pool.take(rows)), np.random.default_rng(seed))
                key, predict = self._read(result)
                if key is None:
                    by_predictions, on_pool = True, self._predictions(predict, pool.inputs)
                    key = digest((on_pool, self._predictions(predict, self.probe)))
                elif times[key].bit_count() <= 1:
                    # Predictions are cached by key, and checked again each time the key's count doubles.
                    on_pool = self._predictions(predict, pool.inputs)
                    if key in seen and not np.allclose(on_pool, predictions[seen[key]]):
                        raise InputError(Notice("equal_keys_differ", learner=self))
            except MitrainError:
                raise
            except (Exception, SystemExit) as error:
                raise RunError(
                    f"{self} raised {type(error).__name__}: {str(error).rstrip('.')}. Its sample had {len(rows)} "
                    f"examples with mean label {pool.y[rows].mean():.3g}, and its rng was default_rng({seed}). Leaving "
                    "that fit out would change the algorithm being measured, so make the ERM handle such samples."
                ) from error
            if key not in seen:
                seen[key] = len(seen)
                predictions.append(on_pool)
            first = result if first is None else first
            times[key] += 1
            keys.append(key)
            which.append(seen[key])
        table = np.array(predictions)
        return Fits(np.array(keys), np.array(which), table, pool.y, lambda: _in_words(first), by_predictions)

    def keys_of(self, outputs: list[Any]) -> Keys:
        return np.array([_key(output) for output in outputs], dtype=np.int64)

    def _read(self, result: Any) -> tuple[int | None, Callable[[Any], Any]]:
        """The output's key and its predict function."""
        trained = result if isinstance(result, Trained) else Trained(result)
        kind, numbers = self.hypothesis_class, _numbers(trained.hypothesis)
        if numbers is not None and kind is not None and trained.predict is None:
            parameters = _parameters(numbers, kind)
            # Rationals are compared as they are: rounding one to a float could move it past a point.
            row = np.array([parameters], dtype=object if any(isinstance(p, Fraction) for p in parameters) else float)
            key = _key(numbers if trained.key is None else trained.key)
            return key, lambda inputs: kind._predict(row, kind._points(inputs))[0]
        if numbers is not None and trained.predict is not None and trained.weights is None and not trained.leak:
            return _key(numbers if trained.key is None else trained.key), trained.predict
        output = Output.of(result)
        if output.predict is None:
            raise InputError(Notice("erm_cannot_predict", learner=self, kind=type(trained.hypothesis).__name__))
        return output.key if trained.key is None else _key(trained.key), output.predict

    def _predictions(self, predict: Callable[[Any], Any], inputs: Any) -> NDArray[Any]:
        size = row_count(inputs)
        values = as_array(predict(take(inputs, np.arange(size)))).astype(float)
        if values.size != size:
            raise InputError(f"An output of {self} made {values.size} predictions for {size} rows. Make one per row.")
        wrong = values[~((values == 0) | (values == 1) if self.binary else (values >= 0) & (values <= 1))]
        if len(wrong):
            needed = "a class with a VC dimension predicts 0 or 1" if self.binary else "predictions must lie in [0, 1]"
            raise InputError(f"An output of {self} predicted {wrong[0]:g}, but {needed}. Map or clip its predictions.")
        return values.reshape(-1) == 1 if self.binary else values.reshape(-1)

    def __str__(self) -> str:
        return learner_name(self.function)


Learner = ExactERM | FunctionERM


def _row_keys(rows: NDArray[Any]) -> Keys:
    """A 64-bit hash of each row of 8-byte numbers: the SplitMix64 mixer on each entry and its place, then a sum."""
    if rows.shape[1] == 1:
        return np.ascontiguousarray(rows[:, 0]).view(np.int64)
    words = np.array(rows, order="C").view(np.uint64)
    words += np.arange(1, words.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return np.asarray(words.sum(axis=1)).view(np.int64)


def _numbers(value: Any) -> tuple[Any, ...] | None:
    """A number, or arrays and tuples of them, as a flat tuple that keeps rationals exact. None for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Real):
        return (value,)
    parts = [_numbers(part) for part in value] if isinstance(value, tuple | list) else []
    return tuple(number for part in parts for number in part or ()) if parts and all(parts) else None


def _in_words(result: Any) -> str:
    hypothesis = result.hypothesis if isinstance(result, Trained) else result
    if (numbers := _numbers(hypothesis)) is None:
        return str(hypothesis) if isinstance(hypothesis, Hypothesis) else f"a {type(hypothesis).__name__}"
    # A rational may lie beyond the floats.
    rounded = ", ".join(f"{float(p if abs(p) < 1e308 else math.inf if p > 0 else -math.inf):.6g}" for p in numbers[:8])
    return rounded if len(numbers) == 1 else f"({rounded}{', …' if len(numbers) > 8 else ''})"


def _key(value: Any) -> int:
    return digest(_numbers(value) or value)


def _parameters(value: Any, kind: HypothesisClass) -> tuple[Any, ...]:
    numbers, width = _numbers(value), len(kind._target)
    if numbers is None or len(numbers) != width or any(isinstance(p, float) and math.isnan(p) for p in numbers):
        example = tuple(kind._target.round(3).tolist())
        raise InputError(
            f"{value!r} names no member of {kind}, whose parameters are {width} numbers such as {example}."
        )
    kind._check_member(numbers)
    return numbers
