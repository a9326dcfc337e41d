"""Means over the pairs, with their intervals: of the information I_i about a mask bit, and of √(2 I_i)."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.special import pdtrik

from mitrain.estimate import Estimate, Floats, Kind
from mitrain.estimators.intervals import missed_information, missed_pairs
from mitrain.estimators.supersample.corrected import LN2, Corrected
from mitrain.estimators.supersample.outcomes import Bits, OutcomeCounts, Outcomes
from mitrain.estimators.supersample.terms import Terms
from mitrain.notices import Notice

Method = Literal["corrected", "plug-in"]
FEWEST_MASKS = 4
# Hidden information, in nats, past which the number can no longer be called an estimate.
_MOST_BLIND = 0.05


def exact_information(bits: Bits, outcomes: Outcomes, *, confidence: float) -> Estimate:
    """Return the information of a deterministic learner run under all 2^n masks, where the plug-in value is exact."""
    values = OutcomeCounts(bits, outcomes).plug_in()
    mean = Terms(values, None).estimate(confidence)
    high = max(mean.high, LN2 * missed_pairs(values.shape, confidence))
    return within_range(replace(mean, high=high, per_example=values, method="all masks"))


def sampled_information(bits: Bits, outcomes: Outcomes, *, method: Method, confidence: float) -> Estimate:
    """Estimate the mean information between a pair's outcome and its mask bit, from independent uniform masks."""
    cells = OutcomeCounts(bits, outcomes)
    fit = Corrected(cells)
    values, blind = fit.terms.values, float(fit.blind.mean())
    value = float(values.mean())
    below, above = map(math.hypot, fit.terms.margins(confidence), (fit.below.mean(), fit.above.mean()))
    stuck, warnings = stuck_pairs(bits)
    warnings += _not_coin_flips(bits)
    # A value far below zero is noise, and no evidence that the interval should close.
    centre, low = max(value, -above / 2), value - below
    missed = missed_information(bits.size, confidence)
    high = centre + above + missed / 2 + blind
    high = max(high, missed, LN2 * missed_pairs(values.shape, confidence)) + stuck * LN2

    kind: Kind = "estimate"
    values = values + fit.shrinkage
    # Two-valued losses have four outcomes, so none is of a kind that cannot repeat: it is only rare.
    if blind > (_MOST_BLIND if np.bincount(cells.pair).max() <= 4 else min(above, _MOST_BLIND)):
        kind, values = "upper", fit.terms.values + fit.blind
        warnings += (Notice("outcomes_seen_once", share=fit.seen_once),)
    elif fit.seen_once > 0.5 or (outcomes.many_classes and fit.presumed > above):
        reach = min(high + fit.presumed - blind, LN2)
        high = max(high, reach) if outcomes.many_classes else high
        warnings += (Notice("outcomes_extrapolated", share=fit.seen_once, reach=reach),)
    if method == "plug-in":
        kind, values = "upper", cells.plug_in()
        high = max(high, float(values.mean()) + above)
    name = "plug-in" if method == "plug-in" else "bias-corrected"
    return within_range(Estimate(float(values.mean()), low, high, kind, warnings, values, name))


def within_range(estimate: Estimate) -> Estimate:
    """Moved into [0, ln 2], where the truth lies."""
    low, value, high = np.clip([estimate.low, estimate.value, estimate.high], 0.0, LN2)
    return _moved(estimate, value, min(low, value), max(high, value))


def at_least(estimate: Estimate, floor: Estimate) -> Estimate:
    """Return `estimate` with its value and interval raised to those of `floor`, whose true value is no greater."""
    value = max(estimate.value, floor.value)
    return _moved(estimate, value, max(estimate.low, floor.low), max(estimate.high, floor.high))


def _moved(estimate: Estimate, value: float, low: float, high: float) -> Estimate:
    terms: Floats | None = estimate.per_example
    shifted = terms if terms is None or abs(value - estimate.value) < 1e-12 else terms + (value - estimate.value)
    return replace(estimate, value=value, low=low, high=high, per_example=shifted)


def stuck_pairs(bits: Bits) -> tuple[float, tuple[Notice, ...]]:
    """The share of pairs whose bit never changed, with a warning. The correction covers as many as chance gives."""
    pairs, masks = bits[..., 0].size, bits.shape[2]
    stuck, expected = int(np.sum(bits.all(axis=2) | ~bits.any(axis=2))), pairs * 2.0 ** (1 - masks)
    if not stuck or (expected > 1e-3 and stuck <= pdtrik(0.999, expected) + 1):
        return 0.0, ()
    return stuck / pairs, (Notice("stuck_mask_bits", stuck=stuck, pairs=pairs, masks=masks),)


