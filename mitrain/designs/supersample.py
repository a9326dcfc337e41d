"""The supersample design: n pairs of examples, of which a mask of fair bits picks one member each to train on."""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import whole
from mitrain.data.sources import Examples, Source, Table
from mitrain.designs.design import DATA, MASK, Arrays, Design, Draw, Mask, Memberships, Record, Run, leading, stacked
from mitrain.errors import InputError
from mitrain.estimate import Floats, Risks
from mitrain.estimators.intervals import FEWEST_REPLICATES, Limits, student_quantile
from mitrain.estimators.supersample.pooled import pooled_risks
from mitrain.estimators.supersample.terms import LEAST_FREEDOM
from mitrain.notices import Notice
from mitrain.rows import Positions, as_numbers

MOST_ENUMERATED_RUNS = 2**20
SUPERSAMPLES, MASKS = 5, 30
# More supersamples narrow the gap's interval, and more masks that of the information. See tasks/studies/budget.py.
_WANTED_SUPERSAMPLES, _FEWEST_USEFUL_MASKS = 10, 4
# A supersample's masks are split into at most this many groups for a jackknife.
_MASK_GROUPS = 10


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SupersampleRuns(Record):
    """K supersamples of n pairs, each trained under M masks. Per-example `records` are laid out like the losses.

    Attributes:
        masks: (K, M, n) bits. `losses[k, m, i, masks[k, m, i]]` is a training loss.
        losses: (K, M, n, 2). A column is the same example under every mask.
        predictions: (K, M, n, 2), of which the loss is a function given the example: integers for classes, floats
            for regression. None where the loss uses anything else.
        rows: (K, n, 2) positions in the table, or in the list of groups.
        weights, examples: (K, M, p), W; and (K, n, 2, d), the examples as numbers. See `Supersample.keep`.
        exhaustive: Whether the M masks are all 2^n, each once.
    """

    score_quantity = "score_cmi"

    masks: Mask
    losses: Floats
    predictions: NDArray[Any] | None = None
    rows: NDArray[np.int64] | None = None
    weights: Floats | None = None
    examples: Floats | None = None
    exhaustive: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.masks.shape[:2])

    @property
    def summary(self) -> str:
        return "{:,} × {:,} runs, each on a random half of 2n examples".format(*self.masks.shape)

    def sizes(self) -> dict[str, Any]:
        return {"n_supersamples": len(self.masks), "n_masks": self.masks.shape[1], "all_masks": self.exhaustive}

    def risks(self, *, limits: Limits | None, deterministic: bool, confidence: float) -> Risks:
        return pooled_risks(self.masks, self.losses, limits=limits, deterministic=deterministic, confidence=confidence)

    def memberships(self) -> Memberships:
        shape = self.losses.shape
        flat = (*shape[:2], 2 * shape[2])
        return Memberships(
            member=np.stack([self.masks == 0, self.masks == 1], axis=-1).reshape(flat),
            losses=self.losses.reshape(flat),
            rows=None if self.rows is None else self.rows.reshape(len(self.rows), -1),
            share=0.5,
            paired=True,
            rounds=min(shape[1], _MASK_GROUPS) if shape[1] >= FEWEST_REPLICATES else 0,
            enumerated=self.exhaustive,
        )

    def runs_to_halve(self, confidence: float) -> int:
        """More masks on a lone supersample, else more supersamples of as many masks."""

        def margin(count: int) -> float:
            return float(student_quantile(max(count - 1, LEAST_FREEDOM), confidence)) / math.sqrt(count)

        supersamples, masks, _ = self.masks.shape
        if supersamples == 1:
            return 3 * int(masks)
        needed = next(count for count in itertools.count(supersamples) if margin(count) <= margin(supersamples) / 2)
        return int((needed - supersamples) * masks)

    def scored_alike(self, available: int | None) -> Iterable[tuple[NDArray[np.int64], Floats]]:
        return () if self.keys is None else zip(self.keys, self.losses, strict=True)


