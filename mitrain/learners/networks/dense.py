"""The engine for perceptrons, which trains and scores many at once with a few batched matrix products.

Activations are kept as (runs, features, rows), so the softmax vectorizes along rows and no gradient is transposed.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mitrain.learners.networks.engines import stack
from mitrain.learners.networks.products import add_products
from mitrain.nn.modules import trainable

# Those that treat each number on its own, and have neither weights nor randomness.
ACTIVATIONS = (
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.ReLU6, nn.ELU, nn.CELU, nn.SELU),
    *(nn.Softplus, nn.Softsign, nn.LogSigmoid, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Threshold, nn.Identity),
    *(nn.Softshrink, nn.Hardshrink, nn.Tanhshrink),
)


def is_perceptron(module: nn.Module, inputs: Any) -> bool:
    """Whether the module is nothing but linear layers with one activation between each two."""
    layers = _layers(module)
    alternates = len(layers) % 2 and all(
        type(layer) in ACTIVATIONS if depth % 2 else type(layer) is nn.Linear for depth, layer in enumerate(layers)
    )
    if not (alternates and isinstance(inputs, Tensor) and (inputs.ndim == 2 or _flattens(module))):
        return False
    # Torch keeps the hooks on all modules in `nn.modules.module`.
    settings = (item for part in (nn.modules.module, *module.modules()) for item in vars(part).items())
    customized = any(value for name, value in settings if "_hooks" in name or name == "forward")
    own = [weight for layer in layers[::2] for weight in (layer.weight, layer.bias) if weight is not None]
    untied = list(map(id, own)) == list(map(id, trainable(module).values()))
    return untied and not customized


def _layers(module: nn.Module) -> list[nn.Module]:
    return list(module)[_flattens(module) :] if type(module) is nn.Sequential else [module]


def _flattens(module: nn.Module) -> bool:
    first = module[0] if type(module) is nn.Sequential else None
    return type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1)


def _affine(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    output = add_products(weight.new_empty(*weight.shape[:2], inputs.shape[2]), weight, inputs, keep=0)
    return output if bias is None else output.add_(bias)


def _activated(layer: nn.Module, inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return the activation's output, and a function from the gradient there to that at its input."""
    if type(layer) is nn.Tanh and inputs.is_cpu and inputs.itemsize >= 4:
        # Numpy's is vectorized on every processor, and up to ten times as fast as torch's.
        with np.errstate(all="ignore"):
            np.tanh(inputs.numpy(), out=inputs.numpy())
        return inputs, partial(torch.ops.aten.tanh_backward, output=inputs)
    inputs.requires_grad_()
    with torch.enable_grad():
        output = layer(inputs.clone() if getattr(layer, "inplace", False) else inputs)
    return output.detach(), lambda gradient: torch.autograd.grad(output, inputs, gradient)[0]


class Dense:
    """Many perceptrons at once. The interface is `Vmapped`'s."""

    loss = None

    def __init__(self, modules: Sequence[nn.Module], criterion: str, clip: float | None, device: torch.device) -> None:
        layers = _layers(modules[0])
        self.criterion, self.clip = criterion, clip
        self.leaves = self.weights = list(stack([trainable(module) for module in modules], device).values())
        remaining, self.found = iter(self.weights), [torch.zeros_like(weight) for weight in self.weights]
        self.layers = [
            (next(remaining), None if layer.bias is None else next(remaining)[:, :, None]) for layer in layers[::2]
        ]
        self.activations = layers[1::2]

    def gradients(self, inputs: Tensor, targets: Tensor, counts: Tensor | None = None) -> Sequence[Tensor]:
        """The next call overwrites these gradients, since reusing their memory keeps it in the cache."""
        return self.add_gradients(self.found, inputs, targets, counts, keep=0, rate=1)

    def add_gradients(self, onto: list[Tensor], *batch: Any, keep: float, rate: float) -> list[Tensor]:
        """Set `onto` to keep × onto + rate × gradients. On the weights, that is a step which stores no gradient."""
        remaining, share = iter(onto), rate / batch[0].shape[1]
        for (_, bias), signal, incoming in zip(self.layers, *self.backpropagate(*batch), strict=True):
            add_products(next(remaining), signal, incoming.mT, keep=keep, rate=share)
            if bias is not None:
                next(remaining).mul_(keep).add_(signal.sum(2), alpha=share)
        return onto

    def backpropagate(
        self, inputs: Tensor, targets: Tensor, counts: Tensor | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return two lists over the layers: each example's loss gradient at the layer's output, and its input."""
        incoming, backwards = [inputs.flatten(2).mT], []
        for layer, activation in zip(self.layers, self.activations, strict=False):
            output, backward = _activated(activation, _affine(*layer, incoming[-1]))
            incoming.append(output)
            backwards.append(backward)
        output = _affine(*self.layers[-1], incoming[-1])
        signals = [self._output_signal(output, targets.reshape(*inputs.shape[:2], -1).mT)]
        for (weight, _), backward in zip(self.layers[:0:-1], backwards[::-1], strict=True):
            signals.insert(0, backward(_affine(weight.mT, None, signals[0])))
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

    def outputs(self, module: nn.Module, runs: list[int], batches: Iterable[Tensor]) -> Tensor:
        """Return some runs' outputs (runs, rows, ...) on the same inputs. Their first layers make one wide product."""
        (first, bias), *later = [(weight[runs], None if bias is None else bias[runs]) for weight, bias in self.layers]
        wide = first.flatten(0, 1)[None], None if bias is None else bias.view(1, -1, 1)
        found = []
        for inputs in batches:
            output = _affine(*wide, inputs.flatten(1).T[None]).view(len(runs), -1, len(inputs))
            for activation, layer in zip(self.activations, later, strict=True):
                output = _affine(*layer, _activated(activation, output)[0])
            found.append(output)
        return torch.cat(found, 2).mT

    def _output_signal(self, output: Tensor, targets: Tensor) -> Tensor:
        width = output.shape[1]
        if self.criterion == "squared":
            return output.sub_(targets).mul_(2 / width)
        if width == 1:
            return output.sigmoid_().sub_(targets)
        return output.softmax(1).scatter_add_(1, targets, output.new_full(targets.shape, -1.0))
