"""Walks the catalog: applies each theorem to what was found, carrying the intervals through."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mitrain.catalog import ENTRIES, INPUTS, QUANTITIES, is_pooled
from mitrain.catalog.theorem import Entry, Theorem
from mitrain.data.adapters import check_call
from mitrain.designs.design import design_name
from mitrain.errors import InputError, listed
from mitrain.estimate import Bound, Estimate, Interval
from mitrain.findings import Findings
from mitrain.notices import Notice, templates

# Ends the key of a quantity's counterpart for the loss after unbiased rounding, which theorems take in its place.
ROUNDED = "_rounded"
_PER_EXAMPLE = "/n"


def checked_theorems(theorems: Iterable[Theorem] | Theorem, quantities: Sequence[str] = ()) -> tuple[Theorem, ...]:
    """Users' theorems, refused before any training if they, or the keys of their `quantities`, could not be used."""
    listing = tuple(theorems) if isinstance(theorems, Iterable) else (theorems,)
    taken, names = {entry.key for entry in ENTRIES}, [*QUANTITIES, "train", "n", "sigma", *quantities]
    for key in quantities:
        if names.count(key) > 1 or key in (*taken, *INPUTS, "test", "gap", "bound") or key.endswith((ROUNDED, "/n")):
            raise InputError(Notice("quantity_key_taken", key=key))
    taken |= {*quantities}
    for theorem in listing:
        if not isinstance(theorem, Theorem):
            raise InputError(f"theorems holds {reprlib.repr(theorem)}. Pass a list of mitrain.Theorem.")
        if theorem.key in taken:
            raise InputError(f"The key {theorem.key!r} is already taken by a theorem or a quantity. Choose another.")
        if unknown := [name for name in theorem.uses if name not in names]:
            raise InputError(
                f"The theorem {theorem.key!r} uses {unknown[0]!r}, which is unknown. Choose from: {listed(names, 99)}."
            )
        check_call(theorem.function, f"theorem {theorem.key!r}", f"function({', '.join(theorem.uses)})")
        taken.add(theorem.key)
    return listing


def bounds_from(findings: Findings, theorems: Sequence[Theorem] = (), design: str | None = None) -> dict[str, Bound]:
    """Return the bound of each theorem of the catalog whose inputs were given, and then of each of the user's.

    A bound belongs to `design`, if one is named, and otherwise to the design of its first measured input.
    """
    known = {"train", "n", *findings.information, *findings.unmeasured, *findings.inputs}
    chosen: dict[str, Entry] = {}
    for entry in ENTRIES:
        if entry.key and known.issuperset(entry.needs):
            chosen.setdefault(entry.key, entry)
    found = {key: _applied(entry, findings, design) for key, entry in chosen.items()}
    for theorem in theorems:
        bound = _applied(_as_entry(theorem), findings, design)
        if not bound.low <= bound.value <= bound.high:
            bound = bound.withheld(Notice("not_increasing"))
        found[theorem.key] = replace(bound, reference=theorem.reference)
    return found


def _as_entry(theorem: Theorem) -> Entry:
    def function(**inputs: float) -> float:
        """An arithmetic error must not cost the user the runs. An infinite end of an interval often causes one."""
        try:
            return float(theorem.function(*inputs.values()))
        except (ArithmeticError, ValueError, TypeError):
            return math.inf if math.inf in inputs.values() else math.nan

    return Entry(
        function,
        theorem.title or theorem.key,
        (),
        on=theorem.on,
        formula=theorem.formula or f"{theorem.key}({', '.join(theorem.uses)})",
        assumes=tuple(theorem.assumes),
        inputs={str(place): name for place, name in enumerate(theorem.uses)},
        uses=tuple(theorem.uses),
    )


