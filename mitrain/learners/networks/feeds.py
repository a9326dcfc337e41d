"""Each step's batch for a stack of runs: picked, collated, augmented, and cut down to a frozen backbone's features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mitrain.errors import InputError
from mitrain.learners.networks.choices import Route
from mitrain.learners.networks.reading import Batch, cut, has_rows_first
from mitrain.tasks.randomness import own_globals, seed_globals
from mitrain.tasks.rows import as_items, is_dataset
from mitrain.tasks.tensors import leaves, mapped, moved

Transform = Callable[[Any, torch.Generator], Any]


class Feed:
    """Batches are shaped (runs, rows, ...), but for a separate run, whose batch may be any object."""

    def __init__(
        self,
        route: Route,
        transform: Transform | None,
        samples: Sequence[Any],
        seeds: Sequence[int],
        device: torch.device,
    ) -> None:
        self.route, self.transform, self.device = route, transform, device
        self.ready = not route.itemwise and transform is None and (route.split is None or route.holds_features)
        self.rngs = [] if self.ready else [np.random.default_rng([seed, 1]) for seed in seeds]
        self.generators = [torch.Generator(device).manual_seed(int(rng.integers(2**63))) for rng in self.rngs]
        self.items, self.table = None, None
        if route.itemwise:
            self.items = [sample if is_dataset(sample) else as_items(sample) for sample in samples]
            return
        inputs, targets = moved(mapped(lambda *parts: torch.cat(parts), *map(route.reader.batch, samples)), device)
        route.check(targets)
        self.table = mapped(Tensor.contiguous, (route.features(inputs) if route.holds_features else inputs, targets))
        self.offsets = len(targets) // len(samples) * np.arange(len(samples))[:, None]

    def __call__(self, rows: NDArray[np.int64]) -> Batch:
        """`rows` are positions in each run's own sample, shaped (runs, batch)."""
        if self.table is not None:
            places = rows + self.offsets
            index = places if self.device.type == "cpu" else torch.from_numpy(places).to(self.device)
            picked: Batch = mapped(partial(_picked, index), self.table)
            if self.ready:
                return cut(picked, 0) if self.route.engine == "separate" else picked
        batches = []
        with own_globals():
            for run, rng in enumerate(self.rngs):
                # Datasets and torchvision's transforms draw from the global generators.
                seed_globals(int(rng.integers(2**32)))
                inputs, targets = cut(picked, run) if self.items is None else self._read(self.items[run], rows[run])
                if self.transform is not None:
                    inputs = augmented(self.transform, inputs, len(targets), self.generators[run])
                batches.append((self.route.features(inputs), targets))
        if self.route.engine == "separate":
            return batches[0]
        return mapped(lambda *parts: torch.stack(parts), *batches)  # type: ignore[no-any-return]

    def _read(self, items: Any, rows: NDArray[np.int64]) -> Batch:
        inputs, targets = self.route.reader.of_items([items[row] for row in rows.tolist()])
        self.route.check(targets)
        return moved(inputs, self.device), targets.to(self.device)


def _picked(index: NDArray[np.int64] | Tensor, part: Tensor) -> Tensor:
    if isinstance(index, Tensor) or part.dtype not in (torch.float32, torch.float64, torch.int64):
        return part[index]
    # Numpy gathers faster. The memory is torch's, which is always aligned alike, since rounding depends on that.
    picked = part.new_empty(*index.shape, *part.shape[1:])
    part.numpy().take(index, axis=0, out=picked.numpy(), mode="clip")
    return picked


def augmented(transform: Transform, inputs: Any, rows: int, generator: torch.Generator) -> Any:
    made = transform(inputs, generator)
    if has_rows_first(inputs, rows) and not (
        has_rows_first(made, rows) and isinstance(made, Tensor) == isinstance(inputs, Tensor)
    ):
        shapes = ", ".join(str(tuple(getattr(leaf, "shape", ()))) for leaf in leaves(made))
        raise InputError(
            f"transform returned a {type(made).__name__} of shape {shapes} for {rows} rows. It must return the batch's "
            "inputs, in their own form and with a row for each row."
        )
    return made if isinstance(made, Tensor) else mapped(lambda leaf: leaf, made)
