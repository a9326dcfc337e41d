"""The options that several commands share."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import joblib
import rich
import typer

from mitrain.analysis.applying import checked_theorems
from mitrain.catalog import ENTRIES, QUANTITIES
from mitrain.catalog.theorem import Theorem
from mitrain.cli.output import Gate, Reworded, command_line
from mitrain.comparison import Comparison
from mitrain.data.losses import Loss
from mitrain.designs.layout import DESIGNS
from mitrain.document import as_interval, printable
from mitrain.errors import InputError, MitrainError, require
from mitrain.estimate import finite_or_none
from mitrain.notices import Notice
from mitrain.render.paper import check_keys, check_paper
from mitrain.render.result import check_destination, json_text
from mitrain.render.terminal import renderable
from mitrain.report import Report
from mitrain.runs.outputs import ERRORS

# 1 is a refusal and 2 a wrong command line.
EXIT_STATUS = 3
_RISKS = ("gap", "test", "train")
_COMMON = (*_RISKS, "bound", "risk_bound", "auc", "tpr_at_1_percent", "tpr_at_0_1_percent", "epsilon_lower")


def parsed_limits(limits: Sequence[str] | None, side: str = "above") -> list[tuple[str, float]]:
    """Return the metric and the number of each --fail-above, or of each --fail-below."""
    known = {*_COMMON, "privacy.epsilon", "rademacher_complexity", *QUANTITIES, *(entry.key for entry in ENTRIES)}
    known |= {f"{design.name}.{part}" for design in DESIGNS.values() for part in _RISKS}
    pairs = []
    for limit in limits or ():
        name, _, number = (part.strip() for part in limit.partition("="))
        most = math.nan
        with suppress(ValueError):
            most = float(number)
        is_score = name.startswith(("test_", "train_"))
        smaller_is_better = name.partition("_")[2] in ERRORS if is_score else name in known
        fits = is_score and not smaller_is_better if side == "below" else smaller_is_better
        if not fits or not math.isfinite(most):
            example = "test_roc_auc=0.9" if side == "below" else "gap=0.05"
            raise InputError(Notice("bad_gate", side=side, limit=limit, example=example, common=", ".join(_COMMON)))
        pairs.append((name, most))
    return pairs


def gates(reports: Mapping[str, Report], limits: Sequence[str] | None, side: str = "above") -> Iterator[Gate]:
    """Hold each report against each limit. An unavailable metric fails, since nothing shows that it keeps the limit."""
    end, sign = ("high", 1) if side == "above" else ("low", -1)
    for (label, report), (name, limit) in product(reports.items(), parsed_limits(limits, side)):
        found, doubts = report._metrics().get(name), report.doubts
        worst = math.nan if found is None else float(getattr(as_interval(found), end))
        code = "gate_doubts" if doubts else "gate_passed"
        if not sign * worst <= sign * limit:
            code = "gate_unavailable" if math.isnan(worst) else "gate_failed"
        subject, codes = f"{name} of {label}" if label else name, ", ".join(sorted(doubts))
        reason = Notice(code, subject=subject, end=end, worst=worst, side=side, limit=limit, codes=codes)
        yield Gate(label or None, name, side, limit, finite_or_none(worst), code == "gate_passed", reason)


def option(meaning: str, metavar: str | None = None, *flags: str, **more: Any) -> Any:
    return typer.Option(*flags, help=meaning, metavar=metavar, **more)


Seed = Annotated[int | None, option("Fixes every run. Default: 0.")]
Confidence = Annotated[float | None, option("The level of every interval. Default: 0.95.")]
Jobs = Annotated[int | None, option("Worker processes; -1 for all cores. Default: all, if worth starting.")]
Store = Annotated[Path | None, option("Keep runs here as they finish, and resume from it.", "DIR")]
Json = Annotated[bool, option("Print JSON in place of the report.", None, "--json")]
Names = list[str] | None
_N = "Examples in each training set, or their share. Default: 0.9, beside smaller designs that measure information; "
_N += "with --supersamples or --masks, half the rows, up to 1,000."
_GATE = f"Exit with {EXIT_STATUS} if its interval passes the limit, it is unavailable, or a warning doubts it."
_of_file = partial(option, rich_help_panel="How the file is written")


@dataclass(kw_only=True)
class FileFormat:
    """A command takes a group of options by having a parameter of its class."""

    sep: Annotated[str | None, _of_file("The separator, if not a comma, semicolon, tab or bar.")] = None
    header: Annotated[int | None, _of_file("The header's row; 0 for none, to number the columns.", "ROW", min=0)] = None
    decimal: Annotated[str | None, _of_file("The decimal mark: . or ,")] = None
    thousands: Annotated[str | None, _of_file("The mark between thousands.")] = None
    encoding: Annotated[str | None, _of_file("The text encoding, if not UTF-8.")] = None
    sheet: Annotated[str | None, _of_file("The sheet of an .xlsx file.")] = None
    missing: Annotated[Names, _of_file("A value that means missing. Repeatable.")] = None
    text: Annotated[Names, _of_file("Read a column as categories. Repeatable.", "COLUMN")] = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ",") or (self.thousands and self.thousands == self.decimal):
            raise InputError("--decimal must be '.' or ',', and --thousands must differ from it.")


@dataclass(kw_only=True)
class Roles:
    target: Annotated[str, option("The column to predict.", "COLUMN")]
    task: Annotated[str | None, option("Default: by the target.", "classification|regression")] = None
    groups: Annotated[str | None, option("Rows with one value here stay together.", "COLUMN")] = None
    ungrouped: Annotated[bool, option("Do not group copies, or rows with one --id.", None, "--ungrouped")] = False
    drop: Annotated[Names, option("Leave a column out. Repeatable.", "COLUMN")] = None
    ids: Annotated[str | None, option("Names rows in outputs, and groups them if it repeats.", "COLUMN", "--id")] = None


@dataclass(kw_only=True)
class Sizes:
    n: Annotated[float | None, option(_N, "COUNT|SHARE", "--n")] = None
    budget: Annotated[int | None, option("The most trainings to spend, checks included.")] = None
    supersamples: Annotated[int | None, option("Draws of 2n examples; 0 leaves that design out. Default: 5.")] = None
    masks: Annotated[str | None, option("Trainings on each supersample. Default: 30.", "INTEGER|all")] = None
    resamples: Annotated[int | None, option("Trainings on fresh samples; 0 leaves that design out.")] = None
    seed: Seed = None


@dataclass(kw_only=True)
class Analysis:
    confidence: Confidence = None
    estimator: Annotated[str | None, option("How masks are counted.", "corrected|plug-in")] = None
    intervals: Annotated[str | None, option("With rerun, the table is the population.", "population|rerun")] = None
    scoring: Annotated[Names, option("A scorer of scikit-learn's, or mse, mae or rmse. Repeatable.", "NAME")] = None


@dataclass(kw_only=True)
class Auditing(Analysis, Sizes):
    smoothing: Annotated[bool | None, option("Also score weights with noise added. Default: on.")] = None
    jobs: Jobs = None
    store: Store = None
    scheduler: Annotated[str | None, option("Train on the Dask cluster at this address.", "ADDRESS")] = None


@dataclass(kw_only=True)
class Losses:
    loss: Annotated[str | None, option("zero_one, balanced_zero_one, squared, absolute, brier or log.")] = None
    range: Annotated[tuple[float, float] | None, option("Limits that every loss obeys.", "LOW HIGH")] = None
    clip: Annotated[float | None, option("Cut losses off at this ceiling, so that more bounds apply.")] = None

    def described(self, default: str | None = None) -> Loss | None:
        if (name := self.loss or default) is None and self.range is None and self.clip is None:
            return None
        return Loss(name or "given", range=self.range, clip=self.clip)


@dataclass(kw_only=True)
class Showing:
    """What to print and save. It is checked when it is made, so that a slip costs no training."""

    context: typer.Context
    as_json: Json = False
    details: Annotated[bool, option("Print every table.", None, "--details")] = False
    out: Annotated[list[Path] | None, option("Also save as .html, .json, .md, .tex or .csv.", "FILE")] = None
    name_rows: Annotated[bool, option("Save exposed rows' ids and labels with --out.", None, "--name-rows")] = False
    paper: Annotated[Path | None, option("Save a table for a paper, and its sources in mitrain.bib.", "FILE.tex")] = (
        None
    )
    bounds: Annotated[str | None, option("What --paper shows. Default: the bounds that differ.", "KEY,KEY")] = None
    fail_above: Annotated[Names, option(f"{_GATE} Repeatable.", "METRIC=LIMIT")] = None
    fail_below: Annotated[Names, option("The same for a score, as in test_roc_auc=0.9.", "METRIC=LIMIT")] = None

    def __post_init__(self) -> None:
        parsed_limits(self.fail_above)
        parsed_limits(self.fail_below, "below")
        for path in self.out or ():
            check_destination(path)
        if self.paper:
            check_paper(self.paper)
        elif self.bounds is not None:
            raise InputError(Notice("bounds_without_paper"))

    def paper_keys(self, theorems: Iterable[Theorem] = ()) -> list[str] | None:
        """Return the keys that --bounds names, and refuse any that neither the catalog nor `theorems` has."""
        keys = None if self.bounds is None else self.bounds.replace(",", " ").split()
        known = [entry.key for entry in ENTRIES if entry.key] + [theorem.key for theorem in checked_theorems(theorems)]
        check_keys(keys or (), known, dict.fromkeys(known))
        return keys

    def show(self, result: Report | Comparison, keys: list[str] | None, rows: Path | None = None) -> None:
        """Print and save. Each is tried whatever becomes of the others, since the result may have taken hours."""
        reports = result.reports if isinstance(result, Comparison) else {"": result}
        tested = [*gates(reports, self.fail_above), *gates(reports, self.fail_below, "below")]
        worded = Reworded(result, command_line(self.context), tested)
        with ExitStack() as afterwards:
            if rows and isinstance(result, Report):
                afterwards.callback(_save, result.save_rows, rows)
            if self.paper:
                afterwards.callback(_save, partial(result.save_paper, bounds=keys), self.paper)
            for path in reversed(self.out or ()):
                afterwards.callback(_save, partial(worded.save, rows=self.name_rows), path)
            if self.as_json:
                print(json_text(worded))
            else:
                rich.print(renderable(replace(worded._document(), summary=())) if self.details else worded)
        if failed := [gate.reason for gate in tested if not gate.passed]:
            print(*map(printable, failed), sep="\n", file=sys.stderr)
            raise typer.Exit(EXIT_STATUS)


def _checked_csv(path: Path | None) -> Path | None:
    return path and check_destination(path, (".csv",))


Rows = Annotated[Path | None, option("Save the rows, most memorized first.", "FILE.csv", callback=_checked_csv)]


def _save(save: Callable[[Path], Path], path: Path) -> None:
    print(f"Saved {save(path)}", file=sys.stderr)


def given(**options: Any) -> dict[str, Any]:
    """Return the options that were set, as Python's keywords. The function's own defaults hold for the rest."""
    if isinstance(n := options.get("n"), float) and n.is_integer():
        options["n"] = int(n)
    if (masks := options.get("masks")) not in (None, "all"):
        if not str(masks).isdecimal():
            raise InputError(Notice("bad_masks_flag", masks=masks))
        options["masks"] = int(str(masks))
    names = {name: f"n_{name}" for name in ("supersamples", "masks", "resamples", "jobs")}
    return {names.get(name, name): x for name, x in options.items() if x not in (None, []) and name != "scheduler"}


@contextmanager
def training(scheduler: str | None = None) -> Iterator[None]:
    """Run users' code, on a cluster if one is named. What it prints, in workers too, goes to standard error."""
    sys.stdout.flush()
    report_stream = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), nullcontext() if scheduler is None else _cluster(scheduler):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(report_stream, 1)
        os.close(report_stream)


@contextmanager
def _cluster(address: str) -> Iterator[None]:
    distributed = require("distributed", extra="dask", needed_for="--scheduler")
    try:
        client = distributed.Client(address)
    except (OSError, ValueError) as error:
        raise MitrainError(f"No Dask scheduler answers at {address} ({error}). Is it running?") from error
    with client, joblib.parallel_config(backend="dask"):
        yield
