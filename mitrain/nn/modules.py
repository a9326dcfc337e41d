"""Builds a run's module, and finds what it holds besides its trainable weights."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mitrain.errors import InputError
from mitrain.randomness import own_globals, seed_globals

Factory = Callable[[], nn.Module]
Module = TypeVar("Module", bound=nn.Module)
BOOKKEEPING = frozenset(vars(nn.Module()))
HOOKS = frozenset(name for name in BOOKKEEPING if name.endswith("_hooks"))
# The noise of `perturb_weights` is about the size of a wide layer's weights: it has an effect, but cannot overflow.
PERTURBATION = 0.02
# How far to follow objects within objects, which may refer to each other.
DEEPEST_OBJECT = 3

BatchNorm = nn.modules.batchnorm._BatchNorm


def new_module(make_module: Any) -> nn.Module:
    """Call the user's factory, and refuse anything but a function that builds a module."""
    if isinstance(make_module, nn.Module) or not callable(make_module):
        raise InputError(
            f"make_module is a {type(make_module).__name__}, but it must be a function that builds a new module, such "
            "as lambda: nn.Linear(64, 10). A module that already exists may have seen the data."
        )
    if not isinstance(module := make_module(), nn.Module):
        raise InputError(f"make_module returned a {type(module).__name__}, but it must return a torch.nn.Module.")
    return module


def certifiable(make_module: Any) -> nn.Module:
    """Return a new module whose weights a certificate can replace."""
    module = new_module(make_module)
    scripted = (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule))
    if any(value.requires_grad for part in scripted for value in part.parameters()):
        raise InputError("The module has trainable TorchScript parts, which cannot take noise. Return it unscripted.")
    return module


def check_precision(module: nn.Module) -> None:
    kinds = {(weight.dtype, weight.device) for weight in trainable(module).values()}
    if len(kinds) != 1 or next(iter(kinds))[0] not in (torch.float32, torch.float64):
        raise InputError(
            f"The module's trainable parameters are {sorted(map(str, kinds)) or 'missing'}, but it needs some, "
            "all float32 or all float64, on one device."
        )


def check_factory(make_module: Any) -> None:
    with own_globals(0):
        module = new_module(make_module)
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("The module has lazy layers of unknown size. In make_module, run it once on dummy inputs.")
    if not trainable(module):
        raise InputError("The module has no parameter with requires_grad=True, so there is nothing to train.")


def check_device(device: str | torch.device) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"device is {device!r}, which torch cannot use ({reason}). Try device='cpu'.") from error


def built(make_module: Factory, seed: int) -> nn.Module:
    return fresh(make_module, [seed])[0]


def shares_parts(first: nn.Module, second: nn.Module) -> bool:
    """Whether a factory hands out the same layer or memory twice, as with a pretrained backbone."""

    def parts(module: nn.Module) -> set[int]:
        tensors = (*module.parameters(), *module.buffers())
        return {id(part) for part in module.modules()} | {t.untyped_storage().data_ptr() for t in tensors if t.numel()}

    return not parts(first).isdisjoint(parts(second))


def fresh(make_module: Factory, seeds: Sequence[int]) -> list[nn.Module]:
    modules = []
    with own_globals():
        for seed in seeds:
            seed_globals(seed % 2**32)
            modules.append(make_module())
    return modules


def copy_of(module: Module, instead: Mapping[int, Any] | None = None) -> Module:
    """A deep copy with the weights' hooks, also where a forward pass has left tensors with a graph on the module.

    `instead` maps the id of a submodule or tensor to the object that replaces it in the copy.
    """
    held = [value for value in _attributes(module).values() if isinstance(value, Tensor) and not value.is_leaf]
    copies = {id(tensor): tensor.detach().clone() for tensor in held} | dict(instead or {})
    copied = copy.deepcopy(module, copies)
    for weight in trainable(module).values():
        if (twin := copies.get(id(weight), weight)) is not weight:
            for hook in (weight._backward_hooks or {}).values():
                twin.register_hook(hook)
            for hook in (weight._post_accumulate_grad_hooks or {}).values():
                twin.register_post_accumulate_grad_hook(hook)
    return copied


