"""What `measure` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mitrain.document import Cell, Curve, Curves, Document, Histogram, Table, number_text
from mitrain.estimate import Floats, finite_or_none
from mitrain.notices import Notice
from mitrain.render.result import Result

if TYPE_CHECKING:
    import pandas as pd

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
        measures = [[title, getattr(self, name), formula] for name, (title, formula) in _MEASURES.items()]
        measures = [row for row in measures if row[1] is not None]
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
        spread = [[name, *(_quantile(a, q) for q in (0, self.quantile, 0.5, 1))] for name, a in margins.items()]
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
