"""Splits a module into a frozen backbone, whose features are computed once for each row, and a head that trains.

Features are remembered by the content of their row. That is the same as computing them anew if the backbone's output
for a row depends on nothing else: not on chance, the trainable weights, the batch, the mode or earlier calls. Each of
these is tried, and a module that fails any is left whole.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from mitrain.errors import InputError
from mitrain.nn import modules, tensors
from mitrain.nn.modules import copy_of, trainable
from mitrain.nn.tensors import call, cut, leaves, mapped
from mitrain.randomness import own_globals, seed_globals

ROWS_PER_PASS, PROBED_ROWS = 16, 8
# With less of the arithmetic frozen, looking features up costs about what it saves.
LEAST_FROZEN_SHARE = 1 / 4
# What Python spends on holding one small tensor.
_BYTES_PER_TENSOR = 600


class Split:
    """`call(split.head(module), split.features(inputs))` is `call(module, inputs)`.

    `forms` names the frozen submodules. The head runs the user's own forward pass, with stand-ins for them.
    """

    def __init__(self, module: nn.Module, forms: dict[str, TreeSpec]) -> None:
        self.room, self.rows_per_pass = 0.0, ROWS_PER_PASS
        self._module, self._forms = copy_of(module), forms
        self._known: dict[bytes, list[Tensor]] = {}
        self._verified: WeakSet[nn.Module] = WeakSet()

    def head(self, module: nn.Module) -> nn.Module:
        """A copy without the backbone, with its trainable parameters in the same order."""
        stand_ins = {}
        for name, form in self._forms.items():
            self._verify(part := module.get_submodule(name), own := self._module.get_submodule(name))
            stand_ins[id(part)] = _StandIn(own, form)
        return _Head(copy_of(module, stand_ins), list(self._forms))

    def whole(self, head: nn.Module) -> nn.Module:
        """The module again, with a backbone of its own and the head's trainable parameters."""
        inner = head.get_submodule("module")
        parts = {id(inner.get_submodule(name)): copy_of(self._module.get_submodule(name)) for name in self._forms}
        shared = {id(weight): weight for weight in trainable(inner).values()}
        return copy_of(inner, parts | shared).train(head.training)

    def features(self, inputs: Any) -> Any:
        return inputs, tuple(self._recalled(inputs))

    def _compute(self, inputs: Any) -> list[Tensor]:
        seen = _observed(self._module.eval(), list(self._forms), inputs)
        return [tensor for name in self._forms for tensor in seen[name][0]]

    def _verify(self, part: nn.Module, own: nn.Module) -> None:
        if part not in self._verified and modules.first_difference(modules.untrained(own), modules.untrained(part)):
            raise InputError(
                "make_module built another frozen backbone for this run than for the first ones, whose features are "
                "being reused. Build the same one each time, or pass the loss as objective=, which reuses nothing."
            )
        self._verified.add(part)

    def _recalled(self, inputs: Any) -> list[Tensor]:
        """Return the rows' features, computing new ones at a fixed batch size and slot so that rounding repeats."""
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

    def head(self, module: nn.Module) -> nn.Module:
        assert isinstance(module, nn.Sequential) and isinstance(self._module, nn.Sequential)
        for part, own in zip(module, self._module, strict=False):
            self._verify(part, own)
        rest = module[len(self._module) :]
        rest.training = module.training
        return copy_of(rest)

    def whole(self, head: nn.Module) -> nn.Module:
        module = copy_of(self._module)
        module._modules.update(head._modules)
        return module.train(head.training)

    def features(self, inputs: Any) -> Any:
        return self._recalled(inputs)[0]

    def _compute(self, inputs: Any) -> list[Tensor]:
        return [call(self._module.eval(), inputs)]


class _StandIn(nn.Module):
    def __init__(self, part: nn.Module, form: TreeSpec) -> None:
        super().__init__()
        # `deepcopy` and `unregistered_state` do not look inside a function, so all heads share one backbone.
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


def _observed(module: nn.Module, names: list[str], inputs: Any) -> dict[str, tuple[list[Tensor], TreeSpec]]:
    """Return the outputs of the named parts that ran once, before any random draw, with one gradient-free row each."""
    rows, calls, draws = len(leaves(inputs)[0]), dict[str, list[Any]](), tensors.RandomnessWatcher()

    def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
        parts, form = tree_flatten(output)
        fit = tensors.has_rows_first(parts, rows) and not any(part.requires_grad for part in parts) and not draws.made
        calls.setdefault(name, []).append(([part.clone() for part in parts], form) if fit else None)

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(partial(record, name)))
        call(module, mapped(torch.clone, inputs))
    return {name: made[0] for name, made in calls.items() if len(made) == 1 and made[0]}


