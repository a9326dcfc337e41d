"""Bounds from conditional mutual information, for losses in [0, 1] unless stated.

`information` is per example: CMI/n, f-CMI, e-CMI or, where a theorem allows it, ld-MI.
"""

import math

import numpy as np

from mitrain.bounds.domains import check
from mitrain.bounds.kl import kl_inverse


def cmi_root(information: float) -> float:
    """|gen| ≤ √(2J) (Steinke and Zakynthinou 2020; Harutyunyan et al. 2021; Wang and Mao 2023). ld-MI will do."""
    check(information=information)
    return math.sqrt(2 * information)


def cmi_second_moment(information: float, *, second_moment: float) -> float:
    """|gen| ≤ √(2 E[Δ²] J) for any loss, Δ being a pair's loss difference (Cauchy–Schwarz, then Pinsker).

    J and Δ must come from the same losses: the J of binned losses bounds only the gap of the binned losses.
    """
    check(information=information, second_moment=second_moment)
    return 0.0 if 0 in (information, second_moment) else math.sqrt(2 * second_moment * information)


def cmi_linear(train_risk: float, *, information: float) -> float:
    """E L ≤ 2 E Lh + 3 CMI/n (Steinke and Zakynthinou 2020)."""
    check(train_risk=train_risk, information=information)
    return 2 * train_risk + 3 * information


def cmi_kl(train_risk: float, *, information: float) -> float:
    """The largest E L with kl(E Lh ‖ (E Lh + E L)/2) ≤ J, for J at least e-CMI (Hellström and Durisi 2022)."""
    check(train_risk=train_risk, information=information)
    return min(1.0, 2 * kl_inverse(train_risk, information) - train_risk)


def cmi_interpolating(information: float) -> float:
    """E L ≤ J/ln 2 when the training loss is always zero (Steinke and Zakynthinou 2020; Wang and Mao 2023)."""
    check(information=information)
    return information / math.log(2)


def cmi_fast_rate(train_risk: float, *, information: float) -> float:
    """gen ≤ C1·E Lh + Is/C2 at the best constants with e^(2C2) + e^(−2C2(C1+1)) ≤ 2 (Wang and Mao 2023).

    Is is the information between one column's loss and the mask bit. Both inputs are expectations, so the choice of
    constants costs no union bound.
    """
    check(train_risk=train_risk, information=information)
    if information == 0:
        return 0.0
    c2 = math.log(2) / 2 / (1 + np.exp(np.linspace(-30, 16, 20_001)))
    c1 = -np.log1p(-np.expm1(2 * c2)) / (2 * c2) - 1
    return float(np.min(c1 * train_risk + information / c2))


def compression_cmi(*, size: int, n: int) -> float:
    """CMI ≤ k ln 2n for an algorithm whose output is a function of k of its examples (Steinke and Zakynthinou 2020)."""
    check(size=size, n=n)
    return size * math.log(2 * n)


def private_cmi(*, epsilon: float, n: int) -> float:
    """CMI ≤ ε²n/2 for an ε-differentially private algorithm (Steinke and Zakynthinou 2020)."""
    check(epsilon=epsilon, n=n)
    return epsilon**2 * n / 2
