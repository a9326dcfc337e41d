"""The Laplace posterior with correlated noise: its KL, its draws and its file must describe one Gaussian."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm, ortho_group
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

from mitrain.certify import LaplacePosterior, load_predictor, pac_bayes
from mitrain.certify.examples import as_examples
from mitrain.certify.stochastic.network import Axes, GaussianModule
from mitrain.certify.stochastic.posteriors import Fisher
from mitrain.errors import InputError
from mitrain.nn.tensors import seeded

FORMAT_2 = Path(__file__).with_name("predictor_format_2.npz")
X = np.array([[(row * prime) % 101 - 50 for prime in (7, 31, 59)] for row in range(100)]) / 32
DATA = X, (X[:, 0] > 0).astype(int)


def make():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def covariance(axes, std):
    turn = torch.kron(axes.outputs.contiguous(), axes.inputs.contiguous()).double()
    return turn * std.double().square() @ turn.T


@pytest.mark.parametrize(
    "module", [lambda: nn.Linear(3, 2, bias=False), lambda: nn.Sequential(nn.Conv1d(1, 2, 3, bias=False), nn.Flatten())]
)
def test_predictions_follow_the_correlated_gaussian(module):
    """A dense layer draws pre-activations, a convolution its weights. The margin of either is Gaussian."""
    row, draws = torch.tensor([1.0, -2.0, 0.5]), 20_000
    rows = row[None] if isinstance(module(), nn.Linear) else row[None, None]
    network = GaussianModule(module(), torch.zeros_like(rows))
    axes = Axes(*(torch.tensor(ortho_group.rvs(size, random_state=3), dtype=torch.float32) for size in (2, 3)))
    mean, std = torch.tensor([0.0, 0, 0, 1, 0, 0]), torch.tensor([2.0, 0.1, 0.1, 0.1, 0.1, 0.5])
    with seeded(np.random.default_rng(0)):
        index = torch.zeros(draws, dtype=torch.int64)
        found = network.predict(network.sampler(mean, std, {0: axes}), rows, index).double().mean()
    slope = torch.cat([-row, row]).double()
    expected = norm.cdf(float(slope @ covariance(axes, std) @ slope) ** -0.5)
    assert float(found) == pytest.approx(expected, abs=0.012)
    assert abs(expected - norm.cdf(1 / float((slope * std).norm()))) > 0.04


def test_the_kl_and_the_sampled_modules_are_those_of_the_full_covariance():
    predictor = pac_bayes(lambda: nn.Linear(3, 2, bias=False), DATA, posterior=LaplacePosterior(steps=20), draws=100)
    family, posterior = predictor._family, predictor._posterior
    mean, std = family.moments(posterior)
    full = covariance(posterior.axes[0], std)
    prior = MultivariateNormal(family.centre.double(), family.std(posterior.levels).double().square().diag())
    expected = kl_divergence(MultivariateNormal(mean.double(), full), prior)
    assert predictor.certificate.kl == pytest.approx(float(expected), rel=1e-5)
    drawn = torch.stack([predictor.sample(seed=seed).weight.detach().ravel() for seed in range(300)])
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(full), (drawn - mean).double().T, upper=False)
    assert (white @ white.T / 300).numpy() == pytest.approx(np.eye(6), abs=0.3)


def test_a_fisher_matrix_that_is_a_kronecker_product_is_recovered():
    """At zero weights, softmax regression has the Fisher matrix (I/k − 11ᵀ/k²) ⊗ E xxᵀ."""
    rows = np.random.default_rng(0).normal(size=(64, 3)) @ [[2, 2, 1], [0, 1, -1], [0, 0, 0.3]]
    network = GaussianModule(nn.Linear(3, 3, bias=False), torch.zeros(1, 3))
    fisher = Fisher(network, torch.zeros(9), as_examples((rows, np.zeros(64))), 1.0)
    with seeded(np.random.default_rng(0)):
        found = fisher.diagonal(fisher.kronecker_axes())
    expected = np.kron([0, 1 / 3, 1 / 3], np.linalg.eigvalsh(rows.T @ rows / 64))
    assert found.numpy() == pytest.approx(expected, rel=0.35, abs=1e-6)


def test_correlated_features_get_a_smaller_certificate_that_still_holds():
    rng = np.random.default_rng(0)
    mixing, hidden = rng.normal(size=(3, 40)), rng.normal(size=(3400, 3))
    rows, labels = hidden @ mixing / 6, hidden.argmax(1)
    diagonal, kronecker = (
        pac_bayes(
            lambda: nn.Linear(40, 3),
            (rows[:400], labels[:400]),
            posterior=LaplacePosterior(steps=40, curvature=curvature),
            draws=4000,
        )
        for curvature in ("diagonal", "kronecker")
    )
    assert kronecker.error((rows[400:], labels[400:]), passes=1) < kronecker.risk_bound < 0.85 * diagonal.risk_bound
    assert not diagonal._posterior.axes


def test_format_2_opens_recomputes_and_is_written_only_for_correlated_noise(tmp_path):
    predictor = load_predictor(FORMAT_2, make)
    saved = json.loads(FORMAT_2.with_suffix(".json").read_text())
    assert {name: predictor.to_dict()[name] for name in saved} == pytest.approx(saved)
    assert predictor.recompute(DATA, seed=1).risk_bound == pytest.approx(predictor.risk_bound, abs=0.02)
    again = load_predictor(predictor.save(tmp_path / "again.npz"), make)
    assert np.array_equal(again.predict(X, seed=0), predictor.predict(X, seed=0))


@pytest.mark.parametrize("change", [lambda axes: axes * 0.99, lambda axes: axes[1:], lambda axes: axes * np.nan, None])
def test_axes_that_would_falsify_the_certificate_are_refused(change, tmp_path):
    with np.load(FORMAT_2) as file:
        arrays = dict(file)
    axes = arrays.pop("axes/inputs/0.weight")
    np.savez(tmp_path / "edited.npz", **arrays, **({"axes/inputs/0.weight": change(axes)} if change else {}))
    with pytest.raises(InputError, match="damaged"):
        load_predictor(tmp_path / "edited.npz", make)


def test_an_unknown_curvature_is_refused():
    with pytest.raises(InputError, match="'kronecker' or 'diagonal'"):
        LaplacePosterior(curvature="full")
