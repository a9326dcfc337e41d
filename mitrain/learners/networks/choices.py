"""What is chosen for the user about how a module is trained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mitrain.learners.networks.criteria import check_targets
from mitrain.learners.networks.modules import Factory, fresh
from mitrain.learners.networks.reading import Reader
from mitrain.learners.networks.splits import Split
from mitrain.learners.networks.stacks import Goal

# Larger blocks score no faster.
MOST_SCORED_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class Route:
    """How to train one learner on samples of one shape.

    Attributes:
        runs: How many are trained together.
        make: Builds what is trained: the user's module, or with a `split` its head.
        shared: Whether `make` reuses parts, so that its modules must be copied.
        itemwise: Whether each batch is put together from single items.
        holds_features: Whether the features of a run's whole sample are looked up before its first step.
        other_draws: Whether a step draws from numpy's or Python's global generator.
        closure: Whether the optimizer's step cannot do without a closure.
        leak: What prediction may use, differs between runs and is not trained.
        channels_last: Whether a separate run's convolutions take that layout, which a CPU runs faster.
    """

    engine: Literal["dense", "vmap", "separate"] = "separate"
    runs: int = 1
    make: Factory
    shared: bool
    reader: Reader
    itemwise: bool
    goal: Goal
    classifies: bool
    split: Split | None = None
    holds_features: bool = False
    output_shape: torch.Size | None = None
    eval_batch_size: int = MOST_SCORED_ROWS
    dropout: bool = False
    other_draws: bool = False
    closure: bool = False
    leak: str | None = None
    channels_last: bool = False
    warnings: tuple[str, ...] = ()

    def modules(self, seeds: Sequence[int]) -> list[nn.Module]:
        return fresh(self.make, seeds, shared=self.shared)

    def features(self, inputs: Any) -> Any:
        return inputs if self.split is None else self.split.features(inputs)

    def check(self, targets: Tensor) -> None:
        if self.reader.criterion is not None and self.output_shape is not None:
            check_targets(self.reader.criterion, self.output_shape, targets)
