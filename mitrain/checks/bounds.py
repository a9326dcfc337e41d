"""Checks after the runs: bounds against measured gaps, heavy tails, and events too rare for the runs to have met.

An event of chance p escapes R independent draws with chance (1 − p)^R. It can add p times the loss's range to the
expected gap, and no interval that is built from the spread of the runs allows for it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from mitrain.designs.design import design_name
from mitrain.estimate import Bound, Estimate, Floats, Interval, Risks
from mitrain.estimators.intervals import mean_of, unseen_share
from mitrain.findings import Findings
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

ROUNDING = 1e-9


def reversed_gap(designs: Mapping[str, Risks]) -> tuple[Notice, ...]:
    # Twice the interval's reach, so that learners without a gap are not flagged by chance.
    negative = any(2 * risks.gap.high < risks.gap.value for risks in designs.values())
    return (Notice("negative_gap"),) if negative else ()


def refuted_by(bound: Bound, designs: Mapping[str, Risks], slack: float = 0.0) -> tuple[str, Estimate] | None:
    """Return the name and estimate of the gap or risk whose interval lies wholly above the bound's, or None."""
    if (risks := designs.get(bound.design)) is None:
        return None
    name, measured = ("gap", risks.gap) if bound.on == "expected_gap" else ("risk", risks.test)
    return (name, measured) if bound.high + slack < measured.low - ROUNDING else None


# A tail P(x > t) ~ t^(−1/γ) has a finite variance only for γ below this.
_FINITE_VARIANCE = 0.5
# The standard errors by which γ must pass it. An exponential tail looks like γ ≈ 0.3 in a few hundred values.
_MARGIN = 1.0
# A false alarm that withholds a bound costs more than one that warns.
_SURE_MARGIN = 2.0
_FEWEST_VALUES = 25


def heavy_tails(runs: Runs, findings: Findings, bounds: dict[str, Bound]) -> tuple[Notice, ...]:
    """Warns of a heavy tail, and withholds the `bounds` that it rules out. Returns the caveats of a quoted bound."""
    loss = runs.setup.loss
    if loss.range is not None:
        return ()
    amounts = list(_amounts(runs))
    heavy = [(index, what) for what, values in amounts if (index := heavy_index(values))]
    if not heavy:
        return () if loss.sigma or loss.psi else (Notice("unbounded_loss"),)
    if any(heavy_index(values, _SURE_MARGIN) for _, values in amounts):
        reason = Notice("no_second_moment")
        for key in bounds.keys() & {"second_moment", "leave_out_second_moment"}:
            bounds[key] = replace(bounds[key], caveats=(reason,)).withheld(reason)
    index, what = min(heavy)
    findings.warnings.append(Notice("heavy_tails", what=what, index=index))
    return (Notice("heavy_tailed_bound"),)


def heavy_index(values: Floats, margin: float = _MARGIN) -> float | None:
    """Hill's (1975) tail index from the largest √N of N positive values, if it is clearly too low for a variance."""
    positive = np.sort(values[values > ROUNDING * values.max()])
    if len(positive) < _FEWEST_VALUES:
        return None
    count = math.isqrt(len(positive))
    shape = float(np.log(positive[-count:] / positive[-count - 1]).mean())
    return 1 / shape if shape > _FINITE_VARIANCE * (1 + margin / math.sqrt(count)) else None


def _amounts(runs: Runs) -> Iterator[tuple[str, Floats]]:
    """Yield (description, values) for each per-run or per-example statistic whose tail is tested."""
    of_runs = [] if runs.resample is None else [runs.resample.test]
    if (pools := runs.memberships()) is not None:
        of_runs.append(pools.losses.mean(axis=2).ravel())
    if of_runs:
        yield "the runs' mean losses", np.abs(np.concatenate(of_runs))
    if pools is None or np.isin(pools.losses, (pools.losses.min(), pools.losses.max())).all():
        return
    losses = pools.losses - pools.losses.min()
    means = losses.mean(axis=1)
    yield "the examples' mean losses", means
    # At squared loss, variance over mean is about the variance of the prediction. Its tail, the one that makes the
    # gap, is hidden under the labels' noise in the losses themselves.
    moved = np.divide(losses.var(axis=1), means, out=np.zeros_like(means), where=means > 0)
    moved[moved < ROUNDING * means] = 0
    # Pools differ in scale, and a mixture of scales would pass for a tail.
    scaled = [pool / np.median(pool[pool > 0]) for pool in moved if pool.any()]
    if scaled:
        yield "the changes in an example's loss between runs", np.concatenate(scaled)


