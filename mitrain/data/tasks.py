"""What kind of model a learner gives, and what its labels and outputs mean."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.rows import is_torch, labelled, row_count, storable

Outputs = Literal["logits", "probabilities"]


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the user declared in a `Loss`, and otherwise what the learner and the labels tell.

    Attributes:
        outputs, class_axis, ignore: As in `Loss`.
        trained_on: What the learner's criterion takes its outputs for.
        one_hot: Whether each row of labels is one class, written as a 1 among 0s.
    """

    outputs: Outputs | None = None
    class_axis: int | None = None
    ignore: Any = None
    trained_on: Outputs | None = None
    one_hot: bool = False

    @classmethod
    def of(cls, learner: Any, labels: NDArray[Any], **declared: Any) -> Self:
        """`learner` is a learner, a fitted model or None."""
        learner = getattr(learner, "learner", learner)
        rows_of_bits = labels.ndim == 2 and labels.shape[1] > 1 and is_binary(labels)
        known: dict[str, Any] = {"ignore": -100, "one_hot": rows_of_bits and bool((labels.sum(axis=1) == 1).all())}
        if hasattr(estimator := estimator_of(learner), "get_params"):
            known["ignore"] = -1 if comes_from(last_step(estimator), "sklearn.semi_supervised") else None
        known |= getattr(learner, "conventions", {})
        return cls(**known | {name: value for name, value in declared.items() if value is not None})

    def counted(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Return where there is a label, and not the mark of a missing one."""
        return np.ones(labels.shape, bool) if self.ignore is None else np.asarray(labels != self.ignore)

    def classes_last(self, raw: Floats, labels: NDArray[Any]) -> Floats:
        """Return outputs that hold several scores for each label, with the classes on the last axis."""
        if self.one_hot and raw.shape == labels.shape:
            return raw
        axes = {1, raw.ndim - 1} if self.class_axis is None else {self.class_axis % raw.ndim}
        fitting = [axis for axis in axes if 0 < axis < raw.ndim and raw.size == labels.size * raw.shape[axis]]
        if len(fitting) != 1 or len(raw) != len(labels):
            code = "ambiguous_class_axis" if len(fitting) > 1 else "outputs_do_not_fit"
            raise InputError(Notice(code, shape=str(raw.shape), rows=len(labels), labels=labels.shape[1]))
        return np.moveaxis(raw, fitting[0], -1)


def has_labels(pair: Any) -> bool:
    return isinstance(pair, tuple) and len(pair) > 1


def labels_of(data: Any) -> NDArray[Any]:
    """The labels, a row of them for each row of the data. It has no columns if they are absent or form no array."""
    if has_labels(pair := labelled(data)):
        with suppress(InputError, TypeError, RuntimeError):  # A user's own loss may read anything.
            if not (labels := as_matrix(pair[1])).dtype.names:
                return labels
    return np.zeros((row_count(data), 0))


def as_matrix(values: Any) -> NDArray[Any]:
    array = storable(values)
    return array.reshape(len(array), -1)


def fractional(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" and bool((values != np.round(values)).any())


def is_binary(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


def comes_from(part: Any, package: str) -> bool:
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(part).__mro__)


def estimator_of(learner: Any) -> Any:
    """The scikit-learn estimator that a learner clones; anything else is returned as it is."""
    return learner if hasattr(learner, "get_params") else getattr(learner, "estimator", learner)


def last_step(model: Any) -> Any:
    """The estimator whose outputs a pipeline, a search or a stack passes on, fitted or not."""
    own = getattr(model, "__dict__", {})
    if is_torch(model, "nn", "Module") or not hasattr(model, "get_params"):
        return model
    if "steps" in own and hasattr(model, "named_steps"):
        return last_step(model.steps[-1][1])
    names = ["best_estimator_", "final_estimator_"]
    if type(model).__name__ == "FrozenEstimator" or type(model).__name__.endswith("SearchCV"):
        names.append("estimator")
    elif type(model).__name__ in ("RFE", "RFECV"):
        names.append("estimator_")
    return next((last_step(own[name]) for name in names if name in own), model)


def ranks(model: Any) -> bool:
    """Whether it is a ranker of XGBoost's, LightGBM's or CatBoost's, whose scores compare only within a query."""
    return any(kind.__name__.endswith("Ranker") for kind in type(last_step(model)).__mro__)


def clusters(model: Any) -> bool:
    """Whether `predict` returns cluster numbers, which change from run to run."""
    last = last_step(model)
    return hasattr(last, "get_params") and any(comes_from(last, f"sklearn.{part}") for part in ("cluster", "mixture"))
