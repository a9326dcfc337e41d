"""The record of a learner's reruns: plain arrays, and nothing that needs the learner or the data to be read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mitrain.data.losses import Loss, LossFacts, check_losses, compact
from mitrain.data.predictions import CERTAIN
from mitrain.designs.design import Design, Memberships, Record
from mitrain.designs.leave_out import LeaveOutRuns
from mitrain.designs.resample import ResampleRuns
from mitrain.designs.supersample import SupersampleRuns
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.redaction import shareable, without_secrets
from mitrain.rows import storable

# The key in `Setup.facts` of the facts at the other designs' n, where the learner's steps depend on n.
AT_OTHER_N = "at_other_n"


def _check_fair(masks: Floats) -> None:
    """Every theorem needs independent fair bits. Six standard deviations leave no doubt."""
    if masks.shape[1] == 2 ** min(masks.shape[2], 62) == len(np.unique(masks[0], axis=0)):
        return
    shares = {
        "are 1": masks,
        "equal the same pair's bit in the previous mask": masks[:, 1:] == masks[:, :-1],
        "equal the previous pair's bit": masks[..., 1:] == masks[..., :-1],
    }
    for event, bits in shares.items():
        if bits.size and abs(bits.mean() - 0.5) > 3 / np.sqrt(bits.size):
            raise InputError(
                f"{bits.mean():.0%} of the mask bits {event}, where independent fair bits would give half, so the "
                "bounds do not apply. Draw every mask anew with rng.integers(2, size=n), or use mitrain.plan."
            )


def stated_facts(loss: str | Loss | None, values: NDArray[Any] | None = None) -> tuple[LossFacts, tuple[Notice, ...]]:
    """What the user states of a loss that mitrain did not compute. An observed maximum is no range."""
    if loss is not None:
        return (loss if isinstance(loss, Loss) else Loss(loss)).facts(), ()
    if values is not None and np.isin(values, (0, 1)).all():
        return Loss("zero_one").facts(), (Notice("assumed_zero_one"),)
    return LossFacts(name="unstated"), ()


def limited(values: Floats, facts: LossFacts) -> Floats:
    kept = values.clip(*facts.range) if facts.range and facts.clipped else values
    check_losses(kept, facts.range)
    return kept


def numbers(values: Any, name: str) -> Floats:
    try:
        return np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers ({error}).") from error


def checked_scores(scores: Floats, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """An infinite score is the logit of a probability of 0 or 1."""
    if scores.shape != shape:
        raise InputError(
            f"scores has shape {scores.shape}, but it needs one value per loss: {shape}. Of class probabilities, give "
            "only that of each row's label."
        )
    if np.isnan(scores).any():
        raise InputError("scores holds NaN. Check whether the run diverged.")
    return compact(np.nan_to_num(scores, posinf=CERTAIN, neginf=-CERTAIN))


def prediction_codes(predictions: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Predictions as `SupersampleRuns` holds them: integers for classes, floats for regression."""
    if predictions.shape != shape:
        raise InputError(f"predictions has shape {predictions.shape}, but it needs one value per loss: {shape}.")
    if predictions.dtype.kind == "f" and not np.isfinite(predictions).all():
        raise InputError("predictions holds NaN or infinite values. Check whether the run diverged.")
    if predictions.dtype.kind == "f" and (predictions != predictions.round()).any():
        return predictions.astype(float)
    return np.unique(predictions.reshape(-1), return_inverse=True)[1].reshape(shape)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What was rerun, on what.

    Attributes:
        learner, data: Descriptions for the reader.
        population: `table` for rows that were given, `function` for a sampling function.
        n: Examples in each training set of the leading design. With groups, an example is a group.
        external: Whether other programs trained the runs.
        continuous: Whether a sampling function draws real numbers that do not repeat.
        baseline: The risk of the best constant predictor, for named losses.
        facts: What the learner states of all its runs.
        notes, warnings: Sentences that a report must pass on.
        versions: The libraries that did the training.
        arguments: Those of the call that trained the runs, as Python source.
    """

    learner: str
    data: str
    population: Literal["table", "function"]
    n: int
    loss: LossFacts
    seed: int | None = None
    external: bool = False
    grouped: bool = False
    continuous: bool = False
    baseline: float | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    notes: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)

    @classmethod
    def elsewhere(cls, **fields: Any) -> Setup:
        return cls(learner="trained elsewhere", population="table", external=True, **fields)

    def __post_init__(self) -> None:
        # Reports are made to be shared, whether these names were just made or come from a file.
        object.__setattr__(self, "learner", shareable(self.learner))
        object.__setattr__(self, "data", without_secrets(self.data))
        object.__setattr__(self, "loss", replace(self.loss, name=without_secrets(self.loss.name)))


def as_written(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the arguments that decide a result, as source. `...` stands for the user's own code or data."""
    written = {}
    for name, value in arguments.items():
        several = name in ("scoring", "designs", "bernstein") and isinstance(value, list | tuple)
        plain = all(isinstance(part, str | Real | Design) for part in (value if several else [value]))
        plain |= isinstance(value, Loss) and not any(
            callable(x) or isinstance(x, Mapping) for x in vars(value).values()
        )
        if value is not None and name not in ("n_jobs", "store"):
            written[name] = re.sub(r", \w+=None", "", repr(value)) if plain else "..."
    return written


