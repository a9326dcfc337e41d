"""CPU time of the Gaussian channel, default audits of logistic regression, and memory with 100,000 parameters.

python -m tasks.benchmarks.individual [channel] [logistic] [large]
"""

from __future__ import annotations

import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

import mitrain
from mitrain.estimators import gaussian_channel
from tasks.output import print_table


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def channel() -> None:
    rows = []
    for name, spreads in {"equal": np.ones(1000), "unequal": 10 / np.sqrt(np.arange(1, 1001))}.items():
        outputs = np.random.default_rng(0).normal(size=(1000, 1000)) * spreads
        svd = partial(np.linalg.svd, outputs)
        works = partial(gaussian_channel, outputs, noise_std=1), svd, partial(svd, compute_uv=False)
        rows.append([name, *np.min([[timed(work)[0] for work in works] for _ in range(3)], axis=0)])
    print_table(("Spreads of the columns", "Channel (s)", "SVD (s)", "Singular values alone (s)"), rows)


def logistic() -> None:
    rows, keys = [], ("xu_raginsky_smoothed", "individual_sample_smoothed", "individual_sample_evaluated")
    for name, load in {"Breast cancer": load_breast_cancer, "Digits": load_digits}.items():
        model = make_pipeline(StandardScaler(), LogisticRegression())
        seconds, report = timed(partial(mitrain.audit, model, load(return_X_y=True), n_jobs=1))
        cost, gap = report.metrics()["smoothing_cost"], report.designs["resample"].gap.value
        rows.append([name, seconds, cost, *(report.bounds[key].high for key in keys), gap])
    print_table(
        ("Data", "CPU seconds", "Cost in risk", "Global, smoothed", "Individual, smoothed", "From losses", "Gap"), rows
    )


def large() -> None:
    rng = np.random.default_rng(0)
    words = sparse.random_array((600, 100_000), density=0.002, format="csr", rng=rng)
    data = words, np.arange(600) % 2
    model = make_pipeline(MaxAbsScaler(), RidgeClassifier())
    tracemalloc.start()
    mitrain.audit(model, data, n_supersamples=0, n_resamples=100, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    print_table(("Runs", "Weights", "Their size (MB)", "Peak memory (MB)"), [[100, "100,001", 80, round(peak / 1e6)]])


if __name__ == "__main__":
    for part in (channel, logistic, large):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
