"""Noisy gradient descent and Langevin dynamics for a gradient function in numpy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mitrain.arguments import check_functions
from mitrain.data.learner import Trained
from mitrain.estimate import Floats
from mitrain.learners.batches import Gradient, Parts, as_vector, batch_rows, normals, size_of, stacked, within
from mitrain.learners.descent import Descent, Plan, Schedule, Seeds, Snapshot
from mitrain.learners.trajectory import PathTracker, Products, Rows, UntrackableError
from mitrain.notices import Notice
from mitrain.rows import row_count

BYTES_AT_ONCE = 2**26
# A function that returns only a mean is called once for each followed row, so that many times fewer pairs are followed.
SINGLE_CALL_COST = 16


@dataclass(frozen=True, repr=False, eq=False)
class _NumpyDescent(Descent):
    gradient: Callable[[Floats, Any], ArrayLike]
    init: ArrayLike | Callable[[np.random.Generator], ArrayLike]
    _: KW_ONLY
    predict: Callable[[Floats, Any], Any] | None = None
    vectorized: bool = False

    def __post_init__(self) -> None:
        check_functions(gradient=self.gradient, predict=self.predict)
        self._dimension()
        super().__post_init__()

    def runs_per_batch(self, sample: Any, /) -> int:
        plan, dimension = self._plan(row_count(sample)), self._dimension()
        numbers = size_of(sample) + (plan.batch_size + 4) * dimension
        numbers += len(plan.step_sizes) * (plan.kept_entries(dimension) + 1)
        return int(np.clip(BYTES_AT_ONCE // (8 * numbers), 1, 1024 if self.vectorized else 64))

    def _dimension(self) -> int:
        return len(self._start(0))

    def _start(self, seed: int) -> Floats:
        return as_vector("init", self.init(np.random.default_rng(seed)) if callable(self.init) else self.init)

    def _train(self, samples: Sequence[Any], seeds: Sequence[Seeds], plan: Plan) -> Iterator[Snapshot]:
        parts, runs = stacked(samples), np.arange(len(samples))[:, None]
        weights = np.stack([self._start(seed.init) for seed in seeds])
        orders = batch_rows([np.random.default_rng(seed.order) for seed in seeds], plan.n, plan.batch_size, self.order)
        noise = normals([np.random.default_rng(seed.step_noise) for seed in seeds], weights.shape[1:])
        noisy, trace = plan.noise_stds.any(), []
        gradient = Gradient(self.gradient, samples[0], self.vectorized, self.clip)
        follower = _Follower(gradient, weights, parts, plan, seeds, self.followed_pairs) if plan.ghosts else None
        for step, (lr, std, rows) in enumerate(zip(plan.step_sizes, plan.noise_stds, orders, strict=False)):
            if plan.poisson:
                gradients = gradient.total(weights, parts, rows) / plan.batch_size
            else:
                gradients = gradient.mean(weights, [part[runs, rows] for part in parts])
            before, weights = weights, weights - lr * (gradients + self.weight_decay * weights)
            if noisy:
                draws = next(noise)
                if follower is not None:
                    follower.weights = before
                    follower.step(step, rows, gradients, draws)
                weights += std * draws
                trace.append(plan.kept(gradients))
            if self.radius is not None:
                weights = within(weights, self.radius)
            if step + 1 in plan.stops:
                traces = np.stack(trace, axis=1) if noisy else ()
                for run, final in enumerate(weights):
                    records: dict[str, ArrayLike] = {"gradients": traces[run]} if noisy else {}
                    records |= {} if follower is None else follower.records(run)
                    yield Snapshot(run, step + 1, final.copy(), self._trained, records)

    def _trained(self, weights: Floats) -> Trained:
        return Trained(weights, predict=self.predict and partial(self.predict, weights))


class _Follower(PathTracker):
    # The function may work in single precision inside.
    tolerance = 1e-4

    def __init__(
        self, gradient: Gradient, weights: Floats, parts: Parts, plan: Plan, seeds: Sequence[Seeds], pairs: int
    ) -> None:
        self.gradient, self.weights, self.parts, self.ghosts = gradient, weights, parts, stacked(plan.ghosts)
        self.singly = False
        with suppress(Exception):  # `step` meets the same error and records it.
            self.singly = self._each(np.zeros((len(weights), 1), dtype=np.int64)).shape[1] == 1
        slow = self.singly and not gradient.vectorized
        super().__init__(plan, seeds, math.ceil(pairs / SINGLE_CALL_COST) if slow else pairs, weights.shape[1])

    def products(self, rows: Rows, mean: Floats, noise: Floats) -> Products:
        if self.singly and self.gradient.clip is not None and (self.plan.poisson or self.plan.batch_size > 1):
            raise UntrackableError(Notice("gradient_is_mean"))
        ghost, own = np.split(self._each(rows), 2, axis=1)
        return Products.of(own, ghost, mean, noise)

    def _each(self, rows: Rows) -> Floats:
        """Return the ghosts' gradients, then the rows'. One batch exposes any dependence on order or neighbours."""
        runs = np.arange(len(rows))[:, None]
        pairs = zip(self.ghosts, self.parts, strict=True)
        batch = [np.concatenate([ghost[runs, rows], own[runs, rows]], axis=1) for ghost, own in pairs]
        if not self.singly:
            return self.gradient.each(self.weights, batch)
        count = batch[0].shape[1]
        alone = [part.reshape(-1, 1, *part.shape[2:]) for part in batch]
        return self.gradient.each(self.weights.repeat(count, axis=0), alone).reshape(len(rows), count, -1)


@dataclass(frozen=True, repr=False, eq=False)
class NoisyGD(_NumpyDescent):
    """W ← W − lr × mean gradient + N(0, step_noise² I).

    Attributes:
        gradient: `gradient(w, batch)` returns a gradient for each row, or their mean; `clip` limits each vector that
            it returns. The batch has the data's form, as numpy arrays.
        init: The first weights, or a function `init(rng)`. It must not depend on the data.
        step_noise: The deviation of the noise added in each step; a schedule.
        predict: `predict(w, X)`, which named losses need.
        vectorized: Whether `gradient` takes many runs at once, along a first axis of `w` and of the batch.

    The other settings are `steps` or `epochs`, `lr`, `batch_size`, `order`, `weight_decay`, `clip`, `radius`,
    `output_noise` and `checkpoints`: see docs/learners.md.
    """

    _: KW_ONLY
    step_noise: Schedule = 0.0


@dataclass(frozen=True, repr=False, eq=False)
class SGLD(_NumpyDescent):
    """W ← W − lr × mean gradient + N(0, 2 lr × temperature × I) (Welling and Teh 2011).

    `temperature` is 1/β and may be a schedule; 1/n gives the Bayesian posterior of a log loss. The other settings
    are those of `NoisyGD`.
    """

    _: KW_ONLY
    temperature: Schedule
