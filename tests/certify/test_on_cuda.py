import numpy as np
import pytest
import torch
from torch import nn

from mitrain import Loss
from mitrain.certify import (
    GaussianPosterior,
    LaplacePosterior,
    LearntPrior,
    compress,
    hold_out,
    load_compressed,
    load_predictor,
    pac_bayes,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def convolution():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))


@pytest.mark.parametrize("make", [convolution, lambda: Recurrent(4, 2, batch_first=True)])
@pytest.mark.parametrize("prior", ["data-free", "private", LearntPrior(steps=100, learning_rate=0.05)])
@pytest.mark.parametrize("posterior", [GaussianPosterior(steps=100), LaplacePosterior(steps=30)])
def test_a_certificate_from_the_gpu_recomputes_on_the_cpu(make, prior, posterior, tmp_path):
    X = np.random.default_rng(0).normal(size=(600, 2, 4))
    data, state = (X, X[:, 1, 0] > 0), torch.cuda.get_rng_state()
    predictor = pac_bayes(lambda: make().cuda(), data, prior=prior, posterior=posterior, draws=1200)
    again = load_predictor(predictor.save(tmp_path / "predictor.npz"), make).recompute(data)
    assert predictor.certificate.sampled_error < 0.3
    assert again.sampled_error == pytest.approx(predictor.certificate.sampled_error, abs=0.05)
    assert again.kl == pytest.approx(predictor.certificate.kl)
    assert predictor.sample()(torch.zeros(3, 2, 4, device="cuda")).shape == (3, 2)
    assert torch.cuda.get_rng_state().equal(state)


BITS = np.random.default_rng(0).integers(2, size=(200, 4))
DATA = BITS, BITS[:, 0]
LEARNT = LearntPrior(steps=30, learning_rate=0.05)


class Looking(nn.Module):
    """Takes only zeros and ones. A GPU that is given another index cannot be used again."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("table", torch.eye(2))

    def forward(self, rows):
        found = self.table[rows.long()] if self.how == "index" else nn.functional.one_hot(rows.long(), 2)
        return found.flatten(1).to(rows.dtype)


def behind_a_backbone():
    return nn.Sequential(nn.Linear(4, 16).requires_grad_(False), nn.Tanh(), nn.Linear(16, 2))


MODULES = {
    "backbone": behind_a_backbone,
    "one_hot": lambda: nn.Sequential(Looking("one_hot"), nn.Linear(8, 2)),
    "index": lambda: nn.Sequential(Looking("index"), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2)),
}


@pytest.mark.parametrize(
    ("name", "prior"), [("backbone", "private"), ("backbone", LEARNT), ("one_hot", LEARNT), ("index", "private")]
)
def test_backbones_and_narrow_domains_are_certified_on_either_device(name, prior, tmp_path):
    make = MODULES[name]
    predictor = pac_bayes(lambda: make().cuda(), DATA, prior=prior, posterior=GaussianPosterior(steps=30), draws=1200)
    path = predictor.save(tmp_path / "predictor.npz")
    for factory in (make, lambda: make().cuda()):
        again = load_predictor(path, factory).recompute(DATA)
        assert again.sampled_error == pytest.approx(predictor.certificate.sampled_error, abs=0.08)
        assert again.kl == pytest.approx(predictor.certificate.kl)


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
@pytest.mark.parametrize(
    "options", [{"subspace": None}, {"subspace": 8, "rank": 1, "loss": Loss("zero_one", class_weight={0: 1, 1: 2})}]
)
def test_a_code_from_the_gpu_decodes_on_the_cpu(make, options, tmp_path):
    model = compress(lambda: make().cuda(), DATA, steps=60, prices=(1.0,), **options)
    again = load_compressed(model.save(tmp_path / "model.code"), make)
    torch.testing.assert_close(again(BITS), model(BITS).cpu(), atol=1e-4, rtol=1e-4)
    assert again.certify(DATA, loss=options.get("loss", "zero_one")).risk_bound == pytest.approx(model.risk_bound)


def test_a_module_and_rows_on_the_gpu_get_the_cpus_hold_out_bound():
    module = behind_a_backbone().double()
    expected = hold_out(module, DATA, loss="brier").risk_bound
    on_gpu = tuple(torch.tensor(part).cuda() for part in DATA)
    assert hold_out(module.cuda(), on_gpu, loss="brier").risk_bound == pytest.approx(expected)
