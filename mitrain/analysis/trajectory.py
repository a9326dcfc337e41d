"""The bounds that follow from a learner's noise, alike for a built-in learner and for a user's loop."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mitrain import bounds
from mitrain.analysis.privacy import add_privacy
from mitrain.estimate import Estimate, Floats
from mitrain.estimators.intervals import mean_of, missed_share
from mitrain.findings import Findings
from mitrain.learners.batches import batch_rows
from mitrain.learners.descent import PathSummary
from mitrain.notices import Notice
from mitrain.runs.runs import Runs
from mitrain.subsampling import sampled_divergence

JACKKNIFE_GROUPS = 40
SIMULATED_ORDERS = 200
# The custom of the field, lowered where needed to stay well below 1/n.
USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class _Steps:
    """The noisy steps of all runs, up to the checkpoint in hand. Most fields are as in `Descent`.

    Attributes:
        order: None for a loop's own batches. A loop's steps have size 1, since its noise is on the gradient.
        batches: (runs, steps, 3): each batch's size, its rows' squared counts added up, and its number among disjoint
            batches or else −1. A built-in learner has a single run, of expectations.
        obstacle: Why a loop's gradients may depend on more than their own rows.
    """

    step_sizes: Floats
    noise_stds: Floats
    dimension: int
    clip: float | None
    order: Any
    batch_size: int
    batches: Floats
    obstacle: Notice | None = None


def _steps(runs: Runs) -> _Steps | Notice | None:
    """Return the steps, or why they are no Gaussian channels, or None if the learner takes no noisy steps."""
    facts = runs.setup.facts.get("noisy_steps")
    if facts is None and not _recorded(runs, "loop_fault"):
        return None
    if runs.leak is not None:
        return Notice("unnoised_state", leak=runs.leak)
    steps = _of_loop(runs) if facts is None else _as_stated(runs, facts)
    if isinstance(steps, Notice):
        return steps
    if np.any(silent := (steps.noise_stds == 0) & (steps.step_sizes > 0)):
        return Notice("noiseless_step", step=silent.argmax())
    # A step of size 0 reveals nothing, whatever its noise.
    return replace(steps, noise_stds=np.where(steps.step_sizes == 0, 1.0, steps.noise_stds))


def _as_stated(runs: Runs, facts: dict[str, Any]) -> _Steps | Notice:
    if not facts["plain"]:
        return Notice("not_plain_steps")
    if runs.setup.grouped and facts["by_epochs"]:
        return Notice("epochs_with_groups")
    if any(map(np.any, _recorded(runs, "rewritten"))):
        return Notice("forward_changes_weights")
    if not (gradients := _recorded(runs, "gradients")):
        return Notice("needs_resample")
    count, n, size, order = gradients[0].shape[-2], runs.setup.n, facts["batch_size"], facts["order"]
    epoch = [size] if order == "replacement" else np.diff([*range(0, n, size), n])
    sizes, numbers = np.resize(epoch, count), np.arange(count) % len(epoch)
    # Drawn with replacement, a row's count k has E k² = (b/n)(1 + (b − 1)/n).
    squares = sizes * (1 + (size - 1) / n) if order == "replacement" else sizes
    redrawn = {"replacement": True, "poisson": size < n, "shuffle": 1 < len(epoch) < count, "fixed": False}[order]
    batches = np.column_stack([sizes, squares, np.where(redrawn, -1, numbers)])[None]
    lrs, stds = (np.resize(facts[name], count).astype(float) for name in ("step_sizes", "noise_stds"))
    return _Steps(lrs, stds, facts["dimension"], facts["clip"], order, size, batches)


def _of_loop(runs: Runs) -> _Steps | Notice:
    if fault := _first_notice(runs, "loop_fault"):
        return fault
    each = _recorded(runs, "loop_steps")
    if len(each) < len(runs.designs) or len({steps.shape[-2] for steps in each}) > 1:
        return Notice("loop_varies")
    if not (count := each[0].shape[-2]):
        return Notice("loop_not_one")
    steps = np.concatenate([part.reshape(-1, count, 4) for part in each])
    settings = np.concatenate([part.reshape(-1, 3) for part in _recorded(runs, "loop_settings")])
    if np.ptp(steps[..., 0], axis=0).any() or np.ptp(settings, axis=0).any():
        return Notice("loop_varies")
    if not any(map(np.any, _recorded(runs, "loop_checked"))):
        return Notice("not_followed")
    (dimension, clip, expected), batches = settings[0], steps[..., 1:]
    order = "fixed" if np.all(batches[..., :2] == runs.setup.n) else None
    size, obstacle = expected or int(batches[..., 0].max()), _first_notice(runs, "path_obstacle")
    order = "poisson" if expected else order
    return _Steps(np.ones(count), steps[0, :, 0], int(dimension), clip or None, order, size, batches, obstacle)


def _recorded(runs: Runs, name: str) -> list[Any]:
    """A record of the runs, from each design that has it."""
    return [design.records[name] for design in runs.designs.values() if name in design.records]


def _first_notice(runs: Runs, name: str) -> Notice | None:
    return next((Notice.restored(str(text)) for texts in _recorded(runs, name) for text in texts.flat if text), None)


def measure_noise(runs: Runs, findings: Findings) -> None:
    """Add the inputs of the theorems on output noise, and of those on noisy steps that need no followed pairs."""
    record, facts = runs.resample, runs.setup.facts
    if "max_norm" in facts and record and record.before_noise is not None and record.noise_std is not None:
        cap: Estimate | Notice = Notice("no_radius")
        if (radius := facts["max_norm"]) is not None:
            d, std = record.before_noise.shape[1], float(record.noise_std.min())
            cap = _exact(bounds.output_noise_information(dimension=d, norm=radius, noise_std=std))
        findings.provide("output_noise_cap", cap if runs.leak is None else Notice("unnoised_state", leak=runs.leak))
    if (steps := _steps(runs)) is None:
        return
    if isinstance(steps, _Steps) and (record is None or record.count < 2):
        steps = Notice("needs_resample")
    methods = {"noisy_steps_cap": _steps_cap, "steps_by_example": _by_example, "steps_by_variance": _by_variance}
    for name, method in methods.items():
        findings.provide(name, steps if isinstance(steps, Notice) else method(steps, runs, findings.confidence))


def trajectory_information(runs: Runs, *, confidence: float) -> Estimate | None:
    """I(W;S) ≤ Σ_t (d/2) ln(1 + η_t² Var_t/(d s_t²)): Pensia's argument, with the variance in place of G²."""
    if not isinstance(steps := _steps(runs), _Steps):
        return None
    gains, d = np.square(steps.step_sizes / steps.noise_stds), steps.dimension
    found = _of_variances(lambda variances: d / 2 * np.log1p(gains * variances / d).sum(), runs, confidence)
    return replace(found, low=0.0, kind="upper", method="a Gaussian channel for each step")


