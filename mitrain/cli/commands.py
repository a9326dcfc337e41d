"""The commands, but for the demo and the calculator. Those that read a table load pandas only when they run."""

from __future__ import annotations

import json
import re
import runpy
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import mitrain
from mitrain.cli import options
from mitrain.cli.options import Analysis, Auditing, FileFormat, Losses, Names, Roles, Showing, Sizes, option
from mitrain.cli.output import ELSEWHERE, WITH_PYTHON, files_read, refuse_overwriting, reworded, use_wording
from mitrain.cli.rows import check_slices, saved_places, stored_places, with_lines, with_slices
from mitrain.document import printable
from mitrain.errors import InputError
from mitrain.learners.vc import FiniteClass, Halfspaces, Intervals, Rectangles, Stumps, Thresholds
from mitrain.notices import Notice
from mitrain.render.result import check_destination, write_whole

if TYPE_CHECKING:
    from mitrain.cli.tables.columns import TypedTable
    from mitrain.cli.tables.problem import TableProblem

File = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A table, such as a .csv, .xlsx or .parquet.")]
_MODEL = "linear, logistic, ridge, lasso, sgd, svm, knn, naive-bayes, tree, random-forest, extra-trees, "
_MODEL += "gradient-boosting, mlp, dummy, or a class such as sklearn.svm.NuSVC."
_COLUMN = "The predicted label, amount or probability of the second class. Repeat it for each class's, in sorted order."
_SETTINGS = "n loss groups statistic fit_params theorems n_supersamples n_masks n_resamples scoring confidence seed"
# Each class, with the one option that configures it.
_CLASSES: dict[str, tuple[Any, str | None]] = {
    "thresholds": (Thresholds, None),
    "intervals": (Intervals, "k"),
    "stumps": (Stumps, "features"),
    "rectangles": (Rectangles, "features"),
    "halfspaces": (Halfspaces, "features"),
    "finite": (FiniteClass, "predictions"),
}
_TIE_BREAKS = "consistent, leftmost, midpoint, max_margin, random or leaky, as the class allows. Default: consistent."


def _read(file: Path, wanted: list[str], written: FileFormat, drop: Names = None) -> TypedTable:
    from mitrain.cli.tables.columns import read_table

    return read_table(file, wanted, written, drop=drop)


def read_problems(
    file: Path, written: FileFormat, roles: Roles, models: Iterable[Sequence[str]], loss: str | None
) -> tuple[TypedTable, list[TableProblem]]:
    """Return the table, and the problem of each model, which is given as its name and then its settings."""
    from mitrain.cli.tables.problem import make_problem

    # Names stay text, since floats would merge long ids.
    names = [name for name in (roles.groups, roles.ids) if name]
    table = _read(
        file, [roles.target, *names], replace(written, text=[*(written.text or ()), *names]), roles.drop or []
    )
    sys.path.append(str(Path.cwd()))
    problems = [make_problem(table, roles, loss, *model) for model in models]
    problems[0].places["source"] = np.array([file.name, roles.target])
    for warning in problems[0].learner.warnings:
        warnings.warn(warning, stacklevel=1)
    return table, problems


def audit(
    file: File,
    roles: Roles,
    losses: Losses,
    auditing: Auditing,
    showing: Showing,
    written: FileFormat,
    model: Annotated[str, option(_MODEL)] = "random-forest",
    param: Annotated[Names, option("A setting of the model. Repeatable.", "NAME=VALUE")] = None,
    by: Annotated[str | None, option("Also report each slice of the rows that share a value here.", "COLUMN")] = None,
    rows: options.Rows = None,
) -> None:
    """Audit a model on a table."""
    keys = showing.paper_keys()
    if auditing.supersamples == 0 and (rows or by):
        raise InputError(f"--{'rows' if rows else 'by'} needs rows that are held out. Leave out --supersamples 0.")
    table, [problem] = read_problems(file, written, roles, [[model, *(param or ())]], losses.loss)
    if by:
        # A column may be a slice without being a feature, and its values are best shown as they are written.
        slices = _read(file, [by], replace(written, text=[by])).frame.iloc[:, 0].reindex(table.frame.index).to_numpy()
        check_slices(slices, problem.members, by)
    settings = options.given(**vars(auditing), loss=losses.described(problem.learner.loss))
    with options.training(auditing.scheduler), saved_places(problem.places, auditing.store):
        report = mitrain.audit(problem.learner, problem.data, groups=problem.groups, **settings)
    report = with_lines(report, problem.places)
    showing.show(with_slices(report, slices, by) if by else report, keys, rows)


