"""e-CMI, f-CMI and the total CMI, from the arrays of a supersample's runs."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import digamma

from mitrain.arguments import check_confidence
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import missed_share
from mitrain.estimators.supersample import pooled
from mitrain.estimators.supersample.corrected import LN2
from mitrain.estimators.supersample.information import (
    FEWEST_MASKS,
    Method,
    at_least,
    exact_information,
    sampled_information,
)
from mitrain.estimators.supersample.outcomes import (
    Bits,
    Outcomes,
    binned,
    by_column,
    is_continuous,
    outcomes_of,
    outcomes_of_classes,
    ranks,
)
from mitrain.estimators.supersample.terms import Terms
from mitrain.notices import Notice


def evaluated_cmi(
    masks: ArrayLike,
    losses: ArrayLike,
    *,
    method: Method = "corrected",
    deterministic: bool = False,
    confidence: float = 0.95,
) -> Estimate:
    """e-CMI: the mean over pairs of the information between a pair's two losses and its mask bit, in nats.

    Args:
        masks: (K, M, n) independent fair bits, for K supersamples of n pairs, each trained under M masks.
        losses: (K, M, n, 2). A column is the same example under every mask, and `losses[k, m, i, masks[k, m, i]]` is
            the training loss. Continuous losses are binned, and the result is then of kind `lower`.
        method: `plug-in` gives the uncorrected counts of the published protocol, of kind `upper`.
        deterministic: States that the losses depend on the mask alone. All 2^n masks then give an `exact` result.

    Returns:
        An estimate with `per_example` of shape (K, n). With K = 1 its interval is conditional on that supersample.
    """
    bits = _read(masks, method, deterministic, confidence)
    columns = _read_pairs("losses", losses, bits)
    pooled.check_column_order(bits, columns)
    exact = deterministic and pooled.are_all_masks(bits)
    if not exact and is_continuous(columns):
        return of_bins(information(bits, outcomes_of(binned(columns)), method, exact, confidence), "losses")
    return loss_information(bits, columns, outcomes_of(columns), method, exact, confidence)


def functional_cmi(
    masks: ArrayLike,
    predictions: ArrayLike,
    *,
    method: Method = "corrected",
    deterministic: bool = False,
    confidence: float = 0.95,
) -> Estimate:
    """f-CMI: the mean over pairs of the information between a pair's two predictions and its mask bit, in nats.

    `predictions` is (K, M, n, 2): classes, as integers or names, or real numbers. Continuous predictions are binned,
    and the result is then of kind `lower`. The rest is as in `evaluated_cmi`.
    """
    bits = _read(masks, method, deterministic, confidence)
    columns = _read_pairs("predictions", predictions, bits, labels=True)
    exact = deterministic and pooled.are_all_masks(bits)
    outcomes, lossy = prediction_outcomes(columns, exact=exact)
    estimate = information(bits, outcomes, method, exact, confidence)
    return of_bins(estimate, "predictions") if lossy else estimate


def _read(masks: ArrayLike, method: str, deterministic: bool, confidence: float) -> Bits:
    """Check the options, and return (K, n, M) bits from the users' (K, M, n) masks."""
    pooled.check_method(method)
    check_confidence(confidence)
    if not isinstance(deterministic, bool):
        raise InputError(f"deterministic is {deterministic!r}, but it must be True or False.")
    array = _array("masks", masks)
    if array.ndim != 3 or array.size == 0:
        raise InputError(
            f"masks has shape {array.shape}, but it must be (supersamples, masks, pairs), none of them 0. For a single "
            "supersample, pass masks[None]."
        )
    if array.dtype.kind not in "biuf" or not np.all((array == 0) | (array == 1)):
        raise InputError(
            "masks holds values other than 0 and 1. Each entry is the column, 0 or 1, that was trained on."
        )
    bits = np.ascontiguousarray(array.transpose(0, 2, 1), dtype=bool)
    if bits.shape[2] < FEWEST_MASKS and not pooled.are_all_masks(bits):
        raise InputError(
            f"There are {bits.shape[2]} masks per supersample, but at least {FEWEST_MASKS} are needed to compare runs, "
            "and 30 are usual. The shape is (supersamples, masks, pairs)."
        )
    return bits


def _read_pairs(name: str, values: ArrayLike, bits: Bits, *, labels: bool = False) -> NDArray[Any]:
    """(K, n, 2, M) finite numbers from the users' (K, M, n, 2). With `labels`, names of classes become numbers."""
    array = _array(name, values)
    supersamples, pairs, masks = bits.shape
    if array.shape != (supersamples, masks, pairs, 2):
        advice = " For class probabilities, pass the predicted class." if labels and array.ndim == 5 else ""
        raise InputError(
            f"{name} has shape {array.shape}, but these masks need {(supersamples, masks, pairs, 2)}: one value for "
            f"each member of each pair in each run.{advice}"
        )
    if array.dtype.kind not in "biuf":
        if labels and (array.dtype.kind in "US" or all(isinstance(value, str) for value in array.flat)):
            return by_column(np.unique(array, return_inverse=True)[1].reshape(array.shape))
        try:
            array = np.array(array.tolist(), dtype=float)
        except (TypeError, ValueError):
            allowed = "real numbers, or class names with none missing" if labels else "real numbers"
            raise InputError(f"{name} has type {array.dtype}, but it must hold {allowed}.") from None
    if not (finite := np.isfinite(array)).all():
        where = tuple(int(index) for index in np.unravel_index(finite.argmin(), array.shape))
        raise InputError(
            f"{name}{list(where)} is {array[where]}, but every value must be finite. Mend that run: leaving it "
            "out would change the algorithm that is measured."
        )
    return by_column(array.view(np.uint8) if array.dtype == bool else array)


