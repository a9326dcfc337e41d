"""Races the attack of `audit_model` against the loss threshold, offline LiRA and RMIA, on the same models.

    python -m tasks.studies.model_attack [--splits 100] [--seed 1]

Each table is split into halves many times, and a model is trained on each half. One model of each split is attacked,
with the models of the next splits as its references. RMIA gets the best of three values of `a`, and LiRA the better of
its two variances, for each figure, which favours both.
"""

import argparse
import warnings
from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy.special import expit
from sklearn import datasets
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from sklearn.svm import SVC

import mitrain
from mitrain.analysis.model_auditing import attack
from mitrain.data.predictions import ClassScores
from mitrain.designs.leave_out import LeaveOutRuns
from tasks.data.mnist import load_fashion
from tasks.output import print_table

BUDGETS = (0, 2, 4, 16)


def tasks():
    """The last three had no part in the attack's design."""
    images, clothes = (part[:1500] for part in load_fashion()[0])
    small = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196) / 255
    digits = datasets.load_digits(return_X_y=True)
    cancer, diagnosis = datasets.load_breast_cancer(return_X_y=True)
    patients, progress = datasets.load_diabetes(return_X_y=True)
    return {
        "digits, forest": (RandomForestClassifier(30), *digits),
        "cancer, logistic": (LogisticRegression(C=10), scale(cancer), diagnosis),
        "diabetes, boosting": (GradientBoostingClassifier(n_estimators=50), patients, progress > 140),
        "Fashion-MNIST, network": (MLPClassifier(32, max_iter=60, learning_rate_init=0.01), small, clothes),
        "cancer, histogram boosting": (HistGradientBoostingClassifier(max_iter=40), cancer, diagnosis),
        "diabetes, SVM": (SVC(C=10), patients, progress > 140),
    }


def lira(target, scores, out):
    """Carlini et al. (2022), offline: how far the logit lies above those of the references that held the row out."""
    shift = target - scores.mean(axis=0, where=out)
    return [shift, shift / (scores.std(axis=0, where=out) + 1e-9)]


def rmia(target, scores, out):
    """Zarifzadeh et al. (2024), offline with γ = 1, which orders the rows by p(x | model)/p(x)."""
    usual = expit(scores).mean(axis=0, where=out)
    return [expit(target) / ((1 + a) / 2 * usual + (1 - a) / 2) for a in (0, 0.3, 0.9)]


def rates(member, guesses):
    false, true, _ = roc_curve(member, guesses)
    return np.trapezoid(true, false), np.interp(0.01, false, true)


def race(learner, X, y, splits, rng):
    """Yield each budget, with (splits, variants, 2) rates for each attack."""
    halves = [rng.permutation(len(y)) < len(y) // 2 for _ in range(splits)]
    masks, labels, scores = np.array([side for half in halves for side in (half, ~half)]), y[:, None], []
    for mask in masks:
        model = clone(learner).set_params(random_state=int(rng.integers(2**31))).fit(X[mask], y[mask])
        scores.append(ClassScores.of(model, X, labels).logits(labels))
    scores = np.float32(scores).astype(float)
    # One whole audit gives the records, into which each split's scores are put.
    runs = replace(mitrain.audit_model(model, (X[mask], y[mask]), (X[~mask], y[~mask])).runs, labels=y)
    for budget in BUDGETS:
        found = defaultdict(list)
        for run in range(0, len(masks), 2):
            others, own = (run + 2 + np.arange(budget)) % len(masks), scores[run]
            record = replace(runs.designs["model"], member=masks[run], scores=own)
            kept = {"masks": masks[others].view(np.uint8), "losses": -scores[others], "scores": scores[others]}
            references = LeaveOutRuns(n=record.n, **kept) if budget else None
            attacks = {"mitrain": [attack(runs, record, references).ratios[:, 0]], "loss": [own]}
            if budget:
                attacks |= {rule.__name__: rule(own, scores[others], ~masks[others]) for rule in (lira, rmia)}
            for name, variants in attacks.items():
                found[name].append([rates(masks[run], guesses) for guesses in variants])
        yield budget, {name: 100 * np.array(values) for name, values in found.items()}


def lead(ours, theirs):
    """Return the paired differences from a rival's best variant, with their standard errors."""
    differences = ours[:, 0] - theirs[:, theirs.mean(axis=0).argmax(axis=0), [0, 1]]
    errors = differences.std(axis=0, ddof=1) / np.sqrt(len(ours))
    return " / ".join(f"{mean:+.2f} ± {error:.2f}" for mean, error in zip(differences.mean(0), errors, strict=True))


def honesty(budget, seeds, first):
    """Return the share of seeds whose interval holds 0.5, for models that ignore their data. A withheld one misses."""

    def fit(sample, rng):
        return LogisticRegression().fit(rng.normal(size=(30, 10)), np.arange(30) % 2)

    X, progress = datasets.load_diabetes(return_X_y=True)
    held = 0
    for seed in range(first, first + seeds):
        rng = np.random.default_rng(seed)
        sides = [(scale(X)[rows], 1 * (progress[rows] > 140)) for rows in np.split(rng.permutation(len(X)), [330])]
        found = mitrain.audit_model(fit(None, rng), *sides, budget=budget, learner=fit, seed=seed, n_jobs=1).metrics()
        held += found.get("auc_low", 1) <= 0.5 <= found["auc_high"]
    return f"{held / seeds:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = []
    for name, task in tasks().items():
        for budget, found in race(*task, given.splits, np.random.default_rng(given.seed)):
            ours = found["mitrain"]
            leads = [lead(ours, found[rival]) if rival in found else "" for rival in ("loss", "lira", "rmia")]
            lines.append(["" if budget else name, budget, "{:.1f} / {:.1f}".format(*ours[:, 0].mean(0)), *leads])
    print_table(["Data and model", "References", "mitrain", "Lead on the loss", "On LiRA", "On RMIA"], lines)
    held = [honesty(budget, 100, 1000 * given.seed) for budget in BUDGETS]
    print_table(["References", *map(str, BUDGETS)], [["Holds 0.5 for a model that ignores its data", *held]])


if __name__ == "__main__":
    main()
