"""Grade an estimator on a problem whose true information is known."""

from __future__ import annotations

import math
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mitrain.estimate import Estimate

Estimator = Callable[..., Estimate | float]
Problem = tuple[tuple[Any, ...], float]
BARE = "no interval"


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of the scorecard.

    Attributes:
        name: The problem and its size. It also seeds the draws.
        draw: Returns the estimator's positional arguments and the true information of one repeat.
        estimator: What is graded.
        peers: Other estimators by name, given the same arguments. Only their error and time are shown.
        clean: Every result must be an `estimate` without a warning.
        quick: Cheap enough for the test suite.
        effort: Multiplies the repeats. Errors that are chi-square need more to pin down their RMS.
        nats: Whether the truth is information. Any other number has no scale but its interval's width.
    """

    name: str
    draw: Callable[[np.random.Generator], Problem]
    estimator: Estimator
    peers: Mapping[str, Estimator] = field(default_factory=dict)
    clean: bool = False
    quick: bool = False
    effort: int = 1
    nats: bool = True


@dataclass(frozen=True, kw_only=True)
class Grade:
    """How one estimator did over the repeats of one case.

    Attributes:
        covered: The share of intervals that hold the truth. `upper` and `lower` results are judged on their one side.
        above: The share of results that could feed a bound although the truth is above `high`.
        width: Mean width over RMS error, among results of kind `estimate`.
        unflagged: Results of kind `estimate`, without a warning, that miss by more than max(0.05, 20%) outside
            their interval. For a number that is not information: by more than the interval's width.
        seconds: Median CPU time of a call.
    """

    repeats: int
    truth: float
    bias: float
    error: float
    covered: float
    above: float
    width: float
    unflagged: int
    warned: int
    kinds: Counter[str]
    seconds: float

    @property
    def has_intervals(self) -> bool:
        """False for an estimator that returns bare numbers, which is graded on its error alone."""
        return BARE not in self.kinds

    def faults(self, *, clean: bool = False) -> list[str]:
        """The standards that were missed, at a nominal 95%."""
        standards = {
            "coverage under 90%": self.covered < 0.90,
            "truth above the interval in over 7%": self.above > 0.07,
            "wider than 6 RMS errors": self.width > 6,
            "a gross miss without a warning": self.unflagged > 0,
            "not a plain estimate": clean and (self.warned > 0 or set(self.kinds) != {"estimate"}),
        }
        return [standard for standard, missed in standards.items() if missed and self.has_intervals]


def run(case: Case, *, repeats: int = 200, seed: int = 0) -> tuple[Grade, dict[str, Grade]]:
    """Grade a case's estimator and its peers on the same draws."""
    estimators = [case.estimator, *case.peers.values()]
    trials: list[list[tuple[Estimate, float, float]]] = [[] for _ in estimators]
    for repeat in range(repeats * case.effort):
        arguments, truth = case.draw(np.random.default_rng([seed, zlib.crc32(case.name.encode()), repeat]))
        for estimator, record in zip(estimators, trials, strict=True):
            start = time.process_time()
            result = estimator(*arguments)
            seconds = time.process_time() - start
            if not isinstance(result, Estimate):
                result = Estimate(float(result), -math.inf, math.inf, "estimate", method=BARE)
            record.append((result, truth, seconds))
    own, *others = (grade(record, nats=case.nats) for record in trials)
    return own, dict(zip(case.peers, others, strict=True))


def grade(trials: list[tuple[Estimate, float, float]], *, nats: bool = True) -> Grade:
    """Summarize (result, truth, seconds) triples."""
    results = [result for result, _, _ in trials]
    truth = np.array([truth for _, truth, _ in trials])
    value, low, high = np.array([(result.value, result.low, result.high) for result in results]).T
    kind = np.array([BARE if result.method == BARE else result.kind for result in results])
    warned = np.array([bool(result.warnings) for result in results])
    plain = (kind == "estimate") & ~(warned & np.isinf(high))  # One that disowns its upper end has no width to grade.
    rounding = 1e-9
    too_high = (kind != "upper") & ~(low <= truth + rounding)
    too_low = (kind != "lower") & ~(truth <= high + rounding)
    error = value - truth
    outside = np.maximum(low - truth, truth - high)
    gross = np.maximum(0.05, 0.2 * truth) if nats else high - low
    # A ratio from a handful of results would grade the noise in their RMS error.
    enough = plain.sum() >= min(30, len(trials)) and error[plain].any()
    return Grade(
        repeats=len(trials),
        truth=float(truth.mean()),
        bias=float(error.mean()),
        error=math.sqrt(np.mean(error**2)),
        covered=float(np.mean(~too_high & ~too_low)),
        above=float(too_low.mean()),
        width=float(np.mean((high - low)[plain]) / math.sqrt(np.mean(error[plain] ** 2))) if enough else math.nan,
        unflagged=int(np.sum(plain & ~warned & (outside > gross))),
        warned=int(warned.sum()),
        kinds=Counter(kind.tolist()),
        seconds=float(np.median([seconds for _, _, seconds in trials])),
    )
