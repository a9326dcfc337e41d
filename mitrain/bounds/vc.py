"""Bounds from the size of a class of binary classifiers, and fast rates for any loss in [0, 1].

A problem is (B, β)-Bernstein if E(l_f − l_f*)² ≤ B (E[l_f − l_f*])^β for every f, where f* has the least risk in the
class. Every problem is (4, 0)-Bernstein. `excess` is R, the training loss less that of f*; for an ERM, 0 is safe.
"""

import math

import numpy as np
from scipy.special import logsumexp

from mitrain.arguments import count, unit_interval
from mitrain.bounds.domains import check
from mitrain.errors import InputError


def vc_cmi(*, dimension: int, n: int) -> float:
    """CMI ≤ ln Σ_{k≤d} C(2n, k) for a globally consistent ERM on a class of VC dimension d.

    Such a learner has one output for each labelling of the supersample, and Sauer's lemma counts the labellings
    (Steinke and Zakynthinou 2020; Grünwald, Steinke and Zakynthinou 2021). Other ERMs can reach n ln 2.
    Above d = 10⁶ the sum is bounded by 2n H(min(d/2n, ½)), which is larger by less than one part in 10⁵.
    """
    check(n=n)
    if dimension == 0:
        return 0.0
    check(dimension=dimension)
    if min(dimension, 2 * n) > 10**6:
        share = min(dimension, n) / (2 * n)
        return -2 * n * (share * math.log(share) + (1 - share) * math.log1p(-share))
    sizes = np.arange(1, min(dimension, 2 * n) + 1)
    return float(np.logaddexp(0, logsumexp(np.cumsum(np.log((2 * n + 1 - sizes) / sizes)))))


def vc_gap(*, dimension: int, n: int, delta: float) -> float:
    """With probability 1 − δ, every hypothesis has gap ≤ √(2d ln(en/d)/n) + √(ln(1/δ)/(2n)).

    Source: Mohri, Rostamizadeh and Talwalkar, Foundations of Machine Learning. Sauer's estimate needs d ≤ n, so a
    larger dimension counts as n, where the bound already exceeds 1.
    """
    check(n=n, delta=delta)
    log_growth = 0.0
    if dimension != 0:
        count(dimension=dimension)
        log_growth = min(dimension, n) * (1 + math.log(n / min(dimension, n)))
    return math.sqrt(2 * log_growth / n) + math.sqrt(-math.log(delta) / (2 * n))


def rademacher_gap(complexity: float, *, n: int, delta: float) -> float:
    """With probability 1 − δ, every hypothesis has gap ≤ 2R̂ + 3√(ln(2/δ)/(2n)), for any loss in [0, 1].

    R̂ = E_σ sup_f mean_i σ_i loss(f, z_i) is the empirical Rademacher complexity of the loss class (Mohri, Rostamizadeh
    and Talwalkar). The supremum must be exact: a heuristic fit gives less, and then this bounds nothing.
    """
    check(complexity=complexity, n=n, delta=delta)
    return 2 * complexity + 3 * math.sqrt(math.log(2 / delta) / (2 * n))


# The constants (B, β) of squared loss on a convex class, when predictions and labels share an interval of length 1.
CONVEX_SQUARED_LOSS = (4.0, 1.0)
ANY_BOUNDED_LOSS = (4.0, 0.0)
# Just inside the lemma's range, which ends at 1/(1 + √2).
_LARGEST_LEMMA_RATE = 0.4


def label_noise_bernstein(noise: float) -> tuple[float, float]:
    """(B, β) = (1/(1 − 2p), 1) when the labels are those of a member of the class, each flipped with probability p."""
    if not 0 <= noise < 0.5:
        raise InputError(f"noise is {noise}, but the share of flipped labels must be at least 0 and below 0.5.")
    return 1 / (1 - 2 * noise), 1.0


