"""Picked bounds as a LaTeX table for one column of a paper, and the references that it cites."""

import math
import os
import re
import textwrap
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple

from mitrain.catalog import is_modelled, is_pooled
from mitrain.catalog.bibliography import SOURCES
from mitrain.catalog.theorem import DERIVED
from mitrain.designs.design import design_name
from mitrain.document import Measured, printable
from mitrain.errors import InputError, listed
from mitrain.estimate import Bound
from mitrain.notices import Notice
from mitrain.render.audit_charts import distinct, title_along
from mitrain.render.exports import latex_number, latex_text, tabular
from mitrain.render.report_data import ReportData
from mitrain.render.result import check_destination, write_whole
from mitrain.render.summary import PLAIN, short_names

# Widths in ems. A line is 216 pt in 9 pt type; the narrowest column in common use, ACL's, has 219 pt.
LINE, LONGEST_NAMES, DIGIT, POINT, LETTER, PADDING = 24.0, 6.0, 0.52, 0.3, 0.6, 0.7
# Lines in one float, which leaves a third of a page for its caption and notes.
MOST_LINES = 36
ABSENT = "--"
_NOTE_TYPE = r"\fontsize{8}{9.5}\selectfont"
_KEYS = {source.cited: key for key, source in SOURCES.items()}
_TARGETS = {"expected_gap": "Gap", "expected_risk": "Test loss", "model_risk": "Risk"}
_FOOTNOTES = {
    r"\dagger": "Vacuous.",
    r"\ddagger": "Raised to what the runs cannot rule out; the theorem gave less.",
    r"\ast": "From pooled losses, so it nearly restates the measurement.",
    r"\circ": "Assumes that the weights are Gaussian.",
    "!": "Unreliable: a bound of this audit fell below what it should bound.",
}


@dataclass(frozen=True)
class Study:
    """Audits by the names of their settings, and what was varied. An ERM audit adds its `usual` bounds and its δ."""

    settings: Mapping[str, ReportData]
    over: str = ""
    usual: Sequence[str] | None = None
    delta: float | None = None

    def usual_keys(self) -> Sequence[str]:
        """Return `usual`, or else the headlines and the few bounds of the leading design that differ."""
        audits = self.settings.values()
        ranked = [{key: a.bounds[key] for key in a.ranking if a.bounds[key].design == a.gap_design} for a in audits]
        return self.usual or [*(audit.headline for audit in audits if audit.headline), *distinct(ranked)]

    def picked(self, keys: Iterable[str]) -> dict[str, Bound]:
        """Return each key's bound at a setting where it applies."""
        every = [pair for setting in self.settings.values() for pair in setting.bounds.items()]
        known, usable = dict(every), {key: bound for key, bound in every if bound.status != "unavailable"}
        check_keys(keys := [keys] if isinstance(keys, str) else list(keys), known, usable)
        if absent := [key for key in keys if key not in usable]:
            raise InputError(Notice("bound_not_shown", key=absent[0], reason=known[absent[0]].reason))
        return {key: usable[key] for key in keys}

    def along(self, key: str) -> list[tuple[ReportData, Bound]]:
        """Return the settings at which a bound applies, each with that bound."""
        found = ((setting, setting.bounds.get(key)) for setting in self.settings.values())
        return [(setting, bound) for setting, bound in found if bound and bound.status != "unavailable"]


class Series(NamedTuple):
    """One quantity at every setting, in LaTeX. A bound has a `theorem`, and a measurement may name its `design`."""

    quantity: str
    entries: Sequence[str]
    design: str = ""
    theorem: str = ""


