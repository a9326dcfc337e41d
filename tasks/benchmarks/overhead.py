"""What a default audit costs beside the fits that it needs, in CPU time on one thread.

    python -m tasks.benchmarks.overhead

A bare fit clones the model and fits it on n rows, once for each run of the report. The audit also scores, smooths and
checks every model, trains a few more for its checks, and analyses the runs. Each figure is the least of three timings.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import mitrain
from tasks.output import print_table

CASES = {
    "The README's logistic regression": (
        make_pipeline(StandardScaler(), LogisticRegression()),
        datasets.load_breast_cancer(return_X_y=True),
    ),
    "10 trees on digits": (RandomForestClassifier(10), datasets.load_digits(return_X_y=True)),
}


def timings(model: Any, inputs: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    """Return the seconds of an audit, of its bare fits, and of their predictions on the table."""
    start, rng = time.process_time(), np.random.default_rng(0)
    designs = mitrain.audit(model, (inputs, labels), n_jobs=1).runs.designs.values()
    audited, fits, predictions = time.process_time() - start, 0.0, 0.0
    for n in (design.n for design in designs for _ in range(design.count)):
        rows = rng.permutation(len(labels))[:n]
        start = time.process_time()
        fitted = clone(model).fit(inputs[rows], labels[rows])
        middle = time.process_time()
        fitted.predict(inputs)
        fits, predictions = fits + middle - start, predictions + time.process_time() - middle
    return audited, fits, predictions


def row(name: str) -> tuple[str | float, ...]:
    model, data = CASES[name]
    with threadpool_limits(1):
        audited, fits, predictions = np.min([timings(model, *data) for _ in range(3)], axis=0)
    return name, fits, audited, f"{audited / fits:.2f}×", f"{audited / (fits + predictions):.2f}×"


if __name__ == "__main__":
    print_table(["Model", "Bare fits, s", "Audit, s", "Over fits", "Over fits and predictions"], map(row, CASES))