def _steps_cap(steps: _Steps, runs: Runs, confidence: float) -> Estimate | Notice:
    if (clip := steps.clip) is None:
        return Notice("no_clip")
    if steps.order == "poisson":
        # A batch of k rows has a gradient of norm up to Gk/b, and E k² = b² + b(1 − q). With groups q is not fixed.
        rate = 0 if runs.setup.grouped else steps.batch_size / runs.setup.n
        clip *= math.sqrt(1 + (1 - rate) / steps.batch_size)
    cap = bounds.noisy_steps_information(steps.step_sizes, steps.noise_stds, dimension=steps.dimension, clip=clip)
    return _exact(cap)


def _by_example(steps: _Steps, runs: Runs, confidence: float) -> Estimate | Notice:
    if runs.setup.grouped:
        return Notice("steps_by_row")
    if steps.order == "poisson":
        return Notice("poisson_batches")
    if steps.batch_size != 1:
        return Notice("batch_above_one", size=steps.batch_size)
    if steps.clip is None:
        return Notice("no_clip")
    n, orders = runs.setup.n, steps.batches[:SIMULATED_ORDERS, :, 2]
    if steps.order is not None:
        rngs = np.random.default_rng(0).spawn(2 if steps.order == "fixed" else SIMULATED_ORDERS)
        orders = np.hstack(list(itertools.islice(batch_rows(rngs, n, 1, steps.order), len(steps.step_sizes))))
    if steps.obstacle or orders.min() < 0:
        return steps.obstacle or Notice("poisson_batches")
    bound = partial(bounds.sgld_by_example, steps.step_sizes, steps.noise_stds, n=n, clip=steps.clip, sigma=1.0)
    return mean_of([bound(order) for order in orders], confidence=confidence)


