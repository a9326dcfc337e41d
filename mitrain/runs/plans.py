"""Writes down the runs of an audit for other programs to train, and reads their results."""

import json
import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mitrain.arguments import whole
from mitrain.data.copies import copied_rows, with_groups
from mitrain.data.learner import DivergenceError, Output, Trained, finite
from mitrain.data.losses import RESIDUAL_LOSSES, Loss, compact
from mitrain.data.sources import Table, group_means
from mitrain.designs.design import Arrays, Design, Run
from mitrain.designs.layout import make_layout
from mitrain.errors import InputError, StoreError, listed
from mitrain.files import UNFINISHED
from mitrain.notices import Notice
from mitrain.runs.collecting import Header, collect_finished
from mitrain.runs.identity import library_versions
from mitrain.runs.runs import Runs, Setup, checked_scores, limited, numbers, stated_facts
from mitrain.runs.store import read_arrays, read_header, read_manifest, writable, write_examples, write_manifest

MANIFEST = "plan.json"
_JOBS, _RESULTS = "jobs", "results"
_OF_ROWS = ("losses", "predictions", "scores")
_FIELDS = (*_OF_ROWS, "weights", "before_noise", "noise_std")
# A plan lists every row's name, writes a file for each job, and puts some 20 bytes in it for each example.
MOST_ROWS, MOST_JOBS, MOST_EXAMPLES = 10**8, 10**6, 10**9


def plan(
    data: Any,
    directory: str | os.PathLike[str],
    *,
    n: float | None = None,
    budget: int | None = None,
    loss: str | Loss | None = None,
    groups: Any = None,
    n_supersamples: int | None = None,
    n_masks: int | None = None,
    n_resamples: int = 0,
    seed: int = 0,
) -> list[Path]:
    """Write one job file per run, with its seed and the rows to train on and to score, and return the files' paths.

    Args:
        data: The table, as for `audit`, or just its number of rows.
        directory: A new or empty folder. Jobs write their losses into its `results`, and `mitrain.load` reads them.
        loss: What is known of the loss that the jobs will compute.
    """
    if callable(data) or isinstance(n_masks, str):
        raise InputError(
            "A plan lists rows and sampled masks. Pass a table or its number of rows, and a number of masks."
        )
    if counted := isinstance(data, int | np.integer):
        data, groups = np.arange(whole("rows", data, least=0, most=MOST_ROWS)), False if groups is None else groups
    table, groups, n, related = with_groups(data, groups, n)
    assert isinstance(table, Table)
    related += () if counted else copied_rows(table)
    for warning in related:
        warnings.warn(warning, stacklevel=2)
    sizes: dict[str, Any] = {"n_supersamples": n_supersamples, "n_masks": n_masks}
    sizes["n_resamples"] = whole("n_resamples", n_resamples, least=0)
    layout = make_layout(table.size, "rows" if groups is None else "groups", n=n, seed=seed, budget=budget, **sizes)
    n = layout.lead.n
    if layout.count > MOST_JOBS or layout.count * n > MOST_EXAMPLES:
        raise InputError(
            Notice("plan_too_large", jobs=layout.count, n=n, most_jobs=MOST_JOBS, most_examples=MOST_EXAMPLES)
        )
    setup = Setup.elsewhere(
        data=str(table),
        n=n,
        loss=stated_facts(loss)[0],
        seed=layout.lead.seed,
        grouped=groups is not None,
        versions=library_versions(),
        warnings=tuple(related),
    )
    root = Path(directory).expanduser()
    # The jobs get their folder's name last, so a plan that was cut short starts no job and can be written again.
    draft = root / f"{_JOBS}{UNFINISHED}"
    if root.exists() and not draft.is_dir() and (not root.is_dir() or any(root.iterdir())):
        raise StoreError(f"{root} is not an empty folder, so it was left alone. Name a new one for the plan.")
    with writable(root):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for run in layout.runs():
            (draft / f"{run}.json").write_text(json.dumps(_job(layout[run.design], table, run)))
        (root / _RESULTS).mkdir(exist_ok=True)
        write_examples(root, Header.of(setup, table))
        write_manifest(root / MANIFEST, setup, layout)
        draft.rename(root / _JOBS)
    return [root / _JOBS / f"{run}.json" for run in layout.runs()]


