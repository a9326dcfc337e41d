"""Measures what workers gain and what a store costs, and that a store survives being killed.

python -m tasks.benchmarks.stores [workers] [kills] [growth] [large] [table]
"""

from __future__ import annotations

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mitrain
from tasks.output import print_table

Rows = Iterator[tuple[str, str]]
MITRAIN = [sys.executable, "-m", "mitrain"]
KILLED_TASK = """
import os, time, numpy as np
data, loss, n, n_masks, n_resamples = np.linspace(0, 1, 200), "absolute", 50, 60, 60
def fit(sample, rng):
    draw = rng.random()
    with open(os.environ["TRAINING_LOG"], "a") as log:
        print(draw, file=log)
    time.sleep(0.05)
    return sample.mean() + draw / 10
"""


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*arguments: Any) -> str:
    """The time and the peak memory of one mitrain command."""
    start = time.perf_counter()
    process = subprocess.Popen([*MITRAIN, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"mitrain {arguments[0]} failed")
    return f"{time.perf_counter() - start:.1f} s and {usage.ru_maxrss / 1e6:.2f} GB"


def workers(folder: Path) -> Rows:
    def fit(sample: Any, rng: np.random.Generator) -> float:
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        return float(sample.mean())

    def timed(**options: Any) -> float:
        return seconds(lambda: mitrain.rerun(fit, np.arange(1000.0), loss="squared", n_resamples=150, **options))

    one, stored, two = timed(n_jobs=1), timed(n_jobs=1, store=folder / "one"), timed(n_jobs=2)
    yield "Two workers against one, on fits of 50 ms, with their start", f"{one / two:.2f} times as fast"
    yield "A store, on those fits", f"{stored / one - 1:+.1%} in time"


def kills(folder: Path) -> Rows:
    task, log, store = folder / "task.py", folder / "log", folder / "killed"
    task.write_text(KILLED_TASK)
    call = [*MITRAIN, "run", str(task), "--json", "--jobs", "1"]
    environment = os.environ | {"TRAINING_LOG": str(log)}
    expected = json.loads(subprocess.check_output(call, env=environment))
    plan = mitrain.plan(200, folder / "plan", n=50, n_masks=60, n_resamples=60)
    seeds = {job["name"]: job["seed"] for job in (json.loads(path.read_text()) for path in plan)}
    draws = {name: str(np.random.default_rng(seed).random()) for name, seed in seeds.items()}
    clock, repeated, killed = random.Random(0), 0, 0
    for attempt in range(21):
        saved = {draws.get(path.stem) for path in store.glob("runs/*.npz")}
        log.write_text("")
        process = subprocess.Popen([*call, "--store", str(store)], env=environment, stdout=subprocess.PIPE)
        if attempt < 20:
            # Every fourth kill may land in the start-up, and the others among the runs.
            while attempt % 4 and not log.stat().st_size and process.poll() is None:
                time.sleep(0.005)
            time.sleep(clock.uniform(0, 1))
            process.kill()
        output, _ = process.communicate()
        killed += process.returncode == -signal.SIGKILL
        repeated += len(saved & set(log.read_text().split()))
    same = "the same" if json.loads(output) == expected else "ANOTHER"
    yield f"An audit that is killed {killed} times", f"{same} report; {repeated} saved runs trained again"


def growth(folder: Path) -> Rows:
    def audit(runs: int, store: Path) -> None:
        options = {"n": 100, "n_supersamples": runs // 100, "n_masks": 100, "n_resamples": 0, "n_jobs": 1}
        mitrain.audit(lambda s, rng: s.mean(), np.arange(1000.0), loss=lambda w, s: s > w, store=store, **options)

    audit(100, folder / "warm")
    for runs in (1000, 3000, 10_000):
        elapsed = seconds(lambda runs=runs: audit(runs, folder / str(runs)))
        tracemalloc.start()
        mitrain.load(folder / str(runs))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield f"A store of {runs:,} runs", f"{elapsed / runs * 1000:.2f} ms and {peak / runs / 1000:.1f} kB a run"


def large(folder: Path) -> Rows:
    def fit(sample: Any, rng: np.random.Generator) -> Callable[[Any], Any]:
        error = np.full(100_000, 0.25)
        error[sample[0]] = 0.2
        return lambda rows: (rows % 2) ^ (rng.random(len(rows)) < error[rows])

    rows = np.arange(100_000)
    mitrain.rerun(fit, (rows, rows % 2), n=50_000, n_masks=40, n_resamples=0, store=folder / "large")
    yield "`mitrain report` on 200 runs at n = 50,000", command("report", folder / "large")


def table(folder: Path) -> Rows:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100_000, 20)).round(4)).add_prefix("x")
    frame = frame.assign(**{f"c{i}": rng.choice(list("abcdefgh"), 100_000) for i in range(5)})
    frame.assign(label=frame["x0"] + rng.normal(size=100_000) > 0).to_csv(folder / "t.csv", index=False)
    options = ["--target", "label", "--model", "logistic", "--n", 5000, "--jobs", 1, "--out", folder / "t.html"]
    yield "`mitrain audit` on 100,000 × 26 cells at n = 5,000", command("audit", folder / "t.csv", *options)


def measured(names: list[str]) -> Rows:
    parts = {part.__name__: part for part in (workers, kills, growth, large, table)}
    for name in names or parts:
        with tempfile.TemporaryDirectory() as scratch:
            yield from parts[name](Path(scratch))


if __name__ == "__main__":
    print_table(["Case", "Result"], measured(sys.argv[1:]))
