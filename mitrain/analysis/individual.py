"""I(W;Zi) where nearest neighbours cannot measure it, and both informations for weights that are smoothed with noise.

gap(W) = gap(W') + (rise in training loss − rise in test loss). Information bounds the first term, and the runs measure
the second.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mitrain import bounds
from mitrain.catalog import METHODS
from mitrain.checks import estimates as checks
from mitrain.designs.resample import MOST_KSG_COLUMNS, ResampleRuns
from mitrain.document import Curve, Curves, Table
from mitrain.estimate import Estimate, Floats, Interval, finite_or_none
from mitrain.estimators import evaluated
from mitrain.estimators.channel import LARGEST_SIDE, DegreesOfFreedom, Directions, freedom, within_seeds
from mitrain.estimators.gibbs import SHARE, share_of
from mitrain.estimators.intervals import mean_of
from mitrain.estimators.profile import by_position, by_row, mean_of_roots
from mitrain.findings import Findings, Section
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

# An output that repeats in more of the runs than this has no density.
_MOST_REPEATS = 0.1
# Where the noise outweighs the output in the directions that count, W is nearly Gaussian whatever the learner.
# At the strength ½, I(W;S)/n is 2 ln 2 times the form. More shows strong directions that many weak ones outnumber.
_DROWNED, _DROWNED_RATIO = 0.5, 2 * math.log(2)
GIVEN_SEED = ", given the learner's seed"


def too_few(record: ResampleRuns, least: int) -> Notice | None:
    return Notice("too_few_resamples", least=least, count=record.count) if record.count < least else None


def _scored_on_table(runs: Runs, record: ResampleRuns) -> int:
    """The size of the table if every run was scored on all of it, and otherwise 0."""
    size = 0 if runs.index is None or record.rows is None else len(runs.index)
    return size if record.test_losses is not None and record.test_losses.shape[1] == size else 0


def measure_evaluated(runs: Runs, record: ResampleRuns, findings: Findings) -> None:
    """Add the information in an example's loss: row by row if each row is drawn often enough, and else from below."""
    losses, size = record.test_losses, _scored_on_table(runs, record)
    add, confidence = partial(findings.record, "individual_evaluated"), findings.confidence
    if record.train_losses is None or losses is None:
        add(Notice("no_losses_by_example"))
    elif reason := too_few(record, evaluated.FEWEST_RUNS):
        add(reason)
    elif record.rows is None or not size or record.rows.size < evaluated.FEWEST_DRAWS * size:
        add(evaluated.pooled_lower(record.train_losses, losses, confidence=confidence), "pooled_losses")
    elif np.array_equal(errors := losses > losses.min(axis=0), errors & (losses == losses.max(axis=0))):
        add(evaluated.evaluated(errors, record.rows, confidence=confidence), "losses")
    else:
        halved = evaluated.evaluated(losses > np.median(losses, axis=0), record.rows, confidence=confidence)
        add(replace(halved, high=math.inf, kind="lower", method="each row's losses, split at their median"), "losses")


def gaussian_method(form: Estimate | Notice, whole: Estimate | None, n: int) -> str:
    """Return the key of the method behind a Gaussian form: `share` where it was cut to I(W;S)/n."""
    cut = isinstance(form, Estimate) and whole is not None and whole.feeds_bounds and form.value == whole.value / n
    return "share" if cut else "gaussian_form"


def measure_pooled(runs: Runs, record: ResampleRuns, findings: Findings) -> None:
    """On a table, add the pooled form where neither I(W;Zi) nor its evaluated form gives a bound."""
    limits, better = runs.setup.loss.range, map(findings.information.get, ("individual", "individual_evaluated"))
    if limits is None or runs.index is None or any(each and each.feeds_bounds for each in better):
        return
    if record.count >= evaluated.FEWEST_RUNS:
        train, test = ((risk - limits[0]) / (limits[1] - limits[0]) for risk in (record.train, record.test))
        findings.record("individual_pooled", evaluated.of_risks(train, test, confidence=findings.confidence), "losses")


