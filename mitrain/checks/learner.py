"""Checks that no run can learn from another, or from a model or rows that all runs share."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from mitrain.checks.data import holds_rows
from mitrain.data.adapters import Estimator
from mitrain.data.sources import Source, Table
from mitrain.designs.design import Outcome, Run
from mitrain.designs.layout import Layout
from mitrain.errors import InputError
from mitrain.notices import Notice
from mitrain.runs.identity import ARRAY, FIT, UNFITTED, Identity, is_fitted, reachable
from mitrain.runs.job import TrainingJob
from mitrain.runs.session import Session


def fitted_models(fit: Any, params: Mapping[str, Any], source: Source) -> tuple[Notice, ...]:
    """Warnings on fitted models that a learner brings to every run. Rows of the table that it brings are refused.

    `params` are the fit_params that are not sliced.
    """
    own = reachable(fit).values()
    estimators = [part.estimator for part in own if isinstance(part, Estimator)]
    given = reachable(estimators, "learner") | reachable(params, "fit_params")
    # A function may use a fitted model only as a pattern for new ones.
    copies = any(isinstance(part, FunctionType) and {"clone", "get_params"} & {*part.__code__.co_names} for part in own)
    found = [
        Notice("holds_fitted_model", kind=type(part).__name__)
        for part in (*given.values(), *(() if copies else own))
        if is_fitted(part)
    ][:1]
    found += [
        Notice("fitted_in_fit_params", name=name)
        for name, value in params.items()
        if name.endswith(("init_model", "xgb_model")) and value is not None and not found
    ]
    if isinstance(source, Table) and not source.lazy:
        inputs = source.pair[0] if isinstance(source.pair, tuple) else source.pair
        for path, part in given.items():
            if holds_rows(part, inputs):
                raise InputError(
                    f"{path.replace('learner.0', 'learner', 1)} holds rows of the audited table. Every run would see "
                    "them, held out or not, so gaps and bounds would be too small. Drop these rows from the table, or "
                    "stop early on a split of the run's own sample."
                )
    return tuple(found)


def check_fresh_start(job: TrainingJob, before: Identity, after: Identity, trained: Mapping[Run, Outcome]) -> None:
    """Raise if the learner carries state between runs, since it would then have seen held-out rows.

    The check repeats one run, and is made only if training changed an array that the learner can reach.
    """
    changed = [path for path, text in after.items() if text.startswith(ARRAY) and before.get(path) != text]
    if not changed or not trained:
        return
    run, again = next(iter(trained)), dict[Run, Outcome]()
    if job([run], again.__setitem__) is not None or not _agree(trained[run], again[run], tolerance=1e-3):
        raise InputError(
            f"Training changed {changed[0]}, and run {run} then gave another result from the same sample and seed. "
            "A model that is kept between runs has seen their held-out rows. Create it inside the learner."
        )


def keeps_first_fit(session: Session, before: Identity, after: Identity, order: Sequence[Run]) -> bool:
    """Whether the first runs changed a model that a run on another sample, which is needed anyway, leaves as it is.

    They may only have loaded it. If it was there before and they fitted it, the audit stops.
    """
    changed = [path for path, text in after.items() if path.endswith(FIT) and before.get(path) != text]
    fitted = [path for path in changed if not after[path].endswith(UNFITTED)]
    if not fitted or not (later := [run for run in session.pending(order) if not run.repeat]):
        return False
    first, second = session.pilot(later[:1])
    kept = [path for path in fitted if first.get(path) == second.get(path)]
    for path in kept:
        if before.get(path, "").endswith(UNFITTED):
            raise InputError(
                f"The first run fitted {path.removesuffix(FIT)}, and a run on another sample left it as it was, so it "
                "has seen the held-out rows of later runs. Create the model inside the learner, without warm_start."
            )
    return bool(kept)


def check_enumerable(layout: Layout, outcomes: Mapping[Run, Outcome]) -> None:
    for run in layout.repeats() if any(design.exhaustive for design in layout) else ():
        original = run._replace(repeat=False)
        if run in outcomes and original in outcomes and not _agree(outcomes[run], outcomes[original], tolerance=0):
            raise InputError(Notice("enumeration_needs_determinism", original=str(original)))


def _agree(first: Outcome, second: Outcome, *, tolerance: float) -> bool:
    one, other = first[-1], second[-1]
    if not tolerance and not np.array_equal(one.get("key", 0), other.get("key", 0)):
        return False
    return all(
        name in other
        and one[name].shape == other[name].shape
        and np.allclose(one[name], other[name], rtol=0, atol=tolerance * np.abs(one[name]).max(initial=0))
        for name in {"losses", "weights", "train", "test"} & set(one)
    )
