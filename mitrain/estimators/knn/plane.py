"""Exact max-norm neighbour searches on a line and in the plane."""

import math

import numpy as np

from mitrain.estimate import Floats
from mitrain.estimators.columns import ascending
from mitrain.estimators.knn.kdtree import FAR, Indices, admit, forget, kernel

# Points that are worked on together, few enough for the fastest cache.
BLOCK = 128
# Values closer than this count as tied: they were equal before noise was added, or are as slow to search.
TIED = 1e-6


class Line:
    """Neighbour queries among numbers, each query being one of them."""

    def __init__(self, values: Floats) -> None:
        self.values = np.ascontiguousarray(values)
        self.order = np.arange(len(values)) if np.all(values[:-1] <= values[1:]) else ascending(self.values)
        self.sorted = self.values.take(self.order)
        self.below, self.widest = _grid(self.sorted)
        sample = self.sorted[:: len(values) // 64 + 1]
        self.ties = int(np.count_nonzero(sample[1:] - sample[:-1] < TIED))

    def radii(self, queries: Indices, k: int) -> Floats:
        """The distance from each queried value to its k-th neighbour."""
        radii = np.empty(len(self.values))
        radii[self.order] = _line_radii(self.sorted, k)
        return radii[queries]

    def counts(self, queries: Indices, radii: Floats) -> Indices:
        """How many values lie strictly within each radius, the queried one included."""
        return _line_counts(self.sorted, self.below, self.widest, self.values.take(queries), radii)


@kernel
def _line_radii(values: Floats, k: int) -> Floats:
    radii, first = np.empty(len(values)), 0
    for point in range(len(values)):
        at = values[point]
        while first + k + 1 < len(values) and values[first + k + 1] - at <= at - values[first]:
            first += 1
        radii[point] = max(at - values[first], values[first + k] - at)
    return radii


@kernel
def _cell(values: Floats, at: float) -> np.uint64:
    """Where a number falls when the range of the sorted values is cut into as many equal cells."""
    scale = len(values) / max(values[len(values) - 1] - values[0], 1 / FAR)
    return np.uint64(min(max((at - values[0]) * scale, 0.0), len(values)))


@kernel
def _grid(values: Floats) -> tuple[Indices, int]:
    """How many values come before cell c − 1, and the most to search from there. Spare cells absorb rounding."""
    below = np.zeros(len(values) + 4, np.int64)
    for value in values:
        below[_cell(values, value) + np.uint64(2)] += 1
    for cell in range(1, len(below)):
        below[cell] += below[cell - 1]
    widest = 0
    for cell in range(len(below) - 3):
        widest = max(widest, below[cell + 3] - below[cell] + 2)
    return below, min(widest, len(values))


@kernel
def _line_counts(values: Floats, below: Indices, widest: int, centres: Floats, radii: Floats) -> Indices:
    counts, first, last = np.empty(len(centres), np.int64), np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    for start in range(0, len(centres), BLOCK):
        lanes = min(BLOCK, len(centres) - start)
        for lane in range(lanes):
            at, reach = centres[np.uint64(start + lane)], radii[np.uint64(start + lane)]
            first[lane] = min(max(below[_cell(values, at - reach)] - 1, 0), len(values) - widest)
            last[lane] = min(max(below[_cell(values, at + reach)] - 1, 0), len(values) - widest)
        # A block's bisections advance together, so their loads overlap. They test differences, as the radii were
        # computed: comparing with centre + radius could round the k-th neighbour into its own ball.
        span = widest
        while span > 1:
            half = span // 2
            for lane in range(lanes):
                at, reach = centres[np.uint64(start + lane)], radii[np.uint64(start + lane)]
                first[lane] += half * (at - values[np.uint64(first[lane] + half - 1)] >= reach)
                last[lane] += half * (values[np.uint64(last[lane] + half)] - at < reach)
            span -= half
        for lane in range(lanes):
            counts[start + lane] = last[lane] + 1 - first[lane]
    return counts


class Plane:
    """Points cut into strips of equal count along x, so that heavy tails cost nothing extra, each sorted by y."""

    def __init__(self, x: Line, y: Line, k: int) -> None:
        # Strips keep a run of ties together, so the side with more of them is the one to cut.
        x, y = (y, x) if y.ties > x.ties else (x, y)
        # A typical ball is √(kN) ranks wide, so most lie within one strip. But a point on an atom of y must try all
        # the others on it in its strip, which calls for narrow ones.
        starts = np.arange(0, len(x.sorted), int((0.35 if y.ties else 2) * math.sqrt((k + 4) * len(x.sorted))) + 1)
        # No cut goes through a run of ties, or each of its points would visit every strip of the run.
        cuts = x.sorted[starts]
        sides = [np.searchsorted(x.sorted, cuts + step) for step in (-TIED, TIED)]
        long = sides[1] - sides[0] > BLOCK
        self.starts = np.unique(np.concatenate([sides[0], sides[1][long], [len(x.sorted)]]))
        self.lefts, self.rights = x.sorted[self.starts[:-1]], x.sorted[self.starts[1:] - 1]
        self.xs, self.ys, self.slots = _sort_into_strips(x.values, y.values, x.order, y.order, self.starts)

    def radii(self, queries: Indices, k: int) -> Floats:
        """The distance from each queried point to its k-th neighbour."""
        return _plane_radii(self.xs, self.ys, self.starts, self.lefts, self.rights, k, self.slots.take(queries))


@kernel
def _sort_into_strips(
    x: Floats, y: Floats, by_x: Indices, by_y: Indices, starts: Indices
) -> tuple[Floats, Floats, Indices]:
    """Return the x and y values ordered by strip and then by y, and each row's position in that order."""
    xs, ys, slots, free = np.empty(len(x)), np.empty(len(x)), np.empty(len(x), np.int64), starts.copy()
    for strip in range(len(starts) - 1):
        for rank in range(starts[strip], starts[strip + 1]):
            slots[by_x[rank]] = strip
    for row in by_y:
        strip = slots[row]
        slots[row] = slot = free[strip]
        free[strip] += 1
        xs[slot], ys[slot] = x[row], y[row]
    return xs, ys, slots


@kernel
def _admit_block(xs: Floats, ys: Floats, base: int, first: int, last: int, end: int, k: int, ahead: int) -> Floats:
    """Return the k least distances from each point in [first, last) to those within `ahead` places in its strip.

    Slot s of point j's list is at s·BLOCK + j. Only flat arrays of its own let the compiler vectorize this.
    """
    lists, distances = np.empty((k + 1) * BLOCK), np.empty(BLOCK)
    for place in range(len(lists)):
        lists[place] = FAR if place < k * BLOCK else 0.0
    for offset in range(-ahead, ahead + 1):
        start, stop = max(first, base - offset), min(last, end - offset)
        if offset == 0 or start >= stop:
            continue
        for lane in range(BLOCK):
            distances[lane] = FAR
        for step in range(stop - start):
            own, other = np.uint64(start + step), np.uint64(start + step + offset)
            distances[np.uint64(start - first + step)] = max(abs(xs[other] - xs[own]), abs(ys[other] - ys[own]))
        for slot in range(k):
            for lane in range(BLOCK):
                at = np.uint64(slot * BLOCK + lane)
                lists[at] = min(lists[at], max(lists[at + np.uint64(BLOCK)], distances[lane]))
    return lists


@kernel
def _plane_radii(
    xs: Floats, ys: Floats, starts: Indices, lefts: Floats, rights: Floats, k: int, queries: Indices
) -> Floats:
    strips, answers = len(lefts), np.empty(len(xs), np.int32)
    for point in range(len(xs)):
        answers[point] = -1
    for query in range(len(queries)):
        answers[queries[query]] = query
    radii, nearest, cursor = np.empty(len(queries)), np.empty(k + 1), np.empty(strips, np.int64)
    lists = nearest  # until there are any
    for home in range(strips):
        for strip in range(strips):
            cursor[strip] = starts[strip]
        base, end = starts[home], starts[home + 1]
        for first in range(base, end, BLOCK):
            last, asked = min(first + BLOCK, end), 0
            for point in range(first, last):
                asked += answers[point] >= 0
            # Vector instructions settle most points at once, which pays if many of the block are asked for.
            done = k + 6 if 4 * asked > last - first else 0
            if done:
                lists = _admit_block(xs, ys, base, first, last, end, k, done)
            for point in range(first, last):
                if answers[point] < 0:
                    continue
                if done:
                    for slot in range(k + 1):
                        nearest[slot] = lists[np.uint64(slot * BLOCK + point - first)]
                else:
                    forget(nearest)
                px, py = xs[point], ys[point]
                start, stop, left, right = base, end, home - 1, home + 1
                up, down = point + done + 1, point - done - 1
                while True:
                    while True:
                        rise = up < stop and ys[np.uint64(up)] - py < nearest[0]
                        fall = down >= start and py - ys[np.uint64(down)] < nearest[0]
                        if rise:
                            admit(nearest, max(ys[np.uint64(up)] - py, abs(xs[np.uint64(up)] - px)))
                            up += 1
                        if fall:
                            admit(nearest, max(py - ys[np.uint64(down)], abs(xs[np.uint64(down)] - px)))
                            down -= 1
                        if not (rise or fall):
                            break
                    if left >= 0 and px - rights[left] < nearest[0]:
                        strip, left = left, left - 1
                    elif right < strips and lefts[right] - px < nearest[0]:
                        strip, right = right, right + 1
                    else:
                        break
                    # Points of a strip come in order of y, so a cursor into any other strip only moves forward.
                    start, stop, up = starts[strip], starts[strip + 1], cursor[strip]
                    while up < stop and ys[np.uint64(up)] < py:
                        up += 1
                    cursor[strip], down = up, up - 1
                radii[answers[point]] = nearest[0]
    return radii
