"""`measure`, which describes one trained classifier on its training data, and the `Measures` that it returns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mitrain.arguments import check_counts, check_sizes, whole
from mitrain.document import Cell, Curve, Curves, Document, Histogram, Table, number_text
from mitrain.errors import InputError
from mitrain.estimate import Floats, finite_or_none
from mitrain.margins.all_layer import Ball, Norm, Search, check_norm
from mitrain.margins.layers import HookedModel, Layers, as_labels, example_norms, margin_of
from mitrain.margins.spectral import SpectralProduct, Weights, distance_factor
from mitrain.nn.modules import takes_indices, uses_batch_statistics
from mitrain.nn.tensors import as_logits, as_tensor, evaluating
from mitrain.notices import Notice
from mitrain.render.result import Result

if TYPE_CHECKING:
    import pandas as pd

_QUANTILE_OF_CORRECT = 0.1
_RELATIVE_RADIUS = 0.01
_JACOBIAN_ENTRIES = 2**25
_LARGEST_BATCH = 512
_MEASURES = {
    "leading_term": ("data-dependent leading term", "Σ max‖h‖ max‖J‖ / (γ√n)"),
    "spectral_measure": ("spectral", "Π ‖W‖ / (γ√n)"),
    "full_spectral_measure": ("full spectral", "spectral × rms‖x‖ × (Σ (‖Wᵀ − Mᵀ‖₂,₁ / ‖W‖)^(2/3))^(3/2)"),
    "all_layer_measure": ("all-layer", "1 / (all-layer margin × √n)"),
    "robust_all_layer_measure": ("robust all-layer", "1 / (robust all-layer margin × √n)"),
}
_SEARCHED = "All-layer margins come from a local search, which can only overestimate them."
_CAVEAT = (
    "These are complexity measures, for comparing networks on the same data. They omit the constants and conditions "
    "of their theorems, so they say nothing on their own about the size of the test error."
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Measures(Result):
    """Complexity measures of one classifier. Arrays have a row per example and, if two-dimensional, a column per layer.

    Attributes:
        layers: The hidden layers, in the order of their calls.
        margin: The correct logit less the largest other.
        hidden_norm: ‖h_i‖, the Euclidean norm of each layer's output.
        jacobian_norm: ‖J_i‖, the operator norm of the logits' Jacobian by that output.
        margin_gradient_norm: The norm of the margin's gradient there; the Jacobian penalty thresholds its square.
        all_layer_margin: The least perturbation of all layers found to cause a mistake; never below the true least.
            None if the search was skipped.
        robust_all_layer_margin: The same at the worst input found within `radius`, in `norm`. None at radius 0.
        quantile: The quantile of the margins that serves as γ.
        spectral_product: The product of the operator norms, in which a residual block counts 1 + its branch.
        operator_norms: Its factors, each with its module's name.
        distance_factor: (Σ_i (‖W_iᵀ − M_iᵀ‖_{2,1} / ‖W_i‖)^(2/3))^(3/2), M_i being the reference's weights or zero.
        input_norm: The root mean square of the inputs' Euclidean norms.
    """

    layers: tuple[str, ...]
    margin: Floats
    hidden_norm: Floats
    jacobian_norm: Floats
    margin_gradient_norm: Floats
    all_layer_margin: Floats | None = None
    robust_all_layer_margin: Floats | None = None
    quantile: float
    radius: float
    norm: str
    search_steps: int
    spectral_product: float
    operator_norms: tuple[tuple[str, float], ...]
    distance_factor: float = math.nan
    input_norm: float = math.nan
    _uncounted: tuple[str, ...] = ()
    _probabilities: bool = False

    @property
    def n(self) -> int:
        return len(self.margin)

    @property
    def train_error(self) -> float:
        """The share of examples without a positive margin."""
        return float(np.mean(self.margin <= 0))

    @property
    def gamma(self) -> float:
        """The margin at `quantile`."""
        return _quantile(self.margin, self.quantile)

    @property
    def leading_term(self) -> float:
        """Σ_i max‖h_i‖ max‖J_i‖ / (γ√n), with maxima over all the examples (Wei and Ma 2019)."""
        return self._over(float(self.hidden_norm.max(axis=0) @ self.jacobian_norm.max(axis=0)), self.gamma)

    @property
    def spectral_measure(self) -> float:
        """Π_i ‖W_i‖ / (γ√n), after Bartlett, Foster and Telgarsky (2017)."""
        return self._over(self.spectral_product, self.gamma)

    @property
    def full_spectral_measure(self) -> float:
        """Bartlett et al.'s whole leading term: `spectral_measure` times `input_norm` and `distance_factor`."""
        return self._over(self.input_norm * self.spectral_product * self.distance_factor, self.gamma)

    @property
    def all_layer_measure(self) -> float | None:
        """1 / (m√n), m being the all-layer margin at `quantile`."""
        return self._inverse(self.all_layer_margin)

    @property
    def robust_all_layer_measure(self) -> float | None:
        """1 / (m√n), m being the robust all-layer margin at `quantile`."""
        return self._inverse(self.robust_all_layer_margin)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        found = [Notice("margins_of_probabilities")] if self._probabilities else []
        if idle := [name for name, norms in zip(self.layers, self.jacobian_norm.T, strict=True) if not norms.any()]:
            found.append(Notice("idle_layers", layers=str(idle)))
        if self.gamma <= 0:
            found.append(Notice("margin_not_positive", quantile=self.quantile, error=self.train_error))
        elif self.robust_all_layer_margin is not None and self.robust_all_layer_measure == math.inf:
            found.append(Notice("robust_margin_not_positive", share=np.mean(self.robust_all_layer_margin <= 0)))
        if self._uncounted:
            found.append(Notice("no_operator_norm", layers=", ".join(self._uncounted)))
        return tuple(found)

    def rows(self) -> pd.DataFrame:
        """Every per-example number, one row per example."""
        import pandas as pd

        columns = dict(self._margins())
        for name, values in self._norms().items():
            columns |= {f"{name}[{layer}]": column for layer, column in zip(self.layers, values.T, strict=True)}
        return pd.DataFrame(columns).rename_axis("example")

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: what is infinite or was skipped is null."""
        setup = ("n", "quantile", "radius", "norm", "search_steps")
        factors = ("spectral_product", "distance_factor", "input_norm")
        arrays = self._margins() | self._norms()
        return {
            "format": 1,
            "kind": "complexity_measures",
            "setup": {name: getattr(self, name) for name in setup} | {"layers": list(self.layers)},
            "train_error": self.train_error,
            "gamma": self.gamma,
            "measures": {name: finite_or_none(getattr(self, name)) for name in _MEASURES},
            **{name: finite_or_none(getattr(self, name)) for name in factors},
            "operator_norms": [{"module": name, "norm": finite_or_none(norm)} for name, norm in self.operator_norms],
            "per_example": {name: np.where(np.isfinite(a), a, np.array(None)).tolist() for name, a in arrays.items()},
            "warnings": list(self.warnings),
        }

    def _over(self, capacity: float, margin: float) -> float:
        return capacity / (margin * math.sqrt(self.n)) if margin > 0 else math.inf

    def _inverse(self, margins: Floats | None) -> float | None:
        return None if margins is None else self._over(1.0, _quantile(margins, self.quantile))

    def _margins(self) -> dict[str, Floats]:
        names = ("margin", "all_layer_margin", "robust_all_layer_margin")
        return {name: values for name in names if (values := getattr(self, name)) is not None}

    def _norms(self) -> dict[str, Floats]:
        return {name: getattr(self, name) for name in ("hidden_norm", "jacobian_norm", "margin_gradient_norm")}

    def _document(self) -> Document:
        margins = {name.replace("all_layer", "all-layer").replace("_", " "): a for name, a in self._margins().items()}
        hidden, jacobian = self.hidden_norm.max(axis=0), self.jacobian_norm.max(axis=0)
        penalized = np.median(self.margin_gradient_norm**2, axis=0)
        found = [(title, getattr(self, name), formula) for name, (title, formula) in _MEASURES.items()]
        measures = [row for row in found if row[1] is not None]
        facts: list[tuple[str, Cell]] = [("examples", self.n), ("training error", self.train_error)]
        facts += [("margin quantile", self.quantile), ("margin γ", self.gamma)]
        facts += [(f"robust radius ({self.norm})", self.radius)] if self.radius else []
        places = list(range(1, len(self.layers) + 1))
        curves = [Curve("hidden layer", places, hidden.tolist()), Curve("Jacobian", places, jacobian.tolist())]
        log_y = bool(min(hidden.min(), jacobian.min()) > 0)
        norms = Curves(title="Largest norms by layer", x_axis="layer", y_axis="norm", curves=curves, log_y=log_y)
        histograms = [
            Histogram(title=name.capitalize(), axis=name, values=values[np.isfinite(values)].tolist())
            for name, values in margins.items()
        ]
        levels = (0, self.quantile, 0.5, 1)
        spread: list[list[Cell]] = [[name, *(_quantile(a, q) for q in levels)] for name, a in margins.items()]
        by_layer = list(zip(self.layers, hidden, jacobian, hidden * jacobian, penalized, strict=True))
        searched = [_SEARCHED] if self.search_steps else []
        return Document(
            title="Margins and complexity measures",
            conclusion=(
                f"The data-dependent complexity measure is {number_text(self.leading_term)} and the spectral one "
                f"{number_text(self.spectral_measure)}, with the margin taken at quantile {self.quantile:.3g}."
            ),
            facts=facts,
            tables=[
                Table("Complexity measures", ["measure", "value", "formula"], measures),
                Table("Margins", ["kind", "least", "at the quantile", "median", "largest"], spread, searched),
                Table("Layers", ["layer", "max ‖h‖", "max ‖J‖", "product", "median ‖∇margin‖²"], by_layer),
                Table("Operator norms", ["module", "norm"], self.operator_norms, detail=True),
            ],
            warnings=self.warnings,
            notes=[_CAVEAT],
            charts=[norms, *histograms],
            settings=[("search steps", self.search_steps)],
        )


def _quantile(values: Floats, level: float) -> float:
    """Return the linearly interpolated quantile. Next to an infinite value it is infinity, where numpy gives NaN."""
    low, high = np.quantile(values, level, method="lower"), np.quantile(values, level, method="higher")
    if math.isinf(high):
        return math.inf
    return float(low + (high - low) * (level * (len(values) - 1) % 1))


def measure(
    model: nn.Module,
    inputs: Tensor | ArrayLike,
    labels: Tensor | ArrayLike,
    *,
    layers: Layers | None = None,
    quantile: float | None = None,
    radius: float | None = None,
    norm: Norm = "l2",
    search_steps: int = 6,
    batch_size: int | None = None,
    reference: nn.Module | None = None,
) -> Measures:
    """Margins, hidden-layer norms and Jacobian norms of a classifier, and the complexity measures made from them.

    The model is measured in eval mode, on its own device. Its modes, hooks, buffers and gradients are left as found.

    Args:
        model: Maps a batch to logits: one column per class, or a single logit for class 1 of two.
        inputs, labels: The training examples along the first axis, and their class indices.
        layers: Modules of the model, or their names. By default its normalization layers, else its blocks.
        quantile: Which quantile of all the margins serves as γ; 0 is the least margin. By default the one that
            leaves out the misclassified examples and the lowest tenth of the rest.
        radius, norm: The ball of inputs for the robust all-layer margin, in the `l2` or `linf` norm. By default the
            radius is a hundredth of the inputs' median norm. 0 skips that search.
        search_steps: Steps of the search for the all-layer margins, which is most of the cost. 0 skips it.
        batch_size: Examples at a time. By default up to 512, fewer where their Jacobians would pass 2²⁵ numbers.
        reference: The same architecture with weights that ignore the data, such as a copy made before training.
            Bartlett et al.'s full measure counts the distance from these, or by default from zero.
    """
    check_sizes(zero=True, quantile=quantile, radius=radius)
    if quantile is not None and quantile > 1:
        raise InputError(f"quantile is {quantile!r}, but it is a fraction from 0 to 1, such as 0.1.")
    check_norm(norm)
    check_counts(batch_size=batch_size)
    search_steps = whole("search_steps", search_steps, least=0)
    network = HookedModel(model, layers)
    data = _Inputs(as_tensor(inputs, "inputs").detach(), model)
    full_precision = torch.autocast(data.device.type, enabled=False)
    with _evaluating(network), torch.inference_mode(False), torch.enable_grad(), full_precision:
        example = data.rows(0, 1)
        network.threshold = 0.5 if network.ends_in_sigmoid(example) else 0.0
        first = network.run(example)
        targets = as_labels(labels, first.rows, data.count)
        if not data.continuous and (radius or not first.widths):
            raise InputError(
                "inputs holds integer indices, around which there is no ball and by which nothing is differentiable. "
                "Leave radius out and name hidden layers, or measure the model after its embedding."
            )
        entries = max(first.rows.shape[1], 2) * (sum(first.widths) + data.values[0].numel())
        size = batch_size or int(np.clip(_JACOBIAN_ENTRIES // entries, 1, _LARGEST_BATCH))
        typical = float(data.norms(norm, size).median())
        radius = _RELATIVE_RADIUS * typical if radius is None else float(radius)
        search = Search(network, first.widths, search_steps, Ball(radius, norm) if radius and search_steps else None)

        spectral = SpectralProduct(network.model, example)
        factor = distance_factor(spectral.weights, None if reference is None else _weights_of(reference, example))
        input_norm = float(data.norms("l2", size).double().square().mean().sqrt()) if data.continuous else 1.0
        starts = range(0, data.count, size)
        batches = [search.measure(data.rows(at, size), targets[at : at + size], first=at) for at in starts]

    arrays = {name: torch.cat([batch[name] for batch in batches]).double().numpy(force=True) for name in batches[0]}
    _check_alone(as_logits(first.rows.detach()), targets[:1], arrays["margin"])
    return Measures(
        layers=network.names_of(first.layers) or ("input",),
        quantile=_default_quantile(arrays["margin"]) if quantile is None else float(quantile),
        radius=radius if search.ball else 0.0,
        norm=norm,
        search_steps=search_steps,
        spectral_product=spectral.product,
        operator_norms=tuple(spectral.factors),
        distance_factor=factor,
        input_norm=input_norm,
        _uncounted=tuple(sorted(spectral.uncounted)),
        _probabilities=bool(network.threshold) or _are_probabilities(first.rows[0].detach(), arrays["margin"], targets),
        **arrays,
    )


def _weights_of(reference: nn.Module, example: Tensor) -> list[Weights]:
    if not isinstance(reference, nn.Module):
        raise InputError(
            f"reference is a {type(reference).__name__}, but it must be a module like the model. "
            "Keep copy.deepcopy(model) before training, or load a state_dict into a new module."
        )
    network = HookedModel(reference, None)
    with _evaluating(network):
        try:
            return SpectralProduct(network.model, example).weights
        except RuntimeError as error:
            raise InputError(
                f"reference fails on the model's inputs: {error}. Give it the model's architecture, dtype and device."
            ) from error


def _check_alone(logits: Tensor, label: Tensor, margins: Floats) -> None:
    """`logits` are the first example's alone, and `margins` were measured in batches."""
    rounding = 8 * torch.finfo(logits.dtype).eps * abs(float(logits[0, label]))
    size = max(abs(margins[0]), np.median(np.abs(margins)))
    if abs(float(margin_of(logits, label)) - margins[0]) > 0.01 * size + rounding:
        raise InputError(
            "In eval mode, the model's output for an example depends on chance or on the rest of its batch, so no "
            "example has a margin of its own. Remove the noise or the batch statistics."
        )


