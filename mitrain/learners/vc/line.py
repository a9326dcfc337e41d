"""Classes that cut along one feature: thresholds, decision stumps and unions of intervals."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import whole
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.vc.hypothesis_class import Flags, HypothesisClass, Rows, cells, jittered


class SortedSamples:
    """Many samples, each sorted along one feature. Position c is the cut after a sample's c smallest values."""

    def __init__(self, values: Floats, y: Floats, rows: Rows) -> None:
        self._levels, ranks = np.unique(values, return_inverse=True)
        # Sorting small integers that carry their label is several times faster than an argsort and two gathers.
        self._codes = (2 * ranks + y).astype(np.int32).take(rows)
        self._codes.sort(axis=1)
        self.count, self.size = rows.shape

    def gains(self) -> NDArray[np.int32]:
        """The errors saved by calling each point positive."""
        return (self._codes & 1) * 2 - 1

    def at_cuts(self, scores: NDArray[Any]) -> NDArray[Any]:
        """Return the scores by position, made hugely negative where a cut would separate two equal values."""
        ranks = self._codes >> 1
        reachable = scores.copy()
        reachable[:, 1:-1][ranks[:, 1:] == ranks[:, :-1]] = np.iinfo(scores.dtype).min // 4
        return reachable

    def values(self, places: NDArray[np.intp]) -> Floats:
        """Each sample's sorted values at `places`, and ∓∞ before and after them."""
        inside = np.clip(places, 0, self.size - 1)
        codes = np.take_along_axis(self._codes, inside.reshape(self.count, -1), axis=1).reshape(places.shape)
        return np.where(places == inside, self._levels[codes >> 1], np.copysign(np.inf, places))

    def widths(self) -> Floats:
        """The gap at each cut. The two outer cuts separate nothing, so they have no margin."""
        ordered: Floats = self._levels[self._codes >> 1]
        return np.diff(ordered, axis=1, prepend=ordered[:, :1], append=ordered[:, -1:])


def prefix_sums(gains: NDArray[Any]) -> NDArray[Any]:
    sums = np.zeros((len(gains), gains.shape[1] + 1), dtype=gains.dtype)
    np.cumsum(gains, axis=1, out=sums[:, 1:])
    return sums


def last_true(flags: Flags) -> NDArray[np.intp]:
    return np.asarray(flags.shape[1] - 1 - flags[:, ::-1].argmax(axis=1))


def boundary(inside: Floats, outside: Floats, tie_break: str, rng: np.random.Generator) -> Floats:
    """Return a boundary from the positive point `inside` up to, but excluding, its negative neighbour `outside`."""
    if tie_break in ("consistent", "leftmost"):
        return inside
    share = rng.random(np.shape(inside)) if tie_break == "random" else 0.5
    limit = np.nextafter(outside, inside)
    with np.errstate(invalid="ignore"):
        between = np.clip((1 - share) * inside + share * outside, np.minimum(inside, limit), np.maximum(inside, limit))
    return np.where(np.isfinite(inside) & np.isfinite(outside), between, inside)


TIE_BREAKS = ("consistent", "leftmost", "midpoint", "max_margin", "random", "leaky")
# With fewer masks than this, numpy's overhead per call makes `_sweep` slower than `_minimize`.
SWEPT_MASKS = 2**12


