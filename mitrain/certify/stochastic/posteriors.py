"""Two ways to fit a Gaussian posterior: by minimizing the bound, or by the Laplace approximation."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mitrain.arguments import check_functions
from mitrain.bounds.posterior import occam_kl
from mitrain.certify.examples import LabelledTensors
from mitrain.certify.quantization import best_beta
from mitrain.certify.stochastic.network import Axes, GaussianModule
from mitrain.certify.stochastic.priors import LEVELS, Family, Posterior, check_schedule, minimize
from mitrain.errors import InputError, RunError

# The levels are rounded to their grid after this share of the steps, so that the rest can adapt to the rounding.
_SHARE_WITH_FREE_LEVELS = 0.7
_LEVELS_AROUND_A_RANDOM_CENTRE = (0, 8, 16)
_LEVELS_AROUND_A_TRAINED_CENTRE = (-28, -20, -12)
_LEVEL_CHANGES = range(-6, 10, 2)
_BETAS = (0.25, 1.0, 4.0)
_CURVATURE_BATCHES = 200
# A longer side of a weight matrix keeps its own coordinates: its axes would cost size² a prediction, and 4 MB or more.
_LONGEST_SIDE = 1024


@dataclass(frozen=True, kw_only=True)
class GaussianPosterior:
    """Minimize Lh + KL/(nβ) over a mean and a deviation for each weight, and over the prior's scales.

    β follows the slope of the kl bound, so the minimum is that of the bound itself. Adam does the work, on a cosine
    schedule. `learning_rate` is in prior deviations, so it does not depend on the scale of the data.
    """

    steps: int = 2000
    batch_size: int = 256
    learning_rate: float = 0.1

    def __post_init__(self) -> None:
        check_schedule(self.steps, self.batch_size, self.learning_rate)

    def _fit(self, family: Family, examples: LabelledTensors, *, delta: float, trained: bool) -> Posterior:
        """Return the fitted posterior. If the centre is `trained`, noise starts small, at one shared level."""
        network, n = family.network, len(examples)
        shift, log_spread = torch.zeros_like(family.centre), torch.zeros_like(family.centre)
        levels = family.units.new_tensor([-12]) if trained else torch.zeros_like(family.units)
        rates = [(shift, 0.1 if trained else 1), (log_spread, 0.02 if trained else 0.2), (levels, 4)]
        groups = [{"params": [part.requires_grad_()], "lr": self.learning_rate * rate} for part, rate in rates]
        optimizer = torch.optim.Adam(groups, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        paid = family.choice_cost(levels) + family.privacy_cost(n, delta) + math.log(2 * math.sqrt(n) / delta)
        error = 0.5
        for step, (rows, labels) in enumerate(islice(examples.batches(self.batch_size, network.device), self.steps)):
            progress = step / self.steps
            if step == int(_SHARE_WITH_FREE_LEVELS * self.steps):
                levels.requires_grad_(False).round_()
            logits = family.sampler(Posterior(levels, shift, log_spread))(rows)
            kl, loss = family.divergence(shift, log_spread), _soft_error(logits, labels, progress)
            if not math.isfinite((kl + loss).item()):
                raise RunError(
                    f"Training the posterior diverged at step {step}. Check that the module's logits stay finite, "
                    "rescale X, or lower the learning_rate of GaussianPosterior."
                )
            error += (float((logits.argmax(1) != labels).float().mean()) - error) * max(0.02, 1 / (step + 2))
            # Near the prior the bound's slope favours staying there, so β has a floor in the first half.
            beta = max(best_beta(error, max(0.0, kl.item()) + paid, n), 0 if trained else 0.5 - progress)
            optimizer.zero_grad()
            torch.autograd.backward(n * beta * loss + kl)
            optimizer.step()
            schedule.step()
            levels.detach().clamp_(LEVELS[0], LEVELS[-1])
        return Posterior(levels.detach(), shift.detach(), log_spread.detach())


def _soft_error(logits: Tensor, labels: Tensor, progress: float) -> Tensor:
    """One less the label's softmax probability, sharpened as training goes on until it is nearly the 0-1 loss.

    Like the 0-1 loss it ignores the scale of the logits. Cross-entropy would spend KL on rows that stay wrong.
    """
    centred = logits - logits.mean(1, keepdim=True)
    scaled = centred * (centred.square().mean() + 1e-20).rsqrt() * 2 * 10**progress
    return -torch.expm1(-cross_entropy(scaled, labels, reduction="none")).mean()


@dataclass(frozen=True, kw_only=True)
class LaplacePosterior:
    """A Gaussian around a mode w of the cross-entropy plus the prior's penalty; H approximates the Fisher matrix.

    Modes are found for three prior widths, `steps` steps each. Then λ and β are chosen by the bound, with the real
    error under the posterior.

    Attributes:
        curvature: With "kronecker", H is diagonal along each weight tensor's Kronecker-factored principal axes (George
            et al. 2018), so that noise goes where the data do not vary. With "diagonal", weights are independent.
        optimizer: Builds the torch optimizer that finds the modes from a list of parameters, as in
            `lambda weights: EntropySGD(weights, lr=1.0)`. The default is Adam at `learning_rate` prior deviations.
    """

    steps: int = 500
    batch_size: int = 256
    learning_rate: float = 0.1
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None
    curvature: Literal["kronecker", "diagonal"] = "kronecker"

    def __post_init__(self) -> None:
        check_schedule(self.steps, self.batch_size, self.learning_rate)
        if self.curvature not in ("kronecker", "diagonal"):
            raise InputError(f"curvature is {self.curvature!r}, but it must be 'kronecker' or 'diagonal'.")
        check_functions(optimizer=self.optimizer)

    def _fit(self, family: Family, examples: LabelledTensors, *, delta: float, trained: bool) -> Posterior:
        scored = (
            (family.rough_bound(posterior, examples, kl=kl, delta=delta, rows=4096), posterior)
            for posterior, kl in self._candidates(family, examples, trained)
        )
        if (best := min(scored, key=lambda pair: pair[0], default=None)) is None:
            raise RunError("Every search for a mode diverged. Lower the learning rate of LaplacePosterior's optimizer.")
        return best[1]

    def _candidates(
        self, family: Family, examples: LabelledTensors, trained: bool
    ) -> Iterator[tuple[Posterior, float]]:
        n, temperature = len(examples), 1.0 if trained else _temperature(family, examples)
        for level in _LEVELS_AROUND_A_TRAINED_CENTRE if trained else _LEVELS_AROUND_A_RANDOM_CENTRE:
            mode = self._mode(family, examples, family.std(family.centre.new_tensor([level])), temperature)
            if not mode.isfinite().all():
                continue
            fisher = Fisher(family.network, mode, examples, temperature)
            axes = fisher.kronecker_axes() if self.curvature == "kronecker" else {}
            diagonal = fisher.diagonal(axes)
            for change, beta in product(_LEVEL_CHANGES, _BETAS):
                levels = family.centre.new_tensor([level + change])
                std = family.std(levels)
                shift, curvatures = (mode - family.centre) / std, diagonal * std.square()
                if not (curvatures.isfinite().all() and math.isfinite(distance := float(family.offset(shift).norm()))):
                    continue
                kl = occam_kl(curvatures.cpu().numpy(), distance=distance, precision=1.0, n=n, beta=beta)
                yield Posterior(levels, shift, -torch.log1p(n * beta * curvatures) / 2, axes), kl

    def _mode(self, family: Family, examples: LabelledTensors, std: Tensor, temperature: float) -> Tensor:
        network = family.network
        parts = [part.clone().requires_grad_() for part in network.parts(family.centre)]
        if self.optimizer is None:
            rates = [self.learning_rate * float(part.mean()) for part in network.parts(std)]
            groups = [{"params": [part], "lr": rate} for part, rate in zip(parts, rates, strict=True)]
            optimizer: torch.optim.Optimizer = torch.optim.Adam(groups, fused=True)
        else:
            optimizer = self.optimizer(parts)
        batches = examples.batches(self.batch_size, network.device)

        def loss() -> Tensor:
            (rows, labels), weights = next(batches), torch.cat([part.reshape(-1) for part in parts])
            penalty = family.offset((weights - family.centre) / std).square().sum() / (2 * len(examples))
            return cross_entropy(network.logits(weights, rows) / temperature, labels) + penalty

        minimize(loss, optimizer, self.steps)
        return torch.cat([part.detach().reshape(-1) for part in parts])


@dataclass(frozen=True)
class Fisher:
    """The Fisher matrix at a mode, from gradients on labels that are drawn from the model."""

    network: GaussianModule
    mode: Tensor
    examples: LabelledTensors
    temperature: float

    def kronecker_axes(self) -> dict[int, Axes]:
        """The eigenvectors of E[GGᵀ] and E[GᵀG], G being a tensor's gradient: of A and B if the matrix is A ⊗ B.

        Unlike the covariances of a layer's inputs and outputs, these need no knowledge of how the tensor is used.
        """
        moments = {
            (place, side): part.new_zeros(size, size)
            for place, part in enumerate(self.network.parts(self.mode))
            for side, size in enumerate(part.flatten(1).shape if part.ndim > 1 else ())
            if 1 < size <= _LONGEST_SIDE
        }
        for gradients, _ in self._gradients():
            for (place, side), moment in moments.items():
                matrix = gradients[place].flatten(1).movedim(side, 0)
                moment.addmm_(matrix, matrix.T)
        finite = {key: moment.double() for key, moment in moments.items() if moment.isfinite().all()}
        vectors = {key: torch.linalg.eigh(moment)[1].to(self.mode) for key, moment in finite.items()}
        return {place: Axes(vectors.get((place, 0)), vectors.get((place, 1))) for place, _ in vectors}

    def diagonal(self, axes: Mapping[int, Axes]) -> Tensor:
        """The diagonal, along the `axes` of the tensors that have some."""
        total, seen = torch.zeros_like(self.mode), 0
        for gradients, rows in self._gradients():
            for place, part in enumerate(self.network.parts(total)):
                part += axes.get(place, Axes()).from_weights(gradients[place]).square()
            seen += rows
        return total / seen

    def _gradients(self) -> Iterator[tuple[list[Tensor], int]]:
        """Yield each batch's summed gradient and size. With the model's own labels, cross terms have mean zero."""
        weights = self.mode.clone().requires_grad_()
        for rows, _ in islice(self.examples.batches(32, self.network.device), _CURVATURE_BATCHES):
            logits = self.network.logits(weights, rows) / self.temperature
            drawn = (logits.detach() - torch.empty_like(logits).exponential_().log()).argmax(1)
            (gradient,) = torch.autograd.grad(cross_entropy(logits, drawn, reduction="sum"), weights)
            yield self.network.parts(gradient), len(rows)


@torch.no_grad()
def _temperature(family: Family, examples: LabelledTensors) -> float:
    """Return a softmax temperature that shrinks a random centre's large logits, so no KL goes to cancelling them."""
    rows, _ = next(examples.batches(256, family.network.device))
    return max(1.0, 4 * float(family.network.logits(family.centre, rows).square().mean().sqrt()))
