"""PAC-Bayes bounds on the risk L of a stochastic predictor, for losses in [0, 1].

Each holds with probability 1 − δ over n i.i.d. examples, for all posteriors at once. `train_risk` (Lh) is the
posterior's mean loss on those examples, and `kl` its divergence from a prior that is independent of them. A result of
1 is vacuous. To choose among k priors or settings after seeing the data, pass δ/k.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from mitrain.bounds.domains import check
from mitrain.bounds.kl import kl_inverse
from mitrain.errors import InputError


def mcallester(train_risk: float, *, kl: float, n: int, delta: float) -> float:
    """L ≤ Lh + √((KL + ln(2√n/δ))/(2n)) (McAllester 1999, with the constant of Maurer 2004)."""
    check(train_risk=train_risk)
    return min(1.0, train_risk + math.sqrt(_budget(kl, n, delta) / 2))


def pac_bayes_kl(train_risk: float, *, kl: float, n: int, delta: float) -> float:
    """L ≤ kl⁻¹(Lh, (KL + ln(2√n/δ))/n) (Seeger 2002; Maurer 2004)."""
    check(train_risk=train_risk)
    return kl_inverse(train_risk, _budget(kl, n, delta))


def pac_bayes_relaxed(train_risk: float, *, kl: float, n: int, delta: float) -> float:
    """L ≤ Lh + √(2 Lh c) + 2c with c = (KL + ln(2√n/δ))/n: a rate of 1/n when Lh is small (McAllester 2003)."""
    check(train_risk=train_risk)
    budget = min(1.0, _budget(kl, n, delta))
    return min(1.0, train_risk + math.sqrt(2 * train_risk * budget) + 2 * budget)


def catoni(train_risk: float, *, kl: float, n: int, delta: float, rate: float) -> float:
    """L ≤ Φ⁻¹_{λ/n}(Lh + (KL + ln(1/δ))/λ), for a rate λ fixed before the data is seen (Catoni 2007)."""
    check(kl=kl)
    return catoni_single_draw(train_risk, log_ratio=kl, n=n, delta=delta, rate=rate)


def catoni_single_draw(train_risk: float, *, log_ratio: float, n: int, delta: float, rate: float) -> float:
    """Catoni's bound for one θ drawn from the posterior: ln dρ/dπ(θ), which may be negative, replaces KL.

    The probability is over the data and that draw, so the rule that gives the posterior must be fixed in advance.
    """
    check(train_risk=train_risk, n=n, delta=delta, rate=rate)
    if not log_ratio > -math.inf:
        raise InputError(f"log_ratio is {log_ratio}, but it must be ln dρ/dπ at a draw from the posterior ρ.")
    return risk_from_annealed(max(0.0, train_risk + (log_ratio - math.log(delta)) / rate), beta=rate / n)


def risk_from_annealed(annealed: float, *, beta: float) -> float:
    """L ≤ Φ⁻¹_β(M_β) = (1 − e^(−βM))/(1 − e^(−β)), with equality for a 0-1 loss (Catoni 2007)."""
    check(annealed=annealed, beta=beta)
    return min(1.0, math.expm1(-beta * annealed) / math.expm1(-beta))


def private_prior_cost(*, epsilon: float, n: int, delta: float) -> float:
    """The nats to add to KL, in a bound at level δ, when the prior is chosen from the same n examples with pure ε-DP.

    They are ln 2 + nε²/2 + ε√((n/2) ln(4/δ)): the prior's max-information at level δ/2 (Dwork et al. 2015), and ln 2
    for halving the bound's own δ (Dziugaite and Roy 2018). Neighbouring samples differ by one replaced example.
    Finite-time SGLD is not pure DP.
    """
    check(epsilon=epsilon, n=n, delta=delta)
    return math.log(2) + n * epsilon * epsilon / 2 + epsilon * math.sqrt(n / 2 * (math.log(4) - math.log(delta)))


def private_prior(train_risk: float, *, kl: float, n: int, delta: float, epsilon: float, beta: float) -> float:
    """L ≤ Φ⁻¹_β(Lh + (KL + ln(2/δ) + nε²/2 + ε√((n/2) ln(4/δ)))/(nβ)), for a fixed β and a pure ε-DP prior.

    Neighbouring samples differ by one replaced example (Dziugaite and Roy 2018; Banerjee and Montúfar 2021).
    """
    check(kl=kl, beta=beta)
    cost = private_prior_cost(epsilon=epsilon, n=n, delta=delta)
    return catoni(train_risk, kl=kl + cost, n=n, delta=delta, rate=n * beta)


def occam_kl(curvatures: ArrayLike, *, distance: float, precision: float, n: int, beta: float) -> float:
    """KL(N(w, (nβH + λI)⁻¹) ‖ N(w0, I/λ)) = (λ/2)‖w − w0‖² + ½ Σ (ln(m_i/λ) + λ/m_i − 1), where m_i = nβh_i + λ.

    `curvatures` are the eigenvalues h_i ≥ 0 of H, `distance` is ‖w − w0‖ and `precision` is λ. The sum of logarithms
    is the log Occam factor (MacKay 1992; Banerjee and Montúfar 2021). Beside this KL, Lh must be the real loss under
    the posterior, and not its quadratic model.
    """
    check(distance=distance, precision=precision, beta=beta, n=n)
    eigenvalues = np.asarray(curvatures, dtype=float)
    if eigenvalues.ndim != 1 or not (np.isfinite(eigenvalues) & (eigenvalues >= 0)).all():
        raise InputError(
            "curvatures must list the eigenvalues of a positive semidefinite matrix, each finite and at least 0. "
            "Where the Hessian is indefinite, use the Gauss-Newton matrix."
        )
    excess = n * beta * eigenvalues / precision
    return precision / 2 * distance * distance + max(0.0, float(np.sum(np.log1p(excess) - excess / (1 + excess)))) / 2


def monte_carlo_risk(estimate: float, *, draws: int, delta: float) -> float:
    """Lh ≤ kl⁻¹(estimate, ln(2/δ)/m), from m independent draws of the posterior (Langford and Caruana 2001).

    A draw shared by a batch counts once; a fresh draw for every example makes m = n × passes. This δ adds to that of
    the bound that takes the result.
    """
    check(estimate=estimate, draws=draws, delta=delta)
    return kl_inverse(estimate, (math.log(2) - math.log(delta)) / draws)


def hold_out(error: float, *, n: int, delta: float) -> float:
    """L ≤ kl⁻¹(error, ln(1/δ)/n), for one predictor that is independent of the n examples (Langford 2005)."""
    check(error=error, n=n, delta=delta)
    return kl_inverse(error, -math.log(delta) / n)


def _budget(kl: float, n: int, delta: float) -> float:
    check(kl=kl, n=n, delta=delta)
    return (kl + math.log(2 * math.sqrt(n)) - math.log(delta)) / n