def _are_probabilities(first_output: Tensor, margins: Floats, labels: Tensor) -> bool:
    if len(first_output) > 1:
        return bool(first_output.min() >= 0 and (first_output.sum() - 1).abs() < 1e-5)
    outputs = margins * (2 * labels.cpu().numpy() - 1)
    return bool(outputs.min() >= 0 and outputs.max() <= 1)


class _Inputs:
    """The caller's inputs, handed out a batch at a time on the model's device and in its precision."""

    def __init__(self, values: Tensor, model: nn.Module) -> None:
        if values.ndim < 1 or values.numel() == 0:
            raise InputError(f"inputs has shape {tuple(values.shape)}. Pass at least one example, one to a row.")
        state = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
        self._like = state[0] if state else values
        if self._like.dtype not in (torch.float32, torch.float64):
            raise InputError(f"The model computes in {self._like.dtype}, too coarse for margins. Pass model.float().")
        if not all(t.isfinite().all() for t in model.parameters()):
            raise InputError("The model's weights hold NaN or infinity, so training diverged. Measure a checkpoint.")
        self.values, self.count, self.device = values, len(values), self._like.device
        self.continuous = values.is_floating_point() or not takes_indices(model)

    def rows(self, start: int, size: int) -> Tensor:
        dtype = self._like.dtype if self.continuous else self.values.dtype
        return self.values[start : start + size].to(self.device, dtype, copy=True)

    def norms(self, norm: Norm, size: int) -> Tensor:
        """Return each input's norm, or a single zero for token indices. Raise `InputError` on NaN or infinity."""
        if not self.continuous:
            return torch.zeros(1)
        batches = (self.rows(start, size) for start in range(0, self.count, size))
        norms = torch.cat([example_norms(rows, 2 if norm == "l2" else np.inf) for rows in batches])
        if not norms.isfinite().all():
            raise InputError(
                f"inputs holds NaN or infinity, first in example {int((~norms.isfinite()).nonzero()[0])}. "
                "Pass the inputs as the model saw them in training, after any imputation."
            )
        return norms


@contextmanager
def _evaluating(network: HookedModel) -> Iterator[None]:
    with evaluating(network.model), torch.enable_grad():
        if coupled := [name for module, name in network.names.items() if uses_batch_statistics(module)]:
            raise InputError(
                f"{coupled} normalize by the batch even in eval mode, so no example has a margin of its own. "
                "Train with track_running_stats=True."
            )
        yield


def _default_quantile(margins: Floats) -> float:
    count, wrong = len(margins), int((margins <= 0).sum())
    if not 0 < wrong < count:
        return _QUANTILE_OF_CORRECT
    return (wrong + _QUANTILE_OF_CORRECT * (count - wrong - 1)) / (count - 1)
