"""The losses that go by a name: which one fits the data, and its value on each row."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from mitrain.data import tasks
from mitrain.data.learner import Output
from mitrain.data.predictions import ClassScores, picks_top_class, predicted
from mitrain.data.tasks import Task, as_matrix, fractional
from mitrain.errors import InputError, listed
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.rows import as_array, copied, label_field, labelled, storable

_NAMES = ("zero_one", "balanced_zero_one", "hamming", "squared", "absolute", "brier", "log", "ranking", "next_token")
_ALIASES = {"0_1": "zero_one", "log_loss": "log", "squared_error": "squared", "absolute_error": "absolute"}
_ALIASES |= {"accuracy": "zero_one", "mse": "squared", "mae": "absolute", "ndcg": "ranking"}
_ALIASES |= {"root_mean_squared_error": "rmse"}
_NO_MEAN = re.compile(r"(^|_)(auc|auroc|f1|fbeta|precision|recall|r2|mcc)(_|$)")
MOST_NUMBERED_CLASSES = 20
# The loss `rmse` is the squared one, with its root among the scorers.
POWERS = {"squared": 2, "absolute": 1, "rmse": 2}
# Predicting 0 and 1 for the labels −1 and 1 makes about half of the predictions stray.
_STRAY_SHARE = 0.25
# Each row's loss; its prediction, where that is one value which fixes the loss; and its score for the attack.
Scored = tuple[NDArray[Any], NDArray[Any] | None, Floats | None]


def canonical(loss: Any, *, any_name: bool = False) -> str | Callable[[Any, Any], Any]:
    """A loss's name in its one spelling, or its function; whatever is no mean over rows is refused."""
    is_metric = str(getattr(loss, "__module__", "")).startswith("sklearn.metrics")
    if callable(loss) and not is_metric:
        return loss  # type: ignore[no-any-return]
    name = re.sub(r"[-\s]", "_", str(getattr(loss, "__name__", loss)).lower())
    if _NO_MEAN.search(name):
        raise InputError(Notice("no_mean", name=name))
    if (name := _ALIASES.get(name, name)) in (*_NAMES, *POWERS) and not is_metric:
        return name
    if any_name and isinstance(loss, str):
        return loss
    raise InputError(
        f"The loss {getattr(loss, '__name__', loss)!r} is not one that mitrain can score row by row. Pass one of "
        f"{', '.join(_NAMES)}, or a function loss(hypothesis, sample) with one value per row."
    )


def by_labels(data: Any, learner: Any = None) -> str | Callable[[Any, Any], Floats]:
    """The usual loss for these labels: squared for fractions, else 0-1. Without labels, the estimator's own."""
    if tasks.has_labels(data):
        if fractional(labels := storable(data[1])):
            return "squared"
        if labels.dtype.kind in "iuf" and (count := len(np.unique(labels))) > MOST_NUMBERED_CLASSES:
            raise InputError(Notice("classes_or_amounts", count=count))
        return "zero_one"
    estimator = tasks.estimator_of(learner)
    if hasattr(estimator, "transform") and hasattr(estimator, "predict") and tasks.clusters(estimator):
        return squared_distance_to_centre
    if hasattr(estimator, "inverse_transform"):
        return reconstruction_error
    if hasattr(estimator, "score_samples"):
        return negative_score
    raise InputError(_label_column(data) or Notice("no_labels"))


def squared_distance_to_centre(model: Any, rows: Any) -> Floats:
    return np.asarray(as_array(model.transform(rows)).min(axis=1) ** 2)


def reconstruction_error(model: Any, rows: Any) -> Floats:
    original = as_array(rows).astype(float)
    return np.asarray(((as_array(model.inverse_transform(model.transform(rows))) - original) ** 2).sum(axis=1))


def negative_score(model: Any, rows: Any) -> Floats:
    return -as_array(model.score_samples(rows))


def _label_column(data: Any) -> Notice | None:
    name = label_field(getattr(data, "column_names", getattr(data, "columns", ())))
    return Notice("labels_in_a_column", name=name) if name else None


def check_data(name: str, data: Any, learner: Any = None, *, weighted: bool = False) -> None:
    if canonical(name) == "next_token":
        return
    supervised = name not in POWERS or hasattr(tasks.estimator_of(learner), "get_params")
    if not tasks.has_labels(data) and (supervised or isinstance(data, tuple | dict)):
        raise InputError(
            _label_column(data)
            or f"The loss '{name}' compares predictions with labels, but there are none. Pass (X, y), or a field "
            "'labels'."
        )
    targets = storable(data[1] if isinstance(data, tuple) else data)
    if targets.dtype.names:
        raise InputError(Notice("labels_with_fields", names=", ".join(targets.dtype.names)))
    numeric, single = targets.dtype.kind in "biuf", targets.size == len(targets)
    if name == "ranking" and not (numeric and single and targets.min() >= 0):
        raise InputError(Notice("ranking_needs_queries"))
    if name in POWERS and not numeric:
        raise InputError(f"The loss '{name}' needs numbers, but got values like {targets.flat[0]!s}. Try 'zero_one'.")
    if name not in (*POWERS, "ranking") and fractional(targets):
        raise InputError(f"The loss '{name}' needs classes, not labels with fractions. Try 'squared' or 'absolute'.")
    if (weighted or name == "balanced_zero_one") and not single:
        raise InputError(f"The loss '{name}' needs one label per row, but the labels have shape {targets.shape}.")


