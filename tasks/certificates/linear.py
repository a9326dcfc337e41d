"""Every prior and posterior on two small problems, with a linear model: python -m tasks.certificates.linear"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from mitrain.certify import EntropySGD, LaplacePosterior, PrivatePrior, pac_bayes
from tasks.output import print_table, rounded_up

# Covers choosing the best of the cases below, with room for repeating them.
TRIED = 20
ENTROPY_SGD = LaplacePosterior(steps=100, optimizer=partial(EntropySGD, inner_lr=0.5, momentum=0.9))


def cases() -> Iterator[tuple[str, str, tuple[Any, Any], dict[str, Any]]]:
    pixels, digits = load_digits(return_X_y=True)
    data = pixels / 16, digits
    yield "digits", "defaults", data, {}
    yield "digits", "Laplace, diagonal curvature", data, {"posterior": LaplacePosterior(curvature="diagonal")}
    yield "digits", "Laplace, Kronecker axes", data, {"posterior": "laplace"}
    yield "digits", "Laplace, modes by Entropy-SGD", data, {"posterior": ENTROPY_SGD}
    yield "digits", "private prior", data, {"prior": "private"}
    yield "digits", "learnt prior", data, {"prior": "learnt"}
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=50_000)
    data = rng.normal(size=(50_000, 10)) + 4 * np.eye(10)[labels], labels
    yield "Gaussians", "defaults", data, {}
    yield "Gaussians", "private prior, ε = 0.04", data, {"prior": PrivatePrior(epsilon=0.04)}


def main() -> None:
    rows = []
    for name, setting, data, options in cases():
        found = pac_bayes(partial(nn.Linear, data[0].shape[1], 10), data, tried=TRIED, **options).certificate
        rows.append([name, setting, f"{found.kl:.1f}", f"{found.sampled_error:.4f}", rounded_up(found.risk_bound)])
    print_table(["Data", "Setting", "KL", "Error on counted rows", "Certificate"], rows)


if __name__ == "__main__":
    main()
