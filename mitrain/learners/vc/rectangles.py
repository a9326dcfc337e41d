"""Axis-aligned rectangles in any number of features."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from mitrain.errors import RunError
from mitrain.estimate import Floats
from mitrain.learners.vc.hypothesis_class import Flags, HypothesisClass, Rows, cells, jittered
from mitrain.learners.vc.line import boundary, prefix_sums

# With more features than this, an integer program is faster than halving the faces' ranges.
HALVED_FEATURES = 9
BLOCK_CELLS = 2**11
QUARTERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


@dataclass(frozen=True)
class Rectangles(HypothesisClass):
    """Closed axis-aligned boxes, of VC dimension 2 × features.

    The parameters are (low, high) for each feature in turn, and all ∞ for the empty box. A sample that some box fits
    may have any size. Otherwise it may have 1,000 examples in up to two features, and 60 in more.
    """

    features: int = 2
    tie_breaks = ("consistent", "midpoint", "random", "leaky")
    _vectorized = False

    @property
    def dimension(self) -> int:
        return 2 * self.features

    @property
    def _noisy_limit(self) -> float:
        return 1000 if self.features <= 2 else 60

    @property
    def _target(self) -> Floats:
        side = 0.5 ** (1 / self.features)
        return np.tile([(1 - side) / 2, (1 + side) / 2], self.features)

    def _predict(self, parameters: Floats, x: Floats) -> Flags:
        sides = zip(parameters.T[::2, :, None], parameters.T[1::2, :, None], x.T, strict=True)
        return np.asarray(reduce(np.logical_and, ((low <= values) & (values <= high) for low, high, values in sides)))

    def _minimize(self, x: Floats, y: Floats, rows: Rows, tie_break: str, rng: np.random.Generator) -> Floats:
        return np.array([self._best_box(x[sample], y[sample] == 1, tie_break, rng).ravel() for sample in rows])

    def _best_box(self, x: Floats, positive: Flags, tie_break: str, rng: np.random.Generator) -> Floats:
        chosen = positive
        if not self._holds(x, positive.astype(float)):
            self._check_noisy_size(len(x))
            gains = np.where(positive, 1, -1).astype(np.int16)
            weighed = jittered(gains, rng) if tie_break == "random" else gains
            chosen = (_halving_search if self.features <= HALVED_FEATURES else _integer_program)(x, weighed)
            if weighed[chosen].sum() <= 0:
                chosen = np.zeros_like(positive)
        box = _hull(x[chosen])
        return box if tie_break == "consistent" else _widened(box, x, tie_break, rng)

    def _holds(self, x: Floats, predictions: Floats) -> bool:
        positive = predictions == 1
        return np.array_equal(_within(x, _hull(x[positive])).all(axis=1), positive)

    def _describe(self, parameters: tuple[float, ...]) -> str:
        sides = (f"[{low:.6g}, {high:.6g}]" for low, high in zip(parameters[::2], parameters[1::2], strict=True))
        return "x in " + " × ".join(sides) if parameters[0] < math.inf else "always 0"


def _hull(x: Floats) -> Floats:
    return np.column_stack([x.min(axis=0), x.max(axis=0)]) if len(x) else np.full((x.shape[1], 2), np.inf)


def _within(x: Floats, box: Floats) -> Flags:
    return (box[:, 0] <= x) & (x <= box[:, 1])


def _widened(box: Floats, x: Floats, tie_break: str, rng: np.random.Generator) -> Floats:
    """Move each face in turn toward the first point that it would meet."""
    for feature, values in enumerate(x.T):
        in_line = values[np.delete(_within(x, box), feature, axis=1).all(axis=1)]
        below = in_line[in_line < box[feature, 0]].max(initial=-np.inf)
        above = in_line[in_line > box[feature, 1]].min(initial=np.inf)
        box[feature] = boundary(box[feature], np.array([below, above]), tie_break, rng)
    return box


def _halving_search(x: Floats, gains: NDArray[Any]) -> Flags:
    """Return the points of the best box, by branch and bound on its faces along every axis but the first.

    A node gives each such face a range of positive points to pass through. None of its boxes gains more than the best
    run along the first axis that counts the positive points of its widest slab and the negative ones of its narrowest.
    Ties go to the lowest faces.
    """
    order = np.argsort(x[:, 0])
    x, gains = np.column_stack([x, np.zeros(len(x))])[order, : max(x.shape[1], 2)], gains[order]
    # Along each axis, place 2i + 1 is on the i-th positive level, and place 2i is just below it.
    places = np.array([cells(values, np.unique(values[gains > 0])) for values in x.T], dtype=np.int16)
    cuts = np.flatnonzero(np.diff(x[:, 0], prepend=-np.inf, append=np.inf))
    axes, negative = len(places) - 1, (gains < 0).astype(np.int16)
    depth = max(int(places[1:].max() - 1).bit_length() - 1, 1)
    best, faces, chosen = 1, [math.inf], np.zeros(len(x), dtype=bool)
    # Each entry has the halvings so far, its nodes' lowest (low, high) levels on each axis, and their bounds.
    stack = [(0, np.zeros((1, axes, 2), dtype=np.int16), np.array([math.inf]))]
    while stack:
        halvings, nodes, bounds = stack.pop()
        if bounds.max() < best:
            continue
        widths = 2**depth >> (halvings + axes - np.arange(axes)) // axes
        nodes = np.repeat(nodes[bounds >= best], 4, axis=0)
        nodes.reshape(-1, 4, axes, 2)[:, :, halvings % axes] += widths[halvings % axes] * QUARTERS
        nodes = nodes[(nodes[..., 0] <= nodes[..., 1]).all(axis=1) & (2 * nodes[..., 1] < places[1:].max(1)).all(1)]
        counted = np.ones((len(nodes), len(x)), dtype=bool)
        for (low, high), place, slack in zip(2 * nodes.transpose(1, 2, 0), places[1:], 2 * widths - 2, strict=True):
            shrunk = negative * int(slack)
            counted &= (low[:, None] < place - shrunk) & (place + shrunk - int(slack) <= high[:, None] + 1)
        sums = prefix_sums(counted * gains)[:, cuts]
        runs = sums - np.minimum.accumulate(sums, axis=1)
        bounds = runs.max(axis=1)
        ranked = np.argsort(bounds)[np.count_nonzero(bounds < best) :]
        if widths.max() > 1:
            step = max(4, BLOCK_CELLS // len(x))
            blocks = (ranked[max(end - step, 0) : end] for end in reversed(range(len(ranked), 0, -step)))
            stack += [(halvings + 1, nodes[block], bounds[block]) for block in blocks]
        elif len(ranked):
            loss, lowest, node = min((-int(bounds[node]), nodes[node].ravel().tolist(), node) for node in ranked)
            if (loss, lowest) < (-best, faces):
                best, faces, last = -loss, lowest, runs[node].argmax()
                first = sums[node, :last].argmin()
                chosen = counted[node] & np.isin(order, order[cuts[first] : cuts[last]])
    return chosen[np.argsort(order)]


def _integer_program(x: Floats, gains: NDArray[Any]) -> Flags:
    """An integer program on ranks, so without a big-M constant: bit (face, i) says that the face cuts off point i."""
    n, faces = len(x), 2 * x.shape[1]
    eye, positive = sparse.eye_array(n, format="csr"), gains > 0
    chains, limits = [], []
    for values in np.hstack([x, -x]).T:
        order = np.argsort(values, kind="stable")
        chains.append(eye[order[:-1]] - eye[order[1:]])
        limits.append(np.where(np.diff(values[order]) == 0, 0, 1))
    # The last n variables mark the points left out: a positive one if a face cuts it off, a negative one only then.
    matrix = sparse.block_array(
        [
            [sparse.block_diag(chains), None],
            [-sparse.block_diag([eye[positive]] * faces), sparse.vstack([eye[positive]] * faces)],
            [sparse.hstack([eye[~positive]] * faces), -eye[~positive]],
        ]
    )
    upper = np.concatenate([*limits, np.full(matrix.shape[0] - faces * (n - 1), np.inf)])
    cost, rules = np.concatenate([np.zeros(faces * n), gains]), (matrix, 0, upper)
    solution = scipy.optimize.milp(cost, constraints=rules, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0})
    if not solution.success:
        raise RunError(f"SciPy's solver found no best box ({solution.message}). Use fewer examples or features.")
    return np.asarray((solution.x[: faces * n].reshape(faces, n) < 0.5).all(axis=0))
