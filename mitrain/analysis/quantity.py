"""Quantities that users define, and their intervals. docs/how-to/quantity.md derives the intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.analysis.applying import left_out
from mitrain.analysis.population import held_out
from mitrain.catalog import theorem
from mitrain.data.adapters import check_call
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import mean_of, student_quantile
from mitrain.estimators.population import widened
from mitrain.findings import Findings
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

# The most groups that runs, or examples, are split into. Each costs one call of `measure`.
_GROUPS = 20
# More groups of runs are needed to tell how far runs that share rows agree.
_FINE_GROUPS = 200
_OF_NO_RUN = ("noise_std", "noise_levels", "crossed", "crossed_smoothed")


@dataclass(frozen=True)
class Quantity:
    """A number of your own, for `quantities=`. It gets an interval, and theorems can use it.

    Attributes:
        key: Its name in `report.information`, and in a `Theorem`'s `uses`.
        measure: Takes the design's record, or one with only some of its runs. Returns a number, or an array of
            per-example terms whose mean is the number.
        design: `supersample`, `resample` or `leave_out`.
        kind: `upper` or `lower` if `measure` estimates something above or below the quantity.
        symbol, between: What reports show: a short name, and what it is the information between.
    """

    key: str
    measure: Callable[[Any], ArrayLike]
    design: str = "supersample"
    _: KW_ONLY
    kind: Literal["estimate", "upper", "lower"] = "estimate"
    symbol: str = ""
    between: str = "(your own)"

    def __post_init__(self) -> None:
        known = self.design in ("supersample", "resample", "leave_out") and self.kind in ("estimate", "upper", "lower")
        if not (known and isinstance(self.key, str) and self.key):
            raise InputError(Notice("bad_quantity", key=self.key, design=self.design, kind=self.kind))
        check_call(self.measure, f"quantity {self.key!r}", "measure(record)")


def measure_quantities(runs: Runs, findings: Findings, quantities: Sequence[Quantity]) -> None:
    for own in quantities:
        findings.quantities[own.key] = theorem.QuantityEntry(own.symbol or own.key, own.between, own.design, ())
        if own.design not in runs.designs:
            findings.unmeasured[own.key] = left_out(own.design)
            continue
        try:
            findings.information[own.key] = _estimate(own, runs.designs[own.design], findings)
        except Exception as error:  # A fault in the user's function must not cost them the runs.
            findings.unmeasured[own.key] = reason = Notice("measure_failed", key=own.key, error=repr(error))
            findings.warnings.append(reason)


def _estimate(quantity: Quantity, record: Any, findings: Findings) -> Estimate:
    """Return the number with a jackknife interval that also reaches around its bias-corrected value."""

    def terms_of(part: Any) -> Floats:
        terms = np.asarray(quantity.measure(part), dtype=float)
        if not (terms.size and np.isfinite(terms).all()):
            raise ValueError("the result is empty, infinite or NaN")
        return terms

    shape = record.masks.shape[:2] if quantity.design == "supersample" else (record.count,)
    terms, axis = terms_of(record), int(shape[0] == 1)
    units = getattr(record, "rounds", 0) or shape[axis]
    value = terms.mean()

    def jackknife(groups: NDArray[np.intp]) -> Floats:
        """Return each group's pseudo-value."""
        kept = [groups != group for group in np.unique(groups)]
        parts = np.array([terms_of(_taken(record, shape, axis, np.flatnonzero(rest))).mean() for rest in kept])
        return np.asarray(value + (value - parts) * (1 / (1 - np.mean(kept, axis=1)) - 1))

    pseudo_values = jackknife(np.arange(shape[axis]) * units // shape[axis] % _GROUPS)
    spread = mean_of(pseudo_values, confidence=findings.confidence)
    low, high = spread.low + min(value - spread.value, 0), spread.high + max(value - spread.value, 0)
    found = Estimate(value, low, high, quantity.kind, per_example=terms if terms.ndim else None, method="jackknife")
    if findings.table_size:
        variance = _through_scores(record, findings.table_size, lambda part: terms_of(part).mean() - value)
        if quantity.design == "resample":
            of_one_run = pseudo_values.var(ddof=1) / len(pseudo_values) * record.count
            variance += of_one_run * record.n * _first_order_share(record, findings.table_size, jackknife)
        elif entries := held_out(record):
            variance *= 1 + entries.instability
        quantile = student_quantile(min(record.n, _GROUPS - 1), findings.confidence)
        found = widened(found, quantile * math.sqrt(variance / findings.table_size))
    return found


def _first_order_share(record: Any, size: int, jackknife: Callable[[NDArray[np.intp]], Floats]) -> float:
    """Return the share of a run's variance that is a sum over its examples, plus a standard error, and at most 1.

    Only that share carries the table's luck into the mean over runs. It makes runs that drew the same rows agree.
    """
    groups = np.arange(record.count) % (count := min(record.count, _FINE_GROUPS))
    if record.rows is None or (error := math.sqrt(2 * size / (count * (count - 1)))) >= 1:
        return 1.0
    copies = np.array([np.bincount(record.rows[groups == group].ravel(), minlength=size) for group in range(count)])
    copies, values = copies - copies.sum(axis=1, keepdims=True) / size, jackknife(groups)
    pulls = (values - values.mean())[:, None] * copies
    pairs, alone = np.square(pulls.sum(axis=0)).sum(), np.square(pulls).sum()
    share = (pairs - alone) / alone * size / (count - 1) if alone else 1.0
    return float(min(max(share, 0) + error, 1))


def _through_scores(record: Any, size: int, change: Callable[[Any], float]) -> float:
    """Return the variance that scoring on a table of `size` rows adds, times `size`, by Efron and Stein's inequality.

    Each group of examples in turn is replaced by copies of others, which keeps every array's shape.
    """
    resampled, rng, squares = not hasattr(record, "masks"), np.random.default_rng(0), 0.0
    shape = (record.test_losses if resampled else record.masks).shape
    groups = rng.permutation(shape[-1]) % _GROUPS
    for group in np.unique(groups):
        places, own = np.arange(shape[-1]), groups == group
        places[own] = rng.choice(places[~own], own.sum())
        if resampled:
            losses = record.test_losses[:, places]
            test = record.test + losses.mean(axis=1, dtype=float) - record.test_losses.mean(axis=1, dtype=float)
            squares += change(replace(record, test_losses=losses, test=test)) ** 2
        else:
            squares += change(_taken(record, shape, len(shape) - 1, places)) ** 2
    draws = 2 * shape[0] * shape[-1] if len(shape) == 3 else size if shape[-1] == size else math.prod(shape)
    return float(squares / 2 * draws)


def _taken(record: Any, shape: tuple[int, ...], axis: int, places: NDArray[np.intp]) -> Any:
    """Return the record with only these places along one axis of `shape`, in every array that has that axis."""

    def take(name: str, values: Any) -> Any:
        # All masks of a supersample share its rows and examples, so these lack the masks' axis.
        if name in ("rows", "examples") and len(shape) > 1 and values is not None:
            return values if axis == 1 else values.take(places, max(axis - 1, 0))
        if isinstance(values, dict):
            return {key: take("", array) for key, array in values.items()}
        if name in ("smoothed", "noise_costs") and values is not None:
            return values[places[places < len(values)]]
        has_axis = np.shape(values)[: len(shape)] == shape and name not in _OF_NO_RUN
        return values.take(places, axis) if has_axis else values

    return replace(record, **{name: take(name, values) for name, values in vars(record).items()})