@dataclass(frozen=True, kw_only=True)
class Supersample(Design):
    """Each run trains on one example from each of n pairs, chosen by a random mask, and is tested on the others.

    `exhaustive` trains under all 2^n masks. With `covering`, a table's supersamples take turns at its rows.
    W is kept if it has at most `keep` numbers, and then so are examples of at most that many.
    """

    name = "supersample"
    stream = 1
    bytes_per_example = 17

    n_supersamples: int = SUPERSAMPLES
    n_masks: int = MASKS
    exhaustive: bool = False
    covering: bool = True
    keep: int = field(default=10, compare=False)

    @classmethod
    def within(cls, runs: int, *, n: int, n_supersamples: int | None = None, n_masks: int | None = None) -> Self:
        """Return the design that best spends this many runs, or the least useful one. Stated sizes are kept."""
        if n_masks is None and n_supersamples:
            n_masks = max(runs // n_supersamples, 2)
        elif n_masks is None:
            enough = runs >= SUPERSAMPLES * _FEWEST_USEFUL_MASKS
            n_masks = min(max(runs // _WANTED_SUPERSAMPLES, _FEWEST_USEFUL_MASKS), MASKS) if enough else 2
        count = max(runs // n_masks, FEWEST_REPLICATES) if n_supersamples is None else n_supersamples
        return cls(n=n, n_supersamples=count, n_masks=n_masks)

    def fitted(self, available: int | None, unit: str) -> Self:
        count = whole("n_supersamples", self.n_supersamples, least=0)
        if available is not None and 2 * self.n > available:
            raise InputError(
                Notice("supersample_too_large", n=self.n, needed=2 * self.n, available=available, unit=unit)
            )
        if self.exhaustive and (self.n > 20 or count * 2**self.n > MOST_ENUMERATED_RUNS):
            raise InputError(Notice("too_many_masks", count=count, n=self.n))
        masks = 2**self.n if self.exhaustive else whole("n_masks", self.n_masks, least=2)
        return replace(self, n_supersamples=count, n_masks=masks)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.n_supersamples, self.n_masks

    def prefix(self, done: Container[Run]) -> Self:
        depths = (leading((Run(self.name, k, m) for m in range(self.n_masks)), done) for k in range(self.shape[0]))
        least = self.n_masks if self.exhaustive else 2
        shapes = [(k, masks) for k, masks in enumerate(itertools.accumulate(depths, min), start=1) if masks >= least]
        count, masks = max(shapes, key=math.prod, default=(0, 0))
        return replace(self, n_supersamples=count, n_masks=masks)

    def pool(self, run: Run, source: Source) -> Examples:
        """Successive supersamples of a table take rows that none before them held, until all have had their turn.

        Each is still a uniform draw by itself. Their overlap is below that of independent draws, so an interval that
        takes them for independent errs on the wide side.
        """
        shape, size = (self.n, 2), 2 * self.n
        turn = run.sample % math.ceil(source.size / size) if isinstance(source, Table) and self.covering else 0
        rng = self.rng(DATA, run.sample - turn)
        first = source.select(shape, rng, distinct=True)
        if not turn:
            return first
        others = np.delete(np.arange(first.table.size), first.positions.ravel())
        order, own = np.concatenate([first.positions.ravel(), rng.permutation(others)]), self.rng(DATA, run.sample)
        fresh = order[turn * size : (turn + 1) * size]
        rows = np.concatenate([fresh, own.choice(order[: turn * size], size - len(fresh), replace=False)])
        return Examples(first.table, own.permutation(rows).reshape(shape))

    def mask(self, run: Run) -> Mask:
        index = run.mask or 0
        if self.exhaustive:
            return ((index >> np.arange(self.n)) & 1).astype(np.uint8)
        return self.rng(MASK, run.sample, index).integers(2, size=self.n, dtype=np.uint8)

    def draw(self, run: Run, pool: Examples, source: Source) -> Draw:
        mask = self.mask(run)
        return Draw(Examples(pool.table, pool.positions[np.arange(self.n), mask]), lambda: (pool,), mask)

    def kept_losses(self, losses: Floats, predictions: NDArray[Any] | None) -> Arrays:
        kept = {"losses": losses, "predictions": predictions}
        return {name: values.reshape(-1, 2) for name, values in kept.items() if values is not None}

    def kept_output(self, run: Run, pool: Examples, weights: Floats | None) -> Arrays:
        if weights is None or weights.size > self.keep:
            return {}
        examples = None if run.mask or pool.table.groups else as_numbers(pool.sample(), most_columns=self.keep)
        return {"weights": weights} | ({} if examples is None else {"examples": examples.reshape(self.n, 2, -1)})

    def rows(self, run: Run, scored: Positions) -> Positions | None:
        return None if run.mask else scored.reshape(-1, 2)

    def ghosts(self, draw: Draw, source: Source, rng: np.random.Generator) -> Examples:
        [pool] = draw.scored()
        assert draw.mask is not None
        return Examples(pool.table, pool.positions[np.arange(self.n), 1 - draw.mask])

    def record(self, found: Sequence[Arrays], last: Sequence[Arrays], **shared: Any) -> Record:
        shape, predictions = (*self.shape, self.n), stacked(found, "predictions")
        if predictions is not None and predictions.dtype.kind not in "iuf":
            predictions = np.unique(predictions.reshape(-1), return_inverse=True)[1].astype(np.int32)
        weights = stacked(found, "weights")
        return SupersampleRuns(
            masks=np.array([arrays["mask"] for arrays in last], dtype=np.uint8).reshape(shape),
            losses=np.array([arrays["losses"] for arrays in found], dtype=float).reshape(*shape, 2),
            predictions=None if predictions is None else predictions.reshape(*shape, 2),
            rows=stacked(last[:: self.n_masks], "rows"),
            weights=None if weights is None else weights.reshape(*self.shape, -1),
            examples=stacked(last[:: self.n_masks], "examples"),
            exhaustive=self.exhaustive,
            **shared,
        )
