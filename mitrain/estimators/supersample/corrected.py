"""The bias-corrected information between each pair's outcome and its mask bit.

Given its outcome, a run's bit is 1 with some probability p, and the run tells ln 2 − h(p). A cell of c runs with s ones
is scored so that the expected score is c (ln 2 − h(p)): exactly when p is 0, ½ or 1, and nearly in between.

1. A cell of two runs or more gets its `score`, plus what that lacks under a prior fitted across pairs.
2. A cell of one run says nothing by itself, so these are judged together. Their bits keep the entropy that their hints
   leave, times the share of it that the cells of two runs keep: Good and Turing's step from one count to the next.
3. Where cells of one run are too many for the cells of two to speak for, what they may hide is counted in full.
4. A jackknife over runs gives the noise. Steps 1 and 2 rest on models, so the interval adds a multiple of each.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln, hyp2f1, xlogy

from mitrain.estimate import Floats
from mitrain.estimators.supersample.outcomes import Ints, OutcomeCounts, total_entropy
from mitrain.estimators.supersample.terms import Terms

LN2 = math.log(2)
# Past this size, a score's bias and excess variance depend only on the count of the rarer bit.
LARGEST = 64
# Schürmann's parameter. At 1 (Grassberger) the bias is least, but scores alternate with the parity of the counts.
_DAMPING = 0.75
CHANCES = (1 + np.sin(np.linspace(-math.pi / 2, math.pi / 2, 41))) / 2
# The place of p = ½ among them.
_FAIR = len(CHANCES) // 2
# Tables are indexed by a cell's [size, ones]. Impossible entries repeat the last possible one.
_SIZE = np.indices((LARGEST + 1, LARGEST + 1))[0]
_ONES = np.minimum(_SIZE.T, _SIZE)
_ITERATIONS = 400
# EM converges for any power of its step below 2, and faster the higher it is.
_OVER_RELAXATION = 1.9


def score(ones: Any, size: Any) -> Floats:
    """The score of cells with the given counts. A cell of one run scores ln 2, the most that it could tell."""
    # The unbiased estimate of 4p(1 − p) takes off the bias at p = ½, and adds none at 0 or 1.
    mixed = 4.0 * ones * (size - ones) / np.maximum(size * (size - 1.0), 1)
    return np.asarray(_schuermann(ones, size) - _null_mean()[np.minimum(size, LARGEST + 1)] * mixed)


def _schuermann(ones: Any, size: Any) -> Floats:
    """size × (ln 2 − the entropy estimate of Schürmann 2004), with cells of one bit only kept at ln 2."""
    counts = np.arange(int(np.max(size, initial=1)) + 1)
    smooth = counts * digamma(np.maximum(counts, 1))
    # The alternating term has died away by twice the largest tabulated size.
    ripple, few = np.zeros(len(counts)), counts[1 : 2 * LARGEST]
    ripple[few] = -((-_DAMPING) ** few) * hyp2f1(1, few, few + 1, -_DAMPING)
    zeros = size - ones
    entropy = smooth[size] - smooth[ones] - smooth[zeros] + (ripple[ones] + ripple[zeros]) * (ones * zeros > 0)
    return np.asarray(size * LN2 - entropy)


@cache
def _null_mean() -> Floats:
    return np.append(np.sum(binomial()[..., _FAIR] * _schuermann(_ONES, _SIZE), axis=1), 0.0)


@cache
def binomial() -> Floats:
    """P(ones | size, p), indexed by [size, ones, p]."""
    size, ones, possible = _SIZE[..., None], _ONES[..., None], np.tri(LARGEST + 1)[..., None]
    ways = gammaln(size + 1) - gammaln(ones + 1) - gammaln(size - ones + 1)
    return np.asarray(possible * np.exp(ways + xlogy(ones, CHANCES) + xlogy(size - ones, 1 - CHANCES)))


def expected(table: Floats) -> Floats:
    """The mean of a [size, ones] table, indexed by [size, p]."""
    return np.asarray((table[:, None] @ binomial())[:, 0])


def jackknife_excess(table: Floats) -> Floats:
    """By how much the jackknife overstates the variance of a [size, ones] table of scores, indexed by [size, p].

    The jackknife counts second-order terms twice (Efron and Stein 1981), and near zero information they dominate.
    """
    smaller, mean = np.maximum(_SIZE - 1, 0), expected(table)
    without_one, without_zero = table - table[smaller, np.maximum(_ONES - 1, 0)], table - table[smaller, _ONES]
    squares = expected(_ONES * without_one**2 + (_SIZE - _ONES) * without_zero**2)
    return np.asarray(squares - _SIZE[:, :1] * np.diff(mean, axis=0, prepend=0.0) ** 2 - expected(table**2) + mean**2)


def tabulated(ones: Ints, size: Ints) -> tuple[Ints, Ints]:
    """The [size, ones] entry that stands for each cell: a larger cell keeps the count of its rarer bit."""
    rarer = np.minimum(np.minimum(ones, size - ones), LARGEST // 2)
    capped = np.minimum(size, LARGEST)
    return capped, np.where(2 * ones <= size, rarer, capped - rarer)


def posteriors(histogram: Floats) -> Floats:
    """P(p | size, ones), under a law of p that EM fits to the histogram of cells, for each band of like sizes."""
    result = np.zeros_like(binomial())
    for band in (slice(2, 9), slice(9, 25), slice(25, None)):
        if not (seen := histogram[band] > 0).any():
            continue
        likelihood, weights = binomial()[band][seen], histogram[band][seen] / histogram[band].sum()
        # EM builds point masses slowly, so start with extra weight on p = 0, ½ and 1, which are common in practice.
        prior = np.ones(len(CHANCES))
        prior[[0, _FAIR, -1]] = len(CHANCES)
        prior /= prior.sum()
        for _ in range(_ITERATIONS):
            prior *= (weights / likelihood.dot(prior)).dot(likelihood) ** _OVER_RELAXATION
        result[band][seen] = likelihood * prior / (likelihood @ prior)[:, None]
    return result


# The truth may differ from a model's correction by about half of that correction.
_DOUBT = 0.5
# Step 2 may underestimate by several times its size, since an outcome that only one bit can give is seen less often.
_DOUBT_ABOVE = 3.0
# Nats that are added to both sides of the ratio in `_doubleton_entropy_ratio`. It pulls a noisy ratio toward 1.
_PSEUDO_COUNT = 5.0
# Where hardly any cell has three runs, one two-run cell is extrapolated to at most this many one-run cells.
_LONGEST_REACH = 100


class Corrected:
    """Per-pair information, with the errors that more pairs would not shrink.

    Attributes:
        terms: Each pair's estimate, with its noise.
        below, above: (K, n) terms whose mean is how far the truth may lie that way because the corrections are off.
        blind: (K, n) information that outcomes seen once may hide, beyond the reach of extrapolation.
        shrinkage: (K, n) terms that undo the extrapolation to one-run cells as far as it is only noise.
        seen_once: The share of runs whose outcome no other run showed for that pair.
        presumed: The nats that the estimate would gain if each such outcome determined its mask bit.
    """

    def __init__(self, cells: OutcomeCounts) -> None:
        masks = cells.bits.shape[2]
        entry = tabulated(cells.agreeing, cells.size)
        histograms = np.zeros((2, LARGEST + 1, LARGEST + 1))
        kind = cells.hinted.astype(np.intp)
        np.add.at(histograms, (kind, *entry), 1.0)
        influences, tables = (np.stack(each, axis=-3) for each in zip(*map(_fit, histograms), strict=True))
        added, overstated, below, above, blind, shrinkage = tables[:, kind, *entry]

        def influence(ones: Ints, size: Ints) -> Floats:
            ones = np.clip(ones, 0, size)
            return np.asarray(score(ones, size) + influences[kind, *tabulated(ones, size)])

        # The score of a pair's bits alone has mean zero. Taking it off cancels the noise of outcomes that hardly vary.
        ones = cells.bits.sum(axis=2, keepdims=True)
        alone = score(ones, masks)
        varies = cells.by_pair(cells.size < masks) > 0
        values = varies * (cells.by_pair(score(cells.agreeing, cells.size) + added) - alone[..., 0] / masks)

        whole = influence(cells.agreeing, cells.size)
        drops = np.stack([whole - influence(cells.agreeing - agrees, cells.size - 1) for agrees in (0, 1)], axis=1)
        effects = drops[cells.cell_of_run, cells.agrees.view(np.uint8)]
        without = [score(np.clip(ones - bit, 0, masks - 1), masks - 1) for bit in (0, 1)]
        effects += np.where(cells.bits, without[1], without[0])
        effects -= effects.mean(axis=2, keepdims=True)
        effects *= varies[..., None]

        at_zero = jackknife_excess(score(_ONES, _SIZE))[min(masks, LARGEST), _FAIR]
        # Subtracting `alone` removes one cell's jackknife excess at zero information, and adds as much at ln 2.
        excess = cells.by_pair(overstated) - at_zero * (1 - 2 * values / LN2) / masks
        self.terms = Terms(values, effects, varies * excess / masks)
        self.below, self.above = varies * cells.by_pair(below), varies * cells.by_pair(above)
        self.blind, self.shrinkage = cells.by_pair(blind), cells.by_pair(shrinkage)
        self.seen_once = float(np.sum(cells.size == 1)) / cells.bits.size
        self.presumed = -float(np.sum(added[cells.size == 1])) / cells.bits.size


def _fit(histogram: Floats) -> tuple[Floats, Floats]:
    """Return [size, ones] tables, fitted to such a histogram of the cells with a hint, or of those without.

    The first is what the jackknife adds to a cell's score, including the cell's effect on one-run cells. The second
    stacks what the estimate adds to the score, the jackknife's excess, and four amounts that `Corrected` describes.
    """
    own_score, posterior = score(_ONES, _SIZE), posteriors(histogram)
    # The true information less the expected score, indexed by [size, p].
    shortfall = _SIZE[:, :1] * (LN2 - total_entropy(CHANCES, 1.0)) - expected(own_score)
    shortfall[:2] = 0
    added = (posterior @ shortfall[..., None])[..., 0]
    below, above = -_DOUBT * added, -_DOUBT * added
    influence, blind, shrinkage = np.zeros((3, *added.shape))

    singles, right = int(histogram[1].sum()), int(histogram[1, 1])
    if singles:
        entropy = max(LN2 - float(score(right, singles)) / singles, 0.0)
        kept, effects, imagined = _doubleton_entropy_ratio(histogram[2, :3], (2 * LN2 - own_score - added)[2, :3])
        added[1] = -entropy * kept

        unreached = max(1 - _reach(histogram) / singles, 0.0)
        blind[1] = entropy * max(kept, 0.0) * unreached

        chance = (right + 0.5) / (singles + 1)
        influence[1] = kept * np.where(_ONES[1], math.log(chance), math.log(1 - chance))
        influence[2, :3] = -singles * (1 - unreached) * entropy * effects

        # The Wiener filter's share of 1 − kept that is noise. It is removed from the value, but not from the interval.
        variance = float(histogram[2, :3] @ effects**2) + imagined**2
        noise = variance / ((1 - kept) ** 2 + variance)
        shrinkage[1] = -entropy * (1 - kept) * noise
        # Taking the step a second time, from kept to kept², would move the estimate this far.
        share = min(max(kept, 0.0), 1.0)
        step = share * (1 - share) * (1 - noise)
        below[1] = entropy * math.hypot(max(_DOUBT * step, (1 - share) * unreached), share * imagined)
        above[1] = entropy * math.hypot(_DOUBT_ABOVE * step, share * imagined * (1 - unreached))
    excess = (posterior @ jackknife_excess(own_score + influence)[..., None])[..., 0]
    return influence, np.stack([added, excess, below, above, blind, shrinkage])


def _doubleton_entropy_ratio(counts: Floats, entropies: Floats) -> tuple[float, Floats, float]:
    """Return the ratio H(bit | outcome)/H(bit | hint), estimated from the cells of two runs.

    Both arguments are indexed by a cell's number of correct hints. Also return each such cell's influence on the
    ratio, and the weight of the pseudo-count `_PSEUDO_COUNT` in the ratio.
    """
    right = np.arange(3)
    chance = float(counts @ right + 0.5) / float(2 * counts.sum() + 1)
    surprises = -right * math.log(chance) - (2 - right) * math.log(1 - chance)
    before = float(counts @ surprises) + _PSEUDO_COUNT
    kept = (float(counts @ entropies) + _PSEUDO_COUNT) / before
    return kept, (entropies - kept * surprises) / before, _PSEUDO_COUNT / before


def _reach(histogram: Floats) -> float:
    """Return how many one-run cells the extrapolation can cover, given the numbers N2 and N3 of larger cells.

    Outcomes of equal frequency have Poisson counts, and so N1 = 2 N2²/(3 N3). The tails of real learners give up to
    three times as many, and any more are of a kind that is never seen twice. N3 is taken one standard error low.
    """
    twice, thrice = float(histogram[2].sum()), float(histogram[3].sum())
    fewest = thrice - math.sqrt(thrice)
    return twice * min(2 * twice / fewest if fewest > 0 else math.inf, _LONGEST_REACH)
