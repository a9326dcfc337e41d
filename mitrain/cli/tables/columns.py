"""Gives each column a type. A column that could be read in two ways is refused, never guessed."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import takewhile
from operator import length_hint
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from mitrain.cli.options import FileFormat
from mitrain.cli.tables.cells import NUMBER, column_named, refuse_large, without_footer
from mitrain.cli.tables.files import UNSAVED_FORMULA, read_cells
from mitrain.errors import InputError, listed
from mitrain.notices import Notice

# These mean "missing" among numbers and dates only: among words, NA may be a country and None a class.
MISSING_WORDS = ("na", "n/a", "nan", "null", "none", "#n/a", "<na>", "nat")
_SHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
_TOTAL = re.compile(r"(?i)((\S+ ){0,2}(sub-?)?(?P<total>totals?)|sum|mean|average):?")
# No three letters in a row, a capital after a small letter, or a digit between letters.
_CODE = re.compile(r"^(?!.*[^\W\d]{3})|[a-z][A-Z]|[A-Za-z]\d+[A-Za-z]")
_SWAPPED = str.maketrans(",.", ".,")
MOST_CATEGORIES = 50
# Names of people and places have up to two words, and are categories.
_FEWEST_WORDS = 3
_NUMBER_CELLS = ("integer", "floating", "mixed-integer-float", "decimal")
_FORMATTED_NUMBER = r"[-+(<>~'$€£¥\s]*([A-Z]{3}\s)?[.,]?\d[\d.,'’\s]{0,40}([eE][-+]?\d+)?[-)%$€£¥\s]*(\s[A-Z]{3})?"
_WITH_UNIT = re.compile(r"([-+−]?[.,]?\d(?:[\d.,'’\s]*\d)?)\s*((?:[^\W\d]|°)(?:[^\W\d]|[/²³.])*|(?<=\s)[a-z/]+[23])")
_ISO_DATE = r"\d{4}[-/]\d\d[-/]\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:?\d\d)?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = rf"(?i)(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})\b.*"

# Numbers as floats, or text as objects, with NaN where a cell is missing. pandas' own columns are slow by the thousand.
Column = NDArray[Any]


@dataclass(frozen=True)
class TypedTable:
    """Numbers and dates as floats (dates in days), text as strings, and NaN where a cell is missing.

    The index holds each row's `place` in the file. `row_names` is the column of them that R or pandas wrote.
    """

    frame: pd.DataFrame
    kinds: dict[str, str]
    place: str
    row_names: pd.Series[Any] | None = None
    warnings: Sequence[Notice] = ()

    def refuse_missing(self, name: str, role: str) -> None:
        if len(empty := self.frame.index[self.frame[name].isna()]):
            where = {"count": len(empty), "rows": len(self.frame), "place": self.place, "first": empty[0]}
            raise InputError(Notice("empty_cells", role=role, name=name, **where))


def read_table(path: Path, wanted: Sequence[str], reading: FileFormat, *, drop: Sequence[str] | None) -> TypedTable:
    """All columns but those in `drop`, or with `drop=None` only the wanted ones."""
    cells = without_footer(read_cells(path, wanted[0], reading))
    missing = {"", *_SHEET_ERRORS, *(reading.missing or ()), *cells.missing}
    columns, places = _trimmed(path, cells.frame, missing), cells.frame.index.to_numpy()
    named = {column_named(name, columns) for name in wanted}
    as_written, dropped = _columns(reading.text or (), columns), _columns(drop or (), columns)
    as_text = as_written | set(cells.text)
    if needed := dropped & named:
        raise InputError(Notice("dropped_but_needed", name=min(needed)))
    filled: Any = np.array([column == column for column in columns.values()])
    totals = [places[at] for at in _named_totals(columns, np.flatnonzero(filled.any(axis=0)))]
    if misfits := cells.misfits and set(cells.misfits).intersection(places).difference(totals):
        raise InputError(Notice("misfit_line", line=min(misfits), file=path.name, sep=cells.sep))
    if not (rows := filled.any(axis=0) & ~np.isin(places, totals)).any():
        raise InputError(Notice("no_rows", file=path.name))
    used = [name for name, any_value in zip(columns, filled.any(axis=1), strict=True) if any_value or name in named]
    columns, places, row_names = {name: columns[name][rows] for name in used}, places[rows], None
    if "column 1" in columns.keys() - named - as_text and reading.header != 0:
        first = pd.Series(_words(columns["column 1"]), places).fillna("").astype(str).str.removesuffix(".0")
        if first.is_unique and not first.str.fullmatch(r"-?\d*\.\d+").any():
            row_names, dropped = first, dropped | {"column 1"}
    columns = {name: columns[name] for name in used if name in named or (drop is not None and name not in dropped)}

    def refusal(name: str, code: str, cell: Any, **more: str) -> InputError:
        at = places[np.argmax(columns[name] == cell)]
        return InputError(Notice(code, name=name, cell=str(cell)[:40], place=cells.place, at=at, **more))

    point = _decimal_mark([columns[name] for name in columns if name not in as_text], cells.sep, reading)
    markers = _numbers([*missing, *(_with_a_point(word, point, reading.thousands) for word in missing)])
    kinds, typed, said = dict.fromkeys(columns, "number"), dict(columns), list(cells.warnings)
    for name in (name for name in columns if name in as_text or columns[name].dtype == object):
        if UNSAVED_FORMULA in (words := _words(columns[name])):
            raise refusal(name, "unsaved_formulas", UNSAVED_FORMULA)
        read = ("text", words, None) if name in as_text else _typed(words, point, reading, partial(refusal, name))
        kinds[name], typed[name], unit = read
        said += [Notice("unit_dropped", name=name, unit=unit)] if unit else []
        # The labels of a wanted column become an array in which each is as wide as the longest.
        refuse_large(path, bytes=len(words) * max(map(length_hint, typed[name])) if name in named else 0)
        if name not in as_written and (kinds[name] == "text" or (kinds[name] == "free text" and name in named)):
            merged, others = one_spelling(typed[name])
            # In a code, such as the genotypes Aa and aa, the case may be the meaning.
            cased = (word for word in others if word.casefold() == others[word].casefold())
            codes = [word for word in cased if _CODE.search(word) or _CODE.search(others[word])]
            if codes and name in named:
                raise refusal(name, "cased_codes", codes[0])
            if others and not codes:
                typed[name] = merged
                said.append(Notice("spellings_merged", name=name, labels=listed([*map(repr, others)])))
    numeric = [name for name, kind in kinds.items() if kind == "number"]
    numbers = np.array([typed.pop(name) for name in numeric], float).reshape(-1, len(places))
    numbers[np.isin(numbers, markers)] = np.nan
    for column, at in np.argwhere(np.isinf(numbers)):
        raise refusal(numeric[column], "infinite_cells", columns[numeric[column]][at])
    frame = pd.concat([pd.DataFrame(numbers.T, places, numeric, copy=False), pd.DataFrame(typed, places)], axis=1)
    if sums := [places[at] for at in (0, -1) if _sums_the_others(numbers, at)]:
        frame, row_names = frame.drop(sums), None if row_names is None else row_names.drop(sums)
    said += [Notice("totals_left_out", place=cells.place, where=listed(totals + sums))] if totals or sums else []
    return TypedTable(frame[list(kinds)], kinds, cells.place, row_names, said)


def _named_totals(columns: dict[str, Column], rows: NDArray[np.intp]) -> list[int]:
    """Return the rows at either end that alone in their column say "Total" or the like, and their subtotals.

    The word may also be a real value. So such a row must have an empty cell, or numbers that sum up other rows.
    """
    found: set[int] = set()
    for column in (column for column in columns.values() if column.dtype == object):
        ends = [at for at in (*rows[:1], *rows[-3:]) if _TOTAL.fullmatch(str(column[at]))]
        if ends := [at for at in ends if (column == column[at]).sum() == 1]:
            named = [at for at in rows if at in ends or ((said := _TOTAL.fullmatch(str(column[at]))) and said["total"])]
            totals = _summaries(columns, named, np.setdiff1d(rows, named))
            found.update(totals if set(totals) & set(ends) else ())
    return sorted(found)


def _summaries(columns: dict[str, Column], named: list[int], data: NDArray[np.intp]) -> list[int]:
    """Return the named rows that lack a cell which all data have, or sum up all data or a block beside them."""
    gaps = np.any([column != column for column in columns.values() if (column == column)[data].all()], axis=0)
    # Without their marks numbers still add up, whichever mark is decimal, if they have equally many places.
    cells = pd.DataFrame(columns)
    ways = cells.replace(r"[^\w-]", "", regex=True), cells.replace(",", ".", regex=True)
    numbers = np.array([way.apply(pd.to_numeric, errors="coerce").T for way in ways], float)
    blocks = np.split(data, data.searchsorted(named))

    def sums_up(at: int, block: NDArray[np.intp]) -> bool:
        row, sums, counts = numbers[..., at], np.nansum(numbers[..., block], 2), np.isfinite(numbers[..., block]).sum(2)
        fits = (np.isclose(row, sums, 1e-3, 0) | np.isclose(row * counts, sums, 1e-2, 0)) & (sums != 0)
        return 2 * int(fits.any(axis=0).sum()) >= max(1, (abs(row) > 0).any(axis=0).sum())

    sums = [any(sums_up(at, block) for block in (data, *blocks[k : k + 2])) for k, at in enumerate(named)]
    return [at for at, is_sum in zip(named, sums, strict=True) if is_sum or (gaps.ndim and gaps[at])]


def _sums_the_others(numbers: Column, at: int) -> bool:
    """Return whether most numbers of a row are their column's sum or mean, with one sum above all its terms."""
    row, others = numbers[:, at], numbers[:, 1:] if at == 0 else numbers[:, :-1]
    sums, terms = np.nansum(others, axis=1), (abs(others) > 0).sum(axis=1)
    is_sum = np.isclose(row, sums, rtol=1e-3, atol=0) & (terms > 3)
    is_mean = np.isclose(row * (others == others).sum(axis=1), sums, rtol=1e-2, atol=0) & (row != 0)
    stands_out = is_sum & ~(abs(others) >= abs(row[:, None])).any(axis=1)
    return bool(stands_out.any() and 2 * (is_sum | is_mean).sum() > (abs(row) > 0).sum())


