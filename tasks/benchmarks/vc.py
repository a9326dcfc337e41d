"""Times the ERM audit on thresholds, beside a Python loop over the same masks, and then on each other class.

python -m tasks.benchmarks.vc
"""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import entropy

import mitrain
from mitrain.learners.vc import Halfspaces, Intervals, Rectangles, Stumps, Thresholds
from tasks.output import print_table

NOISE = 0.1
CLASSES = (
    (Intervals(7), 700),
    (Stumps(40), 300),
    (Rectangles(2), 100),
    (Rectangles(2), 1000),
    (Rectangles(4), 60),
    (Halfspaces(2), 100),
    (Halfspaces(3), 100),
)


def loop_over_masks(x: Any, y: Any) -> float:
    """The CMI of one supersample of shape (n, 2), with a lean numpy ERM called once for each mask."""
    pairs, gains = np.arange(len(x)), 2 * y - 1
    outputs: Counter[float] = Counter()
    for bits in itertools.product((0, 1), repeat=len(x)):
        mask = np.array(bits)
        points = x[pairs, mask]
        order = points.argsort()[::-1]
        saved = gains[pairs, mask][order].cumsum()
        best = saved.argmax()
        outputs[points[order[best]] if saved[best] > 0 else np.inf] += 1
    return float(entropy(list(outputs.values())))


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median CPU time, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return float(np.median(seconds)), result


def main() -> None:
    supersamples = []

    def recorded(size: int, rng: np.random.Generator) -> Any:
        """The audit draws a supersample as 2n rows, of which 2i and 2i + 1 are pair i."""
        x, y = Thresholds().synthetic(noise=NOISE)(size, rng)
        if size == 40:
            supersamples.append((x.reshape(20, 2), y.reshape(20, 2)))
        return x, y

    mitrain.audit_erm("thresholds", n=2, n_supersamples=1)
    fast, report = timed(lambda: mitrain.audit_erm("thresholds", recorded, n=20, n_masks="all", n_supersamples=1), 5)
    slow, cmi = timed(lambda: loop_over_masks(*supersamples[0]))
    np.testing.assert_allclose(report.information["cmi"].value, cmi)
    options = {"n": 10_000, "noise": NOISE, "n_masks": 1000, "n_supersamples": 1, "n_jobs": 1}
    sampled, _ = timed(lambda: mitrain.audit_erm("thresholds", **options), 3)
    rows = [
        ("thresholds, all 2^20 masks of one supersample", 20, fast),
        ("a Python loop over those masks, for the CMI alone", 20, slow),
        ("thresholds, 1,000 masks of one supersample", "10,000", sampled),
    ]
    for kind, n in CLASSES:
        seconds, _ = timed(lambda kind=kind, n=n: mitrain.audit_erm(kind, n=n, noise=NOISE, n_jobs=1))
        rows.append((f"`{kind}`, default settings", f"{n:,}", seconds))
    print_table(["Audit", "n", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
