"""Trains one deterministic module for a short code, and certifies it by that code's length."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mitrain.arguments import check_counts, check_functions, check_size, whole
from mitrain.certify.compressed.model import CompressedModel, MismatchError, Parameterization, Start, assign, decode
from mitrain.certify.examples import asks_for_classes, check_classes, checked_risk
from mitrain.certify.fixed_model import EvaluationSet
from mitrain.certify.quantization import MOST_NUMBERS, PRICES, BatchGradient, Float32s, check_prices, descend
from mitrain.certify.stochastic.priors import frozen_split
from mitrain.data.losses import Loss
from mitrain.errors import InputError
from mitrain.nn.backbone import PROBED_ROWS
from mitrain.nn.modules import Factory, certifiable, trainable
from mitrain.nn.predictor import Predictor, as_table, blank_for
from mitrain.nn.tensors import MASKED_GAP, all_seeded, as_logits, as_tensor, call, moved, seeded
from mitrain.nn.tokens import IGNORED, next_token, token_counts, token_losses
from mitrain.notices import Notice

Criterion = Callable[[Tensor, Tensor], Tensor]
# 0 would be the cross-entropy, which spends bits on rows that stay wrong. 1 would be the soft error, which is flat.
_POWER = 0.3
# A useful code has about one bit for ten rows, and a number in a subspace takes about two.
_ROWS_PER_DIMENSION, _LEAST_DIMENSIONS = 20, 16
# Past this, naming the few weights that change costs more bits than a subspace does, and far more time.
_MOST_OWN_NUMBERS = 200_000
_ROWS_FOR_THE_START = 256
# A module predicts well if its risk is below this fraction of the best constant's. Untrained ones rarely do.
_PREDICTS_WELL = 0.6


def smoothed_log(classes: int, smoothing: float = 0.1) -> Loss:
    """−ln((1 − smoothing) p + smoothing/classes), which is at most ln(classes/smoothing) (Lotfi et al. 2024).

    It is the log loss of a model that answers at random a share `smoothing` of the time. For a causal language model,
    `classes` is the vocabulary's size, and a row's loss is the mean over its tokens. As in transformers, y lines up
    with X, and −100 marks what is skipped.
    """
    check_size("smoothing", smoothing)
    if smoothing >= 1:
        raise InputError(f"smoothing is {smoothing}, but it is a share, and must lie below 1, such as 0.1.")
    function = _SmoothedLog(whole("classes", classes, least=2), float(smoothing))
    return Loss(function, range=function.limits)


@dataclass(frozen=True)
class _SmoothedLog:
    classes: int
    smoothing: float
    __name__ = "smoothed_log"

    @property
    def limits(self) -> tuple[float, float]:
        return -math.log1p(self.smoothing / self.classes - self.smoothing), math.log(self.classes / self.smoothing)

    @property
    def constant_risk(self) -> float:
        """That of uniform guessing."""
        return math.log(self.classes)

    def __call__(self, model: Callable[[Any], Tensor], sample: tuple[Any, Any]) -> NDArray[np.float64]:
        if not callable(model):
            raise InputError(f"smoothed_log needs logits, but got a {type(model).__name__}. Pass a torch module.")
        weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        outputs = model(moved(sample[0], weight.device) if weight is not None and not weight.is_cpu else sample[0])
        labels = as_tensor(sample[1], "y").to(outputs.device, torch.int64)
        return self.criterion(outputs, labels).numpy(force=True).clip(*self.limits)

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        # Half precision would round the loss itself.
        logits = as_logits(outputs).to(torch.promote_types(outputs.dtype, torch.float32))
        if logits.shape[-1] != self.classes:
            raise InputError(f"smoothed_log was given {self.classes} classes, but the module has {logits.shape[-1]}.")
        if (((labels < 0) | (labels >= self.classes)) & ((labels != IGNORED) | (logits.ndim == 2))).any():
            raise InputError(f"y holds labels outside the classes 0 to {self.classes - 1}. Number them from 0.")
        if logits.ndim == 2:
            return self._smoothed(cross_entropy(logits, labels.view(-1), reduction="none"))
        if not (counts := token_counts(labels)).all():
            raise InputError("A sequence has no token to predict after its first, so it has no loss. Drop such rows.")
        return (self._smoothed(token_losses(logits, labels)) * (labels[:, 1:] != IGNORED)).sum(1) / counts

    def _smoothed(self, log_losses: Tensor) -> Tensor:
        return -((1 - self.smoothing) * (-log_losses.double()).exp() + self.smoothing / self.classes).log()


def own_criterion(loss: Loss, predictor: Predictor) -> Criterion | None:
    """Return the unclipped loss as a differentiable criterion, or None if `soft_error` must stand in for it."""
    if isinstance(kind := loss.name_or_function, _SmoothedLog):
        return kind.criterion
    if not predictor.classifies:
        power = 1 if kind == "absolute" else 2
        return lambda outputs, targets: (outputs.view(targets.shape) - targets).abs() ** power
    if kind == "next_token":
        return next_token
    if kind == "log":
        return lambda outputs, labels: cross_entropy(as_logits(outputs), labels)
    return _brier if kind == "brier" else None


def soft_error(outputs: Tensor, labels: Tensor, log_temperature: Tensor, costs: Tensor | None) -> Tensor:
    """(1 − p^POWER)/POWER of the label's probability p. Like the 0-1 loss, it ignores the scale of the logits."""
    logits, masked = as_logits(outputs), None
    least, most = logits.detach().aminmax()
    if most - least < MASKED_GAP:
        centred = logits - logits.sum(-1, keepdim=True) / logits.shape[-1]
    else:
        # Masked classes would swamp the scale. Large features widen every gap, and a mask only its own.
        gaps = logits.detach().amax(-1, keepdim=True) - logits.detach()
        masked = gaps >= MASKED_GAP * gaps.kthvalue(2).values.median().clamp_min(1)
        mean = logits.masked_fill(masked, 0).sum(-1, keepdim=True) / (~masked).sum(-1, keepdim=True)
        centred = (logits - mean).masked_fill(masked, 0)
    scaled = centred * (centred.square().mean() + 1e-20).rsqrt() * 2 * log_temperature.exp()
    scaled = scaled if masked is None else scaled.masked_fill(masked, -MASKED_GAP)
    log_losses = cross_entropy(scaled, labels, reduction="none")
    losses = -torch.expm1(-_POWER * log_losses) / _POWER
    return losses if costs is None else losses * costs[labels]


