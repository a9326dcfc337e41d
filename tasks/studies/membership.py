"""The membership attack and the row scores, beside their peers. See docs/evidence.md.

python -m tasks.studies.membership attack [--store DIR]   # against the published attacks, on the same runs
python -m tasks.studies.membership honesty                # learners that reveal nothing, or have a known ε
python -m tasks.studies.membership labels                 # flipped labels; needs cleanlab
python -m tasks.studies.membership noise                  # DP-SGD; needs the privacy extra
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn import datasets, ensemble
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_curve
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import mitrain
from mitrain.analysis.membership import measure_membership
from mitrain.data.predictions import CERTAIN
from mitrain.estimators.membership import Attack, MembershipTable
from mitrain.findings import Findings
from mitrain.learners import NoisyGD, TorchSGD
from tasks.output import BLACK, BLUE, GREEN, VERMILION, log_x, panels, points, print_table, save


def digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = datasets.load_digits(return_X_y=True)
    return images / 16, labels


def published(member: np.ndarray, scores: np.ndarray, classifies: bool) -> list[np.ndarray]:
    """Each run attacked from all others, as in tensorflow/privacy's mi_lira_2021 and by online RMIA.

    The former fits normal laws about the medians of equally many runs for every row, with each row's variance or with
    one for all. The latter ranks rows by their probability over its mean in the reference models.
    """
    probabilities = expit(scores)
    if classifies:
        scores = np.where(np.abs(scores) == CERTAIN, np.sign(scores) * 45 * math.log(10), scores)
    sides = (member, ~member)
    # Each row's runs of one side, in their order, and each run's place among them.
    packed = [np.take_along_axis(scores, np.argsort(~side, axis=0, kind="stable"), axis=0) for side in sides]
    places = [np.where(side, side.cumsum(axis=0) - 1, len(member)) for side in sides]
    counts, sums = ([(side * values).sum(axis=0) for side in sides] for values in (1, probabilities))
    found = []
    for run, target in enumerate(scores):
        kept, usual = [], 0
        for side, values, place, count, total in zip(sides, packed, places, counts, sums, strict=True):
            others = count - side[run]
            size = max(others.min(), 1)
            kept.append(np.where(np.arange(size)[:, None] < place[run], values[:size], values[1 : size + 1]))
            usual += (total - side[run] * probabilities[run]).clip(0) / np.maximum(others, 1)
        centres, ratios = [np.median(side, axis=0) for side in kept], []
        for spreads in ([side.std(axis=0) + 1e-30 for side in kept], [kept[0].std() + 1e-30] * 2):
            one, other = (((target - c) / s) ** 2 / 2 + np.log(s) for c, s in zip(centres, spreads, strict=True))
            ratios.append(other - one)
        found.append([*ratios, probabilities[run] / (usual + 1e-12)])
    return list(np.array(found).transpose(1, 0, 2))[: 3 if classifies else 2]


def strength(member: np.ndarray, statistic: np.ndarray) -> tuple[float, float]:
    false, true, _ = roc_curve(member.ravel(), statistic.ravel())
    return np.trapezoid(true, false), np.interp(0.001, false, true)


def attack(store: str | None) -> None:
    """The last two were not looked at while the attack was designed."""
    cases = {
        "ExtraTrees, digits": (ensemble.ExtraTreesClassifier(), digits()),
        "logistic, digits": (LogisticRegression(C=10), digits()),
        "boosting, synthetic": (
            ensemble.HistGradientBoostingClassifier(max_iter=30),
            datasets.make_classification(800, 10, flip_y=0.1, random_state=0),
        ),
        "forest, Friedman": (ensemble.RandomForestRegressor(10), datasets.make_friedman1(600, noise=1, random_state=0)),
    }
    rows = []
    for name, (learner, data) in cases.items():
        report = mitrain.audit(
            learner, data, n_supersamples=5, n_resamples=0, n_jobs=1, store=store and Path(store) / name
        )
        seen = report.runs.memberships()
        always = np.bincount(seen.rows.ravel()) == len(seen.rows)
        places = [np.argsort(pool)[always[np.sort(pool)]] for pool in seen.rows]
        member, scores = (
            np.concatenate([pool[:, own] for pool, own in zip(array, places, strict=True)])
            for array in (seen.member, seen.scores.astype(float))
        )
        for count in (16, 64, 150):
            results = []
            for start in range(0, min(len(member) - count + 1, 64), count):
                bits, values = member[start : start + count], scores[start : start + count]
                ours = Attack(
                    MembershipTable(bits, np.zeros(count, int), np.arange(bits.shape[1])[None]), values
                ).on_every_run()
                results.append([strength(bits, x) for x in (ours, *published(bits, values, is_classifier(learner)))])
            rows.append([name, count, *(f"{auc:.4f}, {tpr:.1%}" for auc, tpr in np.mean(results, axis=0))])
    print_table(["Learner", "Runs", "mitrain", "LiRA", "LiRA, one variance", "RMIA"], rows)


def attacked(learner, data, **options) -> dict:
    findings = Findings(confidence=0.95)
    measure_membership(mitrain.rerun(learner, data, n_jobs=1, **options), findings)
    return findings.sections["membership"].json


def honesty(seeds: int = 100) -> None:
    size = 200

    def response(epsilon: float):
        return lambda sample, rng: np.isin(np.arange(size), sample) ^ (rng.random(size) < expit(-epsilon))

    # Each example pushes its own weight as hard as clipping allows: about the most that DP-SGD can be made to reveal.
    descent = NoisyGD(lambda w, rows: -np.eye(size)[rows], np.zeros(size), steps=1, lr=1.0, clip=1, step_noise=0.01)
    plane = np.random.default_rng(0).normal(size=(size, 2))
    learners = {"random plane": lambda sample, rng: plane @ rng.normal(size=2), "randomized response": response(1)}
    rows = []
    for name, learner in (learners | {"DP-SGD": descent}).items():
        for design in ({"n": 0.5, "budget": 16}, {"n": 0.9, "budget": 10}, {"n": 0.8, "budget": 20}):
            options = design | {"loss": lambda w, sample: -1.0 * w[sample]}
            epsilon = {"random plane": 0.0, "randomized response": 1.0}.get(name)
            if epsilon is None:
                epsilon = mitrain.audit(learner, np.arange(size), n_jobs=1, **options).metrics()["privacy.epsilon"]
            found = [attacked(learner, np.arange(size), seed=seed, **options) for seed in range(seeds)]
            limits = np.array([one["epsilon_lower"] for one in found])
            chance = np.mean([one["auc"]["low"] <= 0.5 <= one["auc"]["high"] for one in found])
            rows.append(
                [name, design["n"], design["budget"], epsilon, chance, np.median(limits), np.mean(limits > epsilon)]
            )
    print_table(["Learner", "n", "Runs", "ε", "Holds 0.5", "Median limit", "Limit above ε"], rows)


def labels() -> None:
    """A tenth of the labels are flipped. cleanlab gets its usual five folds, and the audit 40 runs."""
    from cleanlab.rank import get_label_quality_scores

    cancer = datasets.load_breast_cancer(return_X_y=True)
    tables = {
        "digits": digits(),
        "breast cancer": (scale(cancer[0]), cancer[1]),
        "synthetic": datasets.make_classification(1500, 12, n_informative=6, n_classes=3, flip_y=0, random_state=1),
    }
    learners = {
        "forest": ensemble.RandomForestClassifier(30),
        "logistic": LogisticRegression(max_iter=300),
        "10 neighbours": KNeighborsClassifier(10),
        "naive Bayes": GaussianNB(),
    }
    rows = []
    for table, (X, y) in tables.items():
        rng, classes = np.random.default_rng(1), y.max() + 1
        flipped = rng.random(len(y)) < 0.1
        noisy, cells = np.where(flipped, (y + rng.integers(1, classes, len(y))) % classes, y), []
        for learner in learners.values():
            ours = (
                mitrain.audit(learner, (X, noisy), n=len(noisy) // 2, budget=40, n_jobs=1)
                .rows()
                .sort_values("row")["label_issue"]
            )
            seeded = clone(learner).set_params(**{key: 0 for key in learner.get_params() if key == "random_state"})
            held_out = cross_val_predict(seeded, X, noisy, cv=5, method="predict_proba")
            theirs = -get_label_quality_scores(noisy, held_out)
            cells.append(" v ".join(f"{average_precision_score(flipped, x):.3f}" for x in (ours, theirs)))
        rows.append([table, *cells])
    print_table(["Average precision, mitrain v cleanlab", *learners], rows)


def noise() -> None:
    from torch import nn

    n, steps, clip, multipliers = 300, 60, 1.0, (0.25, 1, 4, 16, 64)
    reports = []
    for multiplier in multipliers:
        learner = TorchSGD(lambda: nn.Linear(64, 10), steps=steps, lr=4.0, clip=clip, step_noise=4 * multiplier / n)
        reports.append(mitrain.audit(learner, tuple(part[: 2 * n] for part in digits()), n=n, budget=64, n_jobs=1))
    found = [report.sections["membership"].metrics for report in reports]
    errors, rates = [report.risks.test for report in reports], [one["auc"] for one in found]
    scores, losses = ([report.information[key] for report in reports] for key in ("score_cmi", "e_cmi"))
    upper, lower = [report.metrics()["privacy.epsilon"] for report in reports], [one["epsilon_lower"] for one in found]
    print_table(
        ["Noise multiplier", "Accuracy", "e-CMI", "Score CMI ≥", "AUC", "ε ≥", "Accountant's ε"],
        zip(
            multipliers,
            (1 - error.value for error in errors),
            losses,
            (one.low for one in scores),
            rates,
            lower,
            upper,
            strict=True,
        ),
    )
    figure, (left, middle, right) = panels(3)
    left.plot(multipliers, [1 - error.value for error in errors], "o-", color=BLACK, label="Accuracy")
    points(left, multipliers, rates, "Attack AUC", VERMILION)
    points(middle, multipliers, losses, "In the losses (e-CMI)", BLUE)
    middle.plot(multipliers, [one.value for one in scores], "o-", color=GREEN, label="In the scores, at least")
    right.plot(multipliers, upper, "o-", color=BLACK, label="Accountant: at most")
    right.plot(multipliers, lower, "o-", color=VERMILION, label="Attack: at least")
    middle.set(ylabel="Information, nats")
    right.set_yscale("symlog", linthresh=0.1)
    right.set(ylabel="ε", ylim=(0, None))
    for ax in figure.axes:
        log_x(ax, multipliers, "Noise multiplier")
    save(figure, "membership")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["attack", "honesty", "labels", "noise"])
    parser.add_argument("--store")
    options = parser.parse_args()
    studies = {"honesty": honesty, "labels": labels, "noise": noise}
    with threadpool_limits(1):
        studies.get(options.study, lambda: attack(options.store))()


if __name__ == "__main__":
    main()
