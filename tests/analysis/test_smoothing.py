import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    QuantileTransformer,
    StandardScaler,
)

import mitrain
from mitrain import Loss, Trained
from mitrain.cli.tables.problem import TableLearner
from mitrain.data.weights import PipelineFolder

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3)) * [1, 100, 0.01] + [0, 1000, 5]
Y = X[:, 0] + RNG.normal(size=120)
GAPPY = np.where(RNG.random(X.shape) < [0.2, 0, 0], np.nan, X)
CODED = np.column_stack([GAPPY, RNG.integers(3, size=120), np.arange(120) // 118])
FRAME = pd.DataFrame(GAPPY, columns=list("abc")).assign(site=RNG.choice(list("xyz"), 120))
BY_NAME = make_column_transformer((SimpleImputer(), ["a", "b"]), (OneHotEncoder(), ["site"]), remainder="passthrough")
FEW = {"n_supersamples": 0, "n_resamples": 24, "n_jobs": 1}
CLIPPED = Loss("squared", clip=9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "inputs", "size"),
    [
        (Ridge(fit_intercept=False), X, 4),
        (make_pipeline(StandardScaler(), Ridge()), pd.DataFrame(X, columns=list("abc")), 4),
        (make_pipeline(MaxAbsScaler(), Ridge()), sparse.csr_matrix(X), 4),
        (make_pipeline(StandardScaler(), PCA(2), Ridge()), X, 4),
        (make_pipeline(PolynomialFeatures(2), StandardScaler(), Ridge()), X, 11),
        (make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(2, 2), max_iter=3)), X, 17),
        (make_pipeline(BY_NAME, StandardScaler(), Ridge()), FRAME, 7),
        (TableLearner(Ridge(), n_numbers=3, n_texts=2, classify=False).fit.estimator, CODED, 8),
    ],
)
def test_folded_weights_predict_as_the_pipeline_does(model, inputs, size):
    folded = PipelineFolder(inputs)(model.fit(inputs[:60], Y[:60]))
    assert folded.weights.shape == (size,)
    assert folded.at(folded.weights).hypothesis.predict(inputs) == pytest.approx(model.predict(inputs), abs=1e-6)
    assert not folded.at(0 * folded.weights).hypothesis.predict(inputs).any()


def test_a_curved_step_is_not_folded():
    learner = make_pipeline(QuantileTransformer(n_quantiles=9), Ridge())
    report = mitrain.audit(learner, (X, Y), loss=CLIPPED, **FEW | {"n_resamples": 2})
    assert "QuantileTransformer" in report.bounds["xu_raginsky_smoothed"].reason


@pytest.fixture(scope="module")
def smoothed_mean():
    def draw(size, rng):
        return rng.normal(size=(size, 12))

    return mitrain.audit(lambda s, rng: s.mean(axis=0), draw, n=100, loss=Loss("squared", clip=100), n_supersamples=0)


def test_every_level_of_a_smoothed_mean_has_its_closed_form(smoothed_mean):
    levels = json.loads(json.dumps(smoothed_mean.to_dict(), allow_nan=False))["smoothing"]
    assert len(levels) >= 7
    for level in levels:
        ratio = 0.01 / level["noise_std"] ** 2
        assert level["global"]["value"] == pytest.approx(6 * math.log1p(ratio), rel=0.1)
        assert level["individual"]["value"] == pytest.approx(-6 * math.log1p(-ratio / (1 + ratio) / 100), rel=0.1)
        cost = level["cost"]
        assert abs(cost["value"] - 12 * level["noise_std"] ** 2) <= cost["high"] - cost["low"]


def test_the_quoted_bounds_are_those_of_the_chosen_level(smoothed_mean):
    (chosen,) = (level for level in smoothed_mean.to_dict()["smoothing"] if level["chosen"])
    for key in ("xu_raginsky", "individual_sample"):
        assert smoothed_mean.bounds[f"{key}_smoothed"].high == pytest.approx(chosen[key]["high"])
        assert chosen[key]["value"] > 24 / 100
    assert "smoothing=False" in " ".join(smoothed_mean.notes)
    assert len(smoothed_mean.sections["smoothing"].charts) == 2


def test_smoothing_changes_no_run_and_can_be_turned_off(tmp_path):
    options = {"learner": make_pipeline(StandardScaler(), RidgeClassifier()), "data": (X, Y > 0)} | FEW
    on, off = mitrain.audit(**options, store=tmp_path), mitrain.audit(**options, smoothing=False)
    assert np.array_equal(on.runs.resample.weights, off.runs.resample.weights)
    assert on.bounds["xu_raginsky_smoothed"].status == "ok"
    assert mitrain.load(tmp_path).to_dict() == on.to_dict()
    assert (off.to_dict()["smoothing"], off.bounds["xu_raginsky_smoothed"].reason.code == "smoothing_off") == ([], True)