def without_false_sub_gaussian(runs: Runs, findings: Findings) -> Runs:
    """The runs, less a stated σ that they contradict: a σ-sub-Gaussian loss has a variance of at most σ²."""
    sigma = runs.setup.loss.sub_gaussian
    if sigma is None:
        return runs
    # Variances are skewed, and their logarithms much less so. The mean logarithm errs low.
    found = [
        mean_of(np.log(variances), confidence=findings.confidence)
        for variances in _held_out_variances(runs)
        if len(variances) > 1 and min(variances) > 0
    ]
    above = [each.value for each in found if each.low > 2 * math.log(sigma)]
    if not above:
        return runs
    findings.warnings.append(Notice("sub_gaussian_contradicted", deviation=math.exp(max(above) / 2), sigma=sigma))
    return replace(runs, setup=replace(runs.setup, loss=replace(runs.setup.loss, sub_gaussian=None)))


def _held_out_variances(runs: Runs) -> Iterator[list[float]]:
    """For each design, independent estimates of the variance of one model's loss."""
    if runs.resample is not None and runs.resample.test_losses is not None:
        yield runs.resample.test_losses.var(axis=1, dtype=float).tolist()
    if (pools := runs.memberships()) is not None:
        by_pool = (
            [losses[~member].var(ddof=1) for losses, member in zip(*pool, strict=True) if np.sum(~member) > 1]
            for pool in zip(pools.losses, pools.member, strict=True)
        )
        yield [np.mean(pool) for pool in by_pool if pool]


# Check sets of up to this many rows for never being trained on together. For larger sets, runs count as independent.
_MOST_ROWS_MEETING = 5
# On a table the designs differ by less than this factor for a plain reason: a resample holds some rows twice.
_FAR_ABOVE = 2
# With fewer resamples the gap's interval is wide for any learner, so its upper end is not used as a floor.
_FEW_RESAMPLES = 20


def rare_event_floor(runs: Runs, findings: Findings, leading: Bound | None) -> Callable[[Bound], Bound]:
    """Return a function that widens a bound to cover events that no run met. Add notes and warnings on them.

    `runs` are those at the bound's n, since a gap at another n says nothing of it.
    """
    confidence, count = findings.confidence, sum(record.count for record in runs.designs.values())
    pools, by_run, by_row = runs.memberships(), unseen_share(count, confidence), 0.0
    # All that is said of a lone pool of examples is conditional on it.
    if pools is None or len(pools.member) > 1 or len(runs.designs) > 1:
        by_row = max(_holding_an_unseen_row(runs, confidence), _holding_rows_that_never_met(runs, confidence))
    if any(risks.gap.low < risks.gap.high or risks.gap.kind != "exact" for risks in findings.designs.values()):
        findings.notes.append(_note(runs, count, by_run, by_row))
    gaps = {name: findings.designs[name].gap for name in runs.designs}
    if runs.resample is not None:
        # limits=None omits this design's own rare-event margin, since `by_run` counts the runs of all designs.
        gap = runs.resample.risks(limits=None, deterministic=False, confidence=confidence).gap
        saw_more = any(gap.value > other.high for other in gaps.values())
        gaps["resample"] = gap if saw_more or runs.resample.count >= _FEW_RESAMPLES else replace(gap, high=gap.value)
    if leading is not None and (runs.setup.population != "table" or runs.designs[leading.design].holds_out):
        findings.warnings += _disagreements(gaps, leading)
    limits = findings.limits and (findings.limits[0], min(findings.limits[1], findings.mean_limits[1]))
    return lambda bound: _raised(bound, gaps=gaps, limits=limits, share=max(by_run, by_row))


