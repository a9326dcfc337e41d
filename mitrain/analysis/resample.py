"""Chooses how to measure I(W;S) and I(W;Zi) from what the resampled runs recorded."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mitrain.analysis import individual
from mitrain.analysis.applying import left_out
from mitrain.analysis.contrast import contrast
from mitrain.analysis.posterior import as_output_noise, from_posteriors, missing_noise, mixing_warnings
from mitrain.analysis.trajectory import trajectory_information
from mitrain.catalog import METHODS
from mitrain.checks.estimates import beyond_statistic, checked_for_exemplars, copies_an_example
from mitrain.designs.resample import MOST_KSG_COLUMNS, ResampleRuns
from mitrain.errors import InputError
from mitrain.estimate import Estimate, Floats
from mitrain.estimators import gaussian_channel, ksg, ksg_per_sample
from mitrain.estimators.channel import within_seeds
from mitrain.estimators.counting import entropy
from mitrain.estimators.gibbs import FEWEST_RUNS, SHARE
from mitrain.estimators.intervals import binomial_limits
from mitrain.findings import Findings, Section
from mitrain.notices import Notice
from mitrain.runs.runs import Runs

_STRAY_SHARE = 0.005
# Neighbours must exceed the Gaussian form by more than it is known to be off for least squares.
_MODEL_SLACK = 1.15
_NO_OUTPUT = Notice("no_weights")


class Found(NamedTuple):
    """An estimate with the key of its method in the catalog."""

    estimate: Estimate
    method: str


def measure_resample(runs: Runs, findings: Findings) -> None:
    findings.sections |= {"global_against_individual": Section(json=None), "smoothing": Section(json=[])}
    if runs.setup.facts.get("gibbs", {}).get("law") == "chains":
        findings.warnings += mixing_warnings(runs.resample)
    if (record := runs.resample) is None:
        _explain(findings, left_out("resample"))
        return
    individual.measure_evaluated(runs, record, findings)
    if runs.leak:
        _explain(findings, Notice("weights_incomplete", leak=runs.leak))
    elif record.weights is None:
        _measure_output(runs, record, findings, 0.0)
        _explain(findings, record.unsmoothed or _NO_OUTPUT)
    else:
        _measure_weights(runs, record, findings)
    individual.measure_pooled(runs, record, findings)
    individual.measure_profiles(runs, record, findings)
    findings.sections["global_against_individual"] = contrast(findings)


def _measure_weights(runs: Runs, record: ResampleRuns, findings: Findings) -> None:
    least = individual.pooled_lower_limit(record, findings)
    _measure_output(runs, record, findings, least)
    if "individual" in findings.information:
        least = max(least, findings.information["individual"].low / _MODEL_SLACK)
    stated = as_output_noise(record) if findings.methods.get("global") == "known_law" else None
    form, moves = individual.gaussian_form(runs, stated or record, findings, least)
    form = missing_noise(record) or form
    method = individual.gaussian_method(form, findings.information.get("global"), record.n)
    findings.record("individual_gaussian", form, method, *_continuous_table(runs))
    leans = moves is not None and least > moves.gaussian_form(record.n).high
    if reason := individual.measure_smoothing(runs, record, findings, leans=leans):
        _explain(findings, reason)


def _explain(findings: Findings, reason: Notice) -> None:
    """Record `reason` for each resample quantity that has neither an estimate nor a reason yet."""
    for name in ("global", "individual", "individual_gaussian", "individual_evaluated", *individual.SMOOTHED):
        if name not in findings.information:
            findings.unmeasured.setdefault(name, reason)
    for name in {"smoothing_remainder", "individual_roots"} - findings.inputs.keys():
        findings.provide(name, reason)


def _measure_output(runs: Runs, record: ResampleRuns, findings: Findings, least: float) -> None:
    """I(W;S) and I(W;Zi), each by the first method that applies. The least of several would be biased downward."""
    found, n = _from_stated_law(runs, record, findings), record.n
    reasons = {}
    for name, measure in (("global", _global), ("individual", _individual)):
        try:
            result = found.get(name) or measure(runs, record, findings.confidence)
        except InputError as error:
            result = Notice("estimator_refused", error=str(error))
        if isinstance(result, Notice):
            reasons[name] = result
        elif name not in found and result.estimate.kind == "exact":
            reasons[name] = Notice("constant_output")
        elif result.method == "neighbours":
            found[name] = Found(checked_for_exemplars(result.estimate, record, least), "neighbours")
        else:
            found[name] = result
    whole, single = (found[name].estimate if name in found else None for name in ("global", "individual"))
    method = found["global"].method if whole else ""
    if whole and method == "statistic" and (floor := beyond_statistic(whole, single, record, findings)):
        whole, method = found["global"] = Found(floor, "floor")
    inherited: tuple[str, ...] = ()
    # For independent examples Σ_i I(W;Zi) ≤ I(W;S), which lets either stand in for the other from one side.
    if single and single.kind == "infinite":
        found["global"] = Found(single, "infinite")
    elif single and n * single.low > (0 if whole is None else whole.high if method == "entropy" else math.inf):
        total = Estimate(n * single.value, n * single.low, math.inf, "lower", method="Σ I(W;Zi)")
        found["global"] = Found(total, "floor")
    elif whole and whole.feeds_bounds and not (single and single.feeds_bounds):
        share = Estimate(whole.value / n, 0, whole.high / n, "upper", method=f"{SHARE}, by {whole.method}")
        found["individual"], inherited = Found(share, "share"), METHODS[method].assumes
    for name, (estimate, method) in found.items():
        premises = (*inherited, *_continuous_table(runs)) if name == "individual" else ()
        findings.record(name, estimate, method, *premises)
    findings.unmeasured |= {name: reason for name, reason in reasons.items() if name not in found}


def _from_stated_law(runs: Runs, record: ResampleRuns, findings: Findings) -> dict[str, Found]:
    """Return what follows from the law of W given its sample, where the learner states one."""
    found = from_posteriors(record, grouped=runs.setup.grouped, confidence=findings.confidence)
    if isinstance(found, Notice):
        findings.warnings.append(found)
    elif found:
        methods = dict.fromkeys(found, "known_law") | ({"individual": "share"} if runs.setup.grouped else {})
        return {name: Found(estimate, methods[name]) for name, estimate in found.items()}
    # With output noise, one Gaussian channel on the output is used in place of a sum over the steps.
    if len(record.train) < FEWEST_RUNS or record.before_noise is not None:
        return {}
    mutual = trajectory_information(runs, confidence=findings.confidence)
    return {} if mutual is None else {"global": Found(mutual, "channel")}


def _continuous_table(runs: Runs) -> tuple[str, ...]:
    """Return the premise of I(W;Zi) for a deterministic learner on a table, whose rows W's last digits would name."""
    applies = runs.deterministic and runs.setup.population == "table"
    return ("the table's rows stand for a continuous law",) if applies else ()


