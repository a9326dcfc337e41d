"""The Gaussian priors that a certificate chooses from: data-free, learnt on rows that it leaves out, or private.

With z = (w − centre)/σ, the prior is N(stride × direction, I) and the posterior is N(shift, diag(spread²)). Each
tensor's σ is its unit times 2^(level/4). Levels and stride are tuned on the certified rows, so their number is paid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mitrain.arguments import check_functions, positive, whole
from mitrain.bounds.posterior import pac_bayes_kl, private_prior_cost
from mitrain.certify.examples import LabelledTensors, unit_of
from mitrain.certify.stochastic.network import ROWS_AT_ONCE, WEIGHTS_AT_ONCE, Axes, GaussianModule
from mitrain.errors import InputError, RunError
from mitrain.estimate import Floats
from mitrain.nn.backbone import PROBED_ROWS, Split, split_frozen
from mitrain.nn.tensors import agree, as_logits, call, leaves, mapped, seeded

# Saved predictors depend on these three.
LEVELS_PER_OCTAVE = 4
LEVELS = range(-48, 48)
STRIDES = range(256)
# If the features need more bytes than this, they are recomputed at every use.
BYTES_OF_FEATURES = 2**32


@dataclass(frozen=True)
class Posterior:
    """`levels` holds one whole number for each tensor, or one for all. `axes` holds any, by the tensor's place."""

    levels: Tensor
    shift: Tensor
    log_spread: Tensor
    axes: Mapping[int, Axes] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """Everything here is settled before the certified rows are read, but for `direction`, which is ε-DP in them."""

    network: GaussianModule
    centre: Tensor
    units: Tensor
    direction: Tensor | None = None
    epsilon: float | None = None

    @classmethod
    def around(cls, network: GaussianModule) -> Family:
        centre = network.weights()
        return cls(network, centre, centre.new_tensor([unit_of(part) for part in network.parts(centre)]))

    def centre_alone(self) -> Posterior:
        """Return the narrowest prior as a posterior. It is nearly the deterministic module, and its KL is 0."""
        zeros = torch.zeros_like(self.centre)
        return Posterior(self.centre.new_tensor([LEVELS[0]]), zeros, zeros)

    def std(self, levels: Tensor) -> Tensor:
        return self.network.per_weight(self.units * 2 ** (levels / LEVELS_PER_OCTAVE))

    def moments(self, posterior: Posterior) -> tuple[Tensor, Tensor]:
        std = self.std(posterior.levels)
        return self.centre + std * posterior.shift, std * posterior.log_spread.exp()

    def sampler(self, posterior: Posterior) -> Callable[[Tensor], Tensor]:
        return self.network.sampler(*self.moments(posterior), posterior.axes)

    def offset(self, shift: Tensor) -> Tensor:
        """Return the posterior mean minus the family's nearest prior mean, in prior standard deviations."""
        if self.direction is None:
            return shift
        direction = self.direction.to(shift.dtype)
        return shift - (shift.detach() @ direction).round().clamp(STRIDES[0], STRIDES[-1]) * direction

    def divergence(self, shift: Tensor, log_spread: Tensor) -> Tensor:
        return (self.offset(shift).square().sum() + (torch.expm1(2 * log_spread) - 2 * log_spread).sum()) / 2

    def kl(self, posterior: Posterior) -> float:
        return float(self.divergence(posterior.shift.double(), posterior.log_spread.double()).clamp_min(0))

    def choice_cost(self, levels: Tensor) -> float:
        """−ln of this prior's share of δ.

        A third goes to the narrowest prior, which a trained centre mostly ends up with, a third to those with one
        level, and a third to those with a level for each tensor. Each share is divided among the strides.
        """
        choices = 1 if levels.tolist() == [LEVELS[0]] else len(LEVELS) ** len(levels)
        return math.log(3 * choices * (1 if self.direction is None else len(STRIDES)))

    def privacy_cost(self, n: int, delta: float) -> float:
        return 0.0 if self.epsilon is None else private_prior_cost(epsilon=self.epsilon, n=n, delta=delta)

    @torch.no_grad()
    def rough_bound(
        self, posterior: Posterior, examples: LabelledTensors, *, kl: float, delta: float, rows: int
    ) -> float:
        """Return an estimate of the bound, for ranking posteriors. Every call uses the same rows and noise."""
        sampler = self.sampler(posterior)
        with seeded(np.random.default_rng(0)):
            some = examples.subset(torch.randperm(max(len(examples), rows))[:rows] % len(examples))
            blocks = some.blocks(256, self.network.device)
            errors = sum(int((sampler(block).argmax(1) != labels).sum()) for block, labels in blocks)
        paid = kl + self.choice_cost(posterior.levels) + self.privacy_cost(len(examples), delta)
        return pac_bayes_kl(errors / len(some), kl=paid, n=len(examples), delta=delta)


def frozen_split(module: nn.Module, probes: Tensor, budget: float = BYTES_OF_FEATURES) -> Split | None:
    """Return the split into a frozen backbone and a head, or None. Copies of the module are tested on `probes`."""
    with torch.inference_mode(False), torch.enable_grad():
        return split_frozen(module, probes, budget)


