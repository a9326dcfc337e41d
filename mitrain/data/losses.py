"""Losses, and what is known of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import check_functions, check_sizes
from mitrain.data.learner import Output
from mitrain.data.named_losses import POWERS, NamedLoss, Scored, canonical, check_data
from mitrain.data.predictions import ClassScores, predicted
from mitrain.data.sources import Examples, Table
from mitrain.data.tasks import Outputs, Task, as_matrix, clusters, fractional, labels_of, ranks
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.rows import as_array, copied, labelled, refuse_masked, row_count

_DEFAULT_LOG_CLIP = math.log(1000)
# The losses whose scores are residuals. Those of any other are high where the model is right.
RESIDUAL_LOSSES = tuple(POWERS)


@dataclass(frozen=True, kw_only=True)
class LossFacts:
    """What is known of the loss.

    Attributes:
        range: Limits that every loss obeys, stated or enforced by clipping.
        clipped: Whether the range comes from clipping.
        sub_gaussian: A stated sub-Gaussian constant.
        psi: Pairs (λ, ψ(λ)) of a stated bound on the centred log-MGF of −loss.
    """

    name: str
    range: tuple[float, float] | None = None
    clipped: bool = False
    sub_gaussian: float | None = None
    psi: tuple[tuple[float, float], ...] | None = field(default=None, repr=False)

    @property
    def sigma(self) -> float | None:
        """The smallest sub-Gaussian constant that is known."""
        from_range = None if self.range is None else (self.range[1] - self.range[0]) / 2
        return min((sigma for sigma in (from_range, self.sub_gaussian) if sigma is not None), default=None)


@dataclass(frozen=True)
class Loss:
    """A loss with what is known of it. The more is known, the more bounds apply.

    Attributes:
        name_or_function: `zero_one`, `balanced_zero_one`, `hamming`, `squared`, `absolute`, `brier`, `log`, `ranking`
            or `next_token`, or a function `loss(hypothesis, sample)` that returns one value per row.
        range: `(a, b)` that every loss is claimed to lie in. A loss outside it stops the audit.
        clip: A ceiling `b`, or `(a, b)`, that losses are cut to. The audit then speaks of the clipped loss.
        sub_gaussian: A constant σ such that the loss of each fixed hypothesis is σ-sub-Gaussian under the data law.
        psi: A function ψ(λ), λ > 0, that bounds the centred log-MGF of −loss for independent W and Z.
        class_weight: For `zero_one`, the cost of an error on each label.
        outputs: Whether a module, or a model's `predict`, returns `logits` or `probabilities`.
        class_axis: The axis of those outputs that runs over the classes, where an example has several labels.
        ignore: The label that marks a missing one. By default the criterion's `ignore_index`, −1 for scikit-learn's
            semi-supervised estimators, none for its others, and otherwise −100.
    """

    name_or_function: str | Callable[[Any, Any], Any]
    _: KW_ONLY
    range: tuple[float, float] | None = None
    clip: float | tuple[float, float] | None = None
    sub_gaussian: float | None = None
    psi: Callable[[float], float] | None = None
    class_weight: Mapping[Any, float] | None = None
    outputs: Outputs | None = None
    class_axis: int | None = None
    ignore: int | float | str | None = None

    def __post_init__(self) -> None:
        # Losses that were computed elsewhere may go by any name, if something is said of them.
        described = any(fact is not None for fact in (self.range, self.clip, self.sub_gaussian, self.psi))
        object.__setattr__(self, "name_or_function", canonical(self.name_or_function, any_name=described))
        if described and self.name_or_function == "rmse":
            raise InputError(Notice("rmse_with_limits"))
        if self.outputs not in (None, "logits", "probabilities") or not isinstance(self.class_axis, int | None):
            raise InputError(Notice("bad_meaning", outputs=repr(self.outputs), axis=repr(self.class_axis)))
        # A store knows a loss by its own attributes, so a loss that declares none of these resumes older stores.
        for name in ("outputs", "class_axis", "ignore"):
            if getattr(self, name) is None:
                object.__delattr__(self, name)
        if self.range is not None and self.clip is not None:
            raise InputError("Loss got both range and clip. Pass range if losses cannot leave it, else clip.")
        if self.name_or_function in ("log", "next_token") and self.range is None and self.clip is None:
            object.__setattr__(self, "clip", _DEFAULT_LOG_CLIP)
        if self.range is not None:
            object.__setattr__(self, "range", _limits("range", self.range))
        if self.clip is not None:
            object.__setattr__(self, "clip", _limits("clip", self.clip if np.ndim(self.clip) else (0, self.clip)))
        check_sizes(sub_gaussian=self.sub_gaussian)
        check_functions(psi=self.psi)
        if self.class_weight is not None:
            weights = list(self.class_weight.values()) if isinstance(self.class_weight, Mapping) else []
            if self.name_or_function != "zero_one" or not any(weights) or not all(0 <= w < math.inf for w in weights):
                raise InputError(
                    f"class_weight is {self.class_weight!r}. It goes with 'zero_one' and maps each label to a finite "
                    "cost of at least 0. For costs inverse to the classes' sizes, use the loss 'balanced_zero_one'."
                )

    def facts(self) -> LossFacts:
        """What the bounds may assume of this loss."""
        kind = "squared" if self.name_or_function == "rmse" else self.name_or_function
        name = kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__)
        limits = self.clip if isinstance(self.clip, tuple) else self.range
        if limits is None and kind in ("zero_one", "hamming", "brier", "ranking"):
            limits = (0.0, float(max(self.class_weight.values())) if self.class_weight else 1.0)
        return LossFacts(
            name="weighted_zero_one" if self.class_weight else name,
            range=limits,
            clipped=self.clip is not None,
            sub_gaussian=None if self.sub_gaussian is None else float(self.sub_gaussian),
            psi=None if self.psi is None else _tabulated(self.psi),
        )


@dataclass(frozen=True)
class Scores:
    """Row losses, the predictions that they are a function of, how many were clipped, and the model's own scores."""

    losses: Floats
    predictions: NDArray[Any] | None
    clipped: int
    scores: Floats | None = None

    @classmethod
    def joined(cls, parts: Sequence[Scores]) -> Scores:
        known = [part.predictions for part in parts if part.predictions is not None]
        losses = np.concatenate([part.losses for part in parts])
        given = [part.scores for part in parts if part.scores is not None]
        scores = np.concatenate(given) if len(given) == len(parts) else None
        return cls(losses, np.concatenate(known) if known else None, sum(part.clipped for part in parts), scores)