def _global(runs: Runs, record: ResampleRuns, confidence: float) -> Found | Notice:
    if reason := missing_noise(record):
        return reason
    if record.noise_std is not None and record.before_noise is not None:
        std, deterministic = float(record.noise_std), bool(runs.deterministic_before_noise)
        outputs = within_seeds(record.same_seed) if record.same_seed else record.before_noise
        found = gaussian_channel(outputs, noise_std=std, confidence=confidence, deterministic=deterministic)
        return Found(replace(found, method=found.method + individual.GIVEN_SEED * bool(record.same_seed)), "channel")
    if record.noise_std is not None and record.updates is not None:
        return Found(_over_steps(record.updates, record.noise_std, confidence), "channel")
    if record.keys is None and record.weights is None:
        return record.unsmoothed or _NO_OUTPUT
    if runs.deterministic and runs.setup.continuous and _is_continuous(record):
        return _infinite("deterministic on continuous data")
    if not runs.deterministic and record.statistics is not None and record.weights is not None:
        through = ksg(record.weights, record.statistics, confidence=confidence)
        return Found(replace(through, method=f"{through.method}, through the stated statistic"), "statistic")
    if record.keys is not None and len(np.unique(record.keys)) <= len(record.keys) / 2:
        return Found(_entropy(runs, record, record.keys, confidence), "entropy")
    if runs.deterministic:
        return Notice("outputs_hardly_repeat")
    return Notice("sample_too_wide")


