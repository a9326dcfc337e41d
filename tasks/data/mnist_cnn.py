"""The data and the network of the MNIST experiment in Harutyunyan, Raginsky, Ver Steeg and Galstyan (2021)."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tasks.data.mnist import load_mnist

# Filters, kernel, stride and padding.
CONVOLUTIONS = ((32, 4, 2, 1), (32, 4, 2, 1), (64, 3, 2, 0), (256, 3, 1, 0))


def fours_and_nines() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Standardized training images, shaped (rows, 1, 28, 28), with 1 for a nine."""
    (images, labels), _ = load_mnist()
    keep = np.isin(labels, (4, 9))
    pixels = images[keep, None].astype(np.float32)
    return (pixels - pixels.mean()) / pixels.std(), (labels[keep] == 9).astype(np.int64)


def published_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    channels = 1
    for filters, kernel, stride, padding in CONVOLUTIONS:
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.BatchNorm2d(filters), nn.ReLU()]
        channels = filters
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels, 128), nn.ReLU(), nn.Linear(128, 2))
