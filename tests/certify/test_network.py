import numpy as np
import pytest
import torch
from scipy.stats import binomtest, norm
from torch import nn

from mitrain.certify.stochastic.network import GaussianModule
from mitrain.errors import InputError
from mitrain.nn.tensors import seeded

DRAWS = 6000


@pytest.fixture(autouse=True)
def _seed():
    with seeded(np.random.default_rng(0)):
        yield


class Wired(nn.Module):
    def __init__(self, wiring, inputs=1):
        super().__init__()
        self.layer, self.wiring = nn.Linear(inputs, 1, bias=False), wiring

    def forward(self, x):
        return self.wiring(self.layer, x)


def assert_share_of_ones(module, row, probability, *, draws=DRAWS):
    """Every weight is N(0.5, 1). One draw shared by the rows would give a share of 0 or 1."""
    row = torch.tensor([row])
    network = GaussianModule(module, torch.zeros_like(row))
    mean = torch.full_like(network.weights(), 0.5)
    labels = network.predict(
        network.sampler(mean, torch.ones_like(mean), {}), row, torch.zeros(draws, dtype=torch.int64)
    )
    assert binomtest(int(labels.sum()), draws, probability).pvalue > 1e-3
    return network


def test_a_dense_layer_samples_its_pre_activations_with_the_exact_law():
    network = assert_share_of_ones(nn.Linear(2, 1), [2.0, -1.0], norm.cdf(1 / 6**0.5))
    assert network.drawn_per_row == 1


@pytest.mark.parametrize(
    "wiring",
    [
        lambda layer, x: layer(layer(x)),
        lambda layer, x: layer(x) * layer.weight,
        lambda layer, x: layer(x) * torch.cat(tensors=[layer.weight]),
        lambda layer, x: layer(x) @ layer.weight.T,
        lambda layer, x: layer(torch.stack([x, x], 1)).prod(1),
    ],
)
def test_a_weight_that_is_used_twice_keeps_its_value(wiring):
    # The logit is w² > 0. Two independent pre-activations would often differ in sign.
    assert_share_of_ones(Wired(wiring), [1.0], 1.0)


def test_a_convolution_shares_weights_across_positions_but_not_across_rows():
    module = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    assert_share_of_ones(module, [[1.0] * 9], norm.cdf(0.5))


def test_a_module_that_vmap_cannot_run_is_drawn_row_by_row():
    module = Wired(lambda layer, x: layer(x) if x.sum() > 0 else -layer(x))
    assert not assert_share_of_ones(module, [-1.0], norm.cdf(0.5), draws=1500).vectorized


def test_rows_cannot_see_each_other():
    network = GaussianModule(Wired(lambda layer, x: layer(x - x.mean(0)) - 1e-3), torch.zeros(1, 1))
    rows = torch.tensor([[-9.0], [9.0]])
    assert network.predict(network.sampler(torch.ones(1), torch.zeros(1), {}), rows, torch.arange(2)).tolist() == [0, 0]


def test_a_module_that_updates_a_buffer_in_eval_mode_is_refused():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    module = Counting(1, 2)
    module.register_buffer("calls", torch.zeros(()))
    with pytest.raises(InputError, match="changes its own 'calls'"):
        GaussianModule(module, torch.zeros(1, 1))
