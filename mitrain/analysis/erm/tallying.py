"""All the fits on one supersample, reduced to a few numbers and small arrays."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import entr

from mitrain.analysis.erm.fitting import BLOCK, ExactERM, Fits, Keys, Learner, Masked, Masks, Pool
from mitrain.analysis.erm.problem import Problem
from mitrain.designs.tallied import Tallied, Tally
from mitrain.errors import InputError, RunError
from mitrain.estimate import Floats
from mitrain.learners.vc import FiniteClass
from mitrain.randomness import seed_globals

# The outputs of one supersample that compete with a fit.
RIVALS = 256
# The random labellings that a user's own class is fitted to on each supersample.
SIGN_DRAWS = 8
# The masks whose samples are refitted in halves, where a block of fits costs little more than one.
_HALVED_MASKS = 8
# Sums of real losses that differ by less count as equal.
TIED = 1e-7
# e-CMI is estimated from about this many of a supersample's mask bits.
KEPT_BITS = 2**16
# The outputs of one supersample that are looked for in the class.
MEMBERS_CHECKED = 8
# One mask is refitted with at most 2^SEED_BITS seeds.
SEED_BITS = 6
# A user's prior is checked under this many swaps of one pair, and of random sets of pairs.
SINGLE_SWAPS, RANDOM_SWAPS = 64, 4

Prior = Callable[[Any, Any], Mapping[Any, float]]
Chances = dict[int, float]


def rademacher(problem: Problem, pool: Pool, fits: Fits, rng: np.random.Generator) -> tuple[float | None, bool]:
    """The empirical Rademacher complexity of the loss class on one training set; less, if the fits are not exact.

    Also whether another member fitted some random labels better than the fit to them, which shows that it is not.
    """
    kind, n = problem.hypothesis_class, problem.n
    signs = _random_masks(32 if problem.reference.vectorized else SIGN_DRAWS if kind is None else 1, n, rng)
    sample = pool.take(2 * np.arange(n))
    if problem.random_labels and isinstance(kind, FiniteClass) and not problem.examples.binary:
        losses = (kind.predictions[:, kind._points(sample.inputs)[:, 0].astype(np.intp)] - sample.y) ** 2
        return float(((losses - losses.mean(axis=0)) @ (2.0 * signs.T - 1)).max(axis=0).mean() / n), False
    if not (problem.random_labels and problem.examples.binary and problem.solvable):
        return None, False
    # At 0-1 loss the supremum is ½ less the least error on random labels. Pair i is point i with either label.
    both = Pool(sample.take(np.repeat(np.arange(n), 2)).inputs, np.tile([0, 1], n))
    try:
        best = problem.reference.fit(both, Masked(signs), rng)
    except RunError:
        return None, False
    least = errors = (best.predictions[best.which, ::2] != signs).sum(axis=1)
    if kind is None:
        own = fits.predictions[: RIVALS if problem.learner is problem.reference else 0]
        rivals = np.vstack([best.predictions, own])[:, ::2]
        least = np.array([(rivals != labels).sum(axis=1).min() for labels in signs])
    return float(0.5 - least.mean() / n), bool((least < errors).any())


def reference_moments(
    problem: Problem, pool: Pool, masks: Masks, fits: Fits, rng: np.random.Generator
) -> Floats | None:
    """The output's mean squared loss difference from its references, and their mean squared loss, on the sample.

    The reference for each half of the sample is the learner's output on the other half. None if it cannot fit a half.
    """
    if problem.n < 2:
        return None
    chosen = rng.integers(len(masks), size=_HALVED_MASKS if problem.learner.vectorized else 1)
    rows = 2 * np.arange(problem.n) + masks[chosen]
    halves = np.array_split(rows, 2, axis=1)
    try:
        others = [problem.learner.fit(pool, [np.ascontiguousarray(half)], rng) for half in reversed(halves)]
    except RunError:
        return None
    references = np.hstack([fit.losses[fit.which[:, None], half] for fit, half in zip(others, halves, strict=True)])
    own = fits.losses[fits.which[chosen, None], rows]
    return np.array([np.mean((own - references) ** 2), np.mean(references**2)])


def stream(seed: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=purpose))


def run_supersample(problem: Problem, design: Tallied, given_prior: Prior | None, index: int) -> Tally:
    learner, n = problem.learner, problem.n
    data_rng, mask_rng, fit_rng, check_rng, prior_rng = stream(design.seed, 0, index).spawn(5)
    pool = problem.examples.draw(2 * n, data_rng)
    prior = given_prior and checked_prior(given_prior, learner, pool, prior_rng, thorough=index == 0)
    masks = _all_masks(n) if design.exhaustive else _random_masks(design.n_masks, n, mask_rng)
    seed_globals(int(fit_rng.integers(2**32)))
    fits = learner.fit(pool, Masked(masks), fit_rng)
    losses = fits.losses.reshape(-1, n, 2)
    seed_entropy = mean_seed_entropy(learner, pool, check_rng)
    shortfalls = _shortfalls(problem, pool, masks, fits, check_rng)
    complexity, beaten = rademacher(problem, pool, fits, check_rng)
    outside = _leaves_class(problem, pool, fits, check_rng)

    exact = design.exhaustive and not seed_entropy
    varying = np.flatnonzero((losses != losses[0]).any(axis=(0, 2)))
    counts, ones = _bit_counts(fits.which, masks, varying)
    train, gap = _risks(losses, counts, ones, masks, varying, exact)
    kept = 0 if exact else max(32, KEPT_BITS // max(len(varying), 1))
    frequencies = np.unique(fits.keys, return_counts=True)[1]
    return Tally(
        keys=None if exact else fits.keys,
        outputs=len(frequencies),
        entropy=_entropy(frequencies),
        seed_entropy=seed_entropy,
        by_predictions=fits.by_predictions,
        e_cmi=_exact_information(losses[:, varying], counts, ones) / n if exact else None,
        masks=masks[:kept, varying],
        losses=losses[:, varying][fits.which[:kept]],
        train=train,
        gap=gap,
        label_mean=float(pool.y.mean()),
        label_variance=float(pool.y.var(ddof=1)),
        shortfalls=shortfalls,
        outside=outside,
        rademacher=complexity,
        beaten=beaten,
        reference_moments=reference_moments(problem, pool, masks, fits, check_rng),
        prior_kl=None if not prior else math.inf if learner.draws_boundaries else cross_entropy(fits.keys, prior),
    )


def mean_seed_entropy(learner: Learner, pool: Pool, rng: np.random.Generator) -> float:
    """Estimate H(W | Z, U) from several seeds per mask. It is biased low, so subtracting it overstates CMI."""
    if isinstance(learner, ExactERM) and learner.erm.tie_break != "random":
        return 0.0
    n_masks, seeds = (32, 2**SEED_BITS) if learner.vectorized else (8, 4)
    masks = np.repeat(_random_masks(n_masks, len(pool.y) // 2, rng), seeds, axis=0)
    keys = learner.fit(pool, Masked(masks), rng).keys.reshape(n_masks, seeds)
    return float(np.mean([_entropy(np.unique(row, return_counts=True)[1]) for row in keys]))


def _all_masks(n: int) -> Masks:
    """Stored pair by pair, which is the order in which a sweep reads them."""
    bits = np.zeros((n, 2**n), dtype=np.uint8)
    for pair in range(n):
        bits[pair].reshape(-1, 2, 2**pair)[:, 1] = 1
    return bits.T


def _random_masks(count: int, n: int, rng: np.random.Generator) -> Masks:
    return np.unpackbits(rng.integers(256, size=(count, math.ceil(n / 8)), dtype=np.uint8), axis=1, count=n)


def _entropy(counts: NDArray[Any]) -> float:
    """The plug-in entropy, in a form that gives exactly ln(count) where no output repeats."""
    return math.log(counts.sum()) - float(counts @ np.log(counts) / counts.sum()) if len(counts) > 1 else 0.0


def _bit_counts(which: NDArray[np.intp], masks: Masks, pairs: NDArray[np.intp]) -> tuple[NDArray[Any], Floats]:
    """For each output, the masks that gave it, and how many of those have bit 1 at each of `pairs`."""
    counts = np.bincount(which)
    ones = np.zeros((len(counts), len(pairs)))
    step = max(len(counts), 4 * BLOCK // max(len(pairs), 1))
    for start in range(0, len(which), step):
        block = which[start : start + step]
        starts = np.arange(len(block) + 1)
        membership = sparse.csc_array((np.ones(len(block), np.int32), block, starts), shape=(len(counts), len(block)))
        ones += membership @ masks[start : start + step, pairs]
    return counts, ones


def _risks(
    losses: NDArray[Any], counts: NDArray[Any], ones: Floats, masks: Masks, varying: NDArray[np.intp], exact: bool
) -> tuple[float, float]:
    """The mean training loss, and the mean gap.

    Pair i adds −2 Cov(U_i, loss₁ − loss₀) to the gap. Estimating that covariance, rather than subtracting two mean
    losses, removes the noise of the pairs whose losses never change, which at large n would drown the gap.
    """
    total, n = masks.shape
    moving = losses[:, varying].astype(float)
    shares = np.full(n, 0.5) if exact else masks.mean(axis=0)
    fixed = np.delete((1 - shares) * losses[0, :, 0] + shares * losses[0, :, 1], varying).sum()
    train = fixed + np.sum((counts[:, None] - ones) * moving[..., 0] + ones * moving[..., 1]) / total
    products = np.sum((ones - counts[:, None] * shares[varying]) * (moving[..., 1] - moving[..., 0]))
    return float(train / n), float(-2 * products / (total if exact else total - 1) / n) + 0.0


def _exact_information(losses: NDArray[Any], counts: NDArray[Any], ones: Floats) -> float:
    """Σ_i I(losses of pair i; U_i), from tallies over all masks."""
    total = 0.0
    for pair, pair_ones in zip(losses.swapaxes(0, 1), ones.T, strict=True):
        outcomes = np.unique(pair[:, 0] + 1j * pair[:, 1], return_inverse=True)[1]
        seen, with_one = np.bincount(outcomes, counts), np.bincount(outcomes, pair_ones)
        total += seen @ (math.log(2) - entr(with_one / seen) - entr(1 - with_one / seen)) / counts.sum()
    return max(float(total), 0.0)


def _shortfalls(problem: Problem, pool: Pool, masks: Masks, fits: Fits, rng: np.random.Generator) -> Floats:
    # Without an exact minimizer other than the learner, its own other outputs are its only rivals.
    against_reference = problem.solvable and problem.learner is not problem.reference
    count = 64
    if against_reference and not problem.reference.vectorized:
        count = 16
    elif against_reference and not problem.learner.vectorized:
        count = len(masks)
    checked = rng.choice(len(masks), min(count, len(masks)), replace=False)
    achieved = fits.training_losses(masks[checked], checked)
    if against_reference:
        least = problem.reference.fit(pool, Masked(masks[checked]), rng).training_losses(masks[checked])
    else:
        rivals = fits.losses[:RIVALS].astype(float)
        totals = masks[checked] @ (rivals[:, 1::2] - rivals[:, ::2]).T + rivals[:, ::2].sum(axis=1)
        least = np.minimum(totals.min(axis=1), achieved)
    return np.where(abs(achieved - least) > TIED, achieved - least, 0.0)


def _leaves_class(problem: Problem, pool: Pool, fits: Fits, rng: np.random.Generator) -> bool:
    """Return whether some output labels the supersample as no hypothesis in the class does."""
    kind = problem.hypothesis_class
    if isinstance(problem.learner, ExactERM) or problem.learner is problem.reference:
        return False
    checked = rng.permutation(len(fits.predictions))[:MEMBERS_CHECKED]
    if kind is not None:
        x = kind._points(pool.inputs)
        return not all(kind._holds(x, predictions) for predictions in fits.predictions[checked].astype(float))
    for labels in fits.predictions[checked].astype(pool.y.dtype):
        try:
            nearest = problem.reference.fit(Pool(pool.inputs, labels), [np.arange(len(labels))[None]], rng)
        except RunError:
            continue  # Many solvers refuse labels that are all alike.
        if not np.allclose(nearest.predictions[0], labels, atol=1e-4):
            return True
    return False


def checked_prior(prior: Prior, learner: Learner, pool: Pool, rng: np.random.Generator, thorough: bool) -> Chances:
    """The prior's probabilities by key, after checking that swaps within pairs leave them unchanged."""
    n = len(pool.y) // 2
    plain = _probabilities(prior, learner, pool, np.zeros(n, dtype=bool))
    singles = [np.arange(n) == pair for pair in np.sort(rng.permutation(n)[: SINGLE_SWAPS if thorough else 0])]
    for swapped in [*singles, np.ones(n, dtype=bool), *(rng.random((RANDOM_SWAPS, n)) < 0.5)]:
        other = _probabilities(prior, learner, pool, swapped)
        if other.keys() != plain.keys() or not all(math.isclose(other[key], plain[key]) for key in plain):
            pairs = f"pair {swapped.argmax()}" if swapped.sum() == 1 else f"{swapped.sum()} of the {n} pairs"
            raise InputError(
                f"The prior changed when the members of {pairs} were swapped, so it is not almost exchangeable and "
                "bounds nothing. It must treat its two arguments alike, row by row."
            )
    return plain