def _not_coin_flips(bits: Bits) -> tuple[Notice, ...]:
    """Warnings of masks that independent fair bits would hardly ever give."""
    _, pairs, masks = bits.shape
    ones = bits.sum(axis=2)
    ones = ones[(ones > 0) & (ones < masks)]
    if abs(2 * int(ones.sum()) - ones.size * masks) > 6 * math.sqrt(ones.size * masks):
        return (Notice("unfair_masks", share=ones.mean() / masks),)
    if pairs > 2 * math.log2(bits[:, 0].size) + 20:
        packed = np.packbits(bits, axis=1).transpose(0, 2, 1)
        if repeated := sum(masks - len({mask.tobytes() for mask in supersample}) for supersample in packed):
            return (Notice("repeated_masks", count=repeated),)
    return ()


# Plug-in information, in nats, that parts the pairs into quiet, faint, clear and memorized ones.
_EDGES = (1e-9, 0.1, 0.35)
_GREATEST = math.sqrt(2 * LN2)
# On [0, ln 2], √(2I) lies above its chord, which has this slope.
_CHORD = math.sqrt(2 / LN2)


def roots_of_counts(information: Estimate, *, confidence: float) -> Estimate:
    """Return the mean of √(2 I_i) over exact per-pair terms, or over plug-in terms as in the published protocol.

    A pair that never showed its rare outcome counts as 0 there, so only the root of the mean limits the truth.
    """
    terms = information.per_example
    assert terms is not None
    roots = Terms(np.sqrt(2 * np.maximum(terms, 0.0)), None).estimate(confidence)
    if information.kind == "exact":
        return replace(roots, high=max(roots.high, _GREATEST * missed_pairs(terms.shape, confidence)))
    return replace(roots, low=_CHORD * information.low, high=math.sqrt(2 * information.high), kind="upper")


def mean_of_roots(bits: Bits, outcomes: Outcomes, information: Estimate, *, confidence: float) -> Estimate:
    """An `upper` estimate, given the mean `information` of the same runs.

    Roots of noisy terms come out too low. But √(2I) ≤ I/r + r/2 for every r, which is linear in I. Each half of the
    runs sorts the pairs into groups for the other half, and each group takes the r that suits its mean.
    """
    low, value, high = _CHORD * information.low, math.sqrt(2 * information.value), math.sqrt(2 * information.high)
    half = bits.shape[2] // 2
    if half >= FEWEST_MASKS:
        parts = (np.split(array, [half], axis=2) for array in (bits, outcomes.codes, outcomes.hints))
        halves = [OutcomeCounts(part, Outcomes(codes, hints)) for part, codes, hints in zip(*parts, strict=True)]
        tangents = (_tangents(own, other, confidence) for own, other in (halves, halves[::-1]))
        values, effects, excess, doubts = zip(*tangents, strict=True)
        terms, doubt = Terms(np.mean(values, axis=0), np.concatenate(effects, axis=2), sum(excess) / 4), sum(doubts) / 2
        mean = float(terms.values.mean())
        end = mean + math.hypot(terms.margins(confidence)[1], doubt)
        end = max(end, _GREATEST * missed_pairs(terms.values.shape, confidence)) + _GREATEST * stuck_pairs(bits)[0]
        value, high = min(value, mean), min(high, end)
    return Estimate(max(value, low), low, max(high, value, low), "upper", method="mean of roots")


def _tangents(cells: OutcomeCounts, other: OutcomeCounts, confidence: float) -> tuple[Floats, Floats, Floats, float]:
    """The fields of the `Terms` I/r + r/2 of one half, and how far the corrections may move their mean."""
    fit = Corrected(cells)
    assert fit.terms.effects is not None
    masks = cells.bits.shape[2]
    values = fit.terms.values + fit.blind
    groups = np.digitize(other.plug_in(), _EDGES)
    roots: Floats = np.empty(values.shape)
    for group in np.unique(groups):
        members = values[groups == group]
        noise = members.std() / math.sqrt(members.size) + missed_information(members.size * masks, confidence)
        roots[groups == group] = math.sqrt(2 * min(max(members.mean(), 0.0) + noise, LN2))
    effects, excess = fit.terms.effects / roots[..., None], fit.terms.excess / roots**2
    return values / roots + roots / 2, effects, excess, float(np.mean(fit.above / roots))
