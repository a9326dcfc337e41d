"""How often an audit's intervals hold the population's test loss and gap, over fresh tables.

python -m tasks.studies.coverage              # the families that the method was chosen on
python -m tasks.studies.coverage --set later  # those that were written afterwards

Each population has two alike halves of features. A learner is audited on either half, which gives two equally good
learners to compare. The truth comes from a plain loop over fresh training and test sets.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit
from scipy.stats import norm
from sklearn import config_context
from sklearn.linear_model import LassoLarsIC, OrthogonalMatchingPursuit
from sklearn.tree import DecisionTreeRegressor

from mitrain.analysis.population import choice_margins, held_out, population_risks
from mitrain.data.sources import Table
from mitrain.designs import LeaveOut, Resample, Supersample
from mitrain.designs.layout import sample_size
from mitrain.estimators.population import widened
from tasks.output import print_table

HALVES = slice(0, 5), slice(5, 10)


def classes(size, rng, rate=0.5, shift=0.35):
    y = 1.0 * (rng.random(size) < rate)
    return rng.normal(size=(size, 10)) + shift * (2 * y[:, None] - 1), y


def line(size, rng):
    X = rng.normal(size=(size, 10))
    return X, 0.5 * X.sum(axis=1) + rng.normal(size=size)


def visits(size, rng, draw=classes):
    """Four rows in turn belong to one subject, and share its label."""
    X, y = draw(size // 4, rng)
    return X.repeat(4, axis=0) + 0.3 * rng.normal(size=(size, 10)), y.repeat(4)


def linear(X, y, new, rng):
    X, new = (np.column_stack([part, np.ones(len(part))]) for part in (X, new))
    return new @ np.linalg.solve(X.T @ X + 1e-3 * np.eye(X.shape[1]), X.T @ y)


def neighbours(X, y, new, rng, k=1):
    distances = cdist(new, X, "sqeuclidean")
    return y[distances.argmin(axis=1)] if k == 1 else y[distances.argpartition(k, axis=1)[:, :k]].mean(axis=1)


def tree(X, y, new, rng, **settings):
    model = DecisionTreeRegressor(random_state=int(rng.integers(2**31)), **settings)
    return model.fit(X.astype("f4"), y, check_input=False).tree_.predict(new.astype("f4")).ravel()


def noisy_linear(X, y, new, rng):
    """The seed moves every prediction of a run at once."""
    return linear(X, y, new, rng) + 0.15 * rng.normal()


def counts(size, rng):
    X = rng.normal(size=(size, 10))
    return X, 1.0 * rng.poisson(np.exp(0.2 * X.sum(axis=1)))


def best_feature(X, y, new, rng, among=5):
    """Least squares on the one feature that is most correlated with the label."""
    best = [np.abs(np.corrcoef(X.T, y)[-1, :among]).argmax()]
    return linear(X[:, best], y, new[:, best], rng)


def naive_bayes(X, y, new, rng):
    odds = np.full(len(new), np.log((y.sum() + 1) / ((1 - y).sum() + 1)))
    for sign, own in ((1, X[y == 1]), (-1, X[y == 0])):
        odds += sign * norm.logpdf(new, own.mean(axis=0), own.std(axis=0) + 1e-3).sum(axis=1)
    return expit(odds)


def random_features(X, y, new, rng):
    """A hidden layer that the seed draws, under a fitted output layer."""
    weights, shifts = rng.normal(size=(X.shape[1], 30)) / 2, rng.normal(size=30)
    return linear(np.tanh(X @ weights + shifts), y, np.tanh(new @ weights + shifts), rng)


def kernel_smoother(X, y, new, rng):
    weights = np.exp(-cdist(new, X, "sqeuclidean")) + 1e-12
    return weights @ y / weights.sum(axis=1)


def best_sign(X, y, new, rng):
    return 1.0 * (new[:, ((X > 0) != y[:, None]).mean(axis=0).argmin()] > 0)


def grid_search(X, y, new, rng):
    """Chooses 3, 9 or 27 neighbours by their leave-one-out error."""
    nearest = y[cdist(X, X, "sqeuclidean").argsort(axis=1)[:, 1:]]
    k = min((3, 9, 27), key=lambda k: np.mean((nearest[:, :k].mean(axis=1) > 0.5) != y))
    return neighbours(X, y, new, rng, k)


def forward_selection(X, y, new, rng):
    kept = []
    for _ in range(2):
        options = [[*kept, column] for column in range(X.shape[1]) if column not in kept]
        kept = min(options, key=lambda own: np.sum((linear(X[:, own], y, X[:, own], rng) - y) ** 2))
    return linear(X[:, kept], y, new[:, kept], rng)


def thresholded(X, y, new, rng):
    slopes = (y - y.mean()) @ X / len(y)
    return y.mean() + new @ (slopes - slopes.clip(-0.2, 0.2))


def bagged_centroids(X, y, new, rng):
    """Three votes, each from a bootstrap sample and three random features."""
    votes = []
    for _ in range(3):
        rows, columns = rng.integers(len(y), size=len(y)), rng.permutation(X.shape[1])[:3]
        centres = [X[rows][y[rows] == label][:, columns].mean(axis=0) for label in (0, 1)]
        votes.append(cdist(new[:, columns], centres).argmin(axis=1))
    return np.mean(votes, axis=0)


def one_pass(X, y, new, rng):
    weights = np.zeros(X.shape[1])
    for batch in np.array_split(rng.permutation(len(y)), 12):
        weights += (y[batch] - expit(X[batch] @ weights)) @ X[batch] / len(batch)
    return expit(new @ weights)


def wave(size, rng):
    X = rng.normal(size=(size, 10))
    return X, np.sin(X).sum(axis=1) / 3 + rng.normal(size=size)


def fitted(X, y, new, rng, model):
    return new @ model.fit(X, y).coef_ + model.intercept_


def validated(X, y, new, rng):
    """Naive Bayes or 15 neighbours, whichever has the lower Brier score on a random quarter of the sample."""
    kept, rivals = rng.permutation(len(y)) % 4 > 0, (naive_bayes, partial(neighbours, k=15))
    best = min(rivals, key=lambda rival: np.sum((rival(X[kept], y[kept], X[~kept], rng) - y[~kept]) ** 2))
    return best(X, y, new, rng)


def best_direction(X, y, new, rng):
    """Least squares on the best of 20 fixed mixtures of the features."""
    mixtures = np.random.default_rng(0).normal(size=(X.shape[1], 20))
    return best_feature(X @ mixtures, y, new @ mixtures, rng, among=20)


LOSSES = {
    "0-1": (lambda guess, y: 1.0 * ((guess > 0.5) != y), (0.0, 1.0)),
    "Brier": (lambda guess, y: (guess.clip(0, 1) - y) ** 2, (0.0, 1.0)),
    "squared": (lambda guess, y: (guess - y) ** 2, None),
    "absolute": (lambda guess, y: np.abs(guess - y), None),
}


@dataclass(frozen=True)
class Family:
    name: str
    draw: Callable
    predict: Callable
    rows: int
    loss: str = "0-1"
    group: int = 1

    def losses(self, X, y, trained, rng):
        """Each example's loss, for a model that is trained on the examples at the positions `trained`."""
        rows = (trained[:, None] * self.group + np.arange(self.group)).ravel()
        found = LOSSES[self.loss][0](self.predict(X[rows], y[rows], X, rng), y)
        return found.reshape(-1, self.group).mean(axis=1)

    def designs(self, seed):
        """Those of a default audit, but with 60 supersample runs for 150."""
        size = self.rows // self.group
        half = sample_size(None, size, "rows")
        return (
            LeaveOut(n=size - size // 10, n_leave_outs=40, n_examples=size, seed=seed),
            Supersample(n=half, n_masks=12, seed=seed),
            Resample(n=half, seed=seed),
        )

    def truth(self, n, repeats):
        rng, found = np.random.default_rng(0), []
        for _ in range(repeats):
            X, y = self.draw(3 * n * self.group, rng)
            losses = self.losses(X[:, HALVES[0]], y, np.arange(n), rng)
            found.append((losses[n:].mean(), losses[n:].mean() - losses[:n].mean()))
        return np.mean(found, axis=0)

    def records(self, seed):
        """Each design's record on a fresh table, for the learner on either half of the features."""
        rng, table, found = np.random.default_rng([1, seed]), Table(np.arange(self.rows // self.group)), ([], [])
        X, y = self.draw(self.rows, rng)
        for design in self.designs(seed):
            draws = [design.draw(run, design.pool(run, table), table) for run in design.runs()]
            scored = [draw.scored_positions() for draw in draws]
            last = [{"mask": draw.mask, "rows": rows} for draw, rows in zip(draws, scored, strict=True)]
            for half, records in zip(HALVES, found, strict=True):
                losses = (self.losses(X[:, half], y, draw.training.positions, rng) for draw in draws)
                kept = [design.kept_losses(own[rows], None) for own, rows in zip(losses, scored, strict=True)]
                records.append(design.record(kept, last, n=design.n))
        return found


SETS = {
    "first": [
        Family("linear classifier", classes, linear, 400),
        Family("linear classifier", classes, linear, 5000),
        Family("linear classifier, noisy threshold", classes, noisy_linear, 1000),
        Family("nearest neighbour", classes, neighbours, 200),
        Family("5 neighbours", classes, partial(neighbours, k=5), 100),
        Family("tree of depth 4", classes, partial(tree, max_depth=4), 300),
        Family("stump", classes, partial(tree, max_depth=1), 100),
        Family("nearest neighbour, 2% class", partial(classes, rate=0.02, shift=0.7), neighbours, 300),
        Family("nearest neighbour, groups of 4", visits, neighbours, 240, group=4),
        Family("least squares", line, linear, 100, "squared"),
        Family("full regression tree", line, tree, 150, "squared"),
        Family("best single feature", line, best_feature, 120, "absolute"),
        Family("naive Bayes, 5% class", partial(classes, rate=0.05, shift=0.5), naive_bayes, 600, "Brier"),
        Family("random features", classes, random_features, 250),
        Family("kernel smoother, groups of 4", partial(visits, draw=line), kernel_smoother, 200, "squared", group=4),
        Family("least squares on counts", counts, linear, 2000, "squared"),
        Family("better of two features", line, partial(best_feature, among=2), 400, "squared"),
        Family("best sign of a feature", classes, best_sign, 500),
        Family("grid search over neighbours", classes, grid_search, 150),
        Family("forward selection of two features", line, forward_selection, 300, "squared"),
        Family("lasso by thresholding", counts, thresholded, 200, "absolute"),
        Family("bagged centroids, 20% class", partial(classes, rate=0.2), bagged_centroids, 800, "Brier"),
        Family("one pass of SGD, groups of 4", visits, one_pass, 400, group=4),
    ],
    "later": [
        Family("`LassoLarsIC`", wave, partial(fitted, model=LassoLarsIC("bic")), 200, "squared"),
        Family(
            "`OrthogonalMatchingPursuit`", wave, partial(fitted, model=OrthogonalMatchingPursuit()), 800, "absolute"
        ),
        Family("pruned `DecisionTreeRegressor`", classes, partial(tree, ccp_alpha=0.01), 200),
        Family("two models and a validation split", partial(classes, rate=0.3), validated, 160, "Brier"),
        Family("best of 20 directions", partial(classes, shift=0.2), best_direction, 600),
    ],
}
SETTINGS = ("n = 0.9", "budget 20", "budget 10", "n = 0.5", "resample", "slice", "difference")


def risks_of(record, size, limits, **options):
    reruns = record.risks(limits=limits, deterministic=False, confidence=0.95)
    return population_risks(record, reruns, size, limits, 0.95, **options)


def intervals_of(records, size, limits):
    """The default test loss and gap, the gap in other settings, and the default's margin for a hidden choice."""
    lead, paired, resampled = records
    entries = {"lead": held_out(lead), "paired": held_out(paired)}
    margins, risks = choice_margins(entries, 0.95), risks_of(lead, size, limits)
    found = {part: widened(getattr(risks, part), margins["lead"], 0) for part in ("test", "gap")}
    found["n = 0.9"] = widened(risks.gap, entries["lead"].choice_margin(0.95), 0)
    for runs in (20, 10):
        first = replace(lead, masks=lead.masks[:runs], losses=lead.losses[:runs])
        found[f"budget {runs}"] = widened(risks_of(first, size, limits).gap, held_out(first).choice_margin(0.95), 0)
    found["n = 0.5"] = widened(risks_of(paired, size, limits).gap, margins["paired"], 0)
    found["resample"] = risks_of(resampled, size, limits).gap
    half = entries["lead"].only(np.flatnonzero(entries["lead"].row % 2))
    found["slice"] = half.interval("gap", half.change.mean(), limits, 0.95)
    return found, margins["lead"]


def graded(found, truth):
    """The share of intervals that hold the truth, and their median width over that of the ideal interval."""
    value, low, high = np.array([(one.value, one.low, one.high) for one in found]).T
    ideal = 2 * np.quantile(np.abs(value - truth), 0.95)
    return np.mean((low <= truth) & (truth <= high)), np.median(high - low) / ideal


def line_of(family, tables):
    limits, size, found = LOSSES[family.loss][1], family.rows // family.group, defaultdict(list)
    for seed in range(tables if family.rows < 2000 else tables // 2):
        left, right = records = family.records(seed)
        audits, margins = zip(*(intervals_of(each, size, limits) for each in records), strict=True)
        paired = replace(left[0], losses=left[0].losses - right[0].losses)
        paired = risks_of(paired, size, limits and (-1.0, 1.0), difference=True)
        for intervals in (*audits, {"apart": paired.test, "difference": widened(paired.gap, *margins)}):
            for key, interval in intervals.items():
                found[key].append(interval)
    (test, gap), (_, half_gap) = (family.truth(design.n, 15 * tables) for design in family.designs(0)[:2])
    truths = {"test": test, "n = 0.5": half_gap, "resample": half_gap, "difference": 0}
    cells = ["{:.0%} ({:.2f})".format(*graded(found[key], truths.get(key, gap))) for key in ("test", "gap", *SETTINGS)]
    return family.name, f"{family.rows:,}", *cells[:2], f"{1 - graded(found['apart'], 0)[0]:.0%}", *cells[2:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", choices=SETS, default="first")
    parser.add_argument("--tables", type=int, default=100)
    options = parser.parse_args()
    with config_context(skip_parameter_validation=True, assume_finite=True):
        lines = (line_of(family, options.tables) for family in SETS[options.set])
        print_table(("Family", "Rows", "Test loss", "Gap", "Told apart", *SETTINGS), lines)


if __name__ == "__main__":
    main()
