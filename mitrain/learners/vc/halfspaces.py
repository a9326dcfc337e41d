"""Halfspaces in any number of features: their best labellings of a sample, and two ways to break ties."""

import bisect
import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy

from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.vc.hypothesis_class import Flags, HypothesisClass, Rows

# In whitened coordinates, a point this close to a hyperplane lies on it. This absorbs the rounding of gridded data.
ON_PLANE = 1e-11
# A point this close to the span of some pivots may take either label. A larger value only costs time.
ON_PIVOTS = 1e-7
BLOCK_CELLS = 2**14


def best_labellings(x: Floats, positive: Flags) -> Flags:
    """The labellings as rows, sorted. Equal points count as one, with their labels netted."""
    points, inverse = np.unique(x, axis=0, return_inverse=True)
    spans = np.ptp(points, axis=0)
    gains = np.bincount(inverse, weights=np.where(positive, 1, -1)).astype(float)
    labellings = _best((points - points[0]) / np.where(spans > 0, spans, 1), gains)
    return np.array(sorted(set(map(tuple, labellings.tolist()))))[:, inverse]


def _best(points: Floats, gains: Floats) -> Flags:
    """Return the halfspace labellings of greatest total gain, by trying hyperplanes that the points span.

    Any halfspace can be turned onto such a hyperplane. The best slight tilt, found recursively, labels its points.
    """
    axes, spreads, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    rank = int((spreads > ON_PLANE).sum())
    if len(points) == rank + 1 or rank == 0:
        return (gains > 0)[None] if rank else np.full((1, len(points)), gains.sum() > 0)
    lifted = np.column_stack([axes[:, :rank], np.ones(len(points))])

    found: list[Flags] = []
    best, seen = -math.inf, set()
    pivots = np.array(list(itertools.combinations(range(len(points)), rank - 1)), dtype=np.intp)
    blocks = np.array_split(pivots, math.ceil(len(pivots) * len(points) / BLOCK_CELLS))
    limits = np.concatenate([_most_gain(lifted, gains, block) for block in blocks])
    while (limit := limits.max()) >= best and limit > -math.inf:
        chosen = np.flatnonzero(limits == limit)[: max(1, 8 * BLOCK_CELLS // len(points) ** 2)]
        limits[chosen] = -math.inf
        sides = _hyperplanes(lifted, pivots[chosen]) @ lifted.T
        above, below = sides > ON_PLANE, sides < -ON_PLANE
        on_plane = ~(above | below)
        bounds = np.column_stack([above @ gains, below @ gains]) + (on_plane @ np.maximum(gains, 0))[:, None]
        for index in np.argsort(-bounds, axis=None, kind="stable"):
            plane, side = divmod(int(index), 2)
            if bounds[plane, side] < best:
                break
            outright, on = (above, below)[side][plane], on_plane[plane]
            if (mark := outright.tobytes() + on.tobytes()) in seen:
                continue
            seen.add(mark)
            tilts = _best(points[on], gains[on]) if on.sum() > rank else (gains[on] > 0)[None]
            labellings = np.tile(outright, (len(tilts), 1))
            labellings[:, on] = tilts
            gain = labellings[0] @ gains
            if gain >= best:
                best, found = gain, [*found, labellings] if gain == best else [labellings]
    return np.vstack(found)


def _most_gain(lifted: Floats, gains: Floats, pivots: Rows) -> Floats:
    """For each set of pivots, at least the gain of any halfspace whose boundary turns about them.

    Seen along the pivots, that boundary is a line through the origin, which meets the points in order of slope.
    """
    across = np.linalg.qr(lifted[pivots].swapaxes(1, 2), mode="complete").Q
    rise, run = across[..., -1] @ lifted.T, across[..., -2] @ lifted.T
    on_pivots = abs(rise) + abs(run) < ON_PIVOTS
    movable = np.where(on_pivots, 0, gains)
    with np.errstate(divide="ignore", invalid="ignore"):
        order = np.argsort(rise / run, axis=1)
    signed, total = movable * np.copysign(1, run), movable.sum(axis=1)
    passed = np.take_along_axis(signed, order, axis=1).cumsum(axis=1)
    lead = abs(passed - passed[:, -1:] / 2).max(axis=1)
    return np.asarray(total / 2 + lead + on_pivots @ np.maximum(gains, 0))


def _hyperplanes(lifted: Floats, pivots: Rows) -> Floats:
    """The hyperplanes through a set of pivots and one more point, as unit normals with offsets."""
    count, width = lifted.shape
    corners = np.column_stack([np.repeat(pivots, count, axis=0), np.tile(np.arange(count), len(pivots))])
    spanning = lifted[corners]
    minors = [[column for column in range(width) if column != dropped] for dropped in range(width)]
    normals = np.linalg.det(spanning[:, :, minors].swapaxes(1, 2)) * (-1) ** np.arange(width)
    lengths = np.linalg.norm(normals[:, :-1], axis=1)
    edges = np.linalg.norm(spanning[:, 1:] - spanning[:, :1], axis=2).prod(axis=1)
    proper = (lengths > 1e-9 * edges) & (corners[:, :-1] != corners[:, -1:]).all(axis=1)
    return np.asarray(normals[proper] / lengths[proper, None])


# Biases are dyadic numbers plus this irrational one, so that gridded data never fall exactly on a boundary.
BIAS_OFFSET = math.sqrt(2) - 1
SLACK = 1e-9


def widest(x: Floats, positive: Flags) -> Floats | None:
    """(w, b) of the hard-margin SVM, with scores of ±1 on the margin. None if no halfspace gives these labels."""
    if positive.all() or not positive.any():
        return np.append(np.zeros(x.shape[1]), 1.0 if positive.any() else -1.0)
    rough = _direction(x[positive], x[~positive])
    if rough is None:
        return None
    # Solving again from the sorted support vectors alone gives samples that share them the same output to the last
    # bit. The solver's rounding error would otherwise tell the samples apart, and count as information.
    scores = (x - x[0]) @ rough
    edges = np.where(positive, scores[positive].min(), scores[~positive].max())
    support = np.unique(np.column_stack([x, np.where(positive, 1, -1)])[abs(scores - edges) < 1e-6], axis=0)
    points, signs = support[:, :-1], support[:, -1]
    w = np.linalg.lstsq(points[1:] - points[0], signs[1:] - signs[0])[0]
    return np.append(w, signs[0] - points[0] @ w)


def simplest(x: Floats, positive: Flags) -> Floats | None:
    """The first halfspace with these labels in a fixed well-ordering, which makes an ERM globally consistent.

    Halfspaces with dyadic weights give every labelling that any halfspace gives. They are ordered by w1, then w2 and so
    on to b, and numbers by denominator and then by size.
    """
    w = np.zeros(x.shape[1])
    if positive.any() and not positive.all():
        # Until one weight is nonzero, scaling leaves only its sign to choose.
        for lead in reversed(range(len(w))):
            if (direction := _separator(x[:, lead:], positive)) is not None:
                break
        else:
            return None
        w[lead] = np.sign(direction[0])
        for feature in range(lead + 1, len(w)):
            w[feature] = _simplest_weight(x @ w, x[:, feature:], positive)
    scores = x @ w + BIAS_OFFSET
    low, high = -scores[positive].min(initial=np.inf), -scores[~positive].max(initial=-np.inf)
    return np.append(w, _simplest_between(low, high) + BIAS_OFFSET)


def _standardized(x: Floats) -> tuple[Floats, Floats]:
    spans = np.ptp(x, axis=0)
    spans = np.where(spans > 0, spans, 1)
    return (x - x.mean(axis=0)) / spans, spans


def _separator(x: Floats, positive: Flags) -> Floats | None:
    """Weights that separate the standardized points. Standardizing keeps their signs."""
    points = _standardized(x)[0]
    return _direction(points[positive], points[~positive])


def _direction(positives: Floats, negatives: Floats) -> Floats | None:
    """The shortest w with w·(p − q) ≥ 2 for all pairs, adding the most violated pair until none is left.

    Each round is a least-distance problem, which non-negative least squares solves (Lawson and Hanson 1974).
    """
    positives, negatives = positives - positives[0], negatives - positives[0]
    scale = max(abs(positives).max(), abs(negatives).max()) or 1.0
    w, pairs = np.zeros(positives.shape[1]), np.empty((0, positives.shape[1]))
    for _ in range(100 * (len(w) + 10)):
        worst = positives[np.argmin(positives @ w)] - negatives[np.argmax(negatives @ w)]
        if worst @ w > 2 - 1e-7:
            return w
        pairs = np.vstack([pairs, worst])
        system = np.vstack([pairs.T / scale, np.ones(len(pairs))])
        active = pairs[scipy.optimize.nnls(system, np.append(np.zeros(len(w)), 1))[0] > 0]
        w = np.linalg.lstsq(active, np.full(len(active), 2.0), rcond=1e-12)[0]
        if (pairs @ w < 2 - 1e-4).any():
            break
    return None


def _simplest_weight(fixed_scores: Floats, free: Floats, positive: Flags) -> float:
    """The simplest weight of the first free feature, over the halfspaces that keep the weights already fixed."""
    points, spans = _standardized(np.column_stack([fixed_scores, free]))
    scale, ends = spans[0] / spans[1], {1: -math.inf, -1: math.inf}

    def narrow(side: int, end: float) -> bool:
        # The slack keeps an end that is itself a simple number, as on gridded data, out of the range.
        end = float(end + side * SLACK * (1 + abs(end))) * scale
        narrower = bool(side * end > side * ends[side])
        ends[side] = end if narrower else ends[side]
        return narrower

    if free.shape[1] > 1:
        signed = np.where(positive, -1, 1)[:, None] * np.column_stack([points, np.ones(len(points))])
        for side in ends:
            cost, limits = side * np.eye(signed.shape[1] - 1)[0], (signed[:, 1:], -np.inf, -signed[:, 0])
            best = scipy.optimize.milp(cost, constraints=limits, bounds=(-np.inf, np.inf), options={"presolve": False})
            if best.success:
                narrow(side, best.x[0])
        return _simplest_between(*ends.values())
    # The last weight needs no linear program: try the simplest, and cut the range by the pair that it orders worst.
    above, below = points[positive], points[~positive]
    while True:
        weight = _simplest_between(*ends.values())
        w = np.array([1, weight / scale])
        lead, slope = above[np.argmin(above @ w)] - below[np.argmax(below @ w)]
        if not (slope and narrow(1 if slope > 0 else -1, -lead / slope)):
            return weight


def _simplest_between(low: float, high: float) -> float:
    """The dyadic number with the least denominator, and then the least size, strictly between two ends."""
    if not low < high:
        return (low + high) / 2
    if low < 0 < high:
        return 0.0
    if high <= 0:
        return -_simplest_between(-high, -low)
    step = 1.0
    while (candidate := (low // step + 1) * step) >= high and step > math.ulp(low):
        step /= 2
    return candidate


# With noise the problem is NP-hard. Each of C(n, features) hyperplanes costs a pass over the points and its minors.
NOISY_WORK = 1e8


@dataclass(frozen=True)
class Halfspaces(HypothesisClass):
    """1[w·x + b > 0], of VC dimension features + 1. The parameters are (w1, w2, …, b).

    A separable sample may have any size. Otherwise it may have 582 examples in two features, 150 in three, 66 in four
    and 39 in five.
    """

    features: int = 2
    tie_breaks = ("consistent", "max_margin", "random", "leaky")
    _vectorized = False

    @property
    def dimension(self) -> int:
        return self.features + 1

    @property
    def _noisy_limit(self) -> float:
        d = self.features
        return bisect.bisect(range(1, 10**5), NOISY_WORK, key=lambda n: math.comb(n, d) * (n + d**3))

    @property
    def _target(self) -> Floats:
        # Irrational ratios, so that the well-ordering of the consistent rule does not favour the target.
        w = np.exp(-np.arange(self.features) / self.features)
        return np.append(w, -w.sum() / 2)

    def _is_continuous(self, tie_break: str) -> bool:
        return tie_break in ("max_margin", "leaky")

    def _log_outputs(self, points: int, tie_break: str) -> float:
        # Enough for features + 1 support vectors with their sides, and for one output per labelling.
        return self.dimension * math.log(2 * points + 1)

    def _predict(self, parameters: Floats, x: Floats) -> Flags:
        return parameters[:, :-1] @ x.T > -parameters[:, -1:]

    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        return np.array([self._best_halfspace(x[sample], y[sample] == 1, tie_break, rng) for sample in rows])

    def _best_halfspace(self, x: Floats, positive: Flags, tie_break: str, rng: np.random.Generator) -> Floats:
        labellings = positive[None]
        if not self._holds(x, positive.astype(float)):
            self._check_noisy_size(len(x))
            labellings = best_labellings(x, positive)
        if tie_break != "max_margin":
            labellings = labellings[[int(rng.integers(len(labellings))) if tie_break == "random" else 0]]
        candidates = []
        for labelling in labellings:
            found = widest(x, labelling) if tie_break == "max_margin" else simplest(x, labelling)
            if found is not None and (self._predict(found[None], x)[0] == labelling).all():
                candidates.append(found)
        if not candidates:
            raise InputError(
                "The best halfspace passes so close to points of both labels that floating point cannot place it. "
                "Standardize the features, or round them to the digits that are meaningful."
            )
        return min(candidates, key=lambda found: found[:-1] @ found[:-1])

    def _holds(self, x: Floats, predictions: Floats) -> bool:
        positive = predictions == 1
        return bool(positive.all()) or not positive.any() or _separator(x, positive) is not None

    def _hiding_place(self, parameters: tuple[float, ...]) -> tuple[int, int]:
        return self.features, -1

    def _describe(self, parameters: tuple[float, ...]) -> str:
        terms = [f"{weight:.6g}·x[{feature}]" for feature, weight in enumerate(parameters[:-1])]
        return " + ".join([*terms, f"{parameters[-1]:.6g}"]).replace("+ -", "− ") + " > 0"
