"""How often the intervals of `scoring=` hold the population's values, and their differences, on fresh tables."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import mitrain
from mitrain.analysis.scoring import jackknife, measure_scores
from mitrain.findings import Findings
from mitrain.runs.outputs import ERRORS, scorers
from tasks.output import print_table

Draw = Callable[[int, np.random.Generator], Any]


def classes(shares: list[float], distance: float) -> Draw:
    def draw(size: int, rng: np.random.Generator) -> Any:
        labels = rng.choice(len(shares), size, p=shares)
        return rng.normal(size=(size, 4)) + distance / 2 * labels[:, None], labels

    return draw


def amounts(size: int, rng: np.random.Generator) -> Any:
    inputs = rng.normal(size=(size, 4))
    return inputs, inputs.sum(axis=1) + rng.standard_t(6, size)


def skewed(size: int, rng: np.random.Generator) -> Any:
    inputs = rng.normal(size=(size, 6))
    return inputs, np.abs(inputs[:, 0]) + inputs[:, 1] + rng.exponential(size=size)


BAYES, FULL_TREE = {"naive Bayes": GaussianNB()}, {"full tree": DecisionTreeClassifier()}
# Each family has two learners, the law of its rows, their number, and the scorers.
FAMILIES = {
    "4% class": (BAYES | FULL_TREE, classes([0.96, 0.04], 2.5), 400, ["roc_auc", "f1"]),
    "even classes": (
        BAYES | {"tree of depth 3": DecisionTreeClassifier(max_depth=3)},
        *(classes([0.5, 0.5], 1.5), 300, ["roc_auc", "f1"]),
    ),
    "linear amounts": (
        {"least squares": LinearRegression(), "tree of depth 4": DecisionTreeRegressor(max_depth=4)},
        *(amounts, 120, ["r2", "rmse"]),
    ),
    "three classes": (
        {"discriminant": LinearDiscriminantAnalysis(), "5 neighbours": KNeighborsClassifier()},
        *(classes([0.6, 0.3, 0.1], 2), 200, ["balanced_accuracy"]),
    ),
    "skewed amounts": ({"ridge": Ridge(), "5 neighbours": KNeighborsRegressor()}, skewed, 200, ["mae", "r2"]),
}


def truths(learner: Any, draw: Draw, n: int, names: list[str], rng: np.random.Generator) -> Any:
    """Return the mean training and test value of each scorer, over models that are trained on fresh rows."""
    found = []
    for _ in range(300):
        model = clone(learner).fit(*(train := draw(n, rng)))
        found.append(
            [[scorer(model, *rows) for scorer in scorers(names).values()] for rows in (train, draw(1500, rng))]
        )
    return np.mean(found, axis=0).T * [[-1 if name in ERRORS else 1] for name in names]


def audited(learner: Any, table: Any, names: list[str]) -> Any:
    sizes: dict[str, Any] = {"n": 0.9, "n_supersamples": 1, "n_masks": 20, "n_resamples": 0, "n_jobs": 1}
    runs = mitrain.rerun(learner, table, scoring=names, **sizes)
    return measure_scores(runs, Findings(confidence=0.95, table_size=len(table[1])), names)


def held(estimates: list[mitrain.Estimate], truth: float) -> str:
    value, low, high = np.array([(x.value, x.low, x.high) for x in estimates]).T
    ideal = 2 * np.quantile(abs(value - truth), 0.95)
    width = f", {np.median(high - low) / ideal:.1f}" if ideal else ""
    return f"{np.mean((low <= truth) & (truth <= high)):.0%}{width}"


def lines(tables: int, seed: int) -> Iterator[list[str]]:
    for family, (learners, draw, rows, names) in FAMILIES.items():
        rng = np.random.default_rng(seed)
        drawn = [draw(rows, rng) for _ in range(tables)]
        found = [[audited(learner, table, names) for table in drawn] for learner in learners.values()]
        true = np.array([truths(learner, draw, rows * 9 // 10, names, rng) for learner in learners.values()])
        for place, name in enumerate(names):
            scores, cells = [[each[name] for each in own] for own in found], []
            for own, (train, test) in zip(scores, true[:, place], strict=True):
                cells += [held([x.train for x in own], train), held([x.test for x in own], test)]
            pairs = zip(*scores, strict=True)
            differences = [jackknife(a.replicates - b.replicates, max(a.factor, b.factor), 0.95) for a, b in pairs]
            cells.append(held(differences, true[0, place, 1] - true[1, place, 1]))
            yield [f"{family}, {rows} rows", " and ".join(learners), name, *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parts = ["First: training", "First: test", "Second: training", "Second: test", "Difference"]
    print_table(["Table", "Learners", "Score", *parts], lines(**vars(parser.parse_args())))
