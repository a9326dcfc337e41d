"""The global and the individual-sample bound of networks with a random start, beside a fixed start and an idle network.

python -m tasks.studies.fashion
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import mitrain
from mitrain.learners import TorchSGD
from tasks.margins.networks import small_fashion
from tasks.output import print_table

TABLE, SIZES, EPOCHS = 4000, (250, 500, 1000), (1, 3, 8)
GLOBAL, INDIVIDUAL = "xu_raginsky_smoothed", "individual_sample_smoothed"


def network() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 4, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def from_one_start(build: Callable[[], nn.Module], seed: int = 0) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def shown(report: mitrain.Report, key: str = GLOBAL) -> str:
    bound = report.bounds[key]
    return "withdrawn" if bound.status == "unavailable" else f"{bound.value:.3f} ({bound.high:.3f})"


def ratio(random: mitrain.Report, fixed: mitrain.Report) -> str:
    return f"{random.bounds[GLOBAL].value / fixed.bounds[GLOBAL].value:.2f}"


def on_fashion(images: Tensor, labels: Tensor) -> Iterator[list[str | float]]:
    learner = TorchSGD(network, epochs=EPOCHS[-1], batch_size=50, lr=0.2, checkpoints=EPOCHS)
    learners = learner, replace(learner, make_module=partial(from_one_start, network))
    for n in SIZES:
        audits = (
            mitrain.audit(one, (images, labels), n=n, n_supersamples=0, n_resamples=80, n_jobs=1) for one in learners
        )
        for epoch, random, fixed in zip(EPOCHS, *(audit.checkpoints for audit in audits), strict=True):
            bounds = [shown(random, key) for key in (GLOBAL, INDIVIDUAL, "individual_sample_evaluated")]
            beside = [shown(fixed), shown(fixed, INDIVIDUAL), ratio(random, fixed)]
            yield [n, epoch, random.risks.test.value, random.risks.gap.value, *bounds, *beside]


def on_digits() -> Iterator[list[str | float]]:
    pixels, digits = load_digits(return_X_y=True)
    learner, data = TorchSGD(perceptron, steps=200, batch_size=32, lr=0.3), (pixels / 16, digits)
    audit = partial(mitrain.audit, data=data, n=800, n_supersamples=0, n_resamples=120, n_jobs=1)
    random = audit(learner)
    yield ["Random start", random.risks.test.value, shown(random), ""]
    for seed in range(3):
        fixed = audit(replace(learner, make_module=partial(from_one_start, perceptron, seed)))
        yield [f"Fixed start {seed + 1}", fixed.risks.test.value, shown(fixed), ratio(random, fixed)]
    idle = mitrain.audit(replace(learner, lr=0.0), data, n_jobs=1)
    yield ["Random start, step size 0, default audit", idle.risks.test.value, shown(idle), ""]


def main() -> None:
    images, labels = small_fashion(__doc__)[0]
    bounds = ("Global", "Individual", "Individual, from losses", "Global, fixed start", "Individual, fixed start")
    print_table(("n", "Epochs", "Error", "Gap", *bounds, "Random/fixed"), on_fashion(images[:TABLE], labels[:TABLE]))
    print_table(("Perceptron on digits", "Error", "Global", "Random/fixed"), on_digits())


if __name__ == "__main__":
    main()