def _applied(entry: Entry, findings: Findings, design: str | None) -> Bound:
    entry = _with_rounded(entry, findings)
    names, limits = entry.needs, findings.limits
    designs = [findings.input_designs[name] for name in names if name in findings.input_designs]
    designs += [findings.quantities[name].design for name in names if name in findings.quantities]
    design = design or entry.design or next(iter([*designs, *reversed(findings.designs)]))
    bound = Bound(
        title=entry.title,
        formula=entry.formula,
        reference=entry.reference,
        design=design,
        uses=entry.uses or tuple(name for name in names if name in QUANTITIES or name == "train"),
        assumes=(*entry.assumes, *dict.fromkeys(text for name in names for text in findings.premises.get(name, ()))),
        on=entry.on,
    )
    if design not in findings.designs:
        return bound.withheld(left_out(design))
    if entry.unit_loss and limits is None:
        return bound.withheld(Notice("no_loss_range"))
    found = {name: _input(name, findings, design) for name in names}
    if reason := next((value for value in found.values() if isinstance(value, Notice)), None):
        return bound.withheld(reason)
    least, most = limits or (0.0, math.inf)
    formula, width = entry.applied or entry.function, most - least

    def at(end: str) -> float:
        """Every estimate is taken at the same end, which is as wide as any correlation could make the interval.

        Signed estimates are clipped at zero only here, after all averaging.
        """
        arguments = {}
        for parameter, name in entry.inputs.items():
            value = found[name.removesuffix(_PER_EXAMPLE)]
            if isinstance(value, Estimate):
                value = getattr(value, end) if name == "train" else max(getattr(value, end), 0.0)
            arguments[parameter] = value / findings.sizes[design] if name.endswith(_PER_EXAMPLE) else value
        if not entry.unit_loss:
            return formula(**arguments)
        # The theorem is for a loss in [0, 1].
        if "train_risk" in arguments:
            arguments["train_risk"] = min(max((arguments["train_risk"] - least) / width, 0.0), 1.0)
        return (least if entry.on == "expected_risk" else 0.0) + width * formula(**arguments)

    value, low, high = map(at, Interval._fields)
    most = min(most, findings.mean_limits[1])
    trivial = most - least if entry.on == "expected_gap" else most
    bound = replace(bound, value=value, low=low, high=high).rated(trivial)
    if entry.key and entry.on == "expected_gap":
        bound = bound.raised_to(_floor(entry, bound, findings), trivial, Notice("raised_to_gap"))
    if entry.key and not findings.from_gap.isdisjoint(names):
        bound = replace(bound, raised=True, caveats=(Notice("raised_to_gap"),))
    return replace(bound, caveats=(Notice("restates_gap"),)) if is_pooled(bound.uses) else bound


def _floor(entry: Entry, bound: Bound, findings: Findings) -> Interval:
    """Return the least that a bound on the gap may be, given the measured gap of its design."""
    gap, floor = findings.designs[bound.design].gap, Interval(bound.value, bound.low, bound.high)
    if entry.floor == "interval":
        return Interval(abs(gap.value), max(gap.low, -gap.high), max(gap.high, -gap.low))
    if entry.floor == "value" and findings.limits and findings.information[bound.uses[-1]].kind == "estimate":
        floor = floor._replace(value=min(max(floor.value, abs(gap.value)), floor.high))
    # A value below the gap's interval gives way to the gap. If `high` is below too, it stays, so that it is flagged.
    if floor.value < gap.low <= floor.high:
        return Interval(gap.value, floor.low, max(floor.high, gap.value))
    return floor


def _with_rounded(entry: Entry, findings: Findings) -> Entry:
    """A loss that was rounded without bias has the same risks, so a theorem may take its information instead."""

    def measured(name: str) -> str:
        return name + ROUNDED if name + ROUNDED in findings.information else name

    inputs = {parameter: measured(name) for parameter, name in entry.inputs.items()}
    requires, uses = (tuple(map(measured, names)) for names in (entry.requires, entry.uses))
    return replace(entry, inputs=inputs, requires=requires, uses=uses)


def left_out(design: str) -> Notice:
    advice = f"run_{design}"
    remedy = Notice(advice) if advice in templates()["python"] else ""
    return Notice("design_left_out", design=design_name(design), remedy=remedy)


def _input(name: str, findings: Findings, design: str) -> Any:
    """Return a value that may feed a bound, or the reason why there is none."""
    if name == "train":
        return findings.designs[design].train
    if name == "n":
        return findings.sizes[design]
    value = (findings.unmeasured | findings.information | findings.inputs).get(name, Notice("no_such_input", name=name))
    if isinstance(value, Estimate) and not value.feeds_bounds:
        remedy = QUANTITIES[name].remedy if name in QUANTITIES else None
        code = "infinite_information" if value.kind == "infinite" else "information_from_below"
        return Notice(code, remedy=Notice(remedy) if remedy else "")
    return value
