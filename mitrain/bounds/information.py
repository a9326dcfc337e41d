"""Bounds from I(W;S) and I(W;Zi), and caps on I(W;S) for noisy algorithms.

`sigma` is the loss's sub-Gaussian constant under the data law, for every fixed hypothesis: (b − a)/2 for a loss in
[a, b]. Norms must be enforced by projection or clipping; an observed maximum is no bound.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mitrain.arguments import nonnegative, positive
from mitrain.bounds.domains import check
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.subsampling import sampled_divergence


def xu_raginsky(information: float, *, n: int, sigma: float = 0.5) -> float:
    """|gen| ≤ √(2σ² I(W;S)/n), for n i.i.d. examples (Xu and Raginsky 2017, Theorem 1)."""
    check(information=information, n=n, sigma=sigma)
    return math.sqrt(2 * sigma**2 * information / n)


def individual_sample(information: ArrayLike, *, sigma: float = 0.5) -> float:
    """|gen| ≤ mean_i √(2σ² I(W;Zi)), from one I(W;Zi) or one per example (Bu, Zou and Veeravalli 2020)."""
    check(sigma=sigma)
    return float(np.mean(np.sqrt(2 * sigma**2 * _nonnegative_terms("information", information))))


def inverse_dual(psi: Callable[[float], float], information: float) -> float:
    """ψ*⁻¹(y) = inf over λ > 0 of (y + ψ(λ))/λ, for convex ψ with ψ(0) = ψ'(0) = 0.

    If ψ bounds the centred log-MGF of −loss, then gen ≤ ψ*⁻¹(I(W;Zi)) (Bu, Zou and Veeravalli 2020, Theorem 2). Every λ
    gives a valid bound, so an inexact search errs on the safe side. Past the end of its domain ψ may be infinite,
    negative or undefined.
    """
    check(information=information)

    def objective(rate: float) -> float:
        try:
            with np.errstate(all="ignore"):
                value = float(psi(rate))
        except (ArithmeticError, ValueError):
            return math.inf
        # Rounding can leave ψ a hair below zero near the origin; a pole leaves it far below.
        return (information + max(value, 0.0)) / rate if value > -1e-12 else math.inf

    rates = np.geomspace(1e-12, 1e12, 481)
    for _ in range(8):
        values = [objective(float(rates[0]))]
        # The objective falls, then rises. Stopping at the first rise keeps the search from crossing a pole of ψ.
        while len(values) < len(rates) and (value := objective(float(rates[len(values)]))) <= values[-1] < math.inf:
            values.append(value)
        best = len(values) - 1
        rates = np.geomspace(rates[max(best - 1, 0)], rates[min(best + 1, len(rates) - 1)], 21)
    return values[best]


def gaussian_mean_bound(*, n: int, dimension: int = 1, std: float = 1.0) -> float:
    """The individual-sample bound for the mean of n Gaussians at squared loss (Bu, Zou and Veeravalli 2020).

    gen ≤ s²d √(2((n+1)/n)² ln(n/(n−1))), where the true gap is 2s²d/n.
    """
    check(n=n, dimension=dimension, std=std)
    return math.inf if n == 1 else std**2 * dimension * (n + 1) / n * math.sqrt(-2 * math.log1p(-1 / n))


def output_noise_information(*, dimension: int, norm: float, noise_std: float) -> float:
    """I(W;S) ≤ (d/2) ln(1 + B²/(d s²)) when W = f(S) + N(0, s²I) and ‖f‖ ≤ B."""
    check(dimension=dimension, norm=norm, noise_std=noise_std)
    return dimension / 2 * math.log1p((norm / noise_std) ** 2 / dimension)


def noisy_steps_information(step_sizes: ArrayLike, noise_stds: ArrayLike, *, dimension: int, clip: float) -> float:
    """I(W;S) ≤ Σ_t (d/2) ln(1 + η_t²G²/(d s_t²)), for gradients of norm at most G (Pensia, Jog and Loh 2018).

    The steps must be plain gradient steps, and the initialization and the batches must ignore the data.
    """
    check(dimension=dimension)
    ratios = _signal_to_noise(step_sizes, noise_stds, clip)
    return float(dimension / 2 * np.log1p(ratios / dimension).sum())


def sgld_by_example(
    step_sizes: ArrayLike, noise_stds: ArrayLike, examples: ArrayLike, *, n: int, clip: float, sigma: float = 0.5
) -> float:
    """gen ≤ (σ/n) Σ_i √(Σ_{t in T_i} η_t²G²/s_t²) (Bu, Zou and Veeravalli 2020).

    Step t uses the single example `examples[t]`, chosen without regard to the data. Average over random orders.
    """
    check(n=n, sigma=sigma)
    return sigma / n * _sum_of_roots(_signal_to_noise(step_sizes, noise_stds, clip), examples, n)


def gradient_variance(
    step_sizes: ArrayLike,
    noise_stds: ArrayLike,
    variances: ArrayLike,
    batches: ArrayLike,
    *,
    n: int,
    batch_size: int,
    sigma: float = 0.5,
) -> float:
    """gen ≤ (σ√(2b)/(2n)) Σ_j √(Σ_{t in T_j} β_t η_t Var_t), where s_t² = 2η_t/β_t (Wang, Huang, Gao and Calmon 2021).

    Step t uses batch `batches[t]` of a fixed partition into batches of at most b examples; reshuffling is not covered.
    Var_t is the trace of the covariance of the batch's mean gradient across reruns.
    """
    check(n=n, batch_size=batch_size, sigma=sigma)
    ratios, spread = _signal_to_noise(step_sizes, noise_stds, 1.0), _nonnegative_terms("variances", variances)
    if spread.shape != ratios.shape:
        raise InputError(f"There are {len(ratios)} steps but {len(spread)} variances. Give one variance per step.")
    return sigma * math.sqrt(2 * batch_size) / (2 * n) * _sum_of_roots(2 * ratios * spread, batches, n)


def gibbs_gap(information: float, *, lautum: float, gamma: float) -> float:
    """gen = (I(W;S) + lautum)/γ exactly, for the posterior ∝ prior × exp(−γ Lh) (Aminian et al. 2021)."""
    check(information=information, lautum=lautum, gamma=gamma)
    return (information + lautum) / gamma


def _nonnegative_terms(name: str, terms: ArrayLike) -> Floats:
    array = np.atleast_1d(np.asarray(terms, dtype=float))
    if array.ndim != 1 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}, but it must be a number or a non-empty list of numbers.")
    nonnegative(**{name: float(array.min())})
    return array


def _signal_to_noise(step_sizes: ArrayLike, noise_stds: ArrayLike, clip: float) -> Floats:
    steps, stds = _nonnegative_terms("step_sizes", step_sizes), _nonnegative_terms("noise_stds", noise_stds)
    positive(clip=clip, noise_stds=float(stds.min()))
    if len(stds) not in (1, len(steps)):
        raise InputError(f"There are {len(steps)} step sizes but {len(stds)} noise levels. Give one of each per step.")
    return (steps * clip / stds) ** 2


def _sum_of_roots(terms: Floats, owners: ArrayLike, n: int) -> float:
    index = np.asarray(owners, dtype=float)
    if index.shape != terms.shape or not np.all((index >= 0) & (index < n) & (index == index.round())):
        raise InputError(f"Each of the {len(terms)} steps needs the number, from 0 to n − 1, of the data that it used.")
    return float(np.sqrt(np.bincount(np.unique(index, return_inverse=True)[1], weights=terms)).sum())


def clipped_steps(*, steps: int, noise_multiplier: float, rate: float = 1.0, sigma: float = 0.5) -> float:
    """|gen| ≤ √(2σ²TK) after T plain steps with noise of z clipping norms on the sum of the clipped gradients.

    K = KL((1 − q) N(0, 1) + q N(1/z, 1) ‖ N(0, 1)) where a step takes each example with the chance q, the rate, and
    I(W;S) ≤ nTK. For full batches K = 1/(2z²), so |gen| ≤ σ√T/z. This is the bound of Negrea et al. (2019) with the
    largest gradient in place of each example's own.
    """
    check(steps=steps, noise_multiplier=noise_multiplier, rate=rate, sigma=sigma)
    if rate > 1:
        raise InputError(f"rate is {rate}, but a probability is at most 1. Give the batch size divided by n.")
    return math.sqrt(2 * sigma**2 * steps * float(sampled_divergence(1 / noise_multiplier, rate)))
