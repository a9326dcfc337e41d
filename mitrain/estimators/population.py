"""Intervals that treat a table as one draw from a population. docs/intervals.md derives them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import Limits, missed_share, student_quantile

Part = Literal["train", "test", "gap"]


@dataclass(frozen=True)
class HeldOut:
    """One entry for each time that a run was scored on a row that it had not trained on.

    Attributes:
        change: The loss, less the row's mean loss in the runs that trained on it.
        drift: The same difference on the run's own training rows, on average.
        share: The share of its pool that a run trains on.
        n, size, runs: The rows in a training set and in the table, and the number of runs.
        repeated: The chance that two runs on one pool have the same losses throughout.
        coherence: The mean squared correlation of two runs' departures from the rows' mean losses.
        difference: Whether the losses are one learner's less another's.
    """

    row: NDArray[np.int64]
    run: NDArray[np.intp]
    loss: Floats
    change: Floats
    drift: Floats
    share: float
    n: int
    size: int
    runs: int
    repeated: float
    coherence: float
    difference: bool = False

    @classmethod
    def of(cls, member: NDArray[np.bool_], losses: Floats, rows: NDArray[np.int64]) -> HeldOut:
        """From (pools, runs, examples) memberships and losses, and the (pools, examples) rows of the table."""
        totals, counts = (np.bincount(rows.ravel(), x.sum(axis=1, where=member).ravel()) for x in (losses, member))
        usual = np.where(counts > 0, totals / np.maximum(counts, 1), totals.sum() / counts.sum())[rows]
        drift = (losses.sum(axis=2, where=member) - np.einsum("kmp,kp->km", member, usual)) / member.sum(axis=2)
        pool, run, place = np.nonzero(~member)
        loss, share = losses[pool, run, place], 1 - len(run) / member.size
        runs, repeats = member.shape[1], [Counter(hash(row.tobytes()) for row in own).values() for own in losses]
        repeated = sum(k * (k - 1) for own in repeats for k in own) / max(len(member) * runs * (runs - 1), 1)
        entries = rows[pool, place], pool * runs + run, loss, loss - usual[pool, place], drift[pool, run]
        sizes = int(member[0, 0].sum()), len(counts), len(member) * runs
        return cls(*entries, share, *sizes, repeated, _coherence(losses[0, :40, :10_000]))

    def only(self, entries: NDArray[np.intp]) -> HeldOut:
        arrays = {name: x[entries] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    @property
    def instability(self) -> float:
        """The share of the losses' variance that comes from what was trained on: 1 for a learner that memorizes."""
        changes = float(self.change.var())
        return changes and changes / max(float(self.loss.var()), changes)

    def interval(
        self, part: Part, value: float, limits: Limits | None, confidence: float, *, chosen: bool = True
    ) -> Estimate:
        """Return `value` with an interval for the population's expected loss or gap, for a loss within `limits`.

        Each row is both tested on and trained on. What it adds alone to the mean counts once in the pooled variance of
        the held-out losses (Bayle et al. 2020), but what two rows add through each other can count twice.
        Without `chosen`, it is left to the caller to add `choice_margin`.
        """
        values, moves = {
            "train": (self.loss - self.change, self.drift),
            "test": (self.loss, self.change),
            "gap": (self.change, self.change - self.drift),
        }[part]
        least, most = limits or (-math.inf, math.inf)
        ends = (least - most, most - least) if part == "gap" else (least, most)
        counts = np.unique(self.row, return_counts=True)[1]
        if len(counts) < 2 or math.isnan(value):
            return Estimate(value, *ends, "estimate")
        rows, pooled = counts.sum() ** 2 / (counts @ counts), float(values.var())
        quantile = student_quantile(len(counts) - 1, confidence)
        by_row, by_run = _margin(values, self.row, confidence), _margin(moves, self.run, confidence)
        # As far as all losses move together, the gap is one piece of luck, and as uncertain as it is large.
        luck = self.coherence * float(np.mean(self.change - self.drift)) ** 2
        if part == "gap":
            # The pairs cancel in the gap, except as far as a row's loss depends on its own membership.
            pairs = max(2 * math.sqrt(self.instability), 1)
            # A row's variance between runs averages out, unless it comes from that luck. Two learners' gaps may
            # cancel where their luck does not.
            lucky = max(pairs, 1.5) * pooled / rows if self.difference else min(luck, max(pairs, 1.15) * pooled / rows)
            margin = max(by_row * math.sqrt(pairs), by_run, quantile * math.sqrt(lucky))
        else:
            # What two models share cancels in their difference, which leaves the pairs a larger part. Runs differ in
            # a share of their rows, so they show at least that share of it.
            pairs = 1 + math.sqrt(min(self.instability / (1 - self.share if self.difference else 1), 1))
            variance = pairs * pooled / rows + min(luck, self.coherence * pooled / rows)
            margin = max(quantile * math.sqrt(variance), math.hypot(by_row, by_run))
        # The first Cornish–Fisher term, as in `mean_of`, for as many independent values as would give this margin.
        standard = (values - values.mean()) / (math.sqrt(pooled) or math.inf)
        skew = float(np.mean(standard**2 * standard))  # Numpy's general power is tens of times as slow.
        shift = skew * (2 + quantile**-2) / 6 * margin * (margin / math.sqrt(pooled)) if skew else 0.0
        below, above = margin - min(shift, 0), margin + max(shift, 0)
        if limits is not None:
            # Where most values are equal, their spread says little of a kind of row that the table lacks.
            alike = np.unique(values, return_counts=True)[1].max() / len(values)
            missed = alike * missed_share(len(counts), confidence)
            lowest = 0 if part == "gap" and not self.difference else ends[0]
            below, above = max(below, missed * (value - lowest)), max(above, missed * (ends[1] - value))
        if chosen and part != "train":
            above = math.hypot(above, self.choice_margin(confidence))
        return Estimate(value, value - below, value + above, "estimate").within(*ends)

    def choice_margin(self, confidence: float, smaller: HeldOut | None = None) -> float:
        """Return how much the gap and test loss may be understated, if luck settled a near tie alike in all runs.

        Runs that all make one choice look just like those of a learner that has none. Only runs on fewer rows, such
        as `smaller`, can tell the two apart.
        """
        smaller = smaller if smaller is not None and smaller.n < self.n else self
        quantile = student_quantile(self.size - 1, confidence)
        # The table gives one of two tied models a standard normal lead, which varies by this much between runs.
        spread = math.sqrt(smaller.size / smaller.n - 1)
        unanimous = 2 * ndtr(-spread * ndtri(smaller.runs / (smaller.runs + 1)))
        # With no choice, instability grows as 1/n − 1/size, or as the root of that where errors flip, but not past 1.
        growth = (self.size / smaller.n - 1) / (self.size / self.n - 1)
        growth = math.sqrt(growth) if np.isin(self.loss, (self.loss.min(), self.loss.max())).all() else growth
        excess = smaller.instability - growth * self.instability / (1 + (growth - 1) * self.instability)
        # Even a lucky table leaves this share of runs to the other model, and they cause the excess.
        dissent = ndtr(-quantile / max(spread, 1))
        shown = min(excess / (math.pi * dissent * (1 - dissent)), quantile**2)
        share = max(shown, 2 * (unanimous - (1 - confidence)), self.repeated * quantile**2)
        return math.sqrt(share * float(self.loss.var()) / self.size)

    def limited_by_rows(self, confidence: float) -> bool:
        """Whether more runs would hardly help: most rows were held out twice, and seeds add little."""
        noise, rows = _margin(self.change, self.run, confidence), _margin(self.loss, self.row, confidence)
        return len(self.row) > 1.5 * self.size and noise <= rows