@dataclass(frozen=True, kw_only=True, eq=False)
class Runs:
    """All that the reruns of one learner showed.

    Attributes:
        designs: The record of each design that ran. `supersample`, `resample` and `leave_out` give theirs, or None.
        deterministic: Whether a second seed on the same sample gave the same output; None if it was not tried.
        deterministic_before_noise: The same of the output before its noise.
        leak: What depends on the data but is missing from W.
        clipped_fraction: The share of row losses that clipping changed.
        index, labels: The name and the label of each row, or group, of a table.
        groups: For each row of a table with groups, the position of its group in `index`.
        outputs: What scorers need of the leading design: an entry for each run and labelled row.
        step: The checkpoint that this record describes.
        checkpoints: A record for each checkpoint in turn, the last being this one's equal.
    """

    setup: Setup
    designs: Mapping[str, Record]
    deterministic: bool | None = None
    deterministic_before_noise: bool | None = None
    leak: str | None = None
    clipped_fraction: float | None = None
    index: NDArray[Any] | None = field(default=None, repr=False)
    labels: NDArray[Any] | None = field(default=None, repr=False)
    groups: NDArray[Any] | None = field(default=None, repr=False)
    outputs: Mapping[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    step: float | None = None
    checkpoints: tuple[Runs, ...] = field(default=(), repr=False)

    @property
    def supersample(self) -> SupersampleRuns | None:
        return record if isinstance(record := self.designs.get("supersample"), SupersampleRuns) else None

    @property
    def resample(self) -> ResampleRuns | None:
        return record if isinstance(record := self.designs.get("resample"), ResampleRuns) else None

    @property
    def leave_out(self) -> LeaveOutRuns | None:
        return record if isinstance(record := self.designs.get("leave_out"), LeaveOutRuns) else None

    @property
    def lead(self) -> str:
        """The design that the verdict speaks of: of those that test on held-out rows, the one with the largest n."""
        return max(self.designs, key=lambda name: (self.designs[name].holds_out, self.designs[name].n))

    def n_of(self, design: str) -> int:
        """Return a design's n, or the leading design's for one that did not run."""
        return self.designs[design].n if design in self.designs else self.setup.n

    def beside(self, design: str) -> Runs:
        """Return only the runs at this design's n, or else at the leading one's, with the learner's facts there."""
        n, facts = self.designs.get(design, self.designs[self.lead]).n, self.setup.facts
        setup = replace(self.setup, n=n, facts=facts.get(AT_OTHER_N, {}).get(str(n), facts))
        return replace(self, setup=setup, designs={name: one for name, one in self.designs.items() if one.n == n})

    def memberships(self) -> Memberships | None:
        """Return which examples each run of the leading design trained on, beside its losses there."""
        record = self.designs[self.lead]
        if (seen := record.memberships()) is None or record.scores is None:
            return seen
        return replace(seen, scores=record.scores.reshape(seen.losses.shape))

    @staticmethod
    def from_arrays(
        masks: ArrayLike,
        losses: ArrayLike,
        *,
        predictions: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        loss: str | Loss | None = None,
    ) -> Runs:
        """The record of supersample runs that were trained elsewhere, in the shapes of `SupersampleRuns`.

        `loss` says what is known of the losses, such as `Loss("hinge", range=(0, 2))` or `"zero_one"`. `scores` has for
        each loss the probability of the label, its logit, or in regression the residual.
        """
        bits, values = numbers(masks, "masks"), numbers(losses, "losses")
        if bits.ndim != 3 or values.shape != (*bits.shape, 2) or not bits.size:
            raise InputError(
                f"masks has shape {bits.shape} and losses {values.shape}. They must be (K, M, n) and (K, M, n, 2), for "
                "K supersamples of n pairs under M masks; for one supersample, add a first axis with [None]."
            )
        if not np.isin(bits, (0, 1)).all():
            raise InputError("masks must hold only 0 and 1: the column of each pair that was trained on.")
        facts, notes = stated_facts(loss, values)
        kept = limited(values, facts)
        _check_fair(bits)
        guesses = None if predictions is None else prediction_codes(storable(predictions), values.shape)
        given = None if scores is None else checked_scores(numbers(scores, "scores"), values.shape)
        record = SupersampleRuns(
            n=bits.shape[2], masks=bits.astype(np.uint8), losses=kept, predictions=guesses, scores=given
        )
        setup = Setup.elsewhere(data="given losses", n=record.n, loss=facts, notes=notes)
        clipped = float(np.mean(kept != values)) if facts.clipped else None
        return Runs(setup=setup, designs={"supersample": record}, clipped_fraction=clipped)
