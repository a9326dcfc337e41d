import json
import warnings

import numpy as np
import pytest
from scipy.special import expit
from sklearn import ensemble, linear_model, naive_bayes, neighbors, neural_network, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mitrain
from mitrain.data.predictions import ClassScores
from mitrain.errors import InputError

RNG = np.random.default_rng(0)
# Few distinct points and random labels make for many ties.
X, CODES = RNG.integers(3, size=(60, 2)).astype(float), RNG.integers(6, size=60)
FEW = {"n_supersamples": 1, "n_masks": 2, "n_resamples": 0, "n_jobs": 1}
LOGISTIC = linear_model.LogisticRegression()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestClassifier(2, random_state=0),
        ensemble.BaggingClassifier(n_estimators=2, random_state=0),
        ensemble.AdaBoostClassifier(n_estimators=2, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=2, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
        tree.DecisionTreeClassifier(random_state=0),
        neighbors.KNeighborsClassifier(4),
        neural_network.MLPClassifier(3, max_iter=2, random_state=0),
        naive_bayes.GaussianNB(),
        linear_model.RidgeClassifier(),
        svm.SVC(),
        CalibratedClassifierCV(naive_bayes.GaussianNB(), cv=2),
        make_pipeline(StandardScaler(), LOGISTIC),
        GridSearchCV(naive_bayes.GaussianNB(), {}, cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_predictions_read_off_the_scores_are_the_models_own(model, classes):
    labels = np.array(["cat", "ant", "bee"])[CODES % classes]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(X[:30], labels[:30])
    table = ClassScores.of(model, X, labels[:, None])
    assert table.decisive_lead is not None
    assert np.array_equal(table.predictions(model.predict, X), model.predict(X))


def test_a_subclass_keeps_its_own_rule():
    class Contrary(linear_model.LogisticRegression):
        def predict(self, inputs):
            return 1 - super().predict(inputs)

    plain, contrary = (mitrain.rerun(model, (X, CODES % 2), **FEW).supersample for model in (LOGISTIC, Contrary()))
    assert np.array_equal(plain.losses, 1 - contrary.losses)
    assert np.allclose(plain.scores, contrary.scores, atol=1e-5)


@pytest.mark.parametrize("n", [0.5, 0.8])
@pytest.mark.parametrize("loss", ["zero_one", "log", lambda model, sample: model.predict(sample[0]) != sample[1]])
def test_a_score_is_the_logit_of_the_labels_probability(loss, n):
    record = {"p": lambda model, sample: model.predict_proba(sample[0])[np.arange(60), sample[1]]}
    runs = mitrain.rerun(LOGISTIC, (X, CODES % 3), loss=loss, record=record, n=n, **FEW)
    seen = runs.designs[runs.lead]
    assert seen.scores.dtype == np.float32
    assert np.allclose(expit(seen.scores), seen.records["p"], atol=1e-6)


def test_a_torch_modules_logits_are_read_without_disturbing_it():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    labels = CODES[:, None] % 3
    logits = ClassScores.of(module, X, labels).logits(labels)
    assert module.training
    assert module[1].num_batches_tracked == 0
    expected = module.eval()(torch.tensor(X).float()).softmax(1).gather(1, torch.tensor(labels))[:, 0]
    assert np.allclose(expit(logits), expected.detach(), atol=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e4])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_torch_learners_scores_and_predictions_are_its_modules(outputs, scale):
    import torch

    def make_module():
        module = torch.nn.Linear(2, outputs, bias=False)
        module.weight.data *= scale
        return module

    def logit(model, sample):
        table = torch.nn.functional.pad(model(sample[0]).double(), (int(outputs == 1), 0))
        own = torch.nn.functional.one_hot(torch.tensor(sample[1]), table.shape[1]).bool()
        return table[own] - table[~own].view(len(table), -1).logsumexp(1)

    learner, labels = mitrain.learners.TorchSGD(make_module, steps=1, lr=0), CODES % max(outputs, 2)
    record = {"logit": logit, "class": lambda model, sample: model.predict(sample[0])}
    found = mitrain.rerun(learner, (X, labels), record=record, **FEW).supersample
    assert np.array_equal(found.predictions, found.records["class"])
    assert np.allclose(found.scores, found.records["logit"], atol=1e-6)


@pytest.mark.parametrize("groups", [None, np.arange(60) // 3])
def test_a_regressors_score_is_its_residual(groups):
    record = mitrain.rerun(linear_model.Ridge(), (X, CODES / 7), loss="absolute", groups=groups, **FEW).supersample
    assert np.allclose(np.abs(record.scores), record.losses, atol=1e-6)
    assert (record.scores < 0).any() == (groups is None)


def test_a_model_whose_probabilities_fail_is_audited_without_them():
    class Model:
        def predict(self, inputs):
            return np.zeros(len(inputs), int)

        def predict_proba(self, inputs):
            raise NotImplementedError

    assert mitrain.rerun(lambda sample, rng: Model(), (X, CODES % 2), **FEW).supersample.scores is None


@pytest.mark.parametrize("table", [True, False])
@pytest.mark.parametrize(("labels", "warned"), [((0, 1), False), ((10, 20), True), ((-1, 1), True)])
def test_predictions_that_are_none_of_the_labels_are_pointed_out(labels, warned, table):
    def draw(size, rng):
        return rng.normal(size=(size, 1)), rng.choice(labels, size)

    def fit(sample, rng):
        return lambda inputs: (inputs[:, 0] > 0).astype(int)

    runs = mitrain.rerun(fit, draw(100, np.random.default_rng(0)) if table else draw, n=50, **FEW)
    assert any("none of the labels" in text for text in runs.setup.warnings) == warned


@pytest.mark.parametrize("groups", [None, np.arange(60) // 3])
@pytest.mark.parametrize("n", [0.5, 0.8])
def test_plans_bring_scores(tmp_path, n, groups):
    for path in mitrain.plan(60, tmp_path, n=n, groups=groups, n_supersamples=2, n_masks=3):
        job = json.loads(path.read_text())
        known = np.isin(job["evaluate"], job["train"])
        np.savez(tmp_path / "results" / job["name"], losses=~known, scores=np.where(known, 3.0, -1.0))
    seen = mitrain.load(tmp_path).runs.memberships()
    assert np.array_equal(seen.scores, np.where(seen.member, 3, -1))


def test_arrays_bring_scores_or_are_told_what_is_wrong(tmp_path):
    masks, losses = np.random.default_rng(0).integers(2, size=(1, 4, 5)), np.zeros((1, 4, 5, 2))
    np.savez(tmp_path / "runs.npz", masks=masks, losses=losses, scores=losses + np.inf)
    assert (mitrain.load(tmp_path / "runs.npz").runs.supersample.scores == 50).all()
    for scores, cause in ((losses[..., 0], "one value per loss"), (losses + np.nan, "NaN")):
        with pytest.raises(InputError, match=cause):
            mitrain.Runs.from_arrays(masks, losses, scores=scores)