def _holding_an_unseen_row(runs: Runs, confidence: float) -> float:
    """The greatest share of training sets that hold a kind of example on which no run trained."""
    n, drawn, rows = runs.setup.n, 0, []
    for record in runs.designs.values():
        if (pools := record.memberships()) is None:
            drawn += record.n * record.count
            rows.append(getattr(record, "rows", None))
        else:
            trained = pools.member.any(axis=1)
            drawn += int(trained.sum())
            rows.append(None if pools.rows is None else pools.rows[trained])
    known = [each.ravel() for each in rows if each is not None]
    if runs.index is None or not known:
        return float(unseen_share(drawn / n, confidence))
    size = len(runs.index)
    untrained = 1 - np.count_nonzero(np.bincount(np.concatenate(known))) / size
    # A kind with this many rows in the table, and no more, can have escaped at this confidence.
    most_rows = math.floor(math.log(1 - confidence) / math.log(untrained)) if untrained else 0
    return float(1 - (1 - 1 / size) ** (n * most_rows))


def _holding_rows_that_never_met(runs: Runs, confidence: float) -> float:
    """Return the share of training sets that contain a small set of rows which the runs may never have combined."""
    if runs.index is None:
        return 0.0
    size = len(runs.index)
    for rows in range(2, _MOST_ROWS_MEETING + 1):
        escapes = 1.0
        for record in runs.designs.values():
            if (pools := record.memberships()) is None:
                escapes *= (1 - (1 - (1 - 1 / size) ** record.n) ** rows) ** record.count
            else:
                count, masks, held = pools.member.shape
                escapes *= (1 - (held / size) ** rows * (1 - (1 - pools.share**rows) ** masks)) ** count
        if escapes > 1 - confidence:
            return float(min(runs.setup.n / size, 1) ** rows)
    return 0.0


def _raised(bound: Bound, *, gaps: Mapping[str, Estimate], limits: tuple[float, float] | None, share: float) -> Bound:
    width, seen = math.inf if limits is None else limits[1] - limits[0], max(gaps[bound.design].value, 0.0)
    floors = [
        (gap.high, Notice("raised_to_design", high=bound.high, design=design_name(name)))
        for name, gap in gaps.items()
        if math.isfinite(gap.high)
    ]
    if limits is not None:
        floors.append((seen + share * (width - seen), Notice("raised_for_rare_events", high=bound.high, share=share)))
    high, caveat = max(floors, key=lambda floor: floor[0], default=(0.0, None))
    return bound if caveat is None else bound.raised_to(Interval(bound.value, bound.low, high), width, caveat)


def _disagreements(gaps: Mapping[str, Estimate], bound: Bound) -> list[Notice]:
    """Return a warning for each design whose measured gap is far above `bound`, even if the intervals overlap."""
    own = design_name(bound.design)
    return [
        Notice("designs_disagree", design=design_name(name), gap=gap.value, high=bound.high, other=own)
        for name, gap in gaps.items()
        if gap.value > _FAR_ABOVE * bound.high and gap.low > gaps[bound.design].value
    ]


def _note(runs: Runs, count: int, by_run: float, by_row: float) -> Notice:
    rows = f", or rows that under {by_row:.1%} of the training sets hold" if by_row > by_run else ""
    effect = (
        "With an unbounded loss it could add any amount to the gap"
        if runs.setup.loss.range is None
        else "It could add that share of the loss's range to the gap. Of the bounds, only the headline allows for it"
    )
    more = "To lower that share, run more resamples or supersamples; more masks find no new rows"
    if runs.supersample is None and runs.resample is None:
        more = "A larger budget lowers the share"
    return Notice("rare_events", runs=count, share=by_run, rows=rows, effect=effect, remedy=more)
