"""Follows pairs of an example and its ghost through a noisy run, whose likelihood is known under either.

Everything else is taken as given: the other examples, the start, and the batches but for a pair's own Poisson draws.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, log_expit

from mitrain.estimate import Floats
from mitrain.learners.batches import NO_ROW
from mitrain.learners.descent import PathSummary, Plan, Seeds, path_records
from mitrain.notices import Notice
from mitrain.subsampling import sampled_divergence, sampled_log_ratio

Rows = NDArray[np.int64]

# The entries of the per-example gradients that are held at once.
ENTRIES_AT_ONCE = 2**22
# Squared shifts at which a Poisson step's divergence is tabulated. Beyond either end it is proportional to them.
_LOG_SQUARES = np.linspace(math.log(1e-6), math.log(1e6), 700)

NOT_A_MEAN = Notice("gradient_not_a_mean")


class Products(NamedTuple):
    """Inner products of an example's gradient g, its ghost's g', the batch gradient m and the standard normal noise ε.

    Each is shaped (runs, rows): g·g, g'·g', g·g', g·m, g·ε and g'·ε.
    """

    own: Any
    ghost: Any
    cross: Any
    own_mean: Any
    own_noise: Any
    ghost_noise: Any

    @classmethod
    def of(cls, own: Any, ghost: Any, mean: Any, noise: Any, dot: Callable[[Any, Any], Any] = np.vecdot) -> Products:
        """From gradients shaped (runs, rows, d), and m and ε shaped (runs, d)."""
        along = ((x @ y[:, :, None])[..., 0] for x, y in ((own, mean), (own, noise), (ghost, noise)))
        return cls(dot(own, own), dot(ghost, ghost), dot(own, ghost), *along)

    def clipped(self, clip: float, *, scale: float) -> Products:
        """Return the inner products after g and g' are multiplied by `scale` and clipped to the norm `clip`."""
        a, b = (scale * clip / np.maximum(scale * np.sqrt(squares), clip) for squares in (self.own, self.ghost))
        return Products(*(x * factor for x, factor in zip(self, (a * a, b * b, a * b, a, a, b), strict=True)))


class UntrackableError(Exception):
    """Says why a run cannot be followed. Its training goes on."""


