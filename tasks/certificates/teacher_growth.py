"""Recover p in C(ε) ≈ ε^(−p) from fitted 4-bit teachers: python -m tasks.certificates.teacher_growth

Symbol k has probability proportional to k^(−1 − 1/p), a random point as its features and a fair coin as its label. A
network of m parameters can store the labels of about m symbols, and no more, so at best it errs on half of the
remaining mass, which is of order m^(−1/p).
"""

from __future__ import annotations

import argparse

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mitrain.certify.teachers import data_complexity, fit_growth
from tasks.output import FIGURES, print_table

DIMENSION = 8
ROWS = 2_000_000
# The faster the error falls, the sooner it drops below what the held-out rows can measure.
WIDTHS = {0.5: (1, 2, 3, 4, 6), 1.0: (2, 4, 8, 16, 32), 3.0: (2, 4, 8, 16, 32)}
COLOURS = ("#0072B2", "#D55E00", "#009E73")
TICKS = (12, 25, 50, 100, 200, 400)


def symbols(p: float, rng: np.random.Generator) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    distinct, rows = np.unique(rng.zipf(1 + 1 / p, size=ROWS), return_inverse=True)
    return rng.normal(size=(len(distinct), DIMENSION))[rows], rng.integers(2, size=len(distinct))[rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10, help="independent problems for each p")
    options, rows = parser.parse_args(), []
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    ax = figure.subplots()
    for (p, widths), colour in zip(WIDTHS.items(), COLOURS, strict=True):
        sizes, errors, singles = [], [], []
        for problem in range(options.problems):
            data = symbols(p, np.random.default_rng([int(10 * p), problem]))
            result = data_complexity(data, hidden=[(width,) for width in widths], steps=3000, seed=problem)
            for size, error in zip(result.sizes, result.test_errors, strict=True):
                if error.value > 0:
                    sizes.append(size)
                    errors.append(error.value)
            singles += [result.growth.p] if result.growth else []
        growth = fit_growth(sizes, errors)
        close = sum(abs(single.value / p - 1) <= 0.25 for single in singles)
        covered = sum(single.low <= p <= single.high for single in singles)
        unbounded = sum(np.isinf(single.high) for single in singles)
        values = [single.value for single in singles]
        counts = (f"{count} of {options.problems}" for count in (close, covered, unbounded))
        rows.append([p, growth.p, f"{min(values):.2f} to {max(values):.2f}", *counts])
        ends = [min(sizes), max(sizes)]
        ax.loglog(sizes, errors, "o", color=colour, markersize=4, alpha=0.6)
        label = f"p = {p:g}, fitted {growth.p.value:.2f}"
        ax.loglog(ends, [growth.excess_risk(size) for size in ends], color=colour, label=label)
    counted = ["Problems within 25%", "Intervals that hold p", "Intervals with no upper end"]
    print_table(["True p", "Fitted to all problems", "Fitted to one problem", *counted], rows)
    ax.set_xticks(TICKS, map(str, TICKS))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="teacher size m (4-bit parameters)", ylabel="held-out error")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    figure.savefig(FIGURES / "teacher-growth.png", dpi=110)


if __name__ == "__main__":
    main()
