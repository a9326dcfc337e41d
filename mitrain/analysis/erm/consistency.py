"""Searches small samples for a violation of global consistency, and shrinks the one that it finds."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mitrain.analysis.erm.fitting import Learner, Pool
from mitrain.analysis.erm.information import CONSISTENT_RULES
from mitrain.analysis.erm.problem import Problem
from mitrain.errors import RunError
from mitrain.learners.vc.hypothesis_class import Flags
from mitrain.rows import as_array, take

# Sizes of the longer list, smallest first, so that the first violation is already easy to read.
SIZES = (3, 4, 6, 8, 12, 20, 32, 64)
TRIES_PER_SIZE = 24


@dataclass(frozen=True)
class Counterexample:
    """The ERM returns `output` on `sample`, but not on `longer`, which has the same points and is labelled by it.

    Examples are pairs (x, y).
    """

    sample: tuple[tuple[Any, float], ...]
    output: str
    longer: tuple[tuple[Any, float], ...]
    second_output: str

    def __str__(self) -> str:
        second = "a different one" if self.second_output == self.output else self.second_output
        return (
            f"On {_listed(self.sample)} it returns {self.output}. On {_listed(self.longer)}, which that output labels, "
            f"it returns {second}."
        )


@dataclass(frozen=True)
class Consistency:
    """`tried` samples were searched. Finding no counterexample proves nothing; `proven` says that a proof exists."""

    tried: int
    proven: bool
    counterexample: Counterexample | None

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        found = stored["counterexample"]
        lists = found and {name: tuple(map(tuple, found[name])) for name in ("sample", "longer")}
        return cls(stored["tried"], stored["proven"], found and Counterexample(**found | lists))

    def __str__(self) -> str:
        if self.counterexample:
            return f"violated. {self.counterexample}"
        if not self.tried:
            return "not tested: the ERM raised on every small sample"
        return f"{'holds by construction; ' if self.proven else ''}no violation in {self.tried} tries"


def search(problem: Problem, rng: np.random.Generator) -> Consistency:
    tried, proven = 0, problem.tie_break in CONSISTENT_RULES
    limit = getattr(problem.hypothesis_class, "_noisy_limit", np.inf)
    for size in sorted({int(min(size, problem.examples.available, 2 * limit)) for size in SIZES}):
        for attempt in range(TRIES_PER_SIZE // 4 if proven else TRIES_PER_SIZE):
            pool = problem.examples.draw(size, rng)
            # The definition covers all labels, and noise is what makes ties.
            if attempt % 2 and problem.random_labels and problem.examples.binary and size <= 12:
                pool = Pool(pool.inputs, rng.integers(2, size=size))
            original = rng.permutation(size) < max(size // 2, min(2, size - 1))
            try:
                found = _violation(problem.learner, pool, original, rng)
            except RunError:
                continue  # An ERM that cannot handle tiny samples may still handle those of the audit.
            tried += 1
            if found:
                return Consistency(tried, False, _shrunk(found, problem.learner, pool, original, rng))
    return Consistency(tried, proven, None)


def _violation(learner: Learner, pool: Pool, original: Flags, rng: np.random.Generator) -> Counterexample | None:
    """Fit the `original` rows, and then the whole pool as that output labels it. None if the two outputs agree."""
    first = learner.fit(pool, [np.flatnonzero(original)[None]], rng, by_cell=False)
    relabelled = Pool(pool.inputs, first.predictions[0].astype(pool.y.dtype))
    second = learner.fit(relabelled, [np.arange(len(original))[None]], rng, by_cell=False)
    if first.keys[0] == second.keys[0]:
        return None
    sample = _examples(pool.take(np.flatnonzero(original)))
    return Counterexample(sample, first.first(), _examples(relabelled), second.first())


def _shrunk(
    found: Counterexample, learner: Learner, pool: Pool, original: Flags, rng: np.random.Generator
) -> Counterexample:
    """Drop each point without which the violation remains."""
    for point in reversed(range(len(original))):
        kept = np.delete(np.arange(len(original)), point)
        with suppress(RunError):
            if original[kept].any() and (smaller := _violation(learner, pool.take(kept), original[kept], rng)):
                found, pool, original = smaller, pool.take(kept), original[kept]
    return found


def _examples(pool: Pool) -> tuple[tuple[Any, float], ...]:
    """Each x as a number or a list of numbers where it is one, and otherwise as text."""
    examples = []
    for row, label in enumerate(pool.y.tolist()):
        single = take(pool.inputs, np.array([row]))
        x = as_array(single.toarray() if hasattr(single, "toarray") else single)
        numeric = x.dtype.kind in "biuf" and np.isfinite(x).all()
        examples.append((x.squeeze().tolist() if numeric else str(x[0]), label))
    return tuple(examples)


def _listed(examples: tuple[tuple[Any, float], ...]) -> str:
    def text(x: Any) -> str:
        if isinstance(x, list):
            return "(" + ", ".join(map(text, x[:6])) + (", …)" if len(x) > 6 else ")")
        return repr(x[:40]) if isinstance(x, str) else f"{x:.6g}"

    return "{" + ", ".join(f"{text(x)} → {y:.6g}" for x, y in examples) + "}"