class NamedLoss:
    """A loss by its name, for data with these `labels`: all of them if `complete`, and else those of a preview."""

    def __init__(self, name: str, task: Task, costs: Mapping[Any, float] | None, labels: Any, complete: bool) -> None:
        self.name, self.task, self.costs = name, task, costs
        if name in ("zero_one", "hamming", "brier", "log"):
            self._known, counts = np.unique(labels, return_counts=True)
            # The share of labels seen once estimates the unseen mass (Good 1953). One class gives no estimate.
            missed = np.count_nonzero(counts == 1) / counts.sum() if len(counts) > 1 else 1.0
            self._tolerated = 0.0 if complete else missed + _STRAY_SHARE

    def __call__(self, output: Output, sample: Any, with_scores: bool) -> Scored:
        model, sizes = output.trained.hypothesis, getattr(sample, "group_sizes", None)
        if self.name == "next_token":
            from mitrain.nn.tokens import sequence_losses

            return sequence_losses(model, copied(sample)), None, None
        if not isinstance(sample := labelled(sample), tuple):
            rows = as_matrix(sample).astype(float)
            if output.weights is None or output.weights.shape != rows.shape[1:]:
                raise InputError(
                    f"Without labels, '{self.name}' is the distance from the learner's output to a row, so the learner "
                    f"must return {rows.shape[1]} numbers. Otherwise pass a function loss(hypothesis, sample)."
                )
            return self._distances(rows - output.weights), None, _single(rows - output.weights)
        inputs, labels = sample[0], as_matrix(sample[1])
        if tasks.clusters(model) and not output.trained.predict:
            raise InputError(Notice("clusters_are_no_labels", kind=type(tasks.last_step(model)).__name__))
        if self.name == "ranking":
            scores = predicted(output, inputs, labels)[:, 0].astype(float)
            return _ranking_losses(scores, labels[:, 0], sizes), None, None
        if self.name in POWERS:
            predictions = predicted(output, inputs, labels).astype(float)
            residuals = np.where(self.task.counted(labels), labels - predictions, 0)
            return self._distances(residuals), _single(predictions), _single(residuals)
        return self._of_classes(output, inputs, labels, with_scores)

    def _distances(self, residuals: Floats) -> Floats:
        return np.asarray((np.abs(residuals) ** POWERS[self.name]).sum(axis=1))

    def _of_classes(self, output: Output, inputs: Any, given: NDArray[Any], with_scores: bool) -> Scored:
        model, task, by_chances = output.trained.hypothesis, self.task, self.name in ("brier", "log")
        needs_outputs = by_chances or picks_top_class(output, task)
        table = ClassScores.of_outputs(output, inputs, given, task) if needs_outputs else None
        counted = task.counted(labels := table.aligned(given) if table else given)
        if by_chances:
            table = table or _probabilities(model, inputs, labels, counted)
            chances = table.table if table.are_probabilities else softmax(table.table, axis=1)
            of_label = (chances * (labels.reshape(-1, 1) == table.classes)).sum(axis=1)
            losses = _row_means(self._of_chances(of_label, (chances**2).sum(axis=1)).reshape(labels.shape), counted)
            suspects, predictions = table.classes[table.table.argmax(axis=1)], None
        else:
            if table:
                guesses = table.table.argmax(axis=1).reshape(labels.shape)
            else:
                table = ClassScores.of(model, inputs, labels, task) if with_scores and output.predict else None
                guesses = predicted(output, inputs, labels, table)
            if fractional(guesses) and not output.predict:
                raise InputError(Notice("single_output_undeclared"))
            if fractional(guesses) or (guesses.dtype.kind in "US") != (labels.dtype.kind in "US"):
                raise InputError(Notice("predictions_of_other_kind", prediction=guesses.flat[0], label=labels.flat[0]))
            wrong = (guesses != labels) & counted
            losses = _row_means(wrong, counted) if self.name == "hamming" else wrong.any(axis=1).astype(float)
            if self.costs:
                losses[counted[:, 0]] *= self._costs_of(labels[counted])
            suspects, predictions = guesses[wrong], _single(guesses)
            if predictions is not None and predictions.dtype.kind in "biuf":
                predictions = predictions.astype(np.int16 if np.abs(guesses.astype(float)).max() < 2**15 else np.int64)
        if labels is given:
            self._warn_of_labels(model, suspects, labels.size)
        return losses, predictions, table.logits(labels, task) if table and with_scores else None

    def _of_chances(self, of_label: Floats, sum_of_squares: Floats | float) -> Floats:
        if self.name == "brier":
            # Half the sum over classes lies in [0, 1], and is the usual (p − y)² for two classes.
            return ((sum_of_squares - 2 * of_label + 1) / 2).clip(0, 1)
        with np.errstate(divide="ignore"):
            return np.asarray(-np.log(of_label.clip(0, 1)))

    def _costs_of(self, labels: NDArray[Any]) -> Floats:
        classes, codes = np.unique(labels, return_inverse=True)
        try:
            return np.array([self.costs[x] if self.costs else 1 for x in classes.tolist()], dtype=float)[codes]
        except KeyError as label:
            raise InputError(f"class_weight has no cost for the label {label}. Give one for every label.") from None

    def _warn_of_labels(self, model: Any, suspects: NDArray[Any], count: int) -> None:
        """Warn if many of `count` predictions are none of the labels, or if a model of 0, 1, … left out a label −1."""
        known, classes = self._known, getattr(model, "classes_", ())
        strays = suspects[known[np.searchsorted(known, suspects) % len(known)] != suspects]
        if len(strays) > self._tolerated * count:
            how = "predict_proba favoured" if self.name in ("brier", "log") else "predict returned"
            shown = {"value": np.sort(strays)[0], "labels": listed(known[:4].tolist())}
            warnings.warn(Notice("prediction_not_a_label", how=how, **shown), stacklevel=1)
        from_zero = isinstance(classes, np.ndarray) and len(classes) > 1 and classes[0] == 0
        if from_zero and known[0] == -1 != self.task.ignore:
            warnings.warn(Notice("label_may_be_a_mark"), stacklevel=1)

    def of_constants(self, targets: NDArray[Any], weights: Floats, *, search: bool) -> Iterator[Floats]:
        """Row losses of the best constant predictor; with `search`, of others that clipping may favour too."""
        if self.name in POWERS:
            targets, levels = targets.astype(float), np.linspace(0.02, 0.98, 49) if search else [0.5]
            quantiles = np.quantile(targets, levels, axis=0, weights=weights, method="inverted_cdf")
            yield from (self._distances(targets - constant) for constant in (weights @ targets, *quantiles))
        elif self.name != "ranking" and targets.shape[1] == 1:
            classes, codes = np.unique(targets[:, 0], return_inverse=True)
            shares, costs = np.bincount(codes, weights).astype(float), self._costs_of(classes)
            if self.name in ("zero_one", "hamming"):
                yield (codes != np.argmax(shares * costs)) * costs[codes]
            else:
                yield self._of_chances(shares[codes], float(shares @ shares))


