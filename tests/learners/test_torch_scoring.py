"""Runs that are positions in one table, and are scored together, give what runs on copies of their rows give."""

import numpy as np
import pytest
import torch
from torch import nn

import mitrain
from mitrain.data.sources import Table
from mitrain.learners import TorchSGD
from mitrain.learners.networks import dense, engines, products
from mitrain.learners.networks.loading import Reader
from mitrain.rows import View, row_count

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
Y = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0.5)


class Shifts(nn.Module):
    def forward(self, inputs):
        return inputs.add_(1)


class BranchesInEvaluation(nn.Module):
    def forward(self, inputs):
        return inputs if self.training or inputs.abs().max() < 1e9 else -inputs


def network(*between, first=(), outputs=3):
    return lambda: nn.Sequential(*first, nn.Linear(4, 5), *(make() for make in between), nn.Linear(5, outputs)).double()


def draw(size, rng):
    rows = rng.integers(len(Y), size=size)
    return X[rows], Y[rows]


@pytest.mark.parametrize(
    ("make", "settings", "options", "together"),
    [
        (network(nn.GELU), {"checkpoints": [2]}, {}, True),
        (network(nn.ReLU), {}, {"n": 30, "loss": "log"}, True),
        (network(nn.ReLU), {}, {"data": draw}, True),
        (network(nn.ReLU), {}, {"data": {"input": X, "labels": Y}}, True),
        (network(nn.Tanh, outputs=1), {}, {"data": (X, X[:, 0]), "groups": np.arange(60) // 2}, True),
        (network(lambda: nn.BatchNorm1d(5), nn.Dropout), {}, {}, True),
        (network(nn.ReLU, first=[Shifts()]), {}, {}, True),
        (network(BranchesInEvaluation), {}, {}, False),
        (network(nn.ReLU), {"output_noise": 0.5}, {}, False),
        (network(nn.ReLU), {"memory_budget": 6000, "chunk_size": 6}, {}, True),
    ],
)
def test_scoring_together_changes_no_result(make, settings, options, together, monkeypatch):
    passes = []
    for engine in (dense.Dense, engines.Vmapped):

        def watched(*arguments, plain=engine.outputs):
            passes.append(len(outputs := plain(*arguments)))
            return outputs

        monkeypatch.setattr(engine, "outputs", watched)

    class OnCopies(TorchSGD):
        def fit_many(self, samples, rngs):
            assert all(isinstance(sample, tuple | dict) for sample in samples)
            return super().fit_many(samples, rngs)

    settings, original = {"steps": 4, "batch_size": 6, "lr": 0.3} | settings, X.copy()
    options = {"data": (X, Y), "n": 12, "n_supersamples": 2, "n_masks": 3, "n_resamples": 3, "n_jobs": 1} | options
    expected = mitrain.rerun(OnCopies(make, **settings | {"chunk_size": 1}), **options)
    assert not passes
    found = mitrain.rerun(TorchSGD(make, **settings), **options)
    assert (sum(passes) >= 6) == together
    np.testing.assert_array_equal(X, original)
    for name in ("losses", "scores"):
        np.testing.assert_allclose(getattr(found.supersample, name), getattr(expected.supersample, name), atol=1e-6)
    for name in ("train_losses", "test_losses", "weights"):
        np.testing.assert_allclose(getattr(found.resample, name), getattr(expected.resample, name), atol=1e-6)


def test_a_loss_of_the_users_gets_rows_of_its_own():
    def loss(model, sample):
        inputs, labels = sample
        assert isinstance(inputs, np.ndarray) and np.isin(inputs, X).all()
        errors = model.predict(inputs) != labels
        inputs[:] = 0
        return errors

    learner = TorchSGD(network(nn.ReLU), steps=4, lr=0.3)
    own, named = (
        mitrain.rerun(learner, (X, Y), n=12, loss=each, n_supersamples=2, n_masks=3, n_resamples=0, n_jobs=1)
        for each in (loss, "zero_one")
    )
    np.testing.assert_array_equal(own.supersample.losses, named.supersample.losses)


@pytest.mark.parametrize("engine", ["dense", "vmap", "separate"])
def test_the_table_goes_to_the_device_once_for_all_batches_of_runs(engine, monkeypatch):
    converted, plain = [], Reader._inputs
    monkeypatch.setattr(Reader, "_inputs", lambda self, rows: converted.append(row_count(rows)) or plain(self, rows))
    learner = TorchSGD(network(nn.ReLU), steps=2, lr=0.3, engine=engine, chunk_size=2)
    mitrain.rerun(learner, (X, Y), n=25, n_supersamples=2, n_masks=4, n_resamples=0, n_jobs=1)
    assert converted.count(len(X)) == 1
    # No supersample is converted for scoring.
    assert 50 not in converted


def test_rows_and_products_stay_on_the_device():
    device, table = torch.device("meta"), Table((X, Y))
    reader = Reader(dtype=torch.float64, integer_inputs=False)
    inputs, targets = reader.whole_table(View(table, table.data, np.arange(9)), device, room=1e6)
    stack = dense.Dense([network(nn.Tanh)() for _ in range(3)], "cross_entropy", 1.0, device)
    gradients = stack.gradients(inputs.view(3, 20, 4), targets.view(3, 20))
    outputs = stack.outputs(None, [0, 2], reader.input_blocks(View(table, X, np.arange(9)), 4, device))
    assert outputs.shape == (2, 9, 3)
    assert all(tensor.is_meta for tensor in (outputs, *gradients))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1}, {"optimizer": torch.optim.Adam, "lr": 0.01}])
@pytest.mark.parametrize("by_numpy", [True, False])
def test_other_libraries_products_train_what_a_module_alone_does(settings, by_numpy, monkeypatch):
    for name, value in {"_MKL_LAGS": True, "_NUMPY_LEADS": by_numpy, "_LARGE_PRODUCT": 0}.items():
        monkeypatch.setattr(products, name, value)

    def make():
        return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7, bias=False), nn.ELU(), nn.Linear(7, 3))

    options = {"n": 13, "n_supersamples": 1, "n_masks": 3, "n_resamples": 3, "smoothing": False, "n_jobs": 1}
    found, expected = (
        mitrain.rerun(TorchSGD(make, steps=6, batch_size=6, engine=engine, **{"lr": 0.3} | settings), (X, Y), **options)
        for engine in ("dense", "separate")
    )
    np.testing.assert_allclose(found.resample.weights, expected.resample.weights, atol=1e-5)
    np.testing.assert_allclose(found.supersample.scores, expected.supersample.scores, atol=1e-5)