@dataclass(frozen=True)
class Thresholds(HypothesisClass):
    """1[x ≥ t] on one feature, of VC dimension 1. The parameter is t, which is ∞ for the empty positive set."""

    features = dimension = 1
    tie_breaks = TIE_BREAKS
    _target = np.array([0.5])

    def _predict(self, parameters: Floats, x: Floats) -> Flags:
        return x[:, 0] >= parameters

    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        return _best_cut(x[:, 0], y, rows, 1, tie_break, rng)[0][:, None]

    def _sweep(self, x: Floats, y: Floats, masks: NDArray[np.uint8], tie_break: str) -> Floats | None:
        """Lower the threshold past each point for all masks at once, with one byte of state a mask and no sorting."""
        count, n = masks.shape
        if tie_break not in ("consistent", "leftmost") or count < SWEPT_MASKS or n > np.iinfo(np.int8).max:
            return None
        bits = np.ascontiguousarray(masks.T).view(np.int8)
        levels, ranks = np.unique(-x[:, 0], return_inverse=True)
        saved, best, place = np.zeros(count, np.int8), np.zeros(count, np.int8), np.zeros(count, np.uint8)
        for rank in range(len(levels)):
            present = np.zeros(count, np.int8)
            for row in np.flatnonzero(ranks == rank):
                chosen = bits[row // 2] if row % 2 else 1 - bits[row // 2]
                (np.add if y[row] else np.subtract)(saved, chosen, out=saved)
                present |= chosen
            better = saved > best if tie_break == "consistent" else (saved >= best) & present.view(bool)
            np.maximum(place, better.view(np.uint8) * np.uint8(rank + 1), out=place)
            np.maximum(best, saved, out=best)
        return np.append(np.inf, 0.0 - levels).take(place)[:, None]

    def _describe(self, parameters: tuple[float, ...]) -> str:
        return f"x ≥ {parameters[0]:.6g}"


@dataclass(frozen=True)
class Stumps(HypothesisClass):
    """1[s·x_j ≥ s·t] for a feature j and a sign s. The parameters are (j, s, t)."""

    features: int = 2
    tie_breaks = TIE_BREAKS
    _target = np.array([0, 1, 0.5])

    @property
    def dimension(self) -> int:
        """The largest m with C(m, ⌊m/2⌋) ≤ 2 × features (Leboeuf, LeBlanc and Marchand 2020)."""
        points = 2
        while math.comb(points + 1, (points + 1) // 2) <= 2 * self.features:
            points += 1
        return points

    def _predict(self, parameters: Floats, x: Floats) -> Flags:
        sign, threshold = parameters[:, 1:2], parameters[:, 2:]
        return sign * x.T[parameters[:, 0].astype(np.intp)] >= sign * threshold

    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        sides = np.array([(feature, sign) for feature in range(self.features) for sign in (1, -1)])
        cuts = [_best_cut(x[:, feature], y, rows, sign, tie_break, rng) for feature, sign in sides]
        thresholds, gains, priorities = (np.column_stack(part) for part in zip(*cuts, strict=True))
        best = np.where(gains == gains.max(axis=1, keepdims=True), priorities, -1).argmax(axis=1)
        parameters = np.column_stack([sides[best], thresholds[np.arange(len(rows)), best]])
        parameters[np.isinf(parameters[:, 2])] = 0, 1, np.inf
        return parameters

    def _log_outputs(self, points: int, tie_break: str) -> float:
        return math.log(2 * self.features) + Thresholds()._log_outputs(points, tie_break)

    def _check_member(self, parameters: tuple[Any, ...]) -> None:
        if parameters[0] not in range(self.features) or parameters[1] not in (1, -1):
            raise InputError(
                f"{parameters} names no stump. Give (feature, sign, threshold), with a feature from 0 to "
                f"{self.features - 1} and a sign of 1 or -1."
            )

    def _hiding_place(self, parameters: tuple[float, ...]) -> tuple[int, int]:
        return 2, -int(parameters[1])

    def _cells(self, parameters: Floats, x: Floats) -> Floats:
        coarse = parameters.copy()
        for feature in range(self.features):
            chosen = parameters[:, 0] == feature
            coarse[chosen, 2] = cells(parameters[chosen, 2], x[:, feature])
        return coarse

    def _describe(self, parameters: tuple[float, ...]) -> str:
        feature, sign, threshold = parameters
        return f"x[{feature:.0f}] {'≥' if sign > 0 else '≤'} {threshold:.6g}"


def _best_cut(
    values: Floats, y: Floats, rows: Rows, sign: int, tie_break: str, rng: np.random.Generator
) -> tuple[Floats, NDArray[Any], Floats]:
    """For each sample: the best t in 1[s·x ≥ s·t], the errors that it saves, and its priority among tied cuts."""
    # Sorted by −s·x, the positive points are a prefix, and the first best cut has the fewest of them.
    samples = SortedSamples(-sign * values, y, rows)
    gains = samples.at_cuts(prefix_sums(samples.gains()))
    every = np.arange(len(rows))
    cut, priority = gains.argmax(axis=1), np.zeros(len(rows))
    best = gains[every, cut]
    if tie_break in ("max_margin", "random"):
        ranking = rng.random(gains.shape) if tie_break == "random" else samples.widths()
        cut = np.where(gains == best[:, None], ranking, -1).argmax(axis=1)
        priority = ranking[every, cut]
    elif tie_break != "consistent" and sign > 0:
        cut = last_true(gains == best[:, None])
    return -sign * boundary(samples.values(cut - 1), samples.values(cut), tie_break, rng), best, priority


TABLE_CELLS = 2**22


@dataclass(frozen=True)
class Intervals(HypothesisClass):
    """Unions of at most k closed intervals, of VC dimension 2k.

    The parameters are the ends (a1, b1, a2, b2, …) from left to right. An unused interval is (∞, ∞).
    """

    k: int = 1
    features = 1
    tie_breaks = ("consistent", "leftmost", "midpoint", "random", "leaky")

    def __post_init__(self) -> None:
        whole("k", self.k)

    @property
    def dimension(self) -> int:
        return 2 * self.k

    @property
    def _target(self) -> Floats:
        return (np.arange(2 * self.k) + 0.5) / (2 * self.k)

    def _predict(self, parameters: Floats, x: Floats) -> Flags:
        ends = zip(parameters.T[::2, :, None], parameters.T[1::2, :, None], strict=True)
        return np.asarray(reduce(np.logical_or, ((start <= x[:, 0]) & (x[:, 0] <= end) for start, end in ends)))

    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        # n points have at most ⌈n/2⌉ runs of positives, so further intervals are never used.
        useful = min(self.k, (rows.shape[1] + 1) // 2)
        step = max(1, TABLE_CELLS // (useful * rows.shape[1]))
        ends = np.full((len(rows), 2 * self.k), np.inf)
        for start in range(0, len(rows), step):
            samples = SortedSamples(x[:, 0], y, rows[start : start + step])
            ends[start : start + step, : 2 * useful] = _best_union(samples, useful, tie_break, rng)
        return ends

    def _describe(self, parameters: tuple[float, ...]) -> str:
        used = [f"[{a:.6g}, {b:.6g}]" for a, b in zip(parameters[::2], parameters[1::2], strict=True) if a < np.inf]
        return "x in " + " ∪ ".join(used) if used else "always 0"


def _best_union(samples: SortedSamples, k: int, tie_break: str, rng: np.random.Generator) -> Floats:
    """Dynamic programming in O(kn): `best[r][:, c]` is the most that r intervals save on the first c points."""
    sums = prefix_sums(jittered(samples.gains(), rng) if tie_break == "random" else samples.gains())
    best, opening, closing = [np.zeros_like(sums)], [], []
    for _ in range(k):
        opening.append(samples.at_cuts(best[-1] - sums))
        closing.append(samples.at_cuts(np.maximum.accumulate(opening[-1], axis=1) + sums))
        best.append(np.maximum.accumulate(closing[-1], axis=1))

    every, limit = np.arange(samples.count), np.full(samples.count, samples.size)
    ends = np.full((samples.count, 2 * k), np.inf)
    for r in reversed(range(k)):
        # An interval is used only if it strictly helps. So none is empty and no two touch, which makes the
        # parameters a function of the labelling that they give the sample.
        saved = best[r + 1][every, limit]
        used = saved > best[r][every, limit]
        stop = (closing[r] == saved[:, None]).argmax(axis=1)
        starts = (opening[r] == (saved - sums[every, stop])[:, None]) & (np.arange(samples.size + 1) <= stop[:, None])
        start = last_true(starts) if tie_break == "consistent" else starts.argmax(axis=1)
        ends[used, 2 * r] = boundary(samples.values(start), samples.values(start - 1), tie_break, rng)[used]
        ends[used, 2 * r + 1] = boundary(samples.values(stop - 1), samples.values(stop), tie_break, rng)[used]
        limit = np.where(used, start, limit)
    return ends
