"""Gets each run of a job once: from its store if it is there, and else by training it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from mitrain.designs.design import Outcome, Run
from mitrain.reruns.execution import Executor, Work
from mitrain.reruns.fingerprint import Identity, flattened
from mitrain.reruns.fitted import generator_states, model_states
from mitrain.reruns.store import Store


class Session:
    """`show` is told the number of runs that are done, each time that it grows."""

    def __init__(self, job: Work, store: Store | None, n_jobs: int | None, show: Callable[[int], None]) -> None:
        self.outcomes: dict[Run, Outcome] = {}
        self._job, self._store, self._show = job, store, show
        self._executor = Executor(job, n_jobs, self._receive)

    def pending(self, runs: Iterable[Run]) -> list[Run]:
        wanted = [run for run in runs if run not in self.outcomes]
        self.outcomes |= self._store.read(wanted) if self._store else {}
        return [run for run in wanted if run not in self.outcomes]

    def pilot(self, runs: Sequence[Run], sampling: object = None) -> tuple[Identity, Identity]:
        """Train the first few of these, and return what users' code could reach before and after."""
        drawing = self._job.code() | {"data": sampling}
        before, generators = self._state(), generator_states(drawing)
        try:
            self._executor.pilot(self.pending(runs))
        finally:
            after = self._state()
            if self._store:
                self._store.forget_volatile(before, after)
        for path, state in generator_states(drawing).items():
            if generators.get(path, state) != state:
                self._executor.stay_here(f"each would repeat the draws of {path}. Draw from the rng of the run")
        return before, after

    def finish(self, runs: Sequence[Run], spare: int | None = None) -> None:
        """`spare` is the memory that workers may take; by default all that is free."""
        self._executor.finish(self.pending(runs), spare)

    def _receive(self, run: Run, outcome: Outcome) -> None:
        if self._store:
            self._store.write(run, outcome)
        self.outcomes[run] = outcome
        self._show(len(self.outcomes))

    def _state(self) -> Identity:
        # An object that resists description must not stop an audit that has no store.
        with suppress(Exception):
            return flattened(self._job.code()) | model_states(self._job.code())
        return {}
