"""How a learner's runs are trained, and the batches that they get in each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mitrain.errors import InputError
from mitrain.learners.networks.criteria import TrainingLoss, check_targets
from mitrain.learners.networks.loading import Batch, Reader, joined, picked
from mitrain.nn.backbone import Split
from mitrain.nn.modules import Factory
from mitrain.nn.tensors import cut, has_rows_first, leaves, mapped, moved
from mitrain.randomness import own_globals, seed_globals
from mitrain.rows import View, as_items, is_dataset, row_count

# Larger blocks score no faster.
MOST_SCORED_ROWS = 2048


@dataclass(kw_only=True)
class Route:
    """How to train one learner on samples of one shape.

    Attributes:
        runs: How many are trained together.
        make: Builds what is trained, with parts of its own: the user's module, or with a `split` its head.
        room: The bytes that a table, or the features of its rows, may take on the device.
        itemwise: Whether each batch is put together from single items.
        holds_features: Whether the features of a run's whole sample are looked up before its first step.
        other_draws: Whether a step draws from numpy's or Python's global generator.
        closure: Whether the optimizer's step cannot do without a closure.
        leak: Names any state besides the trained weights that predictions may use and that differs between runs.
        channels_last: Whether a separate run's convolutions take that layout, which a CPU runs faster.
    """

    engine: Literal["dense", "vmap", "separate"] = "separate"
    runs: int = 1
    make: Factory
    device: torch.device
    transform: Callable[[Any, torch.Generator], Any] | None
    reader: Reader
    room: float
    itemwise: bool
    goal: TrainingLoss
    classifies: bool
    split: Split | None = None
    holds_features: bool = False
    output_shape: torch.Size | None = None
    eval_batch_size: int = MOST_SCORED_ROWS
    dropout: bool = False
    other_draws: bool = False
    closure: bool = False
    leak: str | None = None
    channels_last: bool = False
    warnings: tuple[str, ...] = ()

    def features(self, inputs: Any) -> Any:
        return inputs if self.split is None else self.split.features(inputs)

    def augmented(self, inputs: Any, rows: int, generator: torch.Generator) -> Any:
        if self.transform is None:
            return inputs
        made = self.transform(inputs, generator)
        alike = has_rows_first(made, rows) and isinstance(made, Tensor) == isinstance(inputs, Tensor)
        if has_rows_first(inputs, rows) and not alike:
            shapes = ", ".join(str(tuple(getattr(leaf, "shape", ()))) for leaf in leaves(made))
            raise InputError(
                f"transform returned a {type(made).__name__} of shape {shapes} for {rows} rows. It must return the "
                "batch's inputs, in their own form and with a row for each row."
            )
        return mapped(lambda leaf: leaf, made)  # Lists and other mappings become tuples and dicts.

    def check(self, targets: Tensor) -> None:
        if self.reader.criterion is not None and self.output_shape is not None:
            check_targets(self.reader.criterion, self.output_shape, targets)


class BatchLoader:
    """Supplies training batches shaped (runs, rows, ...). The `separate` engine gets one run's batch, of any type."""

    def __init__(self, route: Route, samples: Sequence[Any], seeds: Sequence[int]) -> None:
        self.route, device = route, route.device
        self.ready = not route.itemwise and route.transform is None and (route.split is None or route.holds_features)
        self.rngs = [] if self.ready else [np.random.default_rng([seed, 1]) for seed in seeds]
        self.generators = [torch.Generator(device).manual_seed(int(rng.integers(2**63))) for rng in self.rngs]
        self.items, self.table = None, None
        if route.itemwise:
            self.items = [sample if is_dataset(sample) else as_items(sample) for sample in samples]
            return
        self.starts = np.arange(len(samples))[:, None] * row_count(samples[0])
        self.places, whole = np.arange(len(samples) * row_count(samples[0])), None
        if all(isinstance(sample, View) and sample.table is samples[0].table for sample in samples):
            self.places = np.concatenate([view.rows for view in samples])
            whole = None if route.holds_features else route.reader.whole_table(samples[0], device, route.room)
            if whole is None:
                rows, self.places = np.unique(self.places, return_inverse=True)
                samples = [replace(samples[0], rows=rows)]
        inputs, targets = whole or moved(joined(torch.cat, [route.reader.batch(each) for each in samples]), device)
        route.check(targets)
        self.table = mapped(Tensor.contiguous, (route.features(inputs) if route.holds_features else inputs, targets))

    def __call__(self, rows: NDArray[np.int64]) -> Batch:
        """`rows` are positions in each run's own sample, shaped (runs, batch)."""
        route, device = self.route, self.route.device
        if self.table is not None:
            stacked: Batch = picked(self.table, torch.as_tensor(self.places.take(rows + self.starts), device=device))
            if self.ready:
                return cut(stacked, 0) if route.engine == "separate" else stacked
        batches = []
        with own_globals():
            for run, rng in enumerate(self.rngs):
                # Datasets and torchvision's transforms draw from the global generators.
                seed_globals(int(rng.integers(2**32)))
                if self.items is None:
                    inputs, targets = cut(stacked, run)
                else:
                    items = [self.items[run][row] for row in rows[run].tolist()]
                    inputs, targets = moved(route.reader.of_items(items), device)
                    route.check(targets)
                batches.append((route.features(route.augmented(inputs, len(targets), self.generators[run])), targets))
        return batches[0] if route.engine == "separate" else joined(torch.stack, batches)
