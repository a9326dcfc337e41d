"""What the built-in learners share to train many runs at once. Each run draws from its own generator."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.data.learner import BatchedFit, Trained
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.rows import copied

Order = Literal["shuffle", "fixed", "replacement", "poisson"]
Parts = tuple[NDArray[Any], ...]
Rngs = Sequence[np.random.Generator]

# A generator is asked for about this many numbers at a time, so that calling it costs less than its work.
DRAWS_AT_ONCE = 4096
# Fills up the shorter of the runs' Poisson batches.
NO_ROW = -1


def as_vector(name: str, value: Any) -> Floats:
    """A copy of a number or a list of numbers."""
    try:
        vector = np.array(value, dtype=float, ndmin=1)
    except (TypeError, ValueError):
        vector = np.empty(0)
    if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
        raise InputError(f"{name} is {reprlib.repr(value)}, but it must be a flat, non-empty array of finite numbers.")
    return vector


def short_repr(learner: Any) -> str:
    """A dataclass as the call that builds it, without its defaults."""
    shown = []
    for field in sorted(dataclasses.fields(learner), key=lambda field: bool(field.kw_only)):
        value = getattr(learner, field.name)
        if value is field.default or (isinstance(value, str | Real) and value == field.default):
            continue
        text = getattr(value, "__name__", None) or " ".join(reprlib.repr(value).split())
        shown.append(f"{field.name}={text}" if field.kw_only else text)
    return f"{type(learner).__name__}({', '.join(shown)})"


class Batched(BatchedFit):
    """The base of the built-in learners that train many runs at once."""

    __repr__ = short_repr

    def __call__(self, sample: Any, rng: np.random.Generator, /) -> Trained:
        """Train once, and return the last model."""
        *_, (_, _, trained) = self.fit_many([sample], [rng])
        return cast(Trained, trained)


def batch_rows(rngs: Rngs, n: int, size: int, order: Order) -> Iterator[NDArray[np.int64]]:
    """Yield each step's row numbers forever, shaped (runs, batch). An epoch's last batch may be short.

    Poisson batches are as wide as the step's largest, and at least 1. A run's rows come first, then `NO_ROW`.
    """
    epochs = max(1, DRAWS_AT_ONCE // 4 // n)
    in_order = np.broadcast_to(np.arange(n), (epochs, n))
    while True:
        if order == "poisson" and size < n:
            yield from _poisson_rows(rngs, n, size)
        elif order == "replacement":
            steps = max(1, DRAWS_AT_ONCE // size)
            yield from np.stack([rng.integers(n, size=(steps, size)) for rng in rngs], axis=1)
        else:
            if order == "fixed" or size >= n:
                block = np.broadcast_to(np.arange(n), (epochs, len(rngs), n))
            else:
                block = np.stack([rng.permuted(in_order, axis=1) for rng in rngs], axis=1)
            yield from (epoch[:, start : start + size] for epoch in block for start in range(0, n, size))


def _poisson_rows(rngs: Rngs, n: int, size: int) -> Iterator[NDArray[np.int64]]:
    """Yield a block of Poisson batches, each row taken with probability size/n. The cost follows size, not n."""
    steps = int(np.clip(DRAWS_AT_ONCE // size, 1, 256))
    picks = [rng.choice(steps * n, rng.binomial(steps * n, size / n), replace=False, shuffle=False) for rng in rngs]
    batches, rows = np.divmod(np.concatenate([np.sort(own) + run * steps * n for run, own in enumerate(picks)]), n)
    counts = np.bincount(batches, minlength=len(rngs) * steps).reshape(len(rngs), steps)
    block = np.full((*counts.shape, max(counts.max(), 1)), NO_ROW)
    block[np.arange(block.shape[2]) < counts[..., None]] = rows
    for step, width in enumerate(counts.max(axis=0)):
        yield block[:, step, : max(width, 1)]


def normals(rngs: Rngs, shape: tuple[int, ...]) -> Iterator[Floats]:
    """Without end, standard normals shaped (runs, *shape)."""
    steps = max(1, min(256, DRAWS_AT_ONCE // int(np.prod(shape))))
    while True:
        yield from np.stack([rng.standard_normal((steps, *shape)) for rng in rngs], axis=1)


def parts_of(sample: Any) -> Parts:
    return tuple(np.asarray(part) for part in (sample if isinstance(sample, tuple) else (sample,)))


def size_of(sample: Any) -> int:
    return sum(part.size for part in parts_of(sample))


def stacked(samples: Sequence[Any]) -> Parts:
    """Samples of one size as arrays shaped (runs, rows, ...)."""
    return tuple(np.stack(parts) for parts in zip(*map(parts_of, samples), strict=True))


def shaped_like(sample: Any, parts: Sequence[Any]) -> Any:
    return tuple(parts) if isinstance(sample, tuple) else parts[0]


def chunks_of(kinds: Sequence[Any], most: int) -> Iterator[list[int]]:
    """Yield the positions of runs of one kind, at most `most` at a time. With groups, samples differ in size."""
    for kind in sorted(set(kinds)):
        positions = [position for position, own in enumerate(kinds) if own == kind]
        yield from (chunk.tolist() for chunk in np.array_split(positions, -(-len(positions) // most)))


def for_each_run(function: Callable[..., ArrayLike], weights: Floats, parts: Parts, like: Any, at_once: bool) -> Floats:
    """Call a user's function on copies of weights (runs, p) and of arrays (runs, rows, ...), packed like a sample."""
    weights, parts = weights.copy(), copied(parts)
    if at_once:
        return np.asarray(function(weights, shaped_like(like, parts)), dtype=float)
    return np.array([function(w, shaped_like(like, own)) for w, *own in zip(weights, *parts, strict=True)], dtype=float)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """A user's gradient function, checked and clipped. Its arguments are those of `for_each_run`."""

    function: Callable[[Floats, Any], ArrayLike]
    like: Any
    vectorized: bool
    clip: float | None = None

    def each(self, weights: Floats, batch: Sequence[NDArray[Any]]) -> Floats:
        """The clipped vectors that the function returns: (runs, rows, p), or (runs, 1, p) if it returns their mean."""
        found = self._returned(weights, batch)
        return found if self.clip is None else within(found, self.clip)

    def mean(self, weights: Floats, batch: Sequence[NDArray[Any]]) -> Floats:
        found = self._returned(weights, batch)
        total = found.sum(axis=1) if self.clip is None else np.vecmat(_shrink(found, self.clip), found)
        return np.asarray(total / found.shape[1])

    def total(self, weights: Floats, parts: Parts, rows: NDArray[np.int64]) -> Floats:
        """The sum over each run's Poisson batch. The function sees neither padding nor an empty batch."""
        counts, totals = (rows != NO_ROW).sum(axis=1), np.zeros_like(weights)
        for count in np.unique(counts[counts > 0]):
            runs = np.flatnonzero(counts == count)
            totals[runs] = count * self.mean(weights[runs], [part[runs[:, None], rows[runs, :count]] for part in parts])
        return totals

    def _returned(self, weights: Floats, batch: Sequence[NDArray[Any]]) -> Floats:
        found = for_each_run(self.function, weights, tuple(batch), self.like, self.vectorized)
        runs, dimension = weights.shape
        size, first = batch[0].shape[1], 0 if self.vectorized else 1
        if dimension == 1 and found.shape in ((runs,), (runs, size)):
            found = found.reshape(runs, -1, 1)
        elif found.shape == weights.shape:
            found = found[:, None]
        elif found.shape != (runs, size, dimension):
            raise InputError(
                f"gradient returned shape {found.shape[first:]} for {size} rows and {dimension} weights. Return a "
                f"gradient for each row, {(runs, size, dimension)[first:]}, or their mean, {weights.shape[first:]}."
            )
        return found


def within(vectors: Floats, norm: float) -> Floats:
    """The vectors along the last axis, projected onto the ball of that norm."""
    return vectors * _shrink(vectors, norm)[..., None]


def _shrink(vectors: Floats, norm: float) -> Floats:
    return np.asarray(norm / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), norm))