def _row_keys(inputs: Any) -> list[bytes]:
    form = hashlib.sha256(repr(mapped(lambda leaf: (leaf.shape[1:], leaf.dtype), inputs)).encode()).digest()
    parts = [leaf.cpu().contiguous().reshape(len(leaf), -1).view(torch.uint8) for leaf in leaves(inputs)]
    return [form + hashlib.sha256(row).digest() for row in torch.cat(parts, dim=1).numpy()]


def split_frozen(
    module: nn.Module, inputs: Any, budget: float, *, rows_per_pass: int = ROWS_PER_PASS, names: list[str] | None = None
) -> Split | None:
    """Return a backbone-head split valid in the current and eval modes, or None. It caches up to `budget` bytes.

    `names` are the submodules that a user says make up the backbone. By default it is searched for.
    """
    if not names and not _worthwhile(module, [part for _, part in _frozen_parts(module)]):
        return None
    first = leaves(inputs)[0]
    if not isinstance(first, Tensor) or len(first) < 3 or not tensors.has_rows_first(inputs, len(first)):
        return None
    inputs = cut(inputs, slice(PROBED_ROWS))
    # A module that cannot be probed or cut trains whole.
    with own_globals(), suppress(Exception):
        for split in _candidates(module, inputs, names):
            split.room, split.rows_per_pass = budget, rows_per_pass
            if _agrees(split, copy_of(module), inputs):
                return split
    return None


def _candidates(module: nn.Module, inputs: Any, names: list[str] | None) -> Iterator[Split]:
    if type(module) is nn.Sequential and not names:
        frozen = next(depth for depth, layer in enumerate(module) if trainable(layer))
        for depth in range(frozen, 0, -1):
            if _worthwhile(module, [module[:depth]]):
                regrouped = copy_of(nn.Sequential(module[:depth], module[depth:]))
                with suppress(Exception):
                    if (form := _reusable(regrouped, ["0"], inputs).get("0")) and form.is_leaf():
                        yield Prefix(module[:depth], {})
    forms = _reusable(copy_of(module), names or list(dict(_frozen_parts(module))), inputs)
    enough = len(forms) == len(names) if names else _worthwhile(module, list(map(module.get_submodule, forms)))
    if enough:
        yield Split(module, forms)


def _frozen_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if modules.is_frozen(child):
            yield prefix + name, child
        else:
            yield from _frozen_parts(child, f"{prefix}{name}.")


def _worthwhile(module: nn.Module, parts: Sequence[nn.Module]) -> bool:
    def arithmetic(whole: nn.Module) -> int:
        layers = (layer for layer in whole.modules() if not isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))

    return sum(map(arithmetic, parts)) > LEAST_FROZEN_SHARE * arithmetic(module)


def _reusable(module: nn.Module, names: list[str], inputs: Any) -> dict[str, TreeSpec]:
    """Map each named part whose output for a row depends only on that row to its output structure. Alters `module`."""
    loose, buffers = (
        modules.unregistered_state(module),
        {name: buffer.clone() for name, buffer in module.named_buffers()},
    )
    first = _observed(module, names, inputs)
    modules.perturb_weights(module, 0)
    again = _observed(module, names, inputs)
    if modules.first_difference(loose, modules.unregistered_state(module)):
        return {}
    changed = [name for name, buffer in module.named_buffers() if not torch.equal(buffer, buffers[name])]
    half = len(leaves(inputs)[0]) // 2
    # A batch statistic, such as the maximum, may be equal in both halves, so rows are also tried beside rescaled ones.
    odd = mapped(lambda x: torch.cat([x[:half], 3 * x[half:] + 1]) if x.is_floating_point() else x, inputs)
    with tensors.evaluating(module), tensors.indices_checked(leaves(inputs)[0].device):
        batches = [(slice(half), odd), *((own, cut(inputs, own)) for own in (slice(half), slice(half, None)))]
        trials = [(rows, _observed(module, names, batch)) for rows, batch in batches]

    def holds(name: str, outputs: list[Tensor]) -> bool:
        if any(name not in seen for seen in (again, *(seen for _, seen in trials))):
            return False
        if any(path.startswith(f"{name}.") for path in changed) or not all(map(torch.equal, outputs, again[name][0])):
            return False
        pairs = ((own[rows], other) for rows, seen in trials for own, other in zip(outputs, seen[name][0], strict=True))
        return all(tensors.close(own, other[: len(own)]) for own, other in pairs)

    return {name: form for name, (outputs, form) in first.items() if holds(name, outputs)}


def _agrees(split: Split, module: nn.Module, inputs: Any) -> bool:
    modules.perturb_weights(module, 0)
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
        if not tensors.close(*outputs):
            return False
    return True
