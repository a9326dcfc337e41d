"""What all certificates share, and the PAC-Bayes certificate of a stochastic predictor."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mitrain.bounds.posterior import hold_out, monte_carlo_risk, private_prior_cost
from mitrain.catalog.pac_bayes import CERTIFIED
from mitrain.document import Cell, Document, Mark, Marks, Statement, Table, rounded_up
from mitrain.notices import Notice
from mitrain.render.result import Result

# Saved predictors depend on this.
MONTE_CARLO_SHARE = 0.2


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class BaseCertificate(Result):
    """With probability at least 1 − `delta`, a risk is at most `risk_bound`. The catalog states the theorem."""

    # The attributes that `to_dict` holds, beside those of every certificate.
    _KEYS: ClassVar[str]

    delta: float
    tried: int
    warnings: tuple[Notice, ...] = ()

    if TYPE_CHECKING:
        # A subclass makes each a field or a property. `method` is the key of its theorem in the catalog.
        @property
        def risk_bound(self) -> float: ...
        @property
        def method(self) -> str: ...

    @property
    def vacuous(self) -> bool:
        """Whether the bound promises no more than a constant predictor achieves, or than the loss's range does."""
        return self.risk_bound >= self._trivial

    def to_dict(self) -> dict[str, Any]:
        names = ["risk_bound", "vacuous", "delta", "tried", *self._KEYS.split()]
        remarks = {"assumes": CERTIFIED[self.method].assumes, "warnings": self.warnings}
        found = {"format": 1} | {name: getattr(self, name) for name in names} | remarks
        found["warning_codes"] = [warning.code for warning in self.warnings]
        return dict(json.loads(json.dumps(found, default=lambda array: array.tolist())))

    @property
    @abstractmethod
    def _trivial(self) -> float:
        """The risk of a constant predictor."""

    def _page(self, subject: str, marks: Sequence[Mark], facts: Sequence[tuple[str, Cell]], **parts: Any) -> Document:
        """Return the document that says `subject` is at most the bound. `marks` lead from the measurement to it."""
        entry, bound = CERTIFIED[self.method], rounded_up(self.risk_bound, 4)
        conclusion = f"With probability at least {1 - Decimal(str(self.delta)):%}, {subject} is at most {bound:g}."
        if self.vacuous:
            conclusion += f" This is vacuous: a constant predictor, or the loss's range, gives {self._trivial:.4g}."
        marks = [*marks, Mark("Certified limit", bound), Mark("Best constant guess", self._trivial, baseline=True)]
        return Document(
            title=f"{entry.title} certificate",
            conclusion=conclusion,
            facts=[*facts, *((mark.label, mark.number) for mark in marks), ("Models tried", self.tried)],
            warnings=self.warnings,
            notes=entry.assumes,
            charts=[Marks(title="From the measured risk to the certificate", axis="Risk", marks=marks)],
            theorems=[Statement(entry.title, entry.formula, entry.assumes, entry.reference)],
            **parts,
        )