class PathTracker(ABC):
    """Accumulates the path bounds' sums for a stack of runs, from about `pairs_per_step` example-ghost pairs a step.

    Attributes:
        tolerance: How far rounding may put a batch's gradient from the mean of its examples', as a share of their size.
    """

    tolerance: float

    def __init__(self, plan: Plan, seeds: Sequence[Seeds], pairs_per_step: int, entries_per_row: int) -> None:
        self.plan, self.separable = plan, False
        self.obstacle: Notice | None = None
        self.rows_at_once = max(1, ENTRIES_AT_ONCE // (2 * len(seeds) * entries_per_row))
        # A Poisson step could have used any pair. Another step concerns only those in its batch.
        count = min(plan.n, pairs_per_step if plan.poisson else math.ceil(pairs_per_step * plan.n / plan.batch_size))
        self.followed = np.stack([np.random.default_rng([s.order, 2]).permutation(plan.n)[:count] for s in seeds])
        self.runs = np.arange(len(seeds))[:, None]
        # Other rows, and NO_ROW as the last, are counted in a spare slot.
        self.slots = np.full((len(seeds), plan.n + 1), count)
        self.slots[self.runs, self.followed] = np.arange(count)
        self.log_odds = np.zeros((len(seeds), count))
        self.incoherence, self.gradient_norm, self.test, self.exact = np.zeros((4, len(seeds)))
        self.checked = {0, len(plan.step_sizes) // 2, *(stop - 1 for stop in plan.stops)}

    @abstractmethod
    def products(self, rows: Rows, mean: Any, noise: Any) -> Products:
        """Return the `Products` of these rows and their ghosts at the current weights, clipped, as numpy arrays."""

    def step(self, step: int, rows: Rows, mean: Any, noise: Any) -> None:
        """Call before the weights move, with the batch, its gradient and the standard normals about to be added."""
        lr, std = self.plan.step_sizes[step], self.plan.noise_stds[step]
        if self.obstacle:
            return
        size = self.plan.batch_size if self.plan.poisson else rows.shape[1]
        try:
            if step in self.checked:
                self._check(rows, size, mean, noise)
            if lr > 0 and std > 0:
                self._advance(rows, size, lr / size / std, mean, noise)
        except UntrackableError as error:
            self.obstacle, self.separable = error.args[0], False
        except Exception as error:  # The user's code need only work on the batches that it is trained on.
            self.obstacle, self.separable = Notice("gradients_failed", error=repr(error)[:200]), False

    def records(self, run: int) -> dict[str, ArrayLike]:
        pairs = self.followed.shape[1]
        sums = self.incoherence, self.gradient_norm, self.exact if self.plan.poisson else self.test, self.exact
        means = np.maximum(sums, 0)[:, run] / pairs
        return path_records(PathSummary._make([pairs, *means, self.separable]), self.obstacle)

    def _products(self, rows: Rows, mean: Any, noise: Any) -> Products:
        starts = range(0, rows.shape[1], self.rows_at_once)
        blocks = [self.products(rows[:, start : start + self.rows_at_once], mean, noise) for start in starts]
        return Products(*np.concatenate(blocks, axis=2, dtype=float))

    def _check(self, rows: Rows, size: int, mean: Any, noise: Any) -> None:
        """Raise unless the examples' gradients average to the batch's, when projected on the noise."""
        found, shares = self._products(np.maximum(rows, 0), mean, noise), (rows != NO_ROW) / size
        mismatch = np.abs((shares * found.own_noise).sum(axis=1) - _dots(mean, noise))
        if np.any(mismatch > self.tolerance * np.sqrt((shares * found.own).sum(axis=1))):
            raise UntrackableError(NOT_A_MEAN)
        self.separable = True

    def _advance(self, rows: Rows, size: int, gain: float, mean: Any, noise: Any) -> None:
        """Add one step to the sums and log odds. A gradient g moves the weights by −gain × g noise deviations."""
        slots, uses = self._concerned(rows)
        if not slots.size:
            return
        found = self._products(self.followed[self.runs, slots], mean, noise)
        odds = self.log_odds[self.runs, slots]
        if self.plan.poisson:
            rate, squares = size / self.plan.n, gain**2 * found.own
            # Less the other rows' part, the step is ε − uses × gain × g: a Gaussian mixture under example or ghost.
            own = (uses - 0.5) * squares - gain * found.own_noise
            ghost = gain**2 * (uses * found.cross - found.ghost / 2) - gain * found.ghost_noise
            evidence = sampled_log_ratio(own, rate) - sampled_log_ratio(ghost, rate)
            alone = astray = squares * np.interp(np.log(squares + 1e-300), _LOG_SQUARES, _divergence_per_square(rate))
        else:
            reach, others = gain * uses, size - uses
            apart = reach**2 / 2 * np.maximum(found.own + found.ghost - 2 * found.cross, 0)
            evidence = apart + reach * (found.ghost_noise - found.own_noise)
            # Under the exact posterior (u − π)² has the mean π(1 − π), which varies less.
            self.test += (apart * expit(odds) * expit(-odds)).sum(axis=1)
            alone = reach**2 / 2 * found.own
            # g less the mean of the others is size/others times g less the mean of all.
            spread = np.maximum(found.own - 2 * found.own_mean + _dots(mean, mean)[:, None], 0)
            astray = np.where(others > 0, (reach * size / np.maximum(others, 1)) ** 2 / 2 * spread, alone)
        self.incoherence += astray.sum(axis=1)
        self.gradient_norm += alone.sum(axis=1)
        self.log_odds[self.runs, slots] = after = odds + evidence
        for new, old in ((after, odds), (-after, -odds)):
            self.exact += (expit(new) * (log_expit(new) - log_expit(old))).sum(axis=1)

    def _concerned(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return each run's slots of the pairs that the step affects, and their use counts. Unused pairs pad rows."""
        runs, count = self.followed.shape
        flat = self.slots[self.runs, rows] + (count + 1) * self.runs
        uses = np.bincount(flat.ravel(), minlength=runs * (count + 1)).reshape(runs, -1)[:, :count]
        width = count if self.plan.poisson else np.count_nonzero(uses, axis=1).max()
        slots = np.argsort(uses == 0, axis=1, kind="stable")[:, :width]
        return slots, uses[self.runs, slots]


def _dots(first: Any, second: Any) -> Floats:
    """Each run's inner product, of arrays or of tensors on any device."""
    return np.array((first * second).sum(1).tolist())


@cache
def _divergence_per_square(rate: float) -> Floats:
    """Tabulate divergence / shift², which rises to rate/2. Entries are one node ahead, so interpolation errs high."""
    ratios = sampled_divergence(np.exp(_LOG_SQUARES / 2), rate) / np.exp(_LOG_SQUARES)
    return np.append(ratios[1:], rate / 2)
