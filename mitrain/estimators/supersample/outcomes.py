"""Turns losses and predictions into outcomes that repeat, and counts the mask bits by pair and outcome.

Arrays of values have shape (K, n, 2, M) here.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from mitrain.estimate import Floats

Ints = NDArray[np.integer[Any]]
Bits = NDArray[np.bool_]


@dataclass(frozen=True)
class Outcomes:
    """What each run showed of each pair, in arrays of shape (K, n, M).

    Attributes:
        codes: Non-negative integers, equal within a pair for equal outcomes.
        hints: A guess at the bit from the outcome alone: +1 for bit 1, −1 for bit 0, and 0 for no guess.
        many_classes: Whether the outcomes are among three or more classes, whose rare ones no order ties to the rest.
    """

    codes: Ints
    hints: NDArray[np.int8]
    many_classes: bool = False


class OutcomeCounts:
    """A cell holds the runs in which one pair showed one outcome.

    Attributes:
        pair, size, agreeing, hinted: For each cell, its pair's flat index, its number of runs, those whose bit agrees
            with the hint (or is 1, where there is no hint), and whether there is a hint.
        bits, agrees, cell_of_run: (K, n, M), each run's bit, whether it agrees, and its cell.
    """

    def __init__(self, bits: Bits, outcomes: Outcomes) -> None:
        supersamples, pairs, masks = bits.shape
        codes = outcomes.codes if int(outcomes.codes.max()) < masks else ranks(outcomes.codes)
        width = int(codes.max()) + 1
        slots = codes + width * np.arange(supersamples * pairs).reshape(supersamples, pairs, 1)
        sizes = np.bincount(slots.ravel())
        occupied = np.flatnonzero(sizes)
        self.bits, self.agrees = bits, bits != (outcomes.hints < 0)
        self.cell_of_run = (np.cumsum(sizes > 0) - 1)[slots]
        self.pair, self.size = occupied // width, sizes[occupied]
        self.agreeing = np.bincount(self.cell_of_run[self.agrees], minlength=len(occupied))
        self.hinted = np.zeros(len(occupied), dtype=bool)
        self.hinted[self.cell_of_run[outcomes.hints != 0]] = True

    def by_pair(self, amounts: NDArray[Any]) -> Floats:
        """(K, n) sums of one amount per cell, divided by the number of masks."""
        supersamples, pairs, masks = self.bits.shape
        return np.asarray(np.bincount(self.pair, amounts, supersamples * pairs).reshape(supersamples, pairs) / masks)

    def plug_in(self) -> Floats:
        """(K, n) mutual information of each pair's table of counts."""
        masks = self.bits.shape[2]
        before = total_entropy(self.bits.sum(axis=2), masks) / masks
        return np.asarray(np.maximum(before - self.by_pair(total_entropy(self.agreeing, self.size)), 0.0))


def total_entropy(ones: Any, size: Any) -> Floats:
    """size × the entropy of a bit that is 1 with probability ones/size."""
    return np.asarray(xlogy(size, size) - xlogy(ones, ones) - xlogy(size - ones, size - ones), dtype=float)


def ranks(values: NDArray[Any]) -> NDArray[np.int32]:
    """Dense ranks along the last axis: 0 for the least value, 1 for the next, and so on."""
    above = values != values.min(axis=-1, keepdims=True)
    if np.array_equal(above, above & (values == values.max(axis=-1, keepdims=True))):
        return np.asarray(above, dtype=np.int32)
    order = values.argsort(axis=-1)
    ordered = np.take_along_axis(values, order, axis=-1)
    in_order = np.zeros(values.shape, dtype=np.int32)
    np.cumsum(ordered[..., 1:] != ordered[..., :-1], axis=-1, out=in_order[..., 1:])
    result = np.empty_like(in_order)
    np.put_along_axis(result, order, in_order, axis=-1)
    return result


_FEW_VALUES = 12


def by_column(values: NDArray[Any]) -> NDArray[Any]:
    """From the users' (K, M, n, 2) to (K, n, 2, M)."""
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1))


def is_continuous(values: NDArray[Any]) -> bool:
    """Whether there are many distinct values, and over a tenth of the runs show one that no other run shows."""
    if len(np.unique(values)) <= _FEW_VALUES:
        return False
    ordered = np.sort(values, axis=-1)
    new = np.ones((*values.shape[:-1], values.shape[-1] + 1), dtype=bool)
    new[..., 1:-1] = ordered[..., 1:] != ordered[..., :-1]
    return bool(np.mean(new[..., 1:] & new[..., :-1]) > 0.1)


