"""Bounds on the risk L of one network, for losses in [0, 1] (Buzaglo et al. 2024; Dziugaite and Roy 2025).

Each holds with probability 1 − δ over n i.i.d. examples and the draw, for a prior π that is independent of them. A
result of 1 is vacuous. `coded_model` holds for any model. The others certify one exact draw: never an MCMC draw, the
best of several, or a student trained by SGD.
"""

import math

from mitrain.arguments import positive
from mitrain.bounds.domains import check
from mitrain.bounds.kl import binary_kl, kl_inverse, largest_within
from mitrain.bounds.posterior import catoni_single_draw
from mitrain.errors import InputError


def guess_and_check_bound(log_probability: float, *, n: int, delta: float) -> float:
    """L ≤ (ln(1/π(interpolators)) + ln(1/δ))/n, for the first draw from π that fits the sample.

    `log_probability` is ln π(interpolators), or any smaller number.
    """
    check(log_probability=log_probability, n=n, delta=delta)
    return min(1.0, (-log_probability - math.log(delta)) / n)


def teacher_bound(size: int, *, levels: int, n: int, delta: float) -> float:
    """L ≤ (m ln Q + ln(1/δ))/n for guess and check, when a teacher gives the labels.

    m = `size` is the teacher's parameters plus the student's neurons. The prior is uniform on Q = `levels` values,
    zero among them, and each neuron has a scale applied after its activation. The student is as deep as the teacher
    and at least as wide, and the teacher lies on the prior's grid.
    """
    return guess_and_check_bound(-_teacher_nats(size, levels), n=n, delta=delta)


def teacher_sample_size(size: int, *, levels: int, risk: float, delta: float) -> int:
    """The least n at which `teacher_bound` reaches `risk`: ⌈(m ln Q + ln(1/δ))/risk⌉."""
    positive(risk=risk)
    check(risk=risk, delta=delta)
    return math.ceil((_teacher_nats(size, levels) - math.log(delta)) / risk)


def gibbs_draw_bound(train_risk: float, *, log_z: float, beta: float, rate: float, n: int, delta: float) -> float:
    """L ≤ Φ⁻¹_{λ/n}((1 − β/λ) Lh + (−ln Z_β + ln(1/δ))/λ), for one draw with density ∝ π exp(−β Lh).

    `log_z` is ln Z_β = ln E_π exp(−β Lh), or any smaller number. β multiplies the mean loss; it and the `rate` λ are
    fixed before the data is seen.
    """
    check(log_z=log_z, train_risk=train_risk, beta=beta)
    return catoni_single_draw(train_risk, log_ratio=-beta * train_risk - log_z, n=n, delta=delta, rate=rate)


def gibbs_oracle(risk: float, *, kl: float, n: int, delta: float, rate: float | None = None) -> float:
    """L ≤ Φ⁻¹_{λ/n}(q + (KL(ρ‖π) + ln(2/δ))/λ) for one Gibbs draw at β = λ, given any distribution ρ of mean risk R.

    ρ may depend on the population, but not on the sample. The bound follows from −ln Z_λ ≤ λ Lh(ρ) + KL(ρ‖π). Lh(ρ) is
    a mean of n independent values in [0, 1], so it is at most q, the largest value with kl(q‖R) ≤ ln(2/δ)/n. That never
    exceeds Hoeffding's R + √(ln(2/δ)/(2n)), and it keeps the rate 1/n when R is small.

    Pass the β of your draw as `rate`. Without one the result is b = kl⁻¹(q, (KL + ln(2/δ))/n), which holds only for a
    draw at the best β, n ln(b(1 − q)/(q(1 − b))). That β ignores the sample, and is infinite when R = 0.
    """
    check(risk=risk, kl=kl, n=n, delta=delta)
    train_risk = largest_within(lambda q: binary_kl(q, risk), risk, math.log(2 / delta) / n) if risk else 0.0
    if rate is None:
        return coded_model(train_risk, nats=kl, n=n, delta=delta / 2)
    return catoni_single_draw(train_risk, log_ratio=kl, n=n, delta=delta / 2, rate=rate)


def teacher_oracle(
    teacher_risk: float, *, size: int, levels: int, n: int, delta: float, rate: float | None = None
) -> float:
    """`gibbs_oracle` with ρ on the networks that copy one teacher on the grid, so that KL ≤ m ln Q."""
    check(teacher_risk=teacher_risk)
    return gibbs_oracle(teacher_risk, kl=_teacher_nats(size, levels), n=n, delta=delta, rate=rate)


def coded_model(train_risk: float, *, nats: float, n: int, delta: float) -> float:
    """L ≤ kl⁻¹(Lh, (code length + ln(1/δ))/n), for all models of a prefix code at once (Langford 2005).

    `nats` is the code length, m ln Q for m parameters on Q levels. It must cover all that prediction takes from the
    data, scales and preprocessing included.
    """
    check(train_risk=train_risk, nats=nats, n=n, delta=delta)
    return kl_inverse(train_risk, (nats - math.log(delta)) / n)


def safe_log_z(log_estimate: float, *, delta: float) -> float:
    """ln Z ≥ ln Ẑ − ln(1/δ) for an unbiased Ẑ ≥ 0 of a Z ≤ 1, by Markov's inequality.

    This δ adds to that of the bound that takes the result.
    """
    check(delta=delta)
    if not log_estimate < math.inf:
        raise InputError(f"log_estimate is {log_estimate}, but it must be the logarithm of a finite estimate of Z.")
    return min(0.0, log_estimate + math.log(delta))


def _teacher_nats(size: int, levels: int) -> float:
    check(size=size, levels=levels)
    if levels < 2:
        raise InputError(f"levels is {levels}, but a grid needs at least 2 values, such as 16 for 4 bits.")
    return size * math.log(levels)
