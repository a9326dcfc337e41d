import copy

import numpy as np
import pytest
import torch
from torch import nn

from mitrain.margins import AllLayerMarginLoss, JacobianLoss, RobustMarginLoss, measure

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

X = torch.tensor(np.random.default_rng(0).normal(size=(12, 2, 4)))
Y = torch.arange(12) % 3


def on_both_devices():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stem = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.Flatten()
        model = nn.Sequential(*stem, nn.Linear(8, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3)).double()
    return copy.deepcopy(model).cuda(), model


def test_the_gpu_measures_what_the_cpu_does():
    on_gpu, on_cpu = on_both_devices()
    labels = on_cpu.eval()(X).argmax(1)
    found, expected = (measure(model, X, labels, radius=0.1) for model in (on_gpu, on_cpu))
    for name in ("margin", "jacobian_norm", "all_layer_margin", "robust_all_layer_margin", "spectral_product"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize(
    "objective", [JacobianLoss(threshold=0), AllLayerMarginLoss(), RobustMarginLoss(radius=0.1, clip=(-2, 2), steps=2)]
)
def test_an_objective_has_the_cpus_gradient(objective):
    on_gpu, on_cpu = on_both_devices()
    found, expected = (
        torch.autograd.grad(objective(model, inputs, Y), list(model.parameters()))
        for model, inputs in ((on_gpu, X.cuda()), (on_cpu, X))
    )
    torch.testing.assert_close(found, expected, check_device=False)
