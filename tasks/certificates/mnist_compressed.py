"""Data-free certificates for deterministic networks on MNIST and Fashion-MNIST.

python -m tasks.certificates.mnist_compressed [--only pixels fashion strokes random-labels] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mitrain.certify import compress, hold_out, load_compressed
from tasks.data.mnist import load_fashion, load_mnist
from tasks.data.pen_strokes import pretrained
from tasks.output import print_table, rounded_up

STUDIES = {
    "pixels": "MNIST, from pixels",
    "fashion": "Fashion-MNIST, from pixels",
    "strokes": "MNIST, pretrained on synthetic strokes",
    "random-labels": "MNIST, random labels",
}
COLUMNS = ["Task", "File", "Training error", "Test error", "Certificate", "Hold-out bound", "CPU s"]
# The file pays for the settings of training. This pays 64 bits more for the choice of architecture and features.
TRIED = 2**64


def small_cnn() -> nn.Module:
    layers = nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1)
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(256, 10)).to(memory_format=torch.channels_last)


def row(study: str, folder: Path) -> list[str]:
    splits = load_fashion() if study == "fashion" else load_mnist()
    start, name, make_module, options = time.process_time(), STUDIES[study], small_cnn, {}
    if study == "random-labels":
        rng = np.random.default_rng(0)
        splits = [(images, rng.integers(10, size=len(labels))) for images, labels in splits]
        options = {"steps": 200, "prices": (1.75,), "subspace": None}
    train, test = ((torch.tensor(images)[:, None] / 255, labels) for images, labels in splits)
    if study == "strokes":
        network = pretrained()
        network[:4].requires_grad_(False)
        make_module = partial(copy.deepcopy, network)
        name += f" (error {hold_out(make_module(), train).sample_risk:.4f} before tuning)"
    model = compress(make_module, train, tried=TRIED, **options)
    path = model.save(folder / f"{study}.code")
    held = hold_out(load_compressed(path, make_module), test)
    return [
        name,
        f"{path.stat().st_size} B",
        f"{model.certificate.sample_risk:.4f}",
        f"{held.sample_risk:.4f}",
        f"**{rounded_up(model.risk_bound)}**",
        rounded_up(held.risk_bound),
        f"{time.process_time() - start:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--out", type=Path, help="a folder for each model's file")
    arguments = parser.parse_args()
    folder = arguments.out or Path(tempfile.mkdtemp())
    folder.mkdir(parents=True, exist_ok=True)
    print_table(COLUMNS, (row(study, folder) for study in arguments.only))


if __name__ == "__main__":
    main()
