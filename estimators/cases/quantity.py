"""The interval of a user's `Quantity`, in each design, on fresh draws and on a table, against closed forms."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from grading import Case, Problem

import mitrain
from mitrain.analysis.quantity import measure_quantities
from mitrain.data.losses import LossFacts
from mitrain.designs.leave_out import LeaveOutRuns
from mitrain.designs.resample import ResampleRuns
from mitrain.designs.supersample import SupersampleRuns
from mitrain.findings import Findings
from mitrain.runs.runs import Setup

ROWS = 200
SIZES = {"supersample": 100, "resample": 50, "leave_out": 180}


def _record(design: str, table: bool, rng: np.random.Generator):
    """The learner is the mean of standard normal draws, at squared loss."""
    n, z = SIZES[design], rng.normal(size=ROWS if table else 20_000)
    if design == "leave_out":
        masks = np.concatenate([rng.permutation(ROWS) % 10 != np.arange(10)[:, None] for _ in range(4)])
        return LeaveOutRuns(n=n, masks=masks.astype(np.uint8), losses=(z - (masks @ z / n)[:, None]) ** 2)
    if design == "supersample":
        rows = np.array([rng.choice(len(z), (n, 2), replace=False) for _ in range(5)])
        masks, pairs = rng.integers(2, size=(5, 10, n), dtype=np.uint8), z[rows][:, None]
        means = np.where(masks, pairs[..., 1], pairs[..., 0]).mean(axis=2)
        return SupersampleRuns(n=n, masks=masks, losses=(pairs - means[..., None, None]) ** 2, rows=rows)
    rows = rng.integers(len(z), size=(100, n))
    samples = z[rows] if table else rng.normal(size=(100, n))
    means = samples.mean(axis=1, keepdims=True)
    losses = ((z if table else rng.normal(size=(100, n))) - means) ** 2
    arrays = {"weights": means, "test_losses": losses, "rows": rows if table else None}
    return ResampleRuns(n=n, train=samples.var(axis=1), test=losses.mean(axis=1), **arrays)


def _held_out(runs) -> np.ndarray:
    return (
        runs.test
        if isinstance(runs, ResampleRuns)
        else runs.losses[~runs.memberships().member.reshape(runs.losses.shape)]
    )


# Each measure, the designs that have it, and its truth at n. A held-out loss is (1 + 1/n) times a chi-square.
MEASURES = {
    "log of the test loss": (lambda r: np.log(_held_out(r).mean()), SIZES, lambda n: math.log(1 + 1 / n)),
    "median held-out loss": (
        lambda r: np.median(_held_out(r)),
        ("supersample", "leave_out"),
        lambda n: 0.454936 * (1 + 1 / n),
    ),
    "share of losses above 4": (
        lambda r: _held_out(r) > 4,
        ("supersample", "leave_out"),
        lambda n: math.erfc(math.sqrt(2 / (1 + 1 / n))),
    ),
    "log of W's variance": (lambda r: np.log(r.weights.var()), ("resample",), lambda n: -math.log(n)),
    "mean of W": (lambda r: r.weights.mean(), ("resample",), lambda n: 0.0),
    # Half of this one's variance is a sum over examples. It was written once the interval was fixed.
    "mean of W + 5W²": (lambda r: np.mean(r.weights + 5 * r.weights**2), ("resample",), lambda n: 5 / n),
}


def _draw(design: str, table: bool, truth: float, rng: np.random.Generator) -> Problem:
    setup = Setup.elsewhere(data="", n=SIZES[design], loss=LossFacts(name="loss"), notes=())
    return (mitrain.Runs(setup=setup, designs={design: _record(design, table, rng)}), ROWS if table else None), truth


def _estimate(quantity: mitrain.Quantity, runs: mitrain.Runs, size: int | None) -> mitrain.Estimate:
    findings = Findings(confidence=0.95, table_size=size)
    measure_quantities(runs, findings, [quantity])
    return findings.information["own"]


def cases() -> list[Case]:
    return [
        Case(
            name=f"{name}, {design}, {f'table of {ROWS}' if table else 'fresh draws'}",
            draw=partial(_draw, design, table, truth(SIZES[design])),
            estimator=partial(_estimate, mitrain.Quantity("own", measure, design)),
            nats=False,
            quick=name == "share of losses above 4" and table,
        )
        for name, (measure, designs, truth) in MEASURES.items()
        for design in designs
        for table in (True, False)
        if table or design != "leave_out"
    ]
