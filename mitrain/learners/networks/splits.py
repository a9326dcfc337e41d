"""A module cut into a frozen backbone, whose features are remembered row by row, and a head that is trained."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from mitrain.errors import InputError
from mitrain.learners.networks.modules import (
    copy_of,
    first_difference,
    trainable,
    untrained,
)
from mitrain.learners.networks.reading import cut, has_rows_first
from mitrain.tasks.tensors import Draws, call, leaves, mapped

ROWS_PER_PASS = 16
# What Python spends on holding one small tensor.
_BYTES_PER_TENSOR = 600


class Split(ABC):
    """`call(split.head(module), split.features(inputs))` is `call(module, inputs)`."""

    def __init__(self) -> None:
        self.room, self.rows_per_pass = 0.0, ROWS_PER_PASS
        self._known: dict[bytes, list[Tensor]] = {}
        self._verified: WeakSet[nn.Module] = WeakSet()

    @abstractmethod
    def head(self, module: nn.Module) -> nn.Module:
        """A copy without the backbone, with its trainable parameters in the same order."""

    @abstractmethod
    def whole(self, head: nn.Module) -> nn.Module:
        """The module again, with a backbone of its own and the head's trainable parameters."""

    @abstractmethod
    def features(self, inputs: Any) -> Any: ...

    @abstractmethod
    def _compute(self, inputs: Any) -> list[Tensor]: ...

    def _verify(self, part: nn.Module, own: nn.Module) -> None:
        if part not in self._verified and first_difference(untrained(own), untrained(part)):
            raise InputError(
                "make_module built another frozen backbone for this run than for the first ones, whose features are "
                "being reused. Build the same one each time, or pass the loss as objective=, which reuses nothing."
            )
        self._verified.add(part)

    def _recalled(self, inputs: Any) -> list[Tensor]:
        """Rounding depends on a pass's size and on a row's place in it, so neither may depend on the other rows."""
        keys = _row_keys(inputs)
        queues: list[list[int]] = [[] for _ in range(self.rows_per_pass)]
        for key, row in {key: row for row, key in enumerate(keys) if key not in self._known}.items():
            queues[key[-1] % self.rows_per_pass].append(row)
        found: dict[bytes, list[Tensor]] = {}
        for rows in zip_longest(*queues):
            with torch.no_grad():
                outputs = self._compute(cut(inputs, [row or 0 for row in rows]))
            for place, row in enumerate(rows):
                if row is None:
                    continue
                own = [output[place].clone() for output in outputs]
                size = sum(tensor.nbytes + _BYTES_PER_TENSOR for tensor in own)
                (self._known if size <= self.room else found)[keys[row]] = own
                self.room = max(self.room - size, 0)
        return [torch.stack(parts) for parts in zip(*(found.get(key) or self._known[key] for key in keys), strict=True)]


class Prefix(Split):
    """The first layers of a `Sequential`. What follows them may be a plain perceptron, which trains fastest."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self._layers = layers

    def head(self, module: nn.Module) -> nn.Module:
        assert isinstance(module, nn.Sequential)
        for part, own in zip(module, self._layers, strict=False):
            self._verify(part, own)
        rest = module[len(self._layers) :]
        rest.training = module.training
        return copy_of(rest)

    def whole(self, head: nn.Module) -> nn.Module:
        module = nn.Sequential()
        for name, layer in (*copy_of(self._layers)._modules.items(), *head._modules.items()):
            module.add_module(name, layer)
        return module.train(head.training)

    def features(self, inputs: Any) -> Any:
        return self._recalled(inputs)[0]

    def _compute(self, inputs: Any) -> list[Tensor]:
        return [call(self._layers.eval(), inputs)]


class Parts(Split):
    """Frozen submodules anywhere. The head runs the user's own forward pass, with stand-ins for them."""

    def __init__(self, module: nn.Module, forms: dict[str, TreeSpec]) -> None:
        super().__init__()
        self._module, self._forms = module, forms

    def head(self, module: nn.Module) -> nn.Module:
        for name in self._forms:
            self._verify(module.get_submodule(name), self._module.get_submodule(name))
        stand_ins = {
            id(module.get_submodule(name)): _StandIn(self._module.get_submodule(name), form)
            for name, form in self._forms.items()
        }
        return _Head(copy_of(module, stand_ins), list(self._forms))

    def whole(self, head: nn.Module) -> nn.Module:
        inner = head.get_submodule("module")
        parts = {id(inner.get_submodule(name)): copy_of(self._module.get_submodule(name)) for name in self._forms}
        shared = {id(weight): weight for weight in trainable(inner).values()}
        return copy_of(inner, parts | shared).train(head.training)

    def features(self, inputs: Any) -> Any:
        return inputs, tuple(self._recalled(inputs))

    def _compute(self, inputs: Any) -> list[Tensor]:
        seen = observed(self._module.eval(), list(self._forms), inputs)
        return [tensor for name in self._forms for tensor in seen[name][0]]


class _StandIn(nn.Module):
    def __init__(self, part: nn.Module, form: TreeSpec) -> None:
        super().__init__()
        # Copies and searches for state stop at a function, so all heads share the one backbone.
        self.original: Callable[[], tuple[nn.Module, TreeSpec]] = lambda: (part, form)
        self.supplied: Any = None

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.supplied

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original()[0], name)

    def __getitem__(self, index: Any) -> Any:
        return self.original()[0][index]  # type: ignore[index]


class _Head(nn.Module):
    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, inputs: Any, features: Sequence[Tensor]) -> Tensor:
        remaining = iter(features)
        with ExitStack() as stack:
            for stand_in in map(self.module.get_submodule, self.names):
                assert isinstance(stand_in, _StandIn)
                form = stand_in.original()[1]
                vars(stand_in)["supplied"] = tree_unflatten([next(remaining) for _ in range(form.num_leaves)], form)
                stack.callback(vars(stand_in).update, supplied=None)
            return call(self.module, inputs)


def observed(module: nn.Module, names: list[str], inputs: Any) -> dict[str, tuple[list[Tensor], TreeSpec]]:
    """The outputs of those parts that ran once, before any random draw, and gave one row of constants per example."""
    rows, calls = len(leaves(inputs)[0]), dict[str, list[Any]]()

    def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
        parts, form = tree_flatten(output)
        fit = has_rows_first(parts, rows) and not any(part.requires_grad for part in parts) and not draws.made
        calls.setdefault(name, []).append(([part.clone() for part in parts], form) if fit else None)

    with Draws() as draws, ExitStack() as hooks:
        for name in names:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(partial(record, name)))
        call(module, mapped(torch.clone, inputs))
    return {name: made[0] for name, made in calls.items() if len(made) == 1 and made[0]}


def _row_keys(inputs: Any) -> list[bytes]:
    form = hashlib.sha256(repr(mapped(lambda leaf: (leaf.shape[1:], leaf.dtype), inputs)).encode()).digest()
    parts = [leaf.cpu().contiguous().reshape(len(leaf), -1).view(torch.uint8) for leaf in leaves(inputs)]
    return [form + hashlib.sha256(row).digest() for row in torch.cat(parts, dim=1).numpy()]
