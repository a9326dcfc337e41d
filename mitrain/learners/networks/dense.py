"""Backpropagation by hand for stacks of plain perceptrons, about three times as fast as vmap.

Activations are kept as (runs, features, rows), so the softmax vectorizes along rows and no gradient is transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mitrain.learners.networks.modules import trainable
from mitrain.learners.networks.stacks import stack

# Each with its backward pass, which takes the signal from above and the activation's output, and fills `grad_input`.
ACTIVATIONS: dict[type[nn.Module], tuple[Callable[[Tensor], Tensor], Callable[..., Tensor]]] = {
    nn.ReLU: (torch.relu_, partial(torch.ops.aten.threshold_backward.grad_input, threshold=0)),
    nn.Tanh: (torch.tanh_, torch.ops.aten.tanh_backward.grad_input),
    nn.Sigmoid: (torch.sigmoid_, torch.ops.aten.sigmoid_backward.grad_input),
}


def is_perceptron(module: nn.Module, inputs: Any) -> bool:
    """Whether the module is nothing but linear layers with one activation between each two."""
    if not isinstance(inputs, Tensor) or not (inputs.ndim == 2 or _flattens(module)):
        return False
    layers = _layers(module)
    alternates = len(layers) % 2 and all(
        type(layer) in ACTIVATIONS if depth % 2 else type(layer) is nn.Linear for depth, layer in enumerate(layers)
    )
    if not alternates:
        return False
    customized = any(
        value
        for part in module.modules()
        for name, value in vars(part).items()
        if "_hooks" in name or name == "forward"
    )
    own = [weight for layer in layers[::2] for weight in (layer.weight, layer.bias) if weight is not None]
    untied = list(map(id, own)) == list(map(id, trainable(module).values()))
    return untied and not customized


def _layers(module: nn.Module) -> list[nn.Module]:
    return list(module)[_flattens(module) :] if type(module) is nn.Sequential else [module]


def _flattens(module: nn.Module) -> bool:
    first = module[0] if type(module) is nn.Sequential else None
    return type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1)


class Dense:
    """Many perceptrons at once. The interface is `Vmapped`'s."""

    loss = None

    def __init__(self, modules: Sequence[nn.Module], criterion: str, clip: float | None, device: torch.device) -> None:
        layers = _layers(modules[0])
        self.criterion, self.clip = criterion, clip
        self.leaves = self.weights = list(stack([trainable(module) for module in modules], device).values())
        remaining = iter(self.weights)
        self.layers = [
            (next(remaining), None if layer.bias is None else next(remaining)[:, :, None]) for layer in layers[::2]
        ]
        self.activations = [ACTIVATIONS[type(layer)] for layer in layers[1::2]]

    def gradients(self, inputs: Tensor, targets: Tensor, counts: Tensor | None = None) -> Sequence[Tensor]:
        found = []
        for (_, bias), signal, incoming in zip(self.layers, *self.backpropagate(inputs, targets, counts), strict=True):
            mean = signal / inputs.shape[1]
            found += [mean @ incoming.mT] if bias is None else [mean @ incoming.mT, mean.sum(2)]
        return found

    def descend(self, inputs: Tensor, targets: Tensor, counts: Tensor | None, lr: float, decay: float) -> None:
        """A plain step that never stores the gradient."""
        rate = lr / inputs.shape[1]
        for (weight, bias), signal, incoming in zip(
            self.layers, *self.backpropagate(inputs, targets, counts), strict=True
        ):
            weight.baddbmm_(signal, incoming.mT, beta=1 - lr * decay, alpha=-rate)
            if bias is not None:
                (bias.mul_(1 - lr * decay) if decay else bias).sub_(signal.sum(2, keepdim=True), alpha=rate)

    def backpropagate(
        self, inputs: Tensor, targets: Tensor, counts: Tensor | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each layer, every example's loss gradient at its output, and its input."""
        incoming = [inputs.flatten(2).mT]
        for depth, (weight, bias) in enumerate(self.layers):
            output = weight.bmm(incoming[-1]) if bias is None else torch.baddbmm(bias, weight, incoming[-1])
            if depth < len(self.activations):
                incoming.append(self.activations[depth][0](output))
        signals = [self._output_signal(output, targets.reshape(*inputs.shape[:2], -1).mT)]
        for depth in range(len(self.layers) - 1, 0, -1):
            signal = self.layers[depth][0].mT.bmm(signals[0])
            signals.insert(0, self.activations[depth - 1][1](signal, incoming[depth], grad_input=signal))
        if self.clip is not None:
            # One example's gradient is an outer product, so its norm is a product of norms (Goodfellow 2015).
            squares = [
                signal.square().sum(1) * (entering.square().sum(1) + (bias is not None))
                for (_, bias), signal, entering in zip(self.layers, signals, incoming, strict=True)
            ]
            shares = self.clip / torch.stack(squares).sum(0).sqrt().clamp(min=self.clip)
            signals = [signal.mul_(shares[:, None]) for signal in signals]
        if counts is not None:
            signals = [signal.mul_(counts[:, None]) for signal in signals]
        return signals, incoming

    def _output_signal(self, output: Tensor, targets: Tensor) -> Tensor:
        width = output.shape[1]
        if self.criterion == "squared":
            return output.sub_(targets).mul_(2 / width)
        if width == 1:
            return output.sigmoid_().sub_(targets)
        return output.softmax(1).scatter_add_(1, targets, output.new_full(targets.shape, -1.0))
