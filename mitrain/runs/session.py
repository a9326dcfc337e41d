"""Gets each run of a job once, from its store or by training it, and shows the progress."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from itertools import combinations, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from mitrain.designs.design import Arrays, Outcome, Run
from mitrain.runs.execution import Executor, Job
from mitrain.runs.identity import Identity, flattened, model_states
from mitrain.runs.store import Store


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Yields `show(done, total, share)`, where `share` of the work is done, by default that of the runs.

    Nothing is drawn where standard error is a file or a pipe.
    """
    console = Console(stderr=True)
    # Without ipywidgets a notebook gets a warning at every refresh, which the report would blame on the learner.
    if not (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal):
        yield lambda *counts: None
        return
    columns = ("Training", BarColumn(), "{task.description} runs,", TimeRemainingColumn(), "left")
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=3600) as bar:
        task = bar.add_task("0", total=1)

        def show(done: int, total: int, share: float | None = None) -> None:
            bar.update(task, description=f"{min(done, total)}/{total}", completed=share or done / total)

        yield show


# How the names begin of the arrays that are held against a new training. Digests are not, since rounding changes them,
# and nor are the learner's own records, which may hold a time or a host.
_COMPARED = (
    *("losses", "train", "test", "gap", "scores", "predictions", "weights", "before_noise", "noise_std", "step"),
    *("statistic", "per_example.", "entropy", "rademacher", "prior_kl"),
)
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-3, 1e-6
# Even the worst nondeterminism makes one run look changed only about one time in ten, so several must.
_MOST_RUNS, _RUNS_TO_REFUSE, _REPEATS = 8, 4, 4


class Session(Executor):
    """`show` is told the number of runs that are done, each time that it grows."""

    def __init__(self, job: Job, store: Store | None, n_jobs: int | None, show: Callable[[int], None]) -> None:
        super().__init__(job, n_jobs)
        self._store, self._show, self._before_check = store, show, Identity()

    def pending(self, runs: Iterable[Run]) -> list[Run]:
        wanted = [run for run in runs if run not in self.outcomes]
        self.outcomes |= self._store.read(wanted) if self._store else {}
        return [run for run in wanted if run not in self.outcomes]

    def confirm(self, job: Job, runs: Iterable[Run]) -> None:
        """Refuse the store if `job` no longer gives those of `runs` that are stored."""
        if self._store:
            with self._watched() as (self._before_check, _):
                _check_unchanged(Executor(job, self.n_jobs), self._store, self._store.present(runs))
            self._store.save_manifest()  # In the current format, whichever it had.

    def pilot(self, runs: Sequence[Run]) -> tuple[Identity, Identity]:
        """Train the first few runs, and return fingerprints of the user's objects from before and after."""
        with self._watched() as (before, after):
            self.time_first(self.pending(runs))
        # What the check of a store changed was changed by training too.
        before, self._before_check = self._before_check or before, {}
        return before, after

    def finish(self, runs: Sequence[Run], spare: int | None = None) -> None:
        with self._watched() if self._store else nullcontext():
            super().finish(self.pending(runs), spare)

    def receive(self, run: Run, outcome: Outcome) -> None:
        if self._store:
            self._store.write(run, outcome)
        self.outcomes[run] = outcome
        self._show(len(self.outcomes))

    @contextmanager
    def _watched(self) -> Iterator[tuple[Identity, Identity]]:
        before, after = self._state(), Identity()
        try:
            yield before, after
        finally:
            after |= self._state()
            if self._store:
                self._store.forget_volatile(before, after)

    def _state(self) -> Identity:
        # An object that resists description must not stop an audit that has no store.
        with suppress(Exception):
            return flattened(self.job.code()) | model_states(self.job.code())
        return {}


