"""A torch module as a function of one flat weight vector, and its predictions under Gaussian weights.

A weight tensor is read as a matrix with a row for each output, and its noise is U (std ∘ ε) Vᵀ. The prior is isotropic
within a tensor, so the KL is that of independent weights with the same `std`, provided that U and V are orthogonal.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from mitrain.certify.examples import LabelledTensors, checked_output_shape
from mitrain.errors import InputError
from mitrain.nn.modules import check_precision, takes_indices, trainable
from mitrain.nn.predictor import FixedModule
from mitrain.nn.tensors import agree, as_logits, seeded, top_class
from mitrain.rows import nested_items

ROWS_AT_ONCE = 512
WEIGHTS_AT_ONCE = 2**22


class Axes(NamedTuple):
    """U and V, with an axis in each column. None stands for the identity."""

    outputs: Tensor | None = None
    inputs: Tensor | None = None

    def to_weights(self, coordinates: Tensor) -> Tensor:
        """U C Vᵀ."""
        if self.outputs is None and self.inputs is None:
            return coordinates
        matrix = coordinates.flatten(1)
        matrix = matrix if self.outputs is None else self.outputs @ matrix
        return (matrix if self.inputs is None else matrix @ self.inputs.T).reshape(coordinates.shape)

    def from_weights(self, weights: Tensor) -> Tensor:
        """Uᵀ W V."""
        return Axes(*(None if side is None else side.T for side in self)).to_weights(weights)

    def draw(self, mean: Tensor, std: Tensor) -> Tensor:
        return mean + self.to_weights(std * torch.randn_like(std))


class GaussianModule(FixedModule):
    """A classifier in eval mode. Parameters that require gradients are its weights; all other state stays fixed."""

    def __init__(self, module: nn.Module, blank: Tensor, *, indices: bool = False) -> None:
        check_precision(module)
        super().__init__(module.eval(), blank, indices=indices or takes_indices(module))
        self.names, self._parameters = list(trainable(module)), list(trainable(module).values())
        if self.device.type not in ("cpu", "cuda"):
            raise InputError(f"The module is on {self.device}, but certificates need the CPU or CUDA. Build it there.")
        if len(checked_output_shape(self)) > 1:
            raise InputError(
                f"The module returned shape {self.output_shape} for a row, but it must return logits: one for each "
                "class, or a single one for two classes."
            )
        try:
            with torch.no_grad():
                self.run(blank)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(f"The module must take one row alone in eval mode, but it failed: {error}") from error
        self.classes = max((2, *self.output_shape))
        self.state = _state(module)
        # `state_dict` leaves out the buffers that are not persistent.
        self._watched = {name: value.to("cpu", copy=True) for name, value in module.named_buffers()} | self.state
        self.sizes = [value.numel() for value in self._parameters]
        self._dense, self.vectorized = self._probe()
        self.drawn_per_row = sum(size for place, size in enumerate(self.sizes) if place not in self._dense)
        self.rows_at_once = min(ROWS_AT_ONCE, max(1, WEIGHTS_AT_ONCE // max(1, self.drawn_per_row)))
        self._at_rest = self.fingerprint(self.weights())
        self._check_tensors()

    def holding(self, state: Mapping[str, Tensor]) -> "GaussianModule":
        """Load `state` into this network's module, in place, and return a new `GaussianModule` around that module."""
        self.module.load_state_dict(state)
        return GaussianModule(self.module, self.blank)

    def weights(self) -> Tensor:
        return torch.cat([value.detach().reshape(-1) for value in self._parameters])

    def parts(self, weights: Tensor) -> list[Tensor]:
        """Views of a flat vector, one for each weight tensor."""
        pieces = zip(weights.split_with_sizes(self.sizes), self._parameters, strict=True)
        return [piece.view(value.shape) for piece, value in pieces]

    @torch.no_grad()
    def fixed_error(self, examples: LabelledTensors) -> float:
        """The error of the module as it stands, without noise."""
        forward = partial(self._call, self.parts(self.weights()))
        return sum(
            int((top_class(self.each_row(forward, rows)[:, 0]) != labels).sum())
            for rows, labels in examples.blocks(ROWS_AT_ONCE, self.device)
        ) / len(examples)

    def per_weight(self, per_tensor: Tensor) -> Tensor:
        return torch.cat([value.expand(size) for value, size in zip(per_tensor, self.sizes, strict=True)])

    def logits(self, weights: Tensor, rows: Tensor) -> Tensor:
        """Return the logits at these weights. They are copied, since an embedding with max_norm overwrites them."""
        return self._call([part.clone() for part in self.parts(weights)], rows)

    def fingerprint(self, weights: Tensor) -> Tensor:
        """Logits on fixed rows, one a call, which tell this function from another of the same shapes."""
        with seeded(np.random.default_rng(0)):
            return self.probe(partial(self.logits, weights), self.classes).to(self.dtype)

    def matches(self, weights: Tensor, fingerprint: Tensor) -> bool:
        return agree(self.fingerprint(weights), fingerprint)

    @torch.no_grad()
    def mixes_rows(self) -> bool:
        """Whether a row's logits depend on the other rows of its batch."""
        ones, firsts = torch.ones_like(self.blank), []
        for other in (ones, self.blank):
            with seeded(np.random.default_rng(0)):
                firsts.append(self.logits(self.weights(), torch.cat([ones, other]))[:1])
        return not agree(*firsts)

    def check_unchanged(self) -> None:
        """Raise if the module's state or its outputs on fixed rows have changed since this network was built."""
        self._check_tensors()
        if not self.matches(self.weights(), self._at_rest):
            raise InputError(
                "With the same weights, the module computes another function than before it met the rows. What it "
                "stores about them is not counted in the KL, so no certificate would hold. Remove that state."
            )

    def _check_tensors(self) -> None:
        for name, value in (dict(self.module.named_buffers()) | _state(self.module)).items():
            before = self._watched.get(name)
            if before is None or before.shape != value.shape or not before.allclose(value.cpu(), 0, 0, equal_nan=True):
                raise InputError(
                    f"The module changes its own '{name}' in eval mode. What it stores about the data would escape "
                    "the KL, and no certificate would hold. Freeze that state."
                )

    @torch.no_grad()
    def predict(self, sampler: Callable[[Tensor], Tensor], rows: Tensor, index: Tensor) -> Tensor:
        """Labels for `rows[index]`, each from a draw of its own. The module gets one row a call, so none can mix."""
        batches = torch.split(index, self.rows_at_once)
        return torch.cat([top_class(self.each_row(sampler, rows[batch])[:, 0]).cpu() for batch in batches])

    def each_row(self, function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
        """Stack `function` over batches of one row, with independent randomness."""
        singles = [part.unsqueeze(1) for part in parts]
        if self.vectorized:
            return _vmap(function, *singles)
        return torch.stack([function(*single) for single in zip(*singles, strict=True)])

    def _call(self, parts: Sequence[Tensor], rows: Tensor) -> Tensor:
        weights = dict(zip(self.names, parts, strict=True))
        return as_logits(self.run(rows, lambda inputs: torch.func.functional_call(self.module, weights, (inputs,))))

    def sampler(self, mean: Tensor, std: Tensor, axes: Mapping[int, Axes]) -> Callable[[Tensor], Tensor]:
        """Return a function from rows to sampled logits. They are exact for each row, but correlated across rows."""
        means, stds = self.parts(mean), self.parts(std)
        turns = [axes.get(place, Axes()) for place in range(len(means))]
        spreads = {id(means[place]): (stds[place].square(), turns[place]) for place in self._dense}

        def draw(rows: Tensor) -> Tensor:
            tensors = zip(means, stds, turns, strict=True)
            weights = [part if id(part) in spreads else turn.draw(part, spread) for part, spread, turn in tensors]
            with _PreActivations(spreads) as layers:
                logits = self._call(weights, rows)
            if len(rows) == 1 and layers.exact() != spreads.keys():
                raise InputError("The module uses its layers differently from call to call. Remove that state.")
            return logits

        return draw

    @torch.no_grad()
    def _probe(self) -> tuple[list[int], bool]:
        """The weights whose pre-activations may be sampled in their place, and whether `vmap` can run the module.

        `vmap` rejects control flow that depends on the data, so what it does with the blank row it does with any.
        """
        weights = self.parts(self.weights())
        layers = _PreActivations({id(part): (torch.zeros_like(part), Axes()) for part in weights if part.ndim == 2})

        def run(row: Tensor) -> Tensor:
            self._call([part + 0 * torch.randn_like(part) for part in weights], row)
            with layers:
                return self._call(weights, row)

        try:
            _vmap(run, torch.stack([self.blank] * 2))
        except RuntimeError:
            return [], False
        return [place for place, part in enumerate(weights) if id(part) in layers.exact()], True


def _state(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(f"The module's state '{name}' is no tensor, so only pickle could save it. Use a buffer.")
    return {name: value.to("cpu", copy=True) for name, value in state.items()}


def _vmap(function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        stacked: Tensor = torch.vmap(function, randomness="different")(*parts)
    return stacked


class _PreActivations(TorchFunctionMode):
    """Samples a dense layer's Gaussian output instead of its weights (Kingma, Salimans and Welling 2015).

    That has the same law only if the weights multiply one vector, once, and nothing else reads them. So every torch
    call that touches them is counted.
    """

    def __init__(self, spreads: Mapping[int, tuple[Tensor, Axes]]) -> None:
        """`spreads` gives the variances and axes of a weight matrix, by its id."""
        self._spreads = spreads
        self._uses: Counter[int] = Counter()
        self._single_products: set[int] = set()

    def exact(self) -> set[int]:
        return {key for key in self._single_products if self._uses[key] == 1}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Size | torch.dtype | torch.device):
            self._uses.update(id(value) for value in nested_items([args, kwargs]) if id(value) in self._spreads)
        if func is not linear or len(args) < 2 or id(args[1]) not in self._spreads:
            return result
        if args[0].numel() == args[1].shape[1]:
            self._single_products.add(id(args[1]))
        variances, axes = self._spreads[id(args[1])]
        inputs = args[0] if axes.inputs is None else args[0] @ axes.inputs
        # The floor keeps the root's gradient finite on a row of zeros.
        std = linear(inputs.square(), variances).clamp_min(torch.finfo(variances.dtype).tiny).sqrt()
        noise = std * torch.randn_like(result)
        return result + (noise if axes.outputs is None else noise @ axes.outputs.T)
