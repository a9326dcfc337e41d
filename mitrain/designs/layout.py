"""The designs of one audit, built from its keywords and its budget."""

import reprlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from mitrain.arguments import check_counts, whole
from mitrain.designs.design import Design, Outcome, Run
from mitrain.designs.leave_out import LeaveOut, runs_per_round
from mitrain.designs.resample import Resample
from mitrain.designs.supersample import MASKS, SUPERSAMPLES, Supersample
from mitrain.designs.tallied import Tallied
from mitrain.errors import InputError
from mitrain.estimators.intervals import FEWEST_REPLICATES
from mitrain.notices import Notice

# Every kind of design, by the name under which stores and plans keep it. Their streams must differ.
DESIGNS: dict[str, type[Design]] = {kind.__name__: kind for kind in (Resample, Supersample, LeaveOut, Tallied)}
DEFAULT_N_CAP = 1000
# Runs that are trained again with another seed, to see whether seeds matter. An enumeration needs more certainty.
REPEATS, _REPEATS_IF_EXACT = 2, 8
# What a default audit costs at the least: its supersample runs, 30 resamples and the repeats.
USUAL_BUDGET = SUPERSAMPLES * MASKS + 30 + REPEATS
# Past these rounds of the default leave-out design, the table's size limits the intervals. A large table needs fewer.
_ROUNDS, _ROUNDS_IF_LARGE, _LARGE = 4, 2, 10_000
# The fewest supersample runs that measure e-CMI, and the n that keeps them cheap beside a large table's trainings.
_FEWEST_PAIRED, _N_BESIDE_LARGE = 20, 250