def cross_entropy(keys: Keys, probabilities: Chances) -> float:
    """The mean of −ln prior(output): the KL of a deterministic learner, and at least that of a randomized one."""
    distinct, counts = np.unique(keys, return_counts=True)
    chances = np.array([probabilities.get(key, 0.0) for key in distinct.tolist()])
    return float(-counts @ np.log(chances) / len(keys)) if chances.all() else math.inf


def _probabilities(prior: Prior, learner: Learner, pool: Pool, swapped: Any) -> Chances:
    rows = 2 * np.arange(len(swapped)) + swapped
    weights = prior(tuple(pool.take(rows)), tuple(pool.take(rows ^ 1)))
    if not isinstance(weights, Mapping):
        raise InputError(f"The prior returned a {type(weights).__name__}. Return a dict from outputs to weights.")
    values = np.array(list(weights.values()), dtype=float)
    if not (np.all(values >= 0) and 0 < values.sum() < math.inf):
        raise InputError(f"The prior's weights sum to {values.sum()}. Make them finite, at least 0, and not all 0.")
    probabilities: Chances = defaultdict(float)
    for key, share in zip(learner.keys_of(list(weights)).tolist(), values / values.sum(), strict=True):
        if share:
            probabilities[key] += share
    return dict(probabilities)
