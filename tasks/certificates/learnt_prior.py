"""When does a posterior beat its learnt prior's hold-out bound?

python -m tasks.certificates.learnt_prior
"""

from __future__ import annotations

from functools import partial

from sklearn.datasets import load_digits
from torch import nn

from mitrain.certify import GaussianPosterior, LearntPrior, pac_bayes
from tasks.data.mnist import load_mnist
from tasks.output import print_table, rounded_up

SHARES = (0.01, 0.05, 0.5, 0.8)


def main() -> None:
    (images, labels), _ = load_mnist()
    pixels, digits = load_digits(return_X_y=True)
    halved = images.reshape(-1, 14, 2, 14, 2).mean((2, 4), dtype="float32").reshape(-1, 196) / 255
    rows = []
    for name, data in (("digits", (pixels / 16, digits)), ("MNIST at 14 × 14", (halved, labels))):
        make_module, cells = partial(nn.Linear, data[0].shape[1], 10), []
        for share in SHARES:
            prior = LearntPrior(fraction=share, steps=600, learning_rate=0.05)
            found = [
                pac_bayes(make_module, data, prior=prior, posterior=posterior).certificate
                for posterior in (GaussianPosterior(steps=1000), "laplace")
            ]
            lower = min(each.risk_bound for each in found)
            cells.append(f"{rounded_up(found[0].hold_out_bound)}, {rounded_up(lower)}")
        rows.append([name, *cells])
    print_table(["Prior's share", *(f"{share:.0%}" for share in SHARES)], rows)


if __name__ == "__main__":
    main()
