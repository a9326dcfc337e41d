"""The noisy gradients of a user's own training loop, and the replays which check that W depends on nothing else."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple, cast

import numpy as np

from mitrain.arguments import check_functions, check_sizes
from mitrain.data.learner import digest
from mitrain.data.replay import WATCHER, Replay, watching
from mitrain.data.sources import Examples
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.learners.batches import NO_ROW, within
from mitrain.learners.descent import Descent, PathSummary, Plan, Seeds, path_records
from mitrain.learners.trajectory import PathTracker, Products, Rows
from mitrain.notices import Notice
from mitrain.randomness import quietly
from mitrain.rows import as_array, copied, is_torch, row_count, take

# A run's gradients are kept for its replay: in memory up to this many bytes, and then in a temporary file.
_BYTES_IN_MEMORY = 2**28


class _Step(NamedTuple):
    rows: Rows
    noise_std: float
    weights_hash: int


class _Stop(BaseException):
    """Ends a replay from inside the user's loop, whatever exceptions that loop catches."""


class NoisyGradient:
    """The noisy gradients of your own loop. Return it as `Trained(w, path=noisy)` for the bounds on noisy training.

    Use the gradients in any way, such as with momentum or Adam, but use the sample for nothing else. An audit checks
    this by replaying each run's noisy gradients beside another sample.

    Args:
        gradient: `gradient(w, rows)` returns one gradient for each row, along a new first axis. `w` is an array or a
            tensor, or a list, tuple or dict of them.
        sample: The learner's sample, or a conversion of it row by row, such as to tensors.
        rng: The learner's generator, which seeds the noise.
        clip: The largest norm of one row's gradient.
        rate: For Poisson batches, the chance that a step takes each row. The batches are then drawn here, and their
            summed gradient is divided by rate × n.
    """

    def __init__(
        self,
        gradient: Callable[[Any, Any], Any],
        sample: Any,
        rng: np.random.Generator,
        clip: float | None = None,
        *,
        rate: float | None = None,
    ) -> None:
        check_functions(gradient=gradient)
        check_sizes(clip=clip, rate=rate)
        if not isinstance(rng, np.random.Generator) or (rate or 0) > 1:
            raise InputError("NoisyGradient needs the numpy Generator that the learner got, and a rate of at most 1.")
        self._gradient, self._sample, self._clip, self._rate = gradient, copied(sample), clip, rate
        self._all = np.arange(row_count(sample))
        self._seed = int(rng.integers(2**63))
        self._noise, self._batches = np.random.default_rng(self._seed).spawn(2)
        self._steps: list[_Step] = []
        self._dimension, self._tape = 0, cast("SpooledTemporaryFile[bytes] | None", None)
        # In a replay, this gives the mean gradient in place of the sample.
        self._answer: Callable[[Any, _Step, Floats], Floats] | None = None
        # Whether a replay must compute its gradients, which makes it cost a training; and how many did.
        self._needs_gradients, self._further_trainings = False, 0
        if watcher := WATCHER.get():
            self._tape = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
            weakref.finalize(self, self._tape.close)
            watcher(self)

    def __call__(self, w: Any, batch: Any = None, *, noise_std: float) -> Any:
        """Return the mean gradient over `sample[batch]`, plus N(0, noise_std² I), in the form of `w`.

        `batch` has row numbers, or is a slice or a mask. Leave it out for all rows, or with `rate`.
        """
        if batch is None:
            rows = self._drawn()
        elif self._rate is not None:
            raise InputError("With rate, NoisyGradient draws each batch itself. Leave out the batch, or the rate.")
        else:
            index = batch if isinstance(batch, slice) else as_array(batch).reshape(-1)
            rows = self._all[index] if isinstance(index, slice) or index.size else self._all[:0]
        return self._released(w, rows, noise_std, lambda: self._each(w, self._sample, rows).sum(axis=0))

    @classmethod
    def from_opacus(
        cls, model: Any, optimizer: Any, loader: Any, criterion: Callable[[Any, Any], Any], rng: np.random.Generator
    ) -> NoisyGradient:
        """Follow a loop that Opacus has wrapped. Call this on the results of `make_private`, and keep the loop as is.

        The loader yields `(inputs, targets)`, and the loop's loss is `criterion(model(inputs), targets)`. Opacus still
        computes and clips the gradients. The batches and the noise keep their law, but are now drawn from `rng`.
        """
        usual = type(optimizer).__name__ == "DPOptimizer" and optimizer.loss_reduction == "mean"
        if not usual or optimizer.secure_mode or not hasattr(loader, "sample_rate"):
            raise InputError(
                "from_opacus needs the optimizer and the loader from make_private with its defaults: Poisson "
                "sampling, flat clipping, a mean loss and no secure mode."
            )

        def gradient(w: Sequence[Any], rows: Any) -> Any:
            optimizer.zero_grad(set_to_none=True)
            inputs, targets = (part.to(w[0].device) for part in rows)
            criterion(model(inputs), targets).backward()
            found = optimizer.grad_samples
            optimizer.zero_grad(set_to_none=True)
            return found

        def after_noise(_: Any) -> None:
            if account is not None:
                account(optimizer)
            if optimizer.max_grad_norm != clip or not sampler.drawn:
                raise InputError("from_opacus needs a fixed max_grad_norm, and one step for each batch of the loader.")
            weights, rows, size = optimizer.params, sampler.drawn.popleft(), rate * len(noisy._all)
            # The bounds rest on this limit, which the sum meets already unless the loop adds rows of its own.
            total = within(_flat([weight.summed_grad for weight in weights]), clip * len(rows) + 1e-300)
            found = noisy._released(weights, rows, optimizer.noise_multiplier * clip / size, lambda: total)
            for weight, part in zip(weights, found, strict=True):
                weight.grad = part * (size / optimizer.expected_batch_size)

        sample = tuple(loader.collate_fn([loader.dataset[row] for row in range(len(loader.dataset))]))
        clip, rate, account = optimizer.max_grad_norm, loader.sample_rate, optimizer.step_hook
        noisy = cls(gradient, sample, rng, clip, rate=rate)
        noisy._needs_gradients = True
        # A DataLoader refuses a new sampler by assignment.
        vars(loader)["batch_sampler"] = sampler = _Sampler(noisy._drawn, len(loader))
        optimizer.attach_step_hook(after_noise)
        return noisy

    def __len__(self) -> int:
        """The number of steps so far."""
        return len(self._steps)

    def _drawn(self) -> Rows:
        return self._all if self._rate is None else self._all[self._batches.random(len(self._all)) < self._rate]

    def _each(self, w: Any, sample: Any, rows: Rows) -> Floats:
        """The rows' clipped gradients, shaped (rows, d). The user's function never sees an empty batch."""
        if not len(rows):
            return np.zeros((0, self._dimension))
        found = self._gradient(w, take(sample, rows))
        found = [found[name] for name in w] if isinstance(w, Mapping) else found
        parts = [as_array(part) for part in (found if isinstance(w, Mapping | list | tuple) else [found])]
        if any(part.shape[:1] != rows.shape for part in parts) or sum(p[0].size for p in parts) != self._dimension:
            raise InputError(
                f"gradient returned the shapes {[part.shape for part in parts]} for {len(rows)} rows and "
                f"{self._dimension} weights. Return one gradient for each row, along a new first axis."
            )
        each = np.concatenate([part.reshape(len(rows), -1) for part in parts], axis=1, dtype=float)
        return each if self._clip is None else within(each, self._clip)

    def _released(self, w: Any, rows: Rows, noise_std: Any, total: Callable[[], Floats]) -> Any:
        """Record one step and return its noisy gradient. `total()` sums the batch's clipped gradients."""
        if np.ndim(noise_std) or not 0 <= (std := float(noise_std)) < math.inf:
            raise InputError(f"noise_std is {noise_std!r}, but it must be one finite number of at least 0.")
        weights = _flat(w)
        if self._dimension not in (0, len(weights)):
            raise InputError(f"w has {len(weights)} numbers, but in earlier steps it had {self._dimension}.")
        self._dimension = len(weights)
        # The noise has the sign that it takes in a step against the gradient, which is the tracker's convention.
        noise, step = self._noise.standard_normal(len(weights)), _Step(rows, std, hash(weights.tobytes()))
        if self._answer is None or self._needs_gradients:
            mean = total() / (max(len(rows), 1) if self._rate is None else self._rate * len(self._all))
        if self._answer is not None:
            mean = self._answer(w, step, noise)
        elif self._tape is not None:
            self._tape.write(mean.tobytes())
        self._steps.append(step if self._tape is not None else step._replace(rows=self._all[:0]))
        return _formed(w, mean - std * noise)

    def _mean(self, step: int) -> Floats:
        assert self._tape is not None
        self._tape.seek(8 * self._dimension * step)
        return np.frombuffer(self._tape.read(8 * self._dimension))

    def _records(
        self, replay: Replay, made: Sequence[Any], models: Sequence[tuple[Any, int, Any]], count: int
    ) -> list[dict[str, Any]]:
        """Check a finished run, and return the records of its `count` checkpoints.

        `made` lists the run's NoisyGradients. `models` has each checkpoint's path, step count and signature.
        """
        stops = [(steps, signature) for _, steps, signature in models]
        if list(made) != [self] or [path for path, *_ in models] != [self] * count or not len(self):
            return [{"loop_fault": Notice("loop_not_one").stored()}] * count
        n, poisson = len(self._all), (self._rate or 1) < 1
        size = (self._rate or 0) * n or max(len(step.rows) for step in self._steps) or 1
        stds = np.array([step.noise_std for step in self._steps])
        plan = Plan(n, cast(int, size), np.ones(len(self)), stds, dict.fromkeys(stop for stop, _ in stops), poisson)
        tracker = _Tracker(self, plan) if replay.followed and not replay.grouped else None
        with quietly():
            fault = self._fault(replay, stops, tracker)
        shared = {"loop_fault": fault.stored() if fault else "", "further_trainings": self._further_trainings}
        if fault:
            return [shared] * count
        shared |= {"loop_checked": replay.followed, "loop_settings": [self._dimension, self._clip or 0, size * poisson]}
        gradients = np.array([plan.kept(self._mean(step)) for step in range(len(self))])
        steps = np.column_stack([stds, *_batch_summary([step.rows for step in self._steps], n, poisson=poisson)])
        paths = [path_records(PathSummary()) if tracker is None else tracker.at[stop] for stop, _ in stops]
        return [
            shared | path | {"gradients": gradients[:stop], "loop_steps": steps[:stop]}
            for (stop, _), path in zip(stops, paths, strict=True)
        ]

    def _fault(self, replay: Replay, stops: list[tuple[int, Any]], tracker: _Tracker | None) -> Notice | None:
        """Return the first condition of the bounds that this run breaks. docs/own-loop.md lists the checks."""
        if any(signature is None for _, signature in stops):
            return Notice("loop_needs_weights")
        replayed, ghosts = partial(self._replayed, replay, stops), replay.ghosts()
        # A loop that departs even on its own sample may rely on side effects of its gradients, such as on its rng.
        if (fault := replayed(ghosts)) and not self._needs_gradients and replayed(replay.training):
            self._needs_gradients = True
            fault = replayed(ghosts)
        if fault or not replay.followed:
            return fault
        if (twin := _as_made(replay, replay.training, same_seed=False)) is None or twin._seed == self._seed:
            return Notice("loop_noise_fixed")
        if (fault := replayed(ghosts, scrambled=True)) or tracker is None:
            return fault
        tracker.obstacle = None if self._is_by_row(replay) else Notice("loop_rows")
        return replayed(ghosts, tracker)

    def _replayed(
        self,
        replay: Replay,
        stops: list[tuple[int, Any]],
        examples: Examples,
        tracker: _Tracker | None = None,
        scrambled: bool = False,
    ) -> Notice | None:
        """Run the loop on `examples` with this run's seed and noisy gradients. Say where it departs from this run.

        `scrambled` gradients lead to other weights, but must leave the batches and the schedule as they were.
        """
        rng = np.random.default_rng(self._seed)

        def prepare(twin: NoisyGradient) -> None:
            resized = len(twin._all) != len(self._all) and not replay.grouped
            if resized or (twin._clip, twin._rate) != (self._clip, self._rate):
                raise _Stop(Notice("loop_settings"))
            # Poisson batches protect an example only while they are secret, so the replay gets other ones.
            twin._answer, twin._batches = partial(answer, twin), twin._batches.spawn(1)[0]
            twin._needs_gradients = self._needs_gradients

        def answer(twin: NoisyGradient, w: Any, step: _Step, noise: Floats) -> Floats:
            if (index := len(twin)) >= len(self):
                raise _Stop(Notice("loop_steps"))
            own, mean = self._steps[index], self._mean(index)
            # Only the bounds on the whole sample hold with groups, and those allow any batches.
            if self._rate is None and not replay.grouped and not np.array_equal(own.rows, step.rows):
                raise _Stop(Notice("loop_batches", step=index))
            if own.noise_std != step.noise_std:
                raise _Stop(Notice("loop_noise", step=index))
            if scrambled:
                return mean * rng.normal() * rng.normal(size=len(mean))
            if own.weights_hash != step.weights_hash:
                raise _Stop(Notice("loop_weights", step=index) if index else Notice("loop_start"))
            if tracker is not None:
                tracker.follow(twin, w, index, mean, noise)
            return mean

        self._further_trainings += self._needs_gradients
        try:
            with watching(prepare):
                outputs = replay.outputs(examples)
                found = [(len(out.trained.path), scrambled or replay.signature(out)) for out in outputs]
        except _Stop as stop:
            return cast(Notice, stop.args[0])
        except Exception as error:
            return Notice("loop_failed", error=repr(error)[:200])
        if [count for count, _ in found] != [count for count, _ in stops]:
            return Notice("loop_steps")
        return None if scrambled or found == stops else Notice("loop_output")

    def _is_by_row(self, replay: Replay) -> bool:
        """Whether row i of this object's sample comes from example i alone: it must survive a change of the others."""
        if len(self._all) != replay.training.positions.size:
            return False
        kept = np.random.default_rng(self._seed).permutation(self._all)[: -(-len(self._all) // 2)]
        places = np.resize(kept, len(self._all))
        places[kept] = kept
        twin = _as_made(replay, replay.reordered(places), same_seed=True)
        if twin is None or len(twin._all) != len(self._all):
            return False
        own, other = ([as_array(part) for part in _parts(take(run._sample, kept))] for run in (self, twin))
        return digest(own) == digest(other)


def _as_made(replay: Replay, examples: Examples, *, same_seed: bool) -> NoisyGradient | None:
    """Run the learner until it makes its NoisyGradient, and return that."""
    made: list[NoisyGradient] = []

    def stop(twin: NoisyGradient) -> None:
        made.append(twin)
        raise _Stop

    with suppress(_Stop, Exception), watching(stop):
        deque(replay.outputs(examples, same_seed=same_seed), maxlen=0)
    return next(iter(made), None)


class _Tracker(PathTracker):
    """Follows a run during its replay, whose gradient function was made beside the ghosts and must give the same."""

    # The function may work in single precision, on a GPU.
    tolerance = 2e-3

    def __init__(self, original: NoisyGradient, plan: Plan) -> None:
        seeds = Seeds._make([original._seed] * len(Seeds._fields))
        super().__init__(plan, [seeds], Descent.followed_pairs, original._dimension)
        self.original, self.at = original, {0: path_records(PathSummary())}
        self.checked |= set(range(0, len(original), len(original) // 16 + 1))
        # Taking a batch in pieces exposes a gradient that depends on the rest of its batch.
        typical = np.median([len(step.rows) for step in original._steps])
        self.rows_at_once = min(self.rows_at_once, max(1, math.ceil(typical / 2)))

    def follow(self, twin: NoisyGradient, w: Any, step: int, mean: Floats, noise: Floats) -> None:
        self.twin, self.w, rows = twin, w, self.original._steps[step].rows
        with quietly():
            self.step(step, rows[None] if len(rows) else np.array([[NO_ROW]]), mean[None], noise[None])
        if step + 1 in self.plan.stops:
            self.at[step + 1] = self.records(0)

    def products(self, rows: Rows, mean: Floats, noise: Floats) -> Products:
        own, ghost = (self.twin._each(self.w, run._sample, rows[0])[None] for run in (self.original, self.twin))
        return Products.of(own, ghost, mean, noise)


class _Sampler:
    """A batch sampler for a torch DataLoader, which keeps each batch until its step is taken."""

    def __init__(self, draw: Callable[[], Rows], steps: int) -> None:
        self.draw, self.steps, self.drawn = draw, steps, deque[Rows]()

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        self.drawn.clear()
        for _ in range(self.steps):
            self.drawn.append(self.draw())
            yield self.drawn[-1].tolist()


def _batch_summary(batches: Sequence[Rows], n: int, *, poisson: bool) -> Rows:
    """Return three rows of numbers, with a column for each step.

    They are the batch's size, its rows' squared counts added up, and its number among disjoint batches. That number is
    −1 throughout if any two batches partly overlap, or one is empty or repeats a row.
    """
    sizes, numbers = np.array([len(rows) for rows in batches]), dict[bytes, int]()
    if poisson:
        return np.full((3, len(batches)), -1)
    ordered = [np.sort(rows) for rows in batches]
    squares = [(rows.searchsorted(rows, "right") - rows.searchsorted(rows)).sum() for rows in ordered]
    labels = np.array([numbers.setdefault(rows.tobytes(), len(numbers)) for rows in ordered])
    uses = np.bincount(np.frombuffer(b"".join(numbers), dtype=ordered[0].dtype), minlength=n)
    return np.array([sizes, squares, labels if uses.max() == 1 and sizes.min() else np.full(len(sizes), -1)])


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _flat(w: Any) -> Floats:
    return np.concatenate([as_array(part).reshape(-1) for part in _parts(w)], dtype=float)


def _formed(w: Any, flat: Floats) -> Any:
    """Return a flat vector in the containers, shapes, types and devices of `w`."""
    found, start = [], 0
    for part in _parts(w):
        piece = flat[start : (start := start + math.prod(np.shape(part)))].reshape(np.shape(part))
        found.append(part.new_tensor(piece) if is_torch(part, "Tensor") else piece)
    if isinstance(w, Mapping):
        return dict(zip(w, found, strict=True))
    return found if isinstance(w, list | tuple) else found[0]
