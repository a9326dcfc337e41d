"""Reads a fitted model's predictions and class scores. Losses, scorers, the attack and certificates all use these."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit

from mitrain.data.learner import Output, finite
from mitrain.data.tasks import Task, clusters, is_binary, last_step
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.rows import as_array, hand_over, is_torch, refuse_masked, storable, take

# Stands for a probability of exactly 0 or 1. Beside 1, a double resolves logits only up to 37.
CERTAIN = 50.0
# Fewer logits than this may well all lie between 0 and 1.
_TELLING_OUTPUTS = 32
# The classes whose `predict` returns the top class of another method, by that method and the least lead at which it
# surely does. 1e-4 is far above the rounding of single precision. An SVC moves each class's votes by under a third.
_TOP_CLASS = {
    ("predict_proba", 0.0): ("ForestClassifier", "BaggingClassifier"),
    ("predict_proba", 1e-4): (
        *("BaseDecisionTree", "CalibratedClassifierCV", "KNeighborsClassifier", "MLPClassifier", "_BaseNB"),
        *("LGBMClassifier", "XGBClassifier"),
    ),
    ("decision_function", 1e-4): (
        *("AdaBoostClassifier", "GradientBoostingClassifier", "HistGradientBoostingClassifier"),
        *("LinearClassifierMixin", "_RidgeClassifierMixin"),
    ),
    ("decision_function", 2 / 3): ("BaseSVC",),
}
_UNDECLARED = Task()


@dataclass(frozen=True)
class ClassScores:
    """A row for each label and a column for each class, of probabilities or else of logits.

    An example with several labels, such as a tagged sentence, has consecutive rows. From a lead of `decisive_lead` on,
    the model is known to predict the top class.
    """

    table: Floats
    classes: NDArray[Any]
    are_probabilities: bool
    decisive_lead: float | None = None

    @classmethod
    def of(cls, model: Any, inputs: Any, labels: NDArray[Any], task: Task = _UNDECLARED) -> Self | None:
        """Return the model's class scores, or None on any failure: they are optional and must not stop the audit."""
        with suppress(Exception):
            if _raw_outputs(output := Output.bare(model), task):
                task = replace(task, trained_on=task.trained_on or "logits") if _is_module(model) else task
                found = cls.of_outputs(output, inputs, labels, task)
            else:
                usual = "predict_proba" if hasattr(model, "predict_proba") else "decision_function"
                method, lead = _top_class_rule(model) or (usual, None)
                found = cls.of_method(model, method, inputs, labels, lead)
            # Without a list of classes, the labels must be column numbers.
            if found and (hasattr(model, "classes_") or np.isin(labels[task.counted(labels)], found.classes).all()):
                return None if clusters(model) else found
        return None

    @classmethod
    def of_outputs(cls, output: Output, inputs: Any, labels: NDArray[Any], task: Task) -> Self | None:
        """Read a model's raw outputs as logits. Return None if it has none, or if they may be amounts."""
        if (forward := _raw_outputs(output, task)) is None:
            return None
        model = output.trained.hypothesis
        raw = as_array(forward(hand_over(inputs, model))).astype(float)
        finite(raw[np.isnan(raw)], "outputs")
        yes_or_no = raw.size == labels.size and not task.one_hot
        if not yes_or_no:
            raw = task.classes_last(raw, labels)
        elif labels.shape[1] > 1 and not is_binary(labels[task.counted(labels)]):
            return None
        kind = task.outputs or task.trained_on
        if not task.outputs and 0 <= raw.min() <= raw.max() <= 1:
            from mitrain.nn.tensors import ends_in_probabilities

            # Values alone never make outputs probabilities, since a row's loss would then depend on the other rows.
            if ends_in_probabilities(forward, take(inputs, np.arange(min(len(labels), 2)))):
                kind = "probabilities"
            elif not kind and raw.size >= _TELLING_OUTPUTS and _like_probabilities(raw, model, yes_or_no):
                raise InputError(Notice("logits_or_probabilities"))
        if not kind and not getattr(model, "classifies", not yes_or_no):
            return None
        if kind == "probabilities" and (raw.min() < 0 or raw.max() > 1):
            raise InputError(Notice("not_probabilities", least=raw.min(), most=raw.max()))
        raw = _both_classes(raw, kind == "probabilities") if yes_or_no else raw
        if kind == "probabilities":
            raw = np.log(raw, out=np.full(raw.shape, -CERTAIN), where=raw > 0)
        table, lead = raw.reshape(-1, raw.shape[-1]).clip(-1e300, 1e300), 0.0 if picks_top_class(output, task) else None
        return cls(table, np.arange(table.shape[1]), False, lead)

    @classmethod
    def of_method(cls, model: Any, method: str, inputs: Any, labels: NDArray[Any], lead: float | None = None) -> Self:
        """Read `predict_proba` or `decision_function`, in any of the forms that scikit-learn gives them."""
        given, are_probabilities = getattr(model, method)(hand_over(inputs, model)), method == "predict_proba"
        classes: Any = getattr(model, "classes_", None)
        listed_by_label = isinstance(classes, list) and np.ndim(classes[0]) == 1
        if listed_by_label and isinstance(given, list):
            parts, classes = zip(given, classes, strict=True), np.unique(storable(np.concatenate(classes)))
            table, lead = np.stack([part @ (own[:, None] == classes) for part, own in parts], axis=1), None
        else:
            table = as_array(given).astype(float)
            if listed_by_label or labels.shape[1] > 1:
                classes, lead = None, None
            if table.size == labels.size and (classes is None or len(classes) == 2):
                table = _both_classes(table, are_probabilities)
            elif not are_probabilities and getattr(last_step(model), "decision_function_shape", "") == "ovo":
                table = _closest_contests(table, len(classes))
        classes = np.arange(table.shape[-1]) if classes is None else storable(classes)
        if len(table) != len(labels) or table.shape[-1] != len(classes) or table.size != labels.size * len(classes):
            rows, each = labels.shape
            raise InputError(Notice("outputs_do_not_fit", shape=str(table.shape), rows=rows, labels=each))
        return cls(finite(table.reshape(-1, len(classes)), "probabilities"), classes, are_probabilities, lead)

    def aligned(self, labels: NDArray[Any]) -> NDArray[Any]:
        """The labels, as class numbers if they are one-hot rows and the scores are one row for each of those."""
        return labels.argmax(axis=1)[:, None] if labels.size > len(self.table) else labels

    def predictions(self, predict: Any, inputs: Any) -> NDArray[Any]:
        """What `predict` returns. It is called only on the rows that `decisive_lead` does not settle."""
        best = self.table.argmax(axis=1)
        found: NDArray[Any] = self.classes[best]
        if self.decisive_lead:
            near = self.table >= self.table[np.arange(len(best)), best, None] - self.decisive_lead
            if np.count_nonzero(near) > len(best):
                tied = np.flatnonzero(near.sum(axis=1) > 1)
                found[tied] = storable(predict(take(inputs, tied)))
        return found

    def logits(self, labels: NDArray[Any], task: Task = _UNDECLARED) -> Floats:
        """Return each example's score: the logit of its label's probability, or of its labels' geometric mean one.

        An example without any label is scored on the classes that the model favours.
        """
        counted = task.counted(labels := self.aligned(labels))
        if not counted.all():
            labels = np.where(counted, labels, self.classes[self.table.argmax(axis=1)].reshape(labels.shape))
        found = self._label_logits(labels.reshape(-1, 1))
        if labels.shape[1] == 1:
            return found
        logs = log_expit(found.clip(-CERTAIN, CERTAIN)).reshape(labels.shape)
        mean = logs.mean(axis=1, where=counted | ~counted.any(axis=1, keepdims=True))
        return np.asarray(mean - np.log(-np.expm1(mean)))

    def _label_logits(self, labels: NDArray[Any]) -> Floats:
        """ln p(label) − ln p(any other class). Summing the others keeps the digits that 1 − p would lose."""
        # With the classes first, numpy reduces over a few of them several times as fast.
        own, table = self.classes[:, None] == labels.T, np.ascontiguousarray(self.table.T)
        of_label = (table * own).sum(axis=0)
        if self.are_probabilities:
            with np.errstate(divide="ignore", invalid="ignore"):
                found = np.log(of_label / (table * ~own).sum(axis=0))
            return np.asarray(np.nan_to_num(found, nan=0.0, posinf=CERTAIN, neginf=-CERTAIN))
        rivals = np.where(own, -np.inf, table)
        top = rivals.max(axis=0)
        # Scores are kept in single precision, in which exp is several times as fast.
        others = np.exp(np.maximum(rivals - top, -CERTAIN), dtype=np.float32).sum(axis=0, dtype=float)
        return np.where(own.any(axis=0), of_label - top - np.log(others), -CERTAIN)


