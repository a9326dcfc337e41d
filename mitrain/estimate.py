"""Measured numbers and bounds, each with its interval."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mitrain.notices import Notice

Kind = Literal["exact", "estimate", "upper", "lower", "infinite"]
Target = Literal["expected_gap", "expected_risk", "model_risk"]
Status = Literal["ok", "vacuous", "unavailable"]
Floats = NDArray[np.float64]


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """A measured quantity. Information is in nats.

    Attributes:
        value: The point estimate. Bias-corrected information is signed, so it can fall slightly below zero.
        low, high: The interval. An end that is unknown, or was not asked for, is infinite.
        kind: `exact` (closed form or enumeration), `estimate` (near the truth), `upper` (estimates something at
            least the truth), `lower` (at most the truth) or `infinite`. The last two never feed a bound.
        warnings: Sentences on what may have distorted the number.
        per_example: The terms, where `value` is a mean over examples.
        method: A few words on how the number was obtained.
    """

    value: float
    low: float
    high: float
    kind: Kind
    warnings: tuple[Notice, ...] = ()
    per_example: Floats | None = field(default=None, compare=False, repr=False)
    method: str = ""

    def __post_init__(self) -> None:
        for name in ("value", "low", "high"):
            object.__setattr__(self, name, float(getattr(self, name)))

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        has_interval = self.low < self.high and (math.isfinite(self.low) or math.isfinite(self.high))
        interval = f" [{self.low:.4g}, {self.high:.4g}]" if has_interval else ""
        how = f"{self.kind}: {self.method}" if self.method else self.kind
        head = how if self.kind == "infinite" else f"{self.value:.4g}{interval} ({how})"
        return "\n".join([head, *(f"warning: {warning}" for warning in self.warnings)])

    @property
    def feeds_bounds(self) -> bool:
        """Whether a bound computed from this number errs, if at all, on the safe side."""
        return self.kind in ("exact", "estimate", "upper")

    def within(self, least: float, most: float) -> Estimate:
        """With its interval cut to limits that the truth obeys."""
        return replace(self, low=max(self.low, least), high=min(self.high, most))

    def at_most(self, most: float) -> Estimate:
        """With its value and interval cut to a limit that the truth obeys."""
        return replace(self, value=min(self.value, most), low=min(self.low, most), high=min(self.high, most))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: what is infinite is null."""
        return _ends(self) | {"kind": self.kind, "method": self.method, "warnings": list(self.warnings)}


@dataclass(frozen=True)
class Risks:
    """One design's mean training loss, its mean population or held-out loss, and their difference."""

    train: Estimate
    test: Estimate
    gap: Estimate

    def within(self, least: float, most: float) -> Risks:
        """With the intervals cut to what a mean loss in this range allows. Each still holds its own value."""
        ends = (least, most), (least, most), (least - most, most - least)
        parts = zip(vars(self).values(), ends, strict=True)
        return Risks(*(one.within(min(low, one.value), max(high, one.value)) for one, (low, high) in parts))

    def to_dict(self) -> dict[str, Any]:
        return {part: estimate.to_dict() for part, estimate in vars(self).items()}


def finite_or_none(number: float | None) -> float | None:
    """A number as strict JSON allows it."""
    return float(number) if number is not None and math.isfinite(number) else None


def _ends(number: Estimate | Bound) -> dict[str, Any]:
    return {end: finite_or_none(getattr(number, end)) for end in Interval._fields}


@dataclass(frozen=True, kw_only=True)
class Bound:
    """A generalization bound with the interval that its inputs carry into it.

    Attributes:
        title, formula, reference: The theorem's name, statement and source.
        design: The design whose runs it uses, and whose measured gap it stands beside.
        uses: The quantities that it is computed from.
        assumes: The theorem's conditions.
        on: What is bounded.
        value, low, high: The bound and its interval; infinite when it is unavailable.
        status: `vacuous` when `high` reaches the trivial bound.
        reason: Why it is vacuous or unavailable, and what to do instead.
        raised: Whether the theorem gave less, and the value or `high` was raised to what the runs cannot rule out.
        caveats: Sentences that belong with any quotation of it.
    """

    title: str
    formula: str
    reference: str
    design: str
    uses: tuple[str, ...]
    assumes: tuple[str, ...]
    on: Target
    value: float = math.inf
    low: float = math.inf
    high: float = math.inf
    status: Status = "unavailable"
    reason: Notice | None = None
    raised: bool = False
    caveats: tuple[Notice, ...] = ()

    def rated(self, trivial: float) -> Bound:
        """Return the bound with its status. `trivial` is what holds without any theorem."""
        if self.high < trivial:
            return replace(self, status="ok")
        code = "vacuous" if self.value >= trivial else "vacuous_interval"
        return replace(self, status="vacuous", reason=Notice(code, trivial=trivial))

    def raised_to(self, floor: Interval, trivial: float, caveat: Notice) -> Bound:
        """Return the bound with no end below that of `floor`, and marked if that raised one.

        This is the only place where a bound becomes more than its theorem gave.
        """
        ends = {end: max(getattr(self, end), least) for end, least in floor._asdict().items()}
        if math.isclose(ends["value"], self.value) and math.isclose(ends["high"], self.high):
            return replace(self, low=ends["low"])
        return replace(self, **ends, raised=True, caveats=(caveat,)).rated(trivial)

    def withheld(self, reason: Notice) -> Bound:
        """Return the bound as unavailable. The reason says which condition fails, and what to do instead."""
        return replace(self, value=math.inf, low=math.inf, high=math.inf, status="unavailable", reason=reason)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: what is infinite or missing is null."""
        lists = {name: list(getattr(self, name)) for name in ("uses", "assumes", "caveats")}
        return vars(self) | _ends(self) | lists | {"reason_code": self.reason.code if self.reason else None}