def check_paper(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Return the files of the table and its references. A folder shares one, since BibTeX refuses repeated entries."""
    table = check_destination(path, (".tex",))
    return table, check_destination(table.with_name("mitrain.bib"), (".bib",))


def check_keys(keys: Iterable[str], known: Collection[str], usable: Collection[str]) -> None:
    for key in keys:
        if not isinstance(key, str) or key not in known:
            raise InputError(Notice("no_such_bound", key=key, choices=listed([*usable], len(known)) or "none applies"))


def write_paper(study: Study, path: str | os.PathLike[str], keys: Iterable[str] | None) -> Path:
    table, references = check_paper(path)
    picked = study.picked(study.usual_keys() if keys is None else keys)
    cited = dict.fromkeys(_KEYS[name] for bound in picked.values() for name in _sources(bound) if name in _KEYS)
    held = references.read_bytes() if references.exists() else b""
    added = "".join(f"\n{SOURCES[key].bibtex(key)}\n" for key in cited if f"{{{key},".encode() not in held)
    write_whole(table, "\n".join(_lines(study, picked, re.sub(r"[^A-Za-z0-9_]+", "-", table.stem))) + "\n")
    write_whole(references, held + added.encode())
    return table


def _sources(bound: Bound) -> list[str]:
    return [name.strip() for name in bound.reference.removeprefix(DERIVED).split(";") if name.strip()]


def _lines(study: Study, picked: Mapping[str, Bound], label: str) -> Iterator[str]:
    """Yield comments for the author, and one `table`, which goes on in others only if it would outgrow a page."""
    yield r"% Needs \usepackage{booktabs}, and mitrain.bib in your \bibliography."
    yield from (f"% {latex_text(text)}" for text in dict.fromkeys(_remarks(study, picked)))
    series, names = list(_series(study, picked)), [*short_names(study.settings).values()]
    pages, room = list[list[str]](), 0
    for height, panel in _across(study.over, names, series) if study.over else _down(series):
        if height > room:
            pages.append([])
            room = MOST_LINES
        pages[-1] += panel
        room -= height
    n, *others = {audit.runs.setup.n for audit in study.settings.values()}
    caption = "Generalization gap" + (" and bounds" if picked else "") + ("" if others else f" at $n = {n}$")
    for number, page in enumerate(pages, 1):
        continued, suffix = (", continued", f"-{number}") if number > 1 else ("", "")
        yield from (r"\begin{table}", rf"  \caption{{{caption}{continued}.}}", rf"  \label{{tab:{label}{suffix}}}")
        yield r"  \fontsize{9}{11}\selectfont\raggedright\setlength{\tabcolsep}{3pt}\smallskip"
        yield r"  \ifdefined\citep\let\cite\citep\fi"
        yield from (*page, f"  {_NOTE_TYPE}", *_notes(study, picked, series), r"  \par", r"\end{table}")


def _remarks(study: Study, picked: Mapping[str, Bound]) -> Iterator[str]:
    """Yield what the author should know before they quote the table."""
    said = {name: (a.runs.setup.learner, a.conclusion, *a.warnings, *a.notes) for name, a in study.settings.items()}
    shared = set.intersection(*map(set, said.values()))
    yield from (text if text in shared else f"{name}: {text}" for name in said for text in said[name])
    for _, bound in (pair for key in picked for pair in study.along(key)):
        if bound.assumes:
            yield f"{bound.title} assumes: {'; '.join(bound.assumes)}."
        yield from (f"{bound.title}: {text}" for text in bound.caveats)


def _notes(study: Study, picked: Mapping[str, Bound], series: Sequence[Series]) -> list[str]:
    named, entries = {each.design for each in series if each.design}, [x for each in series for x in each.entries]
    audits = [*study.settings.values()]
    leads = " or ".join(dict.fromkeys(design_name(audit.gap_design) for audit in audits))
    losses, first = " or ".join(dict.fromkeys(map(_loss_name, audits))), audits[0].runs
    notes = [f"Loss: {losses}. Design: {leads}{', unless named' if named else ''}."]
    notes.append(f"± spans the {100 * audits[0].confidence:g}% interval.")
    others = [design for design in first.designs if design in named and first.n_of(design) != first.setup.n]
    notes += [f"The {design_name(design)} design has n = {first.n_of(design):,}." for design in others]
    if picked:
        notes.append("A bound is the upper end of its interval, rounded up.")
    if study.delta is not None and any(bound.on == "model_risk" for bound in picked.values()):
        notes.append(f"Risk bounds are of one model, with probability {1 - study.delta:g}, averaged over samples.")
    if ABSENT in entries:
        notes.append("A dash means that it does not apply.")
    footnotes = [f"$^{{{sign}}}${text}" for sign, text in _FOOTNOTES.items() if sign in "".join(entries)]
    return [f"  {note}" for note in (latex_text(" ".join(notes)), *footnotes)]


def _loss_name(audit: ReportData) -> str:
    loss = audit.runs.setup.loss
    clipping = ", clipped to [{:.4g}, {:.4g}]".format(*loss.range) if loss.clipped and loss.range else ""
    return loss.name.replace("zero_one", "0-1").replace("_", " ") + clipping


def _series(study: Study, picked: Mapping[str, Bound]) -> Iterator[Series]:
    """Yield each bound after the measured gap or loss of its own design. The leading design has no name."""

    def measured(part: str, title: str, design: str) -> Series:
        found = (setting.designs.get(design or setting.gap_design) for setting in study.settings.values())
        return Series(title, [measurement(getattr(risks, part)) if risks else ABSENT for risks in found], design)

    groups: dict[str, list[str]] = {"": []}
    for key, example in picked.items():
        leads = all(bound.design == setting.gap_design for setting, bound in study.along(key))
        groups.setdefault("" if leads else example.design, []).append(key)
    if not study.over:
        yield measured("train", "Training loss", "")
    for design, keys in groups.items():
        on_risk = [key for key in keys if picked[key].on != "expected_gap"]
        if on_risk or not design:
            yield measured("test", "Test loss", design)
        yield from (_bounded(study, key, picked[key]) for key in on_risk)
        yield measured("gap", "Gap", design)
        yield from (_bounded(study, key, picked[key]) for key in keys if key not in on_risk)


def _bounded(study: Study, key: str, example: Bound) -> Series:
    entries = []
    for setting in study.settings.values():
        if (bound := setting.bounds.get(key)) is None or bound.status == "unavailable":
            entries.append(ABSENT)
            continue
        holds = bound.status == "vacuous", bound.raised, is_pooled(bound.uses), is_modelled(bound.uses)
        signs = "".join(compress(_FOOTNOTES, (*holds, setting.contradicted)))
        entries.append(latex_number(PLAIN.limit(bound.high, 3)) + (f"$^{{{signs}}}$" if signs else ""))
    title = title_along(bound for _, bound in study.along(key))
    title = latex_text(title + "".join(f" ({name})" for name in _sources(example) if name not in _KEYS))
    if example.reference.startswith(DERIVED):
        title += ", derived from"
    if cited := [_KEYS[name] for name in _sources(example) if name in _KEYS]:
        title += rf" \cite{{{','.join(cited)}}}"
    return Series(_TARGETS[example.on], entries, theorem=title)


def measurement(found: Measured) -> str:
    """Return the value with the digits that a report gives it, and a margin that reaches both ends of the interval."""
    if not math.isfinite(found.value):
        return ABSENT
    text = PLAIN.value(found)
    if not found.low < found.high:
        return latex_number(text)
    value = Decimal(text.replace(",", ""))
    margin = max(Decimal(str(found.high)) - value, value - Decimal(str(found.low)))
    has_decimals = margin.is_finite() and re.fullmatch(r".*\.\d+", text)
    spread = f"{margin.quantize(value, ROUND_CEILING):f}" if has_decimals else PLAIN.limit(float(margin))
    return rf"{latex_number(text)} $\pm$~{latex_number(spread)}"


def _width(pieces: Iterable[str]) -> float:
    """Return the width of a column that holds each piece of LaTeX on one line. A sign is at most two digits wide."""
    digits = max(len(re.sub(r"\\[a-z]+|-", "00", re.sub(r"[$^{}.]", "", piece))) for piece in pieces)
    return DIGIT * digits + POINT + PADDING


def _down(series: Sequence[Series]) -> Iterator[tuple[int, list[str]]]:
    """A lone audit has its quantities as rows. A citation by author and year may take a second line."""
    rows = []
    for each in series:
        name = ", ".join(filter(None, (each.quantity, design_name(each.design))))
        if each.theorem:
            name = rf"\hangindent2em\quad {'risk ' if each.quantity == 'Risk' else ''}$\le$ {each.theorem}"
        rows.append([name, *each.entries])
    return _panels(["Quantity", "Value"], rows, [_width(["Value", *(value for _, value in rows)])], row_height=2)


def _across(over: str, names: Sequence[str], series: Sequence[Series]) -> Iterator[tuple[int, list[str]]]:
    """Settings are rows. If space is short, margins go below their values, and then quantities into further panels."""
    room = LINE - min(LETTER * max(map(len, [over, *names])) + LETTER, LONGEST_NAMES)
    columns, legends = [], list[str]()
    for each in series:
        number = f"({sum(map(bool, legends)) + 1})"
        title = rf"{each.quantity}~$\le$ {number}" if each.theorem else f"{each.quantity} {design_name(each.design)}"
        columns.append([title.strip(), *each.entries])
        legends.append(each.theorem and f"{number}~{each.theorem}.")
    widths = [_width([*title.split(), *entries]) for title, *entries in columns]
    if sum(widths) > room:
        widths = [_width(" ".join(column).split()) for column in columns]
    start = 0
    while start < len(columns):
        part = slice(start, start + max(bisect(list(accumulate(widths[start:])), room), 1))
        letters = max(int((LINE - sum(widths[part])) / LETTER), 1)
        head, *rows = zip([_name(name, letters) for name in (over, *names)], *columns[part], strict=True)
        height = max(2, *(len(textwrap.wrap(name, letters)) for name in names))
        yield from _panels(head, rows, widths[part], height, [*filter(None, legends[part])])
        start = part.stop


def _name(text: str, letters: int) -> str:
    """A word that is longer than its column may break. Capitals are wider, so its pieces are shorter than that."""
    words = []
    for word in printable(text).split():
        size = max(letters // 2, 1) if len(word) + sum(map(str.isupper, word)) > letters else len(word)
        words.append(r"\allowbreak{}".join(latex_text(word[at : at + size]) for at in range(0, len(word), size)))
    return " ".join(words)


def _panels(
    head: Sequence[str], rows: Sequence[Sequence[str]], widths: list[float], row_height: int, legend: Sequence[str] = ()
) -> Iterator[tuple[int, list[str]]]:
    """Yield tabulars with their heights in lines. The first column takes what the numbers leave of the line."""
    numbers = "".join(f"p{{{width - PADDING:.2f}em}}" for width in widths)
    layout = rf"@{{}}p{{\dimexpr\linewidth-{sum(widths):.2f}em}}{numbers}@{{}}"
    frame, below = 4 + len(legend), rf"  \par\smallskip{{{_NOTE_TYPE} {' '.join(legend)}\par}}\smallskip"
    count = max((MOST_LINES - frame) // row_height, 1)
    for part in (rows[start : start + count] for start in range(0, len(rows), count)):
        yield frame + row_height * len(part), [*tabular(layout, head, part, r"\raggedleft"), below]
