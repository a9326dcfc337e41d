"""The audit of one model that is already fitted."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from mitrain import bounds
from mitrain.analysis.headline import verdict
from mitrain.analysis.membership import Attacked, report_attack
from mitrain.analysis.rows import influences, row_names, slice_table
from mitrain.analysis.scoring import measure_scores
from mitrain.arguments import check_confidence, whole
from mitrain.catalog.pac_bayes import CERTIFIED
from mitrain.checks.bounds import reversed_gap
from mitrain.checks.data import holds_rows, ordered_rows
from mitrain.checks.loss import refuse_dependence
from mitrain.checks.shift import shift_p_value, ties_are_copies
from mitrain.data.adapters import Estimator
from mitrain.data.copies import Relatives, copied_rows, parts_of, relatives, row_bytes, with_groups
from mitrain.data.learner import DivergenceError, Output
from mitrain.data.losses import RESIDUAL_LOSSES, Loss, Scorer
from mitrain.data.sources import Examples, Table
from mitrain.data.tasks import as_matrix, fractional
from mitrain.designs.design import Run
from mitrain.designs.leave_out import LeaveOutRuns
from mitrain.designs.model import ModelRun, References
from mitrain.document import Document, rounded_up
from mitrain.document import Table as Shown
from mitrain.errors import InputError
from mitrain.estimate import Bound, Estimate, Floats
from mitrain.estimators.intervals import binomial_limits
from mitrain.estimators.membership import Bits, MembershipTable, attacks_on_one, beliefs, best_attack
from mitrain.findings import Findings
from mitrain.notices import Notice
from mitrain.render.audit_document import TOP_ROWS
from mitrain.report import Report
from mitrain.rerunning import default_loss, rerun
from mitrain.rows import as_numbers, is_dataset, is_torch, storable
from mitrain.runs.identity import learner_name
from mitrain.runs.outputs import OUTPUTS, OutputRecorder
from mitrain.runs.recording import Recorder
from mitrain.runs.runs import Runs, Setup

# Each fold needs both sides. Leakage is withheld from at most the share _SHIFT_LEVEL of random splits.
_FOLDS, _SHIFT_LEVEL, _REFUSAL_LEVEL, _MOST_UNEVEN = 10, 0.01, 0.001, 4


def audit_model(
    model: Any,
    train: Any,
    test: Any,
    *,
    budget: int = 0,
    learner: Any = None,
    loss: str | Callable[[Any, Any], Any] | Loss | None = None,
    scoring: Any = None,
    groups: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Report:
    """Measure a fitted model's error and gap, certify its risk, and attack it. The other options are those of `audit`.

    Args:
        model: An estimator, a torch module or a function of X. With None, saved predictions stand in the place of X:
            labels, amounts, or probabilities with a column for each class in sorted order.
        train, test: (X, y) of its training rows, and of rows that had no part in fitting, tuning or early stopping.
        budget: Reference models to train on halves of all these rows, which strengthen the attack: 0, or at least 2.
        learner: What trains the references, as in `audit`. By default, clones of the model.
        groups: The groups of the training rows and those of the test rows, as a pair.
    """
    check_confidence(confidence)
    table, member, warnings = _examples(model is None, train, test, groups)
    with suppress(InputError):  # Only references need a clone.
        learner = Estimator(model) if learner is None and hasattr(model, "get_params") else learner
    if whole("budget", budget, least=0) and (budget < 2 or learner is None or model is None):
        raise InputError(Notice("references_need_learner"))
    loss = default_loss(learner, table.pair) if loss is None else loss if isinstance(loss, Loss) else Loss(loss)
    runs, record = _scored(model, table, member, loss, scoring, whole("seed", seed, least=0))
    found, attacked = Findings(confidence=confidence, table_size=table.size, warnings=warnings), None
    found.designs["model"] = record.risks(limits=runs.setup.loss.range, confidence=confidence)
    found.warnings += reversed_gap(found.designs)
    found.notes += [Notice("only_labels_compared")] if model is None else []
    if (p_value := _shift(table, member, model is None)) < _SHIFT_LEVEL:
        found.record("model_score_cmi", shifted := Notice("shifted_rows", p_value=p_value))
        found.warnings.append(shifted)
    else:
        references = None
        if budget:
            halves, rows = [References(n=table.size // 2, n_leave_outs=budget)], table.reading.live or table.data
            options: dict[str, Any] = {"loss": loss, "scoring": [], "smoothing": False, "seed": seed, "n_jobs": n_jobs}
            others = rerun(learner, rows, groups=runs.groups, designs=halves, **options)
            references, found.warnings = others.leave_out, [*dict.fromkeys([*found.warnings, *others.setup.warnings])]
        report_attack(runs, attacked := attack(runs, record, references), float(member.mean()), found)
        found.notes += [] if budget else [Notice("no_references")]
    # The mean error of a group that the user made may be any fraction, whatever these groups show.
    certificate = _certificate(record.losses[~member], runs.setup, 1 - confidence, groups is None or groups is False)
    scores = measure_scores(runs, found, scoring)
    report = replace(_report(runs, record, attacked, found, certificate), scores=scores)
    return replace(report, verdict=verdict(report))


def _examples(saved: bool, train: Any, test: Any, groups: Any) -> tuple[Table, Bits, list[Notice]]:
    """Return one table of both sides, which of its examples were trained on, and warnings. Copies form one example."""
    first, second = parts = [Table(data) for data in (train, test)]
    if any(part.reading.live for part in parts) and all(is_dataset(x) and hasattr(x, "__len__") for x in (train, test)):
        from torch.utils.data import ConcatDataset

        data: Any = ConcatDataset([train, test])
    else:
        data = _joined(*(part.take(np.arange(part.size)) for part in parts))
    lazy = first.lazy or second.lazy
    keys = [_identifying(part, saved, lazy) for part in parts]
    if holds_rows(*keys[::-1]):
        raise InputError(Notice("test_rows_trained_on"))
    if isinstance(groups, tuple | list) and len(groups) == 2:
        if [*map(np.shape, groups)] != [(first.size,), (second.size,)]:
            raise InputError(Notice("model_groups_unfit"))
        groups = [*groups[0], *groups[1]]
    copies = _copies(Table(_joined(*keys) if lazy else data), first.size, saved) if groups is None else None
    table, _, _, warnings = with_groups(data, copies or (False if groups is None else groups), None)
    assert isinstance(table, Table)
    everyone = Examples(table, np.arange(table.size))
    trained = everyone.means(everyone.rows < first.size)
    if (on_both := (trained > 0) & (trained < 1)).any() and not copies:
        raise InputError(Notice("model_groups_unfit"))
    if (fewest := min(np.sum(trained > 0), np.sum(trained == 0))) < _FOLDS:
        raise InputError(Notice("model_needs_rows", rows=fewest, least=_FOLDS))
    # Rows with many copies seldom stay test rows, so those that stay stand for the rest only if both are alike.
    if on_both.sum() >= _FOLDS and _shift(table, on_both, saved) < _REFUSAL_LEVEL:
        raise InputError(Notice("copies_unlike_others", rows=on_both.sum()))
    warnings += [] if table.lazy else [*ordered_rows(table), *(() if saved else copied_rows(table))]
    return table, trained > 0, warnings


def _shift(table: Table, side: Bits, saved: bool) -> float:
    """The p-value that both sides have one law. Saved outputs differ by training itself, so only labels count."""
    return shift_p_value(Table(table.pair[1], table.groups and table.groups.codes) if saved else table, side)


def _identifying(part: Table, saved: bool, lazy: bool) -> Any:
    """Return what tells a row from others: its saved outputs and label, its inputs, or a hash if it is lazy."""
    if saved:
        return as_numbers(part.pair, most_columns=sys.maxsize)
    if not lazy:
        return part.pair[0] if isinstance(part.pair, tuple) else part.pair
    blocks = Examples(part, np.arange(part.size)).blocks(part.rows_at_once(None))
    return [f"{hash(row):020}" for block in blocks for row in zip(*map(row_bytes, parts_of(block)), strict=True)]


def _copies(table: Table, n: int, saved: bool) -> Relatives | None:
    """Find copies among all rows, or else among the test rows, of which a few copies are a larger share."""
    if (found := relatives(table)) is None and (found := relatives(Table(table.take(np.arange(n, table.size))))):
        found = found._replace(firsts=np.r_[:n, n + found.firsts])
    if found is None:
        return None
    if saved:
        outputs, sizes = as_matrix(table.pair[0]), np.bincount(found.firsts)
        traits = [storable(table.pair[1]), np.arange(table.size) < n]
        if not fractional(outputs) or not ties_are_copies(outputs, traits):
            return None
        # Ties that are far larger than the others are by chance, and counting each once would distort the error.
        if sizes.max() > _MOST_UNEVEN * np.median(sizes[sizes > 1]):
            raise InputError(Notice("saved_copies_among_ties"))
    return Relatives(found.firsts, Notice("model_copies", copies=found.notice.fields["copies"]))


def _report(runs: Runs, record: ModelRun, attacked: Attacked | None, found: Findings, certificate: Bound) -> Report:
    import pandas as pd

    confidence, level = found.confidence, 100 * found.confidence
    columns = row_names(runs, np.arange(len(record.member))) | {"member": record.member, "loss": record.losses}
    rows = pd.DataFrame(columns | {"exposure": beliefs(attacked.ratios[:, 0], record.member) if attacked else np.nan})

    def figures(chosen: Bits) -> dict[str, Estimate]:
        own = record.risks(limits=runs.setup.loss.range, confidence=confidence, rows=chosen)
        rates = attacked.within(chosen, confidence) if attacked else {}
        return {"risk": own.test, "train": own.train, "gap": own.gap} | rates

    return ModelReport(
        runs=runs,
        **{name: getattr(found, name) for name in ("confidence", "designs", "information", "unmeasured", "sections")},
        bounds={"risk_bound": certificate},
        verdict="",
        conclusion=certificate.reason or Notice("model_certified", level=level, most=rounded_up(certificate.high)),
        warnings=tuple(found.warnings),
        notes=tuple(found.notes),
        _rank_rows=lambda: rows.sort_values(["member", "exposure"], ascending=False, ignore_index=True),
        _slice=partial(slice_table, runs, figures),
        _influences=partial(influences, runs, confidence=confidence),
    )


def _joined(first: Any, second: Any) -> Any:
    """Return the rows of both, in the container that they share."""
    import pandas as pd

    try:
        if isinstance(first, tuple):
            return tuple(_joined(*parts) for parts in zip(first, second, strict=True))
        if isinstance(first, Mapping):
            return {name: _joined(first[name], second[name]) for name in first}
        if isinstance(first, list):
            return [*first, *second]
        if sparse.issparse(first):
            return sparse.vstack([first, second], format="csr")
        if hasattr(first, "iloc"):
            return pd.concat([first, second[first.columns] if first.ndim == 2 else second])
        rows = np.concatenate([first, second])
        return first.new_tensor(rows) if is_torch(first, "Tensor") else rows
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(Notice("train_unlike_test", error=error)) from error


def _saved(table: Table, groups: Any, loss: Loss) -> tuple[Table, Loss]:
    """Return saved predictions with their labels as column numbers, and the loss with what the predictions are."""
    outputs, labels = map(as_matrix, table.pair[:2])
    are_scores = loss.outputs or fractional(outputs) or outputs.size > labels.size
    if loss.name_or_function in RESIDUAL_LOSSES or not are_scores:
        return table, loss
    classes, codes = np.unique(labels, return_inverse=True)
    if labels.shape[1] == 1 and len(classes) != max(outputs.shape[1], 2):
        raise InputError(Notice("columns_are_not_classes", columns=outputs.shape[1], classes=len(classes)))
    return Table((outputs, codes.reshape(labels.shape)), groups), replace(loss, outputs=loss.outputs or "probabilities")


def _scored(model: Any, given: Table, member: Bits, loss: Loss, scoring: Any, seed: int) -> tuple[Runs, ModelRun]:
    """Record the model as one run of a leave-out design."""
    design, name = References(n=int(member.sum())), "saved predictions" if model is None else learner_name(model)
    groups = None if given.groups is None else given.groups.codes
    table, loss = _saved(given, groups, loss) if model is None else (given, loss)
    scorer = Scorer(loss, table, whole_population=True, learner=model)
    if not scorer.labelled_rows(table.pair).all():
        raise InputError(Notice("model_needs_labels", mark=scorer.task.ignore))
    recorder = Recorder(scorer, rows_at_once=table.rows_at_once(model), check_loss=refuse_dependence)
    recorder = OutputRecorder.around(recorder, scoring, table, design.name)
    trained, everyone = Examples(table, np.flatnonzero(member)), Examples(table, np.arange(table.size))
    try:
        output = Output.bare(np.asarray if model is None else model)
        arrays = recorder(design, trained, [everyone], output, Run(design.name, 0))
    except DivergenceError as error:
        raise InputError(f"The model cannot be audited: {error}. Check its weights and X.") from error
    record = ModelRun(n=design.n, losses=arrays["losses"].astype(float), scores=arrays.get("scores"), member=member)
    setup = Setup(learner=name, data=str(given), population="table", n=design.n, loss=scorer.facts, seed=seed)
    runs = Runs(
        setup=replace(setup, baseline=scorer.baseline, grouped=given.groups is not None),
        designs={"model": record},
        clipped_fraction=float(np.divide(*arrays["clipped"])) if "clipped" in arrays else None,
        index=given.index,
        labels=given.labels,
        groups=groups,
        outputs={key.removeprefix(OUTPUTS): values for key, values in arrays.items() if key.startswith(OUTPUTS)},
    )
    return runs, record


def attack(runs: Runs, record: ModelRun, references: LeaveOutRuns | None) -> Attacked:
    """Attack each tenth of the examples in the way that the other nine suggest."""
    member, rows, residual = record.member, np.arange(len(record.member)), runs.setup.loss.name in RESIDUAL_LOSSES
    models: list[ModelRun | LeaveOutRuns] = [record, references] if references else [record]
    scored = [model.scores for model in models if model.scores is not None]
    scores = np.vstack(scored) if len(scored) == len(models) else -np.vstack([model.losses for model in models])
    scores = -np.abs(scores) if residual else scores
    # Unlike logits, residuals and losses have no scale of their own.
    scores = scores / (scores.std() or 1) if scores.max() <= 0 or len(scored) < len(models) else scores
    classes = 0 * rows if runs.labels is None or residual else np.unique(runs.labels, return_inverse=True)[1]
    attacks = attacks_on_one(scores, references.masks.view(bool) if references else np.zeros(0, bool), classes)
    folds = np.argsort(np.argsort(np.random.default_rng(runs.setup.seed).random(len(rows)) + member)) % _FOLDS
    ratios, half = np.zeros((len(rows), 1), np.float32), folds % 2 == 1
    for fold in range(_FOLDS):
        ratios[folds == fold, 0] = best_attack(attacks, member, folds != fold)
    # Each example counts as a run too. That doubles its variance, since it also helped to attack the others.
    cells = MembershipTable(member[:, None], rows, rows[:, None])
    return Attacked(cells, ratios, (cells.only(rows[half]), best_attack(attacks, member, ~half)[:, None]), rows)


def _certificate(losses: Floats, setup: Setup, delta: float, single_rows: bool) -> Bound:
    entry, limits = CERTIFIED["hold_out"], setup.loss.range
    told: dict[str, Any] = {name: getattr(entry, name) for name in ("title", "formula", "reference", "assumes")}
    bound = Bound(**told, design="model", uses=(), on="model_risk")
    if limits is None or setup.loss.name == "balanced_zero_one":
        return bound.withheld(Notice("no_model_certificate"))
    scaled = (losses - limits[0]) / (limits[1] - limits[0])
    share = bounds.hold_out(float(scaled.mean()), n=len(scaled), delta=delta)
    if setup.loss.name == "zero_one" and single_rows and np.isin(scaled, (0, 1)).all():
        share = float(binomial_limits(scaled.sum(), len(scaled) - scaled.sum(), delta)[1])
        bound = replace(bound, title="Hold-out, exact", formula="L ≤ the rate at which so few errors have the chance δ")
    most = limits[0] + (limits[1] - limits[0]) * share
    return replace(bound, value=most, low=most, high=most).rated(limits[1])


class ModelReport(Report):
    """`rows()` has each row's `exposure`: the attack's belief that it was trained on, from even odds."""

    def _document(self) -> Document:
        def exposed() -> list[Shown]:
            top = self.rows().query("member").drop(columns="member").head(TOP_ROWS)
            title = f"The most exposed rows: {len(top):,} of the {self.runs.setup.n:,} that were trained on"
            return [Shown(title, [*top.columns.str.title()], top.to_numpy(object).tolist())]

        return replace(super()._document(), notes=self.notes, settings=(), row_tables=exposed)
