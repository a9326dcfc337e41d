"""The leave-out design: every run trains on n of a table's N examples, and is scored on all of them.

Runs come in rounds. A round shuffles the table and holds out one stretch after another, as cross-validation does, so
every example is held out about equally often. Rounds are independent; the runs within one are not.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mitrain.arguments import whole
from mitrain.bounds.leave_out import least_information
from mitrain.data.sources import Examples, Source, Table
from mitrain.designs.design import DATA, Arrays, Design, Draw, Mask, Memberships, Record, Run, leading
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats, Risks
from mitrain.estimators.intervals import FEWEST_REPLICATES, Limits, allowing_for, mean_of, missed_share
from mitrain.estimators.leave_out import information_terms, most_information
from mitrain.findings import Findings
from mitrain.notices import Notice


def runs_per_round(n: int, examples: int) -> int:
    return round(examples / (examples - n))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LeaveOutRuns(Record):
    """R runs on a table of N examples. Per-example `records` are laid out like the losses.

    Attributes:
        masks: (R, N), 1 where the run trained on the example.
        losses: (R, N).
    """

    score_quantity = "leave_out_score_cmi"

    masks: Mask
    losses: Floats

    @property
    def count(self) -> int:
        return len(self.masks)

    @property
    def rounds(self) -> int:
        """The whole rounds, if they are enough to serve as replicates, and else 0."""
        rounds, rest = divmod(self.count, runs_per_round(self.n, self.masks.shape[1]))
        return rounds if rounds >= FEWEST_REPLICATES and not rest else 0

    @property
    def summary(self) -> str:
        return f"{self.count:,} runs, each on {self.n:,} of the {self.masks.shape[1]:,} examples"

    def sizes(self) -> dict[str, Any]:
        return {"n_leave_outs": self.count}

    def risks(self, *, limits: Limits | None, deterministic: bool, confidence: float) -> Risks:
        """Each example's mean training loss is a control variate."""
        member = self.masks.view(bool)
        usual = self.losses.sum(axis=0, where=member) / np.maximum(np.count_nonzero(member, axis=0), 1)
        runs = ((row - usual, kept) for row, kept in zip(self.losses, member, strict=True))
        train, test = usual.mean() + np.array([(rest[kept].mean(), rest[~kept].mean()) for rest, kept in runs]).T
        found = [self._mean(values, confidence) for values in (train, test, test - train)]
        if limits is None:
            return Risks(*found)
        # Runs that all agree may still have missed a rare loss.
        missed, width = missed_share(int(np.count_nonzero(~member)), confidence), limits[1] - limits[0]
        return Risks(*map(partial(allowing_for, missed), found, (limits, limits, (-width, width))))

    def _mean(self, of_runs: Floats, confidence: float) -> Estimate:
        """Few rounds say little of their spread. That of single runs, which hold out different examples, limits it."""
        found = mean_of(of_runs.reshape(self.rounds or self.count, -1).mean(axis=1), confidence=confidence)
        limit = mean_of(of_runs, confidence=1 - (1 - confidence) / 5)
        return found.within(min(limit.low, found.value), max(limit.high, found.value))

    def measure(self, findings: Findings) -> None:
        examples, limits, confidence = self.masks.shape[1], findings.limits, findings.confidence
        share, risks, (least, most) = self.n / examples, findings.designs["leave_out"], self._ends(limits)
        (values, replicates), entropy = self.information_terms(limits), most_information(share)
        mean, method = mean_of(replicates, confidence=confidence), "jackknife over rounds" if self.rounds else "plug-in"
        high = max(mean.high, mean.value, 0.0) + entropy * missed_share(self.count * (examples - self.n), confidence)
        # The bias that remains is upward.
        found = Estimate(mean.value, 0, high, "upper", (), np.nan_to_num(values), method).at_most(entropy)
        if limits is not None and risks.train.high < risks.test.low:
            # The theorem itself says how much information the measured losses need.
            train, test = ((end - limits[0]) / (limits[1] - limits[0]) for end in (risks.train.high, risks.test.low))
            low = least_information(train, test, 1 - share)
            if found.value < low:
                findings.from_gap |= {"leave_out_cmi", "leave_out_cmi_rounded"}
            found = replace(found, value=max(found.value, low), low=low, high=max(found.high, low))
        if not all(np.all((losses == least) | (losses == most)) for losses in self.losses):
            findings.record("leave_out_cmi_rounded", found, "counts")
            found = Estimate(found.low, found.low, math.inf, "lower", method="from the gap")
        findings.record("leave_out_cmi", found, "counts")
        # The variance of an example's rounded loss across runs: that of the loss, and what the rounding adds.
        means, unbiased = self.losses.mean(axis=0), self.count / (self.count - 1)
        by_run, by_example = [], np.zeros(examples)
        for row in self.losses:
            terms = unbiased * (row - means) ** 2 + (row - least) * (most - row)
            by_run.append(terms.mean())
            by_example += terms / self.count
        variance = self._mean(np.array(by_run), confidence)
        findings.provide("leave_out_variance", replace(variance, per_example=by_example))
        findings.provide("held_out", 1 - share)
        if not self.rounds:
            findings.notes.append(Notice("biased_leave_out", runs=FEWEST_REPLICATES * runs_per_round(self.n, examples)))

    def information_terms(self, limits: Limits | None) -> tuple[Floats, Floats]:
        member, share = self.masks.view(bool), self.n / self.masks.shape[1]
        return information_terms(member, self.losses, self.rounds, share=share, ends=self._ends(limits))

    def _ends(self, limits: Limits | None) -> tuple[float | Floats, float | Floats]:
        """Return what losses are rounded to: their range, or without one each example's own least and greatest."""
        return limits or (self.losses.min(axis=0), self.losses.max(axis=0))

    def memberships(self) -> Memberships:
        shape = self.masks.shape
        return Memberships(
            member=self.masks.view(bool)[None],
            losses=self.losses[None],
            rows=np.arange(shape[1])[None],
            share=self.n / shape[1],
            paired=False,
            rounds=self.rounds,
            round_size=runs_per_round(self.n, shape[1]),
        )

    def scored_alike(self, available: int | None) -> list[tuple[NDArray[np.int64], Floats]]:
        return [] if self.keys is None or len(np.unique(self.keys)) == self.count else [(self.keys, self.losses)]


