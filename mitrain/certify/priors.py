"""Priors that depend on data: learnt on rows that the bound leaves out, or chosen with pure differential privacy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from numbers import Real

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mitrain.arguments import positive, whole
from mitrain.certify.backbone import frozen_split
from mitrain.certify.examples import Examples
from mitrain.certify.network import ROWS_AT_ONCE, WEIGHTS_AT_ONCE, Network, as_logits
from mitrain.errors import InputError, RunError
from mitrain.estimate import Floats
from mitrain.learners.networks.frozen import PROBED_ROWS
from mitrain.tasks.tensors import call


def check_schedule(steps: int, batch_size: int, learning_rate: float) -> None:
    whole("steps", steps)
    whole("batch_size", batch_size)
    positive(learning_rate=learning_rate)


@dataclass(frozen=True, kw_only=True)
class LearntPrior:
    """Centre the prior on the module trained on a random `fraction` of the rows. The bound counts only the others.

    Attributes:
        steps, batch_size, learning_rate: For the default training: AdamW on the cross-entropy, with a cosine schedule.
        train: Your own training instead, as `train(module, (X, y), rng)`, which changes the module in place. It gets
            the prior's rows as tensors on the module's device, and must read no others. It may augment them.
    """

    fraction: float = 0.5
    steps: int = 2000
    batch_size: int = 128
    learning_rate: float = 0.005
    train: Callable[[nn.Module, tuple[Tensor, Tensor], np.random.Generator], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.fraction, Real) or not 0 < self.fraction < 1:
            raise InputError(f"fraction is {self.fraction!r}, but it must lie strictly between 0 and 1, such as 0.5.")
        check_schedule(self.steps, self.batch_size, self.learning_rate)
        if self.train is not None and not callable(self.train):
            raise InputError(f"train is {self.train!r}, but it must be a function train(module, (X, y), rng).")

    def _split(self, examples: Examples, rng: np.random.Generator) -> tuple[Examples, Examples]:
        """The prior's rows and the counted ones. Stratifying would make each part depend on the other's labels."""
        size, order = round(self.fraction * len(examples)), rng.permutation(len(examples))
        if not 0 < size < len(examples):
            raise InputError(
                f"A fraction of {self.fraction} of {len(examples)} rows gives the prior {size} and the bound "
                f"{len(examples) - size}. Each needs some: change fraction."
            )
        own, counted = (examples.subset(torch.from_numpy(np.sort(part))) for part in np.split(order, [size]))
        return own, counted

    def _fit(self, network: Network, examples: Examples, rng: np.random.Generator) -> None:
        module = network.module.train()
        if self.train is None:
            self._descend(network, examples)
        else:
            rows, labels = next(examples.blocks(len(examples), network.device))
            before = network.weights()
            self.train(module, (network.inputs(rows), labels), rng)
            if network.weights().to(before.device).equal(before):
                raise InputError("train left the module's weights as they were. It must train that module in place.")
        if not network.weights().isfinite().all():
            raise RunError("Training the prior diverged: its weights are not finite. Lower the learning rate.")

    def _descend(self, network: Network, examples: Examples) -> None:
        split = frozen_split(network.module, network.inputs(examples.table[examples.index[:PROBED_ROWS]]))
        module = split.head(network.module) if split else network.module
        optimizer = torch.optim.AdamW(module.parameters(), lr=self.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        for rows, labels in islice(examples.batches(self.batch_size, network.device), self.steps):
            optimizer.zero_grad()
            inputs = split.features(network.inputs(rows)) if split else network.inputs(rows)
            torch.autograd.backward(cross_entropy(as_logits(call(module, inputs)), labels))
            optimizer.step()
            schedule.step()
        if split:
            network.module.load_state_dict(split.whole(module).state_dict())


@dataclass(frozen=True, kw_only=True)
class PrivatePrior:
    """Move the prior's mean along a descent direction that is released with pure ε-DP. The bound counts every row.

    The direction is the mean of the rows' gradients, each scaled to length 1, plus noise. The bound pays about nε²/2
    nats, and the noise has length 2d/(nε) for d weights, so this helps only small models. The posterior reads the rows
    freely: the predictor is not private.

    Attributes:
        epsilon: By default 4/√n, which costs about 15 nats.
    """

    epsilon: float | None = None

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            positive(epsilon=self.epsilon)

    def _release(
        self, network: Network, units: Tensor, examples: Examples, rng: np.random.Generator
    ) -> tuple[Tensor, float]:
        """A unit vector and its ε. Replacing one row moves a mean of n vectors of the unit ball by at most 2/n."""
        epsilon = 4 / len(examples) ** 0.5 if self.epsilon is None else float(self.epsilon)
        mean = mean_descent(network, units, examples)
        noisy = norm_mechanism(mean, sensitivity=2 / len(examples), epsilon=epsilon, rng=rng)
        return units.new_tensor(noisy / np.linalg.norm(noisy)), epsilon


def mean_descent(network: Network, units: Tensor, examples: Examples) -> Floats:
    """The mean over rows of the unit vector along which its cross-entropy falls fastest, in the prior's units."""
    centre, scale = network.weights(), network.per_weight(units)

    def loss(weights: Tensor, row: Tensor, label: Tensor) -> Tensor:
        return cross_entropy(network.logits(weights, row), label)

    def together(rows: Tensor, labels: Tensor) -> Tensor:
        return network.each_row(lambda row, label: torch.func.grad(loss)(centre, row, label), rows, labels)

    def singly(rows: Tensor, labels: Tensor) -> Tensor:
        weights, pairs = centre.clone().requires_grad_(), zip(rows[:, None], labels[:, None], strict=True)
        return torch.stack([torch.autograd.grad(loss(weights, *pair), weights)[0] for pair in pairs])

    gradients_of = together if network.vectorized else singly
    try:
        gradients_of(network.blank, torch.zeros(1, dtype=torch.int64, device=network.device))
    except RuntimeError:  # Vmap runs some functions that it cannot differentiate, such as one_hot.
        gradients_of = singly
    total = np.zeros(len(centre))
    for block in examples.blocks(min(ROWS_AT_ONCE, max(1, WEIGHTS_AT_ONCE // len(centre))), network.device):
        gradients = (gradients_of(*block) * scale).double().nan_to_num(0, 0, 0)
        total -= torch.nn.functional.normalize(gradients).sum(0).cpu().numpy()
    return total / len(examples)


def norm_mechanism(value: Floats, *, sensitivity: float, epsilon: float, rng: np.random.Generator) -> Floats:
    """Add noise of density ∝ exp(−ε‖z‖/sensitivity), which is pure ε-DP by the triangle inequality.

    Its direction is uniform and its length is Gamma(d, sensitivity/ε) (Chaudhuri, Monteleoni and Sarwate 2011).
    """
    direction = rng.standard_normal(len(value))
    return value + direction / float(np.linalg.norm(direction)) * rng.gamma(len(value), sensitivity / epsilon)
