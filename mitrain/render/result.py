"""The base class that lets a result print, display and save itself."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from mitrain.document import Document
from mitrain.errors import InputError
from mitrain.files import write_atomically
from mitrain.notices import Notice
from mitrain.render import exports, terminal

SUFFIXES = (".html", ".json", ".md", ".tex", ".csv")


def json_text(result: Result) -> str:
    return json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n"


def check_destination(path: str | os.PathLike[str], suffixes: tuple[str, ...] = SUFFIXES) -> Path:
    """Refuse a path that cannot be saved to. Commands call this before they spend any compute."""
    target = Path(path).expanduser()
    real = target.resolve()
    faults = {
        "unknown_suffix": target.suffix.lower() not in suffixes,
        "not_a_file": target.exists() and not target.is_file(),
        "no_such_folder": not target.parent.is_dir(),
        "file_of_runs": _belongs_to_runs(real),
        "not_writable": not all(os.access(place, os.W_OK) for place in (real, real.parent) if place.exists()),
    }
    for code in filter(faults.get, faults):
        raise InputError(Notice(code, path=target, folder=target.parent, suffixes=", ".join(suffixes)))
    return target


def _belongs_to_runs(path: Path) -> bool:
    """A plan reads its results by name, so a new file there would do harm too."""
    if path.parent.name in ("jobs", "results") and (path.parent.parent / "plan.json").exists():
        return path.suffix == ".json"
    folder = {"store.json": "runs", "plan.json": "jobs"}.get(path.name.lower())
    return folder is not None and path.exists() and (path.parent / folder).is_dir()


def write_whole(target: Path, content: str | bytes) -> Path:
    """Save a file that the user named, and return its path."""
    try:
        write_atomically(target, content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    except OSError as error:
        raise InputError(Notice("not_saved", path=target, error=error.strerror or error)) from error
    return target


class Result(ABC):
    """A dataclass that derives from this should pass `repr=False`, so that a prompt shows the report too."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, with an integer `format`."""

    @abstractmethod
    def _document(self) -> Document: ...

    def save(self, path: str | os.PathLike[str], *, rows: bool = False) -> Path:
        """Write the result in the format that the suffix names: .html, .json, .md, .tex or .csv.

        Args:
            rows: Add the tables that name single rows or groups, with their ids and labels, to any format but JSON.
        """
        if not isinstance(rows, bool):
            raise InputError(Notice("bad_rows_flag", rows=repr(rows)))
        target = check_destination(path)
        if (suffix := target.suffix.lower()) == ".json":
            return write_whole(target, json_text(self))
        document = self._document()
        if rows:
            document = replace(document, tables=[*document.tables, *(t for t in document.row_tables() if t.rows)])
        if suffix == ".html":
            from mitrain.render.page import whole_page

            return write_whole(target, whole_page(document))
        writers = {".md": exports.markdown, ".tex": exports.latex, ".csv": exports.csv_text}
        return write_whole(target, writers[suffix](document))

    def __str__(self) -> str:
        return terminal.plain_text(self._document())

    __repr__ = __str__

    def __rich__(self) -> RenderableType:
        return terminal.renderable(self._document())

    def _repr_html_(self) -> str:
        from mitrain.render.page import fragment

        return fragment(self._document())