def read_plan(directory: Path, loss: str | Loss | None) -> Runs:
    setup, layout, _ = read_manifest(directory / MANIFEST)
    results, faults = {}, []
    for run in layout.runs():
        try:
            if paths := _result_paths(directory, run):
                results[run] = _result(paths)
        except (ValueError, OSError, StoreError) as error:
            faults.append(f"{run}: {error}")
    if loss is not None or setup.loss.name == "unstated":
        values = np.concatenate([result["losses"].reshape(-1) for result in results.values()] or [np.full(1, np.nan)])
        facts, notes = stated_facts(loss, values)
        setup = replace(setup, loss=facts, notes=notes)
    outcomes = {}
    for run in list(results):
        try:
            job = json.loads((directory / _JOBS / f"{run}.json").read_bytes())
            outcomes[run] = [_outcome(layout[run.design], run, job, results.pop(run), setup)]
        except (ValueError, KeyError, OSError, DivergenceError) as error:
            faults.append(f"{run}: {error}")
    if faults:
        absent = [run for run in layout.runs() if not _result_paths(directory, run)]
        raise StoreError(
            f"{len(faults)} results in {directory / _RESULTS} are malformed. Mend or repeat those jobs; leaving a run "
            "out would change the algorithm being measured.\n"
            + "\n".join([*faults[:20], *([f"Missing: {listed(absent)}."] if absent else [])])
        )
    return collect_finished(read_header(directory, setup), layout, outcomes)


def _job(design: Design, table: Table, run: Run) -> dict[str, Any]:
    draw = design.draw(run, design.pool(run, table), table)
    training, scored = draw.training.positions, draw.scored_positions()
    own: dict[str, Any] = {} if draw.mask is None else {"mask": draw.mask}
    if table.groups is not None:
        own |= {"groups": scored, "group_sizes": table.groups.sizes[scored]}
    lists = {"train": table.rows_of(training), "evaluate": table.rows_of(scored)} | own
    return {"name": str(run), "seed": design.run_seed(run)} | {name: array.tolist() for name, array in lists.items()}


def _result_paths(directory: Path, run: Run) -> list[Path]:
    return [path for suffix in (".npz", ".json") if (path := directory / _RESULTS / f"{run}{suffix}").exists()]


def _result(present: list[Path]) -> Arrays:
    if len(present) > 1:
        raise InputError("there is both an .npz and a .json result. Remove the one that is out of date.")
    fields = read_arrays(present[0]) if present[0].suffix == ".npz" else json.loads(present[0].read_bytes())
    if not isinstance(fields, dict) or "losses" not in fields:
        raise InputError("the result has no field named losses. Write one loss for each row that the job evaluates.")
    if unknown := sorted(set(fields) - set(_FIELDS)):
        warnings.warn(Notice("unknown_result_fields", unknown=listed(unknown), known=listed(_FIELDS)), stacklevel=1)
    if np.size(fields.get("noise_std", ())) == 1:
        fields["noise_std"] = np.reshape(fields["noise_std"], ())
    known = ((name, fields[name]) for name in _FIELDS if name in fields)
    return {name: np.asarray(values) if name == "predictions" else numbers(values, name) for name, values in known}


def _outcome(design: Design, run: Run, job: dict[str, Any], result: Arrays, setup: Setup) -> Arrays:
    rows = len(job["evaluate"])
    for name in _OF_ROWS:
        if name in result and result[name].shape not in ((rows,), (rows, 1)):
            raise InputError(f"{name} has shape {result[name].shape}, but the job lists {rows} rows to evaluate.")
    raw = result["losses"].reshape(-1)
    losses = limited(raw, setup.loss)
    arrays: Arrays = {"clipped": np.array([np.count_nonzero(losses != raw), rows])} if setup.loss.clipped else {}
    examples, sizes = map(np.array, (job["groups"], job["group_sizes"]) if setup.grouped else (job["evaluate"], ()))
    parameters = {name: finite(values, name) for name, values in result.items() if name not in _OF_ROWS}
    output = Output.of(Trained(object(), **parameters))  # type: ignore[arg-type]
    if output.key is not None:
        arrays["key"] = np.array(output.key, dtype=np.int64)
    if design.keeps_output:
        arrays |= {name: array.reshape(() if name == "noise_std" else -1) for name, array in parameters.items()}
    guesses = None if setup.grouped or "predictions" not in result else finite(result["predictions"], "predictions")
    if guesses is not None and guesses.dtype.kind == "f" and np.array_equal(guesses, guesses.round()):
        guesses = guesses.astype(np.int64)
    arrays |= design.kept_losses(group_means(losses, sizes) if setup.grouped else losses, guesses)
    if "mask" in job:
        arrays["mask"] = np.array(job["mask"], dtype=np.uint8)
        if "scores" in result:
            scores = checked_scores(result["scores"].reshape(-1), (rows,))
            if setup.grouped:
                scores = compact(group_means(np.abs(scores) if setup.loss.name in RESIDUAL_LOSSES else scores, sizes))
            arrays["scores"] = scores.reshape(arrays["losses"].shape)
    if (kept := design.rows(run, examples)) is not None:
        arrays["rows"] = kept
    return arrays