def predicted(output: Output, inputs: Any, labels: NDArray[Any], table: ClassScores | None = None) -> NDArray[Any]:
    """Return a prediction for each label. They are read off the model's class scores in `table`, where those tell."""
    model = output.trained.hypothesis
    if (predict := output.predict or _raw_outputs(output, _UNDECLARED)) is None:
        raise InputError(Notice("cannot_predict", kind=type(model).__name__))
    if table and table.decisive_lead is not None and not output.trained.predict:
        return table.predictions(predict, inputs).reshape(len(labels), -1)
    refuse_masked(given := predict(hand_over(inputs, model)), "predictions")
    predictions = storable(given)
    if predictions.shape[:1] != labels.shape[:1] or predictions.size != labels.size:
        raise InputError(
            f"predict returned shape {predictions.shape} for {len(labels)} rows with {labels.shape[1]} label each. "
            "It must return one prediction per label; take the argmax of class scores."
        )
    return finite(predictions.reshape(labels.shape), "predictions")


def picks_top_class(output: Output, task: Task) -> bool:
    """Whether the model has no way to predict a class but by the largest of its raw outputs."""
    if _is_network(output.trained.hypothesis):
        return not output.trained.predict
    return bool(_raw_outputs(output, task) and (task.outputs or not output.predict))


