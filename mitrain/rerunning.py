"""From a learner and data to `Runs`."""

import os
import reprlib
import sys
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from mitrain.checks import stages
from mitrain.checks.loss import refuse_dependence
from mitrain.data import named_losses
from mitrain.data.adapters import Estimator, FitParams, as_fit, check_call, keywords
from mitrain.data.copies import with_groups
from mitrain.data.losses import Loss, Scorer
from mitrain.data.sources import Table, as_source
from mitrain.designs.design import Design, Run
from mitrain.designs.layout import Layout, is_default, make_layout, sample_size
from mitrain.errors import InputError
from mitrain.notices import Notice, as_notices
from mitrain.rows import is_continuous, is_dataset, refuse_extreme, refuse_masked
from mitrain.runs.collecting import Header, collect
from mitrain.runs.execution import check_n_jobs
from mitrain.runs.identity import learner_name, library_versions
from mitrain.runs.job import TrainingJob
from mitrain.runs.memory import check_memory
from mitrain.runs.outputs import OutputRecorder
from mitrain.runs.recording import Recorder, Smoother
from mitrain.runs.runs import AT_OTHER_N, Runs, Setup, as_written
from mitrain.runs.session import Session, progress
from mitrain.runs.store import Store, writing

_PREVIEW_ROWS = 2000


