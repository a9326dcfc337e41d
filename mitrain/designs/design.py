"""What a design is: its runs, the examples and seed of each, and the record that they add up to.

Every random choice has its own stream, keyed by the audit's seed and the run's index. No choice depends on how many
runs there are or on where they execute, and the learner's seed is independent of its training set.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.data.sources import Examples, Source
from mitrain.estimate import Floats, Risks
from mitrain.estimators.intervals import Limits as Limits
from mitrain.findings import Findings
from mitrain.rows import Positions

Arrays = dict[str, NDArray[Any]]
# One run's arrays at each of its checkpoints. What belongs to the whole run is in the last.
Outcome = list[Arrays]
Mask = NDArray[np.uint8]

DATA, MASK, LEARNER, TEST = range(4)


class Run(NamedTuple):
    """One training. A repeat has the sample of its original and another seed, which shows whether seeds matter."""

    design: str
    sample: int
    mask: int | None = None
    repeat: bool = False

    def __str__(self) -> str:
        mask = "" if self.mask is None else f"-mask-{self.mask}"
        return f"{self.design}-{self.sample}{mask}" + ("-repeat" if self.repeat else "")


@dataclass(frozen=True)
class Draw:
    """One run's examples.

    Attributes:
        training: What the learner gets.
        scored: Gives the parts whose losses are taken. Per-example records are kept of the first.
        mask: The bits that chose the training set, where there are any.
    """

    training: Examples
    scored: Callable[[], Sequence[Examples]]
    mask: Mask | None = None

    def scored_positions(self) -> Positions:
        return np.concatenate([part.positions.reshape(-1) for part in self.scored()])


@dataclass(frozen=True)
class Memberships:
    """K pools of P examples, each scored by M runs that trained on some of them.

    Attributes:
        member, losses: (K, M, P): whether the run trained on the example, and its loss there.
        rows: (K, P) positions in the table, or in the list of groups.
        share: The chance that a run trains on a given example.
        paired: Whether examples 2i and 2i + 1 are a pair, of which every run trains on exactly one.
        rounds: The independent stretches that the M runs of a pool fall into, or 0 if there are too few.
        round_size: How many consecutive runs share out the examples between them, and so depend on each other.
        enumerated: Whether the M runs are all possible training sets, each once.
        scores: (K, M, P), where the record has any.
    """

    member: NDArray[np.bool_]
    losses: Floats
    rows: NDArray[np.int64] | None
    share: float
    paired: bool
    rounds: int
    round_size: int = 1
    enumerated: bool = False
    scores: NDArray[np.float32] | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Record(ABC):
    """All runs of one design, as arrays whose first axes are the design's `shape`.

    Attributes:
        n: The examples in each training set.
        keys: Integers, equal for equal outputs.
        records: By name, the values of `record=` for each example, and the arrays of `Trained(records=)`.
        scores: Laid out like the losses of a design with memberships: the logit of each example's label, or its
            residual. None if a model gave none.
    """

    holds_out: ClassVar[bool] = True
    """Whether a table's test rows are never trained on."""
    score_quantity: ClassVar[str | None] = None
    """The key of the information that an attack on its `scores` shows."""

    n: int
    keys: NDArray[np.int64] | None = None
    records: dict[str, NDArray[Any]] = field(default_factory=dict)
    scores: NDArray[np.float32] | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.summary})"

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def summary(self) -> str:
        """The runs in a few words, for a heading."""

    @abstractmethod
    def risks(self, *, limits: Limits | None, deterministic: bool, confidence: float) -> Risks:
        """The mean training loss, test loss and gap, of a loss within `limits`."""

    def measure(self, findings: Findings) -> None:  # noqa: B027
        """Add the quantities and theorem inputs that follow from this record alone."""

    def sizes(self) -> dict[str, Any]:
        """Its part of the `setup` in a report's JSON."""
        return {}

    def memberships(self) -> Memberships | None:
        """None unless the same examples are scored both by runs that trained on them and by runs that did not."""
        return None

    def runs_to_halve(self, confidence: float) -> int:
        """The further runs that would halve its intervals."""
        return 3 * self.count

    def scored_alike(self, available: int | None) -> Iterable[tuple[NDArray[np.int64], Floats]]:
        """Keys and losses of runs that were scored on the same examples, where equal keys need equal losses."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Design(ABC):
    """A subclass adds its sizes as fields with defaults. Stores and plans keep those fields by name.

    Class attributes:
        name: Begins its runs' names, and is its key in reports.
        stream: Keys its random streams, so each design needs its own. Stores depend on it.
        holds_out: As in its `Record`.
        keeps_output: Whether each run's W, and what the learner states of it, is kept.
        bytes_per_example: The least that a run records, for the memory guard.
        exhaustive: Whether it enumerates its training sets, which is exact only if seeds do not matter.
    """

    name: ClassVar[str]
    stream: ClassVar[int]
    holds_out: ClassVar[bool] = True
    keeps_output: ClassVar[bool] = False
    bytes_per_example: ClassVar[int] = 8
    exhaustive = False

    n: int
    seed: int = field(default=0, compare=False)

    def fitted(self, available: int | None, unit: str) -> Self:
        """Return the design for a table of `available` examples, or None for a sampling function. Refuse bad sizes."""
        return self

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The number of samples, then of masks on each if it has masks."""

    @abstractmethod
    def prefix(self, done: Container[Run]) -> Self:
        """Return the largest design with the same first runs, all of which are done. It may have no runs."""

    @abstractmethod
    def pool(self, run: Run, source: Source) -> Examples:
        """The examples that all runs of one sample share."""

    @abstractmethod
    def draw(self, run: Run, pool: Examples, source: Source) -> Draw: ...

    @abstractmethod
    def kept_losses(self, losses: Floats, predictions: NDArray[Any] | None) -> Arrays:
        """Return the arrays to store, from the losses and predictions of `Draw.scored`, its parts joined."""

    def rows(self, run: Run, scored: Positions) -> Positions | None:
        """Return the table positions to store with a run, since numpy's streams may change between releases."""
        return None

    def ghosts(self, draw: Draw, source: Source, rng: np.random.Generator) -> Examples | None:
        """Return, for each training example, one that could have taken its place. The path bounds need these."""
        return None

    @abstractmethod
    def record(self, found: Sequence[Arrays], last: Sequence[Arrays], **shared: Any) -> Record:
        """The record from each run's arrays at one checkpoint, and at its last, which holds its `mask` and `rows`.

        `shared` are the fields of `Record` itself.
        """

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def settled(self, first: Outcome) -> Self:
        """The design with any size that was left open chosen from its first run."""
        return self

    def deciding_runs(self, repeats: Sequence[Run]) -> list[Run]:
        """Return the runs that `extended` looks at, which may include some of the layout's `repeats`."""
        return []

    def extended(self, outcomes: Mapping[Run, Outcome]) -> Self:
        """The design with any further `probes` that its finished runs and their repeats call for."""
        return self

    def probes(self) -> list[Run]:
        """Further trainings that check the learner, and are no part of its `count`."""
        return []

    def probed(self, record: Record, found: Sequence[Arrays]) -> Record:
        """The record with what all of its `probes` showed."""
        return record

    def runs(self) -> list[Run]:
        return [Run(self.name, *index) for index in np.ndindex(self.shape)]

    def first_runs(self, most: int) -> list[Run]:
        """Return up to `most` runs of the first sample, or the first `most` samples if there are no masks."""
        *outer, last = self.shape
        return [Run(self.name, *index) for index in np.ndindex(*(min(size, 1) for size in outer), min(last, most))]

    def run_seed(self, run: Run) -> int:
        return int(self._stream(LEARNER, run.sample, run.mask or 0, int(run.repeat)).generate_state(1)[0])

    def rng(self, purpose: int, *index: int) -> np.random.Generator:
        return np.random.default_rng(self._stream(purpose, *index))

    def _stream(self, purpose: int, *index: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(purpose, self.stream, *index))


def leading(runs: Iterable[Run], done: Container[Run]) -> int:
    """How many of the runs are done before the first that is not."""
    return sum(1 for _ in takewhile(done.__contains__, runs))


def stacked(found: Sequence[Arrays], name: str) -> NDArray[Any] | None:
    """One array from all runs, or None unless every run has it in the same shape."""
    shapes = {arrays[name].shape if name in arrays else None for arrays in found}
    return np.array([arrays[name] for arrays in found]) if len(shapes) == 1 and None not in shapes else None


def design_name(name: str) -> str:
    """Return a design's key as sentences spell it."""
    return name.replace("_", "-")