def measure_profiles(runs: Runs, record: ResampleRuns, findings: Findings) -> None:
    """Add I(W;Zi) by row, by position if the order matters, and the mean of its roots."""
    w, z, losses, confidence = record.weights, record.examples, record.test_losses, findings.confidence
    if record.count >= checks.FEWEST_RUNS and (size := _scored_on_table(runs, record)):
        copies = np.array([np.bincount(drawn, minlength=size) for drawn in np.asarray(record.rows)], dtype=float)
        narrow = w if w is not None and w.shape[1] <= MOST_KSG_COLUMNS else None
        findings.record("individual_by_row", by_row(np.asarray(losses), copies, narrow, confidence), "critic")
    found, roots = findings.information.get("individual"), None
    measured = findings.methods.get("individual") == "neighbours"
    if found and measured and w is not None and z is not None and checks.depends_on_order(record, found.per_example):
        findings.information["individual"] = by_position(found, w, z, confidence)
        roots = mean_of_roots(w, z, confidence) if found.feeds_bounds else None
    # The mean itself stands in by Jensen's inequality, with no loss where all positions count alike.
    findings.provide("individual_roots", roots or found or findings.unmeasured["individual"], design="resample")


def pooled_lower_limit(record: ResampleRuns, findings: Findings) -> float:
    """A lower limit on I(W;Zi) from the pooled losses, which show the few examples that W fits exactly."""
    found, train, test = findings.information.get("individual_evaluated"), record.train_losses, record.test_losses
    # A loss with two values has no finer detail to show.
    if found is None or found.feeds_bounds or train is None or test is None:
        return 0.0
    if findings.methods["individual_evaluated"] == "pooled_losses":
        return found.low
    return evaluated.pooled_lower(train, test, confidence=findings.confidence).low


class GaussianModel:
    """Estimates I(W;Zi) as if W were Gaussian, and withdraws the estimate if the runs contradict that."""

    def __init__(self, runs: Runs, record: ResampleRuns, outputs: Floats, findings: Findings, leans: bool) -> None:
        self._n, self._sigma, self._shape = record.n, runs.setup.loss.sigma, checks.NormalityTest(outputs)
        self.leans = leans or checks.copies_an_example(record) or checks.unchanged_by_half_resample(record)
        single = findings.information.get("individual")
        self._ordered = checks.depends_on_order(record, None if single is None else single.per_example)

    def form(
        self, moves: DegreesOfFreedom, noise_std: float, *, least: float, gap: Estimate, whole: Estimate | None
    ) -> Estimate | Notice:
        """The form, or why it is withdrawn. `least` is a lower limit on I(W;Zi), and `whole` is I(W;S)."""
        found, share = moves.gaussian_form(self._n), whole.value / self._n if whole and whole.feeds_bounds else 0
        if self.leans and (moves.strength > _DROWNED or share > _DROWNED_RATIO * found.value):
            return Notice("gaussian_form_exemplars")
        if self._ordered:
            return Notice("gaussian_form_order")
        if self._shape.rejects_gaussian(noise_std):
            return Notice("gaussian_form_not_normal")
        if self._sigma:
            least = max(least, (max(gap.low, -gap.high, 0) / self._sigma) ** 2 / 2)
        if least > found.high:
            return Notice("gaussian_form_refuted", value=found.value, least=least)
        if not noise_std:
            counted = f"without noise a count of {moves.count.value:,.0f} directions, however far they move"
            found = replace(found, method=f"{found.method}, {counted}")
        if whole is not None and whole.feeds_bounds:
            if whole.value < self._n * found.value:
                found = replace(found, method=f"{SHARE}, which the Gaussian form exceeds")
            found = replace(found.at_most(whole.high / self._n), value=min(found.value, whole.value / self._n))
        if not math.isfinite(found.high):
            return Notice("gaussian_form_one_example")
        return replace(found, low=min(least, found.value))