def _brier(outputs: Tensor, labels: Tensor) -> Tensor:
    probabilities = as_logits(outputs).softmax(1)
    return (probabilities.square().sum(1) + 1) / 2 - probabilities.gather(1, labels[:, None])[:, 0]


class Trainer:
    """Trains in eval mode, so that the module's buffers learn nothing that the code would lack."""

    def __init__(self, start: Start, claim: EvaluationSet, table: Tensor, criterion: Criterion | None) -> None:
        self._start, self._claim, self._table = start, claim, table
        self._criterion = criterion or own_criterion(claim.loss, start.predictor)
        self._targets = _targets(claim, start, checked=criterion is None, soft=self._criterion is None)
        self._costs = None
        if (costs := claim.loss.class_weight) and self._criterion is None:
            classes = range(max(2, *start.predictor.output_shape))
            self._costs = start.weights[0].new_tensor([costs.get(label, 0.0) for label in classes])
        self._split = frozen_split(start.predictor.module, start.predictor.inputs(table[:PROBED_ROWS]))
        self._parameters = [*trainable(self._speed_up(start.predictor)).values()]

    def _speed_up(self, predictor: Predictor) -> nn.Module:
        """Make `predictor` use cached backbone features, if any. Return the module whose weights it then reads."""
        if (split := self._split) is None:
            return predictor.module
        head = split.head(predictor.module)
        predictor.shortcut = lambda inputs: call(head, split.features(inputs))
        return head

    def train(
        self, layout: Parameterization, trained: list[bool], price: float, steps: int, size: int, rng: Generator
    ) -> NDArray[np.int64]:
        """Return the numbers after `steps` batches of `size` rows."""
        n, (low, high) = len(self._table), self._claim.range

        def slope(state: Float32s) -> BatchGradient:
            point, rows = torch.from_numpy(state), rng.choice(n, min(n, size), replace=False)
            (weights, backward), log_temperature = layout.weights(point[:-1]), point[-1].requires_grad_()
            assign(self._parameters, weights)
            value = self._value(torch.from_numpy(rows), log_temperature)
            *slopes, last = torch.autograd.grad(value, [*self._parameters, log_temperature], materialize_grads=True)
            gradient = torch.cat([backward(slopes), last[None]]).detach()
            return BatchGradient(gradient.numpy(), value.item(), lambda: (self.risk_on(rows) - low) / (high - low))

        return descend(layout.search(trained), slope, n=n, price=price, steps=steps, rng=rng)

    def certified(self, layout: Parameterization, numbers: NDArray[np.int64], make_module: Factory) -> CompressedModel:
        """Return the model decoded into a new module and certified there, so state left by training cannot count."""
        file = self._start.encode(layout, numbers)
        try:
            predictor = decode(file, make_module)
        except MismatchError as error:
            raise InputError(
                f"{error} So the file could not be loaded. make_module must draw only from the global generators of "
                "torch, numpy and Python, and in eval mode the module must keep nothing of the rows that it meets."
            ) from error
        self._speed_up(predictor)
        certificate = self._claim.certificate("compression", checked_risk(predictor, self._claim), bits=8 * len(file))
        predictor.shortcut = None
        return CompressedModel(file, predictor, certificate)

    def risk_on(self, rows: NDArray[np.int64]) -> float:
        """Return the mean loss on these rows at the current weights."""
        return float(self._claim.losses(self._start.predictor, rows).mean())

    def _value(self, rows: Tensor, log_temperature: Tensor) -> Tensor:
        outputs = self._start.predictor.outputs(self._table.index_select(0, rows))
        targets = self._targets[rows].to(outputs.device)
        if self._criterion is None:
            return soft_error(outputs, targets, log_temperature.to(outputs.device), self._costs).mean()
        value = self._criterion(outputs, targets)
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise InputError("criterion(outputs, y) must return a tensor that has a gradient. Write it in torch.")
        return value.mean()


