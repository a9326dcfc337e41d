"""How the spectral and the data-dependent complexity measure grow with depth, from 2 to 16 layers.

ReLU networks of width 64 are trained on 1,000 MNIST digits to the same training loss, from three seeds each.
"""

from __future__ import annotations

import copy

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import stats

from mitrain.margins import measure
from tasks.data.mnist import load_mnist
from tasks.margins.networks import BLUE, GREEN, GREY, ORANGE, fit, mlp, shrunk, subset
from tasks.output import FIGURES, print_table

DEPTHS, SEEDS = np.arange(2, 17, 2), 3
MEASURES = {"full spectral": GREY, "spectral": ORANGE, "data-dependent": BLUE, "all-layer": GREEN}


def main() -> None:
    train, _ = shrunk(load_mnist())
    values = np.empty((len(MEASURES), len(DEPTHS), SEEDS))
    worst_loss = 0.0
    for row, depth in enumerate(DEPTHS):
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            sample, model = subset(train, 1000, seed), mlp(int(depth), 64)
            start = copy.deepcopy(model)
            worst_loss = max(worst_loss, fit(model, sample))
            result = measure(model, *sample, radius=0, reference=start)
            values[:, row, seed] = (
                result.full_spectral_measure,
                result.spectral_measure,
                result.leading_term,
                result.all_layer_measure,
            )

    figure, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    depths, rows, shown = np.repeat(DEPTHS, SEEDS), [], np.isin(DEPTHS, (2, 4, 8, 12, 16))
    for (name, colour), series in zip(MEASURES.items(), values, strict=True):
        exponential, power = (stats.linregress(x, np.log(series.ravel())) for x in (depths, np.log(depths)))
        if exponential.rvalue > power.rvalue:
            growth = f"exponential, ×{np.exp(exponential.slope):.1f} a layer"
        else:
            growth = f"power, depth^{power.slope:.1f}"
        rows.append([name, *stats.gmean(series, axis=1)[shown], growth])
        ax.plot(DEPTHS, stats.gmean(series, axis=1), color=colour, label=name)
        ax.plot(depths, series.ravel(), ".", color=colour, alpha=0.6)
    print_table(["Measure", *(f"Depth {depth}" for depth in DEPTHS[shown]), "Better fit"], rows)
    print(f"\nThe largest training loss is {worst_loss:.3f}.")
    ax.set(xlabel="depth (weight layers)", ylabel="complexity measure", yscale="log", xticks=DEPTHS)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(FIGURES / "margin_depth.png", dpi=110)


if __name__ == "__main__":
    main()
