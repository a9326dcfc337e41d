"""A document's tables as Markdown, LaTeX and CSV. Users' text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from mitrain.document import Cell, Document, Measured, as_interval, cell_parts, cell_text, is_numeric, printable
from mitrain.render.legend import glossary

# What fits LaTeX's article class in small type: characters on a line, and rows of up to two lines on a page.
LATEX_LINE, LATEX_ROWS = 80, 22


def markdown(document: Document) -> str:
    blocks = [f"# {_markdown(document.title)}", *map(_markdown, (document.verdict, document.conclusion))]
    blocks.append(_bullets(f"{label}: {cell_text(cell)}" for label, cell in document.facts))
    for table in document.tables:
        head, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in (table.columns, *table.rows))
        lines = [head, "| --- " * len(table.columns) + "|", *rows]
        blocks += [f"## {_markdown(table.title)}", "\n".join(lines), _bullets(table.notes)]
    terms = [f"{symbol}: {meaning}" for symbol, meaning in glossary(document)]
    for heading, lines in (("Warnings", [*document.warnings]), ("Notes", [*document.notes]), ("Terms", terms)):
        if lines:
            blocks += [f"## {heading}", _bullets(lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown(cell: Cell) -> str:
    text = cell_text(cell)
    return text if is_numeric(cell) else re.sub(r"([\\`*_\[\]<>|~$&#]|^[-+])", r"\\\1", text)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_markdown(line)}" for line in lines)


def latex(document: Document) -> str:
    """Return a `table` environment for each table. Sentences become comments, since an author writes the caption."""
    lines = [r"% Needs \usepackage{booktabs}."]
    lines += [f"% {latex_text(text)}" for text in (document.conclusion, *document.warnings)]
    for table in document.tables:
        for start in range(0, len(table.rows), LATEX_ROWS):
            cells = [table.columns, *table.rows[start : start + LATEX_ROWS]]
            head, *rows = ([*map(_latex_cell, row)] for row in cells)
            lines += ["", r"\begin{table}", r"  \centering\small\setlength{\tabcolsep}{3pt}"]
            lines.append(rf"  \caption{{{latex_text(table.title.rstrip('.'))}{', continued' if start else ''}.}}")
            lines += [f"  % {latex_text(note)}" for note in table.notes]
            lines += [*tabular(_latex_layout(cells), head, rows), r"\end{table}"]
    return "\n".join(lines) + "\n"


def tabular(layout: str, head: Sequence[str], rows: Iterable[Sequence[str]], align: str = r"\raggedright") -> list[str]:
    """Return the lines of a booktabs table of cells in LaTeX. `align` is for all columns but the first."""
    first, *body = (r"    \raggedright " + f" & {align} ".join(row) + r" \tabularnewline" for row in (head, *rows))
    ruled = [r"    \toprule", first, r"    \midrule", *body, r"    \bottomrule"]
    return [rf"  \begin{{tabular}}{{{layout}}}", *ruled, r"  \end{tabular}"]


def _latex_layout(rows: Sequence[Sequence[Cell]]) -> str:
    """Columns wrap only if the table is too wide. Each then gets its longest word, and a share of what is left."""
    natural, least = [], []
    for column in zip(*rows, strict=True):
        pieces = (cell_parts(cell) if is_numeric(cell) else cell_text(cell).split() for cell in column)
        natural.append(max(len(cell_text(cell)) for cell in column) + 3)
        least.append(max(map(len, chain(*pieces)), default=0) + 3)
    if sum(natural) <= LATEX_LINE:
        return "l" * len(natural)
    slack = max(LATEX_LINE - sum(least), 0) / max(sum(natural) - sum(least), 1)
    widths = [low + slack * (high - low) for low, high in zip(least, natural, strict=True)]
    return "".join(rf"p{{\dimexpr{1000 * width // sum(widths) / 1000}\linewidth-2\tabcolsep}}" for width in widths)


def _latex_cell(cell: Cell) -> str:
    if not is_numeric(cell) or cell_text(cell) == cell_text(None):
        return latex_text(cell_text(cell))
    return " ".join(latex_number(part) for part in cell_parts(cell) if part)


def latex_number(text: str) -> str:
    """Return a number or an interval, as a report writes it, in LaTeX."""
    text = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", text)
    return f"${text}$".replace(",", "{,}").replace("∞", r"\infty").replace(" to ", "$ to $")


def _greek_name(letter: str) -> str:
    return unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")


_LATEX_MATH = {
    "<": "<", ">": ">", "|": "|", "≤": r"\le", "≥": r"\ge", "≠": r"\ne", "≈": r"\approx", "±": r"\pm", "×": r"\times",
    "·": r"\cdot", "−": "-", "∞": r"\infty", "√": r"\surd", "‖": r"\|", "→": r"\to", "∝": r"\propto", "∈": r"\in",
    "∏": r"\prod", "∑": r"\sum", "∫": r"\int", "∇": r"\nabla", "ℓ": r"\ell", "½": r"\frac{1}{2}", "′": "'",
    "⌈": r"\lceil", "⌉": r"\rceil", "\u0302": r"\hat{}",
}  # fmt: skip
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: f"${command}$" for sign, command in _LATEX_MATH.items()},
    **{letter: f"$\\{_greek_name(letter)}$" for letter in "αβγδεζηθικλμνξπρστυφχψω"},
    **{letter: f"$\\{_greek_name(letter).title()}$" for letter in "ΓΔΘΛΞΠΣΦΨΩ"},
    **{raised: f"$^{{{plain}}}$" for raised, plain in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ", "0123456789-n", strict=True)},
    **{lowered: f"$_{{{plain}}}$" for lowered, plain in zip("₀₁₂₃₄₅₆₇₈₉ᵢₜ", "0123456789it", strict=True)},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "–": "--",
}


def latex_text(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def csv_text(document: Document) -> str:
    """Every table in one sheet, with all digits. Where there are several, the first column names a row's table."""
    import pandas as pd

    records = []
    for table in document.tables:
        for row in table.rows:
            record: dict[str, object] = {"table": table.title} if len(document.tables) > 1 else {}
            for name, cell in zip(table.columns, row, strict=True):
                while name in record:
                    name += "'"
                ends = as_interval(cell) if isinstance(cell, Measured) else [cell]
                record.update(zip((name, f"{name} low", f"{name} high"), ends, strict=False))
            records.append(record)
    return spreadsheet(pd.DataFrame(records, dtype=object))


def spreadsheet(frame: Any, line_end: str = "\r\n") -> str:
    """Return a frame as CSV in which no text can act as a formula: any that could gets a leading apostrophe."""

    def guarded(cell: object) -> object:
        could_run = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+@-]", cell)
        return f"'{cell}" if could_run and not re.fullmatch(r"[-+]?\d+(\.\d+)?", str(cell)) else cell

    rows = [map(guarded, row) for row in (frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy())]
    csv.writer(buffer := io.StringIO(), lineterminator=line_end).writerows(rows)
    return buffer.getvalue()