def _targets(claim: EvaluationSet, start: Start, *, checked: bool, soft: bool) -> Tensor:
    """Return y as a tensor. `checked` validates it for a built-in criterion; `soft` means that is `soft_error`."""
    targets, shape = as_tensor(claim.table.data[1], "y").detach().cpu(), start.predictor.output_shape
    mismatch = InputError(
        f"The module's output for a row has shape {shape} and a row of y has {tuple(targets.shape[1:])}, which the "
        "loss cannot train on. Give one class a row, or one amount for each output; for a language model pass "
        "loss=smoothed_log(vocabulary_size), and for anything else a criterion."
    )
    if not start.predictor.classifies:
        if checked and targets[0].numel() != np.prod(shape):
            raise mismatch
        return targets.to(start.weights[0].dtype)
    if len(shape) < 2 and targets[0].numel() == 1:
        targets = targets.reshape(-1)
    if not checked:
        return targets.long()
    of_one_label = soft or claim.loss.name_or_function in ("log", "brier")
    if targets.shape[1:] != shape[:-1] or (len(shape) > 1 and of_one_label):
        raise mismatch
    labels = targets if targets.ndim == 1 else targets[targets != IGNORED]
    check_classes(labels.long(), as_logits(torch.zeros(1, *shape)).shape[-1])
    return targets.long()


def compress(
    make_module: Factory,
    data: tuple[Any, Any],
    *,
    delta: float = 0.05,
    loss: str | Loss = "zero_one",
    criterion: Criterion | None = None,
    subspace: int | Literal["auto"] | None = "auto",
    rank: int | None = None,
    prices: tuple[float, ...] = PRICES,
    steps: int = 2000,
    batch_size: int | None = None,
    tried: int = 1,
    seed: int = 0,
) -> CompressedModel:
    """Train one deterministic model for a short code, and certify that its risk is at most `risk_bound`.

    The bound counts every bit of the saved file and holds for all files at once. So `criterion`, `subspace`, `rank`,
    `prices`, `steps`, `batch_size` and `seed` may be tuned on these rows at no further cost.

    Args:
        make_module: Builds a torch module, pretrained or not, that has not seen these rows. Only the parameters that
            require gradients are trained and coded. It runs in eval mode throughout.
        data: (X, y): independent rows, with class numbers from 0 or amounts. Preprocessing must not be fitted to them.
        delta: The failure probability.
        loss: A name or a `mitrain.Loss` with finite limits, such as `smoothed_log(vocabulary_size)`.
        criterion: `criterion(outputs, y)` in torch, to train on. By default a smooth stand-in for the loss; for a loss
            function, the stand-in for the error rate if y is of whole-number type, and else the squared error.
        subspace: The size of a random subspace to train in. None trains the weights themselves, of which few end up
            changed. "auto" tries both where both are plausible, and keeps the better.
        rank: Change each matrix by a low-rank adapter. A subspace then lies within the adapters.
        prices: Weights of code length against loss. Each gets a run of `steps`, and the lowest bound is kept.
        batch_size: By default 256, or fewer where a row's output is as large as a language model's.
        tried: If these rows pick among several modules, preprocessings or losses, the length of their list, which
            must be fixed in advance.
        seed: Fixes the start, the subspace and training. Global generators are left as they were.
    """
    check_counts(rank=rank, subspace=None if subspace == "auto" else subspace, batch_size=batch_size)
    check_functions(criterion=criterion)
    prices, steps, seed = check_prices(prices), whole("steps", steps), whole("seed", seed, least=0)
    with torch.inference_mode(False), torch.enable_grad(), seeded(0):
        claim = EvaluationSet(data, loss, delta, tried)
        table = as_table(claim.data[0])
        start, unseeded = _start(make_module, seed, claim, table)
        trainer, rng = Trainer(start, claim, table, criterion), np.random.default_rng([seed, 1])
        layouts = _layouts(start, int(rank or 0), subspace, len(table))
        size = batch_size or start.predictor._rows_at_once

        def attempt(trained: list[bool], layout: Parameterization, price: float) -> CompressedModel:
            return trainer.certified(layout, trainer.train(layout, trained, price, steps, size, rng), make_module)

        some = rng.choice(len(table), min(len(table), _ROWS_FOR_THE_START), replace=False)
        untrained = claim.certificate("compression", trainer.risk_on(some))
        predicts_well = untrained.sample_risk < _PREDICTS_WELL * (untrained.constant_risk or 0)
        best = _lowest(attempt, _pretraining(start, unseeded, predicts_well), layouts, prices)
        if untrained.risk_bound < best.risk_bound:
            unchanged = start.layout(0, 1)
            as_built = trainer.certified(unchanged, np.zeros(unchanged.groups[-1].stop, dtype=np.int64), make_module)
            best = min(best, as_built, key=lambda model: model.risk_bound)
    # Under an adapter, all that was pretrained is frozen.
    frozen = (weight for weight in start.predictor.module.parameters() if not weight.requires_grad)
    if predicts_well and (any(unseeded) or any(map(_varies, frozen))):
        warnings = (Notice("pretrained_module"), *best.certificate.warnings)
        best = replace(best, _certificate=replace(best.certificate, warnings=warnings))
    return best


