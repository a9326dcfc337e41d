"""What the gradient learners share: settings, schedules, output noise and the facts that the analysis reads."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.arguments import check_counts, check_sizes
from mitrain.data.learner import Paired, Trained
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.batches import Batched, Order, Rngs, as_vector, chunks_of
from mitrain.notices import Notice
from mitrain.rows import row_count


class PathSummary(NamedTuple):
    """What a run records as `path`: means over its followed pairs, in nats. With no `pairs` it was not followed.

    Attributes:
        incoherence: The KL divergence of the path from one with the example's gradient replaced by the others' mean.
        gradient_norm: The KL divergence of the path from one with the example's gradient replaced by zero.
        test: Σ_t ‖δ_t‖² E(u − π_t)²/(2s_t²), π_t being the posterior of the pair's bit u before step t. That form
            gains nothing from Poisson sampling, so there this is `exact`.
        exact: Σ_t kl(π_(t+1) ‖ π_t). As π is a martingale this has the mean of ln 2 − h(π_T), and far less noise.
        separable: 1 if each example's clipped gradient was found not to depend on the rest of its batch.
    """

    pairs: float = 0.0
    incoherence: float = 0.0
    gradient_norm: float = 0.0
    test: float = 0.0
    exact: float = 0.0
    separable: float = 0.0


def path_records(summary: PathSummary, obstacle: Notice | None = None) -> dict[str, ArrayLike]:
    return {"path": np.array(summary), "path_obstacle": obstacle.stored() if obstacle else ""}


# A number, one number per step, or a function of the step from 0.
Schedule = float | ArrayLike | Callable[[int], float]

# Each noisy run keeps this many gradient entries, and the squared norm of the others.
MOST_KEPT_ENTRIES = 8192


@dataclass(frozen=True)
class Plan:
    """The steps of a run on n rows.

    Attributes:
        stops: Maps the steps after which the model is scored to their labels.
        poisson: Whether batches vary in size. Their summed gradient is divided by `batch_size` all the same.
        ghosts: For the path bounds, a held-out sample for each run, whose row i could have replaced training row i.
    """

    n: int
    batch_size: int
    step_sizes: Floats
    noise_stds: Floats
    stops: dict[int, int | None]
    poisson: bool = False
    ghosts: Sequence[Any] = ()

    def kept_entries(self, dimension: int) -> int:
        return min(dimension, MOST_KEPT_ENTRIES // len(self.step_sizes))

    def kept(self, gradients: Floats) -> Floats:
        """Return the first entries along the last axis, and then the squared norm of the others."""
        first, rest = np.split(gradients, [self.kept_entries(gradients.shape[-1])], axis=-1)
        return np.concatenate([first, np.vecdot(rest, rest)[..., None]], axis=-1)


class Seeds(NamedTuple):
    """One stream for each use, so that changing the noise level leaves the initialization and the batches alone."""

    init: int
    order: int
    dropout: int
    step_noise: int
    output_noise: int


class Snapshot(NamedTuple):
    """One run after some step. `build(weights)` returns the model, which the next call of `build` may overwrite."""

    run: int
    step: int
    weights: NDArray[Any]
    build: Callable[[NDArray[Any]], Trained]
    records: dict[str, ArrayLike]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Descent(Batched):
    """The settings of every gradient learner. docs/learners.md and docs/path-bounds.md explain them."""

    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    order: Order = "shuffle"
    lr: Schedule | None = None
    weight_decay: float = 0.0
    clip: float | None = None
    radius: float | None = None
    output_noise: float = 0.0
    checkpoints: Sequence[int] = ()
    followed_pairs: int = 128

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise InputError(f"steps is {self.steps} and epochs is {self.epochs}. Give exactly one of them.")
        check_counts(steps=self.steps, epochs=self.epochs, batch_size=self.batch_size)
        check_counts(followed_pairs=self.followed_pairs)
        check_sizes(clip=self.clip, radius=self.radius)
        check_sizes(zero=True, weight_decay=self.weight_decay, output_noise=self.output_noise)
        if self.order not in get_args(Order):
            raise InputError(f"order is {self.order!r}, but it must be one of {', '.join(get_args(Order))}.")
        last = self.steps or self.epochs or 0
        if np.ndim(self.checkpoints) != 1 or not all(stop in range(1, last + 1) for stop in self.checkpoints):
            raise InputError(f"checkpoints is {self.checkpoints!r}, but it must list whole numbers from 1 to {last}.")
        object.__setattr__(self, "checkpoints", tuple(sorted({int(stop) for stop in self.checkpoints})))
        if self.steps is not None:
            self._plan(1)

    def fit_many(self, samples: Sequence[Any], rngs: Rngs, /) -> Iterator[tuple[int, float | None, Trained]]:
        for position, label, _, trained in self._outputs(samples, rngs, [self.output_noise]):
            yield position, label, trained

    def facts(self, n: int) -> dict[str, Any]:
        """What the bounds on noisy training need to know of a run on n rows."""
        plan = self._plan(n)
        facts: dict[str, Any] = {"max_norm": self.radius and float(self.radius), "by_epochs": self.epochs is not None}
        if plan.noise_stds.any():
            facts["noisy_steps"] = {
                "dimension": self._dimension(),
                "clip": self.clip and float(self.clip),
                "plain": self._plain_steps(),
                "order": self.order,
                "batch_size": plan.batch_size,
                "by_epochs": self.epochs is not None,
                "step_sizes": _compact(plan.step_sizes),
                "noise_stds": _compact(plan.noise_stds),
            }
        return facts

    def _outputs(
        self, samples: Sequence[Any], rngs: Rngs, levels: Sequence[float]
    ) -> Iterator[tuple[int, int | None, int, Trained]]:
        """Yield `(position, checkpoint, level index, model)` for every run, checkpoint and output noise level."""
        seeds = [Seeds(*rng.integers(2**63, size=len(Seeds._fields)).tolist()) for rng in rngs]
        ghosts = dict(samples.ghosts) if isinstance(samples, Paired) else {}
        if ghosts and not (self._plan(row_count(samples[0])).noise_stds.any() and self._plain_steps()):
            ghosts = {}
        # Runs with ghosts are slower, so are chunked apart.
        kinds = [(position not in ghosts, row_count(sample)) for position, sample in enumerate(samples)]
        for chunk in chunks_of(kinds, self.runs_per_batch(samples[0])):
            plan = replace(self._plan(row_count(samples[chunk[0]])), ghosts=[ghosts[i]() for i in chunk if i in ghosts])
            # Every run of a design needs the same records.
            unfollowed = path_records(PathSummary()) if isinstance(samples, Paired) and plan.noise_stds.any() else {}
            snapshots = self._train([samples[i] for i in chunk], [seeds[i] for i in chunk], plan)
            for run, step, weights, build, records in snapshots:
                if any(levels):
                    noise = np.random.default_rng([seeds[chunk[run]].output_noise, step]).standard_normal(len(weights))
                for index, level in enumerate(levels):
                    trained = build((weights + level * noise).astype(weights.dtype) if level else weights)
                    stated: dict[str, Any] = {"before_noise": weights, "noise_std": level} if level else {}
                    yield chunk[run], plan.stops[step], index, replace(trained, records=unfollowed | records, **stated)

    def _plan(self, n: int) -> Plan:
        size = int(self.batch_size or n)
        size = size if self.order == "replacement" else min(size, n)
        unit = 1 if self.epochs is None else math.ceil(n / size)
        last = int(self.steps or self.epochs or 0)
        step_sizes = schedule_of("lr", self._lr(), last * unit)
        stops: dict[int, int | None] = {stop * unit: stop for stop in self.checkpoints}
        stops[last * unit] = last if stops else None
        # Each learner has a `step_noise`, or else a `temperature`, which gives the deviation √(2η·temperature).
        name = "step_noise" if "step_noise" in vars(self) else "temperature"
        noise = schedule_of(name, vars(self)[name], last * unit)
        stds = noise if name == "step_noise" else np.sqrt(2 * step_sizes * noise)
        return Plan(n, size, step_sizes, stds, stops, self.order == "poisson" and size < n)

    def _lr(self) -> Schedule:
        if self.lr is None:
            raise InputError(f"{type(self).__name__} needs a step size. Pass lr, such as lr=0.1.")
        return self.lr

    def _plain_steps(self) -> bool:
        return True

    @abstractmethod
    def _dimension(self) -> int: ...

    @abstractmethod
    def _train(self, samples: Sequence[Any], seeds: Sequence[Seeds], plan: Plan) -> Iterator[Snapshot]: ...


def passed_on(name: str, default: Any = None) -> Any:
    """Return a property that reads an attribute of the wrapped `learner`."""
    return property(lambda self: getattr(self.learner, name, default))


@dataclass(frozen=True, repr=False)
class NoiseLevels:
    """One learner at several levels of output noise. Each run is trained once; level k is its checkpoint k."""

    learner: Descent
    levels: tuple[float, ...]

    loss = passed_on("loss")
    facts = passed_on("facts")
    one_process = passed_on("one_process")
    takes_datasets = passed_on("takes_datasets")
    runs_per_batch = passed_on("runs_per_batch")

    def __repr__(self) -> str:
        return repr(self.learner)

    def fit_many(self, samples: Sequence[Any], rngs: Rngs, /) -> Iterator[tuple[int, float | None, Trained]]:
        for position, _, index, trained in self.learner._outputs(samples, rngs, self.levels):
            yield position, index, trained


def schedule_of(name: str, schedule: Schedule, steps: int) -> Floats:
    values = as_vector(name, [schedule(step) for step in range(steps)] if callable(schedule) else schedule)
    if len(values) not in (1, steps):
        raise InputError(f"{name} has {len(values)} values for {steps} steps. Give one, one per step, or a function.")
    if values.min() < 0:
        raise InputError(f"{name} is {values.min()} at step {values.argmin()}, but it cannot be negative.")
    return np.broadcast_to(values, steps)


def _compact(values: Floats) -> float | list[float]:
    return float(values[0]) if np.ptp(values) == 0 else list(values.tolist())