def _raw_outputs(output: Output, task: Task) -> Callable[[Any], Any] | None:
    """Return the function that gives raw outputs: a network's, or a `predict` that was declared to give scores."""
    model = output.trained.hypothesis
    if _is_network(model):
        return model._outputs  # type: ignore[no-any-return]
    if hasattr(model, "predict_proba"):
        return None
    if task.outputs and output.predict:
        return output.predict
    return partial(_module_outputs, model) if _is_module(model) else None


def _is_network(model: Any) -> bool:
    """Whether it is mitrain's wrapper of a user's module."""
    return type(model).__module__.startswith("mitrain.") and hasattr(model, "_outputs")


def _is_module(model: Any) -> bool:
    return is_torch(model, "nn", "Module") and not hasattr(model, "predict_proba")


def _module_outputs(module: Any, inputs: Any) -> Any:
    from mitrain.nn.tensors import as_tensor, call, evaluating, mapped

    weight = next(module.parameters())

    def converted(part: Any) -> Any:
        tensor = as_tensor(part, "inputs")
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)

    with evaluating(module):
        return call(module, mapped(converted, inputs)).double()


def _like_probabilities(raw: Floats, model: Any, yes_or_no: bool) -> bool:
    if not yes_or_no:
        return bool(np.allclose(raw.sum(axis=-1), 1, atol=0.01))
    # Early in training, logits often lie in a narrow band. A certified model is given no such benefit of the doubt.
    return not is_binary(raw) and (getattr(model, "is_final", False) or float(np.ptp(raw)) > 0.75)


def _both_classes(second: Floats, are_probabilities: bool) -> Floats:
    return np.stack([1 - second if are_probabilities else np.zeros_like(second), second], axis=-1)


def _top_class_rule(model: Any) -> tuple[str, float] | None:
    """Return the method whose argmax `predict` follows and the lead needed, or None, as for a user's subclass."""
    library = type(model).__module__.split(".")[0]
    if library not in ("sklearn", "lightgbm", "xgboost") or getattr(model, "decision_function_shape", "ovr") != "ovr":
        return None
    owner = getattr(getattr(model, "predict", None), "__qualname__", "").removesuffix(".predict")
    if owner in ("Pipeline", "BaseSearchCV"):
        return _top_class_rule(model.steps[-1][1] if owner == "Pipeline" else model.best_estimator_)
    # Other objectives of the boosters return scores that are no probabilities, and have rules of their own.
    objective = getattr(model, "objective", None)
    if callable(objective) or (library == "xgboost" and objective not in ("binary:logistic", "multi:softprob")):
        return None
    return next((rule for rule, owners in _TOP_CLASS.items() if owner in owners), None)


def _closest_contests(pairs: Floats, classes: int) -> Floats:
    """Turn one-against-one scores into class scores: half of each class's least margin over any rival."""
    margins, (first, second) = np.full((len(pairs), classes, classes), np.inf), np.triu_indices(classes, 1)
    margins[:, first, second], margins[:, second, first] = pairs, -pairs
    return np.asarray(margins.min(axis=2) / 2)
