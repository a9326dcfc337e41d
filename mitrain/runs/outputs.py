"""Records what each model predicts, so that scikit-learn's scorers can be applied to all runs together."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from mitrain.data.learner import Output
from mitrain.data.losses import RESIDUAL_LOSSES
from mitrain.data.predictions import ClassScores, picks_top_class, predicted
from mitrain.data.sources import Examples, Table
from mitrain.data.tasks import fractional, labels_of
from mitrain.designs.design import Arrays, Design, Run
from mitrain.errors import InputError
from mitrain.notices import Notice
from mitrain.rows import labelled
from mitrain.runs.recording import Recorder

OUTPUTS = "outputs."
ERRORS = {"mse": "neg_mean_squared_error", "mae": "neg_mean_absolute_error", "rmse": "neg_root_mean_squared_error"}
# A class is rare with less than this share of the rows of the largest.
_RARE = 0.15
# Of a larger training set, a run scores only as many examples as it holds out.
_TRAINING_EXAMPLES = 2000


def scorers(scoring: Any) -> dict[str, Any]:
    """Return scorers by name, from any form that `cross_validate` takes. Larger is better for each."""
    if isinstance(scoring, Mapping):
        named = dict(scoring)
    else:
        listed = scoring if isinstance(scoring, list | tuple | set) else [] if scoring is None else [scoring]
        named = {one if isinstance(one, str) else "score": one for one in listed}
        if len(named) < len(listed):
            raise InputError(Notice("bad_scoring", value=reprlib.repr(scoring)))
    for name, one in named.items():
        from sklearn.metrics import get_scorer

        try:
            named[name] = get_scorer(ERRORS.get(one, one))
        except (ValueError, TypeError):
            raise InputError(Notice("bad_scoring", value=reprlib.repr(one))) from None
    return named


def scored(name: str, scorer: Any, outputs: Arrays, classes: Any) -> float:
    """Apply a scorer to a stand-in for a model, which answers with the recorded outputs."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    methods = {key: outputs[key] for key in ("predict", "predict_proba", "decision_function") if key in outputs}
    model = type("Recorded", (ClassifierMixin if len(classes) else RegressorMixin, BaseEstimator), {})()
    for key, values in methods.items():
        setattr(model, key, method := lambda _, values=values: values)
        method.__name__ = key
    model.classes_ = classes
    try:
        return float(scorer(model, None, outputs["truth"]))
    except (AttributeError, TypeError, ValueError, IndexError) as error:
        raise InputError(Notice("scorer_failed", name=name, error=str(error).rstrip("."))) from error


@dataclass(frozen=True, kw_only=True)
class OutputRecorder(Recorder):
    """Adds, for the design named `lead`, entries for the labelled rows that a run trained on or held out."""

    lead: str
    scoring: Mapping[str, Any]
    names: Sequence[str]
    classes: Any

    @classmethod
    def around(cls, plain: Recorder, scoring: Any, table: Table, lead: str) -> Recorder:
        """Return a recorder for `scoring`. If that is None, only the verdict on a rare class needs one."""
        labels = labels_of(table.pair)[plain.scorer.labelled_rows(table.pair)]
        amounts = plain.scorer.facts.name in RESIDUAL_LOSSES or fractional(labels)
        classes, counts = np.unique(labels[:0] if amounts else labels, return_counts=True)
        rare = plain.scorer.facts.name == "zero_one" and labels.shape[1] == 1 and counts.min() < _RARE * counts.max()
        named = scorers(scoring) | scorers("rmse" if plain.scorer.loss.name_or_function == "rmse" else None)
        if not named and not (rare and scoring is None):
            return plain
        if not labels.size:
            raise InputError(Notice("no_labels"))
        # Only a scorer that goes by its own name can be found again when a store is loaded.
        names = ["?" * (isinstance(scoring, Mapping) and scoring.get(name, name) != name) + name for name in named]
        return cls(**vars(plain), lead=lead, scoring=named, names=names, classes=classes)

    def __call__(
        self, design: Design, training: Examples, scored: Sequence[Examples], output: Output, run: Run
    ) -> Arrays:
        arrays = super().__call__(design, training, scored, output, run)
        return arrays | (self._outputs(training, scored[-1], output, run) if design.name == self.lead else {})

    def _outputs(self, training: Examples, pool: Examples, output: Output, run: Run) -> Arrays:
        others = np.setdiff1d(pool.positions, training.positions if pool.table is training.table else [])
        own = np.random.default_rng([run.sample, run.mask or 0]).permutation(training.positions.ravel())
        sides = [Examples(training.table, own[: max(len(others), _TRAINING_EXAMPLES)]), Examples(pool.table, others)]
        parts = [self._predicted(output, labelled(rows)) for side in sides for rows in side.blocks(self.rows_at_once)]
        found = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        ids = [x.positions.repeat(x.table.groups.sizes[x.positions] if x.table.groups else 1) for x in sides]
        found |= {"example": np.concatenate(ids), "member": np.repeat([True, False], [len(own) for own in ids])}
        counted = found.pop("counted")
        found = {key: values[counted] for key, values in found.items()}
        if not run.sample and not run.mask:
            for name, scorer in self.scoring.items():
                scored(name, scorer, found, self.classes)
        found |= {"sample": np.array([run.sample]), "size": counted.sum()[None], "classes": self.classes}
        return {OUTPUTS + key: values for key, values in (found | {"names": np.array(self.names, str)}).items()}

    def _predicted(self, output: Output, sample: Any) -> Arrays:
        model, inputs, labels = output.trained.hypothesis, sample[0], labels_of(sample)
        single = len(self.classes) > 1 and labels.shape[1] == 1
        table = ClassScores.of(model, inputs, labels, self.scorer.task) if single else None
        found = {"truth": labels, "predict": predicted(output, inputs, labels, table)}
        found = {key: values[:, 0] if labels.shape[1] == 1 else values for key, values in found.items()}
        if table:
            columns = table.classes[:, None] == self.classes
            if len(self.classes) == 2:
                found["decision_function"] = table.table @ columns @ [-1, 1]
            if self.scoring and hasattr(model, "predict_proba"):
                table = (
                    table if table.are_probabilities else ClassScores.of_method(model, "predict_proba", inputs, labels)
                )
                found["predict_proba"] = table.table @ columns
            elif self.scoring and picks_top_class(output, self.scorer.task):
                found["predict_proba"] = softmax(table.table, axis=1) @ columns
        return found | {"counted": self.scorer.labelled_rows(sample)}
