"""What one trial step shows of a module, and whether faster ways to train it agree with a plain step."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mitrain.learners.networks.criteria import Objective, TrainingLoss
from mitrain.learners.networks.engines import RunDropout, Separate, Vmapped, drops
from mitrain.learners.networks.loading import Batch, joined
from mitrain.nn.modules import copy_of, perturb_weights, trainable, untrained
from mitrain.nn.tensors import RandomnessWatcher, gradients_agree, without_cudnn
from mitrain.rows import copied

_NEVER_REACHED = 1e18


class StepProbe(TorchFunctionMode):
    """Watches one forward and backward pass.

    Attributes:
        activations: The bytes that the forward pass made.
        dropout: Whether it dropped any of them.
        padded: Whether an embedding has a padding row.
        unbatchable: Whether it did something that vmap would get wrong for some data, or share between runs.
        other_draws: Whether it drew from numpy's or Python's global generator.
        recomputes: Whether the backward pass runs layers again, as gradient checkpointing does.
        unused: The positions of the weights that got no gradient.
    """

    def __init__(self, module: nn.Module, objective: Objective, batch: Batch) -> None:
        self.dropout, batch = False, copied(batch)
        self.activations, self.padded, self.unbatchable, self.recomputes = 0, False, False, False
        with RandomnessWatcher() as draws, self:
            loss = objective(module, *batch).mean()
        self.other_draws = draws.outside_torch
        with ExitStack() as hooks:
            for layer in module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_pre_hook(self._recomputed))
            loss.backward()  # type: ignore[no-untyped-call]
        self.unused = frozenset(place for place, weight in enumerate(trainable(module).values()) if weight.grad is None)
        self.unbatchable |= self.other_draws or self.recomputes
        module.zero_grad()

    def _recomputed(self, *_: Any) -> None:
        self.recomputes = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.dropout |= drops(func, kwargs)
        if func is functional.embedding:
            self.padded |= kwargs["padding_idx"] is not None
            self.unbatchable |= kwargs["scale_grad_by_freq"] or kwargs["sparse"] or kwargs["max_norm"] is not None
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result._base is None:
            self.activations += result.numel() * result.element_size()
        return result


def vmap_agrees(goal: TrainingLoss, dropout: bool, modules: Sequence[nn.Module], batches: Sequence[Batch]) -> bool:
    """Whether vmap gives each of two unlike runs the gradients and buffers that a plain step gives it."""

    def masks(*runs: int) -> RunDropout | None:
        return RunDropout([np.random.default_rng(run) for run in runs]) if dropout else None

    device = batches[0][1].device
    expected = []
    for run, (module, batch) in enumerate(zip(modules, batches, strict=True)):
        perturb_weights(module, run)
        plain = Separate(copy_of(module), goal, masks(run))
        expected.append([*plain.gradients(*batch), *untrained(plain.module).values()])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")
            stack = Vmapped(modules, goal, masks(*range(len(modules))), device)
            found = [*stack.gradients(*joined(torch.stack, batches)), *stack.untrained.values()]
    except Exception:
        return False
    if any(tensor is not None and tensor.is_sparse for tensor in expected[0]):
        return False
    return all(
        gradients_agree([None if tensor is None else tensor[run] for tensor in found], tensors, stack.leaves)
        for run, tensors in enumerate(expected)
    )


def is_sum_of_terms(goal: TrainingLoss, module: nn.Module, batch: Batch) -> bool:
    """Whether the batch's gradient is made up of its examples' as `goal` says, as far as can be tried."""
    module = copy_of(module).eval()
    perturb_weights(module, 0)
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    try:
        with RandomnessWatcher() as draws, without_cudnn(recurrent):
            whole, summed = (
                Separate(module, replace(goal, clip=clip), None).gradients(*batch) for clip in (None, _NEVER_REACHED)
            )
    except Exception:
        return True
    return draws.made or gradients_agree(summed, whole, list(trainable(module).values()))
