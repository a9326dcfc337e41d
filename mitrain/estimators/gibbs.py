"""The information of a Gibbs posterior: estimated from its known law, or enumerated exactly.

The marginal of W is the mean of those laws. With a run's own law in that mean, KL(law ‖ mean) falls short of I(W;S) on
average; without it, it is too large (Poole et al. 2019). Where the two nearly agree, their errors cancel to first
order in the midpoint; where they do not, only the upper one is used.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy.special import gammaln, log_softmax, logsumexp, rel_entr, softmax

from mitrain.arguments import check_size, whole
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats, Kind
from mitrain.estimators.channel import gaussian_channel
from mitrain.estimators.intervals import mean_of
from mitrain.notices import Notice

FEWEST_RUNS = 20
# Every run is compared with every other of its block.
BLOCK_RUNS = 1000
# The two sides of a resolved estimate lie within this share of it.
RESOLUTION = 0.1
# Beyond this, exp(−energy) underflows.
LARGEST_ENERGY = 600.0
# An interval that reaches this share above its estimate gets a warning.
WIDE = 0.5
# Rounding leaves about this much where there is no information.
NEGLIGIBLE = 1e-9
METHOD, SHARE = "known conditional law", "I(W;S)/n"


def finite_law(
    log_posteriors: Floats, first_energies: Floats | None, *, n: int, confidence: float
) -> dict[str, Estimate]:
    """Estimate the three informations of a finite posterior.

    `first_energies` (runs, K) is γ/n × Z1's loss. It is None for a law of another form, where I(W;S)/n stands in.
    """
    laws, runs = np.exp(log_posteriors), len(log_posteriors)
    marginal = laws.mean(axis=0)
    lower = rel_entr(laws, np.maximum(marginal, laws / runs)).sum(axis=1)
    mutual = _between(lower, _held_out_divergence(laws), confidence)
    # The sum of the two informations is a covariance, which needs no marginal inside a logarithm.
    both = ((laws - marginal) * (log_posteriors - log_posteriors.mean(axis=0))).sum(axis=1) * runs / (runs - 1)
    individual = share_of(mutual[0], n)
    if first_energies is not None and np.ptp(first_energies, axis=1).max() < LARGEST_ENERGY:
        pairs = [_finite_individual(log_posteriors[rows], first_energies[rows]) for rows in _blocks(runs)]
        below, above = np.concatenate(pairs, axis=1)
        found = _poisson_upper_limit(_between(below, above, confidence)[0])
        individual = found if found.kind == "estimate" or found.high < individual.high else individual
    results = {"global": mutual[0], "individual": individual, "lautum": _lautum(both, *mutual, confidence)}
    return {name: _flagged(result) for name, result in results.items()}


def gaussian_law(
    means: Floats, first_shares: Floats | None, *, noise_std: float, n: int, confidence: float
) -> dict[str, Estimate]:
    """Estimate the three informations of W = Σ of n i.i.d. terms + N(0, s²I). `first_shares` holds Z1's term."""
    signal = (means - means.mean(axis=0)) / noise_std
    runs, dimension = signal.shape
    both = np.square(signal).sum(axis=1) * runs / (runs - 1)
    if 10 * dimension <= min(runs, BLOCK_RUNS):
        noise = np.random.default_rng(0).standard_normal(signal.shape)
        *sides, negentropy = _mixture_terms(signal, noise)
        mutual = _between(sides[0], sides[1], confidence)
        if mutual[0].kind == "estimate":
            # I(W;Zi) = h(W) − h(W less one share): the value for Gaussian data, corrected by the two negentropies.
            individual = share_of(mutual[0], n)
            if first_shares is not None:
                rest = _mixture_terms(signal - first_shares / noise_std, noise)[2]
                terms = _gaussian_share(signal, n) + rest - negentropy
                individual = replace(mean_of(terms, confidence=confidence), method=METHOD)
            return {"global": mutual[0], "individual": individual, "lautum": _lautum(both, *mutual, confidence)}
    upper = gaussian_channel(means, noise_std=noise_std, confidence=confidence, deterministic=True)
    lautum = _lautum(both, upper, np.full(runs, upper.value), confidence)
    return {"global": upper, "individual": share_of(upper, n), "lautum": lautum}


