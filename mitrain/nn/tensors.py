"""Seeding torch, and getting users' arrays into a module and out. Import this only where torch is needed anyway."""

import inspect
import pickle
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mitrain.errors import InputError
from mitrain.randomness import own_globals
from mitrain.rows import as_array

# The names of torch's functions that take indices.
_INDEXING = re.compile("[gs]etitem|embedding|gather|index_|one_hot|scatter|take")


@contextmanager
def seeded(seed: int | np.random.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Torch's global generators, which modules draw from, seeded and afterwards restored.

    They are the CPU's and that of `device`, or without one, those of every GPU.
    """
    number = int(seed.integers(2**63)) if isinstance(seed, np.random.Generator) else seed
    gpus = range(torch.cuda.device_count() if device is None else 0)
    devices = [device] if device and device.type != "cpu" else [torch.device("cuda", index) for index in gpus]
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        torch.default_generator.manual_seed(number)
        for one in devices:
            torch.get_device_module(one).set_rng_state(torch.Generator(one).manual_seed(number).get_state(), one)
        yield


def as_tensor(values: Any, name: str) -> Tensor:
    """An array, frame, sparse matrix, list or tensor of numbers as a tensor."""
    if isinstance(values, Tensor):
        return values
    try:
        array = as_array(values)
        # Torch takes no read-only array, negative stride or foreign byte order, and indexes no wide unsigned type.
        kind = float if array.dtype == object else np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else None
        return torch.from_numpy(np.require(array, kind or array.dtype.newbyteorder("="), ("C", "W", "E")))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} is a {type(values).__name__} that does not hold a rectangular block of numbers. Encode it first, "
            "with one example per row, and number the classes from 0."
        ) from error


def mapped(function: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """`function` applied to each leaf of a batch of dicts, tuples and lists, and to its counterparts in `others`."""
    if type(batch) in (tuple, list):
        return tuple([mapped(function, *parts) for parts in zip(batch, *others, strict=True)])
    if isinstance(batch, Mapping):
        return {name: mapped(function, part, *(other[name] for other in others)) for name, part in batch.items()}
    return function(batch, *others)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, batch)
    return found


def moved(batch: Any, device: torch.device) -> Any:
    return mapped(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)


def call(module: nn.Module, inputs: Any) -> Tensor:
    """The module's scores. A tuple is spread over its arguments, and so is a dict whose fields it takes by name."""
    if type(inputs) is tuple:
        return logits_of(module(*inputs))
    if not isinstance(inputs, dict):
        return logits_of(module(inputs))
    if _takes_by_name(type(module).forward, tuple(inputs)):
        return logits_of(module(**inputs))
    return logits_of(module(*inputs.values()) if len(inputs) == 1 else module(inputs))


@lru_cache(maxsize=64)
def _takes_by_name(forward: Callable[..., Any], fields: tuple[str, ...]) -> bool:
    _, *arguments = inspect.signature(forward).parameters.values()
    return len(arguments) != 1 or arguments[0].name in fields or arguments[0].kind is arguments[0].VAR_KEYWORD


def logits_of(output: Any) -> Tensor:
    """The scores in what a module returned: a tensor, something with `logits`, or a tuple of one tensor."""
    if isinstance(output, Tensor):
        return output
    if type(output) is tuple and len(output) == 1:
        return logits_of(output[0])
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"The module returned a {type(output).__name__} with no logits. Wrap it so that it returns one tensor, a "
            "dict with the key 'logits', or an object with that attribute."
        )
    return logits


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each layer is in the mode that it was in."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        # Some models act in train(), such as adapters that unmerge their weights.
        module.train(modes[0][1])
        for layer, training in modes:
            layer.training = training


def indices_checked(device: torch.device) -> AbstractContextManager[Any]:
    """For trying a module on made-up rows. A bad index then raises as on a CPU, and does not disable the GPU."""
    return nullcontext() if device.type == "cpu" else _IndicesOnCpuFirst()


class _IndicesOnCpuFirst(TorchFunctionMode):
    """CUDA checks an index inside the kernel, and after a failure there every call of the process fails."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _INDEXING.search(getattr(func, "__name__", "")) and any(
            isinstance(leaf, Tensor) and not (leaf.is_cpu or leaf.is_floating_point())
            for leaf in tree_leaves((args, kwargs))
        ):
            copies, named = tree_map_only(Tensor, lambda leaf: leaf.detach().to("cpu", copy=True), (args, kwargs))
            with suppress(NotImplementedError):
                func(*copies, **named)
        return func(*args, **kwargs)


class RandomnessWatcher:
    """`made` says whether torch's, numpy's or Python's global generator has been drawn from since this was built."""

    def __init__(self) -> None:
        self._start = self._states()

    @property
    def made(self) -> bool:
        return self._start != self._states()

    @property
    def outside_torch(self) -> bool:
        return self._start[:2] != self._states()[:2]

    @staticmethod
    def _states() -> tuple[Any, ...]:
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
        own = [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpus)]
        return random.getstate(), pickle.dumps(np.random.get_state()), own  # noqa: NPY002


