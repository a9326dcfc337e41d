"""Adds a table's own sampling error to what was measured on it, before any theorem is applied."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from mitrain.catalog import QUANTITIES
from mitrain.designs.design import Record
from mitrain.estimate import Estimate, Risks
from mitrain.estimators.intervals import Limits, student_quantile
from mitrain.estimators.leave_out import most_information
from mitrain.estimators.population import HeldOut, Part, error_of_terms, widened
from mitrain.findings import Findings
from mitrain.runs.runs import Runs

_NO_LIMITS = -math.inf, math.inf


def held_out(record: Record) -> HeldOut | None:
    seen = record.memberships()
    return None if seen is None or seen.rows is None else HeldOut.of(seen.member, seen.losses, seen.rows)


def population_risks(
    record: Record, risks: Risks, size: int, limits: Limits | None, confidence: float, *, difference: bool = False
) -> Risks:
    """Return `risks`, whose intervals are for a table of `size` examples, with intervals for its population."""
    if _is_exact(risks):
        return risks
    if entries := held_out(record):
        entries, found = replace(entries, difference=difference), []
        for part in get_args(Part):
            own = getattr(risks, part)
            wide = entries.interval(part, own.value, limits, confidence, chosen=False)
            found.append(replace(own, low=min(own.low, wide.low), high=max(own.high, wide.high)))
        return Risks(*found)
    losses = getattr(record, "test_losses", None)
    spread = math.sqrt(2) * abs(risks.test.value) if losses is None else float(losses.std(dtype=float))
    margin = student_quantile(size - 1, confidence) * spread / math.sqrt(size)
    test, gap = widened(risks.test, margin), with_table_error(risks.gap, record, size, confidence)
    if not record.holds_out:
        # The test loss counts the rows that a run drew, so a learner that memorizes shows its gap only on the others.
        masked = (1 - 1 / size) ** -min(record.n, size) - 1
        below, above = masked * min(gap.value, 0), masked * max(gap.high, 0)
        test, gap = (replace(one, low=one.low + below, high=one.high + above) for one in (test, gap))
    return Risks(widened(risks.train, margin), test, gap).within(*limits or _NO_LIMITS)


def choice_margins(entries: Mapping[str, HeldOut], confidence: float) -> dict[str, float]:
    """Return each design's `choice_margin`, as judged by the design with the smallest training sets."""
    smallest = min(entries.values(), key=lambda each: each.n, default=None)
    return {name: each.choice_margin(confidence, smallest) for name, each in entries.items()}


def entries_of(runs: Runs) -> dict[str, HeldOut]:
    return {name: entries for name, record in runs.designs.items() if (entries := held_out(record))}


def with_table_error(
    found: Estimate, record: Record, size: int, confidence: float, own: HeldOut | None = None
) -> Estimate:
    """Return an estimate from `record` with the error added that its terms show from row to row.

    Where it has no terms by row, its relative error is that of the mean loss, and at least that of a variance of
    normal draws. The terms of an unstable learner move together, which can double their variance.
    """
    seen, terms = record.memberships(), found.per_example
    if seen is None or seen.rows is None or terms is None or seen.rows.size != terms.size * (1 + seen.paired):
        losses = getattr(record, "test_losses", None)
        spread = float(losses.std(dtype=float) / abs(losses).mean()) if losses is not None and losses.any() else 0
        # The table moves what decides a choice by √(n/size) deviations, each of which changes about all of the value.
        keys = () if record.holds_out or record.keys is None else record.keys
        repeated = sum(k * (k - 1) for k in Counter(keys).values()) / record.count**2
        error = abs(found.value) * math.sqrt(max(2, spread**2, repeated**2 * record.n) / size)
    else:
        error = error_of_terms(terms, seen.rows) * math.sqrt(1 + (own.instability if own else 0))
    return widened(found, student_quantile(size - 1, confidence) * error)


def widen_information(runs: Runs, findings: Findings, size: int) -> None:
    """Widen each estimate of information, and each measured input of a theorem, and the risks of a hidden choice."""
    entries, confidence = entries_of(runs), findings.confidence
    findings.limited_by_rows = runs.lead in entries and entries[runs.lead].limited_by_rows(confidence)
    for name, margin in choice_margins(entries, confidence).items():
        if not _is_exact(risks := findings.designs[name]):
            risks = Risks(risks.train, widened(risks.test, margin, 0), widened(risks.gap, margin, 0))
            findings.designs[name] = risks.within(*findings.mean_limits).within(*findings.limits or _NO_LIMITS)
    # Rows that are drawn again and again make nearest neighbours read low, so the Gaussian form is not ruled out.
    gaussian = findings.methods.get("individual") == "neighbours" and findings.information.get("individual_gaussian")
    floors = dict.fromkeys(("individual", "individual_roots"), gaussian.value) if gaussian else {}
    for measured in (findings.information, findings.inputs):
        for name, found in measured.items():
            if not isinstance(found, Estimate) or not math.isfinite(found.value) or found.low == found.high:
                continue
            quantity = QUANTITIES.get(name)
            design = findings.input_designs.get(name, quantity.design if quantity else runs.lead)
            record, most = runs.designs[design], math.inf
            if quantity and (seen := record.memberships()) is not None:
                # Neither a loss nor an output can reveal more than the memberships hold.
                most = most_information(seen.share) * (record.n if quantity.total else 1)
            found = replace(found, high=max(found.high, floors.get(name, found.high)))
            wide = with_table_error(found, record, size, confidence, entries.get(design))
            measured[name] = wide.within(min(found.low, 0), max(most, found.high))


def _is_exact(risks: Risks) -> bool:
    """Whether they are of one enumerated supersample, which makes no claim beyond itself."""
    return risks.gap.kind == "exact" and risks.gap.low == risks.gap.high