def placed(module: Module, device: torch.device) -> Module:
    """`module.to(device)`, but a buffer that several layers share stays one tensor."""
    slots = [(layer._buffers, *item) for layer in module.modules() for item in layer._buffers.items()]
    module.to(device)
    moved: dict[Tensor | None, Tensor | None] = {}
    for buffers, name, original in slots:
        buffers[name] = moved.setdefault(original, buffers[name])
    return module


def has_hooked_weights(module: nn.Module) -> bool:
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in module.parameters())


def for_training(module: Module) -> Module:
    """Set training mode and return the module. A frozen child left in eval mode under a training parent stays so."""
    parents = [parent for parent in module.modules() if parent.training]
    held = [child for parent in parents for child in parent.children() if not child.training and is_frozen(child)]
    module.train()
    for child in held:
        child.eval()
    return module


def is_frozen(module: nn.Module) -> bool:
    return {weight.requires_grad for weight in module.parameters()} == {False}


@torch.no_grad()
def perturb_weights(module: nn.Module, seed: int) -> None:
    """Add small noise to the trainable weights in place, since zeros (a new adapter's) would mask their inputs."""
    generator = torch.Generator().manual_seed(seed)
    for weight in trainable(module).values():
        weight.add_(torch.randn(weight.shape, generator=generator).to(weight), alpha=PERTURBATION)


def signature(module: nn.Module) -> dict[str, Any]:
    """Return a comparable description of the module that covers everything but the values of its trainable weights."""
    layers = [
        [id(type(layer)), layer.training, *(len(hooks) for name, hooks in vars(layer).items() if name in HOOKS)]
        for layer in module.modules()
    ]
    weights = {name: (weight.shape, weight.dtype) for name, weight in trainable(module).items()}
    fixed = {name: tensor.detach() for name, tensor in untrained(module).items()}
    form = {"layers": layers, "weights": weights, "hooked": has_hooked_weights(module)}
    return form | {"fixed": fixed, "loose": unregistered_state(module)}


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def untrained(module: nn.Module) -> dict[str, Tensor]:
    """Buffers and frozen parameters."""
    frozen = {name: weight for name, weight in module.named_parameters() if not weight.requires_grad}
    return dict(module.named_buffers()) | frozen


def unregistered_state(module: nn.Module) -> dict[str, Any]:
    """Copy the layers' attributes that are neither parameters nor buffers. Vmap cannot give each run its own."""
    registered = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}

    def contents(value: Any, depth: int) -> Any:
        if id(value) in registered or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            return None
        if isinstance(value, RemovableHandle):  # Numbered across the process, so no two are equal.
            return None
        if isinstance(value, Tensor):
            return value.detach().clone()
        if isinstance(value, np.ndarray | set):
            return value.copy()
        if isinstance(value, list | tuple | deque):
            return [contents(item, depth) for item in value]
        if isinstance(value, dict):
            return {key: contents(item, depth) for key, item in value.items()}
        if hasattr(value, "__dict__") and depth < DEEPEST_OBJECT:
            return contents(value.state_dict() if isinstance(value, nn.Module) else vars(value), depth + 1)
        return value

    return {name: contents(value, 0) for name, value in _attributes(module).items()}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        # Recurrent layers keep second references to their parameters.
        if name not in BOOKKEEPING and not name.startswith("_flat_weight")
    }


def first_difference(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    return next((name for name in first | second if not _same(first.get(name), second.get(name))), None)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        one, other = first.detach().to_dense(), second.detach().to_dense().to(first.device)
        # Numpy compares a backbone's weights several times as fast as torch does.
        fast = one.is_cpu and one.dtype == other.dtype == torch.float32
        return np.array_equal(one.numpy(), other.numpy()) if fast else torch.equal(one, other)
    if type(first) is not type(second):
        return False
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, dict):
        return first_difference(first, second) is None
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return first is second or callable(first) or bool(first == second)


def uses_batch_statistics(module: nn.Module) -> bool:
    """Whether this module normalizes each example by the rest of its batch."""
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def takes_indices(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
