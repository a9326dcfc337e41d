"""Reads a fitted model's weights, with a pipeline's affine steps folded in, and evaluates it at other weights.

Scaling, projecting, selecting, imputing and encoding are all affine in features that the table fixes: its numbers, a
flag for each column with missing values, and a flag for each category. So the model's weights on those features, in
standard units, are all that it predicts from.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from mitrain.data.adapters import predicts_from_coefficients
from mitrain.data.learner import Output, Trained, digest, flat_numbers
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.rows import as_array, copied, evenly_spaced, is_torch, nested_items, storable

_WITNESS_ROWS = 256
# Steps that mix columns are read off one probe row per feature, which takes the square of this in memory.
_MOST_PROBED = 1000
_CHECKED_ROWS = 200
# Any fixed scales give a valid bound, so of a large table these many rows will do.
_MOST_ROWS = 20_000
# Single precision leaves errors well below this share of the scores' spread, and a curved step far above.
_ROUNDING = 1e-3
_STATELESS = ("Binarizer", "FunctionTransformer", "Normalizer", "PolynomialFeatures")
_BY_COLUMN = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_USED_TO_PREDICT = ("activation", "link", "power", "loss")
_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")


@dataclass(frozen=True)
class Adjustable:
    """A model as a function of one vector.

    Attributes:
        at: The model at some weights, which lasts until the next call.
        witness: A hash of all that predictions depend on besides the weights. It must be the same in every run.
        restore: Puts back the weights that `at` overwrote.
        linear: For a linear model, its scores as a function of weights and inputs, and the model of those scores.
    """

    weights: Floats
    at: Callable[[Floats], Trained]
    witness: int = 0
    restore: Callable[[], object] = tuple
    linear: tuple[Callable[[Floats, Any], Floats], Trained] | None = None


def adjustable(output: Output, inputs: Any) -> Adjustable | None:
    """Return the model as a function of W, or None. Needs real numbers, a torch network or a `predict` reading W.

    `inputs` are the same rows in every run.
    """
    trained, hypothesis = output.trained, output.trained.hypothesis
    if output.weights is None:
        return None
    module: Any = getattr(hypothesis, "module", None)
    if is_torch(module, "nn", "Module"):
        tensors = [weight.detach() for weight in module.parameters() if weight.requires_grad]
        whole = sum(tensor.numel() for tensor in tensors) == output.weights.size
        return _in_place(trained, tensors, output.weights) if whole else None
    leaves = nested_items(hypothesis if trained.weights is None else trained.weights)
    if not all(x.is_floating_point() if is_torch(x, "Tensor") else np.asarray(x).dtype.kind == "f" for x in leaves):
        return None
    if output.predict is None:
        own = flat_numbers(hypothesis)
        if own is None or not np.array_equal(own, output.weights):
            return None
        return Adjustable(own, lambda weights: Trained(shaped(hypothesis, weights)))
    arrays = [leaf.detach() if is_torch(leaf, "Tensor") else leaf for leaf in leaves]
    if not all(is_torch(leaf, "Tensor") or (isinstance(leaf, np.ndarray) and leaf.flags.writeable) for leaf in arrays):
        return None
    model = _in_place(trained, arrays, output.weights)
    # A predict function may hold copies of its weights, which noise would not reach. Then equal weights in all runs
    # still give unequal predictions.
    try:
        model.at(np.random.default_rng(0).standard_normal(len(model.weights)))
        with suppress(Exception):
            predictions = output.predict(evenly_spaced(inputs, _WITNESS_ROWS))
            return replace(model, witness=digest(storable(predictions)))
    finally:
        model.restore()
    return None


def shaped(template: Any, flat: Floats) -> Any:
    """The numbers of `flat` in the arrangement of `template`."""
    if isinstance(template, tuple | list):
        sizes = [sum(math.prod(np.shape(leaf)) for leaf in nested_items(part)) for part in template]
        parts = list(map(shaped, template, np.split(flat, np.cumsum(sizes)[:-1])))
        return type(template)(*parts) if hasattr(template, "_fields") else type(template)(parts)
    if is_torch(template, "Tensor"):
        return template.new_tensor(flat.reshape(template.shape))
    return flat.reshape(np.shape(template)).copy() if np.ndim(template) else float(flat[0])


def _in_place(trained: Trained, arrays: list[Any], own: Floats) -> Adjustable:
    originals = [array.clone() if is_torch(array, "Tensor") else array.copy() for array in arrays]

    def write(parts: list[Any]) -> Trained:
        for array, part in zip(arrays, parts, strict=True):
            array[...] = part
        return trained

    return Adjustable(own, lambda weights: write(shaped(arrays, weights)), restore=lambda: write(originals))


def steps_of(model: Any) -> list[Any]:
    """A pipeline's steps, with nested ones opened; any other model is its own only step."""
    if not hasattr(model, "named_steps"):
        return [model]
    return [inner for _, step in model.steps if step not in (None, "passthrough") for inner in steps_of(step)]