@pytest.mark.parametrize("hidden", [None, "intercept", "all"])
def test_noise_must_reach_all_that_predict_reads(hidden):
    inputs = np.column_stack([X[:, 0], np.ones(120)])

    def fit(sample, rng):
        weights = np.linalg.lstsq(*sample)[0]
        slope = weights[0] if hidden == "all" else weights[:1]
        intercept = weights[1] if hidden else weights[1:]
        return Trained(weights, predict=lambda rows: slope * rows[:, 0] + intercept)

    report = mitrain.audit(fit, (inputs, Y), loss=CLIPPED, **FEW)
    assert (report.bounds["xu_raginsky_smoothed"].status == "ok") == (hidden is None)


def test_a_loss_that_noise_leaves_undefined_loses_those_levels():
    loss = Loss(lambda scale, sample: np.log(scale) + np.abs(sample) / scale, clip=(-5, 20))
    report = mitrain.audit(lambda s, rng: np.abs(s).mean(), Y, loss=loss, **FEW)
    assert 0 < max(level["noise_std"] for level in report.to_dict()["smoothing"]) < 2


def test_a_missing_class_is_no_part_of_the_weights():
    labels = np.where(np.arange(120) < 3, 2, Y > 0)
    report = mitrain.audit(make_pipeline(StandardScaler(), LogisticRegression()), (X, labels), **FEW)
    assert report.bounds["xu_raginsky_smoothed"].status == "unavailable"


@pytest.mark.parametrize("size", [1, 3])
def test_a_linear_loss_rises_by_the_noise_times_the_mean_of_the_examples_as_drawn(size):
    rows = 2 + X[:, 0]
    groups = np.arange(120) // size if size > 1 else None
    found = mitrain.rerun(lambda sample, rng: sample.mean(), rows, loss=np.multiply, groups=groups, **FEW).resample
    examples = rows.reshape(-1, size).mean(axis=1)
    train, test = found.noise_costs.T
    np.testing.assert_allclose(train, test * examples[found.rows].mean(axis=1) / examples.mean(), rtol=1e-6)
    assert np.abs(test).min() > 0


def test_a_torch_network_is_smoothed_and_trains_on_unchanged():
    from torch import nn

    learner = mitrain.learners.TorchSGD(lambda: nn.Linear(1, 2), steps=4, lr=1, checkpoints=[2], chunk_size=1)
    data = X[:, :1].astype(np.float32), (Y > 0).astype(int)
    on, off = (mitrain.rerun(learner, data, smoothing=flag, **FEW).resample for flag in (True, False))
    assert np.array_equal(on.weights, off.weights)
    assert on.noise_costs[:, -1, 1].mean() > 0.05


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "settings", "same"),
    [
        (lambda alpha: make_pipeline(StandardScaler(), Ridge(alpha)), (1, 100), True),
        (lambda norm: make_pipeline(Normalizer(norm), Ridge()), ("l1", "l2"), False),
        (lambda name: MLPRegressor(hidden_layer_sizes=3, activation=name, max_iter=1), ("relu", "tanh"), False),
    ],
)
def test_what_a_search_chose_must_be_in_the_weights(make, settings, same):
    fold = PipelineFolder(X)
    first, second = (fold(GridSearchCV(make(setting), {}, cv=2).fit(X, Y)).witness for setting in settings)
    assert (first == second) is same


@pytest.mark.parametrize(("classes", "name"), [(2, "zero_one"), (3, "zero_one"), (3, "log"), (0, "squared")])
def test_a_linear_model_scored_at_all_levels_at_once_costs_what_it_does_level_by_level(classes, name):

    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 4)) * [1, 10, 100, 1] + 3
    y = X[:, 0] + rng.normal(size=80)
    y = np.argsort(np.argsort(y)) * classes // 80 if classes else y
    by_hand = {
        "zero_one": lambda model, rows: model.predict(rows[0]) != rows[1],
        "log": lambda model, rows: -np.log(model.predict_proba(rows[0])[np.arange(len(rows[1])), rows[1]]),
        "squared": lambda model, rows: (model.predict(rows[0]) - rows[1]) ** 2,
    }
    learner = make_pipeline(StandardScaler(), LogisticRegression() if classes else Ridge())
    found, expected = (
        mitrain.rerun(learner, (X, y), n=40, loss=mitrain.Loss(loss, clip=5), n_supersamples=0, n_resamples=4).resample
        for loss in (name, by_hand[name])
    )
    assert np.abs(expected.noise_costs).max() > 0.1
    np.testing.assert_allclose(found.noise_costs, expected.noise_costs, atol=1e-9)


def test_heavy_tails_leave_the_share_of_the_whole_in_place_of_the_gaussian_form():
    def fit(sample, rng):
        return np.exp(6 * sample.mean(axis=0))

    loss = Loss(lambda w, z: np.minimum(np.square(z - w).mean(axis=1), 1e3), range=(0, 1e3))
    report = mitrain.audit(
        fit, lambda size, rng: rng.normal(size=(size, 12)), n=25, loss=loss, n_supersamples=0, n_resamples=100, n_jobs=1
    )
    weakest = report.to_dict()["smoothing"][0]
    assert report.unmeasured["individual_gaussian"].code == "gaussian_form_not_normal"
    assert weakest["individual"]["value"] == pytest.approx(weakest["global"]["value"] / 25)
    assert weakest["individual_sample"] == pytest.approx(weakest["xu_raginsky"])