def varying_gaussian_law(means: Floats, scales: Floats, *, confidence: float) -> Estimate:
    """I(W;S) ≤ E KL(posterior ‖ Q) for Gaussian posteriors whose covariance varies. Q is a Gaussian fit to other runs.

    `scales` (runs, blocks, k, k) has the Cholesky factors of each covariance's diagonal blocks.
    """
    centres, terms = means.reshape(*scales.shape[:3], 1), np.empty(len(means))
    for held in np.array_split(np.arange(len(means)), 10):
        offsets = centres - np.delete(centres, held, axis=0).mean(axis=0)
        moments = scales @ scales.mT + offsets @ offsets.mT
        fitted = np.delete(moments, held, axis=0).mean(axis=0)
        traces = (np.linalg.inv(fitted) * moments[held]).sum(axis=(1, 2, 3))
        volumes = np.linalg.slogdet(fitted)[1].sum() - 2 * np.linalg.slogdet(scales[held])[1].sum(axis=1)
        terms[held] = (traces + volumes - means.shape[1]) / 2
    return replace(mean_of(terms, confidence=confidence), low=0.0, kind="upper", method=METHOD)


def _blocks(runs: int) -> list[np.ndarray]:
    return np.array_split(np.arange(runs), math.ceil(runs / BLOCK_RUNS))


def _between(lower: Floats, upper: Floats, confidence: float) -> tuple[Estimate, Floats]:
    """Return an estimate and its per-run terms: the midpoint of `lower` and `upper` if they are close, else `upper`."""
    below, above = mean_of(lower, confidence=confidence), mean_of(upper, confidence=confidence)
    resolved = above.value - below.value <= RESOLUTION * above.value + NEGLIGIBLE
    terms = (lower + upper) / 2 if resolved else upper
    kind: Kind = "estimate" if resolved else "upper"
    value = float(terms.mean())
    return Estimate(value, min(below.low, value), max(above.high, value), kind, method=METHOD), terms


def _poisson_upper_limit(found: Estimate) -> Estimate:
    """Return `found` with a higher upper limit, since a rare hypothesis makes a low estimate's variance low too.

    The upper end is moved to where it would be if the variance grew in proportion to the mean, as a count's does.
    """
    if found.kind != "estimate" or found.value <= NEGLIGIBLE:
        return found
    reach = (found.high - found.value) / found.value
    return replace(found, high=found.value * (reach / 2 + math.hypot(1, reach / 2)) ** 2)


def _flagged(found: Estimate) -> Estimate:
    if found.kind != "estimate" or found.high <= (1 + WIDE) * found.value + NEGLIGIBLE:
        return found
    return replace(found, warnings=(Notice("few_runs_dominate"),))


def _held_out_divergence(laws: Floats) -> Floats:
    """KL(law ‖ the other runs' mean), with enough of the uniform law mixed in to cover hypotheses that they missed."""
    runs, size = laws.shape
    marginals = np.maximum(laws.sum(axis=0) - laws, 0) / (runs - 1)
    weights = (1e-6 / runs, 1 / runs, 0.03, 0.3, 1.0)
    candidates: list[Floats] = [rel_entr(laws, (1 - w) * marginals + w / size).sum(axis=1) for w in weights]
    return min(candidates, key=lambda terms: float(terms.mean()))


def _finite_individual(log_posteriors: Floats, first_energies: Floats) -> tuple[Floats, Floats]:
    """P(W given Z1) is the mean, over all runs, of the posterior with that Z1 in place of the run's own first row."""
    rest = softmax(log_posteriors + first_energies, axis=1)
    likelihoods = np.exp(first_energies.min(axis=1, keepdims=True) - first_energies)
    inverse_normalizers = 1 / (likelihoods @ rest.T)
    runs = len(rest)
    laws = likelihoods * (inverse_normalizers @ rest) / runs
    marginal = np.maximum(laws.mean(axis=0), 1e-300)
    lower = rel_entr(laws, np.maximum(marginal, laws / runs)).sum(axis=1)
    # The other rows of each run move the estimate too. This is their first-order influence, which has mean zero.
    log_ratios = np.log(np.maximum(laws, 1e-300) / marginal)
    influence = (inverse_normalizers * ((likelihoods * log_ratios) @ rest.T)).mean(axis=0) - lower.mean()
    return lower + influence, _held_out_divergence(laws) + influence


def share_of(mutual: Estimate, n: int) -> Estimate:
    """I(W;Zi) ≤ I(W;S)/n, for independent examples whose order does not matter."""
    return Estimate(mutual.value / n, 0.0, mutual.high / n, "upper", mutual.warnings, method=SHARE)


def _lautum(both: Floats, mutual: Estimate, terms: Floats, confidence: float) -> Estimate:
    rest = replace(mean_of(both - terms, confidence=confidence), method=METHOD)
    if mutual.kind == "estimate":
        return rest
    total = mean_of(both, confidence=confidence)
    return replace(rest, kind="lower", low=max(total.low - mutual.high, 0), high=total.high - max(mutual.low, 0))