def learns(transformer: Any) -> bool:
    """Whether a transformer may keep anything of the data. Only those known to keep nothing are trusted."""
    return not _is(transformer, _STATELESS)


def is_perceptron(model: Any) -> bool:
    return type(model).__module__.startswith("sklearn.neural_network.") and hasattr(model, "coefs_")


class PipelineFolder:
    """Folds the models of one audit, onto features that `inputs` fix."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs
        self._features: dict[str, _Features | None] = {}

    def __call__(self, model: Any) -> Adjustable | Notice | None:
        """The folded model, or why it cannot be folded. None if it does not end in a linear model or a perceptron."""
        *steps, last = steps_of(getattr(model, "best_estimator_", model))
        if not (is_perceptron(last) or (hasattr(last, "__dict__") and predicts_from_coefficients(last))):
            return None
        start = next((place for place, step in enumerate(steps) if learns(step)), len(steps))
        fixed, fitted = steps[:start], steps[start:]
        by_column = all(_is(step, _BY_COLUMN) and not getattr(step, "clip", False) for step in fitted)
        encoded = None if by_column else sorted(set(_encoded(fitted)))
        name = str([[(type(step).__name__, step.get_params()) for step in fixed], encoded])
        if name not in self._features:
            self._features = {name: _features(self._inputs, fixed, encoded)}
        features, (matrix, bias, *deeper) = self._features[name], _layers(last)
        if features is None or (standard := features.folded(fitted, matrix, bias)) is None:
            names = ", ".join(dict.fromkeys(type(step).__name__ for step in fitted if not _is(step, _BY_COLUMN)))
            return Notice("steps_not_affine", names=names, most=_MOST_PROBED)
        layers = [*standard, *deeper]

        def unscaled(weights: Floats) -> list[Floats]:
            first, offset, *others = shaped(layers, weights)
            slopes = first / features.scale[:, None]
            return [slopes, offset - features.mean @ slopes, *others]

        def at(weights: Floats) -> Trained:
            head = _with_layers(last, *unscaled(weights), named=model is last)
            return Trained(head if model is last else _Folded(features.of, head))

        def scores(weights: Floats, inputs: Any) -> Floats:
            slopes, offset = unscaled(weights)
            return np.asarray(features.of(inputs) @ slopes + offset)

        # A search, or the user's own function, may have chosen the features or a setting by the data.
        settings = [type(last).__name__, *(str(getattr(last, setting, "")) for setting in _USED_TO_PREDICT)]
        hidden = storable(getattr(last, "classes_", ())), standard[0].shape, settings, features.mean.astype(np.float32)
        narrow = not deeper and len(bias) <= len(matrix)
        linear = (scores, Trained(_with_layers(last, np.eye(len(bias)), np.zeros(len(bias))))) if narrow else None
        return Adjustable(np.asarray(flat_numbers(layers)), at, witness=digest(hidden), linear=linear)


@dataclass(frozen=True)
class _Folded:
    features: Callable[[Any], Any]
    head: Any
    only_reads = True

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.head, name)
        return (lambda inputs: found(self.features(inputs))) if callable(found) else found


def _features(inputs: Any, fixed: list[Any], encoded: list[int] | None) -> _Features | None:
    """Return a table's fixed features, or None if too many need probes. With `encoded` None, they are its columns."""
    rows = _through(fixed, evenly_spaced(inputs, _MOST_ROWS))
    if encoded is None:
        return _Features(fixed, rows)
    if sparse.issparse(rows) or np.ndim(rows) != 2 or np.shape(rows)[1] > _MOST_PROBED:
        return None
    import pandas as pd

    frame = pd.DataFrame(rows).infer_objects()
    named = [place for place, kind in enumerate(frame.dtypes) if place in encoded or kind.kind not in "biuf"]
    levels = {place: pd.Index(frame.iloc[:, place].unique()) for place in named}
    width = frame.shape[1] + sum(len(values) - 2 for values in levels.values())
    return _ProbedFeatures(fixed, rows, frame, levels) if width <= _MOST_PROBED else None


