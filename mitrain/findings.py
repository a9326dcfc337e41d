"""What an analysis of runs found."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mitrain.catalog import METHODS, QUANTITIES, declared
from mitrain.catalog.theorem import QuantityEntry
from mitrain.document import Chart, Table
from mitrain.estimate import Estimate, Risks
from mitrain.notices import Notice


@dataclass(frozen=True, kw_only=True)
class Section:
    """A part of a report beyond its gaps, information and bounds.

    Attributes:
        json: What `to_dict()` holds under the section's name.
        metrics: Its numbers for `metrics()`, by their full names.
        finding: What it adds after the conclusion.
        prominent: Whether its tables are printed without being asked for.
    """

    json: Any
    metrics: Mapping[str, Estimate | float] = field(default_factory=dict)
    finding: str = ""
    prominent: bool = False
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()


@dataclass(kw_only=True)
class Findings:
    """What is measured so far. Each step of an analysis adds to it, by `record` and `provide`.

    Attributes:
        limits: The loss's range, if it has one. `mean_limits` is that of its mean, which may be known better.
        table_size: The examples of the table whose sampling error the intervals include, or None if they include none.
        sizes, designs: Each design's n, and its measured risks.
        quantities: What each key of the information is: the catalog's, and then the user's.
        information, methods: Estimates by their keys in the catalog, and the method that gave each.
        unmeasured: Why any other quantity is missing, and what to do.
        inputs: What else the theorems take. An entry here takes the place of the information of that name.
        premises: The assumptions that a quantity or an input adds to those of a theorem that takes it.
        input_designs: The design of an input that may be measured in any design.
        from_gap: The quantities whose estimate was raised to what the measured gap needs.
    """

    confidence: float
    estimator: str = "corrected"
    limits: tuple[float, float] | None = None
    mean_limits: tuple[float, float] = (-math.inf, math.inf)
    table_size: int | None = None
    limited_by_rows: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    designs: dict[str, Risks] = field(default_factory=dict)
    quantities: dict[str, QuantityEntry] = field(default_factory=QUANTITIES.copy)
    information: dict[str, Estimate] = field(default_factory=dict)
    methods: dict[str, str] = field(default_factory=dict)
    unmeasured: dict[str, Notice] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    premises: dict[str, tuple[str, ...]] = field(default_factory=dict)
    input_designs: dict[str, str] = field(default_factory=dict)
    from_gap: set[str] = field(default_factory=set)
    sections: dict[str, Section] = field(default_factory=dict)
    notes: list[Notice] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def record(self, name: str, found: Estimate | Notice, method: str = "", *premises: str) -> None:
        """Add a quantity's estimate by one of its declared methods, or the reason why there is none."""
        methods = QUANTITIES[name].methods
        if isinstance(found, Notice):
            self.unmeasured[name] = found
            return
        if method not in methods:
            raise KeyError(f"The catalog declares that {name!r} is measured by {methods}, and not by {method!r}.")
        self.information[name], self.methods[name] = found, method
        self.premises[name] = (*METHODS[method].assumes, *premises)

    def provide(self, name: str, value: Any, *premises: str, design: str | None = None) -> None:
        """Add a declared input: an estimate, a constant, True for a condition, or a `Notice` of why there is none."""
        self.inputs[declared(name)] = value
        self.premises[name] = (*self.premises.get(name, ()), *premises)
        if design is not None:
            self.input_designs[name] = design
