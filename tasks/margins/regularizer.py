"""Do the Jacobian penalty and all-layer margin training lower test error, and by more than weight decay does?

The two settings in which Wei and Ma (2019) gained most, for a small residual network on 1,000 Fashion-MNIST images.
The baseline has their weight decay. Every method trains four candidates on one tuning sample, and keeps the one with
the fewest validation errors. That one is trained on fresh samples, which all methods share, and only those runs meet
the test set.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mitrain.margins import AllLayerMarginLoss, JacobianLoss
from tasks.margins.networks import (
    Examples,
    Objective,
    error,
    layer_norm,
    mean_and_interval,
    plain,
    resnet,
    small_fashion,
    subset,
)
from tasks.output import print_table

SIZE, VALIDATION, EPOCHS, BATCH, SEEDS, RATE = 1000, 5000, 30, 50, 5, 0.1


@dataclass(frozen=True)
class Setting:
    norm: Callable[[int], nn.Module]
    augment: bool


@dataclass(frozen=True)
class Candidate:
    objective: Objective = plain
    decay: float = 5e-4

    def __str__(self) -> str:
        knobs = {key: value for key, value in vars(self.objective).items() if isinstance(value, float)}
        return ", ".join(f"{key} {value:g}" for key, value in ({"weight decay": self.decay} | knobs).items())


SETTINGS = {
    "BatchNorm, no augmentation": Setting(nn.BatchNorm2d, augment=False),
    "LayerNorm, random shifts": Setting(layer_norm, augment=True),
}
METHODS = {
    "baseline": [Candidate()],
    "tuned weight decay": [Candidate(decay=decay) for decay in (0.002, 0.005, 0.012, 0.03)],
    "Jacobian penalty": [Candidate(JacobianLoss(strength=strength)) for strength in (0.001, 0.005, 0.02, 0.1)],
    "all-layer margin": [Candidate(AllLayerMarginLoss(margin=margin)) for margin in (0.004, 0.01, 0.025, 0.06)],
}
RIVALS = "baseline", "tuned weight decay"


def shifted(images: Tensor) -> Tensor:
    """Each image moved by up to one pixel along each axis."""
    windows = functional.pad(images, (1, 1, 1, 1)).unfold(2, 14, 1).unfold(3, 14, 1)
    down, right = torch.randint(3, (2, len(images)))
    return windows[torch.arange(len(images)), :, down, right]


def trained(setting: Setting, candidate: Candidate, sample: Examples, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = resnet(setting.norm)
    optimizer = torch.optim.SGD(model.parameters(), RATE, 0.9, weight_decay=candidate.decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, total_steps=EPOCHS * SIZE // BATCH, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(EPOCHS):
        images = shifted(sample[0]) if setting.augment else sample[0]
        for rows in torch.randperm(SIZE).split(BATCH):
            optimizer.zero_grad()
            candidate.objective(model, images[rows], sample[1][rows]).backward()
            optimizer.step()
            schedule.step()
    return model


def main() -> None:
    train, test = small_fashion(__doc__)
    images, labels = subset(train, len(train[1]), seed=0)
    validation = images[:VALIDATION], labels[:VALIDATION]
    tuning, *samples = zip(images[VALIDATION:].split(SIZE), labels[VALIDATION:].split(SIZE), strict=True)
    for name, setting in SETTINGS.items():
        rows, errors = [], {}
        for method, grid in METHODS.items():
            scores = [error(trained(setting, candidate, tuning, seed=0), validation) for candidate in grid]
            best = grid[int(np.argmin(scores))]
            models = (trained(setting, best, samples[seed], seed + 1) for seed in range(SEEDS))
            own = np.array([100 * error(model, test) for model in models])
            gains = [mean_and_interval(errors[rival] - own) if rival in errors else "" for rival in RIVALS]
            errors[method] = own
            rows.append([method, str(best), mean_and_interval(own), *gains])
        print_table([name, "Chosen", "Test error, %", *(f"Gain over {rival}" for rival in RIVALS)], rows)


if __name__ == "__main__":
    main()
