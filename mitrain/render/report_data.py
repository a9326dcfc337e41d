"""The data of an audit's report, which the charts and documents read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from mitrain.catalog import QUANTITIES
from mitrain.catalog.theorem import QuantityEntry
from mitrain.estimate import Bound, Estimate, Floats, Risks
from mitrain.findings import Section
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

# The warnings that a report's numbers may look better than the truth.
_DOUBTS = {
    *("duplicate_rows", "groups_alike", "serial_rows", "reordered_index", "heavy_tails", "designs_disagree"),
    *("holds_fitted_model", "fitted_in_fit_params", "net_already_fitted", "first_fit_kept", "negative_gap"),
    *("contradiction", "contradiction_at", "refuted_by_attack", "unfinished", "damaged_runs", "store_begun_ungrouped"),
}


@dataclass(frozen=True)
class Score:
    """A scorer's values. Comparisons pair the test value's jackknife `replicates`, whose variance `factor` scales."""

    train: Estimate
    test: Estimate
    larger_is_better: bool
    replicates: Floats = field(repr=False, compare=False)
    factor: float = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ReportData:
    """The data fields of a `Report`, which documents them. The renderers read only these."""

    runs: Runs
    confidence: float
    estimator: str = "corrected"
    intervals: str = "population"
    limited_by_rows: bool = False
    designs: Mapping[str, Risks]
    scores: Mapping[str, Score] = field(default_factory=dict)
    quantities: Mapping[str, QuantityEntry] = field(default_factory=QUANTITIES.copy)
    information: Mapping[str, Estimate]
    unmeasured: Mapping[str, Notice] = field(default_factory=dict)
    bounds: Mapping[str, Bound]
    sections: Mapping[str, Section]
    ranking: tuple[str, ...] = ()
    headline: str | None = None
    conclusion: str
    verdict: str
    warnings: tuple[Notice, ...]
    contradicted: bool = False
    notes: tuple[Notice, ...]
    runs_to_halve: Mapping[str, int] = field(default_factory=dict)
    checkpoints: tuple[ReportData, ...] = ()

    @property
    def main_design(self) -> str:
        """The design that the conclusion speaks of."""
        if self.ranking and self.runs.n_of(self.bounds[self.ranking[0]].design) == self.runs.setup.n:
            return self.bounds[self.ranking[0]].design
        return self.gap_design

    @property
    def gap_design(self) -> str:
        """The name of the design behind the verdict and metrics: one with held-out test rows, if any ran."""
        return self.runs.lead

    @property
    def doubts(self) -> set[str]:
        return _DOUBTS.intersection(warning.code for warning in self.warnings)

    @property
    def risks(self) -> Risks:
        return self.designs[self.gap_design]
