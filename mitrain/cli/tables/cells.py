"""Reads the cells of delimited text, and finds the header and the end of a table in any format."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat, zip_longest
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from mitrain.cli.options import FileFormat
from mitrain.errors import InputError, listed
from mitrain.notices import Notice

LIMITS = {"bytes": 500_000_000, "cells": 50_000_000, "rows": 10_000_000, "columns": 500_000, "line": 20_000_000}
HEADER_ROWS = 30
NUMBER = re.compile(r"(?i)[-+]?((\d++\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)")
_PREVIEW_ROWS = 2000
_SEPARATORS = (",", ";", "\t", "|")
_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+(?:'(.+?)'|"(.+?)"|([^\s{]+))\s*(\{?)""")
# A comment, a value in either kind of quote, a bare value, or an open quote, which then counts as a value too many.
_ARFF_VALUE = re.compile(r"""%.*|'((?:\\.|[^'\\])*+)'|"((?:\\.|[^"\\])*+)"|(['"]|[^\s,%]+)""")

Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Cells:
    """A table before its columns have types. The index holds each row's line in the file, or its position.

    `text` and `missing` are what the file itself declares, in the sense of the options. `misfits` are the lines
    with too few or too many values, which are an error unless they turn out to be notes or totals.
    """

    frame: pd.DataFrame
    place: str = "line"
    sep: str | None = None
    text: Sequence[str] = ()
    missing: Sequence[str] = ()
    warnings: Sequence[Notice] = ()
    misfits: Sequence[int] = ()


def column_named(name: str, columns: Iterable[Any]) -> str:
    """The column that a name means, whatever its letter case and spaces. An unnamed column goes by its number."""
    names = [str(column) for column in columns]
    matches = [name] if name in names else [names[at] for at in positions_of([name], names)]
    if len(matches) != 1:
        choices = listed([*map(repr, matches or names)], 30)
        raise InputError(Notice("several_columns" if matches else "not_a_column", name=name, choices=choices))
    return matches[0]


def positions_of(names: Iterable[str], columns: Sequence[str]) -> list[int]:
    plain = {_plain(form) for name in names for form in (name, f"column {name}")}
    return [at for at, column in enumerate(columns) if _plain(column) in plain]


def _plain(name: Any) -> str:
    return "".join(normalize("NFC", str(name)).replace("\ufeff", "").replace("_", " ").split()).casefold()


def header_row(rows: Rows, wanted: str, reading: FileFormat) -> int | None:
    """Return the header's index: the first row that names `wanted` and is no title. -1: --header 0. None: no match."""
    if reading.header is not None:
        return reading.header - 1 if reading.header <= len(rows) and any(map(width, rows)) else None
    name = f"\0{_plain(wanted)}\0"
    naming = [at for at, row in enumerate(rows[:HEADER_ROWS]) if name in _plain("\0".join(["", *map(str, row), ""]))]
    widest = max((width(rows[at]) for at in naming), default=0)
    return next((at for at in naming if 2 * width(rows[at]) > widest), None)


def width(row: Sequence[Any]) -> int:
    return next((at for at in range(len(row), 0, -1) if str(row[at - 1]).strip()), 0)


def no_header(path: Path, wanted: str, rows: Iterable[Sequence[Any]], option: str) -> InputError:
    widest = max(rows, key=width, default=())
    names = listed([repr(str(cell).strip()[:40]) for cell in widest], 30)
    code = "no_header" if width(widest) else "empty_file"
    return InputError(Notice(code, rows=HEADER_ROWS, file=path.name, wanted=wanted, names=names, option=option))


def header_of(rows: Rows, at: int, wanted: str, reading: FileFormat) -> Sequence[Any]:
    """The names in the header, which must not be a row of data that happens to hold the wanted name."""
    if at < 0:
        return [""] * max(map(len, rows))
    columns = zip_longest(*(map(str.strip, map(str, row)) for row in rows[at:]), fillvalue="")
    values = [name for name, *below in columns if name and (name in below or NUMBER.fullmatch(name))]
    # Years, wavelengths and pandas' default names rise in equal steps.
    steps = np.diff([float(value) for value in values if NUMBER.fullmatch(value)])
    counts_up = len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0])
    like_data = _plain(wanted) in map(_plain, values) and 2 * len(values) > width(rows[at]) and not counts_up
    if like_data and reading.header is None:
        raise InputError(Notice("header_like_data", row=at + 1, wanted=wanted, values=listed(rows[at], 8)))
    return rows[at]


