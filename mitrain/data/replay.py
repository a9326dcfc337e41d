"""Trains a run again, on other examples or with another seed, to check what its learner states about itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from mitrain.data.learner import Output, digest
from mitrain.data.posterior import Posterior
from mitrain.data.sources import Examples
from mitrain.estimate import Floats
from mitrain.randomness import quietly, seed_globals
from mitrain.rows import Positions, is_torch

# During an audit, each `NoisyGradient` passes itself to this function when it is made.
WATCHER: ContextVar[Callable[[Any], None] | None] = ContextVar("watcher", default=None)
_COMPARED_ROWS = 32


@contextmanager
def watching(watcher: Callable[[Any], None]) -> Iterator[None]:
    token = WATCHER.set(watcher)
    try:
        yield
    finally:
        WATCHER.reset(token)


@dataclass(frozen=True)
class Replay:
    """One run, ready to be trained again.

    Attributes:
        train: `train(examples, seed)` yields the learner's `(step, result)` pairs.
        losses: `losses(output, examples)` scores a model.
        ghosts: Returns, for each training example, one that could have taken its place.
        followed: Whether this is one of the few runs whose path is followed.
    """

    train: Callable[[Examples, int], Iterator[tuple[Any, Any]]]
    losses: Callable[[Output, Examples], Floats]
    training: Examples
    ghosts: Callable[[], Examples]
    seed: int
    followed: bool

    @property
    def grouped(self) -> bool:
        return self.training.table.groups is not None

    def outputs(self, examples: Examples, *, same_seed: bool = True) -> Iterator[Output]:
        seed = self.seed if same_seed else int(np.random.default_rng([self.seed, 1]).integers(2**32))
        seed_globals(seed)
        return (Output.of(result) for _, result in self.train(examples, seed))

    def reordered(self, places: Positions | slice) -> Examples:
        """The training examples at these places, which may repeat."""
        return Examples(self.training.table, self.training.positions.reshape(-1)[places])

    def signature(self, output: Output) -> int | None:
        """A digest of a model's numbers, if it has any, and of a few losses, which show what else prediction uses."""
        model = output.trained.hypothesis
        state = list(model.state_dict().values()) if is_torch(model, "nn", "Module") else None
        if state is None and output.key is None and output.weights is None:
            return None
        with quietly():
            seed_globals(0)
            losses = self.losses(output, self.reordered(slice(_COMPARED_ROWS)))
        return digest([output.key, output.weights, state, losses])

    def law_records(self, laws: Sequence[tuple[Posterior, int | None]], *, checked: bool) -> list[dict[str, Any]]:
        """Return records for each checkpoint's posterior and key: the first example's term, and three checks.

        A Gibbs posterior's centre is a sum over examples, so on n copies of one example it is n times that example's
        term, but for a constant. The checks are 1 or 0, or NaN if not made: another seed gives the same law; it gives
        the same draw; swapping the first example for the second, and reordering, moves the law by their terms.
        """
        n = self.training.positions.size
        swapped = np.random.default_rng(self.seed).permutation(np.maximum(np.arange(n), min(1, n - 1)))

        def stated(places: Positions, *, same_seed: bool = True) -> list[tuple[Posterior, int | None]]:
            with quietly(), suppress(Exception):  # A sampler need not work on copies of one example.
                outputs = self.outputs(self.reordered(places), same_seed=same_seed)
                found = [(Posterior.of(output.trained.posterior), output.key) for output in outputs]
                if [law.centre.shape for law, _ in found] == [law.centre.shape for law, _ in laws]:
                    return found
            return [(law._replace(centre=law.centre * np.nan), None) for law, _ in laws]

        firsts, checks = stated(np.full(n, 0)), np.full((len(laws), 3), np.nan)
        further = 4 if checked else 1
        if checked:
            twins, seconds = stated(np.arange(n), same_seed=False), stated(np.full(n, min(1, n - 1)))
            for at, (moved, _) in enumerate(stated(swapped)):
                (law, key), (twin, twin_key) = laws[at], twins[at]
                expected = law._replace(centre=law.centre + (seconds[at][0].centre - firsts[at][0].centre) / n)
                checks[at] = law.agrees(twin), key == twin_key, expected.agrees(moved)
        return [
            law._replace(first=first.centre / n).records() | {"posterior_checks": check, "further_trainings": further}
            for (law, _), (first, _), check in zip(laws, firsts, checks, strict=True)
        ]