def compare(
    file: File,
    roles: Roles,
    model: Annotated[list[str], option("As for audit, with any settings: 'tree max_depth=3'. Give two or more.")],
    losses: Losses,
    auditing: Auditing,
    showing: Showing,
    written: FileFormat,
) -> None:
    """Audit several models on the same rows of a table, and say which does best on new data."""
    keys, models = showing.paper_keys(), {text: re.split(r"\s+(?=\w+=)", text.strip()) for text in model}
    if len(models) < max(len(model), 2):
        raise InputError(Notice("too_few_models"))
    _, problems = read_problems(file, written, roles, models.values(), losses.loss)
    first, learners = problems[0], {name: problem.learner for name, problem in zip(models, problems, strict=True)}
    if any(learner.loss != first.learner.loss for learner in learners.values()):
        raise InputError("Some of these models would classify the target, and others regress on it. Pass --task.")
    settings = options.given(**vars(auditing), loss=losses.described(first.learner.loss))
    with options.training(auditing.scheduler):
        result = mitrain.compare(learners, first.data, groups=first.groups, **settings)
    reports = {name: with_lines(report, first.places) for name, report in result.reports.items()}
    showing.show(replace(result, reports=reports), keys)


def audit_model(
    train: Annotated[Path, typer.Argument(help="A table of the rows that the model was trained on.")],
    test: Annotated[Path, typer.Argument(help="A table of rows that it never saw.")],
    target: Annotated[str, option("The true labels.", "COLUMN")],
    prediction: Annotated[list[str], option(_COLUMN, "COLUMN")],
    losses: Losses,
    showing: Showing,
    written: FileFormat,
    groups: Annotated[str | None, option("Rows with one value here count as one example.", "COLUMN")] = None,
    ungrouped: Annotated[bool, option("Count copies of a row separately.", None, "--ungrouped")] = False,
    scoring: Annotated[list[str] | None, option("A scorer, as for audit. Repeatable.", "NAME")] = None,
    confidence: options.Confidence = None,
    rows: options.Rows = None,
) -> None:
    """Audit one fitted model from its saved predictions: its error, a certificate, and what it leaks."""
    columns = [target, *prediction, *filter(None, [groups])]
    keys, tables = showing.paper_keys(), [_read(file, columns, written) for file in (train, test)]
    for table, name in product(tables, columns):
        table.refuse_missing(name, "column")
    parts = [tuple(table.frame[names].to_numpy() for names in (prediction, target)) for table in tables]
    settings = options.given(confidence=confidence, scoring=scoring, groups=False if ungrouped else None)
    if groups:
        settings["groups"] = [table.frame[groups] for table in tables]
    report = mitrain.audit_model(None, *parts, loss=losses.described(), **settings)
    setup = replace(report.runs.setup, data=f"{train.name} and {test.name} (target {target!r})")
    report = replace(report, runs=replace(report.runs, setup=setup))
    showing.show(with_lines(report, {"line": np.concatenate([t.frame.index for t in tables])}), keys, rows)


def mi(
    file: File,
    x: Annotated[str, option("The columns of one variable.", "A,B", "--x")],
    y: Annotated[str, option("The columns of the other.", "C", "--y")],
    written: FileFormat,
    given: Annotated[str | None, option("Columns to condition on.", "D")] = None,
    k: Annotated[int | None, option("Neighbours for KSG. Default: 3.", None, "--k")] = None,
    confidence: options.Confidence = None,
    as_json: options.Json = False,
) -> None:
    """Estimate the mutual information between columns, in nats."""
    import pandas as pd

    from mitrain.cli.tables.cells import column_named
    from mitrain.estimators import ksg

    sides = {side: names.split(",") for side, names in options.given(x=x, y=y, given=given).items()}
    table = _read(file, [name for names in sides.values() for name in names], written)
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=1)
    for name in table.frame.columns:
        table.refuse_missing(name, "column")
    labels = [name for name, kind in table.kinds.items() if kind.endswith("text")]
    frame = table.frame.assign(**{name: pd.Categorical(table.frame[name].factorize(sort=True)[0]) for name in labels})
    sides = {side: [column_named(name, frame.columns) for name in names] for side, names in sides.items()}
    arguments: dict[str, Any] = {side: frame[names] for side, names in sides.items()}
    estimate = ksg(**arguments, **options.given(k=k, confidence=confidence))
    estimate = replace(estimate, warnings=reworded(estimate.warnings))
    if as_json:
        found = {"format": 1, "rows": len(frame), **sides, "categories": labels, **estimate.to_dict()}
        print(json.dumps(found, indent=2))
        return
    names = {side: printable(", ".join(columns)) for side, columns in sides.items()}
    condition = f" | {names['given']}" if given else ""
    print(f"I({names['x']}; {names['y']}{condition}) in nats, from {len(frame):,} rows: {estimate}")
    if labels:
        print(printable(f"Read as categories: {', '.join(labels)}."))


def run(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file that defines the task.")],
    auditing: Auditing,
    showing: Showing,
    rows: options.Rows = None,
) -> None:
    """Audit the task that a Python file defines.

    The file sets `learner` (or defines `fit`) and `data` (or defines `draw`). It may also set n, loss, groups,
    statistic, fit_params, theorems, n_supersamples, n_masks, n_resamples, scoring, confidence and seed, which the
    options override.
    """
    use_wording(WITH_PYTHON)
    with options.training(auditing.scheduler):
        with files_read() as inputs:
            task = _task(file)
        refuse_overwriting({"out": showing.out, "rows": rows, "paper": showing.paper}, inputs)
        keys = showing.paper_keys(task.get("theorems", ()))
        result = mitrain.audit(**task | options.given(**vars(auditing)))
    showing.show(result, keys, rows)


