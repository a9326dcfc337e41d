"""Transforms that prepare variables for the neighbour search, and leave their conditional information unchanged.

Subtracting any function of z from x changes no I(x; y | z). What stays and varies within a ball is read as noise if
it is in one variable, and as dependence if it is in both. No method can rule that out (Shah and Peters 2020), so as
much as can be fitted is subtracted, and the draws are then searched for more.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mitrain.estimate import Floats
from mitrain.estimators import columns
from mitrain.estimators.columns import Labels, normal_scores, residuals, within_cells
from mitrain.estimators.knn.variables import Variable, joint_cells

# Independent noise far below the gaps between values breaks ties, and adds no information.
JITTER = 1e-9
# On an atom of both variables the plane search is quick only if y's noise is much the larger.
JITTER_OF_Y_ATOMS = 1e-6
# That of an exponential law is 9. With heavier tails a few draws would set the scale of all.
MOST_RAW_KURTOSIS = 12
# With fewer distinct values than this share of the draws, ties would distort an entropy.
LEAST_RAW_DISTINCT = 0.9


@dataclass(frozen=True)
class Coordinates:
    """One variable, a row per draw.

    Attributes:
        numbers: Centred columns of about unit variance, without ties.
        cells: Its labels as one integer, if it has any.
        smooth: Whether the numbers have no atom.
        scored: Whether they are normal scores.
    """

    numbers: Floats
    cells: Labels | None
    smooth: bool
    scored: bool

    @property
    def points(self) -> Floats:
        """Where neighbours are sought: draws of different cells are `cell_gap` apart, or more."""
        if self.cells is None:
            return self.numbers
        place = cell_gap(len(self.cells)) * self.cells
        if not self.numbers.size:
            return (place + JITTER * np.random.default_rng(self.cells[:64]).random(len(place)))[:, None]
        return np.column_stack([place, self.numbers])


def cell_gap(size: int) -> float:
    """Over twice the range that a column of unit variance can have."""
    return 4 * math.sqrt(size)


def log_volume(y: Coordinates, *known: Coordinates) -> float:
    """½ ln det of the covariance that y's labels and a linear fit to other variables leave in its numbers."""
    return float(np.log(np.maximum(principal_variances(unexplained(y, *known)), 1e-30)).sum() / 2)


def principal_variances(centred: Floats) -> Floats:
    return np.asarray(np.linalg.eigvalsh(centred.T @ centred / len(centred)))


def unexplained(y: Coordinates, *known: Coordinates) -> Floats:
    """y's numbers, less their least-squares fit to its own labels and to other variables."""
    cells = joint_cells(y.cells, *(side.cells for side in known))
    return residuals(y.numbers, np.hstack([side.numbers for side in known]), cells)


# The coordinates of x, of each y and of the condition.
Placement = tuple[Coordinates, list[Coordinates], Coordinates]


def place(x: Variable, ys: Sequence[Variable], given: Variable, *, adapt: bool, whiten: bool) -> Placement:
    """Return the search coordinates: standardized values if normal or more nearly linear, otherwise normal scores."""

    def placed(*, scored: bool) -> Placement:
        # All columns or none: scores beside raw values would add their sampling error to a tight linear relation.
        rng = np.random.default_rng(0)
        first, condition = (_coordinates(side, rng, scored=scored, whiten=whiten) for side in (x, given))
        return first, [_coordinates(y, rng, scored=scored, whiten=whiten, is_y=True) for y in ys], condition

    sides = [x, *ys, given]
    lattice = any(np.any(y.smooth & (y.distinct < LEAST_RAW_DISTINCT * len(y))) for y in ys)
    # Scores open a gap around an atom, which keeps it out of the balls of the values beside it.
    ties = lattice or not all(side.smooth.all() for side in sides)
    if not adapt or (not ties and all(side.normal for side in sides)):
        return placed(scored=False)
    if ties or any(side.kurtosis > MOST_RAW_KURTOSIS for side in sides):
        return placed(scored=True)
    both = placed(scored=True), placed(scored=False)
    return both[np.argmin([np.mean([log_volume(y, first, z) for y in rest]) for first, rest, z in both])]


def _coordinates(
    side: Variable, rng: np.random.Generator, *, scored: bool, whiten: bool, is_y: bool = False
) -> Coordinates:
    size, smooth, tied = len(side), side.smooth, side.tied
    numbers = normal_scores(side.numbers) if scored else side.standard
    if scored and whiten and len(smooth) > 1:
        kept = columns.independent(numbers)  # Monotone copies are now equal.
        numbers, smooth, tied = numbers[:, kept], smooth[kept], tied[kept]
    if scored and is_y:
        for column in np.flatnonzero(smooth & tied):
            # Rounded values are ranked at random, which gives them a density. No two scores are within 1/size.
            order = columns.ascending(numbers[:, column] + rng.random(size) / size)
            numbers[order, column] = columns.normal_quantiles(size)
    if whiten and smooth.sum() > 1:
        # Mixing would smear an atom, which lies along the axes, into a slanted sheet that boxes resolve poorly.
        numbers[:, smooth] = columns.whitened(numbers[:, smooth])
    # Scores need noise too: every column has the same ones, so distances would tie.
    for column in np.flatnonzero(tied | scored):
        numbers[:, column] += (JITTER_OF_Y_ATOMS if is_y and not smooth[column] else JITTER) * rng.random(size)
    return Coordinates(numbers, side.cells, bool(smooth.all()), scored)