def one_spelling(column: Column) -> tuple[Column, dict[str, str]]:
    """Spell labels that differ only by case, spaces or a final stop in their commonest way, and return the changes."""
    usual: dict[str, str] = {}
    words = Counter(column[column == column]).most_common()
    # A space between digits parts two numbers: "1 12" is not "11 2".
    plain = {word: re.sub(r"(?<!\d)\s|\s(?!\d)", "", " ".join(word.casefold().split())) for word, _ in words}
    spelling = {word: usual.setdefault(key.removesuffix("."), word) for word, key in plain.items()}
    others = {word: chosen for word, chosen in spelling.items() if word != chosen}
    return np.array([others.get(word, word) for word in column], object) if others else column, others


def _columns(names: Sequence[str], columns: dict[str, Column]) -> set[str]:
    """The columns meant by names that may also be lists with commas."""
    return {column_named(part, columns) for name in names for part in ([name] if name in columns else name.split(","))}


def _numbers(words: Iterable[str]) -> list[float]:
    return [float(word) for word in words if NUMBER.fullmatch(word)]


def _words(column: Column) -> Column:
    if pd.api.types.infer_dtype(column) == "string":
        return column
    return np.where(pd.isna(column), np.nan, np.frompyfunc(str, 1, 1)(column))


def _trimmed(path: Path, frame: pd.DataFrame, missing: set[str]) -> dict[str, Column]:
    columns = dict.fromkeys(frame.columns.tolist(), np.empty(0))
    for dtype in set(frame.dtypes):
        block = frame.loc[:, frame.dtypes == dtype]
        if dtype.kind in "iuf":
            values = block.to_numpy() if isinstance(dtype, np.dtype) else block.to_numpy(float, na_value=np.nan)
        else:
            values = block.to_numpy() / np.timedelta64(1, "D") if dtype.kind == "m" else block.to_numpy(object)
        columns.update(zip(block.columns.tolist(), values.T, strict=True))
    markers, size = _numbers(missing), 0
    for name, column in columns.items():
        if column.dtype == object and pd.api.types.infer_dtype(column) in _NUMBER_CELLS:
            # A spreadsheet's own numbers have no decimal mark to interpret.
            column = np.asarray(pd.to_numeric(column))
        if column.dtype == object:
            refuse_large(path, bytes=(size := size + sum(map(length_hint, column))))
            codes, words = pd.factorize(_words(column))
            trimmed = [normalize("NFC", word.strip()) for word in words]
            column = np.array([np.nan if word in missing else word for word in (*trimmed, "")], object)[codes]
        elif markers and (marked := np.isin(column, markers)).any():
            column = np.where(marked, np.nan, column)
        columns[name] = column
    return columns


