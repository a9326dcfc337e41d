"""Conditioning on a learner's own randomness."""

import math

import numpy as np
import pytest
import scipy

import mitrain
from mitrain import Loss
from mitrain.estimators.channel import Directions, within_seeds
from mitrain.learners import OutputNoise

PLAIN = {"n": 25, "loss": Loss("squared", clip=1e4), "n_supersamples": 0, "n_jobs": 1}


def normal(width):
    return lambda size, rng: rng.normal(size=(size, width))


def shifted_mean(sample, rng):
    return sample.mean(axis=0) + 3 * rng.normal(size=sample.shape[1])


@pytest.mark.parametrize(("width", "runs", "seeds"), [(12, 60, 60), (210, 80, 80)])
def test_a_random_shift_is_no_information(width, runs, seeds):
    report = mitrain.audit(shifted_mean, normal(width), n_resamples=runs, **PLAIN)
    assert len(report.runs.resample.same_seed) == seeds
    for level in report.to_dict()["smoothing"]:
        truth = width / 2 * math.log1p(1 / 25 / level["noise_std"] ** 2)
        assert level["global"]["value"] == pytest.approx(truth, rel=0.2)
        assert level["global"]["high"] >= truth


def test_a_learner_that_ignores_its_data_reveals_nothing():
    report = mitrain.audit(lambda s, rng: rng.normal(size=12), normal(12), n_resamples=20, **PLAIN)
    assert report.information["global_smoothed"].value == pytest.approx(0, abs=1e-9)


def test_stated_noise_stays_independent_and_the_store_keeps_the_further_runs(tmp_path):
    options = PLAIN | {"n_resamples": 60, "store": tmp_path}
    report = mitrain.audit(OutputNoise(shifted_mean, 0.2), normal(12), **options)
    record = report.runs.resample
    assert len(np.unique((record.weights - record.before_noise).round(9), axis=0)) == 60
    assert report.information["global"].value == pytest.approx(6 * math.log(2), rel=0.15)
    mitrain.audit(OutputNoise(shifted_mean, 0.2), normal(12), **options | {"n_resamples": 20})
    assert mitrain.load(tmp_path).information == report.information


@pytest.mark.parametrize("spread", [0, 0.02])
def test_a_seed_that_hardly_matters_costs_no_training(spread):
    def fit(sample, rng):
        return sample.mean(axis=0) + spread * rng.normal(size=12)

    assert mitrain.rerun(fit, normal(12), n_resamples=20, **PLAIN).resample.same_seed == ()


def test_a_kind_of_seed_that_moves_further_still_counts():
    rng = np.random.default_rng(0)
    stds = np.where(np.arange(40) % 10 == 9, 3.0, 0.1)
    groups = [rng.normal(0, std, (2, 300)) for std in stds]
    found = Directions(within_seeds(groups)).at(1.0, 0.95)[0]
    assert found.value >= np.mean(150 * np.log1p(stds**2))


@pytest.mark.parametrize("every", [3, 10])
def test_a_kind_of_seed_that_moves_as_far_in_more_directions_still_counts(every):
    rng, ranks = np.random.default_rng(0), np.where(np.arange(80) % every == 2, 2900, 30)
    stds = rng.permuted(np.sqrt(3000 / ranks)[:, None] * (np.arange(3000) < ranks[:, None]), axis=1)
    found = Directions(within_seeds([rng.normal(0, std, (2, 3000)) for std in stds])).at(1.0, 0.95)[0]
    assert found.high >= np.mean(np.log1p(stds**2).sum(axis=1) / 2)


@pytest.mark.parametrize(("strong", "weak"), [(1, 11), (12, 200)])
def test_many_weak_columns_do_not_hide_a_few_maxima(strong, weak):
    """By quadrature I(W;Zi) is 0.23 and 3.1 nats, where the Gaussian form would be 0.07 and 1.2."""

    def fit(sample, rng):
        maxima, means = scipy.special.ndtr(sample[:, :strong].max(axis=0)), sample[:, strong:].mean(axis=0)
        return np.r_[1e4 * maxima, 2.7 * means, 1e6 * rng.normal(size=2)]

    loss = Loss(lambda w, sample: np.minimum(sample[:, -1] ** 2, 1), range=(0, 1))
    report = mitrain.audit(OutputNoise(fit, 1), normal(strong + weak), n_resamples=200, **PLAIN | {"loss": loss})
    assert report.unmeasured["individual_gaussian"].code == "gaussian_form_exemplars"


def test_many_weak_directions_do_not_excuse_a_heavy_tailed_one():
    """The maximum alone reveals over ln(1000)/n nats of an example, several times the Gaussian form."""

    def fit(sample, rng):
        return np.r_[1e3 * np.exp(2 * sample[:, 0].max()), 2.7 * sample[:, 1:].mean(axis=0), 1e8 * rng.normal(size=2)]

    loss = Loss(lambda w, sample: np.minimum(sample[:, -1] ** 2, 1), range=(0, 1))
    report = mitrain.audit(OutputNoise(fit, 1), normal(12), budget=402, **PLAIN | {"loss": loss})
    assert report.runs.resample.same_seed
    assert report.unmeasured["individual_gaussian"].code == "gaussian_form_not_normal"


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({"budget": 202}, 100),
        ({"budget": 41}, 0),
        ({"budget": 212, "n_supersamples": None}, 30),
        ({"budget": 100, "n_supersamples": None, "n_resamples": 30}, 30),
    ],
)
def test_a_budget_makes_room_for_runs_that_share_seeds(options, pairs, tmp_path):
    calls = []

    def fit(sample, rng):
        calls.append(None)
        return shifted_mean(sample, rng)

    report = mitrain.audit(fit, normal(12), **PLAIN | options, store=tmp_path)
    assert len(calls) <= options["budget"] and len(report.runs.resample.same_seed) == pairs
    for again in (mitrain.load(tmp_path), mitrain.audit(fit, normal(12), **PLAIN | options, store=tmp_path)):
        assert (again.information, again.warnings) == (report.information, report.warnings)


def test_a_budget_counts_the_trainings_that_check_a_sampler():
    calls = []

    def fit(sample, rng):
        calls.append(None)
        law = scipy.stats.norm(sample.mean(axis=0), 0.2)
        return mitrain.Trained(law.rvs(1, random_state=rng), posterior=law)

    runs = mitrain.rerun(fit, normal(1), budget=120, **PLAIN)
    assert 115 <= len(calls) <= 120 and runs.resample.count == 22
