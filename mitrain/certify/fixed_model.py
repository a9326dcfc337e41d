"""The certificate of one fixed model, for any bounded loss. A model that never saw the rows is a code of no bits."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import check_size, failure_probability, whole
from mitrain.catalog.pac_bayes import CERTIFIED
from mitrain.certify.certificate import BaseCertificate
from mitrain.checks.data import certified_rows
from mitrain.checks.loss import refuse_dependence
from mitrain.data.learner import DivergenceError, Output, Trained
from mitrain.data.losses import Loss, Scorer
from mitrain.data.sources import Examples, Table
from mitrain.document import Cell, Document, Mark
from mitrain.errors import InputError
from mitrain.notices import Notice

Method = Literal["hold_out", "compression"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ModelCertificate(BaseCertificate):
    """With probability at least 1 − `delta`, the model's mean loss on the population is at most `risk_bound`.

    Attributes:
        n, sample_risk: The rows counted, and the model's mean loss on them.
        loss, loss_range, clipped: The loss's name, its limits, and whether it is cut to them.
        constant_risk: The mean loss on those rows of the best constant predictor. For `smoothed_log` it is that of
            uniform guessing, and for a function of one's own, None.
        bits: The length of the model's file, or 0 for a model that never saw the rows.
        tried: The number of calls that the certificate holds for at once.
    """

    _KEYS = "method n sample_risk constant_risk bits loss clipped loss_range"

    method: Method
    n: int
    sample_risk: float
    loss: str
    loss_range: tuple[float, float]
    clipped: bool
    constant_risk: float | None
    bits: int

    @property
    def risk_bound(self) -> float:
        low, high = self.loss_range
        scaled = min(1.0, max(0.0, (self.sample_risk - low) / (high - low)))
        nats = self.bits * math.log(2) + math.log(self.tried)
        return low + (high - low) * CERTIFIED[self.method].function(scaled, nats=nats, n=self.n, delta=self.delta)

    @property
    def _trivial(self) -> float:
        return self.loss_range[1] if self.constant_risk is None else self.constant_risk

    def _document(self) -> Document:
        loss = f"clipped {self.loss}" if self.clipped else self.loss
        facts: list[tuple[str, Cell]] = [
            ("Rows counted", self.n),
            ("Loss", "{}, from {:.4g} to {:.4g}".format(self.loss, *self.loss_range)),
            *([("Bits in the saved file", self.bits)] if self.bits else []),
        ]
        subject = "this model's error rate" if self.loss == "zero_one" else f"this model's mean {loss} loss"
        return self._page(subject, [Mark("Measured on those rows", self.sample_risk)], facts)


def as_pair(data: Any) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(f"data is a {type(data).__name__}, but it must be a pair (X, y).")
    return data[0], data[1]


def class_numbers(values: NDArray[Any], rows: int, classes: int) -> NDArray[np.int64]:
    """Return y, checked. Class names are refused: their list would be information that no bound pays for."""
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"y has shape {values.shape} and X has {rows} rows. Give one label for each row.")
    strays = values.ravel()
    if values.dtype.kind in "biuf":
        strays = values[(values < 0) | (values >= classes) | (values != np.floor(values))]
    if len(strays):
        raise InputError(
            f"y holds {strays[:1].tolist()[0]!r} (dtype {values.dtype}), but it must hold class numbers from 0 to "
            f"{classes - 1:,}. Number the classes in a way that is fixed before the data are seen."
        )
    return values.astype(np.int64).ravel()


class EvaluationSet:
    """The rows, the loss and the confidence that a certificate is to speak of, checked before any model is run."""

    def __init__(self, data: tuple[Any, Any], loss: str | Loss, delta: float, tried: int, model: Any = None) -> None:
        check_size("delta", delta)
        failure_probability(delta=delta)
        self.delta, self.tried = float(delta), whole("tried", tried)
        self.table, self.loss = Table(as_pair(data)), loss if isinstance(loss, Loss) else Loss(loss)
        if not self.table.size:
            raise InputError("X has no rows. Pass the rows on which to certify the model.")
        kept, self._repeats = certified_rows(*data)
        self.data = self.table.take(kept) if len(kept) < self.table.size else data
        self.table = self.table if self.data is data else Table(self.data)
        if self.loss.name_or_function == "balanced_zero_one":
            raise InputError(
                "'balanced_zero_one' takes its costs from the counted rows, but a certified loss must be fixed before "
                "them. Pass Loss('zero_one', class_weight={label: cost, ...})."
            )
        self._scorer = Scorer(self.loss, self.table, whole_population=False, learner=model)
        if not (labelled := self._scorer.labelled_rows(self.table.data)).all():
            if not labelled.any():
                raise InputError(Notice("nothing_labelled", mark=self._scorer.task.ignore))
            # Given which rows have labels, those are independent draws from the labelled population.
            self.table = Table(self.table.take(np.flatnonzero(labelled)))
            self._scorer = Scorer(self.loss, self.table, whole_population=False, learner=model)
        if self._scorer.facts.range is None:
            raise InputError(
                f"The loss '{self._scorer.facts.name}' has no known limits, but a certificate needs them. Pass "
                "mitrain.Loss(loss, clip=ceiling), or range=(a, b), with limits that are not read off these rows."
            )
        self.range = self._scorer.facts.range

    def losses(self, model: Any, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        output, size = Output(Trained(model), None, None), getattr(model, "_rows_at_once", len(rows))
        blocks = (rows[start : start + size] for start in range(0, len(rows), size))
        try:
            return np.concatenate([self._scorer(output, self.table.take(block)).losses for block in blocks])
        except DivergenceError as error:
            raise InputError(f"The model cannot be certified: {error}. Check its weights and X.") from error

    def certificate(self, method: Method, risk: float, *warnings: Notice, bits: int = 0) -> ModelCertificate:
        facts = self._scorer.facts
        return ModelCertificate(
            method=method,
            delta=self.delta,
            tried=self.tried,
            n=self.table.size,
            sample_risk=risk,
            loss=facts.name,
            loss_range=self.range,
            clipped=facts.clipped,
            constant_risk=getattr(self.loss.name_or_function, "constant_risk", self._scorer.baseline),
            bits=bits,
            warnings=(*warnings, *self._repeats),
        )

    def risk(self, model: Any) -> float:
        rows = Examples(self.table, np.arange(self.table.size))
        risk, (low, high) = float(self.losses(model, rows.positions).mean()), self.range
        try:
            refuse_dependence(lambda some: self.losses(model, some.positions), rows, rows, high - low)
        except InputError:
            raise InputError(
                "A row's loss depends on the rest of its batch, but a certificate needs independent losses. Make the "
                "model and the loss treat each row alone, with statistics that were fixed in training."
            ) from None
        return risk
