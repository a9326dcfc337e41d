"""The entry points that end in a `Report`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from mitrain.analysis.applying import bounds_from, checked_theorems
from mitrain.analysis.headline import choose, conclusion, verdict
from mitrain.analysis.membership import measure_membership
from mitrain.analysis.population import population_risks, widen_information
from mitrain.analysis.quantity import Quantity, measure_quantities
from mitrain.analysis.resample import measure_resample
from mitrain.analysis.rows import row_methods
from mitrain.analysis.scoring import measure_scores
from mitrain.analysis.supersample import measure_supersample
from mitrain.analysis.trajectory import measure_noise, measure_paths
from mitrain.arguments import check_confidence
from mitrain.catalog.theorem import Theorem
from mitrain.checks import stages
from mitrain.checks.bounds import without_false_sub_gaussian
from mitrain.data.losses import Loss, LossFacts
from mitrain.data.tasks import last_step
from mitrain.designs.design import Design
from mitrain.designs.tallied import TalliedRuns
from mitrain.errors import InputError, StoreError, listed
from mitrain.estimators.supersample.information import Method
from mitrain.estimators.supersample.pooled import check_method
from mitrain.findings import Findings
from mitrain.notices import Notice, grouped
from mitrain.report import Report
from mitrain.rerunning import rerun
from mitrain.rows import refuse_extreme
from mitrain.runs import plans, store
from mitrain.runs.identity import is_fitted
from mitrain.runs.runs import Runs

Intervals = Literal["population", "rerun"]
# What the mean of a named loss obeys, although single losses may be larger.
_MEAN_LIMITS = dict.fromkeys(("squared", "absolute", "log", "next_token"), (0.0, math.inf))
_MEAN_LIMITS["balanced_zero_one"] = (0.0, 1.0)


def audit(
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
    theorems: Iterable[Theorem] = (),
    quantities: Iterable[Quantity] = (),
    n_supersamples: int | None = None,
    n_masks: int | Literal["all"] | None = None,
    n_resamples: int | None = None,
    designs: Sequence[Design] | None = None,
    smoothing: bool = True,
    confidence: float = 0.95,
    estimator: Method = "corrected",
    intervals: Intervals = "population",
    seed: int = 0,
    n_jobs: int | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Report:
    """Rerun a learner, estimate what its output reveals about its training data, and bound its generalization gap.

    Args:
        learner: A scikit-learn estimator or pipeline, one of `mitrain.learners`, or a function `fit(sample, rng)`.
        data: Aligned parts such as `(X, y)`, one row-indexed object, or a function `draw(size, rng)`.
        n: Examples in each training set, or their share of the table. Above half, each run holds out the rest of
            the table. By default 90% of a table, with smaller designs beside it that measure information, unless
            `n_supersamples` or `n_masks` is given: then half the table, and at most 1,000.
        budget: The most trainings to spend, checks included. It sets the numbers of runs that you leave unset.
        loss: A name, a function `loss(hypothesis, sample)` with one value per row, or a `Loss`. By default 0-1 for
            classes and squared error for numbers.
        scoring: Scorers as `cross_validate` takes them, or `mse`, `mae` and `rmse`. Each gets a training and a test
            value with intervals, and no bound. With a rare class, by default ROC AUC or balanced accuracy.
        groups: One name per row, where rows belong together. A group is then sampled and masked whole.
            By default, copies far beyond chance are grouped; False groups nothing.
        fit_params: Keyword arguments for the learner, such as `{"sample_weight": weights}`. Those with one value per
            row are sliced with the rows.
        statistic: A function of the sample through which alone, you claim, the output depends on it.
        record: Functions `f(hypothesis, sample)` by name, each with a number or an array per row. Their values are
            kept in each design's `records`, such as `report.runs.supersample.records`.
        theorems, quantities: Bounds of your own, each a `Theorem`; and numbers of your own, each a `Quantity`.
        n_supersamples: Draws of 2n examples, 5 by default; 0 leaves that design out.
        n_masks: Trainings on each supersample, 30 by default, or "all" for all 2^n masks of a deterministic learner.
            With n above half the table, n_supersamples × n_masks is the number of runs.
        n_resamples: Trainings on fresh samples; 0 leaves that design out. By default 30, 200 or 1,000, as many as the
            estimators that apply can use.
        designs: Design objects, each with its own n and sizes, in place of `n`, `budget` and those three numbers.
        smoothing: Whether to score weights with noise added too, which gives a noiseless learner a global bound.
        confidence: The level of every interval.
        estimator: "plug-in" counts masks without correcting their bias, as published experiments do.
        intervals: "rerun" treats the table as the population, so that intervals cover only the noise of retraining.
        seed: Fixes every run, whatever the number of workers.
        n_jobs: Worker processes; -1 for all cores. By default all cores once the work is worth starting them.
        store: A folder that keeps each run as it finishes. The same call resumes from it.
    """
    given, options = dict(locals()), analysis_options(confidence, estimator, theorems, intervals, quantities)
    runs = rerun(**{name: value for name, value in given.items() if name not in options})
    if hasattr(learner, "get_params") and is_fitted(last_step(learner)):
        runs = replace(runs, setup=replace(runs.setup, notes=(*runs.setup.notes, Notice("retrains_clones"))))
    return analyze(runs, scoring=scoring, **options)


def analyze(
    runs: Runs,
    *,
    scoring: Any = None,
    confidence: float = 0.95,
    estimator: Method = "corrected",
    intervals: Intervals = "population",
    theorems: Iterable[Theorem] = (),
    quantities: Iterable[Quantity] = (),
) -> Report:
    """Estimate information and bounds from recorded runs. Nothing is trained. The options are those of `audit`."""
    if not isinstance(runs, Runs):
        raise InputError(f"analyze got a {type(runs).__name__}. Pass the Runs from mitrain.rerun or Runs.from_arrays.")
    options, limits = analysis_options(confidence, estimator, theorems, intervals, quantities), runs.setup.loss.range
    sizes = {name: record.n for name, record in runs.designs.items()}
    findings = Findings(confidence=confidence, estimator=estimator, limits=limits, sizes=sizes)
    findings.mean_limits = _MEAN_LIMITS.get(runs.setup.loss.name, findings.mean_limits)
    is_erm = isinstance(runs.designs[runs.lead], TalliedRuns)
    # Tallies keep no losses by row. Training sets as large as the table can only be meant as draws from it.
    if runs.setup.population == "table" and (is_erm or (runs.index is not None and runs.setup.n >= len(runs.index))):
        intervals = "rerun"
    if intervals == "population" and runs.index is not None:
        findings.table_size = len(runs.index)
    for name, record in runs.designs.items():
        refuse_extreme(getattr(record, "losses", getattr(record, "test", ())), "losses")
        risks = record.risks(limits=limits, deterministic=bool(runs.deterministic), confidence=confidence)
        if findings.table_size:
            risks = population_risks(record, risks, findings.table_size, limits, confidence)
        findings.designs[name] = risks.within(*findings.mean_limits)
    trusted = without_false_sub_gaussian(runs, findings)
    _state_tails(trusted.setup.loss, findings)
    if is_erm:
        from mitrain.analysis.erm.bounds import erm_report

        if options["quantities"]:
            raise InputError(Notice("erm_quantities"))
        return replace(erm_report(runs, findings, options["theorems"]), intervals=intervals)
    # Each step may read what those before it added, and most see only the runs at one design's n.
    measure_resample(trusted.beside("resample"), findings)
    measure_noise(trusted.beside("resample"), findings)
    measure_paths(trusted.beside(runs.lead), findings)
    measure_supersample(trusted.beside("supersample"), findings)
    for record in runs.designs.values():
        record.measure(findings)
    measure_membership(trusted.beside(runs.lead), findings)
    if findings.table_size:
        widen_information(trusted, findings, findings.table_size)
    measure_quantities(runs, findings, options["quantities"])
    designs, bounds = findings.designs, bounds_from(findings, options["theorems"])
    earlier = [analyze(record, scoring=scoring, **options) for record in runs.checkpoints[:-1]]
    contradictions, caveats = stages.after_analysis(trusted, findings, bounds)
    # An assumption that failed at an earlier checkpoint is no better at the last.
    failed = ((f"{each.runs.step:g}", w) for each in earlier for w in each.warnings if w.code == "contradiction")
    contradictions += [Notice("contradiction_at", steps=listed(at), notice=w) for w, at in grouped(failed).items()]
    bounds, ranked = choose(trusted, findings, bounds, caveats)
    best = bounds[ranked[0]] if ranked and not contradictions else None
    report = Report(
        runs=runs,
        confidence=confidence,
        estimator=estimator,
        intervals=intervals,
        limited_by_rows=findings.limited_by_rows,
        designs=designs,
        scores=measure_scores(runs, findings, scoring),
        quantities=findings.quantities,
        information={name: findings.information[name] for name in findings.quantities if name in findings.information},
        unmeasured=findings.unmeasured,
        bounds=bounds,
        sections=findings.sections,
        ranking=ranked,
        headline=ranked[0] if best and best.status == "ok" and runs.n_of(best.design) == runs.setup.n else None,
        conclusion="",
        verdict="",
        warnings=(*contradictions, *findings.warnings, *runs.setup.warnings),
        contradicted=bool(contradictions),
        notes=(*runs.setup.notes, *findings.notes),
        runs_to_halve={
            name: record.runs_to_halve(confidence)
            for name, record in runs.designs.items()
            if designs[name].gap.low < designs[name].gap.high or not record.holds_out
        },
        **row_methods(runs, confidence),
    )
    report = replace(report, conclusion=conclusion(report), verdict=verdict(report))
    return replace(report, checkpoints=(*earlier, report)) if runs.checkpoints else report


def load(path: str | os.PathLike[str], *, loss: str | Loss | None = None, **options: Any) -> Report:
    """Report from a store, from a plan's folder, or from an .npz of `masks` and `losses`, without learner or data.

    `loss` says what is known of losses that were computed elsewhere. The `options` are those of `analyze`, whose
    `scoring` replaces the scorers of a store.
    """
    if (source := Path(path).expanduser()).is_file():
        return analyze(_read_npz(source, loss), **options)
    if (source / plans.MANIFEST).exists():
        return analyze(plans.read_plan(source, loss), **options)
    if not (source / store.MANIFEST).exists():
        found = f"has neither {store.MANIFEST} nor {plans.MANIFEST}" if source.exists() else "does not exist"
        raise StoreError(f"{source} {found}. Name a store, a plan's folder, or an .npz of masks and losses.")
    if loss is not None:
        raise InputError(f"{source} is a store, which records its own loss. Leave out the loss.")
    return analyze(store.read_store(source), **options)


def _read_npz(path: Path, loss: str | Loss | None) -> Runs:
    arrays = store.read_arrays(path)
    if not {"masks", "losses"} <= set(arrays):
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}, but a report needs masks and losses. Save them by name: "
            "numpy.savez(path, masks=masks, losses=losses)."
        )
    optional = {name: arrays[name] for name in ("predictions", "scores") if name in arrays}
    runs = Runs.from_arrays(arrays["masks"], arrays["losses"], **optional, loss=loss)
    return replace(runs, setup=replace(runs.setup, data=f"the losses in {path.name}"))


def analysis_options(
    confidence: float = 0.95,
    estimator: str = "corrected",
    theorems: Iterable[Theorem] = (),
    intervals: str = "population",
    quantities: Iterable[Quantity] = (),
) -> dict[str, Any]:
    """The options of `analyze`, checked before any training."""
    check_confidence(confidence)
    check_method(estimator)
    if intervals not in get_args(Intervals):
        raise InputError(Notice("bad_intervals", value=intervals))
    own = tuple(quantities) if isinstance(quantities, Iterable) else (quantities,)
    if not all(isinstance(each, Quantity) for each in own):
        raise InputError(Notice("not_quantities"))
    checked = {"quantities": own, "theorems": checked_theorems(theorems, [each.key for each in own])}
    return checked | {"confidence": confidence, "estimator": estimator, "intervals": intervals}


def _state_tails(loss: LossFacts, findings: Findings) -> None:
    if loss.sigma is None:
        findings.provide("sigma", Notice("unknown_tails"))
    else:
        source = "as stated" if loss.sigma == loss.sub_gaussian else "by its range"
        findings.provide("sigma", loss.sigma, f"the loss is sub-Gaussian with σ = {loss.sigma:.4g}, {source}")
    if loss.psi is not None:
        findings.provide("psi", loss.psi, "the stated ψ bounds the log-MGF of −loss")