def unique_names(header: Sequence[Any]) -> list[str]:
    names = [" ".join(str(name).lstrip("\ufeff").split()) or f"column {at + 1}" for at, name in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(Notice("repeated_column", name=repeated[0]))
    return names


def without_footer(cells: Cells) -> Cells:
    """Return the table without trailing notes: text that fills one cell, or a short row below an empty one."""
    filled = cells.frame.notna().to_numpy()
    rows, columns = np.flatnonzero(filled.any(axis=1)), np.flatnonzero(filled.any(axis=0))
    if len(columns) < 2 or cells.place == "position":
        return cells
    first, gaps = cells.frame.iloc[:, columns[0]], np.flatnonzero(np.diff(cells.frame.index[rows]) > 1)
    apart = rows[min(gaps[rows[gaps] >= np.flatnonzero(filled[:, columns[-1]])[-1]], default=len(rows)) + 1 :]
    end = len(filled)
    for at in rows[: -HEADER_ROWS - 1 : -1]:
        cell = first.iloc[at]
        is_note = isinstance(cell, str) and re.search(r"[^\W\d]|^\W+$", cell) and not NUMBER.fullmatch(cell.strip())
        if not (is_note and (at in apart or filled[at].sum() == 1) and first.iloc[:at].ne(cell).all()):
            break
        end = at
    if end == len(filled):
        return cells
    warning = Notice("footer_left_out", place=cells.place, first=first.index[end])
    return replace(cells, frame=cells.frame.iloc[:end], warnings=(*cells.warnings, warning))


def refuse_large(path: Path, **sizes: int) -> None:
    for measure, size in sizes.items():
        if size > (limit := LIMITS[measure]):
            measure = measure.replace("line", "characters in a line")
            raise InputError(Notice("table_too_large", file=path.name, size=size, measure=measure, limit=limit))


def read_delimited(path: Path, content: bytes, wanted: str, reading: FileFormat) -> Cells:
    head = list(islice(text_lines(content, reading), max(HEADER_ROWS, reading.header or 0) + 10))
    separators = _SEPARATORS if reading.sep is None else (reading.sep.replace("\\t", "\t"),)
    if len(separators[0]) != 1:
        raise InputError(f"--sep is {reading.sep!r}, but it must be one character, or \\t for a tab.")
    # Names and values hold spaces too, so those separate only where nothing else does.
    splits: dict[str, list[list[str]]] = {}
    for group in [separators] if reading.sep else ([sep for sep in separators if sep in "".join(head)], [" "], [","]):
        refuse_large(path, columns=max((line.count(sep) for line in head for sep in group), default=0))
        splits |= {sep: list(csv.reader(head, delimiter=sep, skipinitialspace=True)) for sep in group}
        if found := [(sep, at) for sep in group if (at := header_row(splits[sep], wanted, reading)) is not None]:
            break
    if not found:
        rows = [row for sep in separators for row in splits.get(sep, [])[:5]]
        raise no_header(path, wanted, rows, "say how the file is written with --sep or --encoding")
    sep, at = max(found, key=lambda pair: width(splits[pair[0]][pair[1]]))
    if at < 0:
        # With no names to go by, the separator is in most rows. Commas come last, since they may be decimal.
        sep = max(splits, key=lambda sep: (sum(len(row) > 1 for row in splits[sep]), sep != ","))
    return _body(path, content, header_of(splits[sep], at, wanted, reading), reading, skip=at + 1, sep=sep)


def read_arff(path: Path, content: bytes, wanted: str, reading: FileFormat) -> Cells:
    """Split rows as Weka does, then read them as CSV. SciPy and liac-arff both fail on a comment after a row."""
    lines, attributes, data = text_lines(content, reading), [], io.StringIO()
    for line in lines:
        data.write("\n")
        attributes += [found.groups("")] if (found := _ATTRIBUTE.match(line)) else []
        if line.lstrip().lower().startswith("@data"):
            break
    writer = csv.writer(data)
    for line in lines:
        values = [found[found.lastindex] for found in _ARFF_VALUE.finditer(line) if found.lastindex]
        writer.writerow([re.sub(r"\\(\W)", r"\1", value) for value in values] if "\\" in line else values)
    if not attributes or "\n{" in data.getvalue():
        raise InputError(Notice("sparse_arff", file=path.name))
    names = unique_names(["".join(name) for *name, _ in attributes])
    nominal = [name for name, (*_, brace) in zip(names, attributes, strict=True) if brace]
    as_text = FileFormat(text=[*(reading.text or ()), *nominal])
    table = _body(path, data.getvalue().encode(), names, as_text, skip=0, sep=",")
    return replace(table, text=nominal, missing=["?"])


def text_lines(content: bytes, reading: FileFormat) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), reading.encoding or "utf-8-sig")