def _coherence(losses: Floats) -> float:
    centred = losses - losses.mean(axis=0)
    squares = (centred @ centred.T / (np.sum(centred**2) or 1)) ** 2
    return float((squares.sum() - squares.trace()) / (1 - squares.trace()))


def _margin(values: Floats, clusters: NDArray[Any], confidence: float) -> float:
    """Half of Student's interval for the mean, where only values of different clusters are independent."""
    totals, count = np.bincount(clusters, values - values.mean()), int(np.count_nonzero(np.bincount(clusters)))
    freedom, error = max(count - 1, 1), np.linalg.norm(totals) / len(values)
    return float(student_quantile(freedom, confidence) * error * math.sqrt(count / freedom))


def error_of_terms(terms: Floats, rows: NDArray[np.int64]) -> float:
    """Return the standard error that a table adds to a mean of terms, each of which belongs to one row or one pair."""
    centred, owners = (terms - terms.mean()).ravel(), rows.reshape(terms.size, -1)
    by_row = np.bincount(owners.ravel(), centred.repeat(owners.shape[1]))
    # Both rows of a pair count its term's own square.
    return math.sqrt(max(by_row @ by_row - (owners.shape[1] - 1) * centred @ centred, 0)) / terms.size


def widened(found: Estimate, margin: float, below: float | None = None) -> Estimate:
    """Return the estimate with an independent error added, which reaches `margin` each way, or else `below` down."""
    down = math.hypot(found.value - found.low, margin if below is None else below)
    return replace(found, low=found.value - down, high=found.value + math.hypot(found.high - found.value, margin))
