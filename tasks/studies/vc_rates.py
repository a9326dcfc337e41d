"""How the gap of ERM on noisy thresholds, and its bounds, fall from n = 10 to 100,000.

python -m tasks.studies.vc_rates
"""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import brentq

import mitrain
from mitrain.bounds import bernstein_expected, cmi_root, vc_cmi
from tasks.output import FIGURES, print_table

NOISE = 0.1
SIZES = np.array([10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000])
# Below this size the CMI is still rising toward its limit, which bends the curves.
FITTED_FROM = 100
BLUE, VERMILION, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#777777"


def with_cap(n: int) -> tuple[float, float]:
    """The root and fast-rate bounds with CMI = ln(2n + 1) and R = 0."""
    cap = vc_cmi(dimension=1, n=n)
    return cmi_root(cap / n), bernstein_expected(cap, n=n, bernstein=(1 / (1 - 2 * NOISE), 1))


def slope(values: Any) -> float:
    fitted = SIZES >= FITTED_FROM
    return float(np.polyfit(np.log(SIZES[fitted]), np.log(np.asarray(values)[fitted]), 1)[0])


def draw(axes: Any, label: str, numbers: list[Any], colour: str) -> None:
    value, low, high = np.array([(number.value, number.low, number.high) for number in numbers]).T
    axes.plot(SIZES, value, "o-", color=colour, markersize=3.5, label=f"{label} (slope {slope(value):.2f})")
    axes.fill_between(SIZES, low, high, color=colour, alpha=0.2, linewidth=0)


def main() -> None:
    reports = [
        mitrain.audit_erm("thresholds", n=n, noise=NOISE, n_supersamples=200 if n < 1000 else 20, seed=n)
        for n in SIZES.tolist()
    ]
    figure, (measured, capped) = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
    gaps = [report.designs["supersample"].gap for report in reports]
    curves = {
        "Fast rate": [report.bounds["bernstein_expected"] for report in reports],
        "CMI root": [report.bounds["cmi_root"] for report in reports],
        "e-CMI root": [report.bounds["e_cmi_root"] for report in reports],
        "Measured gap": gaps,
    }
    for (label, numbers), colour in zip(curves.items(), (VERMILION, BLUE, GREEN, "black"), strict=True):
        draw(measured, label, numbers, colour)
    table = {label: [number.value for number in numbers] for label, numbers in curves.items()}
    table["`bernstein_probable`"] = [report.bounds["bernstein_probable"].value for report in reports]
    print_table(
        ["n", *(f"{n:,}" for n in SIZES[::2]), "Slope"],
        ([label, *values[::2], f"{slope(values):.2f}"] for label, values in table.items()),
    )

    root, fast = np.array([with_cap(n) for n in SIZES.tolist()]).T
    for label, values, colour in (("Fast rate", fast, VERMILION), ("CMI root", root, BLUE)):
        capped.plot(SIZES, values, color=colour, label=f"{label} (slope {slope(values):.2f})")
    capped.plot(SIZES, [gap.value for gap in gaps], "o-", color="black", markersize=3.5, label="Measured gap")
    crossing = round(brentq(lambda n: np.subtract(*with_cap(round(n))), SIZES[0], SIZES[-1]))
    print(f"\nWith the cap in place of the measured CMI, the fast rate is the tighter from n = {crossing:,} on.")
    point, arrow = (crossing, with_cap(crossing)[0]), {"arrowstyle": "->", "color": GREY}
    capped.annotate(f"cross at n = {crossing:,}", point, xytext=(-5, 32), textcoords="offset points", arrowprops=arrow)

    for axes, title in ((measured, "With the measured CMI"), (capped, "With the cap ln(2n + 1)")):
        axes.axhline(1, color=GREY, linestyle=":", linewidth=1)
        axes.set(xscale="log", yscale="log", xlabel="training examples n", title=title)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower left")
    measured.set_ylabel("expected gap")
    figure.suptitle(f"ERM on thresholds with {NOISE:.0%} label noise; slopes are fitted from n = {FITTED_FROM}")
    figure.savefig(FIGURES / "vc_rates.png", dpi=110)


if __name__ == "__main__":
    main()