def _matching(words: Iterable[str], pattern: str | re.Pattern[str]) -> NDArray[np.bool_]:
    return np.array(list(map(bool, map(re.compile(pattern).fullmatch, words))), bool)


def _decimal_mark(columns: list[Column], sep: str | None, reading: FileFormat) -> str | None:
    """Return the mark that is stated or that a value shows, as 0,5 does and 1,234 does not."""
    if reading.decimal or reading.thousands or sep == ",":
        return reading.decimal or ("," if reading.thousands == "." else ".")
    words = {word for column in columns if column.dtype == object for word in column[column == column]}
    for mark, other in (",.", ".,"):
        if _matching(words, rf"[-+]?(?![1-9]\d?\d?\D\d{{3}}$)\d*([{other}]\d{{3}})*[{mark}]\d+([eE][-+]?\d+)?").any():
            return mark
    return "." if not sep or any(np.any(column % 1 > 0) for column in columns if column.dtype.kind == "f") else None


def _as_numbers(words: Sequence[str], point: str | None, reading: FileFormat) -> set[tuple[float, ...]]:
    """Return the words' values under the file's decimal mark or, failing that, under each pair of marks that fits."""
    groups = [reading.thousands] if reading.thousands else ",. '’"
    others = [(mark, group) for mark in reading.decimal or ".," for group in groups if mark != group]
    for marks in ([(point, reading.thousands)] if point else [], others):
        plain = ([*takewhile(NUMBER.fullmatch, (_with_a_point(word, *pair) for word in words))] for pair in marks)
        readings = {tuple(map(float, numbers)) for numbers in plain if len(numbers) == len(words)}
        # Among numbers with points, 1,3 is two ticked answers and no fraction.
        if readings or (point and _matching(words, r"[1-9](,[1-9])?").all()):
            break
    return readings


