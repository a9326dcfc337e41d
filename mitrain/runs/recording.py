"""What is kept of one trained model: its losses, its weights, and its losses with noise on those weights."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mitrain.data.learner import Output, finite, flat_numbers
from mitrain.data.losses import Scorer, Scores
from mitrain.data.sources import Examples, Table
from mitrain.data.weights import Adjustable, PipelineFolder, adjustable
from mitrain.designs.design import Arrays, Design, Run
from mitrain.designs.resample import MOST_KSG_COLUMNS, Resample
from mitrain.designs.supersample import Supersample
from mitrain.errors import InputError
from mitrain.estimate import Floats
from mitrain.notices import Notice
from mitrain.randomness import quietly
from mitrain.rows import as_array, as_numbers, row_count, storable

# Levels are powers of 2, so that runs share them. These are relative to the weights' root mean square.
_OCTAVES = range(-7, 2)
# With fewer weights their size varies so much between runs that a ladder around the data's own scale is added.
_FEW_WEIGHTS = 8
# Each model is compared with its noisy copy on the same examples, so a few hundred settle the difference.
_MOST_EXAMPLES = 500
# Some examples, and the loss on each.
Scored = tuple[Examples, Floats]


class Smoother:
    """`table` is the population, or a fixed draw from it, so that its scales are no part of any run's output."""

    def __init__(self, scorer: Scorer, table: Table, facts: Mapping[str, Any], *, on: bool) -> None:
        self._inputs = table.pair[0] if isinstance(table.pair, tuple) else table.pair
        self._fold, self._on = PipelineFolder(self._inputs), on
        self._noisy = bool({"noisy_steps", "gibbs"} & facts.keys())
        rows = flat_numbers(table.data) if isinstance(table.data, np.ndarray) else None
        self._unit = 1.0 if rows is None else float(rows.reshape(table.n_rows, -1).std(axis=0).mean())
        # Noise can push a loss out of its stated range. Clipping to the range leaves the noiseless loss unchanged.
        self._scorer = copy.copy(scorer)
        self._scorer.clip = scorer.facts.range

    def __call__(
        self, output: Output, parts: Sequence[Scored], rng: np.random.Generator | None, rows_at_once: int | None
    ) -> Arrays:
        """Return a run's smoothing arrays. Without `rng`, only merge a pipeline's scaling into its weights."""
        trained = output.trained
        if self._noisy or trained.noise_std is not None or trained.leak or trained.key is not None:
            return {}
        if trained.path is not None or trained.posterior is not None:
            return {"unsmoothed": np.array(Notice("noisy_already").stored())}
        if not hasattr(trained.hypothesis, "get_params") and (rng is None or output.weights is None):
            return {}
        numeric = output.weights is not None
        with quietly():
            try:
                folded = self._fold(trained.hypothesis) if trained.predict is None else None
            except Exception as error:  # Users' transformers may refuse a row that is not in their table.
                folded = Notice("cannot_fold", kind=type(error).__name__, error=error)
            if isinstance(folded, Notice):
                return {"unsmoothed": np.array(folded.stored())}
            arrays = {} if folded is None else {"standardized" if numeric else "weights": folded.weights}
            if folded is not None and not numeric:
                arrays["settings"] = np.array(folded.witness)
            if rng is None or not (numeric or folded):
                return arrays
            model = (folded or adjustable(output, self._inputs)) if self._on else None
            if model is None:
                why = Notice("cannot_add_noise") if self._on else Notice("smoothing_off")
                return arrays | {"unsmoothed": np.array(why.stored())}
            costs = self._costs(model, parts, rng, rows_at_once)
        return arrays | {"smoothing": costs, "witness": np.array(model.witness)}

    def _costs(self, model: Adjustable, parts: Sequence[Scored], rng: np.random.Generator, size: int | None) -> Floats:
        """A row for each level at which the loss is defined: the level, and the rise in training and in test loss."""
        picks = [(part, losses, rng.permutation(len(losses))[:_MOST_EXAMPLES]) for part, losses in parts]
        pools = [Examples(part.table, part.positions[at]) for part, _, at in picks]
        places = np.arange(len(positions := np.concatenate([pool.positions for pool in pools])))
        if pools[0].table is pools[1].table:  # Each example is scored once.
            distinct, places = np.unique(positions, return_inverse=True)
            pools = [Examples(pools[0].table, distinct)]
        samples, own = [list(pool.blocks(size)) for pool in pools], [losses[at].mean() for _, losses, at in picks]
        direction, levels = rng.standard_normal(len(model.weights)), np.array(self._levels(model.weights))

        def losses(levels: Floats, rows: Any) -> Floats:
            if len(levels) == 1 or model.linear is None:
                weights = model.weights + levels[0] * direction
                return self._scorer(Output(model.at(weights), weights, None), rows).losses[:, None]
            # Scores are linear in the level, so the model of the scores takes those of all levels in one call.
            (scores, head), (inputs, labels) = model.linear, rows
            moved = scores(model.weights, inputs) + levels[:, None, None] * scores(direction, inputs)
            stacked = np.concatenate(moved), np.concatenate([storable(labels)] * len(levels))
            return self._scorer(Output(head, None, None), stacked).losses.reshape(len(levels), -1).T

        def costs(levels: Floats) -> Floats:
            each = ([losses(levels, rows) for rows in sample] for sample in samples)
            found = np.concatenate([pool.means(np.concatenate(own)) for pool, own in zip(pools, each, strict=True)])
            risks = [part.mean(axis=0) for part in np.split(found[places], [len(picks[0][2])])]
            return np.column_stack([levels, np.transpose(risks) - own])

        # A loss may be undefined at some weights, such as a negative variance.
        if model.linear and isinstance(self._scorer.loss.name_or_function, str) and pools[0].table.groups is None:
            with suppress(Exception):
                return costs(levels)
        rows = [np.zeros((0, 3))]
        try:
            for level in levels[:, None]:
                with suppress(Exception):
                    rows.append(costs(level))
        finally:
            model.restore()
        return np.concatenate(rows)

    def _levels(self, weights: Floats) -> list[float]:
        sizes = [math.sqrt(np.mean(weights**2)), *([self._unit] if len(weights) < _FEW_WEIGHTS else [])]
        sizes = [size for size in sizes if 0 < size < math.inf] or [1.0]
        return sorted({2.0 ** (round(math.log2(size)) + octave) for size in sizes for octave in _OCTAVES})


