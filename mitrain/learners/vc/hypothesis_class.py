"""What all classes share: their members, their ERMs as learners, and their data."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.arguments import whole
from mitrain.data.learner import Trained
from mitrain.errors import InputError
from mitrain.estimate import Floats


def as_floats(values: Any, fault: str, advice: str) -> Floats:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{fault} ({error}). {advice}.") from error


def as_points(x: Any, features: int | None = None) -> Floats:
    """Finite features, one row per point."""
    points = as_floats(x, "The features are not a dense array of numbers", "Encode them first")
    if points.ndim == 1:
        points = points[:, None]
    if points.ndim != 2 or points.size == 0:
        raise InputError(f"The features have shape {points.shape}, but they must be one non-empty row per example.")
    if features not in (None, points.shape[1]):
        raise InputError(
            f"The data have {points.shape[1]} features, but the class takes {features}. Select columns, or choose a "
            "class with as many features as the data."
        )
    if not np.isfinite(points).all():
        row = int(np.argmin(np.isfinite(points).all(axis=1)))
        raise InputError(f"Row {row} has a missing or infinite feature, which no boundary can place. Fill or drop it.")
    return points


def as_labels(y: Any, rows: int, *, binary: bool) -> Floats:
    """Labels in [0, 1], where squared loss is bounded by 1 and, on 0 and 1, is the 0-1 loss."""
    labels = as_floats(y, "The labels are not numbers", "Pass y == positive_class")
    if labels.shape != (rows,):
        raise InputError(f"X has {rows} rows, but y has shape {labels.shape}. Give one label per row.")
    wrong = labels[~((labels == 0) | (labels == 1) if binary else (labels >= 0) & (labels <= 1))]
    if len(wrong):
        needed = "be 0 or 1" if binary else "lie in [0, 1]"
        advice = "" if binary else ", or shift and rescale real labels"
        raise InputError(f"A label is {wrong[0]:g}, but labels must {needed}. Pass y == positive_class{advice}.")
    return labels


def as_pair(sample: Any) -> tuple[Any, Any]:
    if not isinstance(sample, tuple) or len(sample) != 2:
        raise InputError(f"The data are a {type(sample).__name__}, but an ERM needs a tuple (X, y).")
    return sample


Rows = NDArray[np.intp]
Flags = NDArray[np.bool_]

# No two floats, and no two products of floats, are this close, so moving a boundary by less changes no prediction.
UNNOTICED = Fraction(1, 2**2200)
BEYOND_FLOATS = Fraction(2**1024)


class HypothesisClass(ABC):
    """A set of predictors, each named by a row of parameters.

    Attributes:
        features: Columns of X.
        tie_breaks: The rules that `erm` accepts.
    """

    features: int
    tie_breaks: ClassVar[tuple[str, ...]]
    # Whether the class has real parameters, in whose low digits a sample can hide.
    _infinite: ClassVar[bool] = True
    # Whether `_minimize` shares its work among samples, so that many masks cost little.
    _vectorized: ClassVar[bool] = True
    # Whether the members are classifiers, as opposed to real-valued.
    _binary = True

    def __post_init__(self) -> None:
        whole("features", self.features)

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The VC dimension."""

    def erm(self, tie_break: str = "consistent") -> ERM:
        """An exact empirical risk minimizer, as a learner for `mitrain.audit`. `tie_break` chooses among minimizers."""
        if tie_break not in self.tie_breaks:
            raise InputError(f"{self} has no tie-break {tie_break!r}. Choose one of: {', '.join(self.tie_breaks)}.")
        return ERM(self, tie_break)

    def synthetic(self, *, noise: float = 0.0) -> Synthetic:
        """`draw(size, rng)` for uniform points, labelled by one fixed member and flipped with probability `noise`."""
        if not (isinstance(noise, Real) and 0 <= noise < 0.5):
            raise InputError(f"noise is {noise!r}, but the share of flipped labels must be at least 0 and below 0.5.")
        return Synthetic(self, float(noise))

    @property
    @abstractmethod
    def _target(self) -> Floats:
        """The parameters of the member that labels synthetic data."""

    @property
    def _noisy_limit(self) -> float:
        """The largest sample that is solved when no member fits it perfectly."""
        return math.inf

    @abstractmethod
    def _predict(self, parameters: Floats, x: Floats) -> NDArray[Any]:
        """One row of predictions for each row of parameters."""

    @abstractmethod
    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        """One row of parameters for each sample `(x[r], y[r])`, r in `rows`, which depends on that sample alone."""

    def _sweep(self, x: Floats, y: Floats, masks: NDArray[np.uint8], tie_break: str) -> Floats | None:
        """`_minimize` on the rows 2i + masks[:, i], where a class has a faster way for these masks and this rule."""
        return None

    def _holds(self, x: Floats, predictions: Floats) -> bool:
        """Whether some member makes these predictions."""
        nearest = self._minimize(x, predictions, np.arange(len(x))[None], "consistent", np.random.default_rng(0))
        return np.allclose(self._predict(nearest, x)[0], predictions, atol=1e-4)

    @abstractmethod
    def _describe(self, parameters: tuple[float, ...]) -> str: ...

    def _is_continuous(self, tie_break: str) -> bool:
        """Whether the output varies continuously with the sample."""
        return self._infinite

    def _log_outputs(self, points: int, tie_break: str) -> float:
        """Bound the log of the number of outputs (under `random`, of cells) over all samples from `points` points.

        Here each parameter is a boundary, which lies on a point or is fixed by two of them.
        """
        return len(self._target) * (1 if tie_break in ("consistent", "leftmost") else 2) * math.log(points + 1)

    def _check_noisy_size(self, n: int) -> None:
        if n > self._noisy_limit:
            raise InputError(
                f"An exact ERM on {self} is limited to {self._noisy_limit:,.0f} examples when no member fits them all, "
                f"but n is {n:,}. Use a smaller n, fewer features, or labels without noise."
            )

    def _check_member(self, parameters: tuple[Any, ...]) -> None:
        """Refuse parameters, of the right length, that name no member. In most classes all do."""
        return

    def _points(self, x: Any) -> Floats:
        return as_points(x, self.features)

    def _draw_points(self, size: int, rng: np.random.Generator) -> Floats:
        return rng.random((size, self.features))

    def _hiding_place(self, parameters: tuple[float, ...]) -> tuple[int, int]:
        """A parameter, and the direction in which a tiny move of it changes no prediction."""
        return 0, -1

    def _cells(self, parameters: Floats, x: Floats) -> Floats:
        """Return the cells between the points `x` that the boundaries lie in: a sufficient statistic under `random`."""
        return np.hstack([cells(*each) for each in zip(np.split(parameters, self.features, axis=1), x.T, strict=True)])


