"""What a result opens with: labelled lines and one small table, and the rules that call a number small or large."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from mitrain.catalog import ENTRIES, QUANTITIES, is_modelled, is_pooled
from mitrain.document import Cell, Notation, Table, as_interval, rounded_up
from mitrain.estimate import Bound, Estimate
from mitrain.notices import Notice
from mitrain.render.report_data import ReportData

# A gap is small below this share of the best constant's loss. Leakage is low below both of these rates.
SMALL_SHARE, LOW_TPR, LOW_AUC = 0.1, 0.05, 0.6
# A summary has at most 120 words, of which the terminal's last line takes two.
MOST_WORDS, _LONGEST_NAME = 118, 40
_RATES = {"zero_one": "Error", "balanced_zero_one": "Balanced error"}
_LOSSES = {"weighted_zero_one": "Weighted error", "squared": "Squared loss", "absolute": "Absolute loss"}
_LOSSES |= {"brier": "Brier loss", "log": "Log loss"} | _RATES
# I(W;S), I(W;Zi) and CMI, each in its forms by preference.
_FAMILIES = (
    ("global", "global_smoothed"),
    ("individual", "individual_smoothed", "individual_gaussian", "individual_evaluated"),
    ("cmi", "e_cmi_rounded", "e_cmi", "f_cmi", "leave_out_cmi_rounded", "leave_out_cmi"),
)
_SYMBOLS = {"global_smoothed": "I(W;S), smoothed", "individual_smoothed": "I(W;Zi), smoothed"}
_SYMBOLS |= {"individual_gaussian": "I(W;Zi)", "individual_evaluated": "I(W;Zi), from losses"}
_SYMBOLS |= {"e_cmi_rounded": "e-CMI, losses rounded", "leave_out_cmi_rounded": "Leave-out CMI, losses rounded"}
BUILT_IN = {entry.key for entry in ENTRIES}
PLAIN, PERCENT, POINTS = Notation(), Notation(100, "%"), Notation(100, " points")


def notations(report: ReportData) -> tuple[Notation, Notation]:
    """Return how the losses are written, and how the gaps are."""
    return (PERCENT, POINTS) if report.runs.setup.loss.name in _RATES else (PLAIN, PLAIN)


def loss_name(report: ReportData) -> str:
    name = _LOSSES.get(report.runs.setup.loss.name, "Loss")
    return f"Clipped {name.lower()}" if report.runs.setup.loss.clipped else name


def words(*texts: Any) -> int:
    """Count the words of texts, however they are nested."""
    return sum(len(text.split()) if isinstance(text, str) else words(*text) for text in texts)


def short_name(learner: str) -> str:
    """Return a pipeline's last step, and put an ellipsis for what is too long. Stores keep only this description."""
    steps = learner.rpartition(")]")[0] if learner.startswith("Pipeline(") else ""
    for call in reversed([*re.finditer(r"\w+\(", steps)]):
        if (rest := steps[call.start() :]).count("(") == rest.count(")"):
            return short_name(rest)
    if len(learner) <= _LONGEST_NAME:
        return learner
    name, bracket, _ = learner[:_LONGEST_NAME].partition("(")
    return f"{name}(…)" if bracket else f"{name.rsplit(' ', 1)[0]}…"


def short_names(names: Collection[str]) -> dict[str, str]:
    """Return each name's short form, unless two would then be alike."""
    short = {name: short_name(name).replace(" = ", "=") for name in names}
    return short if len({*short.values()}) == len(names) else {name: name for name in names}


def small_gap(report: ReportData) -> float:
    """Return the largest small gap. A loss with no best constant is held against the test loss."""
    setup = report.runs.setup
    yardstick = abs(report.risks.test.value if setup.baseline is None else setup.baseline)
    return SMALL_SHARE * (min(yardstick, 0.5) if setup.loss.name in _RATES else yardstick)