def _by_variance(steps: _Steps, runs: Runs, confidence: float) -> Estimate | Notice:
    if runs.setup.grouped:
        return Notice("batches_by_row")
    if steps.obstacle or steps.batches.min() < 0 or np.ptp(steps.batches, axis=0).any():
        return steps.obstacle or Notice("batches_redrawn" if len(steps.batches) == 1 else "batches_overlap")
    bound = partial(bounds.gradient_variance, steps.step_sizes, steps.noise_stds, batches=steps.batches[0, :, 2])
    return _of_variances(partial(bound, n=runs.setup.n, batch_size=steps.batch_size, sigma=1.0), runs, confidence)


def _exact(value: float) -> Estimate:
    return Estimate(value, value, value, "exact")


def _of_variances(function: Callable[[Floats], float], runs: Runs, confidence: float) -> Estimate:
    """Return a jackknife estimate of a concave function of each step's Var_t. The plug-in value is biased low.

    A run keeps each gradient's first entries, and then the squared norm of the rest, which is at least their variance.
    """
    gradients = runs.designs["resample"].records["gradients"]
    kept, count = gradients[..., :-1], len(gradients)
    terms = np.square(kept - kept.mean(axis=0)).sum(axis=2) * count / (count - 1) + gradients[..., -1]
    groups, total = np.array_split(terms, min(JACKKNIFE_GROUPS, count)), terms.sum(axis=0)
    whole = function(total / count)
    without = np.array([function(np.maximum(total - group.sum(axis=0), 0) / (count - len(group))) for group in groups])
    inflation = np.array([count / len(group) - 1 for group in groups])
    found = mean_of(whole + inflation * (whole - without), confidence=confidence)
    return found if found.value >= whole else replace(found, value=whole, high=found.high + whole - found.value)


def measure_paths(runs: Runs, findings: Findings) -> None:
    """Add a noisy learner's trajectory information, its cap from gradient clipping, and ε if it is DP-SGD."""
    if (steps := _steps(runs)) is None:
        return
    followed = (name for name, record in runs.designs.items() if np.any(record.records.get("path", 0)))
    design = next(followed, None)
    if runs.setup.grouped:
        steps = Notice("gradient_by_row")
    elif design is None and isinstance(steps, _Steps):
        steps = Notice("not_followed")
    design = design or runs.lead
    # The cap holds in any design, and is tightest beside the resample design, whose rows are drawn with replacement.
    cap_design = "resample" if "resample" in runs.designs else design
    cap = steps if isinstance(steps, Notice) else _cap(steps, runs, design, findings.confidence)
    found = [steps] * 3 if isinstance(steps, Notice) else _measured(runs, design, cap, findings.confidence)
    findings.record("trajectory_cmi", found[0], "path")
    findings.input_designs["trajectory_cmi"] = design
    findings.provide("incoherence", found[1], design=design)
    findings.provide("hypothesis_test", found[2], design=design)
    findings.provide("clipped_steps_cap", cap, design=cap_design)
    findings.provide("incoherence_sigma", *_sigma(runs, design, findings))
    findings.provide("clipped_steps_sigma", *_sigma(runs, cap_design, findings))
    if isinstance(steps, Notice) or isinstance(cap, Notice) or not (moving := steps.step_sizes > 0).any():
        return
    n, size = runs.setup.n, steps.batch_size
    if steps.clip and (steps.order == "poisson" or (steps.order in ("fixed", "shuffle") and size == n)):
        multipliers = steps.noise_stds[moving] * size / (steps.step_sizes[moving] * steps.clip)
        # To the digits that are shown, so that the pair which a reader quotes is the one that was accounted.
        add_privacy(multipliers, size / n, min(USUAL_DELTA, float(f"{0.1 / n:.2g}")), findings)


