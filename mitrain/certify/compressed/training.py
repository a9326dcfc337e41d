"""A module's gradient with respect to its coded numbers, for the descent that it shares with teachers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mitrain.certify.backbone import frozen_split
from mitrain.certify.coding.descent import Singles, Slope, descend
from mitrain.certify.compressed.criteria import Criterion, own_criterion, soft_error
from mitrain.certify.compressed.layout import Layout
from mitrain.certify.compressed.module_code import Start, assign, trainable
from mitrain.certify.compressed.predictor import Predictor, scores
from mitrain.certify.fixed_model import Claim
from mitrain.errors import InputError
from mitrain.learners.networks.frozen import PROBED_ROWS
from mitrain.tasks.tensors import as_tensor, call
from mitrain.tasks.tokens import IGNORED


class Trainer:
    """Trains in eval mode, so that the module's buffers learn nothing that the code would lack."""

    def __init__(self, start: Start, claim: Claim, table: Tensor, criterion: Criterion | None) -> None:
        self._predictor, self._claim, self._table = start.predictor, claim, table
        self._criterion = criterion or own_criterion(claim.loss, start.predictor)
        self._targets = _targets(claim, start, checked=criterion is None, soft=self._criterion is None)
        self._costs = None
        if (costs := claim.loss.class_weight) and self._criterion is None:
            classes = range(max(2, *start.predictor.output_shape))
            self._costs = start.weights[0].new_tensor([costs.get(label, 0.0) for label in classes])
        self._split = frozen_split(start.predictor.module, start.predictor.inputs(table[:PROBED_ROWS]))
        self._parameters = trainable(self.speed_up(start.predictor))

    def speed_up(self, predictor: Predictor) -> nn.Module:
        """Let it recall the frozen backbone's features, and return the module whose weights it then reads."""
        if (split := self._split) is None:
            return predictor.module
        head = split.head(predictor.module)
        predictor.shortcut = lambda inputs: call(head, split.features(inputs))
        return head

    def train(
        self,
        layout: Layout,
        trained: Sequence[bool],
        *,
        price: float,
        steps: int,
        batch_size: int,
        rng: np.random.Generator,
    ) -> NDArray[np.int64]:
        n, (low, high) = len(self._table), self._claim.range

        def slope(state: Singles) -> Slope:
            point, rows = torch.from_numpy(state).requires_grad_(), rng.choice(n, min(n, batch_size), replace=False)
            weights = layout.weights(point[:-1])
            assign(self._parameters, weights)
            value = self._value(torch.from_numpy(rows), point[-1])
            *inner, direct = torch.autograd.grad(value, [*self._parameters, point], materialize_grads=True)
            gradient = direct.detach() + torch.autograd.grad(weights, point, inner)[0]
            return Slope(gradient.numpy(), value.item(), lambda: (self.risk_on(rows) - low) / (high - low))

        return descend(layout.search(trained), slope, n=n, price=price, steps=steps, rng=rng)

    def risk_on(self, rows: NDArray[np.int64]) -> float:
        """Of the weights as they stand."""
        return float(self._claim.losses(self._predictor, rows).mean())

    def _value(self, rows: Tensor, log_temperature: Tensor) -> Tensor:
        outputs = self._predictor.outputs(self._table.index_select(0, rows))
        targets = self._targets[rows].to(outputs.device)
        if self._criterion is None:
            return soft_error(outputs, targets, log_temperature.to(outputs.device), self._costs).mean()
        value = self._criterion(outputs, targets)
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise InputError("criterion(outputs, y) must return a tensor that has a gradient. Write it in torch.")
        return value.mean()


def _targets(claim: Claim, start: Start, *, checked: bool, soft: bool) -> Tensor:
    """`checked` says that one of mitrain's criteria is to read them, and `soft` that it is the soft error."""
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
    classes, targets = scores(torch.zeros(1, *shape)).shape[-1], targets.long()
    if len(strays := targets[((targets < 0) | (targets >= classes)) & ((targets != IGNORED) | (targets.ndim == 1))]):
        raise InputError(
            f"y holds the label {int(strays[0])}, but the module scores only the classes 0 to {classes - 1}. Number "
            "the classes from 0, and give the module one output for each. Pass amounts as floats."
        )
    return targets