def _lowest(attempt: Callable[..., CompressedModel], *choices: Sequence[Any]) -> CompressedModel:
    """Return the model with the lowest bound, found by one pass of coordinate search over `choices`."""
    settings = [options[0] for options in choices]
    best = attempt(*settings)
    for place, options in enumerate(choices):
        for option in options[1:]:
            if (model := attempt(*settings[:place], option, *settings[place + 1 :])).risk_bound < best.risk_bound:
                best, settings[place] = model, option
    return best


def _pretraining(start: Start, unseeded: list[bool], predicts_well: bool) -> list[list[bool]]:
    """Return candidate masks of the pretrained tensors: two if the factory may merely be fixing its own seed."""
    doubtful = any(unseeded) and not predicts_well and unseeded == list(map(_varies, start.weights))
    return [[False] * len(unseeded), unseeded] if doubtful else [unseeded]


def _varies(weights: Tensor) -> bool:
    return bool((weights != weights.flatten()[:1]).any())


def _start(make_module: Factory, seed: int, claim: EvaluationSet, table: Tensor) -> tuple[Start, list[bool]]:
    """Return the initial module, and a mask of the non-constant tensors that another seed leaves unchanged."""
    with all_seeded(np.random.default_rng([seed, 2])):
        other = certifiable(make_module)
    start = Start.build(make_module, seed, blank_for(other, table), classifies=asks_for_classes(claim))
    ours, theirs = [*trainable(start.predictor.module).values()], [*trainable(other).values()]
    if set(map(id, ours)) & set(map(id, theirs)):
        raise InputError(
            "make_module returns the same trainable parameters at every call, but it must build new ones. If that "
            "module never saw these rows, return copy.deepcopy of it. If it did, certify it on others with hold_out."
        )
    if len(ours) != len(theirs):
        raise InputError("make_module builds another architecture at every call. Make it build the same layers.")
    return start, [
        not torch.nn.parameter.is_lazy(second) and first.equal(second) and _varies(first)
        for first, second in zip(ours, theirs, strict=True)
    ]


def _layouts(start: Start, rank: int, subspace: int | Literal["auto"] | None, n: int) -> list[Parameterization]:
    own = start.layout(rank, 0)
    if subspace == "auto":
        size = min(max(n // _ROWS_PER_DIMENSION, _LEAST_DIMENSIONS), _MOST_OWN_NUMBERS)
        # A subspace of over half the weights saves nothing.
        smaller = [start.layout(rank, size)] if own.changes > 2 * size else []
        return smaller if smaller and own.changes > _MOST_OWN_NUMBERS else [*smaller, own]
    if (count := subspace or own.changes) > MOST_NUMBERS:
        raise InputError(f"That would code {count:,} numbers, and the limit is {MOST_NUMBERS:,}. Lower subspace.")
    return [start.layout(rank, int(subspace)) if subspace else own]
