"""A trained model at other weights than its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mitrain.estimate import Floats
from mitrain.tasks.learner import Trained
from mitrain.tasks.outputs import Output, digest, flat_numbers
from mitrain.tasks.rows import is_torch, row_count, storable, take

_WITNESS_ROWS = 256


@dataclass(frozen=True)
class Adjustable:
    """A model as a function of one vector.

    Attributes:
        at: The model at some weights, which lasts until the next call.
        witness: Stands for all else that the model predicts from. It must be the same in every run.
        restore: Puts back the weights that `at` overwrote.
    """

    weights: Floats
    at: Callable[[Floats], Trained]
    witness: int = 0
    restore: Callable[[], object] = tuple


def adjustable(output: Output, inputs: Any) -> Adjustable | None:
    """For a hypothesis of real numbers, a torch network, or a `predict` that reads the stated arrays.

    `inputs` are the same rows in every run.
    """
    trained, hypothesis = output.trained, output.trained.hypothesis
    if output.weights is None:
        return None
    module: Any = getattr(hypothesis, "module", None)
    if is_torch(module, "nn", "Module"):
        tensors = [weight.detach() for weight in module.parameters() if weight.requires_grad]
        whole = sum(tensor.numel() for tensor in tensors) == output.weights.size
        return _in_place(trained, tensors, output.weights) if whole else None
    leaves = list(_leaves(hypothesis if trained.weights is None else trained.weights))
    if not all(leaf.is_floating_point() if is_torch(leaf, "Tensor") else _is_real(leaf) for leaf in leaves):
        return None
    if output.predict is None:
        own = flat_numbers(hypothesis)
        if own is None or not np.array_equal(own, output.weights):
            return None
        return Adjustable(own, lambda weights: Trained(shaped(hypothesis, weights)))
    arrays = [leaf.detach() if is_torch(leaf, "Tensor") else leaf for leaf in leaves]
    if not all(is_torch(leaf, "Tensor") or (isinstance(leaf, np.ndarray) and leaf.flags.writeable) for leaf in arrays):
        return None
    model = _in_place(trained, arrays, output.weights)
    # A predict function may hold copies of its weights, which noise would not reach. Then equal weights in all runs
    # still give unequal predictions.
    try:
        model.at(np.random.default_rng(0).standard_normal(len(model.weights)))
        with suppress(Exception):
            predictions = output.predict(evenly_spaced(inputs, _WITNESS_ROWS))
            return replace(model, witness=digest(storable(predictions)))
    finally:
        model.restore()
    return None


def evenly_spaced(inputs: Any, most: int) -> Any:
    """Rows from all over a table, which may be sorted."""
    rows = row_count(inputs)
    return take(inputs, np.linspace(0, rows - 1, min(rows, most)).astype(np.int64))


def shaped(template: Any, flat: Floats) -> Any:
    """The numbers of `flat` in the arrangement of `template`."""
    if isinstance(template, tuple | list):
        ends = pairwise(accumulate((sum(map(_size, _leaves(part))) for part in template), initial=0))
        parts = [shaped(part, flat[start:stop]) for part, (start, stop) in zip(template, ends, strict=True)]
        return type(template)(*parts) if hasattr(template, "_fields") else type(template)(parts)
    if is_torch(template, "Tensor"):
        return template.new_tensor(flat.reshape(template.shape))
    return flat.reshape(np.shape(template)).copy() if np.ndim(template) else float(flat[0])


def _in_place(trained: Trained, arrays: list[Any], own: Floats) -> Adjustable:
    originals = [array.clone() if is_torch(array, "Tensor") else array.copy() for array in arrays]

    def write(parts: list[Any]) -> Trained:
        for array, part in zip(arrays, parts, strict=True):
            array[...] = part
        return trained

    return Adjustable(own, lambda weights: write(shaped(arrays, weights)), restore=lambda: write(originals))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _size(leaf: Any) -> int:
    return int(leaf.numel() if is_torch(leaf, "Tensor") else np.size(leaf))


def _is_real(leaf: Any) -> bool:
    return np.asarray(leaf).dtype.kind == "f"
