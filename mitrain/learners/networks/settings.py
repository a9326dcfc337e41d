"""The settings that the torch learners share. This file loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

from mitrain.learners.descent import Descent

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

Criterion = Literal["cross_entropy", "squared", "next_token"] | Callable[["Tensor", "Tensor"], "Tensor"]


class Unstated(int):
    """Marks the default of `memory_budget`. Stores know it by its number, which is also the most that a CPU takes."""


@dataclass(frozen=True, repr=False, eq=False)
class Settings(Descent):
    make_module: Callable[[], nn.Module]
    _: KW_ONLY
    criterion: Criterion | None = None
    objective: Callable[[nn.Module, Any, Tensor], Tensor] | None = None
    transform: Callable[[Any, torch.Generator], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    engine: Literal["auto", "dense", "vmap", "separate"] = "auto"
    backbone: str | Sequence[str] | None = "auto"
    device: str | torch.device = "cpu"
    memory_budget: float = Unstated(2**30)
    chunk_size: int | None = None
    eval_batch_size: int | None = None

    def _optimizer(self) -> Callable[..., torch.optim.Optimizer] | None:
        return vars(self).get("optimizer")
