"""The product of a network's operator norms, and the (2, 1) factor of Bartlett, Foster and Telgarsky (2017).

Along a chain the norms multiply. Where branches are added their products add, so a residual block counts
1 + ‖branch‖, and where they are concatenated they add in squares. Activations and max pooling count 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mitrain.errors import InputError
from mitrain.rows import nested_items

Map = Callable[[Tensor], Tensor]

_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_AVERAGES = {f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)}
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "einsum", "mul"}
_AFFINE = _CONVOLUTIONS | _AVERAGES | _PRODUCTS | {"mean", "sum", "interpolate", "div", "truediv"}
_SUMS = {"add", "sub", "radd", "rsub", "iadd", "isub"}
_CONCATENATIONS = {"cat", "concat", "concatenate", "stack", "hstack"}
_STANDARDIZERS = {"layer_norm", "group_norm", "instance_norm", "rms_norm"}
_LARGEST_DECOMPOSED = 512
_ELEMENTWISE_WEIGHTS = {"prelu", "embedding", "to", "type_as"}


@dataclass(frozen=True)
class Weights:
    """One use of a weight tensor as a matrix A. From a tensor like `values`, `row_norms` gives the terms of ‖Aᵀ‖₂,₁."""

    values: Tensor
    norm: float
    row_norms: Map


@torch.no_grad()
def distance_factor(layers: list[Weights], references: list[Weights] | None) -> float:
    """(Σ_i (‖A_iᵀ − M_iᵀ‖_{2,1} / ‖A_i‖)^(2/3))^(3/2). Without references, M_i = 0."""
    differences = [layer.values for layer in layers]
    if references is not None:
        own, other = ([tuple(layer.values.shape) for layer in each] for each in (layers, references))
        if own != other:
            raise InputError(
                f"reference applies weights of the shapes {other}, but the model applies {own}. "
                "Pass the same architecture, such as copy.deepcopy(model) from before training."
            )
        differences = [layer.values - start.values for layer, start in zip(layers, references, strict=True)]
    ratios = (
        float(layer.row_norms(difference).sum()) / layer.norm
        for layer, difference in zip(layers, differences, strict=True)
        if layer.norm
    )
    return math.pow(sum(math.pow(ratio, 2 / 3) for ratio in ratios), 3 / 2)


@dataclass(frozen=True)
class _Reached:
    """A tensor that depends on the input. Holding it keeps its id from being reused."""

    tensor: Tensor
    product: float
    padded_from: tuple[_Reached, Map] | None = None


class SpectralProduct(TorchFunctionMode):
    """Follows the forward pass of a model in eval mode on `example`, a batch of one.

    `factors` pairs each operation's module with its norm. `uncounted` names the operations that have none.
    """

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        source = example.clone()
        self.reached = {id(source): _Reached(source, 1.0)}
        self.inside: list[str] = []
        self.factors: list[tuple[str, float]] = []
        self.uncounted: set[str] = set()
        self.weights: list[Weights] = []
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: self.inside.append(name)))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with torch.no_grad(), self:
                output = model(source)
        self.product = self.reached[id(output)].product if id(output) in self.reached else 0.0
        self.reached.clear()

    def _leave(self, *_: object) -> None:
        self.inside.pop()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = [self.reached[id(t)] for t in _tensors([args, kwargs]) if id(t) in self.reached]
        result = func(*args, **kwargs)
        name = func.__name__.strip("_")
        outputs = _tensors(args[0] if name == "setitem" else result)
        if sources and outputs:
            operation = _Operation(name, func, args, kwargs)
            first = sources[0]
            padding = (first, operation.applied_to(first.tensor)) if name == "pad" else None
            product = self._product(operation, sources)
            self.reached |= {id(output): _Reached(output, product, padding) for output in outputs}
        return result

    def _product(self, operation: _Operation, sources: list[_Reached]) -> float:
        name, products = operation.name, [source.product for source in sources]
        if name in _SUMS or name == "setitem":
            scaled = operation.argument(1, "other")
            alpha = abs(operation.kwargs.get("alpha", 1))
            return sum(source.product * (alpha if source.tensor is scaled else 1) for source in sources)
        if name in _CONCATENATIONS:
            return math.hypot(*products)
        constants = [t for t in _tensors([operation.args, operation.kwargs]) if id(t) not in self.reached]
        has_weights = any(t.requires_grad or isinstance(t, nn.Parameter) for t in constants)
        if len(sources) == 1 and (found := self._factor(operation, sources[0])):
            self.factors.append((self.inside[-1] or name, found[0]))
            if weights := operation.weights(sources[0].tensor, constants, found[0]):
                self.weights.append(weights)
            return found[0] * found[1].product
        mixes = name in _AFFINE or name in ("linear", "scaled_dot_product_attention")
        if mixes or (has_weights and name not in _ELEMENTWISE_WEIGHTS):
            self.uncounted.add(name)
        return max(products)

    def _factor(self, operation: _Operation, source: _Reached) -> tuple[float, _Reached] | None:
        """Return the operator norm and the input that it applies to (before any padding), or None if it has no norm."""
        name, argument = operation.name, operation.argument
        if name == "linear":
            matrix = torch.atleast_2d(argument(1, "weight")).double()  # type: ignore[no-untyped-call]
            if min(matrix.shape) > _LARGEST_DECOMPOSED:  # Iteration is then faster than a full decomposition.
                return _affine_norm(matrix.detach().mv, matrix[0]), source
            return float(torch.linalg.matrix_norm(matrix, 2)), source
        if name in _STANDARDIZERS:
            self.uncounted.add(name)
        if name == "batch_norm" or name in _STANDARDIZERS:
            gain = operation.gain()
            return 1.0 if gain is None else float(gain.abs().max()), source
        is_divisor = name == "div" and argument(0, "input") is not source.tensor
        if name not in _AFFINE or is_divisor or not source.tensor.is_floating_point():
            return None
        apply = operation.applied_to(source.tensor)
        if source.padded_from:
            # Circular and reflected padding are calls of their own, but part of the convolution's operator.
            origin, pad = source.padded_from
            return _affine_norm(lambda x: apply(pad(x)), origin.tensor), origin
        return _affine_norm(apply, source.tensor), source


@dataclass(frozen=True)
class _Operation:
    name: str
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def applied_to(self, varied: Tensor) -> Map:
        """This call as a function of one of its tensors."""
        return lambda value: self._replacing({id(varied): value})

    def gain(self) -> Tensor | None:
        """What a normalization multiplies by."""
        weight: Tensor | None = self.argument(3 if self.name in ("batch_norm", "instance_norm") else 2, "weight")
        if self.name != "batch_norm":
            return weight
        deviation: Tensor = (self.argument(2, "running_var") + self.argument(7, "eps", 1e-5)).sqrt()
        return (1 if weight is None else weight) / deviation

    def weights(self, source: Tensor, constants: list[Tensor], norm: float) -> Weights | None:
        """Return the operation's weights as a matrix, or None if it has none, as in pooling."""
        if self.name == "batch_norm" or self.name in _STANDARDIZERS:
            if (gain := self.gain()) is None:
                return None
            # A diagonal matrix, whose entries repeat the gain.
            return Weights(gain, norm, lambda own: own.abs().reshape(-1).expand(source.numel() // own.numel(), -1))
        if not constants or self.name not in {"linear", *_CONVOLUTIONS, *_PRODUCTS}:
            return None
        weight, ones = constants[-1] if self.name in _PRODUCTS else self.argument(1, "weight"), torch.ones_like(source)
        unbiased = {id(constant): torch.zeros_like(constant) for constant in constants} | {id(source): ones}
        # With squared weights and an input of ones, each output is the squared norm of its row of the matrix.
        return Weights(weight, norm, lambda value: self._replacing(unbiased | {id(weight): value.square()}).sqrt())

    def _replacing(self, values: dict[int, Tensor]) -> Tensor:
        args = [values.get(id(item), item) for item in self.args]
        result: Tensor = self.func(*args, **{key: values.get(id(item), item) for key, item in self.kwargs.items()})
        return result


def _tensors(nest: Any) -> list[Tensor]:
    return [item for item in nested_items(nest) if isinstance(item, Tensor)]


def _affine_norm(apply: Map, like: Tensor) -> float:
    """The largest singular value of an affine map's linear part A, by Lanczos iteration on AᵀA."""
    with torch.enable_grad():
        point = torch.zeros_like(like, requires_grad=True)
        image = apply(point.clone())
        if not image.requires_grad:
            return 0.0
        # Differentiating Aᵀu by u gives A without its bias, whose subtraction would cost digits.
        dual = torch.zeros_like(image, requires_grad=True)
        (transposed,) = torch.autograd.grad(image, point, dual, create_graph=True)

    def gram(vector: NDArray[np.float64]) -> NDArray[np.float64]:
        forth = torch.autograd.grad(transposed, dual, torch.tensor(vector).to(like).view(like.shape), retain_graph=True)
        (back,) = torch.autograd.grad(image, point, forth, retain_graph=True)
        return back.double().cpu().numpy().ravel()

    start = np.random.default_rng(0).standard_normal(like.numel())
    once = gram(start)
    if len(start) == 1 or not once.any():
        return math.sqrt(once[0] / start[0])
    operator = LinearOperator((len(start), len(start)), matvec=gram, dtype=np.float64)
    return math.sqrt(eigsh(operator, k=1, which="LA", v0=start, tol=1e-5, return_eigenvectors=False)[0])