class Scorer:
    """A loss fitted to the data that it will score. It leaves the rows that it is given as they are.

    Rows without a label have a loss of 0. The others' is divided by their share, so the risk is their mean loss.

    Attributes:
        task: What the labels and the outputs of `learner`, which may also be a fitted model, mean.
    """

    def __init__(self, loss: Loss, table: Table, *, whole_population: bool, learner: Any = None) -> None:
        kind, complete = loss.name_or_function, whole_population and not table.lazy
        if isinstance(kind, str):
            check_data(kind, table.pair, learner, weighted=loss.class_weight is not None)
        labels, weights = labels_of(table.pair), table.row_weights
        task = Task.of(learner, labels, outputs=loss.outputs, class_axis=loss.class_axis, ignore=loss.ignore)
        # Any number may be an amount, so in regression only a declared mark counts.
        self.loss, self.task = loss, replace(task, ignore=loss.ignore) if kind in RESIDUAL_LOSSES else task
        self._share, self.facts, self.baseline = 1.0, loss.facts(), None
        if complete and not (rows := self.labelled_rows(table.pair)).all():
            if not rows.any():
                raise InputError(Notice("nothing_labelled", mark=self.task.ignore))
            self._share = float(weights[rows].sum())
            labels, weights = labels[rows], weights[rows] / self._share
        if kind == "balanced_zero_one":
            if not complete:
                raise InputError(
                    "'balanced_zero_one' needs the classes' sizes, which only a table in memory gives. "
                    "Pass Loss('zero_one', class_weight={label: cost, ...})."
                )
            self.loss = loss = replace(loss, name_or_function="zero_one", class_weight=_balanced(labels, weights))
            self.facts = replace(loss.facts(), name=kind)
        self.clip = self.facts.range if self.facts.clipped else None
        if isinstance(loss.name_or_function, str):
            self._named = NamedLoss(loss.name_or_function, self.task, loss.class_weight, labels, complete)
            if kind != "next_token" and not table.lazy:
                self.baseline = self._baseline(labels if labels.size else as_matrix(table.pair), weights)
        if self._share < 1:
            self._allow_for_unlabelled()

    def labelled_rows(self, sample: Any) -> NDArray[np.bool_]:
        """Return which rows have a label. A user's own function deals with marks itself, unless `ignore` is given."""
        kind = self.loss.name_or_function
        skips = self.loss.ignore is not None if callable(kind) else kind not in ("next_token", "ranking")
        if not skips or self.task.ignore is None or not (labels := labels_of(sample)).size:
            return np.ones(row_count(sample), bool)
        return np.asarray(self.task.counted(labels).any(axis=1))

    def _allow_for_unlabelled(self) -> None:
        name, limits = self.facts.name, self.facts.range
        if limits:
            low, high = limits[0] / self._share, limits[1] / self._share
            limits, self.clip = (min(low, 0.0), max(high, 0.0)), self.clip and (low, high)
        # A stated tail bound speaks of the loss before it was scaled.
        name = "weighted_zero_one" if name == "zero_one" else name
        self.facts = LossFacts(name=name, range=limits, clipped=self.facts.clipped)

    def __call__(self, output: Output, sample: Any, with_scores: bool = False) -> Scores:
        score = self._own if callable(self.loss.name_or_function) else self._named
        losses, predictions, scores = score(output, sample, with_scores)
        counted = self.labelled_rows(sample)
        if self._share == 1 and not counted.all():
            raise InputError(Notice("unlabelled_share_unknown", mark=self.task.ignore))
        raw = np.where(counted, losses.astype(float).reshape(-1) / self._share, 0)
        kept = np.where(counted, raw.clip(*self.clip), 0) if self.clip else raw
        check_losses(kept, self.facts.range)
        return Scores(kept, predictions, int(np.count_nonzero(kept != raw)), scores if with_scores else None)

    def _own(self, output: Output, sample: Any, with_scores: bool) -> Scored:
        function: Any = self.loss.name_or_function
        refuse_masked(losses := function(output.trained.hypothesis, copied(sample)), "losses")
        losses, rows = as_array(losses), row_count(sample)
        if losses.shape not in ((rows,), (rows, 1)) or losses.dtype.kind not in "biuf":
            raise InputError(
                f"The loss returned shape {losses.shape} and type {losses.dtype} for {rows} rows. It must return one "
                "number per row, not their mean."
            )
        return losses, None, _familiar_scores(output, sample, self.task) if with_scores else None

    def kept_scores(self, examples: Examples, scores: Floats) -> NDArray[np.float32]:
        """Return float32 scores shaped like `examples.positions`. A group's residuals are averaged in magnitude."""
        if examples.table.groups is not None and self.facts.name in RESIDUAL_LOSSES:
            scores = np.abs(scores)
        return compact(examples.means(scores)).reshape(examples.positions.shape)

    def _baseline(self, targets: NDArray[Any], shares: Floats) -> float | None:
        """The least risk among constant predictors: exact, but for a clipped loss the least of many candidates."""
        if not self.task.counted(targets).all():
            return None
        each = self._named.of_constants(targets, shares, search=self.clip is not None)
        return min((float((x.clip(*self.clip) if self.clip else x) @ shares) for x in each), default=None)


