"""The resample design: every run trains on a fresh i.i.d. sample, and is scored on the population."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import whole
from mitrain.data.sources import Examples, Sampler, Source
from mitrain.designs.design import DATA, MASK, TEST, Arrays, Design, Draw, Outcome, Record, Run, leading, stacked
from mitrain.errors import InputError
from mitrain.estimate import Floats, Risks
from mitrain.estimators.evaluated import FEWEST_RUNS
from mitrain.estimators.intervals import Limits, mean_of
from mitrain.notices import Notice
from mitrain.randomness import own_globals
from mitrain.rows import Positions

# Past this many numbers in W or in an example, nearest neighbours see too little to be worth the memory.
MOST_KSG_COLUMNS = 10
_MOST_TEST_EXAMPLES = 10_000
_LEAST_TEST_DRAWS = 1000
_GAP_RESAMPLES, _CHANNEL_RESAMPLES, _KSG_RESAMPLES = 30, 200, 1000
# With many more weights than this, 200 runs pin down their law hardly better than 30.
_MOST_RESOLVED_WEIGHTS = 2000
SMOOTHED_RUNS = 200
# Each of 4 first halves is trained with each of 4 second halves, where that adds at most a sixth to the runs.
_HALVES, _CELLS, _FEWEST_TO_CROSS = 4, 16, 100
_NOISE = 4
_FEWEST_PAIRS = 20
_UNCONDITIONED = {"leak", "records.path", "records.posterior_mean"}
_HIDDEN = Notice("predicts_from_more")
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ResampleRuns(Record):
    """R runs, each on its own i.i.d. training set. Per-example `records` are (R, n, ...), of the training set.

    Attributes:
        train, test: (R,) mean loss on the training set, and on the population.
        weights: (R, p), W.
        rows: (R, n) positions in the table, or in the list of groups.
        examples: (R, n, d) training examples as numbers, kept where they and W have few dimensions.
        statistics: (R, s), the stated sufficient statistic.
        before_noise: (R, p), and `updates` (R, steps, p), as in `Trained`, with their `noise_std`.
        train_losses, test_losses: (R, n) and (R, m), by example. The latter are of a table's rows in order if all
            were scored.
        crossed: (4, 4, p), the output before any noise, from one seed and every union of two half samples.
        same_seed: For each of several seeds, (2, p): the output before any noise, on two independent samples.
        noise_levels, noise_costs: (L,) deviations of noise on the weights, and (R', L, 2) the rise in training and in
            test loss that each caused in the first R' runs. `smoothed` is (R', p), those runs' weights in the
            coordinates of the noise, and `crossed_smoothed` the crossed runs'. `unsmoothed` says why there are none.
    """

    holds_out = False

    train: Floats
    test: Floats
    weights: Floats | None = None
    rows: NDArray[np.int64] | None = None
    examples: Floats | None = None
    statistics: Floats | None = None
    before_noise: Floats | None = None
    updates: Floats | None = None
    noise_std: Floats | None = None
    train_losses: NDArray[Any] | None = None
    test_losses: NDArray[Any] | None = None
    crossed: Floats | None = None
    same_seed: tuple[Floats, ...] = ()
    noise_levels: Floats | None = None
    noise_costs: Floats | None = None
    smoothed: Floats | None = None
    crossed_smoothed: Floats | None = None
    unsmoothed: Notice | None = None

    @property
    def count(self) -> int:
        return len(self.train)

    @property
    def summary(self) -> str:
        return f"{self.count:,} runs, each on a fresh sample"

    def sizes(self) -> dict[str, Any]:
        return {"n_resamples": self.count}

    def risks(self, *, limits: Limits | None, deterministic: bool, confidence: float) -> Risks:
        train, test = (mean_of(x, confidence=confidence, limits=limits) for x in (self.train, self.test))
        widths = limits and (limits[0] - limits[1], limits[1] - limits[0])
        gap = mean_of(self.test - self.train, confidence=confidence, limits=widths)
        least, most = limits or (-math.inf, math.inf)
        return Risks(train.within(least, most), test.within(least, most), gap)

    def scored_alike(self, available: int | None) -> Iterable[tuple[NDArray[np.int64], Floats]]:
        whole_table = available is not None and available <= _most_scored(self.n)
        return [(self.keys, self.test)] if whole_table and self.keys is not None else []


@dataclass(frozen=True, kw_only=True)
class Resample(Design):
    """Each run trains on n independent draws, which of a table are made with replacement.

    Without `n_resamples`, it takes as many runs as the estimators that apply to the first run can use. If those can
    only measure the gap, `sparing` takes a handful, since another design measures it better.
    """

    name = "resample"
    stream = 0
    holds_out = False
    keeps_output = True

    n_resamples: int | None = None
    conditioned: bool = False
    crosses: bool = True
    sparing: bool = field(default=False, compare=False)

    def fitted(self, available: int | None, unit: str) -> Self:
        if self.n_resamples is not None and whole("n_resamples", self.n_resamples, least=0) == 1:
            raise InputError(Notice("one_resample"))
        return self

    @property
    def shape(self) -> tuple[int]:
        return (_GAP_RESAMPLES if self.n_resamples is None else self.n_resamples,)

    def settled(self, first: Outcome) -> Self:
        count = _useful_resamples(first[-1]) if self.n_resamples is None else self.n_resamples
        if self.sparing and self.n_resamples is None and count == _GAP_RESAMPLES:
            count = FEWEST_RUNS
        crosses = self.crosses and "weights" in first[-1] and "leak" not in first[-1]
        return replace(self, n_resamples=count, crosses=crosses)

    def deciding_runs(self, repeats: Sequence[Run]) -> list[Run]:
        own = [run for run in repeats if run.design == self.name]
        return [*own, *self.first_runs(_FEWEST_PAIRS)] if own and self.count >= _FEWEST_PAIRS else []

    def extended(self, outcomes: Mapping[Run, Outcome]) -> Self:
        """Add runs that share seeds, if the seed explains over half of the variance of an output that gets noise."""
        if not (deciding := self.deciding_runs([run for run in outcomes if run.repeat])):
            return self
        found, repeats = [outcomes[run][-1] for run in deciding], deciding[:-_FEWEST_PAIRS]
        w, kept = _noiseless(found), found[-1].keys()
        if w is None or not kept & {"smoothing", "before_noise"} or kept & _UNCONDITIONED:
            return self
        again, own = np.split(w, [len(repeats)])
        if np.square(again - own[[run.sample for run in repeats]]).mean() <= own.var(axis=0, ddof=1).mean():
            return self
        return replace(self, conditioned=True)

    @property
    def _paired_runs(self) -> int:
        """How many of the first runs have a further sample trained with their seed."""
        return min(self.count, SMOOTHED_RUNS) if self.conditioned else 0

    def probes(self) -> list[Run]:
        wanted = self.crosses and self.count >= _FEWEST_TO_CROSS and self.n > 1
        crossed = [Run(self.name, 0, cell) for cell in range(_CELLS * wanted)]
        return [Run(self.name, r, _CELLS) for r in range(self._paired_runs)] + crossed

    def run_seed(self, run: Run) -> int:
        return super().run_seed(run._replace(mask=int(run.mask is not None and run.mask < _CELLS)))

    def noise(self, run: Run) -> np.random.Generator | None:
        """The stream that smooths a run's weights, or None for a run that is not scored with noise."""
        smoothed = run.mask is None and not run.repeat and run.sample < SMOOTHED_RUNS
        return self.rng(_NOISE, run.sample) if smoothed else None

    def prefix(self, done: Container[Run]) -> Self:
        count = leading(self.runs(), done)
        return replace(self, n_resamples=count if count >= 2 else 0)

    def pool(self, run: Run, source: Source) -> Examples:
        return source.select((self.n,), self.rng(DATA, run.sample), distinct=False)

    def draw(self, run: Run, pool: Examples, source: Source) -> Draw:
        if run.mask is None:
            return Draw(pool, lambda: (pool, self._population(run, source)))
        if run.mask >= _CELLS:
            fresh = source.select((self.n,), self.rng(DATA, run.sample, run.mask), distinct=False)
            return Draw(fresh, lambda: (fresh, fresh))
        # Even and odd places make the halves, so that a learner that favours late examples needs both.
        table, samples = source.select((_HALVES, self.n), self.rng(MASK, run.sample), distinct=False)
        odd, even = samples[list(divmod(run.mask, _HALVES))]
        crossed = Examples(table, np.where(np.arange(self.n) % 2, odd, even))
        return Draw(crossed, lambda: (crossed, crossed))

    def kept_losses(self, losses: Floats, predictions: NDArray[Any] | None) -> Arrays:
        arrays = {"train": np.array(losses[: self.n].mean()), "test": np.array(losses[self.n :].mean())}
        errors = np.all((losses == 0) | (losses == 1))
        kept = losses.astype(np.uint8) if errors else losses.clip(-_LARGEST, _LARGEST).astype(np.float32)
        return arrays | {"train_losses": kept[: self.n].copy(), "test_losses": kept[self.n :].copy()}

    def rows(self, run: Run, scored: Positions) -> Positions:
        return scored[: self.n].copy()

    def ghosts(self, draw: Draw, source: Source, rng: np.random.Generator) -> Examples:
        return source.select((self.n,), rng, distinct=False)

    def record(self, found: Sequence[Arrays], last: Sequence[Arrays], **shared: Any) -> ResampleRuns:
        names = ("weights", "examples", "before_noise", "updates", "train_losses", "test_losses")
        shared |= {name: stacked(found, name) for name in names}
        shared |= _smoothing(found[:SMOOTHED_RUNS], shared["weights"])
        return ResampleRuns(
            train=np.array([arrays["train"] for arrays in found]),
            test=np.array([arrays["test"] for arrays in found]),
            rows=stacked(last, "rows"),
            statistics=stacked(found, "statistic"),
            noise_std=found[0].get("noise_std"),
            **shared,
        )

    def probed(self, record: Record, found: Sequence[Arrays]) -> Record:
        assert isinstance(record, ResampleRuns)
        outputs = stacked(found, "before_noise" if "before_noise" in found[0] else "weights")
        every, weights = _noiseless(found), record.weights
        if outputs is None or every is None or weights is None or outputs.shape[1:] != weights.shape[1:]:
            return record
        others, smoothed = np.split(every, [self._paired_runs])
        if (own := record.smoothed if record.before_noise is None else record.before_noise) is not None:
            record = replace(record, same_seed=tuple(map(np.vstack, zip(own, others, strict=False))))
        if not len(smoothed):
            return record
        shape = _HALVES, _HALVES, -1
        return replace(record, crossed=outputs[-_CELLS:].reshape(shape), crossed_smoothed=smoothed.reshape(shape))

    def _population(self, run: Run, source: Source) -> Examples:
        """The examples whose mean loss is the risk: a whole table, or of a large population a fresh uniform draw."""
        if isinstance(source, Sampler):
            # Drawing reseeds the global generators, which a learner that yields checkpoints is still using.
            with own_globals():
                return source.select((max(self.n, _LEAST_TEST_DRAWS),), self.rng(TEST, run.sample), distinct=False)
        if source.size <= _most_scored(self.n):
            return Examples(source, np.arange(source.size))
        return source.select((_most_scored(self.n),), self.rng(TEST, run.sample), distinct=False)


