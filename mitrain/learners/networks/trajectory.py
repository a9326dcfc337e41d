"""The gradients of single examples and of their ghosts, for following a stack of networks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mitrain.learners.descent import Plan, Seeds
from mitrain.learners.networks.dense import Dense
from mitrain.learners.networks.engines import Separate, Vmapped
from mitrain.learners.networks.loading import Batch
from mitrain.learners.networks.route import BatchLoader
from mitrain.learners.networks.settings import Settings
from mitrain.learners.trajectory import NOT_A_MEAN, PathTracker, Products, Rows, UntrackableError
from mitrain.nn.modules import copy_of
from mitrain.notices import Notice

Engine = Dense | Vmapped | Separate
# The memory budget allows for the activations of one batch. Fewer rows than this would be slow.
_FEWEST_ROWS = 32


class TorchPathTracker(PathTracker):
    # A GPU rounds single-precision convolutions to about a thousandth.
    tolerance = 2e-3

    def __init__(self, learner: Settings, plan: Plan, seeds: Sequence[Seeds], feed: BatchLoader, stack: Engine) -> None:
        route = feed.route
        self.stack, self.goal, self.mass = stack, route.goal, set[float]()
        self.sizes = [weight[0].numel() for weight in stack.weights]
        factored = sum(sum(weight.shape[1:]) for weight in stack.weights)
        super().__init__(plan, seeds, learner.followed_pairs, factored if isinstance(stack, Dense) else sum(self.sizes))
        if isinstance(stack, Vmapped):
            self.rows_at_once = min(self.rows_at_once, max(plan.batch_size, _FEWEST_ROWS))
        if route.leak:
            self.obstacle = Notice("unnoised_state", leak=route.leak)
        elif (mass := route.goal.mass) and feed.table is not None and len(set(mass(feed.table[1]).tolist())) > 1:
            # A rare class of great weight may be in none of the followed rows.
            self.obstacle = NOT_A_MEAN
        elif route.dropout or learner.transform is not None or getattr(plan.ghosts[0], "augments", False):
            # Clipping takes each example alone, unless the batch was mixed, padded or weighted as a whole before that.
            whole = (learner.transform, learner.collate, route.goal.mass)
            self.obstacle = Notice("random_gradients")
            self.separable = learner.clip is not None and all(part is None for part in whole)
        else:
            self.feeds = feed, BatchLoader(route, plan.ghosts, [seed.order for seed in seeds])
            if isinstance(stack, Separate):
                # A module may remember what it sees, and the trained one must never see a held-out row.
                self.twin = Separate(copy_of(stack.module), route.goal, None)

    def products(self, rows: Rows, mean: Tensor, noise: Tensor) -> Products:
        stack, along = self.stack, [torch.split(vector, self.sizes, dim=1) for vector in (mean, noise)]
        if isinstance(stack, Dense):
            return _summed(self._of_layers(stack, rows, *along))
        if isinstance(stack, Separate):
            for copy, weight in zip(self.twin.weights, stack.weights, strict=True):
                copy.copy_(weight)
            own, ghost = (self._one_by_one(feed, rows) for feed in self.feeds)
            return _summed([Products.of(own, ghost, mean, noise, torch.linalg.vecdot)])
        batches = [self._batch(feed, rows) for feed in self.feeds]
        each = ([part.reshape(*rows.shape, -1) for part in stack.each(*batch)] for batch in batches)
        parts = zip(*each, *along, strict=True)
        found = _summed([Products.of(own, ghost, m, e, torch.linalg.vecdot) for own, ghost, m, e in parts])
        if self.goal.clip is None:
            return found
        return found.clipped(self.goal.clip, scale=1 / min(self.mass, default=1.0))

    def _batch(self, feed: BatchLoader, rows: Rows) -> Batch:
        """Return the batch. Raise if examples differ in weight, since the loss is then no plain mean."""
        inputs, targets = feed(rows)
        if (mass := self.goal.mass) is not None:
            self.mass.update(mass(targets if isinstance(self.stack, Separate) else targets.flatten(0, 1)).tolist())
            if len(self.mass) > 1:
                raise UntrackableError(NOT_A_MEAN)
        return inputs, targets

    def _one_by_one(self, feed: BatchLoader, rows: Rows) -> Tensor:
        found = self.twin.leaves[0].new_zeros(rows.shape[1], sum(self.sizes))
        for flat, row in zip(found, rows.T, strict=True):
            with torch.enable_grad():
                gradients = self.twin.gradients(*self._batch(feed, row[None]))
            for part, gradient in zip(flat.split(self.sizes), gradients, strict=True):
                if gradient is not None:
                    part.copy_(gradient.to_dense().reshape(-1))
        return found[None]

    def _of_layers(self, stack: Dense, rows: Rows, mean: Sequence[Tensor], noise: Sequence[Tensor]) -> list[Products]:
        """Return each parameter's `Products` from the factors of its gradient: output gradient ⊗ layer input."""
        own, ghost = (zip(*stack.backpropagate(*feed(rows)), strict=True) for feed in self.feeds)
        found, along = [], iter(zip(mean, noise, strict=True))
        for (weight, bias), (signal, entering), (other_signal, other_entering) in zip(
            stack.layers, own, ghost, strict=True
        ):
            signals, inputs = _squares(signal, other_signal), _squares(entering, other_entering)
            m, e = (part.view(weight.shape) for part in next(along))
            linear = ((signal, m, entering), (signal, e, entering), (other_signal, e, other_entering))
            squares = (a * b for a, b in zip(signals, inputs, strict=True))
            found.append(Products(*squares, *((left * (matrix @ right)).sum(1) for left, matrix, right in linear)))
            if bias is not None:
                found.append(Products.of(signal.mT, other_signal.mT, *next(along), torch.linalg.vecdot))
        return found


def _squares(own: Tensor, ghost: Tensor) -> list[Tensor]:
    return [torch.linalg.vecdot(a, b, dim=1) for a, b in ((own, own), (ghost, ghost), (own, ghost))]


def _summed(parts: Sequence[Products]) -> Products:
    """Sum the parameter tensors' `Products` into those of the whole gradient, as float64 numpy arrays."""
    stacked = torch.stack([product for part in parts for product in part]).numpy(force=True)
    return Products(*stacked.reshape(len(parts), -1, *stacked.shape[1:]).sum(axis=0, dtype=np.float64))
