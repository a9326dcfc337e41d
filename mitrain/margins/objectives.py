"""Training objectives that shrink Jacobians or widen the all-layer margin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from mitrain.arguments import check_size, whole
from mitrain.errors import InputError
from mitrain.margins.all_layer import Norm, check_norm
from mitrain.margins.layers import HookedModel, Layers, Pass, as_labels, example_norms, margin_of
from mitrain.margins.normalization import fixed_batch_statistics, preserved_buffers
from mitrain.nn.tensors import as_logits

Criterion = Callable[[Tensor, Tensor], Tensor]
_STRENGTH, _THRESHOLD = 0.01, 0.1
# The steps add up to at most this many radii, enough to cross the ball and turn back (Madry et al. 2018).
_RADII_TRAVELLED = 2.5


def jacobian_penalty(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    *,
    strength: float = _STRENGTH,
    threshold: float = _THRESHOLD,
    layers: Layers | None = None,
) -> Tensor:
    """The penalty of Wei and Ma (2019), to add to a loss: the batch's mean of λ Σ_i 1[‖J_i‖² ≥ t] ‖J_i‖².

    J_i is the gradient of one example's margin at the output of layer i, with any batch statistics held fixed, so
    neither λ nor t depends on the batch size. This runs a forward pass of its own, which leaves running statistics
    alone; `JacobianLoss` shares one pass with the loss and is faster.

    Args:
        strength: λ.
        threshold: t. A layer whose squared norm is below it goes unpenalized on that example.
        layers: Modules of the model, or their names. By default its normalization layers, else its blocks.
    """
    objective = JacobianLoss(strength=strength, threshold=threshold, layers=layers, loss=lambda *_: torch.zeros(()))
    with preserved_buffers(HookedModel(model, layers).names):
        return objective(model, inputs, labels)


@dataclass(frozen=True, kw_only=True)
class JacobianLoss:
    """A loss plus `jacobian_penalty`, from one forward pass: `JacobianLoss(...)(model, inputs, labels)`.

    Attributes:
        strength, threshold, layers: As for `jacobian_penalty`.
        loss: Maps logits, one column per class, and class indices to the batch's mean loss. Cross-entropy if None.
    """

    strength: float = _STRENGTH
    threshold: float = _THRESHOLD
    layers: Layers | None = None
    loss: Criterion | None = None

    def __post_init__(self) -> None:
        check_size("strength", self.strength, zero=True)
        check_size("threshold", self.threshold, zero=True)

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        _check_tensor(inputs)
        network = HookedModel(model, self.layers)
        apart = fixed_batch_statistics(network.names)
        # Fused attention kernels have no second derivative.
        with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), apart:
            result = network.run(inputs)
            if not result.shifts:
                # Without a hidden layer the input stands in for one.
                inputs = inputs.detach().clone().requires_grad_()
                with preserved_buffers(network.names):
                    result = network.run(inputs)
            labels, logits = as_labels(labels, result.rows, len(inputs)), as_logits(result.rows)
            slopes = result.gradients(margin_of(logits, labels).sum(), result.shifts or [inputs], create_graph=True)
        for shift in result.shifts:
            # Or the caller's backward pass would store a gradient, as large as the layer, that nobody reads.
            shift.requires_grad_(False)
        squares = torch.stack([example_norms(slope) for slope in slopes]).square()
        penalty = (squares * (squares >= self.threshold)).sum() / len(inputs)
        return (self.loss or cross_entropy)(logits.clone(), labels.clone()) + self.strength * penalty


@dataclass(frozen=True, kw_only=True)
class AllLayerMarginLoss:
    """The loss after one ascent step in the all-layer perturbation d (Wei and Ma 2020).

    Call it as `AllLayerMarginLoss(...)(model, inputs, labels)`. Each example's d points along the gradient of its own
    loss at d = 0, over the hidden layers and the output together.

    Attributes:
        margin: The length √(Σ‖d_i‖²) of the step, which is the all-layer margin that training aims for.
        layers: Modules of the model, or their names. By default its normalization layers, else its blocks.
        loss: Maps logits, one column per class, and class indices to the batch's mean loss. Cross-entropy if None.
    """

    margin: float = 0.01
    layers: Layers | None = None
    loss: Criterion | None = None

    def __post_init__(self) -> None:
        check_size("margin", self.margin, zero=True)

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        objective = RobustMarginLoss(radius=0, steps=1, margin=self.margin, layers=self.layers, loss=self.loss)
        return objective(model, inputs, labels)


@dataclass(frozen=True, kw_only=True)
class RobustMarginLoss:
    """The loss after projected ascent in the input and in d together, for the robust all-layer margin.

    Call it as `RobustMarginLoss(radius=...)(model, inputs, labels)`. At `margin=0` it is adversarial training.

    Attributes:
        radius, norm: The ball of inputs around each example, in the `l2` or `linf` norm.
        clip: The least and the largest value of an input, such as (0, 1) for pixels.
        steps: Ascent steps, from the example itself. Each costs a forward and a backward pass.
        margin: The most that √(Σ‖d_i‖²) may reach.
        layers, loss: As for `AllLayerMarginLoss`.
    """

    radius: float
    norm: Norm = "l2"
    clip: tuple[float, float] | None = None
    steps: int = 5
    margin: float = 0.01
    layers: Layers | None = None
    loss: Criterion | None = None

    def __post_init__(self) -> None:
        check_size("radius", self.radius, zero=True)
        check_size("margin", self.margin, zero=True)
        check_norm(self.norm)
        whole("steps", self.steps)
        ends = (0, 1) if self.clip is None else self.clip
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2 and all(isinstance(end, Real) for end in ends)
        if not (is_pair and ends[0] < ends[1]):
            raise InputError(f"clip is {self.clip!r}, but it must be a pair (least, largest), such as (0, 1).")

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        _check_tensor(inputs)
        if self.radius and not inputs.is_floating_point():
            raise InputError(
                f"inputs holds {inputs.dtype}, around which there is no ball. "
                "Pass floats, or for token indices use AllLayerMarginLoss."
            )
        network, rate = HookedModel(model, self.layers), min(1.0, _RADII_TRAVELLED / self.steps)
        with torch.inference_mode(False), torch.enable_grad():
            parts: list[Tensor] = []
            moved = inputs.detach().clone() if self.radius else inputs
            for _ in range(self.steps):
                by_layer, by_input, labels = self._slopes(network, moved, labels, parts)
                step = rate * self.margin * _unit(torch.cat(by_layer, dim=1))
                shaken = _within(torch.cat(parts, dim=1) + step, self.margin) if parts else step
                parts = list(torch.split(shaken, [slope.shape[1] for slope in by_layer], dim=1))
                if self.radius:
                    moved = self._moved(inputs.detach(), moved, by_input, rate)
        # The offset is a constant, but whatever computed the inputs still gets its gradient.
        attacked = inputs + (moved - inputs.detach()) if self.radius else inputs
        return self._loss(_perturbed(network, attacked, parts), labels)

    def _slopes(
        self, network: HookedModel, inputs: Tensor, labels: Tensor, parts: list[Tensor]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each example's gradients by d and by its input, and the labels as class indices. No parts mean d = 0."""
        sources = [inputs.detach().requires_grad_()] if self.radius else []
        inputs = sources[0] if sources else inputs
        # Rewinding the generator gives all passes the same dropout masks.
        rewound = torch.random.fork_rng(devices=[inputs.device] if inputs.is_cuda else [])
        with rewound, fixed_batch_statistics(network.names):
            if parts:
                result = _perturbed(network, inputs, [part.detach().requires_grad_() for part in parts])
            else:
                # This pass finds the layers, and is the only one that updates batch norm's running statistics.
                result = network.run(inputs, norms=True)
                result = _shifted(result, torch.zeros_like(result.rows, requires_grad=True))
                labels = as_labels(labels, result.rows, len(inputs))
            slopes = result.gradients(self._loss(result, labels), [*result.shifts, *sources])
        by_layer = [slope * norm.detach()[:, None] for slope, norm in zip(slopes, result.norms, strict=False)]
        return by_layer, slopes[-1], labels

    def _loss(self, result: Pass, labels: Tensor) -> Tensor:
        return (self.loss or cross_entropy)(as_logits(result.rows), labels.clone())

    def _moved(self, centre: Tensor, current: Tensor, slope: Tensor, rate: float) -> Tensor:
        offset = (current - centre).reshape(slope.shape)
        if self.norm == "linf":
            offset = (offset + rate * self.radius * slope.sign()).clamp(-self.radius, self.radius)
        else:
            offset = _within(offset + rate * self.radius * _unit(slope), self.radius)
        moved = centre + offset.view(centre.shape)
        if self.clip is None:
            return moved
        # An input that starts outside the range is not dragged out of its ball.
        return moved.clamp(centre.clamp_max(self.clip[0]), centre.clamp_min(self.clip[1]))


def _perturbed(network: HookedModel, inputs: Tensor, parts: list[Tensor]) -> Pass:
    """A pass with d added to every hidden layer and to the output. It leaves running statistics alone."""
    with preserved_buffers(network.names):
        result = network.run(inputs, perturbation=parts[:-1])
    return _shifted(result, parts[-1] * result.norms[-1][:, None])


def _shifted(result: Pass, shift: Tensor) -> Pass:
    return replace(result, rows=result.rows + shift, shifts=[*result.shifts, shift])


def _check_tensor(inputs: object) -> None:
    if not isinstance(inputs, Tensor):
        raise InputError(f"inputs is a {type(inputs).__name__}, but it must be the tensor that the model takes.")


def _unit(rows: Tensor) -> Tensor:
    # A well-fitted example's gradient is so small that its square underflows.
    rows = rows / rows.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    return _within(rows, 1.0)


def _within(rows: Tensor, radius: float) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows * (radius / lengths).where(lengths > radius, 1)
