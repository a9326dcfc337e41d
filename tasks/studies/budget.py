"""The width of the gap's interval against the budget, and how much pairing narrows a comparison, on breast cancer.

python -m tasks.studies.budget
"""

from __future__ import annotations

import numpy as np
from sklearn.datasets import load_breast_cancer

import mitrain
from tasks.output import print_table

BUDGETS = (10, 20, 40, 80, 150, 300)
SEEDS = 10


def ridge(penalty: float):
    def fit(sample, rng):
        X, y = sample
        weights = np.linalg.solve(X.T @ X + penalty * np.eye(X.shape[1]), X.T @ (2.0 * y - 1))
        return lambda rows: (rows @ weights > 0).astype(int)

    return fit


def width(found: mitrain.Estimate) -> float:
    return found.high - found.low


def main() -> None:
    X, y = load_breast_cancer(return_X_y=True)
    data = np.column_stack([(X - X.mean(axis=0)) / X.std(axis=0), np.ones(len(y))]), y
    rows = []
    for n in (0.5, 0.9):
        reports = [[mitrain.audit(ridge(1), data, n=n, budget=b, seed=s) for s in range(SEEDS)] for b in BUDGETS]
        for name, figure in (
            ("width of the gap's interval", lambda r: width(r.risks.gap)),
            ("headline bound", lambda r: r.metrics()["bound_high"]),
        ):
            medians = (np.median([figure(report) for report in row]) for row in reports)
            rows.append([f"n = {n}: {name}", *medians])
    print_table(["Budget", *map(str, BUDGETS)], rows)
    gains = {}
    for n in (100, 0.5, 0.9):
        ratios = []
        for seed in range(SEEDS):
            result = mitrain.compare({"a": ridge(1), "b": ridge(2)}, data, n=n, budget=50, seed=seed)
            apart = np.hypot(*(width(report.risks.test) for report in result.reports.values()))
            ratios.append(apart / width(result.differences[0].test))
        gains[f"n = {n}"] = f"{np.median(ratios):.1f}×"
    print_table(["Comparing penalties 1 and 2", *gains], [["pairing narrows the interval by", *gains.values()]])


if __name__ == "__main__":
    main()
