"""Labelled rows as tensors, and a torch module's risk on them, with the checks that a certificate needs."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from mitrain.certify.fixed_model import EvaluationSet, as_pair, class_numbers
from mitrain.errors import InputError
from mitrain.nn.predictor import FixedModule, Predictor, as_table, blank_for, rectangular
from mitrain.nn.tensors import agree, as_logits, evaluating, seeded
from mitrain.rows import as_array, blocks, nested_items

_ROWS_PER_BLOCK = 1024
_ROWS_PROBED = 8
# A saved model states the shape of its rows, and must not be able to ask for all memory.
MOST_IN_ROW = 2**21
# Shorter rows can make a module no larger than it is by design.
_SHORT_ROW = 4096


@dataclass(frozen=True)
class LabelledTensors:
    """The rows `index` of a table. They stay where they are, since a copy of a large table may not fit in memory."""

    table: Tensor
    labels: Tensor
    index: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def subset(self, positions: Tensor) -> LabelledTensors:
        return LabelledTensors(self.table, self.labels, self.index[positions])

    def blocks(self, size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            block = self.index[start : start + size]
            yield self.table.index_select(0, block), self.labels[block].to(device)

    def batches(self, size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Full batches without end, reshuffled for each pass."""
        size = min(size, len(self))
        while True:
            yield from self.subset(torch.randperm(len(self))[: len(self) // size * size]).blocks(size, device)

    def constant_error(self) -> float:
        return 1 - int(self.labels[self.index].bincount().max()) / len(self)

    def digest(self) -> dict[str, str]:
        """Recognizes the data without holding any. Rows are hashed as float64, so their storage does not matter."""
        features = hashlib.sha256()
        for rows, _ in self.blocks(_ROWS_PER_BLOCK, torch.device("cpu")):
            for row in rows.flatten(1).numpy().astype("<f8"):
                features.update(hashlib.sha256(row.data).digest())
        labels = hashlib.sha256(self.labels.numpy().astype("<i8").data)
        return {"features": features.hexdigest(), "labels": labels.hexdigest()}


def check_classes(labels: Tensor, classes: int) -> None:
    if len(strays := labels[(labels < 0) | (labels >= classes)]):
        raise InputError(
            f"y holds the label {int(strays[0])}, but the module scores only the classes 0 to {classes - 1}. Number "
            "the classes from 0, and give the module one output for each. Pass amounts as floats."
        )


def as_examples(data: tuple[Any, Any]) -> LabelledTensors:
    table = as_table(as_pair(data)[0])
    labels = class_numbers(rectangular(data[1]), len(table), 2**31)
    return LabelledTensors(table, torch.from_numpy(labels), torch.arange(len(table)))


def unit_of(weights: Tensor) -> float:
    """A tensor's root mean square, or 1/√size if it is all zeros and so has no size of its own."""
    size = max(1, weights.numel())
    return float(weights.square().sum().div(size).sqrt()) or size**-0.5


def check_row(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= MOST_IN_ROW:
        raise InputError(f"A row has {math.prod(shape):,} values, but the limit is {MOST_IN_ROW:,}. Use smaller rows.")


def checked_output_shape(fixed: FixedModule) -> tuple[int, ...]:
    """Return the shape of a row's output. Refuse a row that is too large for this module, before it costs memory.

    The limits on a layer and on the output grow with the weights, since a large module needs large ones.
    """
    check_row(fixed.blank.shape)
    if fixed.blank.numel() <= _SHORT_ROW:
        return fixed.output_shape
    weights = sum(weight.numel() for weight in fixed.module.parameters() if not nn.parameter.is_lazy(weight))
    # `output_shape` runs two rows.
    with _SizeLimit(2 * max(8 * MOST_IN_ROW, 16 * weights)):
        shape = fixed.output_shape
    if math.prod(shape) > (most := max(MOST_IN_ROW, 16 * weights)):
        raise InputError(f"A row's output has shape {shape}, but the limit is {most:,} values. Use smaller rows.")
    return shape


class _SizeLimit(TorchFunctionMode):
    """Tries each call on the meta device first, which gives the size of its result and allocates nothing."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, size = kwargs or {}, 0
        with suppress(Exception), torch.device("meta"):  # Some calls need the values.
            ghosts, named = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            result = func(*ghosts, **named | ({"device": "meta"} if "device" in named else {}))
            size = max(item.numel() for item in nested_items(result) if isinstance(item, Tensor))
        if size > self._most:
            raise InputError(f"A layer would hold {size:,} values for two rows, but the limit is {self._most:,}.")
        return func(*args, **kwargs)


@torch.no_grad()
def checked_risk(predictor: Predictor, claim: EvaluationSet) -> float:
    """Return the mean loss. Raise if a row's output depends on chance, on its batch or on earlier calls."""
    rows = as_table(claim.table.take(np.linspace(0, claim.table.size - 1, _ROWS_PROBED, dtype=np.int64))[0])
    with seeded(0):
        together = predictor(rows)
        risk = claim.risk(predictor)
        alone = torch.cat([predictor.run(row[None]) for row in rows]).view_as(together)
    if not agree(as_logits(alone), as_logits(together)):
        raise InputError(
            "In eval mode, the module's output for a row depends on chance, on the rest of its batch or on earlier "
            "calls. A certificate needs one fixed function of a row. Remove the noise, batch statistics or state, "
            "and compute in float32."
        )
    return risk


def asks_for_classes(claim: EvaluationSet) -> bool:
    """Return whether the task is classification. With a custom loss, integer or boolean labels mean that it is."""
    if isinstance(kind := claim.loss.name_or_function, str):
        return kind not in ("squared", "absolute")
    return as_array(claim.table.data[1]).dtype.kind in "biu"


class _UsersModule(Predictor):
    """A module that mitrain did not train, so that a named loss must find out what its outputs mean."""

    is_final = True

    def _outputs(self, features: Any) -> Tensor:
        return self(features)


def module_risk(module: nn.Module, claim: EvaluationSet) -> float:
    first = as_table(claim.table.take(np.arange(1))[0])
    blank = blank_for(module, first)
    with evaluating(module), seeded(0):
        predictor = _UsersModule(module, blank, classifies=asks_for_classes(claim))
        if first.is_floating_point() and first.dtype != blank.dtype:
            # A module without weights has no precision of its own, and gets the rows as they are if it takes them.
            with suppress(InputError):
                unrounded = _UsersModule(module, blank.to(first.dtype), classifies=predictor.classifies)
                _ = unrounded.output_shape
                predictor = unrounded
        if predictor.classifies and callable(claim.loss.name_or_function):
            _refuse_probabilities(predictor, claim)
        return checked_risk(predictor, claim)


def _refuse_probabilities(predictor: Predictor, claim: EvaluationSet) -> None:
    """A user's own loss may call `predict`, which reads the outputs as logits."""
    single = predictor.output_shape in ((), (1,))
    for rows in blocks(claim.table.data[0], predictor._rows_at_once):
        outputs = predictor(rows)
        if not ((outputs >= 0) & (outputs <= 1)).all() or not (single or ((outputs.sum(-1) - 1).abs() < 0.01).all()):
            return
    raise InputError(
        "On every row the module's output looks like a probability, but it would be read as a logit. Name the loss, "
        "remove the final sigmoid or softmax, or pass a function of X that returns the classes."
    )