def lemma_constant(eta: float) -> float:
    """C_η of the main lemma of Grünwald, Steinke and Zakynthinou (2021).

    For |r0|, |r1| ≤ 1 and a fair bit S, E exp(η(r_{1−S} − r_S − η C_η r_{1−S}²)) ≤ 1.
    """
    if not 0 < eta < 1 / (1 + math.sqrt(2)):
        raise InputError(f"eta is {eta}, but the lemma holds only for 0 < eta < 1/(1 + √2), which is about 0.414.")
    g = math.sqrt(2) * eta / (1 - eta)
    return (2 + 2 * g * _log_remainder(g)) / (1 - eta)


def bernstein_expected(cmi: float, *, n: int, bernstein: tuple[float, float], excess: float = 0.0) -> float:
    """gen ≤ min(1, 2β) E[R] + 4 pow(CMI/(n η_max)) (Grünwald, Steinke and Zakynthinou 2021).

    `cmi` is the total I(W;U|Z), pow(a) = max(a^(1/(2−β)), a) and η_max = 1/(2B C_{1/4}).
    """
    check(cmi=cmi, n=n)
    beta, eta = _rates(bernstein, excess)
    return min(1, 2 * beta) * excess + 4 * _power(cmi / (n * eta), beta)


def bernstein_probable(
    kl: float, *, n: int, delta: float, bernstein: tuple[float, float], excess: float = 0.0
) -> float:
    """With probability 1 − δ, gap ≤ min(1, 2β)R + 8 pow((K + llog)/(n η_max)) + η_max/(4√n) + 24 ln(1/δ)/(√n η_max).

    K is the KL to an almost exchangeable prior, averaged over the ghost sample (Grünwald, Steinke and Zakynthinou
    2021). llog = ln(⌈log₂ √n⌉ + 3), where the paper has + 2; the larger constant is the safe one.
    """
    check(kl=kl, n=n, delta=delta)
    beta, eta = _rates(bernstein, excess)
    root = math.sqrt(n)
    complexity = kl + math.log(math.ceil(math.log2(root)) + 3)
    deviation = eta / (4 * root) - 24 * math.log(delta) / (root * eta)
    return min(1, 2 * beta) * excess + 8 * _power(complexity / (n * eta), beta) + deviation


def unexpected_bernstein(
    second_moment: float, *, kl: float, n: int, delta: float, reference_moment: float | None = None
) -> float:
    """With probability 1 − δ, gap ≤ min over η in G of η ϑ(η) V + (KL + ln(|G|/δ))/(ηn).

    V is the posterior's mean squared loss on the sample, ϑ(u) = (−ln(1 − u) − u)/u², and G = {1/2, 1/4, …} has
    ⌈log₂(√(n/ln(1/δ))/2)⌉ members. The prior must not depend on the data (Mhammedi, Grünwald and Guedj 2019).

    With `reference_moment`, the sample is cut into two parts, fixed in advance, and each has a reference predictor
    and a prior that may depend on the other part. V is then the mean squared difference between the posterior's loss
    and the reference's, which a stable learner makes small however noisy the labels, and KL is the mean over the two
    priors. With V′ = `reference_moment`, the references' mean squared loss, gap ≤ min over η and ν in G of
    η ϑ(η) V + 2(KL + ln(2|G|/δ))/(ηn) + ν ϑ(ν) V′ + 2 ln(2|G|/δ)/(νn).
    """
    return _empirical(_unconditional_constants(n, delta), second_moment, kl, n, delta, reference_moment)


def conditional_bernstein(
    second_moment: float, *, kl: float, n: int, delta: float, reference_moment: float | None = None
) -> float:
    """With probability 1 − δ, gap ≤ min over η in G of η C_η V + (K + ln(|G|/δ))/(ηn), with no Bernstein condition.

    K is the KL to an almost exchangeable prior, averaged over the ghost sample, so a VC class has a finite one. V and
    `reference_moment` are as in `unexpected_bernstein`, and G = {0.4, 0.2, …} has one member more. This is derived
    from the main lemma of Grünwald, Steinke and Zakynthinou (2021): negating r and flipping S moves the lemma's square
    to the training example, and Jensen's inequality averages the ghost sample out.
    """
    grid = [_LARGEST_LEMMA_RATE * 0.5**power for power in range(len(_unconditional_constants(n, delta)) + 1)]
    return _empirical({eta: lemma_constant(eta) for eta in grid}, second_moment, kl, n, delta, reference_moment)