def _check_unchanged(executor: Executor, store: Store, runs: Sequence[Run]) -> None:
    """Train a stored run again. Only if it differs are more trainings spent, to learn how much the learner varies."""
    # Designs record different arrays, so all runs come from one: the first that has enough.
    counts = Counter(run.design for run in runs)
    design = max(counts, key=lambda name: min(counts[name], _RUNS_TO_REFUSE), default=None)
    runs = [run for run in runs if run.design == design]
    changed: dict[Run, tuple[Outcome, list[Outcome]]] = {}
    whole = (item for run in runs for item in store.read([run]).items())
    for tried, (run, stored) in enumerate(islice(whole, _MOST_RUNS), start=1):
        repeats: list[Outcome] = []
        while not repeats or (len(repeats) < _REPEATS and _changed(stored, repeats)):
            # The other runs of a batch change its rounding, which training may magnify.
            size = executor.job.batch(run)[0] if len(repeats) == 1 else None
            repeats.append(executor.train(list(dict.fromkeys([run, *runs]))[: size or 1]))
        if _changed(stored, repeats):
            changed[run] = stored, repeats
        elif tried == 1:
            return
        if len(changed) == _RUNS_TO_REFUSE:
            break
    if not changed or len(changed) < min(tried, _RUNS_TO_REFUSE):
        return
    for run, (stored, repeats) in changed.items():
        # With fewer runs to go by, each needs more repeats.
        while len(repeats) < _REPEATS * _RUNS_TO_REFUSE // len(changed) and _changed(stored, repeats):
            repeats.append(executor.train([run]))
    # Some nondeterminism shows only between processes, such as the order of a set of strings.
    others = [executor.in_new_process(list(changed))]
    if any(_changed(outcome, changed[run][1]) for run, outcome in others[0].items()):
        others += [executor.in_new_process(list(changed)) for _ in range(_REPEATS - 1)]
    for run, (stored, repeats) in changed.items():
        elsewhere = [outcomes[run] for outcomes in others if run in outcomes]
        # If all of them give the stored result, the change may just not have reached them.
        if any(_changed(stored, [outcome]) for outcome in elsewhere):
            repeats += elsewhere
    if set.intersection(*(_changed(stored, repeats) for stored, repeats in changed.values())):
        raise store.refusal(
            f"the result of {next(iter(changed))} when it is trained again, so the learner, the loss, the data or "
            "something that they use has changed"
        )


def _changed(stored: Outcome, repeats: Sequence[Outcome]) -> set[str]:
    """What is further from every repeat than rounding, or twice the spread of the repeats, explains."""
    old, *new = map(_compared, (stored, *repeats))
    names = set()
    for name in set(old).intersection(*new):
        rounding = _RELATIVE_ROUNDING * _distance(old[name], np.zeros_like(old[name])) + _ABSOLUTE_ROUNDING
        spread = max((_distance(one[name], other[name]) for one, other in combinations(new, 2)), default=0)
        if min(_distance(old[name], repeat[name]) for repeat in new) > rounding + 2 * spread:
            names.add(name)
    return names


def _compared(outcome: Outcome) -> Arrays:
    """A run's arrays over all checkpoints, and their means, which show a change that the noise of each row hides."""
    last, found = outcome[-1], Arrays()
    for name in (name for name in last if name.startswith(_COMPARED) and last[name].dtype.kind in "biuf"):
        values = np.concatenate([arrays[name].reshape(-1) for arrays in outcome if name in arrays]).astype(float)
        found[name] = np.where(np.isfinite(values), values, 0)
    if "mask" in last and "losses" in last:
        losses, mask = last["losses"].astype(float), last["mask"]
        found["losses on trained rows"] = losses[mask == 1] if losses.ndim == 1 else losses[np.arange(len(mask)), mask]
    return found | {f"mean of {name}": np.abs(values).mean() for name, values in found.items() if values.size}


def _distance(one: NDArray[Any], other: NDArray[Any]) -> float:
    return float(np.abs(one - other).sum() / max(one.size, 1)) if one.shape == other.shape else np.inf
