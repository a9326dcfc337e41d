"""A likelihood-ratio membership attack on recorded runs (Carlini et al. 2022), and what its success proves.

An example's own runs are few, so it borrows from the examples whose scores lie at about the same level.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import bdtrc, expit, log_expit, logit, ndtr, ndtri, pdtrik, rel_entr

from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import binomial_limits, student_quantile

Float32s = NDArray[np.float32]
Indices = NDArray[np.intp]
Bits = NDArray[np.bool_]

# Scores on this grid have exact sums, so no rounding error can tell which side a score was added to.
GRID = 2.0**-16
# Ranks are taken at so many values, and interpolated between.
_KNOTS = 257
# Small enough for the cache, and large enough to be worth a pass over every example's totals.
_SCORES_AT_ONCE, _FEWEST_RUNS_AT_ONCE = 2**18, 4
# Strata number the root of half the examples, up to where more would only cost time.
_MOST_STRATA = 64
# The weight, in runs, of the stratum's variance as a prior for an example's. With less, 16 runs give noisy variances.
_BORROWED_RUNS = 6
# Members' scores that pile up on one value have unbounded density, but non-members often share that value. So a smaller
# variance alone may multiply the likelihood ratio by at most this.
_MOST_NARROWER = 2
# Replaces a count of zero, so that the mean gets an enormous variance and therefore no weight.
_NONE = 1e-6


def normal_scores(scores: NDArray[Any]) -> Float32s:
    """The normal quantiles of the ranks of the distinct scores, which frees the attack from any scale.

    Counting each value once keeps an atom, such as a forest's unanimous vote, close to its neighbours.
    """
    distinct = np.unique(scores)
    count = len(distinct)
    reach = -ndtri(0.5 / count)
    places = np.unique((ndtr(np.linspace(-reach, reach, _KNOTS)) * count).astype(int))
    knots, levels = distinct[places].astype(float), ndtri((places + 0.5) / count) / GRID
    found = np.empty(scores.shape, np.float32)
    for part in chunks(np.arange(len(scores)), scores.shape[1]):
        found[part] = np.interp(scores[part], knots, levels).round() * GRID
    return found


def chunks(runs: Indices, width: int) -> list[Indices]:
    """The runs, a few at a time."""
    step = max(_SCORES_AT_ONCE // width, _FEWEST_RUNS_AT_ONCE)
    return [runs[start : start + step] for start in range(0, len(runs), step)]


@dataclass(frozen=True)
class Laws:
    """Student laws. `mean` and `variance` are (2, examples): held out, then trained on."""

    mean: Floats
    variance: Floats
    freedom: Floats

    @classmethod
    def fitted(cls, tally: Floats, *, members_only: bool = False) -> Self:
        """From (3, 2, examples) counts, sums and sums of squares.

        With `members_only`, an example's own held-out scores serve only its stratum.
        """
        count = np.maximum(tally[0], _NONE)
        mean = tally[1] / count
        squares, freedom = np.maximum(tally[2] - tally[1] * mean, 0), np.maximum(count - 1, 0)
        seen = tally[0] > 0
        own = seen & np.array([[not members_only], [True]])
        everyone = tally.sum(axis=2, keepdims=True)
        first, second = everyone[1:] / np.maximum(everyone[0], 1)
        stratum = _strata(((mean - first) * own).sum(axis=0) / np.maximum(own.sum(axis=0), 1))

        def among_peers(totals: Floats, counts: NDArray[Any]) -> Floats:
            return np.asarray(np.bincount(stratum, totals) / np.maximum(np.bincount(stratum, counts), _NONE))[stratum]

        usual = _spreads(np.array([among_peers(*side) for side in zip(squares, freedom, strict=True)]))
        runs = (freedom * own).sum(axis=0) + _BORROWED_RUNS
        variance = usual * ((squares * own / usual).sum(axis=0) + _BORROWED_RUNS) / runs

        # Training shifts a score by a number of deviations, which is shrunk toward the stratum's (empirical Bayes).
        both, unit, shift = seen.all(axis=0), variance.sum(axis=0), mean[1] - mean[0]
        usual_shift = among_peers(both * shift / np.sqrt(unit), both)
        excess = shift / np.sqrt(unit) - usual_shift
        scatter = among_peers(both * (excess**2 - (variance / count).sum(axis=0) / unit), both).clip(0) * unit
        noise = variance / np.where(own, count, _NONE)
        total = noise.sum(axis=0) + scatter
        known = mean + np.array([[1], [-1]]) * noise * excess * np.sqrt(unit) / total
        if members_only:
            # The limit of the line above, taken exactly: not even a millionth of the held-out score may remain.
            known = mean[1] - np.array([[1], [0]]) * usual_shift * np.sqrt(unit)
        variance += noise * (noise[::-1] + scatter) / total

        # One run gives no variance, so such an example gets the mean and variance pooled over all examples.
        stranger = (count * own).sum(axis=0) < 2
        overall = _spreads(np.maximum(second - first**2, 0))
        return cls(np.where(stranger, first, known), np.where(stranger, overall, variance), runs)

    def log_ratio(self, scores: NDArray[Any], examples: Indices) -> Floats:
        """ln p(score | trained on) − ln p(score | held out)."""
        width = self.variance * self.freedom
        out, inside = (1 + (scores - self.mean[side][examples]) ** 2 / width[side][examples] for side in (0, 1))
        narrowness = np.log(np.minimum(width[0] / width[1], _MOST_NARROWER**2)) / 2
        return np.asarray(((self.freedom + 1) / 2)[examples] * np.log(out / inside) + narrowness[examples])


def _spreads(variance: Floats) -> Floats:
    """Return the held-out and member variances shrunk toward their mean, since their ratio is poorly estimated.

    The member variance may be near zero, as under interpolation. The held-out one is never below the mean of both.
    """
    pooled = variance.mean(axis=0) + GRID**2
    return np.array([np.maximum(np.sqrt(variance[0] * pooled), pooled), np.sqrt(variance[1] * pooled) + GRID**2])


def _strata(level: Floats) -> Indices:
    """Return each example's stratum, by quantiles of `level`. A value shared by many examples gets its own stratum."""
    count = min(math.isqrt(len(level) // 2) or 1, _MOST_STRATA)
    ordered, cuts = np.sort(level), np.arange(1, count) * len(level) // count
    edges = (ordered[cuts - 1] + ordered[cuts]) / 2
    above = edges.searchsorted(level)
    return np.asarray(2 * above + (np.append(edges, np.inf)[above] == level))


# With up to _MOST_FOLDS runs per example, each run (or round) is its own fold. With more runs, fewer folds suffice.
_MOST_FOLDS, _FEWEST_FOLDS = 16, 3
# Within one round a fit needs few runs but costs most, so folds times examples are kept to this.
_ONE_ROUND_WORK = 2**15
# An example's own law takes two runs that trained on it, beside the target and one that may have held it out.
FEWEST_RUNS = 4
# The standard errors by which another attack on one model must beat the usual one.
_CLEARLY = 2


@dataclass(frozen=True)
class MembershipTable:
    """R runs, each scored on the P examples of its pool.

    Attributes:
        member: (R, P), whether the run trained on the example.
        pool: (R,), each run's pool.
        examples: (pools, P), numbered from 0. An example may be in several pools.
    """

    member: Bits
    pool: Indices
    examples: Indices

    @cached_property
    def n_examples(self) -> int:
        return int(self.examples.max()) + 1

    def of(self, runs: Indices) -> Indices:
        """The examples of these runs, to be broadcast against their scores."""
        return self.examples if len(self.examples) == 1 else self.examples[self.pool[runs]]

    def totals(self, runs: Indices, values: NDArray[Any]) -> Floats:
        """Each example's sum of the `values` of these runs."""
        weights = values.sum(axis=0) if len(self.examples) == 1 else values.ravel()
        return np.asarray(np.bincount(self.of(runs).ravel(), weights, self.n_examples))

    def by_side(self, values: Any, runs: Indices | None = None) -> Floats:
        """(2, examples): the sums of the `values` of these runs, or of all, when held out and when trained on."""
        runs = np.arange(len(self.member)) if runs is None else runs
        return np.array([self.totals(runs, values * side) for side in (~self.member[runs], self.member[runs])])

    def means(self, values: NDArray[Any]) -> Floats:
        """Like `by_side`, with NaN for an example that no run had on that side."""
        with np.errstate(invalid="ignore"):
            return self.by_side(values) / self.by_side(1)

    def only(self, runs: Indices) -> Self:
        return replace(self, member=self.member[runs], pool=self.pool[runs])


class Attack:
    """The likelihood-ratio attack on (R, P) scores.

    Memberships within a round of `round_size` runs are dependent, so fitting and attacking use different rounds.
    With under two rounds that is impossible, and an example held out by a fitting run is surely a member of the target.
    To avoid that leak, every example is then fitted on the same number of runs, all of which trained on it.
    """

    def __init__(self, cells: MembershipTable, scores: NDArray[Any], round_size: int = 1) -> None:
        self.cells, self.scores = cells, normal_scores(scores)
        self.runs = np.arange(len(scores))
        self.one_round = len(scores) < 2 * round_size
        self.blocks = self.runs if self.one_round else self.runs // round_size

    def on_every_run(self) -> Float32s:
        """(R, P) log ratios, each fold of the runs being attacked from all the others."""
        folds = self._folds()
        ratios, total = np.empty_like(self.scores), None if self.one_round else self._tally(self.runs)
        for fold in range(folds):
            chosen = self.blocks % folds == fold
            targets = self.runs[chosen]
            if (fold, folds) == (1, 2):
                ratios[targets] = self.on_half[1]
                continue
            laws = self._laws(self.runs[~chosen]) if total is None else Laws.fitted(total - self._tally(targets))
            ratios[targets] = self._ratios(laws, targets)
        return ratios

    @cached_property
    def on_half(self) -> tuple[MembershipTable, Float32s]:
        """Half the runs and their log ratios. None of their memberships had any part in the attack."""
        chosen = self.blocks % 2 == 1
        return self.cells.only(self.runs[chosen]), self._ratios(self._laws(self.runs[~chosen]), self.runs[chosen])

    def _folds(self) -> int:
        examples, most = self.cells.n_examples, min(_MOST_FOLDS, int(self.blocks[-1]) + 1)
        if self.one_round:
            return min(max(_ONE_ROUND_WORK // examples, 2 if len(self.runs) >= 2 * FEWEST_RUNS else FEWEST_RUNS), most)
        scarcity = _MOST_FOLDS * examples / self.scores.size
        return min(max(math.ceil(_MOST_FOLDS * scarcity**2), _FEWEST_FOLDS), most)

    def _ratios(self, laws: Laws, runs: Indices) -> Float32s:
        parts = chunks(runs, self.scores.shape[1])
        return np.concatenate([laws.log_ratio(self.scores[p], self.cells.of(p)).astype(np.float32) for p in parts])

    def _laws(self, runs: Indices) -> Laws:
        if not self.one_round:
            return Laws.fitted(self._tally(runs))
        member = self.cells.member
        kept, used = len(runs) - int(np.count_nonzero(~member, axis=0).max()), np.zeros_like(member)
        if kept > 0:
            lots = self._lots[runs]
            used[runs] = lots <= np.partition(lots, kept - 1, axis=0)[kept - 1]
        return Laws.fitted(self._tally(runs, used), members_only=True)

    @cached_property
    def _lots(self) -> Floats:
        """Puts each example's runs in a random order, those that held it out last."""
        return np.random.default_rng(0).random(self.scores.shape) + ~self.cells.member

    def _tally(self, runs: Indices, used: Bits | None = None) -> Floats:
        """(3, 2, examples): the count, sum and sum of squares of each example's scores, held out and trained on."""
        tally = np.zeros((3, 2, self.cells.n_examples))
        for part in chunks(runs, self.scores.shape[1]):
            counted = 1 if used is None else used[part] | ~self.cells.member[part]
            scores = self.scores[part].astype(float) * counted
            tally += [self.cells.by_side(values, part) for values in (counted, scores, scores * scores)]
        return tally


def attacks_on_one(scores: NDArray[Any], masks: Bits, classes: Indices) -> Floats:
    """Return (k, P) attacks on one model, the usual one first, as normal scores. None of them sees a membership.

    `scores` is (1 + R, P), like logits: the attacked model's, then those of R references, which trained on the
    examples in `masks`. The probability of a label is set against its mean in the references, as in RMIA (Zarifzadeh
    et al. 2024), or against its mean in the example's class. Enough references add an audit's likelihood ratio.
    """
    from scipy.stats import rankdata

    def ranked(*attacks: NDArray[Any]) -> Floats:
        return np.asarray(ndtri(rankdata(attacks, axis=1) / (len(classes) + 1)))

    own, chances = log_expit(scores[0], dtype=float), expit(scores, dtype=float)
    in_class = own - np.log((np.bincount(classes, chances[0]) / np.bincount(classes))[classes] + GRID)
    if not len(masks):
        return ranked(scores[0], in_class)
    usual, normal = own - np.log(chances[1:].mean(axis=0) + GRID), normal_scores(scores).astype(float)
    if len(masks) >= FEWEST_RUNS:
        tally = np.array([[(side * normal[1:] ** k).sum(axis=0) for side in (~masks, masks)] for k in range(3)])
        usual = [1, 0.5] @ ranked(usual, Laws.fitted(tally).log_ratio(normal[0], np.arange(len(classes))))
    return ranked(usual, normal[0] - normal[1:].mean(axis=0), scores[0], in_class)


def best_attack(attacks: Floats, member: Bits, known: Bits) -> Float32s:
    """Attack the examples that are not `known` by the first attack, unless the known ones show a better one.

    An attack's AUC is ½, plus the mean rank of the members, less that of the others, with ranks from 0 to 1.
    """
    gains = ndtr(attacks) - ndtr(attacks[0])
    inside, outside = gains[:, known & member], gains[:, known & ~member]
    error = np.sqrt(inside.var(axis=1) / inside.shape[1] + outside.var(axis=1) / outside.shape[1])
    best = np.argmax(inside.mean(axis=1) - outside.mean(axis=1) - _CLEARLY * error)
    # The sign calls as many examples members as there are.
    return np.asarray(attacks[best, ~known] + ndtri(member.mean()), np.float32)


def beliefs(guesses: Float32s, member: Bits) -> Floats:
    """Turn an attack's normal scores into chances of membership, from even odds, by linear discriminant analysis."""
    inside, outside = guesses[member].astype(float), guesses[~member].astype(float)
    slope = 2 * max(inside.mean() - outside.mean(), 0.01) / (inside.var() + outside.var() + 0.1)
    return np.asarray(expit(slope * (guesses - (inside.mean() + outside.mean()) / 2)))


# Log ratios are counted in levels that are under 1% apart, and 0.0001 apart around zero.
_LEVELS_PER_E, _LINEAR_BELOW = 128, 1 / 64
# The quantiles at which the attack's statistic is cut to count its information: fine at the ends, where it is surest.
_TAILS = np.array([0.001, 0.01, 0.03, 0.1, 0.2, 0.35])
_CUTS = np.concatenate([_TAILS, [0.5], 1 - _TAILS[::-1]])
# ε is tested on the most confident guesses, a quarter as many at each step. Fewer than 8 could prove almost nothing.
_THINNING, _FEWEST_GUESSES = 4, 8


class Roc:
    """An attack's log ratios against the truth. Ties are broken at random, which joins the curve's points by lines.

    Scores of one run move together, and so do those of one example, whose runs are fitted to each other. So the
    variance of any rate is that between runs plus that between examples, which errs on the wide side.
    """

    def __init__(self, cells: MembershipTable, ratios: Float32s, counted: Bits | bool = True) -> None:
        self.cells, self._parts = cells, chunks(np.arange(len(ratios)), ratios.shape[1])
        # Level 0 is the surest of membership.
        levels = (np.arcsinh(ratios / -_LINEAR_BELOW) * _LEVELS_PER_E).round().astype(np.int16)
        least = int(levels.min())
        width = int(levels.max()) - least + 1
        # Scores that are not counted go into a last slot, which has no effect.
        self._slots = np.where(counted, levels - np.int16(least) + cells.member * np.int16(width), np.int16(2 * width))
        counts = sum(np.bincount(self._slots[part].ravel(), minlength=2 * width + 1)[:-1] for part in self._parts)
        self.counts: NDArray[Any] = np.reshape(counts, (2, width))
        self.sizes = self.counts.sum(axis=1)
        self._favours_member = np.arange(width) + least < 0
        self._freedom = max(min(len(ratios), cells.n_examples) - 1, 1)
        # The false and the true positive rate of calling the first 0, 1, 2, ... levels members.
        self._rates = np.c_[np.zeros(2), self.counts.cumsum(axis=1) / self.sizes.clip(1)[:, None]]

    def tpr_at(self, fpr: ArrayLike) -> Floats:
        (false, true), fpr = self._rates, np.minimum(fpr, 1)
        end = false.searchsorted(fpr, "right").clip(1, len(false) - 1)
        step = (fpr - false[end - 1]) / np.maximum(false[end] - false[end - 1], np.finfo(float).tiny)
        return np.where(fpr < 1, true[end - 1] + step.clip(0, 1) * (true[end] - true[end - 1]), 1.0)

    def auc(self, confidence: float) -> Estimate:
        false, true = (self._rates[:, 1:] + self._rates[:, :-1]) / 2
        value, variance = self.counts[0] @ true / self.sizes[0], self._variance(np.array([true, 1 - false]))
        low, high = _limits(value, self._trials(value, variance, self.sizes.min(), confidence), confidence)
        return Estimate(value, low, high, "estimate", method="likelihood-ratio attack")

    def tpr(self, fpr: float, confidence: float) -> Estimate:
        """Its interval adds the noise of the rate to that of the threshold, which few false positives set."""
        value, false = float(self.tpr_at(fpr)), self._rates[0]
        called = np.where(false[1:] <= fpr, 1.0, ((fpr - false[:-1]) / np.maximum(np.diff(false), 1e-300)).clip(0, 1))
        others, members = self._side_trials(called, (fpr, value), confidence)
        least, most = _limits(value, members, confidence)
        # So many false positives may lie above the true threshold. At none, nothing says how far up it is.
        few, many = np.ceil(pdtrik([(1 - confidence) / 2, (1 + confidence) / 2], others * fpr))
        strict, loose = self.tpr_at([max(few - 1, 0) / others, (many + 1) / others])
        low = max(value - math.hypot(value - least, value - strict), 0.0) if few else 0.0
        high = min(value + math.hypot(most - value, loose - value), 1.0)
        return Estimate(value, low, high, "estimate", method="likelihood-ratio attack")

    def fano(self, confidence: float) -> Estimate:
        """The information in the attack's best guess. For a fair bit that is at least ln 2 − h(error rate)."""
        rates = self.counts @ self._favours_member / self.sizes
        trials = self._side_trials(self._favours_member.astype(float), rates, confidence)
        (_, false), (true, _) = (_limits(*side, confidence) for side in zip(rates, trials, strict=True))
        value, low = (
            self._information(np.array([[f, 1 - f], [t, 1 - t]])) if t > f else 0.0 for f, t in (rates, (false, true))
        )
        return Estimate(value, low, math.inf, "lower", method="Fano's inequality")

    def information(self, fano: Estimate, confidence: float) -> Estimate:
        """Return the information between membership and the binned log ratio. The scores hold at least as much."""
        share = self.sizes / self.sizes.sum()
        bins = 2 * _CUTS.searchsorted(share @ (self._rates[:, 1:] + self._rates[:, :-1]) / 2) + ~self._favours_member
        laws = np.array([np.bincount(bins, counts) for counts in self.counts]) / self.sizes[:, None]
        # Miller and Madow's correction.
        value = self._information(laws) - (np.count_nonzero(share @ laws) - 1) / (2 * self.sizes.sum())
        pointwise = np.log(np.divide(laws, share @ laws, out=np.ones_like(laws), where=laws > 0))
        variance = self._variance(share[:, None] * pointwise[:, bins])
        low = max(value - student_quantile(self._freedom, confidence) * math.sqrt(variance), fano.low)
        most = self._information(np.eye(2))
        return Estimate(max(value, low), low, most, "lower", method="likelihood-ratio attack")

    def epsilon(self, share: float, delta: float, confidence: float) -> float:
        """A lower limit on ε, for an attack that was fitted without any of these runs."""
        tests = []
        for prior, (wrong, right) in ((share, self.counts), (1 - share, self.counts[::-1, ::-1])):
            guesses, hits = (wrong + right).cumsum(), right.cumsum()
            most = max(prior * guesses[-1], _FEWEST_GUESSES)
            wanted = most / _THINNING ** np.arange(1 + math.log(most / _FEWEST_GUESSES, _THINNING) // 1)
            # The number of guesses that ties allow is picked without a look at the truth.
            ends = np.unique(np.abs(np.log(np.maximum(guesses, 1e-9) / wanted[:, None])).argmin(axis=1))
            tests += [(prior, int(hits[end]), int(guesses[end])) for end in ends]
        best, slack = 0.0, 2 * self.sizes.sum() * delta
        for test in tests:
            best = _refuted_epsilon(*test, slack, (1 - confidence) / len(tests), best)
        return best

    def _information(self, laws: Floats) -> float:
        share = self.sizes / self.sizes.sum()
        return max(float(share @ rel_entr(laws, share @ laws).sum(axis=1)), 0.0)

    def _variance(self, table: Floats) -> float:
        """Return the variance of a table's held-out mean plus its member mean. The table is shaped like `counts`."""
        sizes, by_runs, by_example = self.sizes[:, None], 0.0, np.zeros(self.cells.n_examples)
        effects = np.append((table - (table * self.counts).sum(axis=1, keepdims=True) / sizes) / sizes, 0)
        for part in self._parts:
            own = effects.take(self._slots[part])
            by_runs += np.square(own.sum(axis=1)).sum()
            by_example += self.cells.totals(part, own)
        return float(by_runs + by_example @ by_example) * (1 + 1 / self._freedom)

    def _side_trials(self, called: Floats, rates: Any, confidence: float) -> list[float]:
        """Return the effective sample sizes of the false and the true positive rate of the decision rule `called`."""
        variances = [self._variance(np.outer(side, called)) for side in np.eye(2)]
        return [self._trials(*side, confidence) for side in zip(rates, variances, self.sizes, strict=True)]

    def _trials(self, rate: float, variance: float, most: int, confidence: float) -> float:
        """Return the effective sample size of a rate with this variance, at most `most` (Korn and Graubard 1998)."""
        widening = (student_quantile(self._freedom, confidence) / ndtri((1 + confidence) / 2)) ** 2
        spread = rate * (1 - rate)
        return float(spread / (variance * widening) if variance * widening * most > spread > 0 else most)


def _refuted_epsilon(prior: float, hits: int, guesses: int, slack: float, level: float, least: float) -> float:
    """Return the greatest ε whose p-value is at most `level`, or `least` if that is more.

    Under (ε, δ)-DP, v hits among r guesses at m memberships have a chance of at most β + 2mδ α (Steinke, Nasr and
    Jagielski 2023, Theorem 5.2). W is binomial, with r trials at e^ε times the prior odds; β = P(W ≥ v), and α is the
    greatest P(v − i ≤ W < v)/i. `slack` is 2mδ. Between the steps i that are tried, α is rounded up.
    """
    steps = np.append(0, np.unique(np.geomspace(1, max(hits, 1), 200).round().astype(int)))

    def excess(epsilon: float) -> float:
        tails = bdtrc(np.maximum(hits - 1 - steps, -1), guesses, expit(epsilon + logit(prior)))
        return float(tails[0] + slack * ((tails[1:] - tails[0]) / (steps[:-1] + 1)).max() - level)

    return float(brentq(excess, least, 40, xtol=1e-4)) if excess(least) < 0 else least


def _limits(rate: float, trials: float, confidence: float) -> tuple[float, float]:
    """Return the Clopper–Pearson interval for a rate."""
    low, high = binomial_limits(rate * trials, (1 - rate) * trials, (1 - confidence) / 2)
    return min(float(low), rate), max(float(high), rate)