def _cap(steps: _Steps, runs: Runs, design: str, confidence: float) -> Estimate | Notice:
    """Return the cap that gradient clipping puts on I(W;S)/n, or the reason why there is none."""
    if steps.clip is None:
        return Notice("no_clip")
    paths = PathSummary(*runs.designs[design].records["path"].T)
    if not np.all(paths.separable, where=paths.pairs > 0):
        return _first_notice(runs, "path_obstacle") or Notice("not_measured")
    summed, n = steps.clip * steps.step_sizes / steps.noise_stds, runs.setup.n
    if steps.order == "poisson":
        return _exact(sampled_divergence(summed / steps.batch_size, steps.batch_size / n).sum())
    # An example that is drawn k times shifts the step k times as far.
    sizes, squared_counts = steps.batches[..., 0], steps.batches[..., 1]
    caps = (np.square(summed / np.maximum(sizes, 1)) * squared_counts).sum(axis=1) / (2 * n)
    return mean_of(caps, confidence=confidence) if np.ptp(caps) else _exact(caps[0])


def _measured(runs: Runs, design: str, cap: Estimate | Notice, confidence: float) -> list[Estimate] | list[Notice]:
    """Return the path CMI, the incoherence and the sum of the hypothesis test, or for each why it is unknown."""
    paths = runs.designs[design].records["path"]
    followed, pairs = paths[..., 0] > 0, int(paths[..., 0].max())
    summaries, obstacle = paths[followed], _first_notice(runs, "path_obstacle")
    if obstacle or not np.isfinite(summaries).all():
        return [obstacle or Notice("infinite_gradient")] * 3
    # Runs on one supersample share their examples, so they count as one, unless there is no other.
    samples = np.nonzero(followed)[0]
    if (count := len(np.unique(samples))) > 1:
        summaries = np.array([summaries[samples == sample].mean(axis=0) for sample in np.unique(samples)])
    warnings = () if count > 1 else (Notice("path_one_supersample"),)
    method = f"likelihood of the path, {followed.sum()} runs × {pairs:,} pairs"

    def estimate(name: str, unseen: float, most: float = math.inf) -> Estimate:
        found = mean_of(summaries[:, PathSummary._fields.index(name)], confidence=confidence)
        high = found.value + math.hypot(found.high - found.value, missed_share(count * pairs, confidence) * unseen)
        value, low, high = np.clip([found.value, found.low, high], 0, most)
        return Estimate(value, low, high, "estimate", warnings, method=method)

    # What a kind of example that all pairs missed could add. A pair reveals at most its bit, and at most the cap.
    # Incoherence has no limit without clipping, but 2 nats already allow an example the whole range of the loss. With
    # clipping, a gradient and its prediction are at most two clipping norms apart.
    limit = math.inf if isinstance(cap, Notice) else cap.high
    bit = min(math.log(2), limit)
    return [estimate("exact", bit, math.log(2)), estimate("incoherence", min(2, 4 * limit)), estimate("test", bit)]


def _sigma(runs: Runs, design: str, findings: Findings) -> tuple[Any, ...]:
    """Return σ of the bound σ√(2I), I being about one example given the rest, and its premises; or why not."""
    limits, sigma = runs.setup.loss.range, findings.inputs["sigma"]
    if design == "resample" or runs.index is None or isinstance(sigma, Notice):
        return sigma, *findings.premises["sigma"]
    if limits is None:
        return (Notice("replacement_needs_range"),)
    # Given the others an example is one of m + 1 rows. The held-out loss is the mean over the m that it is not.
    sigma = (limits[1] - limits[0]) / 2 * (1 + 1 / (len(runs.index) - runs.n_of(design)))
    return sigma, "σ is half the loss's range, times 1 + 1/m for m rows not trained on"
