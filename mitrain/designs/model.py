"""The design of one fitted model: its training rows, rows that it never saw, and references on halves of both."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mitrain.designs.design import Limits, Record, Run
from mitrain.designs.leave_out import LeaveOut
from mitrain.estimate import Estimate, Floats, Risks
from mitrain.estimators.intervals import binomial_limits, mean_of


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelRun(Record):
    """`losses` and `scores` have a value for each example, and `member` says whether the model trained on it."""

    score_quantity = "model_score_cmi"
    count, summary = 1, "one fitted model"

    losses: Floats
    member: NDArray[np.bool_]

    def risks(self, *, limits: Limits | None, confidence: float, rows: Any = True, **_: bool) -> Risks:
        """Of the `rows` that a mask picks, or of all. The gap's interval combines the other two (Newcombe 1998)."""
        train, test = (_mean(self.losses[side & rows], limits, confidence) for side in (self.member, ~self.member))
        gap = test.value - train.value
        below = math.hypot(test.value - test.low, train.high - train.value)
        above = math.hypot(test.high - test.value, train.value - train.low)
        return Risks(train, test, Estimate(gap, gap - below, gap + above, "estimate"))


def _mean(losses: Floats, limits: Limits | None, confidence: float) -> Estimate:
    if not len(losses):
        return Estimate(math.nan, -math.inf, math.inf, "estimate")
    found = mean_of(losses, confidence=confidence, limits=limits).within(*limits or (-math.inf, math.inf))
    if limits == (0, 1) and np.isin(losses, (0, 1)).all():
        low, high = binomial_limits(losses.sum(), len(losses) - losses.sum(), (1 - confidence) / 2)
        return replace(found, low=float(low), high=float(high), method="exact binomial limits")
    return found


class References(LeaveOut):
    """Its runs ignore which rows the audited model trained on, so they can tell an attack nothing of that."""

    def first_runs(self, most: int) -> list[Run]:
        """None is repeated with a second seed, so the whole budget buys references."""
        return []
