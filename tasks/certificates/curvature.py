"""What Kronecker-factored curvature gains over a diagonal in the Laplace posterior, with a data-free prior."""

from __future__ import annotations

from functools import partial

from sklearn.datasets import load_digits
from torch import nn

from mitrain.certify import LaplacePosterior, pac_bayes
from tasks.data.mnist import load_mnist
from tasks.output import print_table, rounded_up

POSTERIORS = LaplacePosterior(curvature="diagonal"), LaplacePosterior()
# Covers choosing the best of the runs on one data set, with room for repeating them.
TRIED = 20


def hidden_layer() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def main() -> None:
    (images, labels), _ = load_mnist()
    pixels, digits = load_digits(return_X_y=True)
    mnist = images.reshape(-1, 784).astype("float32") / 255, labels
    rows = []
    for name, make_module, data in [
        ("digits, linear", partial(nn.Linear, 64, 10), (pixels / 16, digits)),
        ("MNIST, linear", partial(nn.Linear, 784, 10), mnist),
        ("MNIST, 100 hidden units", hidden_layer, mnist),
    ]:
        found = [pac_bayes(make_module, data, posterior=each, tried=TRIED).certificate for each in POSTERIORS]
        rows.append([name, *(rounded_up(each.risk_bound) for each in found)])
    print_table(["Problem", "Certificate with diagonal curvature", "With Kronecker axes"], rows)


if __name__ == "__main__":
    main()
