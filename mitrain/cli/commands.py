"""The commands that read no table: run, plan, report, vc and explore."""

import runpy
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import mitrain
from mitrain.cli import options
from mitrain.cli.options import Analysis, Auditing, Losses, Showing, Sizes, given, option
from mitrain.cli.output import ELSEWHERE, WITH_PYTHON, files_read, refuse_overwriting, use_wording
from mitrain.cli.rows import stored_places, with_lines
from mitrain.errors import InputError
from mitrain.learners.vc import FiniteClass, Halfspaces, Intervals, Rectangles, Stumps, Thresholds
from mitrain.notices import Notice
from mitrain.render.result import check_destination, write_whole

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
_MATRIX = "a row per hypothesis, a column per point, no header."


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
        result = mitrain.audit(**task | given(**vars(auditing)))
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
    jobs = mitrain.plan(rows, directory, groups=names, loss=losses.described(), **given(**vars(sizes)))
    print(
        f"Wrote {len(jobs)} jobs to {jobs[0].parent}. For each, train on its 'train' rows with its 'seed', and save "
        f"the 'losses' of its 'evaluate' rows as {directory / 'results'}/NAME.npz or .json. Then run: mitrain report "
        f"{directory}"
    )


def report(
    path: Annotated[Path, typer.Argument(help="A store, a plan's folder, or an .npz of masks and losses.")],
    losses: Losses,
    analysis: Analysis,
    showing: Showing,
    rows: options.Rows = None,
) -> None:
    """Report from saved runs, without the learner or the data."""
    keys, result = showing.paper_keys(), mitrain.load(path, loss=losses.described(), **given(**vars(analysis)))
    if result.runs.setup.external:
        use_wording(ELSEWHERE)
    elif (places := stored_places(path)) is not None:
        result = with_lines(result, places)
    else:
        use_wording(WITH_PYTHON)
    showing.show(result, keys, rows)


def _task(file: Path) -> dict[str, Any]:
    if file.suffix != ".py":
        raise InputError(
            f"{file.name} is no Python file. To audit a table, use: mitrain audit {file.name} --target COLUMN"
        )
    sys.path.insert(0, str(file.resolve().parent))
    names = runpy.run_path(str(file), run_name="__task__")
    task = {name: names[name] for name in _SETTINGS.split() if name in names}
    for role, function in (("learner", "fit"), ("data", "draw")):
        if role not in names and function not in names:
            raise InputError(
                f"{file} defines neither {role} nor {function}. A task file sets learner = ... and data = ..., or "
                "defines fit(sample, rng) and draw(size, rng)."
            )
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
    predictions: Annotated[Path | None, option(f"For a finite class: {_MATRIX}", "CSV")] = None,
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
    settings = given(k=k, features=features, predictions=predictions)
    if stray := settings.keys() - {accepted}:
        raise InputError(Notice("stray_flag", flag=min(stray), name=name))
    if name == "finite":
        settings["predictions"] = _matrix(predictions)
    sizes = given(n=n, supersamples=supersamples, masks=masks, confidence=confidence, seed=seed, jobs=jobs)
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
