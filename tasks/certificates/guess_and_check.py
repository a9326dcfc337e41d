"""Guess and check as the student widens, beside its bounds: python -m tasks.certificates.guess_and_check

The inputs are uniform on a finite grid, so every risk is exact.
"""

from __future__ import annotations

import argparse
import itertools

import numpy as np
from matplotlib.figure import Figure

from mitrain.bounds import teacher_bound
from mitrain.certify.teachers import QuantizedNetwork, QuantizedPrior, guess_and_check
from tasks.output import FIGURES, print_table

N, DELTA = 60, 0.05
WIDTHS = (2, 4, 8, 16, 32)
# relu(x₁ + x₂) + relu(x₁ − x₂) > 1, a region with two corners that no linear model gives.
TEACHER = QuantizedNetwork(QuantizedPrior(inputs=2, hidden=(2,)), np.array([1, 1, 1, -1, 0, 0, 1, 1, 1, 1, -1, 1]))
POPULATION = np.array(list(itertools.product(np.arange(-31, 32, 2) / 16, repeat=2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20, help="training sets for each width")
    options, rows = parser.parse_args(), []
    labels, rng, table = TEACHER.predict(POPULATION), np.random.default_rng(0), []
    samples = rng.integers(len(labels), size=(options.samples, N))
    for width in WIDTHS:
        prior, risks, certified = QuantizedPrior(inputs=2, hidden=(width,)), [], []
        for seed, sample in enumerate(samples):
            data = POPULATION[sample], labels[sample]
            draw = guess_and_check(prior, data, delta=DELTA, successes=3, max_guesses=10**8, seed=seed)
            risks.append(draw.network.error((POPULATION, labels)))
            certified.append(draw.risk_bound)
        narrow = teacher_bound(prior.teacher_size(TEACHER.prior), levels=3, n=N, delta=DELTA)
        counting = teacher_bound(prior.size, levels=3, n=N, delta=DELTA)
        violations = np.sum(np.array(risks) > np.minimum(certified, narrow))
        table.append((counting, narrow, np.mean(certified), np.mean(risks)))
        values = np.mean(risks), max(risks), np.mean(certified), narrow, counting
        rows.append([width, *(f"{value:.3f}" for value in values), f"{violations} of {len(risks)}"])
    bounds = ["Mean certificate", "Teacher bound", "Bound from all parameters", "Risks above a bound"]
    print_table(["Student width", "Mean risk", "Worst risk", *bounds], rows)
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    ax = figure.subplots()
    names = ("counting all the student's parameters", "teacher bound", "certificate (mean)", "risk (mean)")
    for values, name, colour in zip(np.transpose(table), names, ("#E69F00", "#D55E00", "#0072B2", "k"), strict=True):
        ax.semilogx(WIDTHS, values, "o-", color=colour, label=name, markersize=4)
    ax.set_xticks(WIDTHS, map(str, WIDTHS))
    ax.minorticks_off()
    ax.set(xlabel="student width (the teacher's is 2)", ylabel="error", ylim=(0, 1.03))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper left")
    figure.savefig(FIGURES / "guess-and-check.png", dpi=110)


if __name__ == "__main__":
    main()