def _typed(
    column: Column, point: str | None, reading: FileFormat, refusal: Callable[..., InputError]
) -> tuple[str, Column, str | None]:
    """Return a text column's inferred kind, its parsed values, and the unit stripped from them, if any."""
    codes, distinct = pd.factorize(column)
    known = np.array([word.lower() not in MISSING_WORDS for word in distinct], bool)
    words, counts = distinct[known], np.bincount(codes[codes >= 0], minlength=len(distinct))[known]

    def spread(values: Sequence[Any], dtype: type = float) -> Column:
        table: Column = np.full(len(distinct) + 1, np.nan, dtype)
        table[:-1][known] = values
        return table[codes]

    def share(found: NDArray[np.bool_]) -> float:
        return float(counts[found].sum() / counts.sum())

    if not len(words):
        return "text", column, None
    if all(word.lower() in ("true", "false") for word in words):
        return "text", spread([word.lower() for word in words], object), None
    if all(word.isdecimal() for word in words) and _matching(words, r"0\d+").any():
        return "text", column, None  # Leading zeros mark codes, such as postcodes.
    if len(readings := _as_numbers(words, point, reading)) == 1:
        return "number", spread(readings.pop()), None
    numeric = _matching([_with_a_point(word, point, reading.thousands) for word in words], NUMBER)
    if readings:
        raise refusal("unclear_marks", next(word for word in words if "." in word or "," in word))
    if share(_matching(words, _ISO_DATE) | _matching(words, _OTHER_DATE)) > 0.5:
        if len(readings := _as_days(words)) == 1:
            return "date", spread(readings.pop()), None
        raise refusal("unclear_dates", next((word for word in words if np.isnan(_days(word, None))), words[0]))
    dressed = _matching([word.replace("−", "-") for word in words], _FORMATTED_NUMBER) & ~numeric
    measures = [found.groups() for found in map(_WITH_UNIT.fullmatch, words) if found]
    units, amounts = {unit for _, unit in measures}, [amount for amount, _ in measures]
    readings = _as_numbers(amounts, point or ".", reading) if len(amounts) == len(words) else set()
    if len(units) == len(readings) == 1:
        return "number", spread(readings.pop()), units.pop()
    # Many amounts to few units make a measurement; 1st, 2nd and 3rd, or seats such as 12A and 12B, are categories.
    if len(measures) > len(words) / 2 and len(set(amounts)) > max(3 * len(units), len(measures) / 2):
        raise refusal("mixed_units", words[np.argmin(numeric)], units=", ".join(sorted(units)[:5]))
    if share(numeric | dressed) >= 0.5 and dressed.any():
        raise refusal("dressed_numbers", words[dressed][0])
    if share(numeric) >= 0.5 or numeric.sum() > max(2, 0.8 * len(words)):
        raise refusal("numbers_and_text", words[~numeric][0])
    varied = len(words) > min(MOST_CATEGORIES, counts.sum() / 2)
    wordy = np.mean([len(word.split()) for word in words]) >= _FEWEST_WORDS
    return "free text" if varied and wordy else "text", column, None


