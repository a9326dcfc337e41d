"""Does training for the robust all-layer margin beat adversarial training alone?

An MLP on 1,000 Fashion-MNIST images, against an l∞ adversary. `margin` is chosen on a tuning sample and validation
images, and adversarial training gets as many candidates of weight decay. The winners are retrained on fresh samples.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from mitrain.margins import RobustMarginLoss, measure
from tasks.margins.networks import Examples, Objective, error, mean_and_interval, mlp, plain, small_fashion, subset
from tasks.output import print_table

SIZE, VALIDATION, EPOCHS, BATCH, SEEDS, RADIUS, ATTACK_STEPS = 1000, 3000, 40, 100, 5, 0.03, 20


def robust(margin: float) -> Objective:
    return RobustMarginLoss(radius=RADIUS, norm="linf", clip=(0, 1), steps=3, margin=margin)


METHODS = {
    "plain": [(plain, 5e-4)],
    "adversarial": [(robust(0), decay) for decay in (5e-4, 2e-3, 5e-3)],
    "robust margin": [(robust(margin), 5e-4) for margin in (0.01, 0.025, 0.06)],
}


def trained(objective: Objective, decay: float, sample: Examples, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = mlp(3, 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=EPOCHS * SIZE // BATCH, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(EPOCHS):
        for rows in torch.randperm(SIZE).split(BATCH):
            optimizer.zero_grad()
            objective(model, sample[0][rows], sample[1][rows]).backward()
            optimizer.step()
            schedule.step()
    return model


def attacked_error(model: nn.Module, examples: Examples) -> float:
    """Projected gradient ascent from a random start, written apart from the objective that it judges."""
    images, labels = examples
    low, high = (images - RADIUS).clamp_min(0), (images + RADIUS).clamp_max(1)
    current = torch.lerp(low, high, torch.rand_like(images))
    for _ in range(ATTACK_STEPS):
        (slope,) = torch.autograd.grad(plain(model, current.requires_grad_(), labels), current)
        current = (current.detach() + RADIUS / 4 * slope.sign()).clamp(low, high)
    return error(model, (current, labels))


def main() -> None:
    train, test = small_fashion(__doc__)
    images, labels = subset(train, len(train[1]), seed=0)
    validation = images[:VALIDATION], labels[:VALIDATION]
    tuning, *samples = zip(images[VALIDATION:].split(SIZE), labels[VALIDATION:].split(SIZE), strict=True)
    attacked, table = {}, []
    for method, grid in METHODS.items():
        scores = [attacked_error(trained(*candidate, tuning, seed=0), validation) for candidate in grid]
        rows = []
        for seed, sample in enumerate(samples[:SEEDS]):
            model = trained(*grid[int(np.argmin(scores))], sample, seed + 1)
            margins = measure(model, *sample, radius=RADIUS, norm="linf").robust_all_layer_margin
            rows.append((100 * error(model, test), 100 * attacked_error(model, test), np.median(margins)))
        clean, attacked[method], margin = np.array(rows).T
        table.append([method, mean_and_interval(clean), mean_and_interval(attacked[method]), f"{margin.mean():.3f}"])
    print_table(["Training", "Test error, %", "Under attack, %", "Median robust margin"], table)
    excess = mean_and_interval(attacked["robust margin"] - attacked["adversarial"])
    print(f"\nUnder attack, the robust margin's error minus that of adversarial training is {excess} points.")


if __name__ == "__main__":
    main()