def rerun(
    learner: Any,
    data: Any,
    *,
    n: float | None = None,
    budget: int | None = None,
    loss: str | Callable[[Any, Any], Any] | Loss | None = None,
    scoring: Any = None,
    groups: Any = None,
    fit_params: Mapping[str, Any] | None = None,
    statistic: Callable[[Any], Any] | None = None,
    record: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    n_supersamples: int | None = None,
    n_masks: int | Literal["all"] | None = None,
    n_resamples: int | None = None,
    designs: Sequence[Design] | None = None,
    smoothing: bool = True,
    seed: int = 0,
    n_jobs: int | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Runs:
    """Train a learner on many datasets and record what each run showed. The arguments are those of `audit`."""
    arguments = as_written(locals())
    check_n_jobs(n_jobs)
    fit = as_fit(learner, keywords(fit_params))
    begun = None if store is None else Store.opened(Path(store).expanduser())
    # Designs of the caller's own are sized for the table as it was given.
    groups = False if groups is None and designs is not None else groups
    source, groups, n, related = with_groups(data, groups, n, begun_apart=bool(begun and not begun.setup.grouped))
    is_table = isinstance(source, Table)
    if not isinstance(source, Table):
        check_call(source.function, "sampling function", "draw(size, rng)")
    if statistic is not None:
        check_call(statistic, "statistic", "statistic(sample)")
    functions = _record_functions(record)
    available, unit = source.size if isinstance(source, Table) else None, "rows" if groups is None else "groups"
    sizes = {"n": n, "n_supersamples": n_supersamples, "n_masks": n_masks, "n_resamples": n_resamples}
    by_default = designs is None and is_default(**sizes)
    # Earlier releases led with half of the table by default.
    if by_default and begun and begun.layout.lead.n == (half := sample_size(None, available, unit)):
        sizes["n"], by_default = half, False
    laid_out = partial(make_layout, available, unit, seed=seed, designs=designs, **sizes)
    layout = laid_out(budget=budget)
    check_memory(layout, {})
    table = source if isinstance(source, Table) else source.preview(_PREVIEW_ROWS)
    refuse_masked(groups, "groups")
    scorer = Scorer(_checked_loss(loss, fit, table), table, whole_population=is_table, learner=fit)
    params = FitParams.checked(keywords(fit_params), fit, source, groups)
    setup = Setup(
        learner=learner_name(fit),
        data=str(source),
        population="table" if is_table else "function",
        n=layout.lead.n,
        loss=scorer.facts,
        seed=layout.lead.seed,
        grouped=groups is not None,
        continuous=not is_table and is_continuous(table.data),
        baseline=scorer.baseline,
        facts=stated_by(fit, layout.lead.n, [design.n for design in layout]),
        notes=(*as_notices(getattr(fit, "notes", ())), *table.reading.notes),
        warnings=(*as_notices(getattr(fit, "warnings", ())), *stages.before_training(fit, params.fixed, source, table)),
        versions=library_versions(fit, loss),
        arguments=arguments,
    )
    header = (Header.of(setup, table) if is_table else Header(setup)).warning(*related)
    smoother = Smoother(scorer, table, setup.facts, on=smoothing)
    recorder = Recorder(scorer, statistic, functions, table.rows_at_once(fit), smoother, refuse_dependence)
    job = TrainingJob(fit, source, OutputRecorder.around(recorder, scoring, table, layout.lead.name), layout, params)
    if store is None:
        return _complete(job, header, None, n_jobs, budget, laid_out)
    # A small budget leaves out the side designs, and its store must still resume under a larger one.
    whole = replace(job, layout=laid_out(budget=None, n_resamples=None)) if by_default else job
    with writing(store, header, layout, whole.identity(smoothing=smoothing, dataset=is_dataset(data))) as opened:
        return _complete(job, header, opened, n_jobs, budget, laid_out)


def _complete(
    job: TrainingJob,
    header: Header,
    store: Store | None,
    n_jobs: int | None,
    budget: int | None,
    laid_out: Callable[..., Layout],
) -> Runs:
    layout = job.layout = job.layout.continuing(store.layout) if store else job.layout
    order = layout.in_training_order()
    with progress() as show:
        session = Session(job, store, n_jobs, lambda done: show(done, len(order), _share_done(layout, done)))
        if store:
            session.confirm(replace(job, layout=store.layout), store.layout.in_training_order())
        outcomes, pending = session.outcomes, session.pending(order)
        before, after = stages.first_runs(job, session, pending)
        if budget is not None:
            begun, layout = layout, _within_budget(job, session, set(pending), budget, laid_out)
            if store and store.layout == begun != layout:
                store.layout = layout
                store.save_manifest()
        layout = layout.settled(outcomes)
        order = layout.in_training_order()
        spare = check_memory(layout, outcomes)
        found = stages.during_training(layout, session, before, after)
        if store:
            store.expect(layout)
            found = store.kept_warnings(found)
        session.finish(order, spare)
        if budget is None and (extended := layout.extended(outcomes)) != layout:
            layout, order = extended, extended.in_training_order()
            if store:
                store.expect(layout)
            session.finish(order, check_memory(layout, outcomes))
    stages.after_training(layout, session)
    return collect(header.warning(*found), layout, outcomes)


def _share_done(layout: Layout, done: int) -> float:
    """Return the share of all training examples that the first `done` runs hold, since small runs take less time."""
    work = 0
    for design in reversed(layout.designs):
        work += design.n * min(done, design.count)
        done = max(done - design.count, 0)
    return work / sum(design.n * design.count for design in layout)


def _within_budget(
    job: TrainingJob, session: Session, pending: set[Run], budget: int, laid_out: Callable[..., Layout]
) -> Layout:
    """Return a layout that leaves room for the checks of the learner, and if it can, for runs that share seeds."""
    outcomes, layout, job.preloads_torch = session.outcomes, job.layout, "torch" in sys.modules
    checks, firsts = job.trainings - len(outcomes.keys() & pending), [design.first_runs(1)[0] for design in layout]
    session.finish(firsts)
    # A loop or a sampler is trained again to check it. No run is checked more than the first of its design.
    each = {run.design: 1 + int(outcomes[run][-1].get("records.further_trainings", 0)) for run in firsts}

    def cost(layout: Layout) -> int:
        """What the layout takes from nothing, or what this call would then have spent, if that is more."""
        runs = set(layout.in_training_order())
        now = (runs - outcomes.keys()) | (outcomes.keys() & pending)
        total, rest = (sum(each.get(run.design, 1) for run in some) for some in (runs, now))
        return max(total, checks + rest)

    def largest(changed: Callable[[Layout], Layout]) -> Layout | None:
        @cache
        def at(size: int) -> Layout | None:
            with suppress(InputError):
                return changed(laid_out(budget=size).continuing(layout))
            return None

        fitting = bisect(range(budget + 1), budget, key=lambda size: cost(found) if (found := at(size)) else 0)
        return at(fitting - 1)

    if (plain := layout if cost(layout) <= budget else largest(lambda same: same)) is None:
        raise InputError(Notice("budget_spent_on_checks", budget=budget, needed=cost(layout)))
    deciding = [run for design in plain for run in design.deciding_runs(plain.repeats())]
    session.finish(deciding, check_memory(plain, outcomes))
    if not deciding or plain.extended(outcomes) == plain:
        return plain
    paired = largest(lambda smaller: smaller.extended(outcomes))
    return paired if paired and paired.probes() else plain


def stated_by(fit: Any, lead: int, sizes: Iterable[int]) -> dict[str, Any]:
    """Return what the learner states of its runs at the leading n, and at each other n where that differs."""
    facts = {n: dict(fit.facts(n)) if callable(getattr(fit, "facts", None)) else {} for n in sizes}
    others = {str(n): own for n, own in facts.items() if n != lead and own != facts[lead]}
    return facts[lead] | ({AT_OTHER_N: others} if others else {})


def default_loss(fit: Any, data: Any) -> Loss:
    source = as_source(data, None)
    return _chosen_loss(None, fit, source if isinstance(source, Table) else source.preview(_PREVIEW_ROWS))


def _record_functions(record: Any) -> dict[str, Callable[[Any, Any], Any]]:
    named = {} if record is None else record
    # A name becomes that of a file in a store's archives.
    if not isinstance(named, Mapping) or not all(isinstance(name, str) and name.isprintable() for name in named):
        raise InputError(
            f"record is {reprlib.repr(record)}. Pass a dict from names to functions: {{'margin': margin}}."
        )
    for name, function in named.items():
        check_call(function, f"record {name!r}", "record(hypothesis, sample)")
    return dict(named)


def _checked_loss(loss: Any, fit: Any, table: Table) -> Loss:
    targets = table.pair[1] if isinstance(table.pair, tuple) and len(table.pair) > 1 else table.pair
    if not callable(getattr(loss, "name_or_function", loss)):
        refuse_masked(targets, "targets")
    if isinstance(getattr(fit, "learner", fit), Estimator) or getattr(fit, "takes_datasets", False):
        refuse_masked(table.pair, "data")
    chosen = _chosen_loss(loss, fit, table)
    if chosen.name_or_function in ("squared", "absolute") and not isinstance(targets, tuple | Mapping):
        refuse_extreme(targets, "targets", power=2 if chosen.name_or_function == "squared" else 1)
    return chosen


def _chosen_loss(loss: Any, fit: Any, table: Table) -> Loss:
    if loss is None:
        loss = getattr(fit, "loss", None) or named_losses.by_labels(table.pair, fit)
    chosen = loss if isinstance(loss, Loss) else Loss(loss)
    if callable(chosen.name_or_function):
        check_call(chosen.name_or_function, "loss", "loss(hypothesis, sample)")
    return chosen
