"""The result of an ERM audit: whether the learner minimizes, whether its CMI obeys the cap, and its bounds."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from mitrain.analysis.erm.consistency import Consistency
from mitrain.analysis.erm.information import ERMFacts
from mitrain.catalog import QUANTITIES
from mitrain.catalog.symbols import ERM_TERMS
from mitrain.checks.bounds import ROUNDING
from mitrain.designs.tallied import TalliedRuns, Tallies
from mitrain.document import Cell, Document, Table, short_text
from mitrain.estimate import Estimate
from mitrain.notices import Notice
from mitrain.render.audit_charts import BOUNDS
from mitrain.render.paper import Study
from mitrain.render.summary import footnotes, loss_lines, nats, notations, quoted, short_name
from mitrain.report import FORMAT, Report

Verdict = Literal["within", "above", "undecided"]
DECLARED = "the declared compression scheme"


@dataclass(frozen=True)
class Minimality:
    """Whether the learner attains the least training loss in its class.

    Attributes:
        against: `solver`, an exact ERM on the class; or `outputs`, the learner's own outputs on other samples.
        worse, better: The checked fits with a loss above the least, and below it, which no member can have.
        largest_shortfall: The most by which a fit's total training loss exceeded the least.
        outside: The supersamples on which some output predicted as no member of the class does.
    """

    checked: int
    against: Literal["solver", "outputs"]
    worse: int
    better: int
    largest_shortfall: float
    outside: int

    @classmethod
    def of(cls, facts: ERMFacts, tallies: Tallies) -> Self:
        shortfalls = np.concatenate([tally.shortfalls for tally in tallies])
        return cls(
            checked=len(shortfalls),
            against="solver" if facts.solvable and not facts.own_reference else "outputs",
            worse=int((shortfalls > 0).sum()),
            better=int((shortfalls < 0).sum()),
            largest_shortfall=float(shortfalls.max(initial=0)),
            outside=sum(tally.outside for tally in tallies),
        )

    @property
    def in_class(self) -> bool:
        return not (self.better or self.outside)

    @property
    def is_erm(self) -> bool:
        return self.in_class and not self.worse

    def __str__(self) -> str:
        rival = "an exact solver" if self.against == "solver" else "its outputs on other samples"
        if self.better:
            return f"no: {self.better:,} of {self.checked:,} fits beat {rival}, so they lie outside the class"
        if self.outside:
            return "no: it predicts as no member does, so its outputs lie outside the class"
        if self.worse:
            return (
                f"no: {self.worse:,} of {self.checked:,} fits lose to {rival}, by a total training loss of up to "
                f"{self.largest_shortfall:.4g}"
            )
        return f"yes, in all {self.checked:,} fits checked against {rival}"


def verdict(facts: ERMFacts, record: TalliedRuns, cmi: Estimate) -> tuple[Verdict, Notice]:
    """Where the CMI stands against the cap, and a sentence that says so."""
    if facts.cap is None:
        return "undecided", Notice("no_cap")
    limit = facts.cap + ROUNDING
    # The cap holds on every supersample, so enumerated ones decide even when they are too few for an interval.
    entropies = [tally.entropy for tally in record.tallies] if record.exact else [cmi.low, cmi.high]
    if max(cmi.low, min(entropies)) > limit:
        return "above", Notice("erm_above")
    if any(tally.by_predictions for tally in record.tallies):
        return "undecided", Notice("cap_unseen")
    if facts.n * math.log(2) <= limit:
        return "within", Notice("erm_within_trivially")
    if cmi.high <= limit and len(record.tallies) > 1:
        return "within", Notice("erm_within")
    if facts.proven_cap <= limit:
        return "within", Notice("erm_within_by_theorem")
    if min(cmi.high, max(entropies)) <= limit:
        return "within", Notice("erm_within_drawn")
    return "undecided", Notice("erm_few_supersamples" if record.exact else "erm_few_masks")


_TARGETS = {"expected_gap": "mean gap", "expected_risk": "mean risk", "model_risk": "one model's risk"}
_SUMMARY = (("global", "", "xu_raginsky"), ("cmi", ", total", "cmi_root"), ("e_cmi", ", per example", "e_cmi_root"))
_COMPRESSION_CAP = "the most CMI that a compression scheme of the declared size can have"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ERMReport(Report):
    """A `Report` with the verdict on the cap, and the checks that the learner is an ERM.

    Attributes:
        verdict: `within`, `above` or `undecided`: the CMI against `cap`.
        minimality: Whether the learner minimizes the empirical risk.
        consistency: The search for a violation of global consistency, with its `counterexample` if any.
        designs: The measured `train`, `test` and `gap`, under `supersample`.
        information: `cmi`, `e_cmi`, `global`, `uniform_prior_kl` and, for a given prior, `prior_kl`, in nats.
        rademacher: The empirical Rademacher complexity of the loss class, averaged over samples. Its kind is
            `lower` where the fit is heuristic, and it is None without fits to random labels.
        bounds: Every theorem by name, those that do not apply included.
    """

    verdict: Verdict
    minimality: Minimality
    consistency: Consistency
    rademacher: Estimate | None
    _facts: ERMFacts

    @property
    def cap(self) -> float | None:
        """The most CMI that the declared compression scheme, or else a consistent ERM on this class, can have."""
        return self._facts.cap

    @property
    def setup(self) -> dict[str, Any]:
        """What was audited, as `to_dict()` has it."""
        facts = self._facts
        return self._setup() | {
            "class": facts.name,
            "dimension": facts.dimension,
            "compression": facts.compression,
            "random_labels": facts.random_labels,
            "erm": self.runs.setup.learner,
            "tie_break": facts.tie_break,
            "bernstein": list(facts.bernstein),
            "bernstein_origin": facts.bernstein_origin,
            "delta": facts.delta,
        }

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, laid out as that of `mitrain.audit`. Keys are only ever added."""
        return {
            "format": FORMAT,
            "conclusion": self.conclusion,
            "setup": self.setup,
            "verdict": self.verdict,
            "cap": self.cap,
            "minimality": {"is_erm": self.minimality.is_erm, **vars(self.minimality)},
            "consistency": json.loads(json.dumps(asdict(self.consistency))),
            **self._results(),
            "rademacher": self.rademacher and self.rademacher.to_dict(),
            **self._remarks(),
        }

    def _study(self) -> Study:
        usual = [key for key, bound in self.bounds.items() if bound.status == "ok"]
        return Study({"": self}, usual=usual, delta=self._facts.delta)

    def _document(self) -> Document:
        usual, facts, setup = super()._document(), self._facts, self.runs.setup
        # A counterexample that was found in a table holds some of its rows.
        private = self.consistency.counterexample if setup.population == "table" else None
        checks: list[list[Cell]] = [
            ["Class", facts.name],
            ["VC dimension", facts.dimension],
            ["Cap on CMI, as declared" if facts.compression else "Cap on CMI", self.cap],
            [f"Rademacher R̂ ({self.rademacher.kind})" if self.rademacher else "Rademacher R̂", self.rademacher],
            ["Minimizes the training loss", str(self.minimality)],
            ["Consistency", Notice("erm_counterexample") if private else str(self.consistency)],
            ["Bernstein", "({:.4g}, {:.4g}), ".format(*facts.bernstein) + facts.bernstein_origin],
        ]
        # Every bound's first two assumptions, on its examples and its loss, hold here, and the note states them once.
        rows: list[list[Cell]] = [[b.title, _TARGETS[b.on], "; ".join(b.assumes[2:])] for b in self.bounds.values()]
        note = Notice("erm_assumptions", level=1 - facts.delta)
        assumptions = Table("What the bounds assume", ["Theorem", "Bound on", "Assumes"], rows, [note])
        standing = self.verdict if self.verdict == "undecided" else f"{self.verdict} the cap"
        return replace(
            usual,
            title=f"ERM audit of {short_name(facts.name)}: {standing}",
            verdict="",
            facts=[("Learner", short_name(setup.learner)), ("Data", setup.data), *loss_lines(self)],
            summary=[self._summary()],
            tables=[*usual.tables, assumptions, Table("The class and its checks", ["Item", "Finding"], checks)],
            warnings=self.warnings,
            terms=ERM_TERMS | {"cap": _COMPRESSION_CAP} if facts.compression else ERM_TERMS,
            row_tables=lambda: [Table("Consistency", ["Counterexample"], [[str(private)]])] if private else [],
            charts=[chart for chart in usual.charts if chart.topic == BOUNDS],
            settings=list((setup.arguments | {"confidence": str(self.confidence)}).items()),
        )

    def _summary(self) -> Table:
        rows: list[list[Cell]] = []
        for name, per, key in _SUMMARY:
            bound = self.bounds[key]
            declared = " if the cap holds" if DECLARED in bound.assumes and bound.status == "ok" else ""
            found, limit = nats(self.information[name], interval=True), quoted(bound, notations(self)[1])
            rows.append([QUANTITIES[name].symbol + per, found, limit + declared])
        rows.insert(2, ["Cap on CMI", "none" if self.cap is None else short_text(self.cap), ""])
        return Table("Information", ["", "Nats", "Bound on the gap"], rows, footnotes(self))
