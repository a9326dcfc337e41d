"""Any finite class, given as a matrix of predictions."""

import math
import zlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.vc.hypothesis_class import HypothesisClass, Rows, as_floats, as_points

SEARCH_WORK = 2e8
BLOCK_CELLS = 2**22
# Sums of real losses that differ by less are tied, whatever the order in which they were added.
TIED = 1e-9


class FiniteClass(HypothesisClass):
    """`predictions[h, j]` is what hypothesis h says of point j. X holds column numbers, and the parameter is h.

    Predictions of 0 and 1 are judged by 0-1 loss, and others in [0, 1] by squared loss. Finding the VC dimension is
    hard in general: where the search would take more than a few seconds, `dimension` is the upper bound log₂(rows).
    """

    features = 1
    tie_breaks = ("consistent", "random", "leaky")
    _infinite = False

    def __init__(self, predictions: ArrayLike) -> None:
        self.predictions = as_floats(predictions, "predictions is no matrix of numbers", "Give a row per member").copy()
        if self.predictions.ndim != 2 or self.predictions.size == 0:
            raise InputError(
                f"predictions has shape {self.predictions.shape}, but needs a row per hypothesis, a column per point."
            )
        wrong = self.predictions[~((self.predictions >= 0) & (self.predictions <= 1))]
        if len(wrong):
            raise InputError(f"A prediction is {wrong[0]:g}, but they must lie in [0, 1]. Map two classes to 0 and 1.")
        self.predictions.flags.writeable = False
        self._binary = bool(np.isin(self.predictions, (0, 1)).all())

    def __repr__(self) -> str:
        return "FiniteClass({} hypotheses × {} points)".format(*self.predictions.shape)

    @property
    def dimension(self) -> int:
        if not self._binary:
            raise InputError("These predictions are not all 0 or 1, and only classifiers have a VC dimension.")
        return self._dimension

    @cached_property
    def _dimension(self) -> int:
        bits = np.unique(np.unique(self.predictions == 1, axis=0), axis=1).astype(np.intp)
        ceiling = len(bits).bit_length() - 1
        best, work = 0, 0.0
        # Depth first over shattered sets, each held as the pattern of every hypothesis and the points that may join.
        stack = [(0, np.zeros(len(bits), dtype=np.intp), np.arange(bits.shape[1]))]
        while stack and best < ceiling:
            size, patterns, points = stack.pop()
            if size + len(points) <= best:
                continue
            if (work := work + len(bits) * len(points) + 5000) > SEARCH_WORK:
                return ceiling
            extended = 2 * patterns + bits.T[points]
            kinds = 2 ** (size + 1)
            slots = extended + kinds * np.arange(len(points))[:, None]
            rarest = np.bincount(slots.ravel(), minlength=kinds * len(points)).reshape(-1, kinds).min(axis=1)
            best = max(best, size + 1) if rarest.any() else best
            # To grow past the best size, every pattern needs enough hypotheses to split further.
            promising = np.flatnonzero(rarest >= 2 ** max(best - size, 0))
            stack += [(size + 1, extended[i], points[promising[j + 1 :]]) for j, i in enumerate(promising)][::-1]
        return best

    @property
    def _target(self) -> Floats:
        return np.array([float(len(self.predictions) // 2)])

    def _points(self, x: Any) -> Floats:
        points, size = as_points(x, 1), self.predictions.shape[1]
        wrong = points[(points != np.floor(points)) | (points < 0) | (points >= size)]
        if len(wrong):
            raise InputError(f"X holds {wrong[0]:g}, but a finite class takes column numbers from 0 to {size - 1}.")
        return points

    def _log_outputs(self, points: int, tie_break: str) -> float:
        return math.log(len(self.predictions))

    def _check_member(self, parameters: tuple[Any, ...]) -> None:
        if parameters[0] not in range(len(self.predictions)):
            raise InputError(f"{parameters[0]} names no member of {self}. Give a row number, counting from 0.")

    def _draw_points(self, size: int, rng: np.random.Generator) -> Floats:
        return rng.integers(self.predictions.shape[1], size=(size, 1)).astype(float)

    def _predict(self, parameters: Floats, x: Floats) -> NDArray[Any]:
        predictions = self.predictions[np.ix_(parameters[:, 0].astype(np.intp), x[:, 0].astype(np.intp))]
        return predictions == 1 if self._binary else predictions

    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        examples, kinds = np.unique(np.column_stack([x, y]), axis=0, return_inverse=True)
        losses = (self.predictions[:, examples[:, 0].astype(np.intp)] - examples[:, 1]) ** 2
        chosen = []
        for block in np.array_split(rows, min(len(rows), math.ceil(len(rows) * max(losses.shape) / BLOCK_CELLS))):
            flat = kinds[block] + len(examples) * np.arange(len(block))[:, None]
            errors = np.bincount(flat.ravel(), minlength=len(block) * len(examples)).reshape(len(block), -1) @ losses.T
            tied = errors <= errors.min(axis=1, keepdims=True) + TIED
            if tie_break == "random":
                tied = tied.cumsum(axis=1) > rng.integers(tied.sum(axis=1))[:, None]
            elif tie_break == "leaky":
                # An integer index has no low digits to leak through, so the sample's hash picks among tied hypotheses.
                digests = np.array([zlib.crc32(sample.tobytes()) for sample in examples[kinds[block]]])
                tied = tied.cumsum(axis=1) > (digests * tied.sum(axis=1) >> 32)[:, None]
            chosen.append(tied.argmax(axis=1))
        return np.concatenate(chosen).astype(float)[:, None]

    def _describe(self, parameters: tuple[float, ...]) -> str:
        return f"row {parameters[0]:.0f}"