def plan(
    directory: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    rows: Annotated[int, option("The number of rows in your table, up to 100,000,000.", min=2)],
    sizes: Sizes,
    losses: Losses,
    groups: Annotated[Path | None, option("Each row's group, on a line.", exists=True, dir_okay=False)] = None,
) -> None:
    """Write each run's rows and seed, for your own scripts to train."""
    try:
        names = groups and [line.strip() for line in groups.read_text("utf-8-sig").strip().splitlines()]
    except UnicodeError as error:
        raise InputError(f"{groups} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    jobs = mitrain.plan(rows, directory, groups=names, loss=losses.described(), **options.given(**vars(sizes)))
    print(Notice("plan_written", count=len(jobs), jobs=jobs[0].parent, results=directory / "results", plan=directory))


def report(
    path: Annotated[Path, typer.Argument(help="A store, a plan's folder, or an .npz of masks and losses.")],
    losses: Losses,
    analysis: Analysis,
    showing: Showing,
    rows: options.Rows = None,
) -> None:
    """Report from saved runs, without the learner or the data."""
    keys, result = showing.paper_keys(), mitrain.load(path, loss=losses.described(), **options.given(**vars(analysis)))
    if result.runs.setup.external:
        use_wording(ELSEWHERE)
    elif (places := stored_places(path)) is not None:
        result = with_lines(result, places)
    else:
        use_wording(WITH_PYTHON)
    showing.show(result, keys, rows)


def _task(file: Path) -> dict[str, Any]:
    if file.suffix != ".py":
        raise InputError(Notice("not_a_task", file=file.name))
    sys.path.insert(0, str(file.resolve().parent))
    names = runpy.run_path(str(file), run_name="__task__")
    task = {name: names[name] for name in _SETTINGS.split() if name in names}
    for role, function in (("learner", "fit"), ("data", "draw")):
        if role not in names and function not in names:
            raise InputError(Notice("task_lacks", file=file, role=role, function=function))
        task[role] = names[role if role in names else function]
    return task


def vc(
    name: Annotated[str, typer.Argument(metavar="CLASS", help=", ".join(_CLASSES) + ".")],
    showing: Showing,
    n: Annotated[int | None, option("Examples in each training set. Default: 100.", None, "--n")] = None,
    noise: Annotated[float, option("The share of labels that are flipped.")] = 0.0,
    erm: Annotated[str | None, option(f"The tie-break: {_TIE_BREAKS}", "RULE")] = None,
    k: Annotated[int | None, option("Intervals in a union. Default: 1.", None, "--k")] = None,
    features: Annotated[int | None, option("For stumps, rectangles and halfspaces. Default: 2.")] = None,
    predictions: Annotated[Path | None, option("A finite class: hypotheses by points, with no header.", "CSV")] = None,
    supersamples: Annotated[int | None, option("Draws of 2n examples. Default: 10 to 1,000.")] = None,
    masks: Annotated[str | None, option("Fits on each supersample. Default: all if n is small.", "INTEGER|all")] = None,
    delta: Annotated[float, option("The failure probability of the bounds on one model.")] = 0.05,
    confidence: options.Confidence = None,
    seed: options.Seed = None,
    jobs: options.Jobs = None,
    store: options.Store = None,
) -> None:
    """Audit an exact ERM on a VC class with synthetic data: its CMI against the cap, and its bounds."""
    if name not in _CLASSES:
        raise InputError(Notice("no_class_called", name=name, choices=", ".join(_CLASSES)))
    keys, (make, accepted) = showing.paper_keys(), _CLASSES[name]
    settings = options.given(k=k, features=features, predictions=predictions)
    if stray := settings.keys() - {accepted}:
        raise InputError(Notice("stray_flag", flag=min(stray), name=name))
    if name == "finite":
        settings["predictions"] = _matrix(predictions)
    sizes = options.given(n=n, supersamples=supersamples, masks=masks, confidence=confidence, seed=seed, jobs=jobs)
    with options.training():
        result = mitrain.audit_erm(make(**settings), erm=erm, noise=noise, delta=delta, store=store, **sizes)
    showing.show(result, keys)


def _matrix(path: Path | None) -> Any:
    if path is None:
        raise InputError(Notice("needs_predictions"))
    try:
        # numpy only warns of an empty file.
        with warnings.catch_warnings(action="error"):
            return np.loadtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError, UserWarning) as error:
        raise InputError(Notice("bad_predictions", path=path, error=error)) from error


def explore(out: Annotated[Path, option("The page to write.")] = Path("explorer.html")) -> None:
    """Write a page with sliders that compares the output-noise, PAC-Bayes and VC bounds."""
    from mitrain.render.page import explorer_page

    target = check_destination(out, (".html",))
    write_whole(target, explorer_page())
    typer.echo(f"Wrote {target}. Open it in a browser; it needs no network.")
