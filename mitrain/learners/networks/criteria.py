"""The training loss: of a batch, and of each of its examples."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mitrain.errors import InputError
from mitrain.nn.tensors import call
from mitrain.nn.tokens import IGNORED, next_token, token_counts, token_losses

Objective = Callable[[nn.Module, Any, Tensor], Tensor]
Score = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TrainingLoss:
    """The loss of a batch, which is also Σ_i of_example(example i) / Σ_i mass(target i).

    Attributes:
        mass: None if every mass is 1. Torch divides a weighted cross-entropy by the batch's total weight, so an
            example that is taken alone would cancel its own.
        clip: The largest norm of one example's gradient.
        unused: The positions of the weights that the loss does not reach, where that cannot depend on the data.
        padded: Whether an embedding has a padding row.
    """

    objective: Objective
    of_example: Objective
    mass: Callable[[Tensor], Tensor] | None = None
    clip: float | None = None
    unused: frozenset[int] = frozenset()
    padded: bool = False

    def factors(self, targets: Tensor) -> Tensor | None:
        """Return each run's 1 / mean mass, for targets shaped (runs, rows, ...), or None if there is no `mass`."""
        if self.mass is None:
            return None
        means = torch.stack([self.mass(own).double().mean() for own in targets])
        return torch.where(means > 0, 1 / means, 0)


def scoring(score: Score) -> Objective:
    return lambda module, inputs, targets: score(call(module, inputs), targets)


def training_loss(score: Score, targets: Tensor) -> TrainingLoss:
    whole = scoring(score)
    if score is next_token:
        return TrainingLoss(whole, scoring(lambda logits, labels: token_losses(logits, labels).sum()), token_counts)
    if isinstance(score, nn.modules.loss._Loss) and score.reduction == "sum":
        return TrainingLoss(whole, whole, lambda own: torch.full((len(own),), 1 / len(own), dtype=torch.float64))
    loss: Any = score
    stock = getattr(type(loss), "forward", None) in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
    if not stock or loss.reduction != "mean" or targets.is_floating_point():
        return TrainingLoss(whole, whole)
    summed = copy.copy(loss)
    summed.reduction = "sum"

    def mass(own: Tensor) -> Tensor:
        counted = own != loss.ignore_index
        weights: Tensor = counted if loss.weight is None else counted * loss.weight[own * counted]
        return weights.reshape(len(own), -1).sum(1)

    return TrainingLoss(whole, scoring(summed), mass)


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.numel() == len(outputs):
        logits = outputs.reshape(-1)
        return (nn.functional.softplus(logits) - targets.reshape(-1) * logits).mean()
    # With classes first, the softmax runs along the batch in memory, which is several times faster for few classes.
    return -outputs.movedim(1, 0).log_softmax(0).gather(0, targets.reshape(1, len(outputs), *outputs.shape[2:])).mean()


def squared(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets.reshape(outputs.shape)).square().mean()


NAMED: dict[str, Score] = {"cross_entropy": cross_entropy, "squared": squared, "next_token": next_token}


def conventions_of(criterion: Score | str | None) -> dict[str, Any]:
    """Return what a named criterion, or one of torch's own, takes outputs and labels to be."""
    if not callable(criterion):
        return {"class_axis": -1 if criterion == "next_token" else 1}
    if isinstance(criterion, nn.BCELoss) or criterion is nn.functional.binary_cross_entropy:
        return {"trained_on": "probabilities", "one_hot": False}
    by_label = nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss
    if isinstance(criterion, by_label) or criterion is nn.functional.binary_cross_entropy_with_logits:
        return {"trained_on": "logits", "one_hot": False}
    # A subclass may move the axes before it calls torch's.
    stock = type(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss)
    ignore = {"ignore": getattr(criterion, "ignore_index", IGNORED)}
    if stock or criterion in (nn.functional.cross_entropy, nn.functional.nll_loss):
        return ignore | {"trained_on": "logits", "class_axis": 1}
    return ignore


def check_targets(criterion: str, shape: torch.Size, targets: Tensor) -> None:
    """Raise `InputError` unless the targets fit the criterion and `shape`, the module's output shape for one row."""
    if criterion == "next_token":
        return
    if criterion == "squared":
        if shape.numel() != targets[0].numel():
            raise InputError(
                f"The module gives {shape.numel()} outputs a row, but a target has {targets[0].numel()} numbers. "
                "If the targets are classes, make them integers or pass criterion='cross_entropy'."
            )
        return
    if shape[1:].numel() != targets[0].numel():
        raise InputError(
            f"A target has shape {tuple(targets.shape[1:])}, which does not fit outputs of shape {tuple(shape)}. "
            "Give class numbers, not one-hot rows. For several yes-or-no labels, pass float targets and "
            "criterion=torch.nn.BCEWithLogitsLoss(); for a language model, criterion='next_token'."
        )
    classes, least, most = 2 if shape.numel() == 1 else shape[0], int(targets.min()), int(targets.max())
    if least < 0 or most >= classes:
        raise InputError(
            f"The targets run from {least} to {most}, but the module's output stands for classes 0 to {classes - 1}. "
            "Number the classes from 0, or pass criterion='squared' for regression. To skip unlabelled targets, pass "
            "criterion=torch.nn.CrossEntropyLoss(ignore_index=mark)."
        )