def sample_size(n: Any, available: int | None, unit: str) -> int:
    """Return n from what the user passed: a number of examples, a share of them, or None."""
    if available is not None and available < 2:
        raise InputError(f"The data has {available} {unit}, but an audit needs at least 2. Pass (X, y) as a tuple.")
    if n is None:
        return DEFAULT_N_CAP if available is None else min(available // 2, DEFAULT_N_CAP)
    if isinstance(n, Integral) or not isinstance(n, Real):
        return whole("n", n)
    if not 0 < float(n) < 1:
        raise InputError(Notice("bad_n", n=n))
    if available is None:
        raise InputError(f"n is {n!r}, but a sampling function has no size to take a share of. Pass a whole number.")
    # Half of an odd number of examples is still a supersample.
    return min(max(round(float(n) * available), 1), available // 2 if float(n) <= 0.5 else available - 1)


@dataclass(frozen=True)
class Layout:
    """The designs of one audit, in the order of their streams. Each has at least one run."""

    designs: tuple[Design, ...]
    n_repeats: int = REPEATS

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(tuple(DESIGNS[kind](seed=stored["seed"], **sizes) for kind, sizes in stored["designs"].items()))

    def to_dict(self) -> dict[str, Any]:
        sizes = {type(d).__name__: {f.name: getattr(d, f.name) for f in fields(d) if f.compare} for d in self}
        return {"seed": self.lead.seed, "designs": sizes}

    def __iter__(self) -> Iterator[Design]:
        return iter(self.designs)

    def __getitem__(self, name: str) -> Design:
        return next(design for design in self if design.name == name)

    @property
    def lead(self) -> Design:
        """The design that the verdict speaks of: of those that test on held-out rows, the one with the largest n."""
        return max(self, key=lambda design: (design.holds_out, design.n))

    @property
    def count(self) -> int:
        return sum(design.count for design in self)

    def runs(self) -> list[Run]:
        return [run for design in reversed(self.designs) for run in design.runs()]

    def repeats(self) -> list[Run]:
        """Return the runs to train again with another seed: some of the first design's, and of any that enumerates."""
        checked = (design for design in self if design.exhaustive or design is self.designs[0])
        originals = (d.first_runs(_REPEATS_IF_EXACT if d.exhaustive else self.n_repeats) for d in checked)
        return [run._replace(repeat=True) for runs in originals for run in runs]

    def probes(self) -> list[Run]:
        return [run for design in self for run in design.probes()]

    def in_training_order(self) -> list[Run]:
        """One run of each design leads, so that the first few meet every kind of work. The checks of seeds follow."""
        firsts = [run for design in self for run in design.first_runs(1)]
        twins = [run._replace(repeat=True) for run in firsts if self[run.design].exhaustive]
        repeats = self.repeats()
        originals = [run._replace(repeat=False) for run in repeats]
        return list(dict.fromkeys([*firsts, *twins, *originals, *repeats, *self.runs(), *self.probes()]))

    def prefix(self, done: Container[Run]) -> Self:
        return replace(self, designs=tuple(part for design in self if (part := design.prefix(done)).count))

    def settled(self, outcomes: Mapping[Run, Outcome]) -> Self:
        firsts = {design.name: outcomes.get(run) for design in self for run in design.first_runs(1)}
        return replace(self, designs=tuple(d.settled(first) if (first := firsts.get(d.name)) else d for d in self))

    def extended(self, outcomes: Mapping[Run, Outcome]) -> Self:
        return replace(self, designs=tuple(design.extended(outcomes) for design in self))

    def continuing(self, stored: Self) -> Self:
        """Return the layout with its supersamples drawn in the way that a store's earlier ones were."""
        earlier: dict[type, Any] = {type(d): {"covering": d.covering} for d in stored if isinstance(d, Supersample)}
        return replace(self, designs=tuple(replace(d, **earlier.get(type(d), {})) for d in self))


def make_layout(
    available: int | None, unit: str, *, seed: Any, designs: Sequence[Design] | None = None, **keywords: Any
) -> Layout:
    """Return the layout for a table of `available` examples, or None for a sampling function.

    It has the given `designs`, or else those that the keywords of `audit` describe.
    """
    budget, repeats, seed = keywords["budget"], REPEATS, whole("seed", seed, least=0)
    stated = [name for name, value in keywords.items() if value is not None]
    if designs is None and available is not None and is_default(**keywords):
        designs, repeats = _by_default(available, unit, budget, keywords["n_resamples"])
    elif designs is None:
        designs, repeats = _from_keywords(available, unit, **keywords)
    elif stated:
        raise InputError(f"designs have their own n and sizes, so {stated[0]} would be ignored. Leave it out.")
    elif not isinstance(designs, list | tuple) or not all(isinstance(design, Design) for design in designs):
        raise InputError(f"designs is {reprlib.repr(designs)}. Pass a list, such as [Supersample(n=100)].")
    if len({design.stream for design in designs}) < len(designs):
        raise InputError("Two of the designs share a random stream, and so their samples. Pass one of each kind.")
    fitted = (replace(design, n=whole("n", design.n), seed=seed).fitted(available, unit) for design in designs)
    layout = Layout(tuple(sorted((design for design in fitted if design.count), key=lambda d: d.stream)), repeats)
    if not layout.count:
        raise InputError(Notice("no_runs"))
    if budget is not None and (needed := layout.count + len(layout.repeats())) > budget:
        fewer = ", or ask for fewer runs" if {*stated} - {"n", "budget"} else ""
        raise InputError(Notice("budget_too_small", budget=budget, needed=needed, fewer=fewer))
    return layout


def is_default(*, n: Any, n_supersamples: Any, n_masks: Any, **others: Any) -> bool:
    """Whether the keywords leave the choice of designs open. Sizes of the supersample design ask for that design."""
    return n is None and n_supersamples is None and n_masks is None


def _by_default(available: int, unit: str, budget: Any, n_resamples: Any) -> tuple[list[Design], int]:
    """Return a leave-out design on nine tenths of a table, and beside it small designs that measure information."""
    check_counts(0, budget=budget, n_resamples=n_resamples)
    small, n = sample_size(None, available, unit), available - max(available // 10, 1)
    large = available >= _LARGE
    small, wanted = (_N_BESIDE_LARGE, 10 * _ROUNDS_IF_LARGE) if large else (small, 10 * _ROUNDS)
    if budget is None:
        paired = Supersample.within(_FEWEST_PAIRED, n=small) if large else Supersample(n=small)
        fresh = Resample(n=small, n_resamples=n_resamples, sparing=large)
        return [fresh, paired, LeaveOut(n=n, n_leave_outs=wanted)], REPEATS
    n_resamples, repeats = _resamples_within(budget, None, None, n_resamples)
    runs, round_size = budget - repeats - n_resamples, runs_per_round(n, available)
    designs: list[Design] = [Resample(n=small, n_resamples=int(n_resamples), crosses=False)]
    if runs >= max(round_size, 10) + _FEWEST_PAIRED:
        leading = min(max(wanted, runs // 3), runs - _FEWEST_PAIRED) // round_size * round_size
        designs.append(Supersample.within(runs - leading, n=small))
        runs = leading
    return [*designs, LeaveOut(n=n, n_leave_outs=max(runs, FEWEST_REPLICATES))], repeats


def _from_keywords(
    available: int | None, unit: str, *, n: Any, budget: Any, n_supersamples: Any, n_masks: Any, n_resamples: Any
) -> tuple[list[Design], int]:
    """Return the designs and the number of repeats. Sizes that the user stated are kept, and others fill the budget."""
    n, exhaustive = sample_size(n, available, unit), isinstance(n_masks, str) and n_masks == "all"
    n_masks = None if exhaustive or n_supersamples == 0 else n_masks
    check_counts(0, budget=budget, n_supersamples=n_supersamples, n_resamples=n_resamples)
    check_counts(2, n_masks=n_masks)
    leaves_out = available is not None and 2 * n > available and n_supersamples != 0 and not exhaustive
    if n_resamples is None and (leaves_out or (exhaustive and budget is not None)):
        # Above half the table, most of it is in each resample, so that design's gap would mislead.
        n_resamples = 0
    if budget is None or exhaustive:
        count, repeats = SUPERSAMPLES if n_supersamples is None else n_supersamples, REPEATS
        paired = Supersample(n=n, n_supersamples=count, n_masks=n_masks or MASKS, exhaustive=exhaustive)
    else:
        n_resamples, repeats = _resamples_within(budget, n_supersamples, n_masks, n_resamples)
        runs = budget - repeats - n_resamples
        paired = Supersample.within(runs, n=n, n_supersamples=n_supersamples, n_masks=n_masks)
        if leaves_out and n_supersamples is None and n_masks is None:
            paired = replace(paired, n_supersamples=1, n_masks=max(runs, FEWEST_REPLICATES))
        if budget - paired.count - n_resamples >= REPEATS:
            repeats = REPEATS
    fresh = Resample(n=n, n_resamples=None if n_resamples is None else int(n_resamples), crosses=budget is None)
    if leaves_out:
        return [fresh, LeaveOut(n=n, n_leave_outs=paired.count)], repeats
    return [fresh, paired] if paired.count else [fresh], repeats


def _resamples_within(budget: int, n_supersamples: Any, n_masks: Any, n_resamples: Any) -> tuple[int, int]:
    """Return the resamples and the repeats. A small budget goes wholly to the design that tests on new rows."""
    repeats = REPEATS if budget >= USUAL_BUDGET or n_supersamples == 0 or n_resamples else 0
    if n_resamples is not None:
        return n_resamples, repeats
    if n_supersamples == 0:
        return max(budget - repeats, FEWEST_REPLICATES), repeats
    if n_supersamples and n_masks:
        rest = budget - n_supersamples * n_masks - REPEATS
        return (rest, REPEATS) if rest >= 30 else (0, 0)
    return 0 if budget < USUAL_BUDGET else 30 + (budget - USUAL_BUDGET) // 3, repeats