def gaussian_form(
    runs: Runs, record: ResampleRuns, findings: Findings, least: float
) -> tuple[Estimate | Notice, DegreesOfFreedom | None]:
    """Of W as the learner gave it, with the directions that it counts. `least` is a lower limit on I(W;Zi)."""
    assert record.weights is not None
    outputs, noise_std, found = record.weights[:LARGEST_SIDE], 0.0, findings.information
    if reason := too_few(record, checks.FEWEST_RUNS):
        return reason, None
    if record.before_noise is not None and record.noise_std is not None:
        outputs, noise_std = record.before_noise[:LARGEST_SIDE], float(record.noise_std)
    elif len({hash(row.tobytes()) for row in outputs}) < (1 - _MOST_REPEATS) * len(outputs):
        return Notice("gaussian_form_repeats"), None
    outputs = within_seeds(record.same_seed) if record.same_seed else outputs
    crossed = record.crossed_smoothed if record.same_seed else record.crossed
    if "individual_evaluated" in found:
        least = max(least, found["individual_evaluated"].low)
    moves = freedom(outputs, noise_std=noise_std, confidence=findings.confidence, crossed=crossed)
    model, gap = GaussianModel(runs, record, outputs, findings, leans=False), findings.designs["resample"].gap
    return model.form(moves, noise_std, least=least, gap=gap, whole=found.get("global")), moves


SMOOTHED = ("global_smoothed", "individual_smoothed")
# One run in so many chooses the level, and is then set aside.
_CHOOSING = 4
# Noise that ruins the model would leave nothing to bound, and the bound would only restate the measured gap. So a level
# may move the risks by this share of σ, which is 5% of a loss's range.
_MOST_COST = 0.1


class Level(NamedTuple):
    """One level of noise. `remainder` is gap(W) − gap(W'), and `individual` may be the reason why there is none."""

    noise_std: float
    cost: Estimate
    remainder: Estimate
    whole: Estimate
    individual: Estimate | Notice

    def bound(self, information: Estimate | None, n: int, sigma: float | None) -> Interval | None:
        """The bound on the gap of W from what W' reveals of n examples."""
        if sigma is None or information is None:
            return None
        ends = ((getattr(information, end), getattr(self.remainder, end)) for end in Interval._fields)
        return Interval(*(bounds.xu_raginsky(nats, n=n, sigma=sigma) + max(rest, 0) for nats, rest in ends))