def _balanced(labels: NDArray[Any], weights: Floats) -> dict[Any, float]:
    """Costs under which the risk is the mean of the classes' error rates."""
    classes, codes = np.unique(labels[:, 0], return_inverse=True)
    return dict(zip(classes.tolist(), (1 / (len(classes) * np.bincount(codes, weights))).tolist(), strict=True))


def _familiar_scores(output: Output, sample: Any, task: Task) -> Floats | None:
    """Scores to go with a user's own loss, if the data has labels and the model is of a familiar kind.

    Nothing later says which kind it was, so a regressor's are −|residual|: like a logit, high where the model is right.
    """
    model, labels = output.trained.hypothesis, labels_of(sample)
    if not labels.size or ranks(model):
        return None
    # The loss need not use the data's second part as labels, nor its first as inputs.
    with suppress(Exception):
        inputs = labelled(sample)[0]
        if not fractional(labels) and (table := ClassScores.of(model, inputs, labels, task)):
            return table.logits(labels, task)
        predicts = output.trained.predict or (hasattr(model, "predict") and not clusters(model))
        if labels.dtype.kind in "iuf" and predicts:
            predictions = predicted(output, inputs, labels).astype(float)
            if fractional(labels) or fractional(predictions):
                return np.asarray(-np.abs(labels - predictions).sum(axis=1))
    return None


def compact(scores: NDArray[Any]) -> NDArray[np.float32]:
    most = float(np.finfo(np.float32).max)
    return scores.clip(-most, most).astype(np.float32)


def check_losses(losses: Floats, limits: tuple[float, float] | None) -> None:
    least, most = losses.min(), losses.max()
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError(
            f"{np.count_nonzero(~np.isfinite(losses))} of {losses.size} losses are NaN or infinite, so their mean is "
            "undefined. Check whether the learner diverged, or whether the loss needs clipping."
        )
    if limits and not limits[0] <= least <= most <= limits[1]:
        raise InputError(
            f"A loss of {float(most if most > limits[1] else least)!r} lies outside the stated range [{limits[0]:g}, "
            f"{limits[1]:g}], so bounds that rest on that range would be wrong. Widen the range, or clip the loss."
        )


def _limits(name: str, limits: Any) -> tuple[float, float]:
    try:
        low, high = map(float, limits)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{name} is {limits!r}, but it must be two finite numbers (a, b) with a below b.")
    return low, high


def _tabulated(psi: Callable[[float], float]) -> tuple[tuple[float, float], ...]:
    """ψ on a grid of λ in steps of 1%, as far as its domain reaches. Each point alone gives a valid bound."""
    table: list[tuple[float, float]] = []
    for rate in (1e-9 * 1.01**step for step in range(4200)):
        try:
            with np.errstate(all="ignore"):
                value = float(psi(rate))
        except (ArithmeticError, ValueError, TypeError):
            break
        # ψ never falls; beyond rounding, a fall means that a pole has been crossed.
        if not (table[-1][1] if table else 0.0) - 1e-12 <= value < math.inf:
            break
        table.append((rate, max(value, 0.0)))
    if not table:
        raise InputError("psi is negative or undefined just above λ = 0, where it must be at least 0. Check it.")
    return tuple(table)