def _most_scored(n: int) -> int:
    return max(_MOST_TEST_EXAMPLES, 2 * n)


def _smoothing(found: Sequence[Arrays], weights: Floats | None) -> dict[str, Any]:
    """The levels that every run has. Leaving out a run in which a level failed would change what is measured."""
    if reason := next((str(arrays["unsmoothed"]) for arrays in found if "unsmoothed" in arrays), None):
        return {"unsmoothed": Notice.restored(reason)}
    if weights is None or not all("smoothing" in arrays for arrays in found):
        return {}
    if len({int(arrays["witness"]) for arrays in found}) > 1:
        return {"unsmoothed": _HIDDEN}
    tables = [arrays["smoothing"] for arrays in found]
    levels = reduce(np.intersect1d, (table[:, 0] for table in tables))
    costs = np.array([table[np.isin(table[:, 0], levels), 1:] for table in tables])
    return {"noise_levels": levels, "noise_costs": costs, "smoothed": _noiseless(found)}


def _noiseless(found: Sequence[Arrays]) -> Floats | None:
    """The outputs where noise is added. For a scikit-learn model those are its weights on standardized inputs."""
    return stacked(found, next((name for name in ("before_noise", "standardized") if name in found[0]), "weights"))


def _useful_resamples(arrays: Arrays) -> int:
    """As many runs as the estimators that apply can use; few where the design can only measure the gap."""
    few = {name for name, array in arrays.items() if array.size <= MOST_KSG_COLUMNS}
    if "leak" in arrays:
        return _GAP_RESAMPLES
    if "examples" in arrays or "statistic" in few:
        return _KSG_RESAMPLES
    stated = any(name.startswith("records.") and name != "records.classes" for name in arrays)
    repeatable = "key" in arrays and ("weights" not in arrays or "weights" in few)
    smoothed = "smoothing" in arrays and arrays["weights"].size <= _MOST_RESOLVED_WEIGHTS
    return _CHANNEL_RESAMPLES if stated or repeatable or smoothed or "noise_std" in arrays else _GAP_RESAMPLES
