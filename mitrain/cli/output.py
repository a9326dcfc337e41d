"""Prints and saves a command's result, in the words of the command line, and never over a file that it reads."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from mitrain.document import Document, Table
from mitrain.errors import InputError
from mitrain.notices import Interface, Notice
from mitrain.redaction import without_secrets
from mitrain.render.result import Result

# The sections of messages.toml for a task written in Python, for a table, and for runs that were trained elsewhere.
WITH_PYTHON, NO_PYTHON, ELSEWHERE = ("shell",), ("no_python", "shell"), ("plan", "no_python", "shell")
_OUTPUTS = ("out", "rows", "paper")
# The wording of the command that is now running.
interface: ContextVar[Interface] = ContextVar("interface", default=Interface())  # noqa: B039


def use_wording(sections: tuple[str, ...]) -> None:
    interface.set(replace(interface.get(), sections=sections))


def reworded(value: Any) -> Any:
    """Return a document or JSON with each notice in the command's own words. Any other text stays as it is."""
    if isinstance(value, str):
        return interface.get().word(value)
    if type(value) in (list, tuple):
        return type(value)(map(reworded, value))
    if isinstance(value, dict):
        return {key: reworded(part) for key, part in value.items()}
    if isinstance(value, Document):
        value = replace(value, row_tables=lambda tables=value.row_tables: reworded(tables()))  # type: ignore[misc]
    if isinstance(value, Document | Table):
        return replace(value, **{name: reworded(part) for name, part in vars(value).items()})
    return value


class Gate(NamedTuple):
    """The result of one --fail-above or --fail-below. `worst` is the end of the metric's interval that was tested."""

    learner: str | None
    metric: str
    side: str
    limit: float
    worst: float | None
    passed: bool
    reason: Notice


@dataclass(frozen=True, repr=False)
class Reworded(Result):
    """A result in the words of the command line, with the command that made it and its gates."""

    result: Result
    command: str
    gates: Sequence[Gate]

    def to_dict(self) -> dict[str, Any]:
        gates = [gate._asdict() | {"reason_code": gate.reason.code} for gate in self.gates]
        return dict(reworded(self.result.to_dict() | ({"date": str(date.today()), "gates": gates} if gates else {})))

    def _document(self) -> Document:
        document: Document = reworded(replace(self.result._document(), settings=[("Command", self.command)]))
        if not self.gates:
            return document
        failed = sum(not gate.passed for gate in self.gates)
        title = Notice("gates_failed" if failed else "gates_passed", failed=failed, count=len(self.gates))
        table = Table(title, ["Result"], [[gate.reason] for gate in self.gates])
        summary = document.summary and [table, *document.summary]
        return replace(document, summary=summary, tables=[table, *document.tables])


def command_line(context: Any) -> str:
    """Return the command that repeats a result. Pages are shared, so it has no folder, cluster or secret."""
    words = ["mitrain", context.info_name]
    for parameter in context.command.params:
        value = context.obj[parameter.name]
        if parameter.name in (*_OUTPUTS, "bounds", "scheduler") or value in (None, parameter.default):
            continue
        for one in value if isinstance(value, list) else [value]:
            if parameter.param_type_name == "option":
                words.append(parameter.secondary_opts[0] if one is False else parameter.opts[0])
            parts = one if isinstance(one, tuple) else [one]
            words += [x.name if isinstance(x, Path) else str(x) for x in parts if not isinstance(x, bool)]
    return shlex.join(map(without_secrets, words))


def refuse_overwriting(arguments: Mapping[str, Any], also_read: Iterable[Path] = ()) -> None:
    """Every command's arguments pass through here: --out, --rows and --paper are written, and other paths read."""
    several = {name: value if isinstance(value, list | tuple) else [value] for name, value in arguments.items()}
    paths = [(name, path.expanduser()) for name in several for path in several[name] if isinstance(path, Path)]
    taken = [*(path for name, path in paths if name not in _OUTPUTS), *also_read]
    taken += [path / "store.json" for name, path in paths if name == "store"]
    for name, path in paths:
        if name in _OUTPUTS:
            if any(_same_file(path, other) for other in taken):
                raise InputError(Notice("would_overwrite", flag=name, path=path))
            taken.append(path)


def _same_file(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """The files that users' code opens for reading meanwhile, such as a task's table."""
    paths: list[Path] = []
    watching = True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if watching and event == "open" and not isinstance(arguments[0], int) and not arguments[2] & os.O_WRONLY:
            paths.append(Path(os.fsdecode(arguments[0])).absolute())

    # Python cannot remove a hook, only silence it.
    sys.addaudithook(note)
    try:
        yield paths
    finally:
        watching = False
