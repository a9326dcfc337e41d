"""PAC-Bayes certificates on MNIST: data-free priors, learnt priors and random labels.

python -m tasks.certificates.mnist_pac_bayes [--only data-free learnt random-labels] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mitrain.certify import GaussianPosterior, LearntPrior, pac_bayes
from tasks.data.mnist import load_mnist
from tasks.data.scattering import scatter
from tasks.output import print_table, rounded_up

DELTA = 0.035
# Covers choosing the best of the cases below, with room for repeating them.
TRIED = 20


def linear() -> nn.Module:
    return nn.Linear(2401, 10)


def small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


def deep_cnn() -> nn.Module:
    def block(*shape: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(*shape, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU())

    blocks = block(1, 16, 5, 2, 2), block(16, 32, 3, 1, 1), block(32, 48, 3, 2, 1), block(48, 48, 3)
    return nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.2), nn.Linear(1200, 10))


def train_on_warped_images(module: nn.Module, data: tuple[Tensor, Tensor], rng: np.random.Generator) -> None:
    (images, labels), steps = data, 5000
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps, pct_start=0.15)
    for batch in torch.from_numpy(rng.integers(len(images), size=(steps, 128))):
        warps = torch.eye(2, 3) + 0.08 * torch.randn(len(batch), 2, 3)
        grid = functional.affine_grid(warps, [len(batch), 1, 28, 28], align_corners=False)
        warped = functional.grid_sample(images[batch], grid, align_corners=False)
        optimizer.zero_grad()
        functional.cross_entropy(module(warped), labels[batch], label_smoothing=0.05).backward()
        optimizer.step()
        schedule.step()


@dataclass(frozen=True)
class Case:
    study: str
    features: str
    make_module: Callable[[], nn.Module]
    prior: LearntPrior | None
    steps: int
    draws: int


CASES = (
    Case("data-free", "scattering", linear, None, 4000, 2_000_000),
    Case("data-free", "pixels", small_cnn, None, 5000, 120_000),
    Case("learnt", "scattering", linear, LearntPrior(learning_rate=0.05, steps=3000), 1000, 2_000_000),
    Case("learnt", "pixels", deep_cnn, LearntPrior(train=train_on_warped_images), 300, 210_000),
    Case("random-labels", "scattering", linear, None, 2000, 240_000),
    Case("random-labels", "scattering", linear, LearntPrior(learning_rate=0.05, steps=3000), 1000, 240_000),
)


def main() -> None:
    studies = list(dict.fromkeys(case.study for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    parser.add_argument("--out", type=Path, help="a folder for each predictor and its report")
    arguments = parser.parse_args()
    splits = load_mnist()
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)

    @cache
    def features(kind: str) -> list[Tensor]:
        return [
            scatter(images) if kind == "scattering" else torch.tensor(images)[:, None] / 255 for images, _ in splits
        ]

    rows = []
    for case in (case for case in CASES if case.study in arguments.only):
        start, labels = time.process_time(), [labels for _, labels in splits]
        if case.study == "random-labels":
            rng = np.random.default_rng(0)
            labels = [rng.integers(10, size=len(each)) for each in labels]
        train, test = zip(features(case.features), labels, strict=True)
        predictor = pac_bayes(
            case.make_module,
            train,
            delta=DELTA,
            prior=case.prior or "data-free",
            posterior=GaussianPosterior(steps=case.steps),
            draws=case.draws,
            tried=TRIED,
        )
        found, model = predictor.certificate, f"{case.make_module.__name__} on {case.features}"
        rows.append(
            [
                model.replace("_", " ") + (", random labels" if case.study == "random-labels" else ""),
                found.prior,
                f"{found.kl:,.1f}",
                f"{predictor.error(test, passes=3):.4f}",
                f"**{rounded_up(found.risk_bound)}**",
                "" if found.hold_out_bound is None else rounded_up(found.hold_out_bound),
                f"{time.process_time() - start:.0f}",
            ]
        )
        for suffix in (".npz", ".html") if arguments.out else ():
            predictor.save(arguments.out / f"{case.study}-{case.features}-{found.prior}{suffix}")
    print_table(["Model", "Prior", "KL", "Test error", "Certificate", "Prior's hold-out bound", "CPU s"], rows)


if __name__ == "__main__":
    main()