def _single(values: NDArray[Any]) -> NDArray[Any] | None:
    return values[:, 0] if values.shape[1] == 1 else None


def _row_means(values: NDArray[Any], counted: NDArray[np.bool_]) -> Floats:
    return np.asarray(np.where(counted, values, 0).sum(axis=1) / np.maximum(counted.sum(axis=1), 1))


def _ranking_losses(scores: Floats, grades: NDArray[Any], sizes: NDArray[np.int64] | None) -> Floats:
    """1 − NDCG of each row's query. Tied rows share their discounts, so the table's order cannot help."""
    if sizes is None:
        raise InputError(Notice("ranking_needs_queries"))
    query = np.repeat(np.arange(len(sizes)), sizes)
    discounts = 1 / np.log2(2 + np.arange(len(query)) - (np.cumsum(sizes) - sizes)[query])
    best = np.bincount(query, grades[np.lexsort((-grades.astype(float), query))] * discounts)
    order = np.lexsort((-scores, query))
    ties = np.cumsum(np.r_[False, (np.diff(scores[order]) != 0) | (np.diff(query) != 0)])
    gains = np.bincount(query, grades[order] * (np.bincount(ties, discounts) / np.bincount(ties))[ties])
    return np.asarray(1 - np.divide(gains, best, out=np.ones(len(best)), where=best > 0).clip(0, 1)[query])


def _probabilities(model: Any, inputs: Any, labels: NDArray[Any], counted: NDArray[np.bool_]) -> ClassScores:
    if not hasattr(model, "predict_proba"):
        raise InputError(
            f"This loss needs probabilities, but the {type(model).__name__} has no predict_proba. Use 'zero_one', or a "
            "learner that gives probabilities."
        )
    found = ClassScores.of_method(model, "predict_proba", inputs, labels)
    if found.table.min() < 0 or not np.allclose(found.table.sum(1), 1, atol=1e-3):
        raise InputError("predict_proba must return a row per example and a column per class, each row summing to 1.")
    if not hasattr(model, "classes_") and (labels.dtype.kind in "US" or labels.min(initial=0, where=counted) < 0):
        raise InputError("The labels are not column numbers of predict_proba. Give the model a classes_ attribute.")
    return found