def theorem_delta(delta: float, tried: int) -> float:
    """Return the PAC-Bayes theorem's δ for one of `tried` runs, after the Monte Carlo share is taken out."""
    return delta * (1 - MONTE_CARLO_SHARE) / tried


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Certificate(BaseCertificate):
    """With probability at least 1 − `delta`, the stochastic predictor's error rate is at most `risk_bound`.

    Attributes:
        delta: The total failure probability, over the data and the Monte Carlo draws.
        tried: The number of runs that the certificate holds for at once.
        prior, posterior: Their kinds.
        rows: The positions in the data of the rows that the bound counts. `n` is their number.
        n_prior: How many other rows trained the prior.
        sampled_error, draws: The error on the counted rows, and the number of independent draws that measured it.
        kl: KL(posterior ‖ prior), in nats.
        log_occam_factor: ln of the posterior's volume over the prior's.
        choice_cost: The nats paid for tuning the prior's scales on the counted rows.
        epsilon: The privacy level of a private prior.
        hold_out_error: The error on the counted rows of a learnt prior's deterministic module.
        constant_error: The error on the counted rows of the best constant predictor.
    """

    _KEYS = (
        "delta_pac_bayes delta_monte_carlo prior posterior n n_prior sampled_error draws train_risk_bound kl "
        "log_occam_factor choice_cost epsilon privacy_cost hold_out_error hold_out_bound constant_error seed rows"
    )
    method = "pac_bayes"

    prior: str
    posterior: str
    rows: NDArray[np.int64] = field(repr=False)
    n_prior: int
    sampled_error: float
    draws: int
    kl: float
    log_occam_factor: float
    choice_cost: float
    epsilon: float | None
    hold_out_error: float | None
    constant_error: float
    seed: int

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def delta_monte_carlo(self) -> float:
        return self.delta * MONTE_CARLO_SHARE

    @property
    def delta_pac_bayes(self) -> float:
        return theorem_delta(self.delta, 1)

    @property
    def train_risk_bound(self) -> float:
        """The Monte Carlo step: a bound on the posterior's true error on the counted rows."""
        return monte_carlo_risk(self.sampled_error, draws=self.draws, delta=self.delta_monte_carlo / self.tried)

    @property
    def privacy_cost(self) -> float:
        """The nats paid for a private prior."""
        if self.epsilon is None:
            return 0.0
        return private_prior_cost(epsilon=self.epsilon, n=self.n, delta=theorem_delta(self.delta, self.tried))

    @property
    def risk_bound(self) -> float:
        paid, delta = self.kl + self.choice_cost + self.privacy_cost, theorem_delta(self.delta, self.tried)
        return CERTIFIED[self.method].function(self.train_risk_bound, kl=paid, n=self.n, delta=delta)

    @property
    def hold_out_bound(self) -> float | None:
        """The test-set bound of a learnt prior's deterministic module. It spends a `delta` of its own."""
        if self.hold_out_error is None:
            return None
        return hold_out(self.hold_out_error, n=self.n, delta=self.delta / self.tried)

    @property
    def _trivial(self) -> float:
        return self.constant_error

    def _document(self) -> Document:
        after = rounded_up(self.train_risk_bound, 4)
        marks = [Mark("Sampled on the counted rows", self.sampled_error), Mark("After the Monte Carlo step", after)]
        facts: list[tuple[str, Cell]] = [
            ("Prior", self.prior if self.epsilon is None else f"{self.prior}, ε = {self.epsilon:.4g}"),
            ("Posterior", self.posterior),
            ("Rows counted", self.n),
            ("Monte Carlo draws", self.draws),
        ]
        steps = [("PAC-Bayes", self.delta_pac_bayes), ("Monte Carlo", self.delta_monte_carlo), ("Total", self.delta)]
        shared = [Notice("delta_divided", tried=self.tried)] if self.tried > 1 else []
        failure = Table("Failure probability", ("Step", "δ"), steps, shared)
        tables = [Table("Complexity", ("Term", "Nats"), self._costs()), failure]
        subject, settings = "the stochastic predictor's error rate", [("seed", str(self.seed))]
        page = self._page(subject, marks, facts, tables=tables, settings=settings)
        if self.hold_out_bound is None:
            return page
        own = rounded_up(self.hold_out_bound, 4)
        rows = [
            ("Rows that trained it", self.n_prior),
            ("Hold-out error", self.hold_out_error),
            ("Hold-out bound", own),
        ]
        note = Notice("separate_hold_out")
        page = replace(page, tables=[Table("The learnt prior", ("Quantity", "Value"), rows, [note]), *tables])
        lower = Notice("prior_is_better", own=own)
        return replace(page, conclusion=f"{page.conclusion} {lower}") if self.hold_out_bound < self.risk_bound else page

    def _costs(self) -> list[tuple[str, Cell]]:
        costs: list[tuple[str, Cell]] = [("KL", self.kl), ("Choice of the prior's scales", self.choice_cost)]
        if self.posterior == "laplace":
            costs.insert(1, ("−ln Occam factor, a term of KL", -self.log_occam_factor))
        if self.epsilon is not None:
            costs.append(("Private prior", self.privacy_cost))
        return costs
