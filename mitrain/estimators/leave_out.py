"""Information from runs that each hold out some of the same examples.

`member` and `losses` are (R, N). With `rounds` above 0 the runs fall into that many equal, independent stretches.
"""

import math

import numpy as np
from numpy.typing import NDArray

from mitrain.estimate import Floats
from mitrain.estimators.intervals import binary_kl

Member = NDArray[np.bool_]


def safe_share(rounds: int) -> float:
    """Return the fraction of the jackknife bias correction that never over-corrects, for any two error rates.

    The constants are minima over a grid of rates, for 4 or more and 10 or more rounds. The tests check them.
    """
    return 0.83 if rounds >= 10 else 0.7


def information_terms(
    member: Member, losses: Floats, rounds: int, *, share: float, ends: tuple[float | Floats, float | Floats]
) -> tuple[Floats, Floats]:
    """Return each example's information between membership and its loss, rounded without bias to one of `ends`.

    It is NaN for an example that was not seen both in and out. Also return independent estimates of the mean.
    The information is convex in an example's two mean losses, so taken directly it is too large. The jackknife over
    rounds removes most of that bias.
    """

    def information(tally: Floats) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            width = np.where(np.greater(ends[1], ends[0]), np.subtract(ends[1], ends[0]), 1.0)
            inside, outside = ((tally[:2] / tally[2:] - ends[0]) / width).clip(0, 1)
        mixed = share * inside + (1 - share) * outside
        return np.maximum(share * binary_kl(inside, mixed) + (1 - share) * binary_kl(outside, mixed), 0.0)

    total = _tally(member, losses)
    direct = information(total)
    if not rounds:
        # Later runs hold out the same examples again, and their terms would add nothing independent.
        by_run = np.array([_mean(direct[~kept]) for kept in member[: max(2, round(1 / (1 - share)))]])
        return direct, by_run - by_run.mean() + _mean(direct)
    values, replicates = np.zeros(len(direct)), []
    for part in zip(np.array_split(member, rounds), np.array_split(losses, rounds), strict=True):
        without = information(total - _tally(*part))
        pseudo = direct + safe_share(rounds) * (rounds - 1) * (direct - np.where(np.isnan(without), direct, without))
        values += pseudo / rounds
        replicates.append(_mean(pseudo))
    return values, np.array(replicates)


def most_information(share: float) -> float:
    """The entropy of a membership."""
    return -share * math.log(share) - (1 - share) * math.log(1 - share)


def _tally(member: Member, losses: Floats) -> Floats:
    """For each example: its total loss when in and when out, then the number of runs of either kind."""
    count = np.count_nonzero(member, axis=0)
    return np.array([losses.sum(axis=0, where=member), losses.sum(axis=0, where=~member), count, len(member) - count])


def _mean(values: Floats) -> float:
    seen = values[~np.isnan(values)]
    return float(seen.mean()) if seen.size else math.nan
