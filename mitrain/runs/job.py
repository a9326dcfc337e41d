"""Trains and scores runs, wherever they execute."""

import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mitrain.data.adapters import Estimator, FitParams
from mitrain.data.learner import BatchedFit, DivergenceError, Output, Paired, checkpoints, flat_numbers
from mitrain.data.replay import Replay, watching
from mitrain.data.sources import Examples, Source, Table
from mitrain.designs.design import TEST, Design, Draw, Outcome, Run
from mitrain.designs.layout import Layout
from mitrain.designs.resample import Resample
from mitrain.designs.supersample import Supersample
from mitrain.errors import InputError, MissingExtraError, MitrainError, RunError
from mitrain.notices import joined, message_of
from mitrain.randomness import own_globals, seed_globals
from mitrain.redaction import without_secrets
from mitrain.rows import blocks
from mitrain.runs.execution import Job
from mitrain.runs.identity import Identity, condensed, flattened
from mitrain.runs.recording import Recorder, of_run

# A run gives a term for each of many pairs, so a default audit needs only ten. Supersamples vary more than masks do.
PAIRED_MASKS, PAIRED_RUNS = 2, 10
_GHOSTS = TEST + 1
# So many runs of a user's sampler are trained three more times, to check its posterior.
_CHECKED_POSTERIORS = 200
_FOR_DEVELOPERS = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)
# A large draw from a sampling function shows a change in its rare events.
_FEW_ROWS, _MANY_ROWS = 64, 2000