def measure_smoothing(runs: Runs, record: ResampleRuns, findings: Findings, *, leans: bool) -> Notice | None:
    """Add the chosen level's information and the table of all levels, or return why there are none."""
    weights, stds, costs, confidence = record.smoothed, record.noise_levels, record.noise_costs, findings.confidence
    if record.noise_std is not None or {"noisy_steps", "gibbs"} & runs.setup.facts.keys():
        return Notice("noisy_already")
    if weights is None or stds is None or costs is None:
        return record.unsmoothed or Notice("not_smoothed")
    if reason := too_few(record, checks.FEWEST_RUNS):
        return reason
    if not costs.any():
        return Notice("noise_changes_nothing")
    weights = within_seeds(record.same_seed) if record.same_seed else weights
    (choosing, scored), apart = np.split(weights, [len(weights) // _CHOOSING]), len(costs) // _CHOOSING
    chosen = _choice(runs, choosing, stds, costs[:apart], float(record.test[:apart].mean()))
    directions = Directions(scored, record.crossed_smoothed)
    model = GaussianModel(runs, record, weights, findings, leans=leans)
    gaps, levels = (record.test - record.train)[apart : len(costs)], []
    for std, (train, test) in zip(stds.tolist(), costs[apart:].transpose(1, 2, 0), strict=True):
        cost, remainder, gap = (mean_of(x, confidence=confidence) for x in (test, train - test, gaps + test - train))
        whole, moves = directions.at(std, confidence)
        form = model.form(moves, std, least=0, gap=gap, whole=whole)
        if isinstance(form, Notice) and form.code == "gaussian_form_not_normal":
            # Σ I(W';Zi) ≤ I(W';S) holds whatever the law of W'.
            form = replace(share_of(whole, record.n), method=f"{SHARE}, since the weights are far from Gaussian")
        levels.append(Level(std, cost, remainder, whole, form))
    level = levels[chosen]
    at_noise, individual = f"at noise {level.noise_std:.3g}" + GIVEN_SEED * bool(record.same_seed), level.individual
    findings.record("global_smoothed", replace(level.whole, method=f"{level.whole.method}, {at_noise}"), "channel")
    if isinstance(individual, Estimate):
        individual = replace(individual, method=f"{individual.method}, {at_noise}")
    method = gaussian_method(individual, level.whole, record.n)
    findings.record("individual_smoothed", individual, method, *METHODS["channel"].assumes)
    premise = f"noise of deviation {level.noise_std:.3g}, chosen on other runs"
    findings.provide("smoothing_remainder", level.remainder, premise, design="resample")
    findings.sections["smoothing"] = _section(runs, levels, level, apart, len(gaps))
    findings.notes.append(Notice("smoothed"))
    return None


def _choice(runs: Runs, weights: Floats, stds: Floats, costs: Floats, risk: float) -> int:
    """The level with the least sum of global bound and cost, among those that cost little."""
    sigma, directions = runs.setup.loss.sigma or abs(risk), Directions(weights)
    cost = np.abs(costs.mean(axis=0)).max(axis=1)
    affordable = max(int(np.cumprod(cost <= _MOST_COST * sigma).sum()), 1)
    nats = np.array([directions.at(std, 0.5)[0].value for std in stds[:affordable]])
    return int(np.argmin(sigma * np.sqrt(2 * nats / runs.n_of("resample")) + cost[:affordable]))


def _section(runs: Runs, levels: list[Level], chosen: Level, choosing: int, scored: int) -> Section:
    n, sigma, rows, listed = runs.n_of("resample"), runs.setup.loss.sigma, list[Any](), list[dict[str, Any]]()
    for level in levels:
        single = None if isinstance(level.individual, Notice) else level.individual
        parts = {"cost": level.cost, "remainder": level.remainder, "global": level.whole, "individual": single}
        both = {"xu_raginsky": level.bound(level.whole, n, sigma), "individual_sample": level.bound(single, 1, sigma)}
        values = [each and each.value for each in (level.cost, level.whole, single, *both.values())]
        rows.append([level.noise_std, *values, "chosen" if level is chosen else ""])
        listed.append({"noise_std": level.noise_std, "chosen": level is chosen})
        listed[-1] |= {name: part and part.to_dict() for name, part in parts.items()}
        for key, bound in both.items():
            listed[-1][key] = bound and dict(zip(Interval._fields, map(finite_or_none, bound), strict=True))
    note = (
        f"{choosing} runs chose the level, and {scored} others give these figures. Both bounds are on the gap of the "
        "model without noise: they include what the noise changed in the gap. For scikit-learn models the noise is on "
        "the weights of standardized inputs."
    )
    columns = ["Noise", "Cost in risk", "I(W';S)", "I(W';Zi)", "Global bound", "Individual bound", ""]
    stds, _, wholes, singles, global_bounds, individual_bounds, _ = map(list, zip(*rows, strict=True))
    panels = {
        ("What noise costs, and the bounds that it buys", "Loss"): [
            Curve("Cost in risk", stds, [one.cost if one.cost.low > 0 else None for one in levels], baseline=True),
            Curve("Global bound", stds, global_bounds),
            Curve("Individual-sample bound", stds, individual_bounds),
        ],
        ("Information in the smoothed weights", "Nats per example"): [
            Curve("I(W';S)/n", stds, [whole / n for whole in wholes]),
            Curve("I(W';Zi)", stds, singles),
        ],
    }
    caption = f"The report quotes the level {chosen.noise_std:.3g}."
    chart = partial(Curves, x_axis="Noise on the weights", log_x=True, log_y=True, caption=caption)
    charts = [
        chart(title=title, y_axis=axis, curves=drawn)
        for (title, axis), curves in panels.items()
        if (drawn := [curve for curve in curves if any(curve.y)])
    ]
    return Section(
        json=listed,
        metrics={"smoothing_noise_std": chosen.noise_std, "smoothing_cost": chosen.cost},
        tables=[Table("Smoothing: the weights W' with noise added", columns, rows, [note])],
        charts=charts,
    )
