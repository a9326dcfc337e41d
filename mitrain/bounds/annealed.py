"""PAC-Bayes bounds for unbounded losses, by way of the annealed risk M_β(w) = −ln E e^(−β loss(w, Z))/β.

All follow from the information exponential inequality, E_S exp(nβ E_P[M_β − Lh] − KL) ≤ 1 (Zhang 2006), as in Banerjee
and Montúfar 2021. β is fixed before the n i.i.d. examples are seen. The gap is L − Lh, averaged over the posterior.

The prior is independent of the examples, or is chosen from them with pure `epsilon`-DP. That adds to KL, whatever the
loss: `private_prior_cost` in probability, and in expectation nε²/2, which bounds the prior's information about them.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mitrain.bounds.domains import check
from mitrain.bounds.information import inverse_dual
from mitrain.bounds.posterior import private_prior_cost
from mitrain.errors import InputError


def annealed_risk(losses: ArrayLike, *, beta: float, probabilities: ArrayLike | None = None) -> float:
    """M_β of a loss that takes the given values, with equal probabilities by default. It is at most the mean loss."""
    check(beta=beta)
    values = np.asarray(losses, dtype=float)
    if values.ndim != 1 or values.size == 0 or not np.isfinite(values).all():
        raise InputError(f"losses has shape {values.shape}, but it must be a non-empty list of finite numbers.")
    weights = np.full(len(values), 1 / len(values)) if probabilities is None else np.asarray(probabilities, dtype=float)
    if weights.shape != values.shape or not (weights >= 0).all() or not math.isclose(weights.sum(), 1, rel_tol=1e-6):
        raise InputError(f"probabilities must hold {len(values)} numbers, one per loss, at least 0 and of sum 1.")
    values, weights = values[weights > 0], weights[weights > 0] / weights.sum()
    exponents = -beta * (values - values.min())
    # log1p keeps the digits as β tends to 0; the plain sum keeps them when the least loss is very unlikely.
    shortfall = float(weights @ np.expm1(exponents))
    log_mean = math.log1p(shortfall) if shortfall > -0.5 else math.log(weights @ np.exp(exponents))
    return float(values.min() - log_mean / beta)


def annealed_bound(train_risk: float, *, kl: float, n: int, delta: float, beta: float, epsilon: float = 0.0) -> float:
    """E_P M_β ≤ Lh + (KL + ln(1/δ))/(nβ) with probability 1 − δ, for any loss.

    A prior chosen with pure ε-DP adds ln 2 + nε²/2 + ε√((n/2) ln(4/δ)) to KL. At ε = 0 it ignores the data.
    """
    if not math.isfinite(train_risk):
        raise InputError(f"train_risk is {train_risk}, but it must be finite.")
    check(kl=kl, n=n, delta=delta, beta=beta)
    privacy = private_prior_cost(epsilon=epsilon, n=n, delta=delta) if epsilon else 0.0
    return train_risk + (kl + privacy - math.log(delta)) / (n * beta)


def psi_gap(
    psi: Callable[[float], float], *, kl: float, n: int, delta: float, beta: float, epsilon: float = 0.0
) -> float:
    """gap ≤ (KL + ln(1/δ))/(nβ) + ψ(β)/β with probability 1 − δ, if L − M_β ≤ ψ(β)/β for every hypothesis.

    A prior chosen with pure ε-DP adds ln 2 + nε²/2 + ε√((n/2) ln(4/δ)) to KL (Banerjee and Montúfar 2021).
    """
    complexity = annealed_bound(0.0, kl=kl, n=n, delta=delta, beta=beta, epsilon=epsilon)
    try:
        cumulant = float(psi(beta))
    except (ArithmeticError, ValueError):
        cumulant = math.nan
    if not cumulant >= 0:
        raise InputError(
            f"psi({beta}) is {cumulant}, but a bound on a centred log-MGF is at least 0. Choose a beta in ψ's domain."
        )
    return complexity + cumulant / beta


def psi_expected_gap(psi: Callable[[float], float], *, kl: float, n: int, epsilon: float = 0.0) -> float:
    """gen ≤ ψ*⁻¹(E KL/n) in expectation over the data, where `kl` is the expected KL. No β has to be fixed.

    A prior chosen with pure ε-DP adds nε²/2 to KL.
    """
    return inverse_dual(psi, _information(kl, n, epsilon))


def sub_gaussian_gap(*, sigma: float, kl: float, n: int, delta: float, beta: float, epsilon: float = 0.0) -> float:
    """gap ≤ (KL + ln(1/δ))/(nβ) + βσ²/2 with probability 1 − δ, for a σ-sub-Gaussian loss.

    A prior chosen with pure ε-DP adds to KL as in `psi_gap`.
    """
    return sub_gamma_gap(sigma=sigma, scale=0.0, kl=kl, n=n, delta=delta, beta=beta, epsilon=epsilon)


def sub_gamma_gap(
    *, sigma: float, scale: float, kl: float, n: int, delta: float, beta: float = 1.0, epsilon: float = 0.0
) -> float:
    """gap ≤ (KL + ln(1/δ))/(nβ) + βσ²/(2(1 − cβ)) with probability 1 − δ, if −loss is sub-gamma (σ, c) and cβ < 1.

    A prior chosen with pure ε-DP adds to KL as in `psi_gap`.
    """
    check(sigma=sigma, beta=beta, scale=scale)
    if scale * beta >= 1:
        raise InputError(f"scale × beta is {scale * beta}, but a sub-gamma bound needs it below 1. Lower beta.")
    return psi_gap(
        lambda b: (b * sigma) ** 2 / (2 * (1 - scale * b)), kl=kl, n=n, delta=delta, beta=beta, epsilon=epsilon
    )


def sub_gamma_expected_gap(*, sigma: float, scale: float, kl: float, n: int, epsilon: float = 0.0) -> float:
    """gen ≤ √(2σ²y) + cy in expectation, at y = E KL/n, plus ε²/2 for a prior chosen with pure ε-DP."""
    check(sigma=sigma, scale=scale)
    information = _information(kl, n, epsilon)
    return sigma * math.sqrt(2 * information) + (scale * information if scale and information else 0.0)


def _information(kl: float, n: int, epsilon: float) -> float:
    """At least I(W;S)/n, since I(W;S) ≤ I(prior;S) + I(W;S | prior) ≤ nε²/2 + E KL."""
    check(kl=kl, epsilon=epsilon, n=n)
    return kl / n + epsilon * epsilon / 2
