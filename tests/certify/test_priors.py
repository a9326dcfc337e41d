import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from mitrain.certify import GaussianPosterior, LaplacePosterior, LearntPrior, PrivatePrior
from mitrain.certify.examples import as_examples
from mitrain.certify.stochastic.network import GaussianModule
from mitrain.certify.stochastic.posteriors import Fisher
from mitrain.certify.stochastic.priors import Family, mean_descent, norm_mechanism
from mitrain.errors import InputError
from mitrain.nn.tensors import seeded

ROWS = np.random.default_rng(0).normal(size=(40, 3))
LABELS = (ROWS[:, 0] > 0).astype(int)


def logistic(weights=(0.0, 0.0, 0.0)):
    module = nn.Linear(3, 1, bias=False)
    module.weight.data = torch.tensor([weights])
    return GaussianModule(module, torch.zeros(1, 3))


def test_the_descent_direction_of_logistic_regression():
    expected = ((2 * LABELS - 1)[:, None] * ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)).mean(0)
    assert mean_descent(logistic(), torch.ones(1), as_examples((ROWS, LABELS))) == pytest.approx(expected, abs=1e-6)


def test_the_descent_direction_through_a_function_that_vmap_cannot_differentiate():
    module = nn.Linear(3, 1, bias=False)
    module.register_forward_pre_hook(lambda _, rows: nn.functional.one_hot(rows[0][:, 0].long(), 3).float())
    codes = ROWS.argmax(axis=1)
    found = mean_descent(
        GaussianModule(module, torch.zeros(1, 1)), torch.ones(1), as_examples((codes[:, None], LABELS))
    )
    assert found == pytest.approx(np.bincount(codes, 2 * LABELS - 1) / 40, abs=1e-6)


@given(st.lists(st.floats(-1e300, 1e300), min_size=3, max_size=3), st.integers(0, 1))
def test_no_row_moves_the_released_mean_by_more_than_its_sensitivity(row, label):
    network, neighbour = logistic((0.3, -0.2, 0.1)), (np.vstack([row, ROWS[1:]]), np.append(label, LABELS[1:]))
    one, other = (mean_descent(network, torch.ones(1), as_examples(data)) for data in ((ROWS, LABELS), neighbour))
    assert np.linalg.norm(one - other) <= 2 / 40 + 1e-12


def test_the_mechanisms_noise_has_the_density_that_makes_it_private():
    rng = np.random.default_rng(0)

    def noise(dimension):
        return np.array(
            [norm_mechanism(np.ones(dimension), sensitivity=0.1, epsilon=0.5, rng=rng) - 1 for _ in range(3000)]
        )

    assert stats.kstest(noise(1)[:, 0], stats.laplace(scale=0.2).cdf).pvalue > 0.01
    # In three dimensions, a density ∝ exp(−‖z‖/b) has the marginal (1 + |z|/b) exp(−|z|/b)/(4b).
    scaled = np.abs(noise(3)[:, 0]) / 0.2
    assert stats.kstest(scaled, lambda z: 1 - (1 + z / 2) * np.exp(-z)).pvalue > 0.01


def test_the_private_prior_releases_the_mean_at_its_stated_epsilon():
    network, examples = logistic(), as_examples((ROWS, LABELS))
    family = Family(network, network.weights(), torch.ones(1))
    moved = PrivatePrior(epsilon=0.3)._moved(family, examples, np.random.default_rng(0))
    direction, epsilon = moved.direction, moved.epsilon
    mean = mean_descent(network, torch.ones(1), examples)
    noisy = norm_mechanism(mean, sensitivity=0.05, epsilon=epsilon, rng=np.random.default_rng(0))
    assert epsilon == 0.3
    assert direction.numpy() == pytest.approx(noisy / np.linalg.norm(noisy))


def test_the_fisher_diagonal_of_logistic_regression():
    network = logistic((1.0, -0.5, 0.0))
    chance = 1 / (1 + np.exp(-ROWS @ [1.0, -0.5, 0.0]))
    with seeded(np.random.default_rng(0)):
        found = [Fisher(network, network.weights(), as_examples((ROWS, LABELS)), 1).diagonal({}) for _ in range(8)]
    assert torch.stack(found).mean(0).numpy() == pytest.approx((chance * (1 - chance)) @ ROWS**2 / 40, rel=0.12)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (LearntPrior, "fraction", 1),
        (LearntPrior, "train", "adam"),
        (PrivatePrior, "epsilon", 0),
        (GaussianPosterior, "steps", 1e3),
        (GaussianPosterior, "learning_rate", -1),
        (LaplacePosterior, "batch_size", 0),
        (LaplacePosterior, "optimizer", "sgd"),
    ],
)
def test_bad_settings_are_refused_when_they_are_made(kind, name, value):
    with pytest.raises(InputError, match=f"^{name} is"):
        kind(**{name: value})
