"""A document in the terminal."""

import io
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, group
from rich.table import Table as Grid
from rich.text import Text

from mitrain.document import Cell, Document, Table, cell_parts, cell_text, is_numeric, printable
from mitrain.render.legend import glossary


def plain_text(document: Document) -> str:
    """The document without colour, as wide as the terminal within 80 to 120 columns."""
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 80), 120)
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(renderable(document))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


@group()
def renderable(document: Document) -> Iterator[RenderableType]:
    yield _text(document.title, "bold")
    if document.facts:
        yield _hanging([(label, cell_text(cell)) for label, cell in document.facts], "dim", gap=2)
    if not (document.summary and document.verdict):
        yield _text(document.conclusion, "bold")
    for table in document.summary or document.tables:
        if table.rows and not table.detail:
            first, *others = table.columns
            # The title takes the place of an empty first heading.
            yield from ("", _text(table.title, "bold")) if first else ("",)
            yield _Fitted(replace(table, columns=[first or table.title, *others]))
            notes = [*table.notes]
            if document.summary and table is document.summary[-1]:
                notes[-1:] = [" ".join([*notes[-1:], document.more])]
            yield from (_text(note, "dim") for note in notes)
    if document.warnings:
        yield from ("", _hanging([("Warning:", warning) for warning in document.warnings], "yellow"))
    if document.notes and not document.summary:
        yield from ("", _hanging([("-", note) for note in document.notes], "dim"))
    if not document.summary and (meanings := glossary(document)):
        yield from ("", _hanging(meanings, "dim", gap=2))


def _text(text: str, style: str = "") -> Text:
    """Rich reads markup and emoji codes in a str, but never in a Text."""
    return Text(printable(text), style=style, overflow="fold")


def _hanging(items: Sequence[tuple[str, str]], style: str, *, gap: int = 1) -> Grid:
    grid = Grid.grid(padding=(0, gap))
    for label, text in items:
        grid.add_row(_text(label, style), _text(text))
    return grid


@dataclass(frozen=True)
class _Fitted:
    """A table in which numbers do not wrap. Where space is short, each interval goes below its value."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Grid]:
        cells = list(zip(*self.table.rows, strict=True))
        numeric = [any(map(is_numeric, column)) for column in cells]
        for stacked in (False, True):
            columns = [_column(column, stacked=stacked) for column in cells]
            widths = [
                max(_needed(_text(name), whole=whole and not stacked), *(_needed(text, whole=whole) for text in column))
                for name, column, whole in zip(self.table.columns, columns, numeric, strict=True)
            ]
            if fits := sum(widths) + 2 * len(widths) - 2 <= options.max_width:
                break
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="")
        for name, width, whole in zip(self.table.columns, widths, numeric, strict=True):
            grid.add_column(_text(name), overflow="fold", width=width if whole and fits else None)
        for row in zip(*columns, strict=True):
            grid.add_row(*row)
        yield grid


def _needed(text: Text, *, whole: bool) -> int:
    """The width of the longest line, or else of the longest word that is worth keeping in one piece."""
    longest = max(map(cell_len, text.plain.splitlines() if whole else text.plain.split()), default=0)
    return longest if whole else min(longest, 14)


def _column(cells: Sequence[Cell], *, stacked: bool) -> list[Text]:
    parts = [cell_parts(cell) for cell in cells]
    # Padding the values lines up the intervals after them.
    width = max((len(value) for value, interval in parts if interval), default=0)
    gap = "\n" if stacked else " "
    return [Text.assemble(value.ljust(width), gap, (ends, "dim")) if ends else _text(value) for value, ends in parts]