def overfitting(report: ReportData) -> str:
    """Return `small` or `large` where the gap's whole interval is, and else `unclear`."""
    gap, limit = report.risks.gap, small_gap(report)
    if gap.high <= limit and not (_reuses_rows(report) or report.doubts):
        return "small"
    return "large" if gap.low > limit else "unclear"


def leakage(report: ReportData) -> str:
    """Return `high` if the interval of either rate lies above its limit, `low` if both lie below, or `unclear`."""
    attack = report.sections["membership"]
    auc, tpr = (as_interval(attack.metrics[name]) for name in ("auc", "tpr_at_1_percent"))
    if auc.high <= LOW_AUC and tpr.high <= LOW_TPR and not (attack.json["exposed_class"] or report.doubts):
        return "low"
    return "high" if auc.low > LOW_AUC or tpr.low > LOW_TPR else "unclear"


def _reuses_rows(report: ReportData) -> bool:
    return report.runs.setup.population == "table" and not report.runs.designs[report.gap_design].holds_out


def loss_lines(report: ReportData) -> list[tuple[str, str]]:
    """Return the lines of the test loss, the training loss and the gap."""
    (losses, gaps), risks, setup, name = notations(report), report.risks, report.runs.setup, loss_name(report)
    where = "the table, trained rows included" if _reuses_rows(report) else "new data"
    constant = "" if setup.baseline is None else f"; best constant guess: {losses.number(setup.baseline)}"
    return [
        (f"{name} on {where}", losses.bracketed(risks.test) + constant),
        ("In training", f"{losses.value(risks.train)}, at n={setup.n:,}" + (" groups" if setup.grouped else "")),
        ("Overfitting", f"{overfitting(report)}: gap {gaps.bracketed(risks.gap)}"),
    ]


def leakage_line(report: ReportData) -> str:
    if (attack := report.sections.get("membership")) is None:
        return "not measured"
    tpr, auc = (as_interval(attack.metrics[name]) for name in ("tpr_at_1_percent", "auc"))
    rating, label = leakage(report), attack.json["exposed_class"]
    remark = Notice("class_exposed", label=label) if label else Notice("no_proof") if rating == "low" else ""
    attacker = "basic attack" if any(note.code == "no_references" for note in report.notes) else "attack"
    unit = "groups" if report.runs.setup.grouped else "rows"
    figures = {"tpr": PERCENT.bracketed(tpr), "auc": PLAIN.value(auc)}
    return Notice("attack_finds", rating=rating, unit=unit, attack=attacker, remark=remark, **figures)


def labelled_lines(report: ReportData, others: Iterable[Any]) -> list[tuple[str, str]]:
    """Return the lines of an audit. Scores after the first get the words that these and the `others` leave."""
    lines = [*loss_lines(report), ("Leakage", leakage_line(report))]
    if privacy := report.sections.get("privacy"):
        lines.append(("DP-SGD", f"ε = {rounded_up(privacy.json['epsilon']):g} at δ = {privacy.json['delta']:.2g}"))
    scores = [(f"Test {name}", PLAIN.bracketed(score.test)) for name, score in report.scores.items()]
    while len(scores) > 1 and words(scores, lines, others) >= MOST_WORDS:
        scores.pop()
    return scores + lines


def footnotes(report: ReportData, limit: str = "") -> list[str]:
    """Return the rules of small and low, and what the brackets mean."""
    limit = limit or notations(report)[1].number(small_gap(report), 2)
    rule = Notice("rule_both" if "membership" in report.sections else "rule_gap", limit=limit, tpr=LOW_TPR, auc=LOW_AUC)
    rerun = report.intervals == "rerun" and report.runs.setup.population == "table"
    return [rule, Notice("brackets_rerun" if rerun else "brackets", level=100 * report.confidence)]


