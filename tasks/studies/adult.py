"""Three learners on the Adult census table with default settings, beside one 10-fold cross-validation.

python -m tasks.studies.adult                                   # fetches Adult from OpenML; needs lightgbm
python -m tasks.studies.adult --table adult.csv --target income
python -m tasks.studies.adult --synthetic                       # a stand-in of Adult's shape
python -m tasks.studies.adult --memory 125000 250000 500000     # peak memory against the rows, on synthetic data
"""

from __future__ import annotations

import argparse
import time
import tracemalloc

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import mitrain
from tasks.output import print_table


def stand_in() -> tuple[np.ndarray, np.ndarray]:
    """As many rows as Adult, with 6 numbers and 8 one-hot categories of its sizes, and a quarter of positive labels."""
    rng, rows = np.random.default_rng(0), 45_222
    numbers = rng.normal(size=(rows, 6))
    kinds = [np.eye(k)[rng.choice(k, rows, p=rng.dirichlet(np.full(k, 0.5)))] for k in (7, 16, 7, 14, 6, 5, 2, 41)]
    X = np.hstack([numbers, *kinds]).astype(np.float32)
    odds = X @ rng.normal(size=X.shape[1]) * 0.7 + numbers[:, 0] * numbers[:, 1] + rng.logistic(size=rows)
    return X, (odds > np.quantile(odds, 0.75)).astype(int)


def study(X: np.ndarray, y: np.ndarray, match: str) -> None:
    from lightgbm import LGBMClassifier

    learners = {
        "LightGBM": LGBMClassifier(verbose=-1, n_jobs=1),
        "forest of 10": RandomForestClassifier(10),
        "logistic": make_pipeline(StandardScaler(), LogisticRegression()),
    }
    rows = []
    for name, learner in ((name, learner) for name, learner in learners.items() if match in name):
        start = time.process_time()
        test = 1 - cross_val_score(learner, X, y, cv=KFold(10, shuffle=True, random_state=0)).mean()
        middle = time.process_time()
        risks = mitrain.audit(learner, (X, y), n_jobs=1).risks
        ratio = (time.process_time() - middle) / (middle - start)
        rows.append([name, risks.test, test, risks.gap, f"{ratio:.1f}×"])
    print_table(["Learner", "Test loss", "By 10-fold cross-validation", "Gap", "Time over cross-validation's"], rows)


def memory(rows: int) -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 5))
    y = X[:, 0] + rng.normal(size=rows) > 0
    tracemalloc.start()
    mitrain.audit(RidgeClassifier(), (X, y), n=0.9, budget=40, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{rows:,} rows, 40 runs: {peak / 1e6:,.0f} MB, {peak / rows / 40:.1f} bytes for each row and run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table")
    parser.add_argument("--target", default="class")
    parser.add_argument("--drop", nargs="*", default=[])
    parser.add_argument("--synthetic", action="store_true")
    parser.add_argument("--match", default="", help="only learners whose name contains this")
    parser.add_argument("--memory", nargs="*", type=int, metavar="ROWS")
    options = parser.parse_args()
    with threadpool_limits(1):
        for rows in options.memory or ():
            memory(rows)
        if options.synthetic:
            study(*stand_in(), options.match)
        elif not options.memory:
            frame = pd.read_csv(options.table) if options.table else fetch_openml("adult", version=2).frame
            features = pd.get_dummies(frame.drop(columns=[options.target, *options.drop]))
            study(np.ascontiguousarray(features, np.float32), pd.factorize(frame[options.target])[0], options.match)


if __name__ == "__main__":
    main()
