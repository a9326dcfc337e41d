"""What the memory guard expects of an audit, beside the peak that tracemalloc measures.

python -m tasks.benchmarks.memory
"""

from __future__ import annotations

import sys
import tracemalloc
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

import mitrain
from mitrain.runs import memory
from tasks.output import print_table

RNG = np.random.default_rng(0)
X = RNG.normal(size=(10_000, 3))
CLASSES, AMOUNTS = (X, (X[:, 0] + RNG.normal(size=len(X)) > 0).astype(int)), (X, X[:, 0] + RNG.normal(size=len(X)))


class Classifier:
    classes_ = np.array([0, 1])

    def __init__(self, sample, rng):
        self.weights = sample[0].T @ (sample[1] - 0.5) / len(sample[1]) + 0.3 * rng.normal(size=3)

    def score(self, rows):
        return rows @ self.weights

    def predict(self, rows):
        return (self.score(rows) > 0).astype(int)

    def predict_proba(self, rows):
        return 1 / (1 + np.exp(np.outer(self.score(rows), [1, -1])))


def classifier(sample, rng):
    return Classifier(sample, rng)


def regressor(sample, rng):
    return Classifier(sample, rng).score


def stepwise(sample, rng):
    return ((step, Classifier(sample, rng)) for step in range(4))


def noisy(size: int):
    def fit(sample, rng):
        clean = np.sin(np.arange(size) * sample.mean())
        return mitrain.Trained(clean + rng.normal(size=size), before_noise=clean, noise_std=1.0)

    return fit


PAIRED = {"n": 3000, "n_resamples": 0}
ON_W = {"loss": lambda w, sample: (sample - w[0]) ** 2, "n_supersamples": 0}
WIDE = {"wide": lambda model, sample: np.zeros((len(sample[1]), 40))}
CASES = {
    "supersamples, classes": (classifier, CLASSES, PAIRED),
    "supersamples, amounts": (regressor, AMOUNTS, PAIRED),
    "supersamples, checkpoints": (stepwise, CLASSES, PAIRED | {"n": 1000}),
    "supersamples, records": (classifier, CLASSES, PAIRED | {"n": 500, "record": WIDE}),
    "leave-out, classes": (classifier, CLASSES, {"n": 0.9}),
    "leave-out, amounts": (regressor, AMOUNTS, {"n": 0.9}),
    "resamples, losses": (classifier, CLASSES, {"n": 3000, "n_supersamples": 0, "n_resamples": 300}),
    "1,000 runs × 500 weights": (noisy(500), X[:120, 0], ON_W | {"n_resamples": 1000}),
    "100 runs × 10,000 weights": (noisy(10_000), X[:120, 0], ON_W | {"n_resamples": 100}),
}


def rows() -> Iterator[tuple[str, float, float]]:
    needed, expected = memory.needed, []
    for name, (fit, data, options) in CASES.items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        # Imports and compilation are no part of the peak.
        small = {"n_masks": 6, "n_resamples": 30 if options.get("n_resamples") else 0}
        mitrain.audit(fit, data, n_jobs=1, **options | small)
        with patch.object(memory, "needed", lambda *given: expected.append(needed(*given)) or 0):
            tracemalloc.start()
            mitrain.audit(fit, data, n_jobs=1, **options)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        yield name, round(peak / 1e6), expected[-1] / peak


if __name__ == "__main__":
    print_table(["Workload", "Peak, MB", "Estimate over peak"], rows())
