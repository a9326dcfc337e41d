"""Each example's Jacobian norms, and the search for the all-layer margin that starts from them (Wei and Ma 2020).

Whatever margin γ(d) a perturbation d of the hidden layers leaves, the output layer's own perturbation closes at the
cost r(d) = γ(d)₊ / (√2 ‖h_last‖), exactly. So the squared all-layer margin is the unconstrained minimum of
‖d‖² + r(d)², which Gauss–Newton steps approach. Every iterate is a real mistake, so the search can only overestimate.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mitrain.errors import InputError
from mitrain.margins.layers import HookedModel, example_norms, margin_of
from mitrain.nn.tensors import as_logits

Norm = Literal["l2", "linf"]

# Each rival class has its own local minimum. Search those whose first-order cost is within this factor of the least.
_RIVAL_SLACK = 1.25
_MOST_RIVALS = 3
# Also attack the input alone if, to first order, the ball can cut the logit gap to a rival below this share of it.
_THREATENED = 0.5


def check_norm(norm: object) -> None:
    if norm not in ("l2", "linf"):
        raise InputError(f"norm is {norm!r}, but the ball of inputs must be 'l2' or 'linf'.")


@dataclass(frozen=True)
class Ball:
    """The inputs that an adversary may choose, around each example."""

    radius: float
    norm: Norm

    @property
    def dual_norm(self) -> int:
        return 2 if self.norm == "l2" else 1

    def steepest(self, slope: Tensor) -> Tensor:
        """For each row, the offset in the ball along which a function with this gradient falls the most."""
        if self.norm == "linf":
            return -self.radius * slope.sign()
        length = example_norms(slope)[:, None]
        return slope * (-self.radius / length).where(length > 0, 0)


@dataclass(frozen=True)
class Search:
    """Measures one network's examples. `widths` holds the number of outputs of each hidden layer."""

    network: HookedModel
    widths: list[int]
    steps: int
    ball: Ball | None

    def measure(self, inputs: Tensor, labels: Tensor, *, first: int) -> dict[str, Tensor]:
        """Return the arrays of `Measures` for one batch, which starts at example number `first`."""
        outputs, norms, jacobians = self._jacobians(inputs)
        logits = as_logits(outputs)
        depth, everyone = len(self.widths), torch.arange(len(inputs), device=inputs.device)
        # Without a hidden layer the input stands in for one.
        layers = jacobians[: max(depth, 1)]
        margin, hidden_norm = margin_of(logits, labels), norms[:, 1:] if depth else norms
        jacobian_norm = torch.stack([_operator_norm(jacobian) for jacobian in layers], dim=1)
        if not (finite := torch.column_stack([margin, hidden_norm, jacobian_norm]).isfinite().all(dim=1)).all():
            raise InputError(
                f"The model's logits or Jacobians are not finite on example {first + int(finite.int().argmin())}. "
                "Check whether training diverged; if the numbers merely overflow, measure model.double()."
            )
        # From here on they are the Jacobians of the leads: the correct logit less each class's.
        for jacobian in jacobians:
            jacobian -= jacobian[everyone, labels][:, None]
        lead_norms = torch.stack([torch.linalg.vector_norm(jacobian, dim=2) for jacobian in layers], dim=1)
        rival = logits.scatter(1, labels[:, None], -math.inf).argmax(dim=1)
        found = {"margin": margin, "hidden_norm": hidden_norm, "jacobian_norm": jacobian_norm}
        found["margin_gradient_norm"] = lead_norms[everyone, :, rival]
        if not self.steps:
            return found

        leads = logits[everyone, labels][:, None] - logits
        through_hidden = (lead_norms[:, :depth] * norms[:, :depth, None]).square().sum(dim=1)
        slopes = (through_hidden + min(outputs.shape[1], 2) * norms[:, -1:].square()).sqrt()
        clean, _ = self._least(inputs, labels, margin > 0, leads / slopes, None)
        if not self.ball:
            return found | {"all_layer_margin": clean}
        worst = leads - self.ball.radius * torch.linalg.vector_norm(jacobians[-1], self.ball.dual_norm, dim=2)
        robust, rivals = self._least(inputs, labels, margin > 0, worst / slopes, self.ball)
        for rows, ranks in _pairs((worst < _THREATENED * leads).gather(1, rivals) & (robust > 0)[:, None]):
            robust[rows[self._fooled(inputs[rows], labels[rows], rivals[rows, ranks], self.ball)]] = 0
        return found | {"all_layer_margin": clean, "robust_all_layer_margin": robust.minimum(clean)}

    def _jacobians(self, inputs: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the outputs, the layers' norms, and the logits' Jacobians by each layer and, if needed, the input.

        A Jacobian has the shape (examples, classes, width). One backward pass gives one class of every example.
        """
        source = inputs.detach().requires_grad_(inputs.is_floating_point())
        result = self.network.run(source, norms=True)
        if result.widths != self.widths:
            raise InputError(
                "The model calls different layers for different inputs, so their norms cannot be set side by side. "
                "Pass layers=[...] with modules that every example goes through."
            )
        targets = [*result.shifts, source] if self.ball or not self.widths else result.shifts
        logits = as_logits(result.rows)
        jacobians = [logits.new_empty(logits.shape[1], len(inputs), target[0].numel()) for target in targets]
        for index in range(logits.shape[1]):
            for jacobian, block in zip(jacobians, result.gradients(logits[:, index].sum(), targets), strict=True):
                jacobian[index] = block
        norms = torch.stack(result.norms, dim=1).detach()
        return result.rows.detach(), norms, [jacobian.transpose(0, 1) for jacobian in jacobians]

    def _least(
        self, inputs: Tensor, labels: Tensor, correct: Tensor, costs: Tensor, ball: Ball | None
    ) -> tuple[Tensor, Tensor]:
        """Return each example's least perturbation found, and its nearest rivals by their first-order `costs`."""
        costs = costs.nan_to_num(0).scatter(1, labels[:, None], math.inf)
        costs, rivals = costs.topk(min(_MOST_RIVALS, costs.shape[1] - 1), dim=1, largest=False)
        best = costs.new_full(correct.shape, math.inf).where(correct, 0)
        for rows, ranks in _pairs((costs <= _RIVAL_SLACK * costs[:, :1].clamp_min(0)) & correct[:, None]):
            best.scatter_reduce_(0, rows, self._descend(inputs[rows], labels[rows], rivals[rows, ranks], ball), "amin")
        return best, rivals

    def _fooled(self, inputs: Tensor, labels: Tensor, rivals: Tensor, ball: Ball) -> Tensor:
        """Return, per example, whether minimizing the logit gap to the rival finds a misclassified input in the ball.

        `_descend` follows the lead over ‖h_last‖, which is flat where a ReLU network's layers shrink together, right
        up to the decision boundary.
        """
        offset, fooled = inputs.new_zeros(len(inputs), inputs[0].numel()), torch.zeros_like(labels, dtype=torch.bool)
        for step in range(self.steps + 1):
            source = (inputs + offset.view(inputs.shape)).requires_grad_()
            result = self.network.run(source)
            fooled |= margin_of(as_logits(result.rows).detach(), labels) <= 0
            if step < self.steps:
                (slope,) = result.gradients(result.lead(labels, rivals).sum(), [source])
                offset = offset.lerp(ball.steepest(slope), _rate(step))
        return fooled

    def _descend(self, inputs: Tensor, labels: Tensor, rivals: Tensor, ball: Ball | None) -> Tensor:
        count = len(inputs)
        dtype = next((p.dtype for p in self.network.model.parameters()), inputs.dtype)
        hidden = torch.zeros(count, sum(self.widths), dtype=dtype, device=inputs.device)
        offset = inputs.new_zeros(count, inputs[0].numel() if ball else 0)
        best, size = hidden.new_full((count,), math.inf), hidden.new_zeros(count)
        for step in range(self.steps + 1):
            parts = [part.detach().requires_grad_() for part in hidden.split_with_sizes(self.widths, dim=1)]
            source = (inputs + offset.view(inputs.shape)).requires_grad_() if ball else inputs
            result = self.network.run(source, perturbation=parts)
            # One logit moves the margin one for one; two logits, moved apart, by √2.
            reach = math.sqrt(min(result.rows.shape[1], 2)) * result.norms[-1]
            left = margin_of(as_logits(result.rows).detach(), labels)
            best = best.fmin(torch.hypot(size, (left / reach.detach()).where(~(left <= 0), 0)))
            if step == self.steps or not (parts or ball):
                break

            # Where the last hidden layer is zero the output cannot be moved, yet the margin still points the way.
            residual = result.lead(labels, rivals) / reach.where(reach > 0, 1)
            slopes = result.gradients(residual.sum(), [*parts, source] if ball else parts)
            residual, rate = residual.detach(), _rate(step)
            if ball:
                slope = slopes.pop()
                move = rate * (ball.steepest(slope) - offset)
                offset, residual = offset + move, residual + torch.linalg.vecdot(slope, move)
            if parts:
                _gauss_newton(hidden, torch.cat(slopes, dim=1), residual, rate)
                size = torch.linalg.vector_norm(hidden, dim=1)
        return best


def _pairs(chosen: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the rows and columns of the chosen entries, in batches no larger than the number of rows."""
    places = chosen.nonzero()
    return (places[start : start + len(chosen)].unbind(dim=1) for start in range(0, len(places), len(chosen)))


def _operator_norm(matrices: Tensor) -> Tensor:
    """The largest singular value of each matrix, through the smaller of its Gram matrices. NaN if it is not finite."""
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    gram = wide @ wide.mT
    largest: Tensor = torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0))[:, -1].clamp_min(0).sqrt()
    return largest.where(gram.sum(dim=(1, 2)).isfinite(), math.nan)


def _rate(step: int) -> float:
    """Return the step size. It decays, since full steps would cycle among a ReLU network's linear pieces."""
    return 1 if step < 2 else 2 / (step + 1)


def _gauss_newton(hidden: Tensor, slope: Tensor, residual: Tensor, rate: float) -> None:
    """Shrink d by `rate`, then move it along the slope to the minimum of ‖d‖² + r₊², with r linearized. In place."""
    square = torch.linalg.vecdot(slope, slope)
    along = torch.linalg.vecdot(slope, hidden)
    wanted = -(residual - along).clamp_min(0) / (1 + square)
    kept = (1 - rate) * (along / square).where(square > 0, 0)
    hidden.mul_(1 - rate).addcmul_(slope, (wanted - kept)[:, None])
