"""The CMI of globally consistent ERMs against the VC dimension of their classes.

python -m tasks.studies.vc_dimension
"""

from __future__ import annotations

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import MaxNLocator

import mitrain
from mitrain.bounds import vc_cmi
from mitrain.learners.vc import Halfspaces, Intervals, Rectangles, Stumps, Thresholds
from tasks.output import FIGURES, print_table

SMALL, LARGE = 10, 200
STYLES = {
    "Thresholds and k intervals": ("#0072B2", "o"),
    "Stumps": ("#009E73", "s"),
    "Rectangles": ("#E69F00", "D"),
    "Halfspaces": ("#CC79A7", "^"),
}
ENUMERATED = [
    [Thresholds(), *map(Intervals, range(1, 5))],
    [Stumps(features) for features in (1, 2, 3, 5, 10, 18)],
    [Rectangles(features) for features in range(1, 5)],
    [Halfspaces(features) for features in range(1, 5)],
]
# Each class with its number of masks, which must be far above e^CMI for the outputs to repeat.
SAMPLED = [
    [(Thresholds(), 2000), (Intervals(1), 5000), (Intervals(2), 50_000), (Intervals(3), 300_000)],
    [(Stumps(features), 1000) for features in (1, 2, 3, 5, 10)],
    [(Rectangles(1), 2000), (Rectangles(2), 15_000)],
    [(Halfspaces(1), 500), (Halfspaces(2), 500)],
]


def draw(axes: Any, family: str, reports: list[Any]) -> None:
    cmis = [report.information["cmi"] for report in reports]
    value, low, high = np.array([(cmi.value, cmi.low, cmi.high) for cmi in cmis]).T
    colour, marker = STYLES[family]
    dimensions = [report.setup["dimension"] for report in reports]
    axes.errorbar(dimensions, value, [value - low, high - value], color=colour, marker=marker, capsize=2, label=family)


def main() -> None:
    rows = []
    figure, (small, large) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    for family, classes, sampled in zip(STYLES, ENUMERATED, SAMPLED, strict=True):
        count = 10 if family in ("Rectangles", "Halfspaces") else 100
        options = {"n": SMALL, "noise": 0.1, "n_masks": "all", "n_supersamples": count}
        draw(small, family, [mitrain.audit_erm(kind, **options) for kind in classes])
        reports = [mitrain.audit_erm(kind, n=LARGE, n_masks=masks, n_supersamples=8) for kind, masks in sampled]
        draw(large, family, reports)
        cells = (f"{report.information['cmi'].value:.2f} (d = {report.setup['dimension']})" for report in reports)
        rows.append([family, ", ".join(cells)])
    print_table(["Class", f"CMI at n = {LARGE}, at most, for each VC dimension d"], rows)

    for axes, n, largest in ((small, SMALL, 8), (large, LARGE, 6)):
        dimensions = np.arange(1, largest + 1)
        axes.plot(dimensions, [vc_cmi(dimension=d, n=n) for d in dimensions], color="black", label="Cap")
        axes.set(xlabel="VC dimension d", ylabel="CMI (nats)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    small.axhline(SMALL * math.log(2), color="#777777", linestyle=":", label="n ln 2, the leaky ERM")
    small.set(title=f"n = {SMALL}, 10% noise: all masks", ylim=(0, 9))
    large.plot(dimensions, 2 * math.log(2) * dimensions, color="#777777", linestyle="--", label="2d ln 2")
    large.set(title=f"n = {LARGE}, no noise: sampled masks (upper)", ylim=(0, 16))
    entries = {
        name: handle for axes in (small, large) for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(FIGURES / "vc_dimension.png", dpi=110)


if __name__ == "__main__":
    main()