@dataclass(frozen=True)
class Hypothesis:
    """A member of a class. Under the `leaky` rule one parameter's low digits spell out `hidden`, the whole sample."""

    hypothesis_class: HypothesisClass
    parameters: tuple[float, ...]
    hidden: bytes = field(default=b"", repr=False)

    def predict(self, x: ArrayLike) -> NDArray[Any]:
        points = self.hypothesis_class._points(x)
        predictions: NDArray[Any] = self.hypothesis_class._predict(np.array([self.parameters]), points)[0]
        return predictions.astype(np.int64) if predictions.dtype == bool else predictions

    @property
    def exact_parameters(self) -> tuple[float | Fraction, ...]:
        """The parameters with their hidden digits, as a rational: a float could hide at most 52 bits."""
        exact: list[float | Fraction] = list(self.parameters)
        if self.hidden:
            index, direction = self.hypothesis_class._hiding_place(self.parameters)
            digits = Fraction(int.from_bytes(self.hidden + b"\x01"), 256 ** (len(self.hidden) + 1))
            visible = BEYOND_FLOATS if exact[index] == math.inf else Fraction(exact[index])
            exact[index] = visible + direction * UNNOTICED * digits
        return tuple(exact)

    def __str__(self) -> str:
        hidden = f", with {len(self.hidden)} bytes of the sample in its low digits" if self.hidden else ""
        return self.hypothesis_class._describe(self.parameters) + hidden


