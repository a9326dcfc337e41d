import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.linear_model import RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC

import mitrain
from mitrain.learners import OutputNoise

X, Y = load_iris(return_X_y=True)
FEW = {"n": 70, "n_supersamples": 0, "n_resamples": 30}


def test_noise_has_the_stated_deviation_and_reaches_the_predictions():
    runs = mitrain.rerun(OutputNoise(RidgeClassifier(), 0.3), (X, Y), **FEW)
    record = runs.resample
    clean = RidgeClassifier().fit(X[record.rows[0]], Y[record.rows[0]])
    assert np.allclose(record.before_noise[0], np.r_[clean.coef_.reshape(-1), clean.intercept_])
    assert np.std(record.weights - record.before_noise) == pytest.approx(0.3, rel=0.1)
    scores = X @ record.weights[0, :12].reshape(3, 4).T + record.weights[0, 12:]
    assert record.test[0] == pytest.approx(np.mean(scores.argmax(axis=1) != Y))
    assert (runs.deterministic, runs.deterministic_before_noise) == (False, True)


def test_projection_enforces_the_norm():
    learner = OutputNoise(MLPClassifier(3, max_iter=2), 0.1, max_norm=0.5)
    record = mitrain.rerun(learner, (X, Y), **FEW | {"n_resamples": 3}).resample
    assert record.before_noise.shape == (3, 27)
    assert np.allclose(np.linalg.norm(record.before_noise, axis=1), 0.5)


def test_checkpoints_and_tuples_keep_their_form():
    def fit(sample, rng):
        yield from ((step, (sample.mean(), np.ones((2, 2)))) for step in (1, 2))

    runs = mitrain.rerun(OutputNoise(fit, 0.1), X[:, 0], loss=lambda w, sample: sample * w[0] * w[1][1, 1], **FEW)
    assert [record.resample.weights.shape for record in runs.checkpoints] == [(30, 5)] * 2


@pytest.mark.parametrize(("step", "leak"), [(StandardScaler(), "the fitted StandardScaler"), (Normalizer(), None)])
def test_only_a_fitted_transformer_leaks(step, leak):
    learner = OutputNoise(make_pipeline(step, RidgeClassifier()), 0.1)
    assert mitrain.rerun(learner, (X, Y), **FEW | {"n_resamples": 2}).leak == leak


def test_support_vectors_cannot_be_hidden():
    with pytest.raises(mitrain.InputError, match="support vectors"):
        mitrain.rerun(OutputNoise(SVC(kernel="linear"), 0.1), (X, Y), **FEW)


def test_a_built_in_learner_keeps_its_checkpoints():
    """Full steps of ½ on the squared distance take w from 0 to (1 − 2⁻ᵗ) times the mean."""
    descent = mitrain.learners.NoisyGD(lambda w, z: w - z, np.zeros(1), epochs=3, lr=0.5, checkpoints=[1, 2])
    learner = OutputNoise(descent, 0.1)
    found = {step: trained.before_noise[0] for step, trained in learner(np.ones((4, 1)), np.random.default_rng(0))}
    assert found == pytest.approx({1: 0.5, 2: 0.75, 3: 0.875}) and learner.facts(4)["by_epochs"]
