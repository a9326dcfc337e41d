"""Picks the bound that a report quotes, and words the conclusion and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from mitrain.analysis.applying import ROUNDED
from mitrain.catalog import ENTRIES, QUANTITIES, is_pooled
from mitrain.checks.bounds import rare_event_floor, refuted_by
from mitrain.document import rounded_up
from mitrain.estimate import Bound
from mitrain.findings import Findings
from mitrain.notices import Notice, joined
from mitrain.render.report_data import ReportData
from mitrain.render.summary import PLAIN, leakage_line, loss_lines
from mitrain.runs.runs import Runs


def choose(
    runs: Runs, findings: Findings, bounds: Mapping[str, Bound], caveats: Sequence[Notice]
) -> tuple[dict[str, Bound], tuple[str, ...]]:
    """Return the bounds with their caveats, and the ranked keys. Add warnings and notes to `findings`.

    The best bound, and any that could replace it, is widened to cover events too rare to show in the runs.
    """
    # Only the catalog's bounds on the gap that need no model of W are ranked.
    modelled = {name for name, quantity in QUANTITIES.items() if quantity.modelled}
    own = {entry.key for entry in ENTRIES if not modelled & {*entry.needs, *entry.uses}}
    usable = [key for key, b in bounds.items() if key in own and b.status != "unavailable" and b.on == "expected_gap"]
    marked = dict(bounds)

    def rank(key: str) -> tuple[tuple[bool, ...], float]:
        """Less is better: of another n, vacuous, tested on trained rows, from pooled losses; and then the upper end."""
        b = marked[key]
        reuses_rows = runs.setup.population == "table" and not runs.designs[b.design].holds_out
        return (runs.n_of(b.design) != runs.setup.n, b.status != "ok", reuses_rows, is_pooled(b.uses)), b.high

    ranked = sorted(usable, key=rank)
    quotable = [key for key in ranked if runs.n_of(bounds[key].design) == runs.setup.n]
    floor = rare_event_floor(runs.beside(runs.lead), findings, marked[quotable[0]] if quotable else None)
    for _, peers in groupby(quotable, key=lambda key: rank(key)[0]):
        keys = list(peers)
        for key in keys:
            bound = marked[key]
            # Skip constants, which have no sampling error, and refuted bounds, since widening would hide the fault.
            if (bound.low < bound.high or not bound.high) and not refuted_by(bound, findings.designs):
                bound = floor(bound)
                marked[key] = replace(bound, caveats=(*bound.caveats, *caveats))
        if any(marked[key].status == "ok" for key in keys):
            break
    return marked, tuple(sorted(ranked, key=rank))


def conclusion(audit: ReportData) -> str:
    best, n = audit.bounds.get(audit.headline or ""), audit.runs.n_of(audit.main_design)
    measured = [Notice("gap_measured", gap=PLAIN.bracketed(audit.designs[audit.main_design].gap))]
    if (loss := audit.runs.setup.loss).clipped and loss.range:
        share = 100 * (audit.runs.clipped_fraction or 0)
        measured.append(Notice("loss_clipped", low=loss.range[0], high=loss.range[1], share=share))
    if best:
        claim = Notice("bound_is", n=n, most=PLAIN.number(rounded_up(best.high)), title=best.title)
        return joined(Notice("no_information") if _is_silent(audit, n) else "", claim, *best.caveats, *measured)
    vacuous = any(b.status == "vacuous" and audit.runs.n_of(b.design) == n for b in audit.bounds.values())
    code = "bounds_contradicted" if audit.contradicted else "all_vacuous" if vacuous else "no_bound"
    withheld = (text for bound in audit.bounds.values() if bound.status == "unavailable" for text in bound.caveats)
    return joined(Notice(code, n=n), *dict.fromkeys(withheld), *measured)


def _is_silent(audit: ReportData, n: int) -> bool:
    """Whether e-CMI may be zero. A clear gap or a successful attack proves information, whatever its estimate says."""
    found = audit.information.get("e_cmi" + ROUNDED, audit.information.get("e_cmi"))
    if found is None or audit.runs.n_of("supersample") != n or found.kind not in ("exact", "estimate") or found.low > 0:
        return False
    attacked = "membership" in audit.sections and audit.sections["membership"].json["detected"]
    return not attacked and all(each.gap.low <= 0 <= each.gap.high for each in audit.designs.values())


def verdict(audit: ReportData) -> str:
    (measure, test), _, (_, gap) = loss_lines(audit)
    scores = [Notice("score_is", name=name, test=PLAIN.bracketed(x.test)) for name, x in audit.scores.items()]
    return joined(*scores[:1], Notice("verdict_test", measure=measure, test=test, gap=gap, leakage=leakage_line(audit)))
