"""Every rung from I(W;S)/n down to the measured gap, against n, for three models on the digits.

python -m tasks.studies.ladder
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from sklearn.datasets import load_digits
from torch import nn

import mitrain
from mitrain.learners import TorchSGD
from tasks.output import BLACK, BLUE, GREEN, PINK, VERMILION, log_x, panels, print_table, save
from tasks.studies.fashion import from_one_start

SIZES = (100, 300, 800)
MODELS: dict[str, Callable[[], nn.Module]] = {
    "Linear": lambda: nn.Linear(64, 10),
    "Perceptron": lambda: nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)),
    "CNN": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10)
    ),
}
RUNGS = {
    "xu_raginsky_smoothed": ("I(W';S)/n", VERMILION),
    "individual_sample_smoothed": ("I(W';Zi)", PINK),
    "e_cmi_root": ("e-CMI", "#E69F00"),
    "individual_sample_evaluated": ("I(W;Zi), evaluated", BLUE),
    "e_cmi_mean_root": ("e-CMI, mean of roots", GREEN),
}


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    figure, axes = panels(len(MODELS))
    rows: list[list[str | float]] = []
    for (name, build), ax in zip(MODELS.items(), axes, strict=True):
        learner = TorchSGD(partial(from_one_start, build), steps=200, batch_size=32, lr=0.3)
        sizes = {"n_supersamples": 2, "n_masks": 20, "n_resamples": 120}
        reports = [mitrain.audit(learner, (pixels / 16, digits), n=n, n_jobs=1, **sizes) for n in SIZES]  # type: ignore[arg-type]
        curves = {key: [report.bounds[key].value for report in reports] for key in RUNGS}
        risks = [report.designs["resample"] for report in reports]
        for key, (label, colour) in RUNGS.items():
            values = [value if math.isfinite(value) else math.nan for value in curves[key]]
            ax.plot(SIZES, values, "o--" if "cmi" in key else "o-", color=colour, label=label, markersize=4)
        ax.plot(SIZES, [each.gap.value for each in risks], "D-", color=BLACK, label="Measured gap", markersize=4)
        log_x(ax, SIZES, "n")
        ax.set(yscale="log", ylim=(0.003, 2), title=name, ylabel="Gap, and the bound from each rung")
        for place, (n, each) in enumerate(zip(SIZES, risks, strict=True)):
            rows.append([name, n, each.test.value, *(curve[place] for curve in curves.values()), each.gap.value])
    print_table(("Model", "n", "Risk", *(label for label, _ in RUNGS.values()), "Gap"), rows)
    save(figure, "study-ladder")


if __name__ == "__main__":
    main()
