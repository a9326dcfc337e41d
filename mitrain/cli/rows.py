"""Leads from a report's rows and slices back to the lines and columns of the user's file."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mitrain.document import Cell, Table
from mitrain.errors import InputError
from mitrain.estimate import Interval, finite_or_none
from mitrain.findings import Section
from mitrain.notices import Notice
from mitrain.report import Report
from mitrain.runs.store import DamagedFileError, read_arrays, writable, write_arrays

if TYPE_CHECKING:
    import pandas as pd

_FILE = "places.npz"

# Each row's `line`, `id` and `group`, as far as the table has them. `source` names the file and the target.
Places = dict[str, NDArray[Any]]


def with_lines(report: Report, places: Places) -> Report:
    """The report with the name of its file, and with `line` and `id` among the columns of its rows.

    For a group those are its first row's, and `lines` and `ids` list all its rows'.
    """

    @functools.cache
    def rows() -> pd.DataFrame:
        ranked = report.rows()
        if "rows" in ranked:
            ranked = ranked.assign(row=[rows[0] for rows in ranked["rows"]])
        elif "group" in places:
            names, first = np.unique(places["group"], return_index=True)
            ranked = ranked.assign(row=first[np.searchsorted(names, ranked["index"].to_numpy(names.dtype))])
        for name in filter(places.__contains__, ("line", "id")):
            ranked[name] = places[name][ranked["row"]]
            if "rows" in ranked:
                ranked[f"{name}s"] = [places[name][rows].tolist() for rows in ranked["rows"]]
        return ranked

    runs = report.runs
    if "source" in places and runs.index is not None:
        file, target = places["source"].tolist()
        count = len(runs.index)
        size = f"{count:,} rows" if runs.groups is None else f"{len(runs.groups):,} rows in {count:,} groups"
        runs = replace(runs, setup=replace(runs.setup, data=f"{file} ({size}, target {target!r})"))
    return replace(report, runs=runs, _rank_rows=rows)


@contextmanager
def saved_places(places: Places, store: Path | None) -> Iterator[None]:
    """Save `places` in the store on exit, for `mitrain report`, unless the store refused this table."""
    accepted = False
    try:
        yield
        accepted = True
    except KeyboardInterrupt:
        accepted = store is not None and stored_places(store) is None
        raise
    finally:
        if accepted and store is not None and (store.expanduser() / "store.json").exists():
            with writable(store):
                write_arrays(store.expanduser() / _FILE, places)


def stored_places(store: Path) -> Places | None:
    with suppress(OSError, DamagedFileError):
        return read_arrays(store.expanduser() / _FILE)
    return None


_PARTS = {"risk": "Test loss", "gap": "Gap", "information": "Information", "attack_auc": "Attack's AUC"}


def check_slices(labels: Any, groups: Any, column: str) -> None:
    """Refuse before any training what `report.by` would refuse after it."""
    from mitrain.analysis.rows import MOST_SLICES

    names = list(map(str, labels))
    if len(set(names)) > MOST_SLICES:
        raise InputError(f"{column!r} has {len(set(names)):,} values, and --by takes at most {MOST_SLICES:,}. Bin it.")
    if groups is not None and len(set(zip(groups, names, strict=True))) > len(set(groups)):
        raise InputError(Notice("slice_splits_group", name=column))


def with_slices(report: Report, labels: Any, column: str) -> Report:
    frame = report.by(labels)
    frame["slice"] = frame["slice"].astype(object).fillna("(missing)").map(str)
    lines: list[dict[Any, Any]] = frame.to_dict("records")
    rows: list[list[Cell]] = [[line["slice"], line["examples"]] for line in lines]
    for row, line in zip(rows, lines, strict=True):
        row += [Interval(line[x], line[f"{x}_low"], line[f"{x}_high"]) for x in _PARTS]
    plain = [{name: finite_or_none(x) if isinstance(x, float) else x for name, x in line.items()} for line in lines]
    table = Table(f"By {column}", [column, "Examples", *_PARTS.values()], rows, [Notice("slices")])
    return replace(report, sections={**report.sections, "slices": Section(json=plain, tables=[table], prominent=True)})
