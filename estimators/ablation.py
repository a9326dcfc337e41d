"""Switch off three diagnostics of `ksg` in turn, and count what that changes in `ksg_shapes` and `ksg_held_out`.

    python estimators/ablation.py [REPEATS]

Problems of 2,000 draws get half of the repeats, and those of 5,000 a fifth.
"""

from __future__ import annotations

import pkgutil
import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
from cases import ksg_held_out, ksg_shapes
from scorecard import print_table

from mitrain.estimate import Estimate

# Each diagnostic, and what it returns when it sees nothing.
DIAGNOSTICS = {
    f"mitrain.estimators.{name}": blind
    for name, blind in {
        "knn.wide.sides_with_detail": 0,
        "knn.wide.sufficient": True,
        "normal._curved": False,
    }.items()
}
TITLES = ("detail", "leftover", "the Gaussian form's test of curvature")


def watched(arguments: tuple[Any, ...]) -> tuple[Estimate, set[str]]:
    """The usual result, and the diagnostics that saw something. No other can have mattered."""
    fired = set()

    def watch(name: str) -> Any:
        original = pkgutil.resolve_name(name)

        def diagnostic(*inputs: Any) -> Any:
            if (seen := original(*inputs)) != DIAGNOSTICS[name]:
                fired.add(name)
            return seen

        return patch(name, diagnostic)

    with ExitStack() as stack:
        for name in DIAGNOSTICS:
            stack.enter_context(watch(name))
        return ksg_shapes.estimator(*arguments), fired


def main(repeats: int = 10) -> None:
    trials = misses = 0
    added: dict[str, Counter[str]] = {name: Counter() for name in DIAGNOSTICS}
    for index, case in enumerate([*ksg_shapes.cases(), *ksg_held_out.cases()]):
        rng = np.random.default_rng(index)
        for _ in range(repeats * 1000 // len(case.draw(rng)[0][0])):
            arguments, truth = case.draw(rng)
            usual, fired = watched(arguments)
            missed = not usual.low <= truth <= usual.high
            trials, misses = trials + 1, misses + missed
            for name in fired:
                with patch(name, return_value=DIAGNOSTICS[name]):
                    found = ksg_shapes.estimator(*arguments)
                added[name][case.name] += (not found.low <= truth <= found.high) - missed
    print(f"With every diagnostic, {misses} of {trials} intervals miss the truth.")
    rows = [
        [title, f"{added[name].total():+d}", "; ".join(case for case, _ in (+added[name]).most_common(2))]
        for title, name in zip(TITLES, DIAGNOSTICS, strict=True)
    ]
    print_table(["Switched off", "Further misses", "Mostly in"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