def _infinite(why: str) -> Found:
    return Found(Estimate(math.inf, math.inf, math.inf, "infinite", method=why), "infinite")


def _individual(runs: Runs, record: ResampleRuns, confidence: float) -> Found | Notice:
    if record.weights is None:
        return record.unsmoothed or _NO_OUTPUT
    if record.examples is None:
        return Notice("too_wide_for_neighbours", most=MOST_KSG_COLUMNS)
    if copies_an_example(record):
        if runs.setup.continuous:
            return _infinite("W repeats a training value exactly")
        return Notice("weights_repeat_data")
    return Found(ksg_per_sample(record.weights, record.examples, confidence=confidence), "neighbours")


def _entropy(runs: Runs, record: ResampleRuns, keys: NDArray[np.int64], confidence: float) -> Estimate:
    """H(W), which is at least I(W;S).

    An output that was seen once, or never, may spell out its whole sample. A table caps that at n ln(rows). A sampling
    function has no cap, so there an output seen once must be a few whole numbers, which cost the digits that they have.
    """
    found = entropy(keys, confidence=confidence)
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    once, count = first[counts == 1], len(keys)
    if runs.index is not None:
        cap = record.n * math.log(len(runs.index))
    elif not len(once):
        cap = 0.0
    elif len(once) <= _STRAY_SHARE * count and record.weights is not None and not np.any(record.weights % 1):
        # A prefix code for whole numbers spends about twice their logarithm.
        cap = float(2 * np.log1p(np.abs(record.weights[once] - np.median(record.weights, axis=0))).sum(axis=1).max())
    else:
        cap = math.inf
    if not found.feeds_bounds or cap == math.inf:
        warning = Notice("outputs_seen_once", once=len(once), count=count)
        value, low = (found.value, found.low) if runs.deterministic else (0, 0)
        return Estimate(value, low, math.inf, "lower", (warning,), method="entropy of the output")
    most = float(binomial_limits(len(once), count - len(once), (1 - confidence) / 2)[1])
    unseen = Notice("rare_outputs", count=count)
    # Two runs can agree by chance when outputs repeat, so determinism is not taken to make H(W) a lower bound too.
    value, high = found.value + cap * len(once) / count, found.high + cap * most
    return Estimate(value, 0, high, "upper", (unseen,) * (runs.index is None), method="entropy of the output")


def _over_steps(updates: Floats, noise_std: Floats, confidence: float) -> Estimate:
    """By the chain rule the steps' channels add up. Their ends are added too, since all steps share the same runs."""
    stds = np.broadcast_to(noise_std, updates.shape[1])
    steps = [gaussian_channel(updates[:, t], noise_std=float(std), confidence=confidence) for t, std in enumerate(stds)]
    value, high = sum(step.value for step in steps), sum(step.high for step in steps)
    warnings = tuple(dict.fromkeys(warning for step in steps for warning in step.warnings))[:3]
    return Estimate(value, 0, high, "upper", warnings, method="Gaussian channel, summed over steps")


def _is_continuous(record: ResampleRuns) -> bool:
    """Whether no output came twice and the outputs are not whole numbers."""
    weights = record.weights
    if weights is None or np.array_equal(weights, np.round(weights)):
        return False
    return len(np.unique(weights, axis=0)) == len(weights)
