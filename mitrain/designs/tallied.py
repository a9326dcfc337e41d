"""The ERM audit's supersample design. An exact ERM solves all masks at once, so a run is a whole supersample."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.designs.design import Arrays, Limits, Mask, Record, Run, leading
from mitrain.designs.supersample import Supersample
from mitrain.estimate import Floats, Risks
from mitrain.estimators.intervals import averaged, mean_of

# The search for a violation of global consistency.
CONSISTENCY = Run("consistency", 0)


@dataclass(frozen=True, kw_only=True)
class Tally:
    """The results of one supersample under all of its masks.

    Attributes:
        keys: Each mask's output. None after an enumeration, where `entropy` says all.
        outputs, entropy: The number of distinct outputs, and the entropy of their frequencies.
        seed_entropy: The plug-in entropy of the output under one mask, which errs low. 0 if no seed mattered.
        e_cmi: Its exact value after an enumeration. Otherwise `masks` (M, v) and `losses` (M, v, 2) hold the v pairs
            whose losses vary; the others carry no information.
        shortfalls: For each fit that was checked, its total training loss less the least that was found.
        outside: Whether some output predicts on the supersample as no member of the class does.
        beaten: Whether a fit to random labels was shown not to be exact.
    """

    keys: NDArray[np.int64] | None = None
    outputs: int
    entropy: float
    seed_entropy: float
    by_predictions: bool
    e_cmi: float | None = None
    masks: Mask
    losses: NDArray[Any]
    train: float
    gap: float
    label_mean: float
    label_variance: float
    shortfalls: Floats
    outside: bool
    rademacher: float | None = None
    beaten: bool = False
    reference_moments: Floats | None = None
    prior_kl: float | None = None


Tallies = Sequence[Tally]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TalliedRuns(Record):
    """A `Tally` for each supersample, and as JSON the result of the consistency search, if it has finished."""

    tallies: Tallies
    n_masks: int
    consistency: str | None = None

    @property
    def count(self) -> int:
        return len(self.tallies) * self.n_masks

    @property
    def exact(self) -> bool:
        """Whether all masks were enumerated, and no seed mattered."""
        return all(tally.keys is None for tally in self.tallies)

    @property
    def summary(self) -> str:
        supersamples = "1 supersample" if len(self.tallies) == 1 else f"{len(self.tallies):,} supersamples"
        return f"{supersamples} × {'all ' if self.exact else ''}{self.n_masks:,} masks"

    def sizes(self) -> dict[str, Any]:
        return {"n_supersamples": len(self.tallies), "n_masks": self.n_masks, "all_masks": self.exact}

    def risks(self, *, limits: Limits | None, deterministic: bool, confidence: float) -> Risks:
        train, gap = np.array([(tally.train, tally.gap) for tally in self.tallies]).T
        own, test = (averaged(values, confidence, most=1) for values in (train, train + gap))
        return Risks(own, test, mean_of(gap, confidence=confidence, limits=(-1, 1)))


@dataclass(frozen=True, kw_only=True)
class Tallied(Supersample):
    @classmethod
    def of_run(cls, run: Run, *, n: int, seed: int) -> Self:
        """Return a design with the masks that a run's name states."""
        exhaustive = run.design == "enumerated"
        return cls(n=n, seed=seed, exhaustive=exhaustive, n_masks=2**n if exhaustive else int(run.design.split("-")[1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_supersamples,)

    def runs(self) -> list[Run]:
        """Runs under other masks have other names, so one store can hold them all."""
        masks = "enumerated" if self.exhaustive else f"masks-{self.n_masks}"
        return [Run(masks, index) for index in range(self.n_supersamples)]

    def first_runs(self, most: int) -> list[Run]:
        """None are trained twice, since each tally tests the seeds itself."""
        return []

    def probes(self) -> list[Run]:
        return [CONSISTENCY]

    def prefix(self, done: Container[Run]) -> Self:
        return replace(self, n_supersamples=leading(self.runs(), done))

    def record(self, found: Sequence[Arrays], last: Sequence[Arrays], **shared: Any) -> TalliedRuns:
        fields: list[dict[str, Any]] = [{k: v if v.ndim else v.item() for k, v in run.items()} for run in found]
        return TalliedRuns(n=self.n, tallies=[Tally(**each) for each in fields], n_masks=self.n_masks)

    def probed(self, record: Record, found: Sequence[Arrays]) -> Record:
        assert isinstance(record, TalliedRuns)
        return replace(record, consistency=str(found[0]["json"]))