def _mixture_terms(signal: Floats, noise: Floats) -> Floats:
    """For W = signal + N(0, I), each run's lower and upper term of I(W;S), and its term of W's negentropy."""
    terms = np.zeros((3, len(signal)))
    for rows in _blocks(len(signal)):
        centres, count = signal[rows] - signal[rows].mean(axis=0), len(rows)
        covariance = np.eye(signal.shape[1]) + centres.T @ centres / count
        own = -np.square(noise[rows]).sum(axis=1) / 2
        # Opposite noises cancel the term that is linear in them.
        for points in (centres + noise[rows], centres - noise[rows]):
            log_kernel = -scipy.spatial.distance.cdist(points, centres, "sqeuclidean") / 2
            np.fill_diagonal(log_kernel, -np.inf)
            others = logsumexp(log_kernel, axis=1)
            sides = np.stack([np.logaddexp(others, own) - math.log(count), others - math.log(count - 1)])
            distances = (points * np.linalg.solve(covariance, points.T).T).sum(axis=1)
            gaussian = -(distances + np.linalg.slogdet(covariance)[1]) / 2
            terms[:, rows] += np.vstack([own - sides, sides.mean(axis=0) - gaussian]) / 2
    return terms


def _gaussian_share(signal: Floats, n: int) -> Floats:
    """½ ln det(I + C) − ½ ln det(I + C(1 − 1/n)), with each run's first-order influence through C."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(signal, rowvar=False)))
    total, rest = 1 + variances, 1 + variances * (1 - 1 / n)
    squares = np.square(signal @ axes)
    return np.asarray((np.log(total / rest).sum() + (squares - squares.mean(axis=0)) @ (1 / (n * total * rest))) / 2)


MOST_TERMS = 10**7


@dataclass(frozen=True)
class ExactGibbs:
    """Expectations over the sample and the draw. `mutual` is I(W;S) and `individual` is I(W;Zi), in nats."""

    train: float
    test: float
    gap: float
    mutual: float
    individual: float
    lautum: float


def exact_gibbs(
    losses: ArrayLike, probabilities: ArrayLike, *, n: int, gamma: float, prior: ArrayLike | None = None
) -> ExactGibbs:
    """Sum over every way that n examples can fall among the kinds.

    Args:
        losses: (hypotheses, kinds), the loss of each hypothesis on each kind of example.
        probabilities: Positive weights of the kinds.
        gamma: The posterior is proportional to prior × exp(−gamma × mean training loss).
        prior: Positive weights of the hypotheses; uniform if None.
    """
    table = np.asarray(losses, dtype=float)
    if table.ndim != 2 or not table.size or not np.isfinite(table).all():
        raise InputError(f"losses has shape {table.shape}, but it must be finite and shaped (hypotheses, kinds).")
    whole("n", n)
    check_size("gamma", gamma, zero=True)
    size, kinds = table.shape
    chances = _normalized("probabilities", probabilities, kinds)
    log_prior = np.log(_normalized("prior", prior, size))
    if math.comb(n + kinds - 1, n) * max(size, kinds) > MOST_TERMS:
        raise InputError(
            f"{n} examples of {kinds} kinds and {size} hypotheses make more than {MOST_TERMS:,} terms. Audit "
            "mitrain.learners.FiniteGibbs instead, which samples them."
        )
    dividers = np.array(list(itertools.combinations(range(n + kinds - 1), kinds - 1)), dtype=int)
    counts = np.diff(dividers, prepend=-1, append=n + kinds - 1, axis=1) - 1
    log_weights = gammaln(n + 1) - gammaln(counts + 1).sum(axis=1) + counts @ np.log(chances)
    risks = counts @ table.T / n
    log_posteriors = log_softmax(log_prior - gamma * risks, axis=1)
    log_joint = log_weights[:, None] + log_posteriors
    log_marginal, joint = logsumexp(log_joint, axis=0), np.exp(log_joint)
    marginal, log_ratios = np.exp(log_marginal), log_posteriors - log_marginal
    # Given the counts, the first example is of each kind in proportion to its count.
    with_first = counts.T / n @ joint
    seen = with_first > 0
    pointwise = np.log(with_first[seen]) - (np.log(chances)[:, None] + log_marginal)[seen]
    train, test = float((joint * risks).sum()), float(marginal @ table @ chances)
    mutual, individual = (joint * log_ratios).sum(), with_first[seen] @ pointwise
    lautum = -np.exp(log_weights) @ log_ratios @ marginal
    return ExactGibbs(train, test, test - train, *(max(float(nats), 0.0) for nats in (mutual, individual, lautum)))


def _normalized(name: str, weights: ArrayLike | None, size: int) -> Floats:
    """Return chances in proportion to the weights, or equal ones for None."""
    values = np.ones(size) if weights is None else np.asarray(weights)
    if values.shape != (size,) or values.dtype.kind not in "biuf" or not np.all((values > 0) & np.isfinite(values)):
        raise InputError(f"{name} must be {size} finite weights above 0. Leave out what has none.")
    return np.asarray(values / values.sum(dtype=float))
