"""Which complexity measure ranks networks by their test error? Kendall's τ over 48 networks.

ReLU networks of four depths and three widths are trained to the same training loss on 1,000 MNIST digits, of which
none to three tenths get a random label. Test labels are clean. Label noise alone explains most of the ranking, so τ
is also taken within each noise level, where only the architecture varies, and within each depth.
"""

from __future__ import annotations

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import LogLocator
from numpy.typing import NDArray
from scipy import stats

from mitrain.margins import measure
from tasks.data.mnist import load_mnist
from tasks.margins.networks import BLUE, GREEN, GREY, ORANGE, Examples, error, fit, mlp, shrunk, subset
from tasks.output import FIGURES, print_table

DEPTHS, WIDTHS, NOISES = (2, 3, 5, 8), (64, 96, 160), (0.0, 0.1, 0.2, 0.3)
PLOTTED = ("spectral", "data-dependent", "all-layer")
# Small enough that networks which memorize noise keep a positive robust margin.
RADIUS = 0.005


def network_row(sample: Examples, test: Examples, depth: int, width: int, noise: float) -> dict[str, float | None]:
    images, labels = sample
    labels = torch.randint(10, labels.shape).where(torch.arange(len(labels)) < noise * len(labels), labels)
    model = mlp(depth, width)
    loss = fit(model, (images, labels), target_loss=0.05, epochs=1000)
    result = measure(model, images, labels, radius=RADIUS)
    return {
        "depth": depth,
        "width": width,
        "noise": noise,
        "loss": loss,
        "test error": error(model, test),
        "spectral": result.spectral_measure,
        "data-dependent": result.leading_term,
        "all-layer": result.all_layer_measure,
        "robust all-layer": result.robust_all_layer_measure,
        "1 / margin": 1 / result.gamma,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
    }


def tau(values: NDArray[np.float64], errors: NDArray[np.float64]) -> float:
    return float(stats.kendalltau(values, errors).statistic)


def draw(table: pd.DataFrame) -> None:
    figure, axes = plt.subplots(1, len(PLOTTED), figsize=(9, 3.1), sharey=True, layout="constrained")
    for ax, name in zip(axes, PLOTTED, strict=True):
        for noise, colour, marker in zip(NOISES, (GREY, BLUE, GREEN, ORANGE), "os^D", strict=True):
            group = table[table["noise"] == noise]
            ax.plot(group[name], 100 * group["test error"], marker, color=colour, ms=4, label=f"{noise:.0%}")
        ax.set(xscale="log", xlabel=f"{name} measure", title=f"τ = {tau(table[name], table['test error']):.2f}")
        ax.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("test error (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), title="label noise", frameon=False, loc="outside right center")
    figure.savefig(FIGURES / "margin_ranking.png", dpi=110)


def main() -> None:
    train, test = shrunk(load_mnist())
    sample, rows = subset(train, 1000, seed=0), []
    for seed, design in enumerate(itertools.product(DEPTHS, WIDTHS, NOISES)):
        torch.manual_seed(seed)
        rows.append(network_row(sample, test, *design))
    table = pd.DataFrame(rows)
    draw(table)
    ranks = []
    for name in table.columns.drop(["depth", "width", "noise", "loss", "test error"]):
        pair = table[name].to_numpy(), table["test error"].to_numpy()
        low, high = stats.bootstrap(
            pair, tau, paired=True, n_resamples=2000, method="percentile", random_state=0
        ).confidence_interval
        by_noise, by_depth = (
            np.mean([tau(group[name], group["test error"]) for _, group in table.groupby(held)])
            for held in ("noise", "depth")
        )
        ranks.append([name, f"{tau(*pair):.2f} [{low:.2f}, {high:.2f}]", f"{by_noise:.2f}", f"{by_depth:.2f}"])
    print_table(["Measure", "All networks", "Mean within a noise level", "Mean within a depth"], ranks)
    print(f"\nThe largest training loss is {table['loss'].max():.3f}.")


if __name__ == "__main__":
    main()
