"""Sends runs to workers through joblib, and hands back their outcomes as they finish."""

import copy
import math
import numbers
import os
import sys
import time
import traceback
import uuid
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from typing import Any

import cloudpickle
import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor
from joblib.parallel import get_active_backend

from mitrain.data.free_memory import free
from mitrain.designs.design import Outcome, Run
from mitrain.errors import InputError, MitrainError, RunError, StoreError
from mitrain.notices import Notice
from mitrain.randomness import one_thread, own_globals, unseeded_libraries
from mitrain.redaction import without_secrets
from mitrain.runs.identity import flattened
from mitrain.runs.workers import OwnGenerators, Packed, ProcessSettings, end_with, pickled

# Long enough to hide a task's overhead, short enough that a crash loses little.
_TASK_SECONDS = 0.15
# Starting workers takes about two seconds, which less work than this does not win back.
_WORTH_WORKERS_SECONDS = 6.0
# What a worker takes once it has loaded numpy, scipy and scikit-learn.
_BYTES_PER_WORKER = 170_000_000

Failure = tuple[Run, MitrainError]


class Job(ABC):
    """Does runs in any process, with the global generators and the thread counts kept to itself."""

    preloads_torch = False
    """Whether to import torch first. A run that imports it is unseeded and is repeated, which would exceed a budget."""
    batched = False
    """Whether `_train` takes several runs at once."""

    def __call__(self, runs: Sequence[Run], receive: Callable[[Run, Outcome], None]) -> Failure | None:
        """Hand over each run's outcome as it finishes, up to the first run that fails."""
        batches = deque([list(runs)] if self.batched else [[run] for run in runs])
        if self.preloads_torch:
            with suppress(ImportError):
                import_module("torch")
        unseeded = unseeded_libraries()
        with own_globals(), one_thread():
            while batches:
                batch = batches.popleft()
                try:
                    outcomes = self._train(batch)
                except (Exception, SystemExit) as error:
                    if len(batch) == 1:
                        refusal = self._error(batch[0], error)
                        if refusal is not error:
                            refusal.__cause__ = error
                        return batch[0], refusal
                    # Halving finds the run at fault, and also gets past a batch too large for its device.
                    batches.extendleft([batch[len(batch) // 2 :], batch[: len(batch) // 2]])
                    continue
                if unseeded_libraries() != unseeded and not self.batched:
                    return self([*batch, *chain(*batches)], receive)
                for run, outcome in outcomes.items():
                    receive(run, outcome)
        return None

    def batch(self, run: Run) -> tuple[int | None, bool]:
        """Return the runs trained per batch (None if unbatched), and whether to train in one process only."""
        return None, False

    @abstractmethod
    def code(self) -> dict[str, Any]:
        """Return users' code and objects, by their roles."""

    @abstractmethod
    def _train(self, runs: list[Run]) -> dict[Run, Outcome]: ...

    def _error(self, run: Run, cause: BaseException) -> MitrainError:
        """Return the error that the audit stops with."""
        return cause if isinstance(cause, MitrainError) else RunError(f"Run {run} raised {cause!r}.")


_unpacked: dict[str, tuple[Job, ProcessSettings, OwnGenerators]] = {}


@dataclass
class _Result:
    """A class, since Dask would turn the runs in a plain container into bare tuples."""

    outcomes: dict[Run, Outcome]
    failure: Failure | None
    unsound: str | None = None
    """Why workers would not give the results of one process."""


class Executor:
    """Runs a job in this process, in local workers, or on whatever backend `joblib.parallel_config` has set."""

    def __init__(self, job: Job, n_jobs: int | None) -> None:
        self.job, self.outcomes = job, dict[Run, Outcome]()
        backend, configured = get_active_backend()
        self.cluster = backend if type(backend).__name__ == "DaskDistributedBackend" and n_jobs != 1 else None
        self._local = type(backend).__name__ in ("LokyBackend", "MultiprocessingBackend")
        self.n_jobs = n_jobs or configured or (-1 if self.cluster else None)
        self._token = uuid.uuid4().hex
        self._on_cluster: Any = None
        self.seconds_per_task = math.inf
        self.runs_per_batch: int | None = None
        self.one_process = False

    def receive(self, run: Run, outcome: Outcome) -> None:
        self.outcomes[run] = outcome

    def time_first(self, runs: Sequence[Run]) -> None:
        """Do the first few runs alone. They show errors early, and how long a run takes."""
        if runs:
            self.runs_per_batch, self.one_process = self.job.batch(runs[0])
        size, began = self.runs_per_batch or 1, time.perf_counter()
        for start in range(0, min(len(runs), 3 if size == 1 else size), size):
            before = time.perf_counter()
            self.train(runs[start : start + size])
            self.seconds_per_task = min(self.seconds_per_task, time.perf_counter() - before)
            if time.perf_counter() - began > 2:
                break

    def train(self, runs: Sequence[Run]) -> Outcome:
        """Do these runs as one task, on the cluster or else in this process, and return the first one's outcome."""
        self._execute([runs], workers=self.cluster is not None)
        return self.outcomes[runs[0]]

    def in_new_process(self, runs: Sequence[Run]) -> dict[Run, Outcome]:
        """The outcomes from a process that is started for them, or none if the job cannot be done there."""
        with suppress(Exception), ProcessPoolExecutor(1, initializer=end_with, initargs=(os.getpid(),)) as pool:
            packed = pickled((self.job, ProcessSettings(local=True)), {}, may_import=False)
            return dict(pool.submit(_work, self._token, packed, runs, sys.path).result().outcomes)
        return {}

    def finish(self, runs: Sequence[Run], spare: int | None = None) -> None:
        """`spare` is the memory that workers may take; by default all that is free."""
        size = self.runs_per_batch or max(1, int(_TASK_SECONDS / self.seconds_per_task))
        n_jobs = self.n_jobs
        if n_jobs is None:
            seconds = self.seconds_per_task * len(runs) / (self.runs_per_batch or 1)
            n_jobs = -1 if seconds > _WORTH_WORKERS_SECONDS and len(runs) > size and not self.one_process else 1
        tasks = [runs[start : start + size] for start in range(0, len(runs), size)]
        workers = self.cluster is not None or effective_n_jobs(n_jobs) > 1
        try:
            self._execute(tasks, workers=workers and bool(tasks), spare=spare)
        except Exception as error:
            if not workers or self.n_jobs is not None or isinstance(error, StoreError):
                raise
            # Workers were chosen automatically, so retry without them. A fault of the learner's will recur.
            self._go_on_here(tasks)
            warnings.warn(Notice("workers_failed", error=error), stacklevel=1)

    def _go_on_here(self, tasks: Sequence[Sequence[Run]]) -> None:
        self.cluster, self.n_jobs = None, 1
        left = [[run for run in task if run not in self.outcomes] for task in tasks]
        self._execute([task for task in left if task], workers=False)

    def _execute(self, tasks: Sequence[Sequence[Run]], *, workers: bool, spare: int | None = None) -> None:
        """Run the tasks. After a failure start no more, and raise the earliest error, as a serial audit would."""
        failures: list[Failure] = []
        wanted = (task for task in tasks if not failures)
        packed = self._packed() if workers and self._on_cluster is None else None
        if self.cluster is not None:
            results = self._from_cluster(packed, tasks)
        elif packed is not None and (count := self._affordable(packed.nbytes, spare)) > 1:
            results = self._from_workers(packed, wanted, count)
        else:
            results = (_Result({}, self.job(task, self.receive)) for task in wanted)
        unsound = None
        with closing(results):
            for result in results:
                if unsound := result.unsound:
                    break
                for run, outcome in result.outcomes.items():
                    self.receive(run, outcome)
                failures += [result.failure] if result.failure else []
        if unsound:
            if self.n_jobs is not None:
                warnings.warn(Notice("without_workers", reason=without_secrets(unsound)), stacklevel=1)
            self._go_on_here(tasks)
        elif failures:
            order = list(chain(*tasks))
            raise min(failures, key=lambda failure: order.index(failure[0]))[1]

    def _packed(self) -> Packed | None:
        try:
            job = self.job, ProcessSettings(local=self.cluster is None)
            return pickled(job, self.job.code(), may_import=self.n_jobs is not None)
        except Exception as error:
            if self.n_jobs is None:
                return None
            raise InputError(Notice("cannot_pickle", error=error)) from error

    def _affordable(self, job_bytes: int, spare: int | None) -> int:
        """The number of workers, which only memory keeps below what was asked for."""
        wanted: int = effective_n_jobs(self.n_jobs or -1)
        # Each worker unpacks the job, which is also held once for sending and once in shared memory.
        room = (free() if spare is None else spare) - 2 * job_bytes
        most = max(1, room // (_BYTES_PER_WORKER + job_bytes)) if self._local else wanted
        if most < wanted and self.n_jobs is not None:
            warnings.warn(Notice("fewer_workers", most=most, wanted=wanted), stacklevel=1)
        return min(most, wanted)

    def _from_workers(self, packed: Packed, tasks: Iterator[Sequence[Run]], count: int) -> Generator[_Result]:
        # joblib's multiprocessing backend cannot hand results over as they come, so loky stands in for it.
        options = {"backend": "loky", "initializer": end_with, "initargs": (os.getpid(),)} if self._local else {}
        parallel = Parallel(n_jobs=count, batch_size=1, return_as="generator_unordered", **options)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*adjusting the input task iterator")
                yield from parallel(delayed(_work)(self._token, packed, task, sys.path) for task in tasks)
        except BrokenExecutor as error:
            raise RunError(Notice("worker_died")) from error

    def _from_cluster(self, packed: Packed | None, tasks: Sequence[Sequence[Run]]) -> Generator[_Result]:
        """joblib would scatter the job, and scattered data dies with its worker. As a task, Dask can make it again."""
        from distributed import KilledWorker, as_completed

        assert self.cluster is not None
        client, options = self.cluster.client, self.cluster.submit_kwargs | {"pure": False}
        if packed is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="Sending large graph")
                self._on_cluster = client.submit(np.asarray, packed, **options)
        places = {
            client.submit(_work, self._token, self._on_cluster, task, **{"priority": -place} | options): place
            for place, task in enumerate(tasks)
        }
        try:
            for future in as_completed(places):  # type: ignore[no-untyped-call]
                if (place := places.pop(future, None)) is None:
                    continue
                result = future.result()
                future.release()
                yield result
                for later in [other for other, at in places.items() if at > place] if result.failure else ():
                    later.cancel()
                    del places[later]
        except KilledWorker as error:
            raise RunError(Notice("worker_died")) from error
        finally:
            client.cancel(list(places))


def check_n_jobs(n_jobs: Any) -> None:
    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise InputError(Notice("bad_n_jobs", value=n_jobs))


def _work(token: str, packed: Packed, runs: Sequence[Run], paths: Sequence[str] = ()) -> _Result:
    if (unpacked := _unpacked.get(token)) is None:
        # A worker may be older than the last change to the import path.
        sys.path += [path for path in paths if path not in sys.path]
        try:
            (job, settings), sent, expected = cloudpickle.loads(packed.data)
        except Exception as error:
            raise RunError(Notice("worker_cannot_load", error=error)) from error
        found = flattened(job.code()) if expected else {}
        if lost := [path for path, text in found.items() if expected.get(path, text) != text]:
            return _Result({}, None, f"they import your modules, in which {lost[0]} has another value")
        _unpacked.clear()
        unpacked = _unpacked[token] = job, settings, OwnGenerators(job.code(), sent)
    (job, settings, generators), outcomes = unpacked, dict[Run, Outcome]()
    with settings.applied():
        failure = job([Run(*run) for run in runs], outcomes.__setitem__)
    if failure:
        # Users' exceptions need not survive pickling, so the cause travels as text.
        sent_back = copy.copy(failure[1])
        sent_back.add_note(f"In the worker:\n{''.join(traceback.format_exception(failure[1]))}")
        failure = failure[0], sent_back
    path = generators.used()
    return _Result(outcomes, failure, path and f"each would repeat the draws of {path}. Draw from the rng of the run")
