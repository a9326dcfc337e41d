"""How often an audit's intervals hold the population's information and the attack's AUC, over fresh tables.

python -m tasks.studies.information_coverage

Each information is a closed form. The true AUC is the attack's own mean over the tables.
"""

from __future__ import annotations

import argparse
import math

import numpy as np
from scipy.special import entr
from scipy.stats import binom

import mitrain
from mitrain.designs import LeaveOut, Resample, Supersample
from mitrain.learners import GaussianGibbs, OutputNoise
from tasks.output import print_table
from tasks.studies.coverage import graded

ROWS, N = 200, 100
COLUMNS = {"global": "I(W;S)", "individual": "I(W;Zi)", "e_cmi": "e-CMI", "auc": "AUC"}
LEAD = LeaveOut(n=180, n_leave_outs=40)
RESAMPLED = {"designs": [Resample(n=N, n_resamples=200, crosses=False)], "smoothing": False}


def noisy_mean(draw):
    """The mean of N draws of variance 1, plus normal noise of variance 1/N. Their sum is very nearly normal."""
    truths = {"global": math.log(2) / 2, "individual": -math.log(1 - 1 / (2 * N)) / 2, "auc": None}
    options = {"designs": [*RESAMPLED["designs"], LEAD], "smoothing": False}
    return GaussianGibbs(gamma=N / 2, prior_std=1e3), draw, options, truths


def memorizer(rate):
    """Errs on the unseen rows of one class. Such a row's loss shows its membership, and so that of its partner."""
    loss = mitrain.Loss(lambda seen, rows: (rows < rate) & ~np.isin(rows, seen["rows"]), range=(0, 1))
    options = {"designs": [Supersample(n=N, n_supersamples=2, n_masks=30), LEAD], "loss": loss}
    truths = {"e_cmi": math.log(2) * (1 - (1 - rate) ** 2), "auc": None}
    return lambda rows, rng: {"rows": rows}, lambda rng: rng.random(ROWS), options, truths


def weighted_mean(variances, noise, decay=1.0):
    """A mean of normal rows whose weights fall by `decay` from the last row back, plus noise of variance `noise`/N."""
    weights, variances = decay ** np.arange(N)[::-1], np.array(variances)
    weights /= weights.sum()
    total = weights @ weights * variances + noise / N
    single = -np.log1p(-np.outer(weights**2, variances / total)).sum(axis=1).mean() / 2
    truths = {"global": np.log(total * N / noise).sum() / 2, "individual": single}
    learner = OutputNoise(lambda rows, rng: weights @ rows, math.sqrt(noise / N))
    options = RESAMPLED | {"loss": lambda w, rows: np.square(rows - w).sum(axis=1)}
    return learner, lambda rng: rng.normal(size=(ROWS, len(variances))) * np.sqrt(variances), options, truths


def vote(rate):
    """Whether most of N coins show 1. I(W;S) is the entropy of that answer."""
    chances = binom.sf([N // 2, N // 2, N // 2 - 1], [N, N - 1, N - 1], rate)
    whole, tails, heads = entr(chances) + entr(1 - chances)
    truths = {"global": whole, "individual": whole - rate * heads - (1 - rate) * tails}
    options = RESAMPLED | {"loss": mitrain.Loss(lambda w, rows: rows != w, range=(0, 1))}
    return lambda rows, rng: int(rows.sum() > N // 2), lambda rng: 1 * (rng.random(ROWS) < rate), options, truths


FAMILIES = {
    "noisy mean, normal rows": noisy_mean(lambda rng: rng.normal(size=ROWS)),
    "noisy mean, exponential rows": noisy_mean(lambda rng: rng.exponential(size=ROWS)),
    "noisy mean, 5% class": noisy_mean(lambda rng: (rng.random(ROWS) < 0.05) / math.sqrt(0.05 * 0.95)),
    "memorizes a 30% class": memorizer(0.3),
    "memorizes a 3% class": memorizer(0.03),
    "mean of 3 unequal columns": weighted_mean([4, 1, 0.25], noise=1),
    "mean of 20 columns, much noise": weighted_mean([1] * 20, noise=10),
    "mean of 2 columns, little noise": weighted_mean([1, 1], noise=0.02),
    "mean that forgets early rows": weighted_mean([1], noise=1, decay=0.9),
    "vote of fair coins": vote(0.5),
    "vote of coins at 55%": vote(0.55),
}


def runs_of(name, seed):
    learner, draw, options, _ = FAMILIES[name]
    return mitrain.rerun(learner, draw(np.random.default_rng([1, seed])), seed=seed, n_jobs=1, **options)


def line_of(name, tables):
    reports, cells = [mitrain.analyze(runs_of(name, seed)) for seed in range(tables)], dict.fromkeys(COLUMNS, "")
    for key, truth in FAMILIES[name][-1].items():
        found = [one.sections["membership"].metrics[key] if key == "auc" else one.information[key] for one in reports]
        cells[key] = "{:.0%} ({:.2f})".format(*graded(found, truth or np.mean([one.value for one in found])))
    return name, *cells.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=int, default=40)
    tables = parser.parse_args().tables
    print_table(("Family", *COLUMNS.values()), (line_of(name, tables) for name in FAMILIES))


if __name__ == "__main__":
    main()
