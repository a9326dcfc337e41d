"""The networks, data and training loop that the margin studies share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional

from tasks.data.mnist import Split, load_fashion

Examples = tuple[Tensor, Tensor]
Objective = Callable[[nn.Module, Tensor, Tensor], Tensor]

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#666666"


def shrunk(splits: tuple[Split, Split]) -> tuple[Examples, Examples]:
    """The training and test sets, averaged down to 14 × 14 pixels in [0, 1]."""
    train, test = (
        (functional.avg_pool2d(torch.tensor(images)[:, None] / 255, 2), torch.tensor(labels))
        for images, labels in splits
    )
    return train, test


def small_fashion(description: str | None) -> tuple[Examples, Examples]:
    """Fashion-MNIST, shrunk, for a script whose only option is --help."""
    argparse.ArgumentParser(description=description).parse_args()
    return shrunk(load_fashion())


def subset(examples: Examples, size: int, seed: int) -> Examples:
    rows = torch.randperm(len(examples[1]), generator=torch.Generator().manual_seed(seed))[:size]
    return examples[0][rows], examples[1][rows]


def mlp(depth: int, width: int, *, inputs: int = 196, norm: Callable[[int], nn.Module] | None = None) -> nn.Sequential:
    """`depth` weight layers with ReLUs between them, under He's initialization."""
    parts: list[nn.Module] = [nn.Flatten()]
    for fan_in in [inputs] + [width] * (depth - 2):
        dense = nn.Linear(fan_in, width)
        nn.init.kaiming_normal_(dense.weight, nonlinearity="relu")
        nn.init.zeros_(dense.bias)
        parts += [dense, *([norm(width)] if norm else []), nn.ReLU()]
    return nn.Sequential(*parts, nn.Linear(width, 10))


def cnn(width: int, norm: Callable[[int], nn.Module] | None) -> nn.Sequential:
    """Three 3 × 3 convolutions, the first and last of stride 2, and a dense head, for 14 × 14 images."""
    parts: list[nn.Module] = []
    for fan_in, fan_out, stride in [(1, width, 2), (width, width, 1), (width, 2 * width, 2)]:
        parts += [nn.Conv2d(fan_in, fan_out, 3, stride, 1), *([norm(fan_out)] if norm else []), nn.ReLU()]
    return nn.Sequential(*parts, nn.Flatten(), nn.Linear(32 * width, 10))


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def resnet(norm: Callable[[int], nn.Module]) -> nn.Sequential:
    """Six 3 × 3 convolutions, four of them in two pre-activation residual blocks, for 14 × 14 images."""
    parts: list[nn.Module] = []
    for fan_in, width in [(1, 16), (16, 32)]:
        branch = [part for _ in range(2) for part in (norm(width), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1))]
        parts += [nn.Conv2d(fan_in, width, 3, 2, 1), Residual(*branch)]
    return nn.Sequential(*parts, norm(32), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))


def layer_norm(channels: int) -> nn.Module:
    """LayerNorm over all of a feature map, with a gain and a bias per channel."""
    return nn.GroupNorm(1, channels)


def plain(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs), labels)


def fit(model: nn.Module, train: Examples, *, target_loss: float = 0.01, epochs: int = 400) -> float:
    """Adam until the training loss falls to the target, so that networks are compared at a like fit. Returns it."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    loss = math.inf
    for _ in range(epochs):
        for rows in torch.randperm(len(train[1])).split(100):
            optimizer.zero_grad()
            plain(model, train[0][rows], train[1][rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = float(plain(model, *train))
        if loss <= target_loss:
            break
    return loss


@torch.no_grad()
def error(model: nn.Module, examples: Examples) -> float:
    model.eval()
    predictions = torch.cat([model(batch).argmax(dim=1) for batch in examples[0].split(500)])
    return float((predictions != examples[1]).double().mean())


def mean_and_interval(values: NDArray[np.float64]) -> str:
    """With the half width of Student's 95% interval."""
    return f"{values.mean():.2f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.2f}"
