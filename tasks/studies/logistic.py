"""The logistic regression of Bu, Zou and Veeravalli (2020): two Gaussian classes in the plane, and no intercept.

python -m tasks.studies.logistic
"""

from __future__ import annotations

import argparse

import numpy as np
from scipy.special import expit

import mitrain
from mitrain.bounds import individual_sample
from mitrain.estimate import Floats
from mitrain.estimators import ksg_per_sample
from mitrain.learners import NoisyGD
from tasks.output import BLACK, BLUE, log_x, panels, points, print_table, save

SIZES = (2, 4, 8, 16, 36)
# Read off the paper's figure.
PUBLISHED_SIZES, PUBLISHED_BOUNDS, PUBLISHED_GAPS = (2, 36), (0.28, 0.08), (0.12, 0.01)


def draw(size: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    signs = rng.choice([-1.0, 1.0], size)
    return signs[:, None] + 2 * rng.standard_normal((size, 2)), signs


def gradient(weights: Floats, sample: tuple[Floats, Floats]) -> Floats:
    """Of the mean logistic loss, for all runs at once."""
    signed = sample[0] * sample[1][..., None]
    return -(expit(-signed @ weights[..., None]).mT @ signed)[:, 0] / signed.shape[1]


def by_direction(report: mitrain.Report) -> mitrain.Estimate:
    """I(W;Zi) for W's angle, which is all that prediction uses. Training sees an example only as y·x."""
    runs = report.runs.resample
    assert runs is not None and runs.weights is not None and runs.examples is not None
    first, second = runs.weights.T
    # A support vector nearly fixes the angle, which takes a small k to resolve.
    signed = runs.examples[..., :2] * runs.examples[..., 2:]
    return ksg_per_sample(np.arctan2(first - second, first + second), signed, k=3)


def bound_from(information: mitrain.Estimate) -> mitrain.Estimate:
    """NaN where the information is known only from below."""
    if not information.feeds_bounds:
        return mitrain.Estimate(np.nan, np.nan, np.nan, information.kind)
    ends = (individual_sample(max(end, 0)) for end in (information.value, information.low, information.high))
    return mitrain.Estimate(*ends, information.kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    # Small samples are separable and have no minimizer, so the number of steps is part of the algorithm.
    learner = NoisyGD(gradient, [0, 0], steps=200, lr=0.5, predict=lambda w, X: np.sign(X @ w), vectorized=True)
    options = {"loss": "zero_one", "n_supersamples": 0, "n_resamples": parser.parse_args().runs, "n_jobs": 1}
    reports = mitrain.sweep(learner, draw, over="n", values=SIZES, **options).reports
    gaps = [report.designs["resample"].gap for report in reports]
    whole = [f"{found.value:.3g} ({found.kind})" for found in (r.information["individual"] for r in reports)]
    information = [by_direction(report) for report in reports]
    bounds = [bound_from(found) for found in information]
    print_table(
        ("n", "Training error", "Gap", "I(W;Zi), whole W", "I(W;Zi), direction", "Bound"),
        zip(SIZES, (r.designs["resample"].train.value for r in reports), gaps, whole, information, bounds, strict=True),
    )

    figure, (ax,) = panels(1)
    points(ax, SIZES, bounds, "Individual-sample bound", BLUE)
    ax.plot(PUBLISHED_SIZES, PUBLISHED_BOUNDS, "x", color=BLUE, markersize=9, label="Published bound")
    points(ax, SIZES, gaps, "Measured gap", BLACK, "D-")
    ax.plot(PUBLISHED_SIZES, PUBLISHED_GAPS, "x", color=BLACK, markersize=9, label="Published gap")
    log_x(ax, SIZES, "n")
    ax.set(ylabel="Expected gap", ylim=(0, None))
    save(figure, "study-logistic")


if __name__ == "__main__":
    main()