def top_class(logits: Tensor) -> Tensor:
    """The argmax over the last axis, as users take it: an exact tie goes to the lower class."""
    if logits.isnan().any():
        raise InputError("The module's logits are NaN on some rows, which then have no class. Check its weights and X.")
    return logits.argmax(-1)


@contextmanager
def all_seeded(rng: np.random.Generator) -> Iterator[None]:
    """`seeded`, with Python's and numpy's global generators too: for a user's own factory or training."""
    with own_globals(int(rng.spawn(1)[0].integers(2**32))), seeded(rng):
        yield


# A class whose logit lies this far below the top one is taken to be masked.
MASKED_GAP = 500


def agree(logits: Tensor, expected: Tensor) -> bool:
    """Whether two sets of logits, with the classes last, are equal to 1%, which allows for a GPU's reduced precision.

    Classes are compared by their distance below the top one, so that no common offset or mask widens the tolerance.
    """
    if logits.shape != expected.shape:
        return False
    rounding = 8 * torch.finfo(expected.dtype if expected.is_floating_point() else torch.float64).eps
    both = torch.stack([logits.double(), expected.double()]).nan_to_num(0, 1e300, -1e300)
    tops = both.amax(-1, keepdim=True)
    gaps = tops - both
    spread = gaps[1].where(gaps[1] < MASKED_GAP, 0).amax(-1, keepdim=True)
    spread = spread.clamp_min(spread.median())
    same_tops = (tops[0] - tops[1]).abs() <= 0.01 * tops[1].abs().maximum(spread)
    same_gaps = (gaps[0] - gaps[1]).abs() <= 0.01 * gaps[1].maximum(spread) + rounding * tops[1].abs()
    return bool((same_tops & same_gaps).all())


def close(first: Tensor, second: Tensor) -> bool:
    """Return whether the tensors agree to a relative error of √eps, which allows for different kernels' rounding."""
    if not first.is_floating_point() or first.shape != second.shape:
        return torch.equal(first, second)
    return bool((first - second).norm() <= torch.finfo(first.dtype).eps ** 0.5 * first.norm())


class _LastSquashing(TorchFunctionMode):
    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if re.fullmatch("(special_)?(sigmoid_?|expit|softmax)", getattr(func, "__name__", "")):
            self.result = result
        return result


def ends_in_probabilities(forward: Callable[[Any], Any], rows: Any) -> bool:
    """Return whether the outputs for one or two rows come out of a sigmoid or a softmax, as a layer or a function."""
    with _LastSquashing() as watcher:
        outputs = forward(rows)
    last = np.atleast_1d(as_array(outputs))[-1].astype(float).ravel()
    # A larger result, such as of attention, may hold the outputs' values by chance.
    if watcher.result is None or watcher.result.numel() > 4 * last.size:
        return False
    squashed = np.sort(as_array(watcher.result), axis=None)
    return bool((np.abs(squashed[np.searchsorted(squashed, last - 1e-5) % squashed.size] - last) < 2e-5).all())


def as_logits(outputs: Tensor) -> Tensor:
    """Return logits with the classes last. A single logit z for each row stands for the two classes' (0, z)."""
    if outputs.ndim > 2 or (outputs.ndim == 2 and outputs.shape[1] > 1):
        return outputs
    column = outputs.reshape(-1, 1)
    return torch.cat([torch.zeros_like(column), column], dim=1)


# The relative error that rounding explains. A GPU's convolutions and half-precision weights keep only ten bits.
AGREEMENT, COARSE_AGREEMENT = 1e-3, 0.05


def gradients_agree(
    found: Sequence[Tensor | None], expected: Sequence[Tensor | None], weights: Sequence[Tensor]
) -> bool:
    """Return whether the lists agree up to rounding. Each holds a gradient per weight, and then any buffers."""
    if [tensor is None for tensor in found] != [tensor is None for tensor in expected]:
        return False
    pairs = [
        (torch.zeros(()), torch.zeros(())) if a is None or b is None else (a.to_dense().double(), b.to_dense().double())
        for a, b in zip(found, expected, strict=True)
    ]
    errors, sizes = np.array([[float((a - b).norm()), float(b.norm())] for a, b in pairs]).T
    exact = all(weight.is_cpu and weight.element_size() >= 4 for weight in weights)
    # A gradient that is zero but for rounding, as of a bias before batch norm, is held to the others' scale.
    floor = COARSE_AGREEMENT * sizes[: len(weights)].max()
    return bool((errors <= (AGREEMENT if exact else COARSE_AGREEMENT) * (sizes + floor)).all())


def has_rows_first(inputs: Any, rows: int) -> bool:
    """Whether single examples can be cut out of these inputs."""
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in leaves(inputs))


def cut(inputs: Any, rows: Any) -> Any:
    return mapped(lambda leaf: leaf[rows], inputs)


@contextmanager
def without_cudnn(recurrent: bool) -> Iterator[None]:
    """Turn cuDNN off for recurrent layers, which there have no second derivative, and in eval mode not even a first.

    torch's own `cudnn.flags` raises once `fp32_precision` is set.
    """
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