# The most waves in each column of the condition, the draws that each function needs, and the most functions.
WAVES = 32
DRAWS_PER_FUNCTION = 10
MOST_FUNCTIONS = 256
# Less variance than this is rounding error, or the ridge that keeps the fit stable: the column is a function of z.
LEAST_VARIANCE = 1e-14
PROBES = 4096
MOST_IN_A_BALL = 64
# Standard errors at which detail counts as seen.
CERTAIN = 3.5


def without_trend(sides: Sequence[Variable], given: Variable) -> list[Variable]:
    """Return `sides` with the condition regressed out of each atom-free column: label means and a smooth trend."""
    basis = _basis(given)
    return [_detrended(side, basis, given) if side.smooth.any() else side for side in sides]


def _detrended(side: Variable, basis: Floats, given: Variable) -> Variable:
    values = side.standard
    for column in np.flatnonzero(side.smooth):
        # The influence may add to the values as they are, or only once their skew is undone.
        versions = np.hstack([values[:, [column]], normal_scores(side.numbers[:, [column]])])
        left = [_less_fitted_trend(version, basis) for version in within_cells(versions, given.cells).T]
        spreads = [np.mean(each**2) for each in left]
        merged = side.tied[column] and side.distinct[column] == len(side)  # by one huge outlier
        best = 1 if merged else int(np.argmin(spreads))
        values[:, column] = left[best] if spreads[best] > LEAST_VARIANCE else 0
    return side.with_numbers(np.where(side.smooth, values, side.numbers))


def _basis(given: Variable) -> Floats:
    """Orthonormal functions of the condition's numbers within its cells, from the plainest to the most wavy."""
    if not given.numbers.size:
        return given.numbers
    room = max(min(len(given) // DRAWS_PER_FUNCTION, MOST_FUNCTIONS), min(given.numbers.shape[1], len(given) // 2))
    scores = normal_scores(given.numbers).T
    # Scores are a jagged function of the values, so they serve only under heavy tails.
    along = given.standard.T if given.kurtosis <= MOST_RAW_KURTOSIS else scores
    # Cosines are flat at 0 and π, and the trend need not be at the ends of its range.
    angles = np.pi * (0.1 + 0.8 * (along - along.min(axis=1, keepdims=True)) / np.ptp(along, axis=1, keepdims=True))
    waves = (np.cos(wave * column) for wave in range(1, WAVES + 1) for column in angles)
    products = (a * b for a, b in itertools.combinations_with_replacement(given.standard.T, 2))
    candidates = itertools.chain(given.standard.T, scores, itertools.islice(products, room // 4), waves)
    functions = np.array(list(itertools.islice(candidates, room))).T
    functions = within_cells(functions - functions.mean(axis=0), given.cells)
    gram = functions.T @ functions
    root = np.linalg.cholesky(gram + 1e-10 * np.diag(np.diag(gram) + 1))
    return np.asarray(scipy.linalg.solve_triangular(root, functions.T, lower=True).T)


def _less_fitted_trend(values: Floats, basis: Floats) -> Floats:
    """Return the residuals on the first k basis functions, with k chosen by Mallows's Cp at twice the usual penalty."""
    weights = values @ basis
    left = np.maximum(values @ values - np.cumsum(np.append(0, weights**2)), 0)
    noise = left[-1] / (len(values) - len(weights))
    count = int(np.argmin(left + 4 * noise * np.arange(len(left))))
    return values - basis[:, :count] @ weights[:count]


def sides_with_detail(x: Coordinates, ys: list[Coordinates], given: Coordinates, ball: int) -> int:
    """How many of x and y still vary with the condition at a finer scale than `ball` of its neighbours.

    Then a draw is more like its nearest neighbour in the condition, or in one column of it, than like a far one.
    """
    size = len(given.numbers)
    if not given.numbers.size:
        return 0
    probes = np.arange(0, size, size // PROBES + 1)
    ball = min(max(ball, 4), size - 1)
    # Among one draw in `step`, a ball holds that many times fewer, so even a large one is quick to search.
    points, step = given.points, math.ceil(ball / MOST_IN_A_BALL)
    near, far = (
        every * scipy.spatial.KDTree(points[::every]).query(points[probes], k=[rank], p=math.inf)[1][:, 0]
        for every, rank in ((1, 2), (step, ball // step + 1))
    )
    pairings = [(probes, near, far)]
    if given.numbers.shape[1] > 1:
        for order in np.argsort(given.numbers, axis=0).T:
            pairings.append((order[probes], order[probes - 1], order[probes - size // 20 - 2]))

    def shows_detail(points: Floats) -> bool:
        scores = normal_scores(points)
        values = columns.standardized(np.hstack([scores, np.abs(scores - 0.01)]))
        gains = (values[own] * (values[near] - values[far]) for own, near, far in pairings)
        return any(np.any(gain.sum(axis=0) > CERTAIN * np.sqrt(np.sum(gain**2, axis=0))) for gain in gains)

    return shows_detail(x.points) + shows_detail(ys[0].points)