def _unconditional_constants(n: int, delta: float) -> dict[float, float]:
    """ϑ(η) for each η in G. For X ≤ 1, E exp(η(EX − X − ηϑ(η)X²)) ≤ 1."""
    check(n=n, delta=delta)
    size = max(1, math.ceil(math.log2(math.sqrt(n / -math.log(delta)) / 2)))
    return {0.5**power: _log_remainder(0.5**power) for power in range(1, size + 1)}


def _empirical(
    constants: dict[float, float], moment: float, kl: float, n: int, delta: float, reference_moment: float | None
) -> float:
    """Return the gap bound from E exp(ηn(gap − η constant V) − KL) ≤ 1, by Markov and a union bound over η."""
    unit_interval(second_moment=moment)
    check(kl=kl)

    def least(constants: dict[float, float], moment: float, kl: float, n: float, delta: float) -> float:
        complexity = (kl + math.log(len(constants)) - math.log(delta)) / n
        return min(eta * constant * moment + complexity / eta for eta, constant in constants.items())

    if reference_moment is None:
        return least(constants, moment, kl, n, delta)
    check(reference_moment=reference_moment)
    # Each part has that inequality given the other. They are dependent, so Cauchy–Schwarz joins them at half the rate.
    references = least(_unconditional_constants(n, delta), reference_moment, 0.0, n / 2, delta / 2)
    return least(constants, moment, kl, n / 2, delta / 2) + references


def conditional_pac_bayes(kl: float, *, n: int, delta: float) -> float:
    """With probability 1 − δ, |gap| ≤ √(2(KL + ln(2√n/δ))/(n − 1)) + √(ln(4/δ)/(2n)) (Hellström and Durisi 2020).

    The prior may depend on the whole supersample, but not on the mask. The first term bounds the gap to the ghost
    sample: that gap is 1/√n-sub-Gaussian under the prior, so E exp((n − 1) gap²/2) ≤ √n. The second is Hoeffding's
    step from the ghost sample to the population. Each spends δ/2.
    """
    check(kl=kl, n=n, delta=delta)
    if n == 1:
        return math.inf
    to_ghost = math.sqrt(2 * (kl + math.log(2 * math.sqrt(n) / delta)) / (n - 1))
    return to_ghost + math.sqrt(math.log(4 / delta) / (2 * n))


def check_bernstein(bernstein: tuple[float, float]) -> tuple[float, float]:
    """Refuse constants outside the theorem's domain."""
    try:
        scale, beta = (float(constant) for constant in bernstein)
    except (TypeError, ValueError):
        scale = beta = math.nan
    if not (1 <= scale < math.inf and 0 <= beta <= 1):
        raise InputError(
            f"bernstein is {bernstein!r}, but it must be a pair (B, beta) with B at least 1 and beta in [0, 1]. "
            "(4, 0) always holds, and a B below 1 may be raised to 1."
        )
    return scale, beta


def _rates(bernstein: tuple[float, float], excess: float) -> tuple[float, float]:
    """β and η_max."""
    scale, beta = check_bernstein(bernstein)
    if not -1 <= excess <= 1:
        raise InputError(f"excess is {excess}, but a difference of two losses in [0, 1] lies in [-1, 1].")
    return beta, 1 / (2 * scale * lemma_constant(0.25))


def _power(rate: float, beta: float) -> float:
    return max(math.pow(rate, 1 / (2 - beta)), rate)


def _log_remainder(u: float) -> float:
    """(−ln(1 − u) − u)/u², by its series where the difference would cancel."""
    return sum(u**power / (power + 2) for power in range(8)) if u < 1e-2 else (-math.log1p(-u) - u) / u**2