@dataclass(frozen=True, repr=False)
class ERM:
    """A learner `fit((X, y), rng)` that returns a member with the least training loss."""

    hypothesis_class: HypothesisClass
    tie_break: str

    @property
    def loss(self) -> str:
        return "zero_one" if self.hypothesis_class._binary else "squared"

    @property
    def hides_sample(self) -> bool:
        return self.tie_break == "leaky" and self.hypothesis_class._infinite

    @property
    def visible_rule(self) -> str:
        return "consistent" if self.hides_sample else self.tie_break

    def __call__(self, sample: Any, rng: np.random.Generator, /) -> Trained:
        kind, (inputs, labels) = self.hypothesis_class, as_pair(sample)
        x = kind._points(inputs)
        y = as_labels(labels, len(x), binary=kind._binary)
        parameters = self.minimize(x, y, np.arange(len(x))[None], rng)[0]
        hidden = np.column_stack([x, y]).tobytes() if self.hides_sample else b""
        hypothesis = Hypothesis(kind, tuple(parameters.tolist()), hidden)
        weights = None
        if kind._is_continuous(self.tie_break) and not hidden:
            # An empty positive set has its boundary at infinity, which an audit would take for divergence.
            weights = np.nan_to_num(parameters, posinf=1e100)
        return Trained(hypothesis, weights=weights, key=(hypothesis.parameters, hidden))

    def minimize(self, x: Floats, y: Floats, rows: Rows, rng: np.random.Generator) -> Floats:
        """The visible parameters for each sample in `rows`."""
        # Adding zero turns −0.0 into 0.0, so that equal hypotheses have equal bytes.
        return self.hypothesis_class._minimize(x, y, rows, self.visible_rule, rng) + 0.0

    def __repr__(self) -> str:
        return f"{self.hypothesis_class!r}.erm({self.tie_break!r})"


@dataclass(frozen=True)
class Synthetic:
    """A sampling function whose best predictor lies in the class."""

    hypothesis_class: HypothesisClass
    noise: float

    def positive_rate(self, x: Floats) -> Floats:
        """P(y = 1) at each point."""
        target = self.hypothesis_class._predict(self.hypothesis_class._target[None], x)[0]
        return np.asarray(self.noise + (1 - 2 * self.noise) * target, dtype=float)

    def __call__(self, size: int, rng: np.random.Generator, /) -> tuple[Floats, NDArray[np.int64]]:
        x = self.hypothesis_class._draw_points(size, rng)
        return x, (rng.random(size) < self.positive_rate(x)).astype(np.int64)

    @property
    def __name__(self) -> str:
        """What reports call a sampling function."""
        return f"{self.hypothesis_class!r}.synthetic(noise={self.noise:g})"


def cells(boundaries: Floats, values: Floats) -> Floats:
    """Return a cell number for each boundary, shared by those on the same value or between the same two values.

    A boundary drawn uniformly from a gap of the sample has a constant density between neighbouring values, so its
    cell is a sufficient statistic for the sample.
    """
    ordered = np.sort(values)
    return (ordered.searchsorted(boundaries, "left") + ordered.searchsorted(boundaries, "right")).astype(float)


def jittered(gains: NDArray[Any], rng: np.random.Generator) -> NDArray[np.int64]:
    """Return the integer gains, scaled up and with noise so small that it only breaks ties between subsets' sums."""
    spread = 2**12
    noise = rng.integers(-spread, spread + 1, size=gains.shape)
    return np.asarray(gains.astype(np.int64) * (spread * gains.shape[-1] + 1) + noise)