def _body(path: Path, content: bytes, header: Sequence[str], reading: FileFormat, *, skip: int, sep: str) -> Cells:
    def rows(*, strict: bool = False) -> Any:
        return csv.reader(text_lines(content, reading), delimiter=sep, skipinitialspace=True, strict=strict)

    def read(**how: Any) -> Any:
        how |= {"skipinitialspace": True, "skip_blank_lines": False, "keep_default_na": False, "skiprows": skip}
        return pd.read_csv(text_lines(content, reading), sep=sep, names=range(most), **how)

    # pandas pads a short row, so each row's values are counted apart. Without quotes, its separators tell.
    lengths = np.fromiter(map(str.count, text_lines(content, reading), repeat(sep)), np.int32) + 1
    starts, said = np.arange(len(lengths)) + 1, list[Notice]()
    if b'"' in content or sep == " ":
        lengths = np.fromiter(map(len, rows()), np.int32)
    if len(lengths) < len(starts):
        starts, said = _first_lines(path, rows(strict=True), sep, len(header))
    starts, lengths, widths = starts[skip:], lengths[skip:], lengths[skip:]
    if not np.isin(lengths, (0, len(header))).all():
        widths = np.fromiter(map(width, rows()), np.int32)[skip:]
    if not widths.any():
        raise InputError(Notice("no_rows", file=path.name))
    refuse_large(path, columns=(most := int(lengths.max())), cells=len(lengths) * max(most, len(header)))
    # Joining chunks saves memory on a long table, but costs time for each column of a wide one.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        # The copy gathers columns into blocks, without which each step on a wide table costs as much as reading it.
        frame = read(na_values=["", "NA", "NaN", "nan"], low_memory=len(lengths) > len(header)).copy()
    # R writes a unique name before each row, and none above them.
    first, spilled = frame[0].dropna(), starts[widths > len(header)]
    if 1 < len(first) == len(spilled) and first.is_unique and (first.dtype.kind != "f" or (first % 1 == 0).all()):
        header, said = ["", *header], [*said, Notice("row_names_column")]
    names, full = unique_names(header), min(max(width(header), widths.max()), len(header))
    # Where most rows end with a separator, a row that has lost a value is still as long as the header.
    short = (widths > 0) & (widths < full) & (lengths < max(full, np.bincount(lengths[widths > 0]).argmax()))
    if texts := _misread(frame, islice(rows(), skip, skip + _PREVIEW_ROWS), names, reading, sep):
        as_written = read(na_values=[""], usecols=list(texts), dtype=object, low_memory=False)
        frame = pd.concat([frame.drop(columns=texts), as_written], axis=1).copy()
    frame = frame.reindex(columns=range(len(names))).set_axis(names, axis=1).set_axis(starts)
    return Cells(frame, sep=sep, warnings=said, misfits=starts[short | (widths > len(names))].tolist())


def _misread(frame: pd.DataFrame, head: Iterable[list[str]], names: list[str], reading: FileFormat, sep: str) -> Any:
    """Return the columns that pandas may have changed: by a leading zero, a word such as NA, or the dot in 1.250."""
    others, floats = frame.select_dtypes(exclude="number"), frame.select_dtypes(float)
    found = {at for at, column in others.items() if column.hasnans or pd.api.types.infer_dtype(column) != "string"}
    if texts := reading.text:
        found.update(positions_of({*texts, *",".join(texts).split(",")} - {""}, names[: frame.shape[1]]))
    for row in (row for row in head if re.search(r"\n0\d", "\n".join(["", *row]))):
        found.update(at for at, cell in enumerate(row) if cell[:1] == "0" and cell[1:].rstrip().isdecimal())
    if sep == ";" or reading.decimal == "," or reading.thousands == ".":
        return found.union(floats)
    if sep == ",":
        return found
    sizes = np.nan_to_num(abs(floats.to_numpy()))
    shows_point = ((sizes % 1 > 0) & ((sizes < 1) | (sizes != sizes.clip(0, 1000).round(3)))).any()
    return found if shows_point else found.union(floats)


def _first_lines(path: Path, reader: Any, sep: str, n_columns: int) -> tuple[Any, list[Notice]]:
    """Return the line on which each row starts, and a warning if the cells that span lines all look like rows."""
    starts, like_rows = [1], {}
    try:
        for row in reader:
            if breaks := reader.line_num - starts[-1]:
                like_rows[starts[-1]] = "".join(row).count(sep) == breaks * (n_columns - 1)
            starts.append(reader.line_num + 1)
    except csv.Error as error:
        raise InputError(Notice("open_quote", line=starts[-1], file=path.name)) from error
    said = [Notice("quoted_cell_spans_rows", line=min(like_rows))] if all(like_rows.values()) else []
    return np.array(starts[:-1]), said