# The prefixes of a run's arrays that come from `Trained(records=)`, and from `record=`.
OF_RUN, OF_EXAMPLES = "records.", "per_example."


def of_run(records: Mapping[str, Any]) -> Arrays:
    return {f"{OF_RUN}{name}": storable(value).copy() for name, value in records.items()}


@dataclass(frozen=True)
class Recorder:
    scorer: Scorer
    statistic: Callable[[Any], Any] | None = None
    record: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    rows_at_once: int | None = None
    smoother: Smoother | None = None
    check_loss: Callable[..., None] | None = None
    """Gets the first few models, in the way that `checks.loss.refuse_dependence` takes them."""

    def __call__(
        self, design: Design, training: Examples, scored: Sequence[Examples], output: Output, run: Run
    ) -> Arrays:
        trained = output.trained
        if both := self.record.keys() & trained.records.keys():
            raise InputError(f"record= and the learner's own records both use the name {min(both)!r}. Rename one.")
        arrays = of_run(trained.records) | of_run({} if trained.posterior is None else trained.posterior.records())
        arrays |= {f"{OF_EXAMPLES}{name}": self._recorded(name, scored[0], output) for name in self.record}
        if output.key is not None:
            arrays["key"] = np.array(output.key, dtype=np.int64)
        if trained.leak:
            arrays["leak"] = np.array(trained.leak)
        kept, losses = self._scores(design, scored, output)
        arrays |= kept
        if design.keeps_output:
            arrays |= self._parameters(training, output)
        elif isinstance(design, Supersample):
            arrays |= design.kept_output(run, scored[0], output.weights)
        if self.smoother and isinstance(design, Resample):
            arrays |= self.smoother(output, [*zip(scored, losses, strict=True)], design.noise(run), self.rows_at_once)
        # The first two or three models of each design are enough to show it.
        if self.check_loss and run.sample + (run.mask or 0) < 2 and not run.repeat:
            low, high = self.scorer.facts.range or (0, 0)
            self.check_loss(partial(self.losses, output), scored[-1], training, high - low)
        return arrays

    def losses(self, output: Output, examples: Examples) -> Floats:
        each = [self.scorer(output, rows).losses for rows in examples.blocks(self.rows_at_once)]
        return examples.means(np.concatenate(each))

    def _scores(self, design: Design, parts: Sequence[Examples], output: Output) -> tuple[Arrays, list[Floats]]:
        """Return the arrays to keep, and each part's losses. If the last part is the whole table, only it is scored."""
        last = parts[-1]
        looked_up = [part for part in parts[:-1] if part.table is last.table and last.is_whole_table]
        own = parts[-1:] if len(looked_up) == len(parts) - 1 else parts
        # A design with memberships scores one pool, of members and others alike.
        scorer = partial(self.scorer, output, with_scores=len(parts) == 1)
        named = isinstance(kind := self.scorer.loss.name_or_function, str) and kind != "next_token"
        view = named and getattr(type(output.trained.hypothesis), "takes_views", False) and not output.trained.predict
        scores = [Scores.joined([scorer(rows) for rows in part.blocks(self.rows_at_once, view=view)]) for part in own]
        losses = [part.means(found.losses) for part, found in zip(own, scores, strict=True)]
        if len(own) < len(parts):
            losses = [*(losses[0][part.positions.ravel()] for part in looked_up), losses[0]]
        predictions = scores[0].predictions if len(parts) == 1 and last.table.groups is None else None
        arrays = design.kept_losses(np.concatenate(losses), predictions)
        if "test_losses" in arrays and len(own) == len(parts):
            # Keep only n test losses: they are needed only for comparison with the n training losses.
            arrays["test_losses"] = arrays["test_losses"][: design.n].copy()
        if scores[0].scores is not None:
            arrays["scores"] = self.scorer.kept_scores(last, scores[0].scores)
        if self.scorer.clip:
            arrays["clipped"] = np.sum([(found.clipped, len(found.losses)) for found in scores], axis=0)
        return arrays, losses

    def _recorded(self, name: str, examples: Examples, output: Output) -> NDArray[Any]:
        blocks = []
        for sample in examples.blocks(self.rows_at_once):
            values, rows = as_array(self.record[name](output.trained.hypothesis, sample)), row_count(sample)
            if values.shape[:1] != (rows,) or values.dtype.kind not in "biuf":
                raise InputError(
                    f"The record {name!r} returned shape {values.shape} and type {values.dtype} for {rows} rows. It "
                    "must return a number, or an array of numbers, for each row."
                )
            blocks.append(values)
        return np.array(examples.means(np.concatenate(blocks))).reshape(*examples.positions.shape, *values.shape[1:])

    def _parameters(self, training: Examples, output: Output) -> Arrays:
        trained, arrays = output.trained, Arrays()
        if output.weights is not None:
            arrays["weights"] = output.weights
            if output.weights.size <= MOST_KSG_COLUMNS and training.table.groups is None:
                examples = as_numbers(training.sample(), most_columns=MOST_KSG_COLUMNS)
                arrays |= {} if examples is None else {"examples": examples}
        if self.statistic is not None:
            arrays["statistic"] = _numbers(self.statistic(training.sample()), "statistic")
        if trained.before_noise is not None:
            arrays["before_noise"] = _numbers(trained.before_noise, "output before noise")
        if trained.updates is not None:
            updates = as_array(trained.updates).astype(float)
            arrays["updates"] = finite(updates.reshape(len(updates), -1), "updates")
        if trained.noise_std is not None:
            arrays["noise_std"] = np.array(trained.noise_std, dtype=float)
        return arrays


def _numbers(value: Any, what: str) -> NDArray[Any]:
    flat = flat_numbers(value)
    if flat is None:
        raise InputError(f"The {what} is a {type(value).__name__}, but it must be numbers or arrays.")
    return finite(flat, f"values for the {what}")