@dataclass
class TrainingJob(Job):
    fit: Any
    source: Source
    recorder: Recorder
    layout: Layout
    params: FitParams = field(default_factory=FitParams)
    trainings: int = 0
    """Those begun in this process, the ones that were thrown away included."""
    _pools: dict[str, tuple[int, Examples]] = field(default_factory=dict, init=False, repr=False)
    """The latest of each design, since a sampling function with a generator of its own cannot draw one again."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": {}}

    def __post_init__(self) -> None:
        self.batched = isinstance(self.fit, BatchedFit)

    def batch(self, run: Run) -> tuple[int | None, bool]:
        if not self.batched:
            return None, False
        with own_globals():
            sample = self._draw(run).training.for_training(self.fit, 0)
        return max(1, self.fit.runs_per_batch(sample)), self.fit.one_process

    def code(self) -> dict[str, Any]:
        learner, recorder = self.fit.estimator if isinstance(self.fit, Estimator) else self.fit, self.recorder
        described = {"learner": learner, "loss": recorder.scorer.loss, "statistic": recorder.statistic}
        return described | {"record": dict(recorder.record) or None} | sampling_code(self.source)

    def identity(self, *, smoothing: bool, dataset: bool) -> Identity:
        """Everything that decides what a given run yields. The number of runs does not."""
        n, seed, exact = self.layout.lead.n, self.layout.lead.seed, any(design.exhaustive for design in self.layout)
        # These draws stand for numpy's streams, which may change between its releases.
        pairs, fresh = Supersample(n=n, seed=seed, exhaustive=exact), Resample(n=n, seed=seed)
        first, rows = Run("", 0, 0), Table(np.arange(4 * n))
        streams = [pairs.pool(first, rows).positions, fresh.pool(first, rows).positions, pairs.mask(first)]
        described: dict[str, Any] = {"n": n, "seed": seed, "n_masks='all'": exact, "smoothing": bool(smoothing)}
        described["the other designs' n"] = {d.name: d.n for d in self.layout if d.n != n} or None
        described |= described_data(self.source, dataset=dataset)
        described |= {"fit_params": condensed(vars(self.params)) if any(vars(self.params).values()) else None}
        return flattened(described | {"random streams": condensed(streams)} | self.code())

    def _train(self, runs: list[Run]) -> dict[Run, Outcome]:
        designs, draws = [self.layout[run.design] for run in runs], [self._draw(run) for run in runs]
        seeds = [design.run_seed(run) for design, run in zip(designs, runs, strict=True)]
        samples = [draw.training.for_training(self.fit, seed) for draw, seed in zip(draws, seeds, strict=True)]
        samples = self._paired(samples, runs, draws)
        rngs = [np.random.default_rng(seed) for seed in seeds]
        outcomes: list[Outcome] = [[] for _ in runs]
        seed_globals(seeds[0])
        self.trainings += len(runs)
        replay, made, stops, laws = self._replay(runs[0], draws[0], seeds[0]), list[Any](), [], []
        with warnings.catch_warnings(record=True) as caught, watching(made.append):
            warnings.simplefilter("always")
            if self.batched:
                results = self.fit.fit_many(samples, rngs)
            else:
                fitted = self.fit(samples[0], rngs[0], **self.params.of(draws[0].training))
                results = ((0, *checkpoint) for checkpoint in checkpoints(fitted))
            for position, step, result in results:
                draw, output = draws[position], Output.of(result)
                arrays = self.recorder(designs[position], draw.training, draw.scored(), output, runs[position])
                path, law = output.trained.path, output.trained.posterior
                if self.batched and (path is not None or (law is not None and law.first is None)):
                    raise InputError("path= and posterior= need a learner that trains one run at a time.")
                if path is not None:
                    stops.append((path, len(path), replay.signature(output)))
                if law is not None and law.first is None and designs[position].keeps_output:
                    laws.append((law, output.key))
                if step is not None:
                    arrays["step"] = _next_step(step, outcomes[position])
                outcomes[position].append(arrays)
        if not all(outcomes):
            raise InputError("The learner yielded no checkpoint. Yield (step, hypothesis) at least once.")
        added = [stops[-1][0]._records(replay, made, stops, len(outcomes[0]))] if stops else []
        if len(laws) == len(outcomes[0]):
            added.append(replay.law_records(laws, checked=runs[0].sample < _CHECKED_POSTERIORS))
        for records in added:
            for arrays, more in zip(outcomes[0], records, strict=True):
                arrays.update(of_run(more))
        texts = ((w.category, without_secrets(" ".join(str(w.message).split()))) for w in caught)
        if said := {f"{kind.__name__}: {text[:160]}" for kind, text in texts if not issubclass(kind, _FOR_DEVELOPERS)}:
            for outcome in outcomes:
                outcome[-1]["warnings"] = np.array(sorted(said)[:5])
        for run, design, draw, outcome in zip(runs, designs, draws, outcomes, strict=True):
            rows = design.rows(run, draw.scored_positions()) if isinstance(self.source, Table) else None
            outcome[-1] |= {name: array for name, array in (("mask", draw.mask), ("rows", rows)) if array is not None}
        return dict(zip(runs, outcomes, strict=True))

    def _replay(self, run: Run, draw: Draw, seed: int) -> Replay:
        def train(examples: Examples, seed: int) -> Iterator[tuple[Any, Any]]:
            sample = examples.for_training(self.fit, seed)
            return checkpoints(self.fit(sample, np.random.default_rng(seed), **self.params.of(examples)))

        losses, followed = self.recorder.losses, self._followed(run)
        return Replay(train, losses, draw.training, lambda: self._ghosts(run, draw)[0], seed, followed)

    def _paired(self, samples: list[Any], runs: Sequence[Run], draws: Sequence[Draw]) -> list[Any]:
        """Return the samples, with ghosts for the runs that are followed."""
        # Groups differ in size, so one cannot stand in for another row by row.
        if isinstance(self.source, Table) and self.source.groups is not None:
            return samples

        def ghost(run: Run, draw: Draw) -> Any:
            with own_globals():
                examples, seed = self._ghosts(run, draw)
                return examples.for_training(self.fit, seed)

        found = Paired(samples)
        found.ghosts = {at: partial(ghost, run, draws[at]) for at, run in enumerate(runs) if self._followed(run)}
        return found

    def _followed(self, run: Run) -> bool:
        """The first runs of the leading design are, and those of a resample design at an n of its own."""
        design, lead = self.layout[run.design], self.layout.lead
        own = design is lead or (isinstance(design, Resample) and design.n != lead.n)
        early = run.sample < PAIRED_RUNS if run.mask is None else run.mask < PAIRED_MASKS
        return own and early and not run.repeat and type(design).ghosts is not Design.ghosts

    def _ghosts(self, run: Run, draw: Draw) -> tuple[Examples, int]:
        """Return a stand-in for each training example, and a seed for their augmentation."""
        design, shape = self.layout[run.design], (draw.training.positions.size,)
        rng = design.rng(_GHOSTS, run.sample, run.mask or 0)
        examples = design.ghosts(draw, self.source, rng) or self.source.select(shape, rng, distinct=False)
        return examples, int(rng.integers(2**32))

    def _draw(self, run: Run) -> Draw:
        design = self.layout[run.design]
        if run.design not in self._pools or self._pools[run.design][0] != run.sample:
            self._pools[run.design] = run.sample, design.pool(run, self.source)
        return design.draw(run, self._pools[run.design][1], self.source)

    def _error(self, run: Run, cause: BaseException) -> MitrainError:
        seed = self.layout[run.design].run_seed(run)
        where = f"{run} (run seed {seed}, from the audit's seed {self.layout.lead.seed})"
        if type(cause).__name__ == "InvalidParameterError":  # scikit-learn's, which it does not export
            return InputError(str(cause))
        if isinstance(cause, InputError | MissingExtraError):
            return type(cause)(joined(message_of(cause), f"This came up in run {where}."))
        what = f"diverged: {cause}" if isinstance(cause, DivergenceError) else f"raised {type(cause).__name__}: {cause}"
        return RunError(
            f"Run {where} {what.rstrip('.')}. Leaving it out would change the algorithm being measured, so the audit "
            "stops. Make the learner handle this sample; its rng was numpy.random.default_rng(run seed)."
        )


def sampling_code(source: Source) -> dict[str, Any]:
    return {} if isinstance(source, Table) else {"sampling function": source.function}


def described_data(source: Source, *, dataset: bool = False) -> dict[str, Any]:
    table = source if isinstance(source, Table) else source.preview(_FEW_ROWS)
    described = {
        "groups": table.groups and condensed((table.groups.order, table.groups.sizes)),
        "augmentation": condensed(table.reading.live) if table.reading.augments else None,
    }
    if not table.lazy:
        described["data"] = f"{'table' if table is source else 'function'} {condensed(table.data)}"
    if dataset or table.lazy:
        # A dataset may fit in memory on one day and not on the next, and its store must resume on both.
        described["dataset"] = condensed([condensed(block) for block in blocks(table.data, _FEW_ROWS)])
    if not isinstance(source, Table):
        described["data drawn"] = condensed(source.preview(_MANY_ROWS).data)
        if condensed(source.preview(_FEW_ROWS).data) != condensed(table.data):
            # Resuming would repeat the stored draws, or put a supersample's further masks on other rows.
            described["the draws of a sampling function that does not take them from its rng"] = uuid.uuid4().hex
    return described


def _next_step(step: Any, earlier: Outcome) -> NDArray[Any]:
    value = flat_numbers(step)
    if value is None or value.size != 1 or not (earlier[-1]["step"] if earlier else -np.inf) < value[0] < np.inf:
        raise InputError(f"The learner yielded the step {step!r}. Steps must be numbers, each above the one before.")
    return value.reshape(())