def _array(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{name} is ragged. Every supersample needs the same numbers of masks and of pairs.") from None


def loss_information(
    bits: Bits, losses: NDArray[Any], outcomes: Outcomes, method: Method, exact: bool, confidence: float
) -> Estimate:
    """e-CMI of (K, n, 2, M) losses, kept above ld-MI so that no bound from it falls below the measured gap."""
    estimate = information(bits, outcomes, method, exact, confidence)
    if exact or method == "plug-in":
        return estimate
    train, test = pooled.train_and_test(bits, losses)
    test -= train
    floor = pooled.loss_difference_information(test, confidence=confidence)
    # To add no false detections, use the floor's lower limit only if √value exceeds 1.5 times its margin of error.
    return at_least(estimate, floor if floor.low > floor.value / 9 else replace(floor, low=0.0))


def prediction_outcomes(
    predictions: NDArray[Any], *, exact: bool, losses: NDArray[Any] | None = None
) -> tuple[Outcomes, bool]:
    """The outcomes of (K, n, 2, M) predictions, and whether they had to be binned. Whole numbers are classes."""
    whole = predictions.dtype.kind != "f" or bool((predictions == predictions.round()).all())
    if exact or whole or not is_continuous(predictions):
        return outcomes_of_classes(predictions, losses), False
    return outcomes_of(binned(predictions)), True


def information(bits: Bits, outcomes: Outcomes, method: Method, exact: bool, confidence: float) -> Estimate:
    if exact:
        estimate = exact_information(bits, outcomes, confidence=confidence)
    elif pooled.are_all_masks(bits):
        # The correction is for masks drawn at random. With each mask once, the counts can err only upward.
        counted = exact_information(bits, outcomes, confidence=confidence)
        estimate = replace(counted, low=0.0, high=LN2, kind="upper", method="plug-in over all masks")
        if bits.shape[2] >= FEWEST_MASKS:
            sampled = sampled_information(bits, outcomes, method="plug-in", confidence=confidence)
            estimate = replace(estimate, low=sampled.low, high=max(sampled.high, counted.high))
    else:
        estimate = sampled_information(bits, outcomes, method=method, confidence=confidence)
    if len(bits) > 1:
        return estimate
    return replace(estimate, method=f"{estimate.method}, conditional on the one supersample")


def of_bins(estimate: Estimate, name: str) -> Estimate:
    warning = Notice("binned", name=name)
    method = f"binned, {estimate.method}"
    return replace(estimate, high=LN2, kind="lower", warnings=(warning, *estimate.warnings), method=method)


def enumerated_cmi(keys: NDArray[Any], *, confidence: float) -> Estimate:
    """Return the total CMI of a deterministic learner, from its (K, 2^n) output keys under all masks."""
    entropies = np.array([[-np.log(_repeats(row) / len(row)).mean()] for row in keys]) + 0.0
    estimate = Terms(entropies, None).estimate(confidence)
    return replace(estimate, low=max(estimate.low, 0.0), method="entropy over all masks")


def sampled_cmi(
    keys: NDArray[Any], *, n: int, deterministic: bool, confidence: float, log_outputs: float = math.inf
) -> Estimate:
    """The total CMI from (K, M) keys under random masks: `upper`, or `lower` if most outputs are seen only once.

    The upper estimate is the length of a code. It names an output that other runs showed by its frequency among them,
    and any other by the whole mask, at n ln 2. Nothing cheaper is safe, since a rare output may spell out the sample.
    `log_outputs` lowers that price where the logarithm of the number of possible outputs is known to be less.
    """
    supersamples, masks = keys.shape
    cap = min(n * math.log(2), log_outputs)
    repeats = _repeats(keys)
    new = repeats == 1
    # The entropy estimate of Zhang (2012). Its bias is downward, and negligible when few outputs are seen only once.
    seen = Terms.of_mean(digamma(masks) - digamma(repeats[:, None, :])).estimate(confidence)
    low = min(max(seen.low, 0.0), cap) if deterministic else 0.0
    if new.mean() > 0.5:
        warning = Notice("outputs_rarely_repeat", share=new.mean(), masks=masks)
        value = min(seen.value, cap) if deterministic else 0.0
        return Estimate(value, low, cap, "lower", (warning,), method="entropy of the outputs seen")

    escape = (new.sum() + 1) / (new.size + 2)
    lengths = np.where(new, cap - math.log(escape), -np.log((1 - escape) * np.maximum(repeats - 1, 1) / (masks - 1)))
    code = Terms.of_mean(lengths[:, None, :]).estimate(confidence)
    missed = missed_share(supersamples * masks, confidence) * cap
    value = min(max(code.value, seen.value), cap)
    return Estimate(value, min(low, value), min(max(code.high, value) + missed, cap), "upper", method="code length")


def _repeats(keys: NDArray[Any]) -> Floats:
    """For each run, how many runs of its supersample gave its output."""
    codes = np.atleast_2d(ranks(keys))
    return np.array([np.bincount(row)[row] for row in codes], dtype=float).reshape(keys.shape)
