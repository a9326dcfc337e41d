"""Finds a frozen backbone whose features may be computed once for all runs.

Features are remembered by the content of their row. That is the same as computing them anew if the backbone's output
for a row depends on nothing else: not on chance, the trainable weights, the batch, the mode or earlier calls. Each of
these is tried, and a module that fails any is left whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec

from mitrain.learners.networks.modules import (
    copy_of,
    first_difference,
    is_frozen,
    jostle,
    loose_state,
    trainable,
)
from mitrain.learners.networks.reading import cut, has_rows_first
from mitrain.learners.networks.splits import ROWS_PER_PASS, Parts, Prefix, observed
from mitrain.learners.networks.splits import Split as Split
from mitrain.tasks.randomness import own_globals, seed_globals
from mitrain.tasks.tensors import call, evaluating, indices_checked, leaves, mapped

PROBED_ROWS = 8
# With less of the arithmetic frozen, looking features up costs about what it saves.
LEAST_FROZEN_SHARE = 1 / 4


def split_frozen(module: nn.Module, inputs: Any, budget: float, *, rows_per_pass: int = ROWS_PER_PASS) -> Split | None:
    """The split that holds in the module's present mode and in evaluation, if any. Its features fill `budget` bytes."""
    if not _worthwhile(module, [part for _, part in _frozen_parts(module)]):
        return None
    first = leaves(inputs)[0]
    if not isinstance(first, Tensor) or len(first) < 3 or not has_rows_first(inputs, len(first)):
        return None
    inputs = cut(inputs, slice(PROBED_ROWS))
    # A module that cannot be probed or cut trains whole.
    with own_globals(), suppress(Exception):
        for split in _candidates(module, inputs):
            split.room, split.rows_per_pass = budget, rows_per_pass
            if _agrees(split, copy_of(module), inputs):
                return split
    return None


def _candidates(module: nn.Module, inputs: Any) -> Iterator[Split]:
    if type(module) is nn.Sequential:
        frozen = next(depth for depth, layer in enumerate(module) if trainable(layer))
        for depth in range(frozen, 0, -1):
            if _worthwhile(module, [module[:depth]]):
                regrouped = copy_of(nn.Sequential(module[:depth], module[depth:]))
                with suppress(Exception):
                    if (form := _reusable(regrouped, ["0"], inputs).get("0")) and form.is_leaf():
                        yield Prefix(copy_of(cast(nn.Sequential, module[:depth])))
    forms = _reusable(copy_of(module), [name for name, _ in _frozen_parts(module)], inputs)
    if _worthwhile(module, list(map(module.get_submodule, forms))):
        yield Parts(copy_of(module), forms)


def _frozen_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if is_frozen(child):
            yield prefix + name, child
        else:
            yield from _frozen_parts(child, f"{prefix}{name}.")


def _worthwhile(module: nn.Module, parts: Sequence[nn.Module]) -> bool:
    def arithmetic(whole: nn.Module) -> int:
        layers = (layer for layer in whole.modules() if not isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))

    return sum(map(arithmetic, parts)) > LEAST_FROZEN_SHARE * arithmetic(module)


def _reusable(module: nn.Module, names: list[str], inputs: Any) -> dict[str, TreeSpec]:
    """The parts whose output for a row depends on that row alone, with the form of the output. Spoils the module."""
    loose, buffers = loose_state(module), {name: buffer.clone() for name, buffer in module.named_buffers()}
    first = observed(module, names, inputs)
    jostle(module, 0)
    again = observed(module, names, inputs)
    if first_difference(loose, loose_state(module)):
        return {}
    changed = [name for name, buffer in module.named_buffers() if not torch.equal(buffer, buffers[name])]
    half = len(leaves(inputs)[0]) // 2
    # Rows may tie in a statistic of the batch, such as its maximum, so they are also tried beside unlike ones.
    odd = mapped(
        lambda leaf: torch.cat([leaf[:half], 3 * leaf[half:] + 1]) if leaf.is_floating_point() else leaf, inputs
    )
    with evaluating(module), indices_checked(leaves(inputs)[0].device):
        trials = [
            (rows, observed(module, names, batch))
            for rows, batch in [
                (slice(half), odd),
                *((own, cut(inputs, own)) for own in (slice(half), slice(half, None))),
            ]
        ]

    def holds(name: str, outputs: list[Tensor]) -> bool:
        if any(name not in seen for seen in (again, *(seen for _, seen in trials))):
            return False
        return (
            not any(buffer.startswith(f"{name}.") for buffer in changed)
            and all(map(torch.equal, outputs, again[name][0]))
            and all(
                _close(output[rows], other[: len(output[rows])])
                for rows, seen in trials
                for output, other in zip(outputs, seen[name][0], strict=True)
            )
        )

    return {name: form for name, (outputs, form) in first.items() if holds(name, outputs)}


def _agrees(split: Split, module: nn.Module, inputs: Any) -> bool:
    jostle(module, 0)
    head = split.head(module)
    if [weight.shape for weight in trainable(head).values()] != [weight.shape for weight in trainable(module).values()]:
        return False
    for _ in ("present mode", "evaluation"):
        features = split.features(inputs)
        outputs = []
        for one, batch in ((head, features), (module, inputs)):
            seed_globals(0)
            outputs.append(call(one, mapped(torch.clone, batch)).detach())
            one.eval()
        if not _close(*outputs):
            return False
    return True


def _close(first: Tensor, second: Tensor) -> bool:
    """Equal but for the rounding of other kernels, which is taken to spoil at most the lower half of the digits."""
    if not first.is_floating_point() or first.shape != second.shape:
        return torch.equal(first, second)
    return bool((first - second).norm() <= torch.finfo(first.dtype).eps ** 0.5 * first.norm())
