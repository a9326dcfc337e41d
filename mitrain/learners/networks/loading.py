"""Turns rows in the user's containers into the batches that a module takes, and finds out what `collate` does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from mitrain.data.datasets import as_columns
from mitrain.errors import InputError
from mitrain.nn.tensors import RandomnessWatcher, as_tensor, leaves, mapped, moved
from mitrain.nn.tokens import own_labels
from mitrain.rows import View, as_array, as_items, blocks, copied, is_dataset, label_field, labelled, row_count, take

Batch = tuple[Any, Tensor]
_ON_DEVICE: WeakKeyDictionary[Any, dict[Any, Batch]] = WeakKeyDictionary()


def picked(batch: Any, index: Tensor) -> Any:
    """`cut`, but several times as fast. The rows are arranged like `index`."""
    return mapped(lambda part: part.index_select(0, index.flatten()).unflatten(0, index.shape), batch)


def joined(join: Callable[[Any], Tensor], batches: Sequence[Batch]) -> Batch:
    return cast(Batch, mapped(lambda *parts: join(parts), *batches))


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Turns rows into `(inputs, targets)`. The targets never reach the module.

    Attributes:
        integer_inputs: Whether an unnamed integer input stays integer, as for an embedding. Named fields always do.
        field: The name of the labels in the user's rows, if these have named fields.
        blank: Stands in for a row's label where `collate` expects one and prediction has none.
        relabels: Whether `collate` changes the labels, so that predictions do not match those in the data.
    """

    dtype: torch.dtype
    integer_inputs: bool
    criterion: str | None = None
    collate: Callable[[list[Any]], Any] | None = None
    field: str | None = None
    blank: Any = None
    relabels: bool = False

    def batch(self, rows: Any) -> Batch:
        rows = rows[:] if isinstance(rows, View) else rows
        return self._tensors(rows) if self.collate is None else self.of_items(as_items(rows))

    def of_items(self, items: Sequence[Any]) -> Batch:
        if self.collate is None:
            return self._tensors(as_columns(items))
        made = self.collate(copied([dict(item) if isinstance(item, Mapping) else item for item in items]))
        return self._tensors(tuple(made) if isinstance(made, list) else made)

    def inputs(self, rows: Any) -> Any:
        """Return the module's inputs for rows that may lack their labels."""
        if self.collate is None:
            named = isinstance(rows, Mapping) and self.field in rows
            return self._inputs(labelled(rows)[0] if named else rows)
        items = as_items(rows)
        if self.blank is not None:
            items = [(item, self.blank) if self.field is None else {self.field: self.blank, **item} for item in items]
        return self.of_items(items)[0]

    def whole_table(self, view: View, device: torch.device, room: float) -> Batch | None:
        """Return the view's table on the device, where it stays for the audit, or None if it exceeds `room` bytes."""
        kept = _ON_DEVICE.setdefault(view.table, {})
        if (key := self._key(device)) not in kept:
            row = sum(leaf.nbytes for leaf in leaves(self.batch(view[:1])))
            if row * row_count(view.data) <= room:
                kept[key] = mapped(Tensor.contiguous, moved(self.batch(view.data), device))
        return kept.get(key)

    def input_blocks(self, rows: Any, size: int, device: torch.device) -> Iterator[Any]:
        """Yield copies of the inputs on the device, `size` rows at a time."""
        table = _ON_DEVICE.get(rows.table, {}).get(self._key(device)) if isinstance(rows, View) else None
        if table is None:
            return (moved(copied(self.inputs(block)), device) for block in blocks(rows, size))
        return (picked(table[0], part) for part in torch.split(torch.tensor(rows.rows, device=device), size))

    def _key(self, device: torch.device) -> Any:
        return self.dtype, self.integer_inputs, self.criterion, torch.empty(0, device=device).device

    def _tensors(self, rows: Any) -> Batch:
        pair = labelled(rows)
        if self.criterion == "next_token" and not isinstance(pair, tuple):
            inputs = self._inputs(pair)
            return inputs, own_labels(inputs)
        name = "The data" if self.collate is None else "A collated batch"
        if isinstance(pair, Mapping):
            raise InputError(
                f"{name} has the fields {', '.join(map(str, pair))}, but a torch learner needs inputs and a field "
                "named 'labels'. For a language model, pass criterion='next_token'."
            )
        if not isinstance(pair, tuple) or len(pair) != 2:
            what = f"has {len(pair)} parts" if isinstance(pair, tuple) else f"is one {type(pair).__name__}"
            raise InputError(
                f"{name} {what}, but a torch learner takes (inputs, targets). Several inputs go in one dict. For an "
                "autoencoder: (X, X)."
            )
        targets = _numbers(pair[1], "The block of targets")
        if self.criterion in ("cross_entropy", "next_token"):
            if targets.is_floating_point() and not torch.equal(targets, targets.round()):
                raise InputError(f"criterion is '{self.criterion}', but some targets are not whole numbers of classes.")
            return self._inputs(pair[0]), targets.long()
        whole = self.criterion is None and not targets.is_floating_point()
        return self._inputs(pair[0]), targets.to(torch.int64 if whole else self.dtype)

    def _inputs(self, inputs: Any) -> Any:
        if self.collate is not None and not isinstance(inputs, Tensor):
            return mapped(self._field, inputs)
        if isinstance(inputs, list) and inputs and isinstance(inputs[0], Mapping):
            inputs = as_columns(inputs)
        if isinstance(inputs, Mapping):
            return {name: self._field(_numbers(column, f"The field {name!r}")) for name, column in inputs.items()}
        if isinstance(inputs, list) and inputs and isinstance(inputs[0], tuple) and np.ndim(inputs[0][0]):
            return mapped(self._field, default_collate(inputs))
        tensor = _numbers(inputs, "The block of inputs")
        return tensor.to(torch.int64 if self.integer_inputs and not tensor.is_floating_point() else self.dtype)

    def _field(self, leaf: Any) -> Any:
        return leaf.to(self.dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def label_of(item: Any) -> dict[str, Any]:
    """Return a `Reader`'s `field` and `blank` for rows like `item`. A label list is cut to one, as collate pads it."""
    field = label_field(item) if isinstance(item, Mapping) else None
    label = item[field] if field else item[1] if isinstance(item, tuple | list) and len(item) == 2 else None
    return {"field": field, "blank": label[:1] if isinstance(label, list) else label}


def _numbers(part: Any, name: str) -> Tensor:
    sequences = isinstance(part, list) and all(isinstance(row, list) or getattr(row, "ndim", 0) for row in part)
    if sequences and len(lengths := set(map(len, part))) > 1:
        raise InputError(
            f"{name} holds sequences of {min(lengths)} to {max(lengths)} entries. Pad them to one length, or pass "
            "collate=, a function that makes a batch from a list of rows as for a DataLoader."
        )
    return (torch.stack(part) if sequences and part and isinstance(part[0], Tensor) else as_tensor(part, name)).detach()


def item_of(sample: Any, row: int) -> Any:
    return sample[row] if is_dataset(sample) else as_items(take(sample, np.array([row])))[0]


def collation_of(reader: Reader, blocks: Iterable[list[Any]]) -> tuple[bool, bool, bool]:
    """Return whether `collate` keeps rows in order (packing sorts them), draws at random, and changes the labels."""
    in_order, random, relabels = True, False, False
    for items in blocks:
        draws = RandomnessWatcher()
        first, again, backwards = (_tensors(reader, rows) for rows in (items, items, items[::-1]))
        random |= draws.made or not all(map(_equal, first, again))
        # A 1-D input may hold positions, such as an EmbeddingBag's offsets, which do not move with their rows.
        pairs = [(a, b) for a, b in zip(first, backwards, strict=False) if a.ndim > 1 and len(a) == len(items)]
        pairs.append((first[-1], backwards[-1]))
        in_order &= first[-1].shape[:1] == (len(items),) and not any(_rearranged(a.flip(0), b) for a, b in pairs)
        relabels |= _relabelled(items, first[-1], in_order)
    return in_order, random, relabels and not random


def _tensors(reader: Reader, items: list[Any]) -> list[Tensor]:
    """Return the tensors of the collated batch, dense and real, with the targets last."""
    found = (leaf.to_dense() for leaf in leaves(reader.of_items(items)) if isinstance(leaf, Tensor))
    return [leaf.real if leaf.is_complex() else leaf for leaf in found]


def _equal(first: Tensor, second: Tensor) -> bool:
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and torch.allclose(first, second, atol=1e-5, equal_nan=True)


def _rearranged(first: Tensor, second: Tensor) -> bool:
    return not _equal(first, second) and _equal(first.sort(0).values, second.sort(0).values)


def _relabelled(items: list[Any], targets: Tensor, in_order: bool) -> bool:
    own = [as_array(label_of(item)["blank"]) for item in items]
    if targets.numel() != len(items) or any(label.size != 1 or label.dtype.kind not in "biuf" for label in own):
        return False
    given = torch.tensor(np.array([label.item() for label in own], dtype=float))
    given = given.to(targets) if targets.is_floating_point() else given
    made = targets.flatten().to(given)
    return not (_equal(given, made) or (not in_order and _rearranged(given, made)))
