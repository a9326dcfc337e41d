"""Reads the cells of a table file, in the format that its suffix names."""

import bz2
import csv
import gzip
import io
import lzma
import math
import re
import zipfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

from mitrain.cli.options import FileFormat
from mitrain.cli.tables import cells
from mitrain.cli.tables.cells import LIMITS, Cells, refuse_large, unique_names
from mitrain.errors import InputError, MitrainError, listed, require
from mitrain.files import read_npz
from mitrain.notices import Notice

# Placeholder for a formula with no saved value. It is an error only if its column is used.
UNSAVED_FORMULA = "=(no saved value)"
_PACKED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TEXT = (".csv", ".tsv", ".txt", ".data", ".dat", ".tab", ".arff", ".svm", ".libsvm", ".svmlight")
# After any comments and bare labels: a label, then index:value pairs of which one at least is no time of day.
_LIBSVM = re.compile(rb"(#.*\n|[-+\d.]*\s)*+(?<=\s)(?=qid:|\d+:)(?s:.*?)(?<=\s)(?!\d\d?:[0-5]\d(\s|:|$))\d+:[-+\d.]")


def read_cells(path: Path, wanted: str, reading: FileFormat) -> Cells:
    """`wanted` names a column, by which the header is found."""
    binary, suffix = {".xlsx": _xlsx, ".parquet": _parquet, ".npz": _npz}, path.suffix.lower()
    inner = Path(path.stem).suffix.lower() if suffix in _PACKED else suffix
    if inner not in _TEXT and suffix not in binary:
        raise InputError(f"{path.name} is no table that mitrain reads. Save it as {listed([*_TEXT, *binary], 20)}.")
    try:
        refuse_large(path, bytes=path.stat().st_size)
        if suffix in binary:
            return binary[suffix](path, wanted, reading)
        with _PACKED.get(suffix, open)(path, "rb") as file:
            content = file.read(LIMITS["bytes"] + 1)
        refuse_large(path, bytes=len(content), rows=max(content.count(b"\n"), content.count(b"\r")))
        csv.field_size_limit(LIMITS["line"])
        if "svm" in inner or (reading.sep is None and _LIBSVM.match(content[:100_000])):
            return _libsvm(path, content, reading)
        if len(content) > LIMITS["line"]:
            lines = iter(partial(cells.text_lines(content, reading).readline, LIMITS["line"] + 1), "")
            refuse_large(path, line=max(map(len, lines)))
        return (cells.read_arff if inner == ".arff" else cells.read_delimited)(path, content, wanted, reading)
    except (MitrainError, MemoryError):
        raise
    except Exception as error:  # Each parser and decompressor has its own errors for a broken file.
        code, encoding = "wrong_encoding" if isinstance(error, UnicodeError) else "broken_file", reading.encoding
        raise InputError(Notice(code, file=path, encoding=encoding or "UTF-8", suffix=inner, error=error)) from error


def _libsvm(path: Path, content: bytes, reading: FileFormat) -> Cells:
    features, labels, queries = load_svmlight_file(io.BytesIO(content), zero_based=True, query_id=True)
    used = np.unique(features.indices)
    refuse_large(path, columns=features.shape[1], cells=len(labels) * len(used))
    named = {"column 1" if reading.header == 0 else "label": labels} | ({"qid": queries} if len(queries) else {})
    frame = pd.DataFrame(features[:, used].toarray(), columns=used).add_prefix("feature ")
    return Cells(pd.concat([pd.DataFrame(named), frame], axis=1), "position")


def _xlsx(path: Path, wanted: str, reading: FileFormat) -> Cells:
    load = require("openpyxl", extra="xlsx", needed_for="Reading .xlsx").load_workbook
    with zipfile.ZipFile(path) as archive:
        refuse_large(path, bytes=sum(member.file_size for member in archive.infolist()))
    with closing(load(path, read_only=True, data_only=True)) as book:
        sheets, heads = {sheet.title: sheet for sheet in book.worksheets}, {}
        if reading.sheet is not None and reading.sheet not in sheets:
            raise InputError(f"{path.name} has no sheet {reading.sheet!r}. Give --sheet one of: {listed([*sheets])}.")
        for name in [reading.sheet] if reading.sheet else sheets:
            sheets[name].reset_dimensions()
            head = islice(sheets[name].values, max(cells.HEADER_ROWS, reading.header or 0))
            heads[name] = [["" if value is None else value for value in row] for row in head]
        found = {name: at for name in heads if (at := cells.header_row(heads[name], wanted, reading)) is not None}
        if not found:
            raise cells.no_header(path, wanted, [row for rows in heads.values() for row in rows[:5]], "another --sheet")
        if len(found) > 1:
            raise InputError(f"The sheets {listed(list(found))} all name {wanted!r}. Choose one with --sheet.")
        ((name, at),) = found.items()
        frame = _sheet(path, sheets[name])
    if frame.loc[at + 2 :].isna().any(axis=None):
        with closing(load(path, read_only=True)) as book:
            written = _sheet(path, book[name])
        frame = frame.reindex_like(written).astype(object)
        frame = frame.mask(frame.isna() & written.notna(), UNSAVED_FORMULA)
    names = unique_names([*cells.header_of(heads[name], at, wanted, reading), *[""] * int(max(frame.columns))])
    return Cells(frame.mask(frame.eq("")).loc[at + 2 :].rename(columns=lambda number: names[number - 1]), "row")