class _Features:
    """The columns that the `fixed` steps give, for fitted steps that treat each column on its own."""

    def __init__(self, fixed: list[Any], rows: Any) -> None:
        from sklearn.preprocessing import StandardScaler

        self._fixed, self._recent = fixed, list[tuple[Any, Any]]()
        scaler = StandardScaler(with_mean=False).fit(self._plain(rows))
        self.mean, self.scale = np.asarray(scaler.mean_, dtype=float), np.asarray(scaler.scale_, dtype=float)

    def of(self, inputs: Any) -> Any:
        """Return the features of `inputs`. The last two are cached, since every noise level scores the same rows."""
        for known, features in self._recent:
            if known is inputs:
                return features
        self._recent = [(inputs, self._plain(_through(self._fixed, inputs))), *self._recent[:1]]
        return self._recent[0][1]

    def folded(self, fitted: list[Any], matrix: Floats, bias: Floats) -> tuple[Floats, Floats] | None:
        """The first layer's matrix and bias on the standardized features."""
        centre, moved = as_array(_through(fitted, np.array([self.mean, self.mean + self.scale])))
        return (moved - centre)[:, None] * matrix, centre @ matrix + bias

    def _plain(self, rows: Any) -> Any:
        return rows if sparse.issparse(rows) else as_array(rows).astype(float, copy=False)


