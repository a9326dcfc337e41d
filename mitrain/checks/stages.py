"""Every check of an audit, by when it runs. A check raises `InputError`, returns warnings, or withholds a bound.

The checks of the learner are written here: no run may learn from another, or from a model or rows that all share.
Four others need what only one step has, and that step calls them:
- `loss.refuse_dependence`, as the first models are scored;
- `estimates`, as I(W;S) and I(W;Zi) are measured;
- `bounds.without_false_sub_gaussian`, before any theorem gets σ;
- `bounds.rare_event_floor`, as the headline is chosen.
"""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from mitrain.checks import bounds, data
from mitrain.data.adapters import Estimator
from mitrain.data.copies import copied_rows
from mitrain.data.sources import Source, Table
from mitrain.designs.design import Outcome, Run
from mitrain.designs.layout import Layout
from mitrain.errors import InputError
from mitrain.estimate import Bound
from mitrain.findings import Findings
from mitrain.notices import Notice
from mitrain.runs.identity import ARRAY, FIT, UNFITTED, Identity, is_fitted, reachable
from mitrain.runs.job import TrainingJob
from mitrain.runs.runs import Runs
from mitrain.runs.session import Session


def before_training(fit: Any, fit_params: Mapping[str, Any], source: Source, table: Table) -> list[Notice]:
    """Return warnings on the learner and the data. `table` is the source itself, or one draw of a sampling function."""
    if not isinstance(source, Table):
        data.check_fresh_draws(source, table)
    warnings = [*_fitted_models(fit, fit_params, source), *table.warnings(fit)]
    if table.lazy:
        return warnings
    warnings += data.misaligned(table.data)
    # A sampling function's repeats belong to its law, and the command line has warned of copies itself.
    if table is source and not getattr(fit, "warns_of_copies", False):
        warnings += copied_rows(table)
    return [*warnings, *data.ordered_rows(table)]


def _fitted_models(fit: Any, params: Mapping[str, Any], source: Source) -> list[Notice]:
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
            if data.holds_rows(part, inputs):
                raise InputError(
                    f"{path.replace('learner.0', 'learner', 1)} holds rows of the audited table. Every run would see "
                    "them, held out or not, so gaps and bounds would be too small. Drop these rows from the table, or "
                    "stop early on a split of the run's own sample."
                )
    return found


def first_runs(job: TrainingJob, session: Session, runs: Sequence[Run]) -> tuple[Identity, Identity]:
    """Train the first few runs, and return descriptions of the user's objects from before and after.

    If that changed an array that the learner can reach, one run is repeated to see whether it carries state.
    """
    before, after = session.pilot(runs)
    changed = [path for path, text in after.items() if text.startswith(ARRAY) and before.get(path) != text]
    if changed and runs:
        run, again = runs[0], dict[Run, Outcome]()
        if job([run], again.__setitem__) or not _agree(session.outcomes[run], again[run], tolerance=1e-3):
            raise InputError(
                f"Training changed {changed[0]}, and run {run} then gave another result from the same sample and "
                "seed. A model that is kept between runs has seen their held-out rows. Create it inside the learner."
            )
    return before, after


def during_training(layout: Layout, session: Session, before: Identity, after: Identity) -> list[Notice]:
    """Warn if the first runs changed a model that a run on another sample, which is needed anyway, leaves as it is.

    They may only have loaded it. If it was there before and they fitted it, the audit stops.
    """
    after_training(layout, session)  # The repeats that are done may already stop an enumeration.
    changed = [path for path, text in after.items() if path.endswith(FIT) and before.get(path) != text]
    fitted = [path for path in changed if not after[path].endswith(UNFITTED)]
    if not fitted or not (later := [run for run in session.pending(layout.in_training_order()) if not run.repeat]):
        return []
    first, second = session.pilot(later[:1])
    kept = [path for path in fitted if first.get(path) == second.get(path)]
    for path in kept:
        if before.get(path, "").endswith(UNFITTED):
            raise InputError(
                f"The first run fitted {path.removesuffix(FIT)}, and a run on another sample left it as it was, so it "
                "has seen the held-out rows of later runs. Create the model inside the learner, without warm_start."
            )
    return [Notice("first_fit_kept")] if kept else []


def after_training(layout: Layout, session: Session) -> None:
    """Refuse to enumerate the masks of a learner whose seed matters."""
    outcomes = session.outcomes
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


def after_analysis(runs: Runs, findings: Findings, found: dict[str, Bound]) -> tuple[list[Notice], tuple[Notice, ...]]:
    """Return the contradictions among the bounds, and caveats for any bound that is quoted. Add other warnings."""
    contradictions = [
        Notice("contradiction", title=b.title, measured=refuted[0], assumes="; ".join(b.assumes) or "none stated")
        for b in found.values()
        if (refuted := bounds.refuted_by(b, findings.designs))
    ]
    caveats = bounds.heavy_tails(runs, findings, found)
    findings.warnings += bounds.reversed_gap(findings.designs)
    return contradictions, caveats
