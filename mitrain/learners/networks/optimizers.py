"""Torch optimizers, for one run or for a stack of runs."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn, optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from mitrain.errors import InputError
from mitrain.nn.modules import trainable

# These treat every number on its own, so one optimizer over stacked weights equals one optimizer per run.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def optimizer_for(make_optimizer: Callable[..., optim.Optimizer], module: nn.Module) -> optim.Optimizer:
    optimizer: object = make_optimizer(list(trainable(module).values()))
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"optimizer returned a {type(optimizer).__name__}, but it must return a torch optimizer.")
    if type(optimizer) in ELEMENTWISE:
        # `load_state_dict` shares memory with the checkpoint, through which each run would reach the next.
        for state in optimizer.state.values():
            state.update(copy.deepcopy(state))
    return optimizer


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether it is one of `ELEMENTWISE` as torch ships it, with no history. A hook can do anything to the weights."""
    if type(optimizer) not in ELEMENTWISE or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return False
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    # Only Adagrad has a state before its first step.
    start = optimizer.defaults.get("initial_accumulator_value")
    states = filter(None, optimizer.state.values())
    resumed = any(start is None or state["step"] or (state["sum"] != start).any() for state in states)
    return not (hooked or resumed)


def needs_closure(optimizer: optim.Optimizer) -> bool:
    """Return whether `step()` fails without a closure. This takes a step, so use throwaway weights with gradients."""
    try:
        optimizer.step()
    except Exception:
        return True
    return False


def take_step(optimizer: optim.Optimizer, fill_gradients: Callable[[], Any], *, closure: bool) -> None:
    """As in a plain loop the gradients come first: hooks and subclasses read them, and may never call a closure."""
    if not closure:
        fill_gradients()
        optimizer.step()
        return
    # A required closure (L-BFGS) is called first. With an optional one (SAM), the step expects gradients in place.
    if any(each.default is None for each in inspect.signature(optimizer.step).parameters.values()):
        fill_gradients()
    optimizer.step(fill_gradients)


def takes_plain_steps(optimizer: optim.Optimizer, *, own_rates: bool) -> bool:
    if type(optimizer) is not optim.SGD or not is_elementwise(optimizer):
        return False
    groups = optimizer.param_groups
    one_rate = not own_rates or len({float(group["lr"]) for group in groups}) == 1
    return one_rate and not any(group["momentum"] for group in groups)


def moved_to(optimizer: optim.Optimizer, module: nn.Module, leaves: Sequence[Tensor]) -> optim.Optimizer:
    """Rebuild an elementwise optimizer on `leaves`, with the parameter groups of `module`. Return others unchanged."""
    if not is_elementwise(optimizer):
        return optimizer
    leaf_of = dict(zip(trainable(module).values(), leaves, strict=True))
    groups = [group | {"params": [leaf_of[weight] for weight in group["params"]]} for group in optimizer.param_groups]
    accepted = inspect.signature(type(optimizer)).parameters
    defaults: dict[str, Any] = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    if type(optimizer) in (optim.Adam, optim.AdamW) and leaves[0].device.type in ("cpu", "cuda"):
        # One pass over the weights in place of eight.
        for group in groups:
            if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                group["fused"] = all(leaf.is_floating_point() for leaf in leaves)
    return type(optimizer)(groups, **defaults)