class _ProbedFeatures(_Features):
    """A table's numeric and categorical columns, with probe rows: a base row, and one that changes each feature."""

    def __init__(self, fixed: list[Any], rows: Any, frame: Any, levels: dict[int, Any]) -> None:
        import pandas as pd

        self._levels = levels
        self._numeric = [place for place in range(frame.shape[1]) if place not in levels]
        numbers = self._numbers(frame)
        self._gappy = np.flatnonzero(np.isnan(numbers).any(axis=0))
        self._fill = np.ma.masked_invalid(numbers).mean(axis=0).filled(0)
        spread = np.ma.masked_invalid(numbers).std(axis=0).filled(0)
        spread = np.where(spread > 1e-9 * np.abs(self._fill), spread, 1)
        count = 1 + len(spread) + len(self._gappy) + sum(len(values) - 1 for values in levels.values())
        probes = self._fill + np.eye(count, len(spread), -1) * spread
        probes[1 + len(spread) + np.arange(len(self._gappy)), self._gappy] = np.nan
        columns, start = dict(zip(self._numeric, probes.T, strict=True)), len(spread) + len(self._gappy)
        for place, values in levels.items():
            codes = np.arange(count) - start
            columns[place] = values.take(np.where((codes > 0) & (codes < len(values)), codes, 0))
            start += len(values) - 1
        table = pd.DataFrame(dict(sorted(columns.items()))).set_axis(frame.columns, axis=1)
        self._probes = table if hasattr(rows, "iloc") else table.to_numpy()
        self._origin, *moved = self._plain(self._probes)
        self._steps = np.diagonal(np.array(moved) - self._origin).copy()
        super().__init__(fixed, rows)
        self._checked = evenly_spaced(rows, _CHECKED_ROWS)
        self._expected = (self._plain(self._checked) - self.mean) / self.scale

    def folded(self, fitted: list[Any], matrix: Floats, bias: Floats) -> tuple[Floats, Floats] | None:
        probed, found = (as_array(_through(fitted, rows)) @ matrix + bias for rows in (self._probes, self._checked))
        slopes = (probed[1:] - probed[0]) / self._steps[:, None]
        first, offset = slopes * self.scale[:, None], probed[0] + (self.mean - self._origin) @ slopes
        error = np.abs(self._expected @ first + offset - found).max()
        return (first, offset) if error <= _ROUNDING * (found.std() + _ROUNDING * np.abs(found).max()) else None

    def _plain(self, rows: Any) -> Floats:
        numbers, cells = self._numbers(rows), getattr(rows, "iloc", rows)
        missing = np.isnan(numbers)
        flags = [own.get_indexer(cells[:, at])[:, None] == np.arange(1, len(own)) for at, own in self._levels.items()]
        return np.hstack([np.where(missing, self._fill, numbers), missing[:, self._gappy], *flags], dtype=float)

    def _numbers(self, rows: Any) -> Floats:
        if hasattr(rows, "iloc"):
            return np.asarray(rows.iloc[:, self._numeric].to_numpy(dtype=float, na_value=np.nan))
        return as_array(rows)[:, self._numeric].astype(float)


def _is(step: Any, names: tuple[str, ...]) -> bool:
    return type(step).__module__.startswith("sklearn.") and type(step).__name__ in names


def _through(steps: list[Any], inputs: Any) -> Any:
    inputs = copied(inputs) if steps else inputs
    for step in steps:
        inputs = step.transform(inputs)
    return inputs


def _encoded(steps: list[Any]) -> Iterator[int]:
    """The input columns that reach an encoder of categories."""
    import pandas as pd
    from sklearn.utils import _safe_indexing

    first, width = steps[0], getattr(steps[0], "n_features_in_", 0)
    places = pd.DataFrame(np.arange(width)[None], columns=getattr(first, "feature_names_in_", None))
    branches = [(steps_of(branch), columns) for _, branch, columns in getattr(first, "transformers_", ())]
    for branch, columns in [(steps, slice(None)), *branches]:
        if any(_is(step, _ENCODERS) for step in branch):
            yield from np.ravel(_safe_indexing(places, columns, axis=1)).tolist()


def _layers(model: Any) -> list[Floats]:
    """The first layer's matrix, with a row per input, and its bias; then all further parameters."""
    if is_perceptron(model):
        return [model.coefs_[0], model.intercepts_[0], *model.coefs_[1:], *model.intercepts_[1:]]
    matrix = np.atleast_2d(model.coef_).T
    return [matrix, np.broadcast_to(model.intercept_, matrix.shape[1])]


def _with_layers(model: Any, matrix: Floats, bias: Floats, *others: Floats, named: bool = False) -> Any:
    head = copy.copy(model)
    if not named:
        vars(head).pop("feature_names_in_", None)
    head.n_features_in_ = len(matrix)
    if is_perceptron(model):
        depth = len(others) // 2
        head.coefs_, head.intercepts_ = [matrix, *others[:depth]], [bias, *others[depth:]]
    else:
        head.coef_, head.intercept_ = (matrix.T, bias) if model.coef_.ndim == 2 else (matrix[:, 0], bias[0])
    return head