def nats(found: Estimate, *, interval: bool = False) -> str:
    if found.kind == "lower":
        return f"≥{PLAIN.number(0.0 - rounded_up(-found.low, 2))}"
    if found.kind == "upper":
        return f"≤{PLAIN.limit(found.high)}"
    return PLAIN.bracketed(found) if interval else PLAIN.value(found)


def quoted(bound: Bound | None, notation: Notation) -> str:
    if bound is None or bound.status == "unavailable":
        return "no bound"
    return notation.limit(bound.high) if bound.status == "ok" else "vacuous"


def information_table(report: ReportData) -> Table:
    """Each kind of information with its bound, beside its own design's n and gap. One model has its certificate."""
    (losses, gaps), notes, rows = notations(report), footnotes(report), list[list[Cell]]()
    if certified := report.bounds.get("risk_bound"):
        rows = [[certified.title, quoted(certified, losses), f"{100 * report.confidence:g}%"]]
        return Table("Certificate", ["", f"{loss_name(report)} at most", "Confidence"], rows, notes)
    bare, per_example = Notation(gaps.scale), "/group" if report.runs.setup.grouped else "/row"
    for name, key in shown_bounds(report):
        bound, label, amount = report.bounds.get(key), "", ""
        if found := report.information.get(name):
            label = _SYMBOLS.get(name, report.quantities[name].symbol)
            unit = " total" if report.quantities[name].total else per_example
            amount = nats(found) + (unit if name in QUANTITIES else "")
        design = bound.design if bound else report.quantities[name].design
        n, gap = f"{report.runs.n_of(design):,}", bare.value(report.designs[design].gap)
        limit = "withheld" if bound and report.contradicted else quoted(bound, bare) + _remarks(report, key)
        rows.append([label or report.bounds[key].title, amount, n, gap, limit])
    columns = ["", "Nats", "n", "Gap", "Mean-gap bound" + in_unit(gaps)]
    return Table("Information", columns, rows or [["Not measured", "", "", "", ""]], notes)


def in_unit(notation: Notation) -> str:
    return notation.unit and f" ({notation.unit.strip()})"


def _remarks(report: ReportData, key: str) -> str:
    if (bound := report.bounds.get(key)) is None or bound.status != "ok":
        return ""
    contrast = _contrast(report)
    remarks = {
        "recommended": key == report.headline,
        "tighter": contrast.get("global") and key == contrast.get(contrast["tighter"]),
        "with safety margin": bound.raised,
        "assumes Gaussian weights": is_modelled(bound.uses),
        "restates gap": is_pooled(bound.uses),
    }
    return f" ({', '.join(filter(remarks.get, remarks))})" if any(remarks.values()) else ""


def _contrast(report: ReportData) -> dict[str, Any]:
    return getattr(report.sections.get("global_against_individual"), "json", None) or {}


def shown_bounds(report: ReportData) -> list[tuple[str, str]]:
    """Return the keys of each row's quantity and bound, either of which may be empty."""
    usable = {key: b for key, b in report.bounds.items() if b.status != "unavailable"}
    on_gap = sorted((key for key, b in usable.items() if b.on == "expected_gap"), key=lambda key: usable[key].high)
    source = {key: next((name for name in usable[key].uses if name in report.information), "") for key in on_gap}
    rows, contrasted = [], [_contrast(report).get(side) for side in ("global", "individual")]
    for family in _FAMILIES:
        own = [key for key in on_gap if source[key] in family and key in BUILT_IN]
        own.sort(key=lambda key: (key not in contrasted, family.index(source[key]), key != report.headline))
        rows += [(source[key], key) for key in own[:1]] or [(x, "") for x in family if x in report.information][:1]
    rows += [(source[key], key) for key in on_gap if key == report.headline]
    rows += [("", key) for key, bound in usable.items() if key not in BUILT_IN and bound.on == "expected_gap"]
    return list(dict.fromkeys([*rows, *((name, "") for name in report.information if name not in QUANTITIES)]))
