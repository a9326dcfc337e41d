"""Bounds for training on a table less a random share q of its examples, with p = 1 − q.

`information` is J, the mean over examples of the information between an example's loss and whether it was held out.
"""

import math

from mitrain.bounds.domains import check
from mitrain.bounds.kl import binary_kl, largest_within


def leave_out_root(information: float, *, held_out: float) -> float:
    """|gen| ≤ √(J/(2pq)) for a loss in [0, 1], by Pinsker's inequality (after Rammal et al. 2022)."""
    check(information=information, held_out=held_out)
    return math.sqrt(information / (2 * held_out * (1 - held_out)))


def leave_out_kl(train_risk: float, *, information: float, held_out: float) -> float:
    """The largest E L with q kl(L‖m) + p kl(Lh‖m) ≤ J, where m = p Lh + q L, for a loss in [0, 1].

    It follows from data processing and the convexity of kl. If Lh = 0 it gives at most J/(q ln(1/q)), the bound of
    Haghifam et al. (2022) for one held-out example.
    """
    check(train_risk=train_risk, information=information, held_out=held_out)
    return largest_within(lambda risk: least_information(train_risk, risk, held_out), train_risk, information)


def leave_out_second_moment(information: float, *, variance: float, held_out: float) -> float:
    """|gen| ≤ √(V J/φ)/(pq) for any loss, V being the mean over examples of its variance across runs.

    The gap is Cov(loss, held out)/(pq). Cauchy–Schwarz bounds that covariance, with kl(π‖q) ≥ φ (π − q)² for
    φ = ln(p/q)/(p − q) ≥ 2 (Ordentlich and Weinberger 2005).
    """
    check(information=information, held_out=held_out, variance=variance)
    lead = 1 - 2 * held_out
    phi = 2 * math.atanh(lead) / lead if lead else 2.0
    covariance = 0.0 if 0 in (information, variance) else math.sqrt(variance * information / phi)
    return covariance / (held_out * (1 - held_out))


def least_information(train_risk: float, risk: float, held_out: float) -> float:
    """Return the least information J that is compatible with this training risk and held-out risk."""
    mixed = train_risk + held_out * (risk - train_risk)
    return held_out * binary_kl(risk, mixed) + (1 - held_out) * binary_kl(train_risk, mixed)