def _sheet(path: Path, sheet: Any) -> pd.DataFrame:
    """Return only the rows and columns that are in use, by number. Errors and formulas that gave no text are ""."""
    sheet.reset_dimensions()
    rows, passed = {}, 0
    for at, row in enumerate(sheet.rows, start=1):
        refuse_large(path, rows=at, cells=(passed := passed + len(row)))
        if used := [cell for cell in row if cell.value is not None or cell.data_type == "str"]:
            rows[at] = {cell.column: "" if cell.data_type in ("e", "str") else cell.value for cell in used}
    refuse_large(path, cells=len(rows) * len(set().union(*rows.values())))
    return pd.DataFrame(list(rows.values()), list(rows), dtype=object).sort_index(axis=1)


def _parquet(path: Path, wanted: str, reading: FileFormat) -> Cells:
    parquet = require("pyarrow.parquet", extra="parquet", needed_for="Reading Parquet")
    file = parquet.ParquetFile(path)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [(group.column(at), column) for group in groups for at, column in enumerate(file.schema)]
    size = sum(max(chunk.total_uncompressed_size, chunk.num_values * column.length) for chunk, column in chunks)
    refuse_large(path, bytes=size, rows=file.metadata.num_rows, cells=sum(chunk.num_values for chunk, _ in chunks))
    # Repeated text is stored once, as a prefix or in a dictionary, so its size must be counted without keeping it.
    texts = {column.path: chunk for chunk, column in chunks if column.physical_type == "BYTE_ARRAY"}
    coded = [name for name in file.schema_arrow.names if name in texts and texts[name].has_dictionary_page]
    for column in parquet.ParquetFile(path, read_dictionary=coded).read(coded).columns:
        counts = column.drop_null().to_pandas().value_counts()
        refuse_large(path, bytes=(size := size + sum(length_hint(word) * count for word, count in counts.items())))
    for batch in file.iter_batches(256, columns=texts.keys() - coded):
        refuse_large(path, bytes=(size := size + batch.nbytes))
    frame = pd.read_parquet(path)
    frame = frame.reset_index(drop=not any(frame.index.names))
    for name, column in frame.loc[:, frame.dtypes == np.dtype(object)].items():
        if shapes := {np.asarray(cell).shape for cell in column if isinstance(cell, np.ndarray | list | dict)}:
            if len(shapes) > 1 or np.asarray(column.dropna().iloc[0]).dtype == object:
                raise InputError(Notice("uneven_lists", name=name))
            vectors = np.stack([np.full(min(shapes), np.nan) if cell is None else cell for cell in column])
            frame = pd.concat([frame.drop(columns=name), _spread(path, str(name), vectors)], axis=1)
    # Categories that are numbers come back as plain numbers, but pandas left a note of them.
    noted = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
    categories = [column["name"] for column in noted if column["pandas_type"] == "categorical"]
    return Cells(frame.set_axis(unique_names(list(frame.columns)), axis=1), "position", text=categories)


def _npz(path: Path, wanted: str, reading: FileFormat) -> Cells:
    arrays = read_npz(path)
    if len({array.shape[:1] for array in arrays.values()}) != 1 or not all(array.ndim for array in arrays.values()):
        shapes = listed([f"{name} {array.shape}" for name, array in arrays.items()])
        raise InputError(f"The arrays of {path.name} must have equally many rows, but their shapes are: {shapes}.")
    refuse_large(path, cells=sum(array.size for array in arrays.values()), rows=max(map(len, arrays.values())))
    frame = pd.concat([_spread(path, name, array) for name, array in arrays.items()], axis=1)
    return Cells(frame.set_axis(unique_names(list(frame.columns)), axis=1), place="position")


def _spread(path: Path, name: str, array: Any) -> pd.DataFrame:
    """Return an array as columns: `name` if each row is one value, and otherwise `name_0`, `name_1`, …."""
    refuse_large(path, columns=(width := math.prod(array.shape[1:])))
    names = [name] if width == 1 else [f"{name}_{column}" for column in range(width)]
    return pd.DataFrame((array.astype(str) if array.dtype.kind == "S" else array).reshape(-1, width), columns=names)
