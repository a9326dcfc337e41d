"""A sparse 4-bit MNIST teacher, certified by the length of its file.

python -m tasks.certificates.mnist_teacher
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn

from mitrain.certify.teachers import fit_teacher
from tasks.data.mnist import load_mnist
from tasks.output import print_table, rounded_up

DELTA = 0.035
# Features are raw pixels or the cosine coefficients below a cutoff. Every possible cutoff is paid for, tried or not.
TRIED = 1 + 2 * 28**2
CANDIDATES = {"pixels": (None, 16), "cosines": (70, 32)}


def features(images: NDArray[Any], cutoff: int | None) -> NDArray[Any]:
    """Pixels, or the cosine coefficients (i, j) with i² + j² < cutoff. Neither is fitted to data."""
    if cutoff is None:
        return images
    i, j = np.indices((28, 28))
    return dctn(images.astype(np.float32), axes=(1, 2), norm="ortho")[:, i * i + j * j < cutoff]


def row(name: str, fit: Any, test: tuple[Any, Any]) -> list[str]:
    network = fit.network
    return [
        name,
        "-".join(map(str, network.prior.widths)),
        f"{network.prior.size:,}",
        f"{network.bits:,.0f}",
        f"{fit.train_error:.4f}",
        f"{network.error(test):.4f}",
        f"**{rounded_up(fit.risk_bound)}**",
    ]


def main() -> None:
    splits, rows = load_mnist(), []
    for name, (cutoff, width) in CANDIDATES.items():
        train, test = ((features(images, cutoff), labels) for images, labels in splits)
        fit = fit_teacher(train, hidden=(width,), delta=DELTA, tried=TRIED, steps=10_000, restarts=1, prices=(3.5,))
        rows.append(row(name, fit, test))
    rng, (cutoff, width) = np.random.default_rng(0), CANDIDATES["cosines"]
    train, test = ((features(images, cutoff), rng.integers(10, size=len(images))) for images, _ in splits)
    control = fit_teacher(train, hidden=(width,), delta=DELTA, tried=TRIED, steps=500)
    rows.append(row("cosines, random labels", control, test))
    print_table(["Features", "Shape", "Parameters", "Bits", "Training error", "Test error", "Certificate"], rows)


if __name__ == "__main__":
    main()