class _Lookup(nn.Module):
    """A head whose input is a row's index into the precomputed features."""

    def __init__(self, head: nn.Module, features: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.head, self._features = head, features

    def forward(self, places: Tensor) -> Tensor:
        return call(self.head, self._features(places[:, 0]))


def with_cached_features(family: Family, examples: LabelledTensors) -> tuple[Family, LabelledTensors]:
    """Return the family and examples for the head alone, on precomputed features, or unchanged if that fails."""
    network = family.network
    first = network.inputs(examples.table[examples.index[:PROBED_ROWS]])
    if (split := frozen_split(network.module, first, budget=0)) is None:
        return family, examples
    # `GaussianModule` runs its self-checks on inputs of 0 and 1, so indices 0 and 1 must not point to certified rows.
    made_up = split.features(network.inputs(torch.cat([network.blank, torch.ones_like(network.blank)])))
    if sum(part[0].nbytes for part in leaves(made_up)) * len(examples) > BYTES_OF_FEATURES:
        return family, examples
    blocks = (split.features(network.inputs(rows)) for rows, _ in examples.blocks(ROWS_AT_ONCE, network.device))
    features = mapped(lambda *parts: torch.cat(parts), made_up, *blocks)
    lookup = _Lookup(split.head(network.module), lambda places: mapped(lambda part: part[places], features))
    places = torch.zeros(len(examples.table), 1, dtype=torch.int64)
    places[examples.index, 0] = 2 + torch.arange(len(examples))
    head, last = GaussianModule(lookup, places.new_zeros(1, 1), indices=True), examples.index[-PROBED_ROWS:]
    with torch.no_grad():
        # If the backbone kept state from earlier rows, the logits of the last rows would differ.
        whole = network.logits(family.centre, examples.table[last])
        same = agree(as_logits(lookup(places[last].to(network.device))), whole)
    network.check_unchanged()
    return (replace(family, network=head), replace(examples, table=places)) if same else (family, examples)


def check_schedule(steps: int, batch_size: int, learning_rate: float) -> None:
    whole("steps", steps)
    whole("batch_size", batch_size)
    positive(learning_rate=learning_rate)


def minimize(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, steps: int) -> None:
    """Descend on a cosine schedule. Each call of `loss` takes a new batch."""

    def closure() -> Any:
        optimizer.zero_grad()
        torch.autograd.backward(value := loss())
        return value.detach()

    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.step(closure)
        schedule.step()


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
        check_functions(train=self.train)

    def _split(self, examples: LabelledTensors, rng: np.random.Generator) -> tuple[LabelledTensors, LabelledTensors]:
        """The prior's rows and the counted ones. Stratifying would make each part depend on the other's labels."""
        size, order = round(self.fraction * len(examples)), rng.permutation(len(examples))
        if not 0 < size < len(examples):
            raise InputError(
                f"A fraction of {self.fraction} of {len(examples)} rows gives the prior {size} and the bound "
                f"{len(examples) - size}. Each needs some: change fraction."
            )
        own, counted = (examples.subset(torch.from_numpy(np.sort(part))) for part in np.split(order, [size]))
        return own, counted

    def _fit(self, network: GaussianModule, examples: LabelledTensors, rng: np.random.Generator) -> None:
        module = network.module.train()
        if self.train is None:
            self._descend(network, examples)
        else:
            rows, labels = next(examples.blocks(len(examples), network.device))
            before = network.weights()
            self.train(module, (network.inputs(rows), labels), rng)
            if network.weights().to(before.device).equal(before):
                raise InputError("LearntPrior's train left the module's weights as they were. Train it in place.")
        if not network.weights().isfinite().all():
            raise RunError("Training the prior diverged: its weights are not finite. Lower the learning rate.")

    def _descend(self, network: GaussianModule, examples: LabelledTensors) -> None:
        split = frozen_split(network.module, network.inputs(examples.table[examples.index[:PROBED_ROWS]]))
        module = split.head(network.module) if split else network.module
        batches = examples.batches(self.batch_size, network.device)

        def loss() -> Tensor:
            rows, labels = next(batches)
            inputs = split.features(network.inputs(rows)) if split else network.inputs(rows)
            return cross_entropy(as_logits(call(module, inputs)), labels)

        minimize(loss, torch.optim.AdamW(module.parameters(), lr=self.learning_rate, fused=True), self.steps)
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

    def _moved(self, family: Family, examples: LabelledTensors, rng: np.random.Generator) -> Family:
        """Return the family with a private unit direction. The mean of n unit vectors has sensitivity 2/n."""
        epsilon = 4 / len(examples) ** 0.5 if self.epsilon is None else float(self.epsilon)
        mean = mean_descent(family.network, family.units, examples)
        noisy = norm_mechanism(mean, sensitivity=2 / len(examples), epsilon=epsilon, rng=rng)
        return replace(family, direction=family.units.new_tensor(noisy / np.linalg.norm(noisy)), epsilon=epsilon)


def mean_descent(network: GaussianModule, units: Tensor, examples: LabelledTensors) -> Floats:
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
