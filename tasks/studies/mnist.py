"""MNIST 4 v 9 with the CNN of Harutyunyan et al. (2021): their plug-in f-CMI bound, and mitrain's estimates beside it.

    python -m tasks.studies.mnist                                # n = 75 alone, which a CPU can do
    python -m tasks.studies.mnist --device cuda --sizes 75 250 1000 --reference --store mnist-runs

With --reference, 300 masks on one supersample at n = 75 judge the ten sets of 30 masks that they contain.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes

import mitrain
from mitrain.learners import TorchSGD
from tasks.data.mnist_cnn import fours_and_nines, published_cnn
from tasks.output import BLACK, BLUE, VERMILION, log_x, panels, points, print_table, save

# The gap and the plug-in bound in the paper, from 5 supersamples of 30 masks.
PUBLISHED = {75: (0.0892, 0.2427), 250: (0.0363, 0.1073), 1000: (0.0155, 0.0467), 4000: (0.0081, 0.0257)}
MASKS, REFERENCE_MASKS = 30, 300
ESTIMATORS = ("plug-in", "corrected")
MEAN_OF_ROOTS = "f_cmi_mean_root"


def train(options: argparse.Namespace, n: int, supersamples: int, masks: int) -> mitrain.Runs:
    store = options.store and Path(options.store) / f"n{n}-masks{masks}"
    if options.no_training:
        return mitrain.load(store).runs
    learner = TorchSGD(
        published_cnn,
        epochs=options.epochs,
        batch_size=128,
        optimizer=torch.optim.Adam,
        lr=0.001,
        device=options.device,
        memory_budget=options.gigabytes * 1e9,
    )
    data = fours_and_nines()
    return mitrain.rerun(learner, data, n=n, n_supersamples=supersamples, n_masks=masks, n_resamples=0, store=store)


def in_sets(runs: mitrain.Runs) -> list[mitrain.Runs]:
    whole = runs.supersample
    assert whole is not None and whole.predictions is not None
    parts = (
        replace(whole, masks=whole.masks[:, own], losses=whole.losses[:, own], predictions=whole.predictions[:, own])
        for own in np.arange(REFERENCE_MASKS).reshape(-1, MASKS)
    )
    return [replace(runs, designs={"supersample": part}) for part in parts]


def compare_with_the_paper(ax: Axes, sizes: list[int], recorded: list[mitrain.Runs]) -> None:
    plug_in, ours = ([mitrain.analyze(runs, estimator=name) for runs in recorded] for name in ESTIMATORS)
    gaps, theirs = [r.designs["supersample"].gap for r in ours], [r.bounds[MEAN_OF_ROOTS].value for r in plug_in]
    published_gaps, published_bounds = zip(*(PUBLISHED[n] for n in sizes), strict=True)
    print_table(
        ("n", "Published gap", "Gap", "Off by", "Published bound", "Plug-in bound", "Off by"),
        (
            (n, their_gap, gap, off_by(gap.value, their_gap), their_bound, bound, off_by(bound, their_bound))
            for n, their_gap, gap, their_bound, bound in zip(
                sizes, published_gaps, gaps, published_bounds, theirs, strict=True
            )
        ),
    )
    keys = MEAN_OF_ROOTS, "f_cmi_root", "ld_mi_root"
    print_table(
        ("n", "Plug-in f-CMI", "Corrected f-CMI", "Mean of roots", "Root of the mean", "ld-MI bound"),
        (
            (n, old.information["f_cmi"].value, new.information["f_cmi"], *(new.bounds[key] for key in keys))
            for n, old, new in zip(sizes, plug_in, ours, strict=True)
        ),
    )
    ax.plot(sizes, published_bounds, "x", color=VERMILION, markersize=9, label="Published bound")
    ax.plot(sizes, published_gaps, "x", color=BLACK, markersize=9, label="Published gap")
    beside = [1.07 * n for n in sizes]
    points(ax, beside, [report.bounds[MEAN_OF_ROOTS] for report in ours], "Corrected bound", BLUE)
    points(ax, sizes, [mitrain.Estimate(x, x, x, "estimate") for x in theirs], "Plug-in bound", VERMILION)
    points(ax, sizes, gaps, "Measured gap", BLACK, "D-")
    log_x(ax, sizes, "n")
    ax.set(ylabel="Expected gap", ylim=(0, None))


def compare_with_the_reference(ax: Axes, reference: mitrain.Runs) -> None:
    """Errors are measured from the corrected estimate on all the masks."""
    reports = {
        name: [mitrain.analyze(runs, estimator=name) for runs in (reference, *in_sets(reference))]
        for name in ESTIMATORS
    }
    information = {name: [report.information["f_cmi"] for report in own] for name, own in reports.items()}
    bounds = {name: [report.bounds[MEAN_OF_ROOTS] for report in own] for name, own in reports.items()}
    rows = []
    for quantity, found in (("f-CMI", information), ("Mean of roots", bounds)):
        target = found["corrected"][0].value
        for name, (whole, *sets) in found.items():
            values = [one.value for one in sets]
            mean, covered = float(np.mean(values)), sum(one.low <= target <= one.high for one in sets)
            spread = f"{off_by(min(values), target)} to {off_by(max(values), target)}"
            rows.append((quantity, name, whole, mean, off_by(mean, target), spread, f"{covered} of {len(sets)}"))
    print_table(
        ("Quantity", "Estimator", "300 masks", "30 masks, mean", "Off by", "Single sets", "Intervals that cover"), rows
    )
    places = np.arange(1, REFERENCE_MASKS // MASKS + 1)
    for (name, (whole, *sets)), colour in zip(bounds.items(), (VERMILION, BLUE), strict=True):
        ax.axhline(whole.value, color=colour, linewidth=1.3, label=f"{name.capitalize()}, 300 masks")
        ax.plot(places, [one.value for one in sets], "o", color=colour, ms=4.5, label=f"{name.capitalize()}, 30 masks")
    ax.set(xlabel="Set of 30 masks, one supersample, n = 75", ylabel="f-CMI bound", ylim=(0, 0.3), xticks=places)


def off_by(value: float, target: float) -> str:
    return f"{value / target - 1:+.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", choices=PUBLISHED, default=[75])
    parser.add_argument("--reference", action="store_true", help="train the reference too, and redraw the chart")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gigabytes", type=float, default=8, help="the memory budget on the device")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--store", help="a folder that keeps the runs")
    parser.add_argument("--no-training", action="store_true", help="only analyse a finished store")
    options = parser.parse_args()
    if options.no_training and not options.store:
        parser.error("--no-training needs --store.")
    recorded = [train(options, n, 5, MASKS) for n in options.sizes]
    figure, (left, right) = panels(2)
    compare_with_the_paper(left, options.sizes, recorded)
    if options.reference:
        compare_with_the_reference(right, train(options, 75, 1, REFERENCE_MASKS))
        save(figure, "study-mnist")


if __name__ == "__main__":
    main()