def _as_days(words: Column) -> set[tuple[float, ...]]:
    """Return the dates' values under each format that fits them all."""
    with warnings.catch_warnings(action="ignore"):
        some = [word for word in words[:: len(words) // 20 + 1] if not re.fullmatch(_ISO_DATE, word)]
        forms = {guess_datetime_format(word, first) for word in some for first in (False, not word[:4].isdigit())}
    readings = (tuple(_days(word, form) for word in words) for form in {None, *forms})
    return {days for days in readings if not np.isnan(days).any()}


def _days(word: str, form: str | None) -> float:
    """Days since 1970, by way of nanoseconds, which rounds as pandas does. pandas itself stops at the year 2262."""
    try:
        moment = datetime.strptime(word, form) if form else datetime.fromisoformat(word.replace("/", "-"))
    except ValueError:
        return np.nan
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since // timedelta(microseconds=1) * 1000 / 86_400e9


def _with_a_point(word: str, decimal: str | None, thousands: str | None) -> str:
    word = " ".join(word.replace("−", "-").replace("．", ".").split())
    if thousands and re.fullmatch(rf"[-+]?[1-9]\d?\d?({re.escape(thousands)}\d{{3}})+([.,]\d*)?", word):
        word = word.replace(thousands, "")
    # Swapping, not replacing, keeps a stray dot from passing as a decimal point.
    return word.translate(_SWAPPED) if decimal == "," else word