def outcomes_of(losses: NDArray[Any]) -> Outcomes:
    """A pair's outcome is its two values. The hint is that the column which is lower than usual was trained on."""
    return Outcomes(_pair_codes(ranks(losses)), _lower_than_usual(losses))


def outcomes_of_classes(predictions: NDArray[Any], losses: NDArray[Any] | None) -> Outcomes:
    """Return the outcomes of class predictions. The hint is the column of lower loss, or else of its usual class."""
    classes = ranks(predictions)
    if classes.max() <= 1:
        hints = _lower_than_usual(predictions if losses is None else losses)
    else:
        worse = classes != _commonest(classes) if losses is None else losses
        hints = np.sign(np.subtract(worse[:, :, 0], worse[:, :, 1], dtype=float)).astype(np.int8)
    # The hint joins the outcome, so that a cell has one hint even if its losses differ by rounding error.
    return Outcomes(3 * _pair_codes(classes) + hints + 1, hints, bool(classes.max() > 1))


def predictions_determine_losses(predictions: NDArray[Any], losses: Floats) -> bool:
    """Return whether each example's prediction determines its loss across runs, up to single precision."""
    small = predictions.dtype.kind in "iu" and 0 <= predictions.min() <= predictions.max() < losses.shape[-1]
    codes, by_code = predictions if small else ranks(predictions), np.empty_like(losses)
    np.put_along_axis(by_code, codes, losses, axis=-1)
    return bool(np.allclose(np.take_along_axis(by_code, codes, axis=-1), losses, rtol=1e-6, atol=0))


def _pair_codes(codes: NDArray[np.int32]) -> NDArray[np.int64]:
    return codes[:, :, 0].astype(np.int64) * (int(codes.max()) + 1) + codes[:, :, 1]


def _lower_than_usual(values: NDArray[Any]) -> NDArray[np.int8]:
    difference = np.subtract(values[:, :, 0], values[:, :, 1], dtype=float)
    return np.asarray(np.sign(difference - _order_statistics(difference, np.array([0.5]))[0]), dtype=np.int8)


def _commonest(codes: NDArray[np.int32]) -> NDArray[np.intp]:
    columns, width = codes[..., 0].size, int(codes.max()) + 1
    slots = codes.reshape(columns, -1) + width * np.arange(columns)[:, None]
    counts = np.bincount(slots.ravel(), minlength=columns * width).reshape(*codes.shape[:-1], width)
    return np.asarray(counts.argmax(axis=-1, keepdims=True))


def levels_for(masks: int) -> int:
    """The levels per column that leave about three runs in each of a pair's cells."""
    return min(max(math.isqrt(masks // 3), 2), 8)


def binned(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Each value's bin among its column's quantiles. This can only lose information."""
    levels = levels_for(values.shape[-1])
    bins = np.zeros(values.shape, dtype=np.uint8)
    for edge in _order_statistics(values, np.arange(1, levels) / levels):
        # An edge at the greatest value would leave nothing above it.
        bins += (values > edge) | ((values == edge) & (edge == values.max(axis=-1, keepdims=True)))
    return bins


def rounded(losses: Floats) -> NDArray[np.uint8]:
    """Each loss moved at random to the next of its column's quantiles above or below, so that its mean stays the same.

    The rounded loss has the expected gap of the loss, so its information bounds that gap with nothing to add. The
    quantiles never look at the masks. Returns the level that each loss goes to.
    """
    grid = _order_statistics(losses, np.linspace(0, 1, levels_for(losses.shape[-1])))
    # The fixed seed makes a report reproducible; it is as independent of the masks as any other.
    chance = np.random.default_rng(0x5EED).random(losses.shape, dtype=np.float32)
    levels = np.zeros(losses.shape, dtype=np.uint8)
    for below, above in itertools.pairwise(grid):
        levels += (losses - below > chance * (above - below)) & (above > below)
    return levels


def _order_statistics(values: NDArray[Any], shares: Floats) -> Floats:
    """For each share, that quantile along the last axis, kept at length 1. A sort is faster than `np.quantile`."""
    chosen = np.sort(values, axis=-1)[..., np.rint(shares * (values.shape[-1] - 1)).astype(np.intp)]
    return np.moveaxis(chosen, -1, 0)[..., None].astype(float)