@dataclass(frozen=True, kw_only=True)
class LeaveOut(Design):
    """Each run trains on n distinct rows of a table, and is tested on the rest."""

    name = "leave_out"
    stream = 2

    n_leave_outs: int = 150
    n_examples: int = 0

    def fitted(self, available: int | None, unit: str) -> Self:
        if available is None:
            raise InputError("The leave-out design needs a table, not a sampling function. Pass (X, y) instead.")
        if self.n >= available:
            raise InputError(Notice("no_test_rows", n=self.n, available=available, unit=unit))
        # Where rounds are the replicates, only whole ones are run.
        rounds, rest = divmod(whole("n_leave_outs", self.n_leave_outs, least=2), runs_per_round(self.n, available))
        count = self.n_leave_outs - rest if rounds >= FEWEST_REPLICATES else self.n_leave_outs
        return replace(self, n_leave_outs=int(count), n_examples=available)

    @property
    def shape(self) -> tuple[int]:
        return (self.n_leave_outs,)

    def prefix(self, done: Container[Run]) -> Self:
        count = leading(self.runs(), done)
        if count < 2:
            return replace(self, n_leave_outs=0)
        return replace(self, n_leave_outs=count).fitted(self.n_examples, "examples")

    def pool(self, run: Run, source: Source) -> Examples:
        """The table in the order of the run's round, turned so that the examples to hold out come last."""
        assert isinstance(source, Table)
        turn, place = divmod(run.sample, runs_per_round(self.n, source.size))
        order = self.rng(DATA, turn).permutation(source.size)
        return Examples(source, np.roll(order, place * (source.size - self.n)))

    def draw(self, run: Run, pool: Examples, source: Source) -> Draw:
        table, training = pool.table, pool.positions[: self.n]
        mask = np.zeros(table.size, dtype=np.uint8)
        mask[training] = 1
        return Draw(Examples(table, training), lambda: (Examples(table, np.arange(table.size)),), mask)

    def kept_losses(self, losses: Floats, predictions: NDArray[Any] | None) -> Arrays:
        # Errors take an eighth of the space as bits.
        return {"losses": losses == 1 if np.array_equal(losses, losses == 1) else losses}

    def ghosts(self, draw: Draw, source: Source, rng: np.random.Generator) -> Examples:
        return Examples(draw.training.table, rng.choice(np.flatnonzero(draw.mask == 0), self.n))

    def record(self, found: Sequence[Arrays], last: Sequence[Arrays], **shared: Any) -> LeaveOutRuns:
        masks = np.array([arrays["mask"] for arrays in last], dtype=np.uint8)
        return LeaveOutRuns(masks=masks, losses=np.array([arrays["losses"] for arrays in found], dtype=float), **shared)
