"""The uniform prior over quantized ReLU networks of one shape, their forward pass, and checks on their data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.arguments import whole
from mitrain.certify.fixed_model import as_pair, class_numbers
from mitrain.certify.quantization import MOST_NUMBERS
from mitrain.errors import InputError
from mitrain.estimate import Floats

Integers = NDArray[np.int64]
MAX_CLASSES = 10_000
MAX_LEVELS = 256
# The most activations held at once.
BLOCK = 2**18
# Outputs this close, relative to the row's size, are equal. Saved networks depend on it.
TIE = 1e-10


@dataclass(frozen=True, kw_only=True)
class QuantizedPrior:
    """All dense ReLU networks of one shape whose parameters lie on one integer grid, each equally likely.

    A neuron has weights w, a bias b and a scale s, and puts out s·relu(w·x + b)/(levels // 2)². Output neurons
    have no ReLU. Two classes share one output, whose sign decides; otherwise the largest output does.

    Attributes:
        inputs: The number of features.
        hidden: The width of each hidden layer; `()` gives a linear model.
        classes: The number of classes.
        levels: Q, the size of the grid: 3 gives −1, 0, 1 and 16 gives −8, ..., 7.
    """

    inputs: int
    hidden: tuple[int, ...]
    classes: int = 2
    levels: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list):
            raise InputError(f"hidden is {self.hidden!r}, but it must hold one width for each layer, such as (8,).")
        object.__setattr__(self, "hidden", tuple(whole("A hidden width", width) for width in self.hidden))
        object.__setattr__(self, "inputs", whole("inputs", self.inputs))
        object.__setattr__(self, "classes", whole("classes", self.classes, least=2))
        object.__setattr__(self, "levels", whole("levels", self.levels, least=3, most=MAX_LEVELS))
        if self.size > MOST_NUMBERS:
            raise InputError(f"This shape has {self.size:,} parameters, and the limit is {MOST_NUMBERS:,}. Narrow it.")

    @property
    def widths(self) -> tuple[int, ...]:
        """Inputs, hidden layers and outputs."""
        return (self.inputs, *self.hidden, 1 if self.classes == 2 else self.classes)

    @property
    def neurons(self) -> int:
        """Hidden and output neurons, which is the number of scales."""
        return sum(self.widths[1:])

    @property
    def size(self) -> int:
        """m, the number of weights, biases and scales."""
        return sum((fan_in + 2) * width for fan_in, width in pairwise(self.widths))

    @property
    def grid(self) -> Integers:
        """The values that a parameter can take."""
        return np.arange(self.levels, dtype=np.int64) - self.levels // 2

    def teacher_size(self, teacher: QuantizedPrior) -> int:
        """The m for which a draw from this prior computes a given teacher with probability at least Q^(−m).

        It is the teacher's weights and biases plus this student's neurons, since a zero scale silences a spare neuron.
        The student must get the features as the teacher's first layer does, after any rescaling.
        """
        check_type("teacher", teacher, QuantizedPrior, "the teacher's shape, such as network.prior")
        for name in ("inputs", "classes", "levels"):
            if getattr(teacher, name) != getattr(self, name):
                raise InputError(
                    f"The teacher has {getattr(teacher, name)} {name} and the student {getattr(self, name)}, "
                    f"so the student cannot copy it. Give both the same {name}."
                )
        if len(teacher.hidden) != len(self.hidden) or np.any(np.greater(teacher.hidden, self.hidden)):
            raise InputError(
                f"The teacher's hidden widths are {teacher.hidden} and the student's {self.hidden}, so the student "
                "cannot copy it. Use a student of the same depth that is at least as wide in every layer."
            )
        return teacher.size - teacher.neurons + self.neurons

    @property
    def _gain(self) -> float:
        """The factor that keeps activations near a bias's size. Ignoring widths lets a student copy a teacher."""
        return 1 / (self.levels // 2) ** 2

    @property
    def _groups(self) -> list[slice]:
        """For each layer, its weights and biases, then its scales. Saved codes depend on this."""
        sizes = [size for fan_in, width in pairwise(self.widths) for size in ((fan_in + 1) * width, width)]
        return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def _draw(self, count: int, rng: np.random.Generator) -> NDArray[np.int8]:
        return rng.integers(self.grid[0], self.grid[-1], size=(count, self.size), dtype=np.int8, endpoint=True)

    def _layers(self, parameters: NDArray[Any]) -> list[NDArray[Any]]:
        """Views of shape (..., fan_in + 2, width): a row for each input, then the biases, then the scales."""
        views, start = [], 0
        for fan_in, width in pairwise(self.widths):
            stop = start + (fan_in + 2) * width
            views.append(parameters[..., start:stop].reshape(*parameters.shape[:-1], fan_in + 2, width))
            start = stop
        return views

    def _classify(self, parameters: NDArray[Any], features: Floats) -> Integers:
        """The class of each row under parameters of shape (..., size). Ties go to the lower class.

        Integer weights often cancel exactly over whole regions. Rounding, whose sign varies with the batch and the
        machine, must not decide there, or the network that predicts would not be the one that was certified.
        """
        values = features
        for depth, layer in enumerate(self._layers(parameters.astype(np.float64))):
            values = values @ layer[..., :-2, :]
            values += layer[..., -2:-1, :]
            if depth < len(self.hidden):
                np.maximum(values, 0, out=values)
            values *= layer[..., -1:, :] * self._gain
        tie = TIE * (1 + np.abs(features).max(axis=1, keepdims=True))
        if self.classes == 2:
            return np.asarray((values > tie)[..., 0], dtype=np.int64)
        return np.asarray((values >= values.max(axis=-1, keepdims=True) - tie).argmax(axis=-1), dtype=np.int64)

    def _predict(self, parameters: Integers, features: Floats) -> Integers:
        blocks = np.array_split(features, math.ceil(len(features) * max(self.widths) / BLOCK))
        return np.concatenate([self._classify(parameters, block) for block in blocks])

    def _mistakes(self, parameters: NDArray[Any], features: Floats, labels: Integers) -> Integers:
        """The mistakes of each row of `parameters`."""
        step = max(1, BLOCK // (len(labels) * max(self.widths[1:])))
        blocks = (parameters[start : start + step] for start in range(0, len(parameters), step))
        return np.concatenate([np.count_nonzero(self._classify(block, features) != labels, axis=1) for block in blocks])


def check_prior(prior: QuantizedPrior) -> None:
    check_type("prior", prior, QuantizedPrior, "a QuantizedPrior, such as QuantizedPrior(inputs=2, hidden=(8,))")


def check_type(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} is of type {type(value).__name__}, but it must be {example}.")


def finite(name: str, values: ArrayLike) -> Floats:
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind" if np.iscomplexobj(values) else "unsafe")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a dense array of real numbers ({error}). Convert it to one.") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinite values. Replace them with finite numbers.")
    return array


def feature_rows(features: ArrayLike, inputs: int | None = None) -> Floats:
    """One flat row for each example."""
    rows = finite("X", features)
    if rows.ndim < 2 or rows.size == 0:
        raise InputError(f"X has shape {rows.shape}, but it must have a row of features for each example.")
    rows = rows.reshape(len(rows), -1)
    if inputs is not None and rows.shape[1] != inputs:
        raise InputError(f"X has {rows.shape[1]} features, but the network has {inputs} inputs. They must agree.")
    return rows


def labelled_rows(data: Any, inputs: int | None = None, classes: int = MAX_CLASSES) -> tuple[Floats, Integers]:
    features = feature_rows(as_pair(data)[0], inputs)
    return features, class_numbers(np.asarray(data[1]), len(features), classes)


def generator(seed: int) -> np.random.Generator:
    """A child stream, since guesses must be independent of data that a user drew from default_rng(seed)."""
    return np.random.default_rng(whole("seed", seed, least=0)).spawn(1)[0]
