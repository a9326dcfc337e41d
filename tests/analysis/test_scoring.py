import re

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

import mitrain
from mitrain.analysis.comparing import _conclusion
from mitrain.analysis.scoring import jackknife
from mitrain.cli.options import gates, parsed_limits
from mitrain.estimators.intervals import mean_of, student_quantile

RNG = np.random.default_rng(0)
RARE = (np.arange(200) < 8).astype(int)
X = RNG.normal(size=(200, 2)) + 1.5 * RARE[:, None]
AMOUNTS = X[:, 0] + RNG.normal(size=200)
FEW = {"n": 0.9, "n_supersamples": 1, "n_masks": 10, "n_resamples": 0, "n_jobs": 1}


class Fixed:
    classes_ = np.arange(2)

    def decision_function(self, inputs):
        return inputs.sum(axis=1) - 2

    def predict(self, inputs):
        return (self.decision_function(inputs) > 0).astype(int)


def fixed(sample, rng):
    return Fixed()


@pytest.mark.parametrize("groups", [None, np.arange(200) % 100])
def test_a_fixed_model_gets_its_scores_on_the_table_though_folds_lack_the_class(groups, tmp_path):
    own = metrics.make_scorer(metrics.fbeta_score, beta=2)
    scoring = {"roc_auc": "roc_auc", "f1": own}
    report = mitrain.audit(fixed, (X, RARE), scoring=scoring, groups=groups, store=tmp_path, **FEW)
    found, predicted = report.metrics(), Fixed().predict(X)
    masks = report.runs.leave_out.masks
    folds = [np.flatnonzero(mask[np.arange(200) % len(mask)] == 0) for mask in masks]
    pairs = [X[i].sum() > X[j].sum() for fold in folds for i in fold for j in fold if RARE[i] > RARE[j]]
    assert found["test_roc_auc"] == pytest.approx(np.mean(pairs)) and not all(RARE[fold].any() for fold in folds)
    assert found["test_f1"] == found["train_f1"] == pytest.approx(metrics.fbeta_score(RARE, predicted, beta=2))
    loaded = mitrain.load(tmp_path)
    assert loaded.scores == {"roc_auc": report.scores["roc_auc"]} and "own_scorer" in [n.code for n in loaded.notes]
    assert mitrain.load(tmp_path, scoring="recall").scores["recall"].test.value == predicted[:8].mean()


def test_errors_are_positive_and_agree_with_the_loss():
    report = mitrain.audit(Ridge(), (X, AMOUNTS), scoring=["rmse", "neg_mean_squared_error", "r2"], **FEW)
    rmse, negative, r2 = report.scores.values()
    assert rmse.test.value**2 == pytest.approx(report.risks.test.value) == -negative.test.value
    assert rmse.train.value**2 == pytest.approx(report.risks.train.value)
    assert r2.test.value == pytest.approx(1 - report.risks.test.value / AMOUNTS.var())
    assert 0 < rmse.test.low < rmse.test.value < rmse.test.high and not rmse.larger_is_better


def test_the_jackknife_of_a_mean_is_students_interval_with_room_for_skew():
    values = RNG.exponential(size=20)
    found = jackknife(np.array([values.mean(), *((values.sum() - values) / 19)]), 1, 0.95)
    assert found.value - found.low == pytest.approx(student_quantile(19, 0.95) * values.std(ddof=1) / 20**0.5)
    assert found.high == pytest.approx(mean_of(values, confidence=0.95).high)


def test_a_rare_class_is_judged_by_auc_and_a_gate_fails_a_low_one():
    result = mitrain.compare({"constant": DummyClassifier(), "weak": LogisticRegression(C=1e-4)}, (X, RARE), **FEW)
    constant, weak = (report.scores["roc_auc"].test for report in result.reports.values())
    assert constant.value == 0.5 and weak.value > 0.8
    assert _conclusion(result.reports)[1] == ["weak"]
    assert [gate.passed for gate in gates(result.reports, ["test_roc_auc=0.5"], "below")] == [False, True]


@pytest.mark.parametrize(
    ("limit", "side"), [("test_roc_auc=0.9", "above"), ("test_rmse=1", "below"), ("auc=1", "below")]
)
def test_a_gate_on_the_wrong_side_is_refused(limit, side):
    with pytest.raises(mitrain.InputError):
        parsed_limits([limit], side)


@pytest.mark.parametrize("scoring", ["auc", 3, "roc_auc", metrics.r2_score, lambda model, inputs, _: inputs.sum()])
def test_a_scorer_that_does_not_apply_is_refused(scoring):
    with pytest.raises(mitrain.InputError):
        mitrain.audit(Ridge(), (X, AMOUNTS), scoring=scoring, **FEW)


def test_a_long_sweep_prints_briefly():
    result = mitrain.sweep(DecisionTreeRegressor(), (X, AMOUNTS), over="max_depth", values=range(1, 13), **FEW)
    text = str(result).partition("Warning:")[0]
    assert len(text.splitlines()) <= 25 and len(re.findall(r"[^\W\d]+", text)) <= 120
